"""Counts steps, by the same signs as capture: an optimizer's step, or a GradScaler's."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from numscope.capture.faults import Faults
from numscope.capture.optimizers import OptimizerWatch

log = logging.getLogger("numscope")


def _ignore(*_: object, **__: object) -> None:
    pass


class Clock:
    def __init__(self, chunks: Sequence[nn.Module], step: int, has_ranges: bool) -> None:
        self.step, self.by_hand = step, False
        self.on_step: Callable[[], None] = lambda: None
        self._passes, self._unchecked = 0, has_ranges
        self._optimizers = OptimizerWatch(chunks, self, Faults(True, _ignore, _ignore))

    def close(self) -> None:
        self._optimizers.close()

    def go_to(self, step: int) -> None:
        self.step, self._passes = step, 0
        self.on_step()

    def note_training_pass(self) -> None:
        self._passes += 1
        if self._passes == 2 and self._unchecked and not self.by_hand:
            self._unchecked = False
            if not self._optimizers.any_trains_the_model():
                log.warning(
                    "numscope: the plan has step ranges, but no optimizer trains the model, so "
                    "STEPS ARE NOT COUNTED. Call the simulation's step() at the end of each."
                )

    def after_update(self, optimizer: Optimizer) -> None:
        # Several optimizers in a row make one step.
        if self._passes and not self.by_hand:
            self.go_to(self.step + 1)

    def before_update(self, optimizer: Optimizer | None) -> None:
        pass

    def loss_scaled(self, scale: torch.Tensor) -> None:
        pass

    def unscaled(self, optimizer: Optimizer) -> None:
        pass
