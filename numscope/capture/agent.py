"""`attach`, and the handle that it returns."""

import atexit
import dataclasses
import json
import logging
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from numscope.capture import raw, termination, torch_private
from numscope.capture.compiled import COMPILED_GRAPHS
from numscope.capture.coverage import WeightCoverage, coverage_of
from numscope.capture.health.monitor import Monitor
from numscope.capture.health.trends import Trends, watched_recipes
from numscope.capture.identity import Applicant
from numscope.capture.layers import Layer, Layers, chunks_of, policy_for
from numscope.capture.outbox import Outbox
from numscope.capture.passes import Passes
from numscope.capture.placement import local
from numscope.capture.recorder import Recorder, Statistic
from numscope.capture.saving import Saver
from numscope.capture.sinks import NoSink, sink_for
from numscope.capture.steps import Steps
from numscope.capture.views import scalar_copy
from numscope.capture.visits import MicroBatch, Visit
from numscope.config.schedule import check_step_ranges
from numscope.config.settings import Settings, config_of
from numscope.errors import InputError
from numscope.kernels.matrix import check_tensor
from numscope.kernels.transfer import Transfer
from numscope.schema.jobs import Admission
from numscope.schema.naming import ModulePlace
from numscope.schema.records import Run, Scalar

log = logging.getLogger("numscope")
_open: list["Capture"] = []


def attach(
    model: nn.Module | Sequence[nn.Module],
    store: Any = None,
    run: str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    statistics: Mapping[str, Statistic] | None = None,
    **settings: Any,
) -> "Capture":
    """Record the model's tensors as it trains, without changing one bit of training.

    `model` is a module or a list of pipeline chunks. `settings` are `every`, `stop_after`,
    `start_step`, `include`, `exclude`, `ranks`, `roles`, `recipes`, `raw` and the others in
    docs/capture.md. `config` is a YAML file with the same keys, which arguments override.
    `statistics` are functions of your own from a tensor to a number.
    """
    if os.environ.get("NUMSCOPE_DISABLE", "").strip().lower() not in ("", "0", "false", "no"):
        return Capture([], None)
    from numscope.config.settings_file import load_settings

    chunks = chunks_of(model, "attach")
    if not isinstance(statistics, Mapping | None) or not all(
        isinstance(name, str) and callable(function)
        for name, function in (statistics or {}).items()
    ):
        raise InputError("statistics maps names to functions, as in {'median': torch.median}.")
    chosen = load_settings(config, {"store": store, "run": run, **settings})
    return Capture(chunks, chosen, statistics)


