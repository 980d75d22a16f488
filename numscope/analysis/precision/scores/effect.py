"""The predicted effect of rounding on training, and the limits that grade it."""

import math
import operator
from dataclasses import dataclass
from typing import Literal

# Multiples of the batch's noise: what is safe stays under the first even at worst, and over the
# second, training ends behind. docs/reference/verdicts.md has the runs.
LIMIT, UNSAFE_LIMIT = 0.2, 0.25
# A bias often harms so much more than noise of the same energy. It may also be harmless, so this
# weight keeps a recipe from being safe, and never makes it unsafe.
BIAS_WEIGHT = 4.0
# A gradient that a ReLU switches near a tie is as good a sample as the one that it replaces, so it
# harms at most so much as other error of the same energy.
SWITCH_WEIGHT = 0.25


@dataclass(frozen=True)
class Effect:
    """What rounding some GEMMs does to the weights' gradients. Every field adds up over GEMMs."""

    # What it adds to the squared relative error of the gradients.
    damage: float = 0.0
    # The same error over the batch's own noise: the part that averages out, and the rest.
    noise: float = 0.0
    bias: float = 0.0
    # `weighed` as it would be if the scores were as far too low as they have been measured to be.
    most: float = 0.0

    def __add__(self, other: "Effect") -> "Effect":
        return Effect(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def gradient_error(self) -> float:
        return math.sqrt(self.damage)

    @property
    def weighed(self) -> float:
        return self.noise + BIAS_WEIGHT * self.bias

    @property
    def unweighed(self) -> float:
        """The same with bias counted once, which decides unsafe."""
        return self.noise + self.bias

    @property
    def size(self) -> float:
        """The error as a multiple of the batch's own noise."""
        return math.sqrt(self.weighed)

    @property
    def grade(self) -> Literal["safe", "marginal", "unsafe"]:
        if self.most <= LIMIT**2:
            return "safe"
        return "marginal" if self.unweighed <= UNSAFE_LIMIT**2 else "unsafe"
