"""Chooses the steps to capture, and makes sure that each is recorded whole or stored as missed."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from numscope.capture.coverage import FUSED, WeightUses
from numscope.capture.recorder import Recorder
from numscope.capture.taps.numbering import CallNumbers
from numscope.capture.taps.parameters import ParameterTap
from numscope.config.schedule import is_due
from numscope.config.settings import Settings
from numscope.display.text import list_some
from numscope.health.triggers import Triggers, widen_selection
from numscope.tracing import torch_private
from numscope.tracing.calls import MicroBatch
from numscope.tracing.clock import StepListener
from numscope.tracing.layers import Layers, has_pass_roles
from numscope.tracing.stack import ModuleStack


class Schedule(StepListener):
    def __init__(
        self,
        stack: ModuleStack,
        settings: Settings,
        recorder: Recorder,
        triggers: Triggers,
        open_run: Callable[[], bool],
    ) -> None:
        self._stack, self._clock, self._settings = stack, stack.clock, settings
        self._recorder, self._queue, self._errors = recorder, recorder.queue, recorder.errors
        self._triggers, self._open_run = triggers, open_run
        self.captured_steps = 0
        # Other models that the job trains, each with why it is missed on every captured step.
        self.other_models: dict[str, str] = {}
        # The optimizers whose gradients a GradScaler has unscaled on this step.
        self._unscaled = WeakSet[Optimizer]()
        self.step_numbered()

    @property
    def is_finished(self) -> bool:
        return self.captured_steps == self._settings.stop_after

    def current_batch(self) -> MicroBatch:
        """Return the training micro-batch in progress, or else one that stands for the step."""
        step = self._clock.step
        return (None if step.ended else step.batches.get((0, True))) or self._whole_step

    def wants_passes(self) -> bool:
        return self._clock.step.captured and (self._settings.roles != () or self._triggered)

    def step_numbered(self) -> None:
        step = self._clock.step
        self._whole_step, self.numbers = MicroBatch(step.number, None), CallNumbers()
        self._parameters: ParameterTap | None = None
        self._unscaled.clear()
        self._recorder.begin_step()
        self._queue.begin_step(step.number)
        self._scheduled = is_due(step.number, self._settings.every) and not self.is_finished
        step.captured, self._triggered = self._scheduled, False

    def step_started(self) -> None:
        step, stack = self._clock.step, self._stack
        due = self._triggers.take(step.number)
        step.captured |= bool(due)
        if step.captured and self._settings.when_full == "drop" and self._queue.behind:
            step.captured = self._scheduled = False
            message = f"Step {step.number} was dropped: the store is behind."
            self._queue.event("step_dropped", message)
            self._errors.miss("dropped", "The store was behind, and when_full is drop.")
            self._errors.notice(
                "dropping", "The store is behind, so whole steps are being dropped."
            )
        self.captured_steps += self._scheduled
        if step.captured or (self._settings.watch and stack.layers.is_stale()):
            stack.layers = Layers(stack.layers.chunks, self._settings)
        if step.captured and due:
            self._triggered = True
            self._recorder.triggered = widen_selection(stack.layers, due, self._scheduled)
        if self.wants_passes():
            self._recorder.uses = WeightUses(stack.layers, self._errors)

    def step_finished(self) -> None:
        self._recorder.saw_every_step &= self._scheduled
        self._errors.guarded(self.finish_records)(True)
        self.check_step_had_records()

    def step_overran(self, passes: int) -> None:
        step = self._clock.step
        if step.captured:
            self._errors.miss("dropped", "No end of the step was found.")
        step.captured = False
        self._errors.notice(
            "no_step_end",
            f"Step {step.number} has had {passes:,} forward passes and no optimizer "
            "step, so the rest of it is not captured. Call cap.step() at the end of each step.",
        )

    def inference_began(self) -> None:
        if not self._settings.evaluation:
            self._queue.hold()

    def discard_inference(self) -> bool:
        if discarded := self._queue.discard():
            self.captured_steps = 0
        return discarded

    def loss_scaled(self, scale: torch.Tensor) -> None:
        if self._clock.step.captured:
            with torch_private.Isolated():
                self._recorder.loss_scale = scale.clone()

    def unscaled(self, optimizer: Optimizer) -> None:
        self._unscaled.add(optimizer)

    def before_update(self, optimizer: Optimizer | None, owns: bool) -> None:
        step, layers = self._clock.step, self._stack.layers
        if not (step.captured and step.started and self._clock.has_trained):
            return
        self._parameters = self._parameters or ParameterTap(layers, self._recorder, step.number)
        # A fused optimizer takes the loss scale out itself.
        scale = getattr(optimizer, "grad_scale", None)
        if scale is None and (scale := self._recorder.loss_scale) is not None:
            # Once the GradScaler has unscaled a gradient, store 1, not NULL, so that analyses know
            # that an inf here means a skipped step.
            scale = torch.ones_like(scale) if optimizer in self._unscaled else scale
        self._parameters.record(optimizer, scale)

    def after_update(self, optimizer: Optimizer, owns: bool) -> None:
        # An optimizer that a GradScaler skipped has had no `before_update`.
        self.before_update(optimizer, owns)
        # ZeRO steps its optimizer once for each group.
        if not self._clock.optimizers.in_trainer:
            self._record_state([optimizer])
        # torch.distributed.checkpoint steps an optimizer at a rate of 0, to make its state.
        rates = (group.get("lr", 1) for group in optimizer.param_groups)
        if not self._clock.has_trained and any(rates) and self._open_run():
            self._errors.notice(
                "no_records",
                "The model's optimizer stepped, but no forward pass of its modules was seen, so "
                "NOTHING IS CAPTURED. Attach the model that is called, before its forward pass.",
            )

    def trainer_stepped(self, skipped: bool, norm: Any) -> None:
        if trainer := self._clock.optimizers.trainer:
            self._record_state(trainer.optimizers)

    def _record_state(self, optimizers: list[Optimizer]) -> None:
        if self._settings.optimizer_state and self._parameters:
            for optimizer in optimizers:
                self._parameters.record_state(optimizer)

    def note_interruption(self) -> None:
        """Note that the process ends early, so that half a step does not pass for a whole one."""
        if self._clock.step.captured and not self._clock.between_steps and self.captured_steps == 1:
            message = "The job was stopped in the middle of the only step that it captured."
            self._errors.miss("interrupted", message)

    def finish_records(self, step_is_over: bool) -> None:
        """Record the parameters that no optimizer took, and store which weights were missed."""
        if self._parameters and step_is_over:
            self._parameters.record(None, self._recorder.loss_scale)
        self._queue.launch()
        uses, step = self._recorder.uses, self._clock.step.number
        if uses is None:
            return
        missed = [miss for miss in uses.missed() if miss[0].records_passes(step)]
        for name, message in self.other_models.items():
            self._errors.miss("unsupported", message, name)
        # The user has been told of a fused kernel, and has asked for an included module's edges.
        news = [layer for layer, _, where in missed if where != FUSED and not layer.boundaries]
        news = [layer for layer in news if layer.name not in self._queue.missed_modules]
        for layer, name, where in missed:
            message = f"Its {name} is multiplied by {where}."
            self._errors.miss("unsupported", message, layer.name)
        if names := list(dict.fromkeys(layer.name or "the model" for layer in news)):
            self._errors.notice(
                "layer_not_captured",
                f"The products of {list_some(names, 1)} are NOT CAPTURED, so their verdicts are "
                "unknown. cap.coverage() says why. To leave them out on purpose, use exclude.",
            )

    def check_step_had_records(self) -> None:
        step, roles = self._clock.step, self._settings.roles
        expected = self._scheduled and step.started and has_pass_roles(roles)
        expected = expected and self._stack.layers.any_selected
        if expected and not self._settings.layers and not self._recorder.step_has_records:
            if roles is None and not self._queue.missed_modules:
                self._errors.miss("unsupported", "The step gave no records of any layer.")
            self._errors.notice(
                "no_records",
                f"Step {step.number} was to be captured, but GAVE NO RECORDS of any layer. "
                "cap.coverage() says why for each weight.",
            )
