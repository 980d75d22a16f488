"""The step clock: it counts steps and micro-batches, and tells its listeners."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from numscope.tracing.calls import MicroBatch
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layer
from numscope.tracing.optimizers import ManualUpdates, OptimizerHooks, UpdateListener, parameter_ids
from numscope.tracing.trainers.trainer import Trainer

# So many forward passes in one step mean that its end was missed.
MAX_MICRO_BATCHES = 4096


@dataclass(eq=False)
class Step:
    number: int
    # Whether a pass has run; whether the weights have then been updated; whether a pass trained.
    started: bool = False
    ended: bool = False
    trained: bool = False
    # Set by the listener that records this step's tensors.
    captured: bool = False
    # The latest micro-batch of each pipeline chunk, in training and in evaluation.
    batches: dict[tuple[int, bool], MicroBatch] = field(default_factory=dict)
    optimizers: WeakSet[Optimizer] = field(default_factory=WeakSet)


class StepListener(UpdateListener):
    def wants_passes(self) -> bool:
        """Return whether this step's passes must be followed through the model's modules."""
        return False

    def step_numbered(self) -> None:
        """`clock.step` is a new step, on which nothing has run."""

    def step_started(self) -> None:
        """The step's first pass is about to run."""

    def step_ended(self) -> None:
        """An optimizer has ended the step. Other optimizers may still follow."""

    def step_finished(self) -> None:
        """Nothing more belongs to the step, and the next is about to be numbered."""

    def step_overran(self, passes: int) -> None:
        """The step has had so many training passes, and no more are followed."""

    def inference_began(self) -> None:
        """Nothing seems to train the model, so from now on each pass is a step."""

    def discard_inference(self) -> bool:
        """Forget those steps, as training has begun after all. Return False if it is too late."""
        return True


