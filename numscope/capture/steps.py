"""Counts steps and micro-batches, and decides which are captured."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from numscope.capture import termination, torch_private
from numscope.capture.health import triggers
from numscope.capture.health.monitor import Monitor
from numscope.capture.layers import Layer, Layers
from numscope.capture.manual_updates import ManualUpdates
from numscope.capture.optimizers import OptimizerWatch, parameters_of
from numscope.capture.outbox import Outbox
from numscope.capture.recorder import Recorder
from numscope.capture.taps.parameters import Parameters
from numscope.capture.visits import MicroBatch, UnhookedVisits
from numscope.capture.weight_uses import FUSED, WeightUses
from numscope.config import schedule
from numscope.config.settings import Settings

# So many forward passes in one step mean that its end was missed.
MAX_MICRO_BATCHES = 4096


def _is_over(batch: MicroBatch, layer: Layer, is_root: bool, arguments: Sequence[Any]) -> bool:
    """Whether a pass that enters the model at `layer` begins the next micro-batch."""
    if is_root or not batch.backward_ran:
        return is_root and (batch.root_ran or batch.backward_ran)
    # A head may go forward and backward in chunks, on activations that the micro-batch made.
    floats = [x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
    turn = batch.entries.get(id(layer.module))
    follows = any(x.requires_grad for x in floats) if turn is None else turn > 0 and bool(floats)
    return not follows


class Steps:
    """A step ends when an optimizer steps. The next begins with the next training forward pass,
    so that what is logged in between, and other optimizers' steps, still belong to the old one.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        layers: Layers,
        settings: Settings,
        recorder: Recorder,
        outbox: Outbox,
        monitor: Monitor,
    ) -> None:
        self._chunks, self._settings = chunks, settings
        self._recorder, self._outbox, self._faults = recorder, outbox, recorder.faults
        self.layers, self.monitor = layers, monitor
        # The micro-batch of the latest pass, if that is watched.
        self.watched: MicroBatch | None = None
        self._watching = bool(settings.watch)
        # Told whether module hooks are needed, whenever that may have changed.
        self.on_change: Callable[[bool], None] = lambda needed: None
        self.on_last_step_done: Callable[[], None] = lambda: None
        # Asked before every pass into the model whether capture is still on.
        self.on_pass: Callable[[], bool] = lambda: True
        # Called after every update, and every step by hand.
        self.on_progress: Callable[[], None] = lambda: None
        self._first_step = 0
        # By a name for each, why it is missed on every captured step.
        self.other_models: dict[str, str] = {}
        self._by_hand = self._trained = self._inferring = self._no_optimizer = False
        self._optimizer_exists: bool | None = None
        self._updates: ManualUpdates | None = None
        self._parameters: Parameters | None = None
        # The optimizers that have stepped on this step, and those that a GradScaler has unscaled.
        self._stepped, self._unscaled = WeakSet[Optimizer](), WeakSet[Optimizer]()
        self.captured, self.closed = 0, False
        self.capturing = self._begun = self._ended = False
        self._begin(0)
        self.optimizers = OptimizerWatch(chunks, self, self._faults, monitor)
        # Held while a step begins or ends. SIGTERM's thread takes it to save between those.
        self.lock = self.optimizers.lock

    def start_at(self, step: int) -> None:
        """Number the first step."""
        self._first_step, self._recorder.saw_every_step = step, step == 0
        self._begin(step)

    @property
    def needs_hooks(self) -> bool:
        busy = self.capturing or self._watching or self._inferring or bool(self._updates)
        return busy or self.between_steps

    @property
    def between_steps(self) -> bool:
        return self._ended or not self._begun

    @property
    def has_trained(self) -> bool:
        return self._trained

    @property
    def is_mid_update(self) -> bool:
        """Whether some of the model's optimizers have stepped, and others may be about to."""
        if not self._ended or 0 < self._stepped_before <= len(self._stepped):
            return False
        updated = set[int]().union(*map(parameters_of, self._stepped))
        trained = {id(p) for chunk in self._chunks for p in chunk.parameters() if p.requires_grad}
        return bool(trained & updated and trained - updated)

    def settle(self) -> None:
        """Hand over all that is known of the steps so far, waiting for the device."""
        self._faults.guarded(self.finish_records)(self._ended)
        self._faults.guarded(self.monitor.settle)(self._ended)

    def settle_by(self, deadline: float) -> None:
        """The same from another thread, while a pass may be running and the device may be hung."""
        if self._ended:
            self._faults.guarded(self.finish_records)(True)
        self._faults.guarded(self.monitor.settle_by)(deadline, self._ended)

    def note_interruption(self) -> None:
        """The process is ending early. Half a step must not pass for all that the model does."""
        if self.capturing and self._begun and not self._ended and self.captured == 1:
            message = "The job was stopped in the middle of the only step that it captured."
            self._faults.miss("interrupted", message)

    def finish_records(self, step_is_over: bool) -> None:
        """Record the parameters that no optimizer took, and store which weights were missed."""
        if self._parameters and step_is_over:
            self._parameters.record(None, self._recorder.loss_scale)
        uses = self._recorder.uses
        missed = [m for m in uses.missed() if m[0].records_passes(self.step)] if uses else []
        for name, message in self.other_models.items() if uses else ():
            self._faults.miss("unsupported", message, name)
        # The user has been told of a fused kernel, and has asked for an included module's edges.
        news = [layer for layer, _, where in missed if where != FUSED and not layer.boundaries]
        news = [layer for layer in news if layer.name not in self._outbox.missed_modules]
        for layer, name, where in missed:
            message = f"Its {name} is multiplied by {where}."
            self._faults.miss("unsupported", message, layer.name)
        if names := list(dict.fromkeys(layer.name or "the model" for layer in news)):
            others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            self._faults.notice(
                "layer_not_captured",
                f"The products of {names[0]}{others} are NOT CAPTURED, so their verdicts are "
                "unknown. cap.coverage() says why. To leave them out on purpose, use exclude.",
            )

    def close(self) -> None:
        self.closed = True
        self.optimizers.close()
        self._stop_watching_updates()
        if self._recorder.uses:
            self._recorder.uses.close()

    def current_batch(self) -> MicroBatch | None:
        """The training micro-batch in progress, on a captured step."""
        return None if self._ended else self._batches.get((0, True))

    def count_call(self, name: str) -> int:
        """How often `record` has had this name in the micro-batch, or else in the step."""
        batch = self.current_batch()
        calls = batch.calls if batch else self._calls
        calls[name] += 1
        return calls[name] - 1

    def micro_batch(
        self, layer: Layer, is_root: bool, training: bool, arguments: Sequence[Any]
    ) -> MicroBatch | None:
        """Called as a pass enters the model from outside. None if the pass is not captured."""
        termination.wait_for_signal()
        if not self.on_pass():
            return None
        with self.lock:
            return self._micro_batch(layer, is_root, training, arguments)

    def _micro_batch(
        self, layer: Layer, is_root: bool, training: bool, arguments: Sequence[Any]
    ) -> MicroBatch | None:
        self.watched, self.monitor.pulse.progress, chunk = None, time.time(), layer.chunk
        if training:
            self._before_training()
        elif not self._before_evaluation(chunk, is_root):
            return None
        if not self._begun:
            self._begun = True
            self._start_capturing()
        captured = self.capturing and (self._settings.roles != () or self._triggered)
        watched = self._watching and (training or not self._trained)
        if not captured and not watched:
            self.on_change(self.needs_hooks)
            return None
        batch = self._batches.get((chunk, training))
        if batch is None or _is_over(batch, layer, is_root, arguments):
            number = 0 if batch is None else (batch.number or 0) + 1
            if number >= MAX_MICRO_BATCHES:
                self._give_up_on_step(training)
                return None
            batch = self._batches[chunk, training] = MicroBatch(self.step, number, training)
        batch.root_ran |= is_root
        batch.entries.setdefault(id(layer.module), len(batch.entries))
        self.watched = batch if watched else None
        return batch if captured else None

    def advance_by_hand(self) -> None:
        self._by_hand, self._no_optimizer, self._inferring = True, False, False
        self._outbox.release()
        self._stop_watching_updates()
        self._faults.guarded(self._without_optimizer)()
        self._advance()
        self.on_progress()

    def go_to(self, step: int, new_attempt: bool) -> None:
        self._recorder.saw_every_step = False
        self._faults.guarded(self.finish_records)(self._ended)
        self._faults.guarded(self.monitor.end_step)(False)
        self._recorder.identity.attempt += new_attempt
        self._begin(step)
        self.on_change(self.needs_hooks)

    def before_update(self, optimizer: Optimizer | None) -> None:
        if not (self.capturing and self._begun and self._trained):
            return
        self._parameters = self._parameters or Parameters(self.layers, self._recorder, self.step)
        # A fused optimizer takes the loss scale out itself.
        scale = getattr(optimizer, "grad_scale", None)
        if scale is None and (scale := self._recorder.loss_scale) is not None:
            # Once unscaled, store 1 and not NULL, so that analyses know that a scaler is at work.
            scale = torch.ones_like(scale) if optimizer in self._unscaled else scale
        self._parameters.record(optimizer, scale)

    def after_update(self, optimizer: Optimizer) -> None:
        # Again, for one that a GradScaler skipped.
        self._faults.guarded(self.before_update)(optimizer)
        if self._settings.optimizer_state and self._parameters:
            self._faults.guarded(self._parameters.record_state)(optimizer)
        self._stop_watching_updates()
        self._stepped.add(optimizer)
        # torch.distributed.checkpoint steps an optimizer at a rate of 0, to make its state.
        if not self._trained and any(group.get("lr", 1) for group in optimizer.param_groups):
            if not self.on_pass():
                return
            self._faults.notice(
                "no_records",
                "The model's optimizer stepped, but no forward pass of its modules was seen, so "
                "NOTHING IS CAPTURED. Attach the model that is called, before its forward pass.",
            )
        elif self._trained and self._begun and not self._by_hand:
            self._ended = True
            self.on_change(True)
            self.on_progress()

    def unscaled(self, optimizer: Optimizer) -> None:
        self._unscaled.add(optimizer)

    def loss_scaled(self, scale: torch.Tensor) -> None:
        if self.capturing:
            with torch_private.Isolated():
                self._recorder.loss_scale = scale.clone()

    def _without_optimizer(self) -> None:
        self.before_update(None)
        self._faults.guarded(self.monitor.before_update)(None, True)

    def _before_training(self) -> None:
        if not self._trained:
            self._trained = True
            if self._inferring and self._outbox.discard():
                # What looked like inference was an evaluation before training.
                self.captured = 0
                self._begin(self._first_step)
            elif self._inferring:
                self._ended = True
            self._inferring = False
            if not self._by_hand:
                self._updates = ManualUpdates(self._chunks, self._faults)
        elif self._updates and self._updates.saw_backward and not self._ended:
            self._no_optimizer = self._no_optimizer or not self.optimizers.any_trains_the_model()
            if not self._no_optimizer:
                self._stop_watching_updates()
            elif self._updates.happened():
                self._without_optimizer()
                self._ended = True
                # The parameters that train may have changed.
                self._updates.close()
                self._updates = ManualUpdates(self._chunks, self._faults)
        if self._ended:
            self._advance()

    def _before_evaluation(self, chunk: int, is_root: bool) -> bool:
        """Whether to capture it. In a model that nothing trains, each pass is a step."""
        if self._trained or self._by_hand:
            return self._settings.evaluation or not self._trained
        if self._optimizer_exists is None:
            self._optimizer_exists = self.optimizers.any_trains_the_model()
        if self._optimizer_exists:
            return self._settings.evaluation
        if not self._inferring:
            self._inferring = True
            if not self._settings.evaluation:
                self._outbox.hold()
        elif is_root and chunk == 0:
            self._advance()
        return True

    def _advance(self) -> None:
        self._faults.guarded(self.finish_records)(True)
        self.check_step_had_records()
        self._faults.guarded(self.monitor.end_step)(self._trained or self._by_hand)
        self._recorder.saw_every_step &= self._scheduled
        was_last = self._scheduled and self.captured == self._settings.stop_after
        self._begin(self.step + 1)
        self.on_change(self.needs_hooks)
        if was_last:
            self.on_last_step_done()

    def _begin(self, step: int) -> None:
        self.step, self._begun, self._ended = step, False, False
        self._batches: dict[tuple[int, bool], MicroBatch] = {}
        self._parameters = None
        self._stepped_before = len(self._stepped)
        self._stepped.clear()
        self._unscaled.clear()
        self._calls = Counter[Hashable]()
        self.unhooked = UnhookedVisits()
        self._recorder.begin_step()
        self._outbox.begin_step(step)
        finished = self.captured == self._settings.stop_after
        self.capturing = self._scheduled = (
            schedule.is_due(step, self._settings.every) and not finished
        )
        self._triggered = False
        self.monitor.number_step(step)

    def _start_capturing(self) -> None:
        due = self.monitor.triggers.take(self.step)
        self.capturing |= bool(due)
        if self.capturing and self._settings.when_full == "drop" and self._outbox.behind:
            self.capturing = self._scheduled = False
            message = f"Step {self.step} was dropped: the store is behind."
            self._outbox.event("step_dropped", message)
            self._faults.miss("dropped", "The store was behind, and when_full is drop.")
            self._faults.notice(
                "dropping", "The store is behind, so whole steps are being dropped."
            )
        self.captured += self._scheduled
        if self.capturing or (self._watching and self.layers.is_stale()):
            self.layers = Layers(self._chunks, self._settings)
        if self.capturing and due:
            self._triggered = True
            self._recorder.triggered = triggers.widen(self.layers, due, self._scheduled)
        if self.capturing and (self._settings.roles != () or due):
            self._recorder.uses = WeightUses(self.layers, self._faults)
        self._faults.guarded(self.monitor.begin_step)(self.layers, self.capturing)

    def _give_up_on_step(self, training: bool) -> None:
        if training:
            if self.capturing:
                self._faults.miss("dropped", "No end of the step was found.")
            self.capturing = False
            self._faults.notice(
                "no_step_end",
                f"Step {self.step} has had {MAX_MICRO_BATCHES:,} forward passes and no optimizer "
                "step, so the rest of it is not captured. Call cap.step() at the end of each step.",
            )

    def check_step_had_records(self) -> None:
        roles, sections = self._settings.roles, self._settings.layers
        only_parameters = roles is not None and all(role.startswith("param") for role in roles)
        expected = self._scheduled and self._begun and not only_parameters and not sections
        if expected and not self._recorder.step_has_records:
            if roles is None and not self._outbox.missed_modules:
                self._faults.miss("unsupported", "The step gave no records of any layer.")
            self._faults.notice(
                "no_records",
                f"Step {self.step} was to be captured, but GAVE NO RECORDS of any layer. "
                "cap.coverage() says why for each weight.",
            )

    def _stop_watching_updates(self) -> None:
        if self._updates:
            self._updates.close()
        self._updates, self._no_optimizer = None, False
