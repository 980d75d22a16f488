"""Gets a layer's input to its backward pass, without raising the step's peak memory.

Usually autograd has saved the input for wgrad, and it is read from there. Otherwise it is held on
the host, within a budget.
"""

import contextlib
import os
import resource
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numscope.kernels.transfer import parked
from numscope.tracing import torch_private
from numscope.tracing.tensors import local

# Held inputs may take this share of the peak memory of a process that trains on the CPU. With a
# GPU, the processes of a machine may take this share of its memory between them.
CPU_SHARE, HOST_SHARE = 0.03, 0.25


class _Saved:
    """What a checkpoint or an offloader made of a saved tensor, and what it has given back."""

    def __init__(self, packed: Any, unpack: Callable[[Any], Tensor]) -> None:
        self._packed, self._unpack = packed, unpack
        self._tensor: Tensor | None = None

    def read(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._unpack(self._packed)
        return self._tensor


def rereadable() -> contextlib.AbstractContextManager[None]:
    """Let the tensors that autograd saves in this block be read twice. A checkpoint allows once."""
    if (hooks := torch_private.saved_tensor_hooks()) is None:
        return contextlib.nullcontext()
    pack, unpack = hooks
    return torch.autograd.graph.saved_tensors_hooks(lambda x: _Saved(pack(x), unpack), _Saved.read)


class Held:
    """A tensor that is kept for its scores. Past the budget, it lasts only while others keep it."""

    def __init__(self, tensor: Tensor, keep: bool) -> None:
        self.original, self.version = weakref.ref(tensor), torch_private.tensor_version(tensor)
        self._kept = parked(local(tensor).detach()) if keep else None
        # A copy on the host cannot change.
        self._is_copy = self._kept is not None and self._kept.device != tensor.device

    def read(self, device: torch.device) -> Tensor:
        tensor = self.original() if self._kept is None else self._kept
        if tensor is None:
            raise MemoryError("there was no room to keep its input")
        if not self._is_copy and torch_private.tensor_version(tensor) != self.version:
            raise LookupError("its input was changed in place")
        return tensor.to(device, non_blocking=True)


class Holder:
    """Holds the tensors that autograd does not save, as a frozen layer's input."""

    def __init__(self) -> None:
        self._sizes = weakref.WeakKeyDictionary[Held, int]()
        self._last: Callable[[], Held | None] = lambda: None

    def hold(self, tensor: Tensor) -> Held:
        last = self._last()
        # Query, key and value share one input.
        version = torch_private.tensor_version(tensor)
        if last and last.original() is tensor and last.version == version:
            return last
        size = local(tensor).numel() * tensor.element_size()
        keep = sum(self._sizes.values()) + size <= _budget(tensor.device)
        held = Held(tensor, keep)
        self._sizes[held], self._last = size * keep, weakref.ref(held)
        return held


def _budget(device: torch.device) -> float:
    if device.type == "cpu":
        return CPU_SHARE * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return HOST_SHARE * memory / max(1, torch.cuda.device_count())