class StepClock(UpdateListener):
    """A step ends when an optimizer steps. The next begins with the next training pass, so that
    what is logged in between, and other optimizers' steps, still belong to the old one.

    With `optimizer_only`, the next step begins at once, and neither updates by hand nor inference
    make steps. With `evaluation`, passes without gradients get micro-batches too.

    Under Megatron or DeepSpeed a step ends when the trainer's update returns, and takes the
    trainer's number for it.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        errors: ErrorLog,
        evaluation: bool = False,
        optimizer_only: bool = False,
    ) -> None:
        self._chunks, self._errors = chunks, errors
        self._evaluation, self._optimizer_only = evaluation, optimizer_only
        self.listeners: list[StepListener] = []
        # Asked before every pass, without the lock, whether the pass is to be counted.
        self.is_ready: Callable[[], bool] = lambda: True
        # Called with a step's number when the trainer's count leaps, as on loading a checkpoint.
        self.leap_to: Callable[[int], None] = self.go_to
        # What the trainer's count will be on the next step, unless it leaps.
        self._next_iteration: int | None = None
        # False if the user has said where the steps begin.
        self.starts_at_trainers_step = True
        self.step, self.last_pass_time = Step(0), time.time()
        # While `by_hand` is set, the ends of steps are not detected.
        self.by_hand = self.has_trained = self.closed = False
        self._inferring_since: int | None = None
        self._optimizer_exists: bool | None = None
        self._manual: ManualUpdates | None = None
        self._lacks_optimizer, self._earlier_optimizers = False, 0
        self.optimizers = OptimizerHooks(chunks, self._tell_of_update, errors)
        # Held while a step begins or ends. SIGTERM's thread takes it to save between those.
        self.lock = self.optimizers.lock

    @property
    def between_steps(self) -> bool:
        return self.step.ended or not self.step.started

    @property
    def needs_passes(self) -> bool:
        """Whether the clock or a listener must hear of the next pass."""
        is_searching = self._inferring_since is not None or self._manual is not None
        return is_searching or self.between_steps or self._has_followers()

    @property
    def is_mid_update(self) -> bool:
        """Whether some of the model's optimizers have stepped, and others may be about to."""
        if not self.step.ended or 0 < self._earlier_optimizers <= len(self.step.optimizers):
            return False
        updated = set[int]().union(*map(parameter_ids, self.step.optimizers))
        trained = {id(p) for chunk in self._chunks for p in chunk.parameters() if p.requires_grad}
        return bool(trained & updated and trained - updated)

    def go_to(self, number: int) -> None:
        self._earlier_optimizers, self.step = len(self.step.optimizers), Step(number)
        self._tell(lambda each: each.step_numbered())

    def advance_by_hand(self) -> None:
        """End the step, and stop detecting the ends of later ones."""
        just_advanced = self._optimizer_only and self._earlier_optimizers and not self.step.started
        was_by_hand, self.by_hand, self._inferring_since = self.by_hand, True, None
        self._stop_watching_weights()
        if was_by_hand or not just_advanced:
            self._tell(lambda each: each.before_update(None, True))
            self._advance()

    def begin_pass(
        self, layer: Layer, is_root: bool, training: bool, arguments: Sequence[Any]
    ) -> MicroBatch | None:
        """Count a pass that enters the model at `layer`. Return its micro-batch, if followed."""
        if not self.is_ready():
            return None
        with self.lock:
            self.last_pass_time = time.time()
            if training:
                self._before_training()
            elif not self._before_evaluation(is_root and layer.chunk == 0):
                return None
            if not self.step.started:
                self.step.started = True
                self._tell(lambda each: each.step_started())
            if not self._has_followers():
                return None
            return self._find_micro_batch(layer, is_root, training, arguments)

    def after_update(self, optimizer: Optimizer, owns: bool) -> None:
        self._stop_watching_weights()
        self.step.optimizers.add(optimizer)
        if not self.optimizers.in_trainer:
            self._end_step()

    def trainer_stepped(self, skipped: bool, norm: Any) -> None:
        self._end_step()

    def close(self) -> None:
        self.closed = True
        self.optimizers.close()
        self._stop_watching_weights()

    def _tell(self, event: Callable[[StepListener], None]) -> None:
        for listener in self.listeners:
            try:
                event(listener)
            except Exception as error:
                self._errors.failed(error)

    def _tell_of_update(self, event: Callable[[UpdateListener], None]) -> None:
        self._tell(event)
        event(self)

    def _has_followers(self) -> bool:
        return any(listener.wants_passes() for listener in self.listeners)

    def _end_step(self) -> None:
        if self.has_trained and self.step.started and not self.by_hand:
            self.step.ended = True
            self._tell(lambda each: each.step_ended())
            if self._optimizer_only:
                self._advance()

    def _advance(self) -> None:
        self._tell(lambda each: each.step_finished())
        self.go_to(self.step.number + 1)

    def _before_training(self) -> None:
        if not self.has_trained:
            self.has_trained = True
            first, self._inferring_since = self._inferring_since, None
            if first is not None and all(each.discard_inference() for each in self.listeners):
                # What looked like inference was an evaluation before training.
                self.go_to(first)
            elif first is not None:
                self.step.ended = True
            self.optimizers.find_trainer()
            if not (self.by_hand or self._optimizer_only or self.optimizers.trainer):
                self._manual = ManualUpdates(self._chunks, self._errors)
        elif self._manual and self._manual.saw_backward and not self.step.ended:
            self._lacks_optimizer = self._lacks_optimizer or not self.optimizers.any_is_ours()
            if not self._lacks_optimizer:
                self._stop_watching_weights()
            elif self._manual.happened():
                self._tell(lambda each: each.before_update(None, True))
                self.step.ended = True
                # The parameters that train may have changed.
                self._manual.close()
                self._manual = ManualUpdates(self._chunks, self._errors)
        if self.step.ended:
            self._advance()
        if self.optimizers.trainer and not self.step.trained:
            self._errors.guarded(self._follow_trainer)(self.optimizers.trainer)
        self.step.trained = True

    def _follow_trainer(self, trainer: Trainer) -> None:
        """Leap as far as the trainer's count has leapt, and announce this step's loss scale."""
        iteration, expected, number = trainer.iteration, self._next_iteration, self.step.number
        if expected is None and not number and self.starts_at_trainers_step:
            expected = 0
        self._next_iteration = None if iteration is None else iteration + 1
        leap = 0 if iteration is None or expected is None else iteration - expected
        if leap and not self.by_hand:
            self.leap_to(max(0, number + leap))
        # It is read, as only the last stage of a pipeline would see it applied.
        if (scale := trainer.loss_scale) is not None:
            self._tell(lambda each: each.loss_scaled(scale))

    def _before_evaluation(self, begins_model: bool) -> bool:
        """Return whether the pass counts. In a model that nothing trains, each pass is a step."""
        if self.has_trained or self._optimizer_only:
            return self._evaluation
        if self.by_hand:
            return True
        if self._optimizer_exists is None:
            self._optimizer_exists = self.optimizers.any_is_ours()
        if self._optimizer_exists:
            return self._evaluation
        if self._inferring_since is None:
            self._inferring_since = self.step.number
            self._tell(lambda each: each.inference_began())
        elif begins_model:
            self._advance()
        return True

    def _find_micro_batch(
        self, layer: Layer, is_root: bool, training: bool, arguments: Sequence[Any]
    ) -> MicroBatch | None:
        batch = self.step.batches.get((layer.chunk, training))
        if batch is None or _is_over(batch, layer, is_root, arguments):
            number = 0 if batch is None else (batch.number or 0) + 1
            if number >= MAX_MICRO_BATCHES:
                if training:
                    self._tell(lambda each: each.step_overran(number))
                return None
            batch = MicroBatch(self.step.number, number, training)
            self.step.batches[layer.chunk, training] = batch
        batch.root_ran |= is_root
        batch.entries.setdefault(id(layer.module), len(batch.entries))
        return batch

    def _stop_watching_weights(self) -> None:
        if self._manual:
            self._manual.close()
        self._manual, self._lacks_optimizer = None, False


def _is_over(batch: MicroBatch, layer: Layer, is_root: bool, arguments: Sequence[Any]) -> bool:
    """Return whether a pass that enters the model at `layer` begins the next micro-batch."""
    if is_root or not batch.backward_ran:
        return is_root and (batch.root_ran or batch.backward_ran)
    # A head may go forward and backward in chunks, on activations that the micro-batch made.
    floats = [x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
    turn = batch.entries.get(id(layer.module))
    follows = any(x.requires_grad for x in floats) if turn is None else turn > 0 and bool(floats)
    return not follows
