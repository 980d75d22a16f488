"""Measures a tensor once, though several layers or micro-batches show it."""

import weakref
from collections.abc import Callable, Hashable

import torch

from numscope.formats import OperandCast
from numscope.kernels.reduction import Pending, Result
from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall

# Each takes about 40 KB on the host until its step ends. Any others are measured every time.
MAX_WEIGHTS = 4096

Casts = tuple[OperandCast, ...]


class _Shared:
    """A reduction that is finished once, and then holds nothing on its device."""

    def __init__(self, pending: Pending) -> None:
        self._pending: Pending | None = pending
        self.device_bytes = pending.device_bytes

    def result(self) -> Result:
        if pending := self._pending:
            self._result, self._pending = pending.result(), None
        return self._result


class _Repeat:
    """A weight that is seen again. If its summary is the same, it takes the first one's errors."""

    def __init__(self, again: Pending, first: Pending, name: str, changing: set[str]) -> None:
        self._again, self._first = _Shared(again), first
        self._name, self._changing = name, changing
        self.device_bytes = self._again.device_bytes

    def is_same(self) -> bool:
        return self._again.result()[0] == self._first.result()[0]

    def result(self) -> Result:
        if self.is_same():
            return self._first.result()
        self._changing.add(self._name)
        raise ValueError(
            f"{self._name} was changed within a step, unseen by autograd. It is measured on every "
            "call from now on"
        )


class Repeats:
    def __init__(self, reduce: Callable[..., Pending]) -> None:
        self._reduce = reduce
        self._input: tuple[weakref.ref[torch.Tensor], Hashable, Pending] | None = None
        self._weights: dict[Hashable, Pending] = {}
        self._changing: set[str] = set()

    def begin_step(self) -> None:
        self._weights = {}

    def input(self, given: torch.Tensor, x: torch.Tensor, casts: Casts, call: LayerCall) -> Pending:
        """Query, key and value share one input, as do a gated MLP's first two layers."""
        state, last = (torch_private.tensor_version(given), x.dtype, casts, call.batch), self._input
        if last is None or last[0]() is not given or last[1] != state:
            last = self._input = weakref.ref(given), state, _Shared(self._reduce(x, casts))
        return last[2]

    def weight(
        self, given: torch.Tensor, x: torch.Tensor, casts: Casts, call: LayerCall
    ) -> Pending:
        """Only the summary is taken again, as a change through `.data` leaves no other sign."""
        name, parameter = call.parameter_name, call.parameter
        # A weight that is computed, as by dropout or a parametrization, may differ on each call.
        is_stored = parameter is not None and any(
            own is parameter for own in (given, torch_private.view_base(given))
        )
        if not (casts and name and is_stored) or name in self._changing:
            return self._reduce(x, casts)
        place = name, call.expert, given.storage_offset(), x.shape, x.stride()
        key = place, torch_private.tensor_version(given), x.dtype, casts
        if first := self._weights.get(key):
            repeat = _Repeat(self._reduce(x), first, name, self._changing)
            if not answers_at_once(x.device) or repeat.is_same():
                return repeat
            self._changing.add(name)
        reduction = _Shared(self._reduce(x, casts))
        if len(self._weights) < MAX_WEIGHTS:
            self._weights[key] = reduction
        return reduction


def answers_at_once(device: torch.device) -> bool:
    """Whether a result can be read with no wait for a device."""
    return device.type != "cuda"
