"""Runs a training script unchanged, and attaches to the model that it trains."""

import contextlib
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from numscope.capture.agent import Capture, attach, session_behind
from numscope.capture.output.sinks import announcing
from numscope.capture.schedule import Schedule
from numscope.capture.session import Session
from numscope.config.settings import Settings, load_settings
from numscope.errors import InputError
from numscope.store.filesystem import open_files
from numscope.tracing import torch_private
from numscope.tracing.clock import StepClock, StepListener
from numscope.tracing.error_log import log
from numscope.tracing.layers import is_matrix
from numscope.tracing.optimizers import optimized_parameters, parameter_ids
from numscope.tracing.runtime import find_instances, patched
from numscope.tracing.trainers.megatron import chunks_in_call

# The Python frames from a follower's `join_call` up to torch's call of the module.
JOIN_DEPTH = 3


class ModelFollower(Protocol):
    """Something that is put on whatever model a script turns out to train."""

    # Whether it is also for a model that only runs without gradients.
    for_inference: bool

    def start(self, chunks: list[nn.Module]) -> None:
        """The model is one module, or this rank's chunks of a virtual pipeline."""

    def join_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """The model was found in this call, which is past the point where hooks would have run."""

    def other_model(self, model: nn.Module) -> None:
        """The script trains this model too, such as a GAN's second network."""