class Capture:
    """Made by `attach`. It closes at exit, or at the end of a `with` block."""

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        settings: Settings | None,
        statistics: Mapping[str, Statistic] | None = None,
    ) -> None:
        self._active, self._layers = False, None
        if settings is None:
            return
        self._settings = settings
        layers = self._layers = Layers(chunks, settings)
        layers.check_patterns()
        raw.check_settings(settings)
        check_step_ranges(settings)
        sink = sink_for(settings.store)
        self._applicant = Applicant(settings, layers, sink)
        identity = self._identity = self._applicant.identity
        if settings.ranks and not any(r in settings.ranks for r in range(identity.world_size)):
            raise InputError(
                f"ranks={settings.ranks} names none of this job's {identity.world_size} ranks, "
                "which count from 0."
            )
        trending = watched_recipes(settings)
        admission = self._applicant.apply(settings.start_step, updates=None)
        self._records_here = not settings.ranks or identity.rank in settings.ranks
        if not self._records_here:
            # It still counts steps, so that `numscope run --exit-after` ends every rank together.
            sink = NoSink()
            settings = dataclasses.replace(
                settings, roles=(), layers=None, watch=False, webhooks=(), tensorboard=None
            )
        self._sink: Any = sink
        outbox = self._outbox = Outbox(sink, identity, settings)
        self._recorder = Recorder(
            settings, statistics or {}, identity, outbox.put_tensor, outbox.faults
        )
        monitor = self._monitor = Monitor(chunks, settings, identity, outbox)
        monitor.pulse.modules = [layer.name for layer in layers]
        if trending:
            outbox.observe(Trends(settings, trending, monitor.alarm))
        self._steps = Steps(chunks, layers, settings, self._recorder, outbox, monitor)
        self._saver = Saver(self._steps, outbox)
        self._steps.on_pass, self._steps.on_progress = self._open_run, self._saver.keep_saved
        self._passes = Passes(self._steps, self._recorder, settings.skip_padding)
        COMPILED_GRAPHS.join(self._passes)
        self._active, self._run_is_open = True, False
        self._on_run: Callable[[int], None] = lambda step: None
        # A process that multiprocessing forked runs these, and no atexit functions.
        self._finalizer = multiprocessing.util.Finalize(None, self.close, exitpriority=100)
        atexit.register(self.close)
        _warn_if_captured(layers, identity.run)
        _open.append(self)
        termination.join(self._saver.saved)
        if admission:
            self._begin_run(admission)

    @property
    def run(self) -> str | None:
        """The run's name. If the name was in use, it is final from the first forward pass on."""
        return self._identity.run if self._layers else None

    @torch.compiler.disable
    def log(self, **scalars: Any) -> None:
        """Store numbers under the current step, captured or not. A device tensor is not awaited."""
        if not self._open_run():
            return
        with self._steps.lock, torch_private.Isolated():
            for name, value in scalars.items():
                self._log(name, scalar_copy(value, f"log({name}=...)"))
            self._saver.keep_saved()

    @torch.compiler.disable
    def record(self, name: str, tensor: torch.Tensor) -> None:
        """Measure any tensor now, like a GEMM's operand, as module `name` with role `custom`."""
        if not self._open_run() or not self._records_here:
            return
        if not isinstance(name, str):
            raise InputError("record takes a name, then the tensor: cap.record('logits', logits).")
        with torch_private.Isolated():
            check_tensor(local(tensor))
        place, policy = ModulePlace(None, None, None), policy_for(name, self._settings)
        layer = Layer(nn.Identity(), name, 0, None, place, policy, None)
        batch = self._steps.current_batch() or MicroBatch(self._steps.step, None)
        visit = Visit(self._recorder, layer, batch, self._steps.count_call(name), kind="custom")
        self._recorder.record(visit, "custom", tensor)

    @torch.compiler.disable
    def step(self) -> None:
        """End the current step. Once it is called, steps are no longer detected."""
        if self._open_run():
            with self._steps.lock:
                self._outbox.faults.guarded(self._steps.advance_by_hand)()

    def coverage(self) -> list[WeightCoverage]:
        """Each matrix weight: whether its products have been captured so far, or why not."""
        if self._layers is None:
            return []
        if not self._records_here:
            return coverage_of(self._layers, set(), {}, "this rank is left out by ranks")
        waiting = None if self._steps.captured else "no step has been captured yet"
        if self._active:
            self._outbox.faults.guarded(self._steps.finish_records)(False)
        missed = self._outbox.missed_modules
        return coverage_of(self._steps.layers, self._recorder.multiplied, missed, waiting)

    @torch.compiler.disable
    def flush(self) -> None:
        """Return once everything so far is durable. If that cannot be, raise."""
        if self._active and self._run_is_open:
            with self._steps.lock:
                self._steps.settle()
            self._outbox.flush()

    def close(self) -> None:
        """Remove every hook, and flush. Calling it again does nothing."""
        # An exception that ends a script is left here, for the functions that run at exit.
        fatal = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self._close(sys.exception() or fatal)

    def __enter__(self) -> "Capture":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that keeps its handle can still be copied and saved. The copy does nothing."""
        return Capture, ([], None)

    def _close(self, error: BaseException | None) -> None:
        if not self._active:
            return
        try:
            with self._steps.lock:
                self._finish(error)
        finally:
            termination.leave(self._saver.saved)

    def _finish(self, error: BaseException | None) -> None:
        self._finalizer.cancel()
        try:
            try:
                self._outbox.faults.guarded(self._steps.finish_records)(self._steps.between_steps)
            finally:
                self._detach()
            if not self._run_is_open:
                if error is None:
                    log.warning("numscope: capture closed before the model ran: NOTHING IS STORED.")
                return
            if error is not None and not isinstance(error, SystemExit):
                self._steps.note_interruption()
            self._outbox.faults.guarded(self._monitor.settle)(True)
            if self._records_here and self._steps.has_trained:
                self._outbox.faults.guarded(self._monitor.check_weights)(self._steps.layers)
            self._steps.check_step_had_records()
            if self._records_here and not self._outbox.used:
                self._outbox.faults.notice(
                    "no_records",
                    "Capture closed with NOTHING CAPTURED: the model had no forward pass with "
                    "gradients on a step of the schedule. For evaluation, pass evaluation=True.",
                )
        finally:
            self._monitor.pulse.close(failed=isinstance(error, Exception))
            try:
                self._outbox.close(self._monitor.alarm.close)
            finally:
                self._release_store()

    def _open_run(self, start_step: int | None = None) -> bool:
        """Whether capture is on. A resume waits until now, when the checkpoint has been loaded."""
        if self._active and not self._run_is_open:
            try:
                updates = self._steps.optimizers.count_updates()
                admission = self._applicant.apply(start_step, updates)
                assert admission
                self._begin_run(admission)
            except Exception as error:
                self._close(error)
                if self._settings.strict or termination.came_from_handler(error):
                    raise
                log.error("numscope: the run cannot be opened, so NOTHING IS CAPTURED: %s", error)
        return self._active

    def _begin_run(self, admission: Admission) -> None:
        identity, sink, settings = self._identity, self._sink, self._settings
        try:
            config = json.dumps(config_of(dataclasses.replace(settings, run=identity.run)))
            sink.begin(Run(identity.run, time.time(), identity.world_size, config), identity.rank)
            self._steps.start_at(admission.start_step)
            if hasattr(sink, "register"):
                sink.register(admission, self._applicant.details)
                self._monitor.go_live(sink.board())
            if settings.tensorboard and self._records_here:
                from numscope.capture.health.tensorboard import TensorBoard

                self._outbox.observe(TensorBoard(settings.tensorboard, identity))
        except BaseException as error:
            self._close(error)
            raise
        self._run_is_open = self._saver.has_run = True
        if admission.note and not identity.rank:
            log.warning("numscope: %s", admission.note)
        if identity.attempt:
            self._mark_attempt()
        self._on_run(admission.start_step)

    def _release_store(self) -> None:
        if hasattr(self._sink, "release"):
            self._sink.release()

    def _call_when_run_opens(self, callback: Callable[[int], None]) -> None:
        """`callback` gets the first step."""
        self._on_run = callback
        if self._run_is_open:
            callback(self._steps.step)

    def _miss_model(self, name: str, message: str) -> None:
        """The job trains another model too, which the user has not left out on purpose."""
        if self._records_here:
            self._steps.other_models[name] = message

    def _call_after_last_step(self, callback: Callable[[], None]) -> None:
        self._steps.on_last_step_done = callback

    def _join_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """From another pre-hook of a call that began before `attach`."""
        if self._active:
            self._passes.before_module(module, args, depth=3)

    def _log(self, name: str, value: torch.Tensor) -> None:
        identity, step, transfer = self._identity, self._steps.step, Transfer(value.device)
        attempt, rank = identity.attempt, identity.rank
        self._monitor.logged(name, value)
        self._outbox.put(lambda: Scalar(attempt, step, rank, name, float(transfer.fetch(value)[0])))

    def _event(self, kind: str, message: str) -> None:
        if self._open_run():
            self._outbox.event(kind, message)

    def _go_to_step(self, step: int, repeated: bool) -> None:
        """The loop goes on from another step: a `repeated` one, after a rollback."""
        if not self._open_run(step):
            return
        with self._steps.lock:
            self._steps.go_to(step, repeated)
        if repeated:
            self._mark_attempt()

    def _mark_attempt(self) -> None:
        """Its first steps may not be captured, and readers must know where it began."""
        attempt, step = self._identity.attempt, self._outbox.step
        self._event("resumed", f"Attempt {attempt} goes on from step {step}.")

    def _detach(self) -> None:
        self._active = self._recorder.open = False
        _open.remove(self)
        atexit.unregister(self.close)
        self._steps.close()
        self._monitor.detach()
        self._passes.set_hooks(False)
        COMPILED_GRAPHS.leave(self._passes)


def captures_of(modules: Container[int]) -> list[Capture]:
    """The open captures of any module with one of these ids."""
    return [
        capture
        for capture in _open
        if any(id(layer.module) in modules for layer in capture._steps.layers)
    ]


def _warn_if_captured(layers: Layers, run: str) -> None:
    for other in _open:
        if other._layers and other._layers.by_module.keys() == layers.by_module.keys():
            log.warning(
                "numscope: the model is captured twice, as %s and as %s, and pays for both. Close "
                "the first, or under `numscope run` take `attach` out of the script.",
                other.run,
                run,
            )


def _detach_in_child() -> None:
    """A forked data loader has the hooks, but no writer thread."""
    for capture in list(_open):
        capture._detach()
        capture._release_store()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_in_child)
