"""Counts steps and micro-batches, and decides which are captured."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from numscope.capture import torch_private
from numscope.capture.health import triggers
from numscope.capture.health.monitor import Monitor
from numscope.capture.layers import Layers
from numscope.capture.manual_updates import ManualUpdates
from numscope.capture.optimizers import OptimizerWatch
from numscope.capture.outbox import Outbox
from numscope.capture.recorder import Recorder
from numscope.capture.taps.parameters import record_parameters, record_state
from numscope.capture.visits import MicroBatch, UnhookedVisits
from numscope.schema import schedule
from numscope.schema.settings import Settings

# So many forward passes in one step mean that its end was missed.
MAX_MICRO_BATCHES = 4096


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
        self._watching, self._layers_are_fresh = bool(settings.watch), False
        # Told whether module hooks are needed, whenever that may have changed.
        self.on_change: Callable[[bool], None] = lambda needed: None
        self.on_last_step_done: Callable[[], None] = lambda: None
        self._by_hand = self._trained = self._inferring = self._no_optimizer = False
        self._optimizer_exists: bool | None = None
        self._updates: ManualUpdates | None = None
        self.captured = 0
        self.capturing = self._begun = self._ended = False
        self._begin(settings.start_step)
        self._optimizers = OptimizerWatch(chunks, self, self._faults, monitor)

    @property
    def needs_hooks(self) -> bool:
        busy = self.capturing or self._watching or self._inferring or bool(self._updates)
        return busy or self.between_steps

    @property
    def between_steps(self) -> bool:
        return self._ended or not self._begun

    def settle(self) -> None:
        self._faults.guarded(self.monitor.settle)(self._ended)

    def close(self) -> None:
        self._optimizers.close()
        self._stop_watching_updates()

    def current_batch(self) -> MicroBatch | None:
        """The training micro-batch in progress, on a captured step."""
        return None if self._ended else self._batches.get((0, True))

    def count_call(self, name: str) -> int:
        """How often `record` has had this name in the micro-batch, or else in the step."""
        batch = self.current_batch()
        calls = batch.calls if batch else self._calls
        calls[name] += 1
        return calls[name] - 1

    def micro_batch(self, chunk: int, is_root: bool, training: bool) -> MicroBatch | None:
        """Called as a pass enters the model from outside. None if the pass is not captured."""
        self.watched, self.monitor.pulse.progress = None, time.time()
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
        if batch is None or batch.backward_ran or (is_root and batch.root_ran):
            number = 0 if batch is None else (batch.number or 0) + 1
            if number >= MAX_MICRO_BATCHES:
                self._give_up_on_step(training)
                return None
            batch = self._batches[chunk, training] = MicroBatch(self.step, number, training)
        batch.root_ran |= is_root
        self.watched = batch if watched else None
        return batch if captured else None

    def advance_by_hand(self) -> None:
        self._by_hand, self._no_optimizer, self._inferring = True, False, False
        self._outbox.release()
        self._stop_watching_updates()
        self._without_optimizer()
        self._advance()

    def go_to(self, step: int) -> None:
        self._recorder.saw_every_step = False
        self._faults.guarded(self.monitor.end_step)(False)
        self._begin(step)
        self.on_change(self.needs_hooks)

    def before_update(self, optimizer: Optimizer | None) -> None:
        if self.capturing and self._begun and self._trained:
            record_parameters(self.layers, self._recorder, self.step, optimizer, self._recorded)

    def after_update(self, optimizer: Optimizer) -> None:
        # Again, for one that was skipped, or whose forward passes come inside its step (LBFGS).
        self.before_update(optimizer)
        if self._settings.optimizer_state and self.capturing and self._begun:
            record_state(self.layers, self._recorder, self.step, optimizer, self._recorded)
        self._stop_watching_updates()
        if not self._trained:
            self._faults.notice(
                "no_records",
                "The model's optimizer stepped, but no forward pass of its modules was seen, so "
                "NOTHING IS CAPTURED. Attach the model that is called, before its forward pass.",
            )
        elif self._begun and not self._by_hand:
            self._ended = True
            self.on_change(True)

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
                self._begin(self._settings.start_step)
            elif self._inferring:
                self._ended = True
            self._inferring = False
            if not self._by_hand:
                self._updates = ManualUpdates(self._chunks)
        elif self._updates and self._updates.saw_backward and not self._ended:
            self._no_optimizer = self._no_optimizer or not self._optimizers.any_trains_the_model()
            if not self._no_optimizer:
                self._stop_watching_updates()
            elif self._updates.happened():
                self._without_optimizer()
                self._ended = True
        if self._ended:
            self._advance()

    def _before_evaluation(self, chunk: int, is_root: bool) -> bool:
        """Whether to capture it. In a model that nothing trains, each pass is a step."""
        if self._trained or self._by_hand:
            return self._settings.evaluation or not self._trained
        if self._optimizer_exists is None:
            self._optimizer_exists = self._optimizers.any_trains_the_model()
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
        self._recorded: set[int] = set()
        self._calls = Counter[Hashable]()
        self.unhooked = UnhookedVisits()
        self._recorder.begin_step()
        self._outbox.step = step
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
            self._outbox.event(
                "step_dropped", f"Step {self.step} was dropped: the store is behind."
            )
            self._faults.notice(
                "dropping", "The store is behind, so whole steps are being dropped."
            )
        self.captured += self._scheduled
        if self.capturing or (self._watching and not self._layers_are_fresh):
            self.layers, self._layers_are_fresh = Layers(self._chunks, self._settings), True
        if self.capturing and due:
            self._triggered = True
            self._recorder.triggered = triggers.widen(self.layers, due, self._scheduled)
        self._faults.guarded(self.monitor.begin_step)(self.layers, self.capturing)

    def _give_up_on_step(self, training: bool) -> None:
        if training:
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
            self._faults.notice(
                "no_records",
                f"Step {self.step} was to be captured, but GAVE NO RECORDS of any layer. "
                "cap.coverage() says why for each weight.",
            )

    def _stop_watching_updates(self) -> None:
        if self._updates:
            self._updates.close()
        self._updates, self._no_optimizer = None, False
