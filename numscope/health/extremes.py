"""One step's watched tensors: where each was seen, and its smallest and largest value."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from numscope.kernels.extremes import keys
from numscope.kernels.extremes.readings import PLAIN, ExtremesReadings, Queue
from numscope.tracing.tensors import is_wrapper, local

# Masks that are not -inf add -10,000 or less to a score.
MASKED = -5e3
DTYPES = keys.DTYPES


class Mark:
    """The bits that describe an entry. They are plain ints, as an enum is slow in a hook."""

    # Without STRICT, -inf is taken to be a mask's.
    STRICT, INHERITED, BACKWARD, HALF = 1, 2, 4, 8
    # UNUSED came into the model, and went to no layer as it was. RESULT left the model.
    UNUSED, RESULT = 16, 32
    # An earlier tensor of the step could not be read, and has no entry.
    AFTER_UNREAD = 64


class TensorPlace(NamedTuple):
    module: str
    role: str
    name: str | None = None


def is_within(module: str, other: str) -> bool:
    return not other or f"{module}.".startswith(f"{other}.")


class Places:
    """Gives each place an index that stays the same from step to step."""

    def __init__(self) -> None:
        self.all: list[TensorPlace] = []
        # Modules that hold fused experts. Their buffers have spare rows, which may hold anything.
        self.padded: set[str] = set()
        # Where a NaN or inf has been seen that did no harm.
        self.contained: set[TensorPlace] = set()
        self._numbers: dict[tuple[str, str, str | None], int] = {}

    def may_hold_padding(self, place: TensorPlace) -> bool:
        is_weight = place.role in ("weight", "param", "grad_weight")
        return not is_weight and any(is_within(place.module, module) for module in self.padded)

    def index(self, module: str, role: str, parameter: str | None = None) -> int:
        """Return the index of a place. `parameter` is a name within the module."""
        number = self._numbers.get((module, role, parameter))
        if number is None:
            number = self._numbers[module, role, parameter] = len(self.all)
            name = parameter and (f"{module}.{parameter}" if module else parameter)
            self.all.append(TensorPlace(module, role, name))
        return number


@dataclass(frozen=True)
class Extremes:
    """A step's extremes on the host. Each array has an entry for each watched tensor."""

    order: np.ndarray
    place: np.ndarray
    micro_batch: np.ndarray
    marks: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def bad(self) -> np.ndarray:
        """Which entries are at fault. A NaN in an unused argument, such as labels, may be meant."""
        return self.not_finite & ~self.marked(Mark.UNUSED)

    @property
    def not_finite(self) -> np.ndarray:
        return ~(self.high < np.inf) | ((self.low == -np.inf) & self.marked(Mark.STRICT))

    @property
    def amax(self) -> np.ndarray:
        """The largest magnitudes, without what a mask adds."""
        counts = self.low > np.where(self.marked(Mark.STRICT), -np.inf, MASKED)
        return np.maximum(abs(self.high), np.where(counts, -self.low, 0))

    def marked(self, mark: int) -> np.ndarray:
        return self.marks & mark != 0

    def worst_of_each_place(self) -> "Extremes":
        """Keep each place's first entry that is not finite, or else its largest, in order."""
        ranked = np.lexsort((self.order, -np.where(self.not_finite, np.inf, self.amax), self.place))
        chosen = np.sort(ranked[np.diff(self.place[ranked], prepend=-1) != 0])
        return Extremes(*(values[chosen] for values in vars(self).values()))


class ExtremesLog:
    """Gathers extremes on the device, in execution order."""

    def __init__(self) -> None:
        self.found = ExtremesReadings()
        self.readings = self.found.transfers
        # For each entry: its index in what was found, its place, its micro-batch and its marks.
        self._entries = array("q")

    def add(
        self,
        x: torch.Tensor,
        place: int,
        micro_batch: int,
        marks: int,
        index: int | None = None,
        queue: Queue | None = None,
    ) -> int | None:
        """Add a tensor, and return the number of its entry; None if it has no values to read.

        `index` says where in `found` its extremes are, if it has been read already.
        """
        if index is None:
            if type(x) not in PLAIN:
                x = local(x)
                if is_wrapper(x):
                    return None
            if (index := self.found.add(x, queue)) is None:
                return None
        marks |= Mark.HALF if x.dtype is torch.float16 else 0
        self._entries.extend((index, place, micro_batch, marks))
        return len(self._entries) // 4 - 1

    def index(self, entry: int) -> int:
        return self._entries[4 * entry]

    def amend(self, entry: int, marks: int, place: int | None) -> None:
        self._entries[4 * entry + 3] |= marks
        if place is not None:
            self._entries[4 * entry + 1] = place
            self._entries[4 * entry + 3] &= ~Mark.UNUSED

    def extremes(self) -> Extremes:
        entries = np.array(self._entries).reshape(-1, 4)
        unread = np.isin(entries[:, 0], [*self.found.unread])
        entries[unread.cumsum() > 0, 3] |= Mark.AFTER_UNREAD
        index, place, micro_batch, marks = entries[~unread].T
        low, high = self.found.values()[index].T
        return Extremes(np.arange(len(index)), place, micro_batch, marks, low, high)