class Companion(Protocol):
    """Something that is put on the model beside capture, such as a simulation."""

    # Whether it is also for a model that only runs without gradients.
    for_inference: bool

    def start(self, chunks: list[nn.Module], settings: Settings) -> None: ...

    def go_to_step(self, step: int) -> None: ...

    def join_call(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...


def run_script(
    script: str,
    arguments: Sequence[str],
    exit_after: int | None,
    companion: Companion | None = None,
    on_run: Callable[[str, str], None] = lambda store, run: None,
    **settings: Any,
) -> None:
    """Run a script as `python script arguments` would. `settings` are those of `attach`.

    `on_run` is told the store and the run's name on the first rank, as soon as the run begins.
    """
    check_script(script)
    settings["stop_after"] = exit_after
    # Bad settings fail now, not after the model has loaded.
    chosen = load_settings(settings["config"], {k: v for k, v in settings.items() if k != "config"})
    capturer = _Capturer(settings, chosen, companion, on_run)
    try:
        with announcing("folded"):
            run_with(capturer, script, arguments)
    finally:
        if capturer.capture:
            capturer.capture.close()
    if not capturer.capture:
        log.warning(
            "numscope: the script trained no model in this process, so NOTHING IS CAPTURED."
        )


def check_script(script: str) -> None:
    if not Path(script).is_file():
        raise InputError(f"There is no script {script!r}. Put numscope's options before its name.")


def run_as_main(script: str, arguments: Sequence[str]) -> None:
    """Run a script as `python script arguments` would."""
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


def run_with(follower: ModelFollower, script: str, arguments: Sequence[str]) -> None:
    """Run a script, and tell `follower` of its model."""
    with _ModelFinder(follower).searching():
        run_as_main(script, arguments)


class _Capturer:
    def __init__(
        self,
        given: dict[str, Any],
        chosen: Settings,
        companion: Companion | None,
        on_run: Callable[[str, str], None],
    ) -> None:
        self._on_run = on_run
        self._given, self._chosen, self._companion = given, chosen, companion
        self.for_inference = bool(companion and companion.for_inference)
        self.capture: Capture | None = None
        self._session: Session | None = None

    def start(self, chunks: list[nn.Module]) -> None:
        if self._companion:
            self._companion.start(chunks, self._chosen)
        capture = self.capture = attach(chunks, **self._given)
        session = self._session = session_behind(capture)
        if session is None:
            return

        store = open_files(self._chosen.store).locate()

        def begin(step: int) -> None:
            if session.identity.rank == 0:
                self._on_run(store, session.identity.run)
            if self._companion:
                self._companion.go_to_step(step)

        if self._given["stop_after"]:
            session.clock.listeners.append(_ExitWhenFinished(session.schedule, session.clock))
        session.on_run = begin
        if session.has_run:
            begin(session.clock.step.number)

    def join_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._companion:
            self._companion.join_call(module, args)
        if self._session and not self._session.clock.closed:
            self._session.stack.before_module(module, args, depth=JOIN_DEPTH)

    def other_model(self, model: nn.Module) -> None:
        if self._session is None:
            return
        kind = type(model).__name__
        message = (
            f"The script also trains a {kind}, and `numscope run` captures one model. Call "
            "capture.attach on a module that holds both."
        )
        log.warning("numscope: %s", message)
        if self._session.records_here:
            self._session.schedule.other_models[f"other model: {kind}"] = message


class _ExitWhenFinished(StepListener):
    def __init__(self, schedule: Schedule, clock: StepClock) -> None:
        self._schedule, self._clock, self._has_exited = schedule, clock, False

    def step_ended(self) -> None:
        # A later stage of a pipeline would wait for ever for the next step's first activations.
        if self._clock.optimizers.trainer:
            self.step_numbered()

    def step_numbered(self) -> None:
        if self._schedule.is_finished and not self._has_exited:
            self._has_exited = True
            sys.exit(0)


class _ModelFinder:
    """The model is the outermost module around the first optimizer's parameters, or else around
    the first module that runs with gradients. In Megatron it is the list of pipeline chunks.
    """

    def __init__(self, follower: ModelFollower) -> None:
        self._follower, self._chunks = follower, list[nn.Module]()

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        original = Optimizer.__init__

        def construct(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not self._chunks:
                self._start_around(parameter_ids(optimizer))
            if self._chunks:
                self._report_other_models(optimizer)

        self._hook()
        torch_private.watch_compiling(self._unhook, self._hook, True)
        try:
            with patched(Optimizer, "__init__", construct):
                yield
        finally:
            self._stop_searching()

    def _stop_searching(self) -> None:
        torch_private.watch_compiling(self._unhook, self._hook, False)
        self._unhook()

    def _hook(self) -> None:
        self._handle = register_module_forward_pre_hook(self._before_module)

    def _unhook(self) -> None:
        self._handle.remove()

    @torch_private.never_compiled
    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or torch_private.compiler_callback() is not None:
            return
        weights = [p for p in module.parameters() if p.dim() > 1]
        if not self._follower.for_inference:
            weights = [p for p in weights if p.requires_grad and torch.is_grad_enabled()]
        if weights:
            self._start_around({id(p) for p in weights})
            if self._chunks:
                self._follower.join_call(module, args)

    def _start_around(self, parameters: set[int]) -> None:
        if (model := find_model(parameters)) is not None:
            chunks = chunks_in_call() or [model]
            self._stop_searching()
            self._follower.start(chunks)
            self._chunks = chunks

    def _report_other_models(self, optimizer: Optimizer) -> None:
        others = {id(p) for p in optimized_parameters(optimizer) if is_matrix(p)}
        others -= {id(p) for chunk in self._chunks for p in chunk.parameters()}
        while others and (model := find_model(others)) is not None:
            others -= set(map(id, model.parameters()))
            self._follower.other_model(model)


def find_model(parameters: set[int]) -> nn.Module | None:
    """Return the outermost of the modules that hold the most of these parameters' ids."""

    def rank(module: nn.Module) -> tuple[int, bool, int]:
        held = sum(id(parameter) in parameters for parameter in module.parameters())
        # A TorchScript export shares the model's parameters.
        return (
            held,
            not isinstance(module, torch.jit.ScriptModule),
            sum(1 for _ in module.modules()),
        )

    model = max(
        filter(torch_private.is_initialized, find_instances(nn.Module)), key=rank, default=None
    )
    return model if model is not None and rank(model)[0] else None
