"""One step's watched tensors: where each was seen, and its smallest and largest value."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from numscope.capture import placement
from numscope.kernels.readings import Readings

# Marks of a figure. Without STRICT, -inf is taken to be a mask's. UNTAKEN came into the model,
# and went to no layer as it was. RESULT left the model.
STRICT, INHERITED, BACKWARD, HALF, UNTAKEN, RESULT = 1, 2, 4, 8, 16, 32
# Masks that are not -inf add -10,000 or less to a score.
MASKED = -5e3
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Place(NamedTuple):
    module: str
    role: str
    name: str | None = None


def is_within(module: str, other: str) -> bool:
    return not other or f"{module}.".startswith(f"{other}.")


class Places:
    """Numbers that stay the same from step to step."""

    def __init__(self) -> None:
        self.all: list[Place] = []
        # Modules that hold fused experts. Their buffers have spare rows, which may hold anything.
        self.padded: set[str] = set()
        # Where a NaN or inf has been seen that did no harm.
        self.contained: set[Place] = set()
        self._numbers: dict[tuple[str, str, str | None], int] = {}

    def may_hold_padding(self, place: Place) -> bool:
        is_weight = place.role in ("weight", "param", "grad_weight")
        return not is_weight and any(is_within(place.module, module) for module in self.padded)

    def number_of(self, module: str, role: str, parameter: str | None = None) -> int:
        """`parameter` is its name within the module."""
        number = self._numbers.get((module, role, parameter))
        if number is None:
            number = self._numbers[module, role, parameter] = len(self.all)
            name = parameter and (f"{module}.{parameter}" if module else parameter)
            self.all.append(Place(module, role, name))
        return number


@dataclass(frozen=True)
class Figures:
    """On the host. Each array has an entry for each figure."""

    order: np.ndarray
    place: np.ndarray
    micro_batch: np.ndarray
    marks: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def bad(self) -> np.ndarray:
        """NaN in an argument such as the labels may be meant, and matters only if it spreads."""
        return self.not_finite & ~self.marked(UNTAKEN)

    @property
    def not_finite(self) -> np.ndarray:
        return ~(self.high < np.inf) | ((self.low == -np.inf) & self.marked(STRICT))

    @property
    def amax(self) -> np.ndarray:
        """What a mask adds does not count."""
        counts = self.low > np.where(self.marked(STRICT), -np.inf, MASKED)
        return np.maximum(abs(self.high), np.where(counts, -self.low, 0))

    def marked(self, mark: int) -> np.ndarray:
        return self.marks & mark != 0

    def worst_of_each_place(self) -> "Figures":
        """The first that is not finite, or else the largest; in execution order."""
        ranked = np.lexsort((self.order, -np.where(self.not_finite, np.inf, self.amax), self.place))
        chosen = np.sort(ranked[np.diff(self.place[ranked], prepend=-1) != 0])
        return Figures(*(values[chosen] for values in vars(self).values()))


class FigureLog:
    """On the device, in execution order."""

    def __init__(self) -> None:
        self.readings = Readings()
        # For each figure: its index in the readings, its place, its micro-batch and its marks.
        self._entries = array("q")

    def add(self, x: torch.Tensor, place: int, micro_batch: int, marks: int) -> int | None:
        """The figure's number; None for a tensor that has no values to read."""
        if type(x) not in _PLAIN:
            x = placement.local(x)
            if placement.is_wrapper(x):
                return None
        dense = x.layout is torch.strided and not (x.is_nested or x.is_meta)
        if not (dense and x.dtype in DTYPES and x.numel()):
            return None
        if not x.is_contiguous():
            # aminmax would copy a transposed tensor first.
            x = x.t() if x.dim() == 2 else x.permute(sorted(range(x.dim()), key=x.stride)[::-1])
        marks |= HALF if x.dtype is torch.float16 else 0
        self._entries.extend((self.readings.add(*torch.aminmax(x)), place, micro_batch, marks))
        return len(self._entries) // 4 - 1

    def amend(self, figure: int, marks: int, place: int | None) -> None:
        self._entries[4 * figure + 3] |= marks
        if place is not None:
            self._entries[4 * figure + 1] = place
            self._entries[4 * figure + 3] &= ~UNTAKEN

    def figures(self) -> Figures:
        index, place, micro_batch, marks = np.array(self._entries).reshape(-1, 4).T
        values = self.readings.values()
        order = np.arange(len(index))
        return Figures(order, place, micro_batch, marks, values[index], values[index + 1])
