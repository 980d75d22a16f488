"""Collects the extremes of a step's tensors, each by the quickest way that its device has."""

import functools
import importlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from numscope.kernels.extremes.keys import CODES, Memory
from numscope.kernels.selection import backend_for
from numscope.kernels.transfer import Readings

_KERNELS = {"numba": "numscope.kernels.extremes.cpu", "triton": "numscope.kernels.extremes.gpu"}
_CPU = torch.device("cpu")
PLAIN = (torch.Tensor, torch.nn.Parameter)
# Tensors that one kernel is to read, by their indices.
Queue = dict[int, Memory]


class ExtremesReadings:
    """No method but `values` waits for a device, and none keeps a tensor."""

    def __init__(self) -> None:
        self.transfers = Readings()
        self._indices = itertools.count()
        # The indices that were reserved, and whose tensors have not been read.
        self.unread: set[int] = set()
        # Each list pairs indices with what gives their values.
        self._by_torch: list[tuple[int, int]] = []
        self._by_cpu: list[tuple[Queue, array]] = []
        self._by_gpu: list[tuple[Queue, Callable[[], np.ndarray]]] = []

    def add(self, x: torch.Tensor, queue: Queue | None = None) -> int | None:
        """Read a tensor, and return its index in `values`; None if it has no floats to read.

        With a `queue`, a CPU's tensor waits there for `read`, and must not change before that.
        """
        if x.is_cpu and (memory := find_memory(x)) and _kernels(_CPU):
            index = next(self._indices)
            if queue is None:
                self.read({index: memory})
            else:
                queue[index] = memory
            return index
        dense = x.layout is torch.strided and not (x.is_nested or x.is_meta)
        if not (dense and x.dtype in CODES and x.numel()):
            return None
        x = x.detach()
        if not x.is_contiguous():
            # aminmax would copy a transposed tensor first.
            x = x.t() if x.dim() == 2 else x.permute(sorted(range(x.dim()), key=x.stride)[::-1])
        index = next(self._indices)
        self._by_torch.append((index, self.transfers.add(*torch.aminmax(x))))
        return index

    def add_all(self, tensors: Sequence[torch.Tensor]) -> list[int | None]:
        """Read tensors with one kernel for each device."""
        indices: list[int | None] = []
        on_cpu: Queue = {}
        on_gpus = defaultdict[torch.device, Queue](dict)
        for x in tensors:
            if memory := find_gpu_memory(x):
                indices.append(index := self.reserve())
                on_gpus[x.device][index] = memory
            else:
                indices.append(self.add(x, on_cpu))
        self.read(on_cpu)
        for device, queue in on_gpus.items():
            self.read_on_gpu(device, queue)
        return indices

    def reserve(self) -> int:
        """Return an index for `read_on_gpu`."""
        self.unread.add(index := next(self._indices))
        return index

    def read_on_gpu(self, device: torch.device, queue: Queue) -> None:
        if queue:
            found = _kernels(device).read(device, [*queue.values()], self.transfers.to_host)
            self._by_gpu.append((queue, found))
            self.unread.difference_update(queue)

    def read(self, queue: Queue) -> None:
        if queue:
            self._by_cpu.append((queue, _kernels(_CPU).read(queue.values())))

    def values(self) -> np.ndarray:
        """Return a row for each tensor: its smallest and its largest value, or NaN twice."""
        numbers, values = self.transfers.values(), np.zeros((next(self._indices), 2))
        index, at = np.array(self._by_torch, int).reshape(-1, 2).T
        values[index] = numbers[at[:, None] + [0, 1]]
        if self._by_cpu:
            indices, jobs = zip(*self._by_cpu, strict=True)
            values[[*itertools.chain(*indices)]] = _kernels(_CPU).values(jobs)
        for own, found in self._by_gpu:
            values[[*own]] = found()
        return values


def find_memory(x: torch.Tensor) -> Memory | None:
    """Find a tensor's floats, if they fill one stretch of memory, in whatever order.

    This runs just after an op has emptied the caches, so each question to torch costs microseconds.
    """
    try:
        start, size, dtype = x.data_ptr(), x.nbytes, x.dtype
        if x.is_nested or x.is_neg() or not (x.is_contiguous() or _is_permuted(x)):
            return None
    except RuntimeError:  # It is sparse, or inside one of torch.func's transforms.
        return None
    # FSDP frees a weight's memory, and leaves its shape.
    has_memory = size and start > x.storage_offset() * dtype.itemsize
    return (start, size, CODES[dtype]) if has_memory and dtype in CODES else None


def find_gpu_memory(x: torch.Tensor) -> Memory | None:
    """Find a tensor's floats, if it is a plain one that a GPU's kernel can read."""
    if x.is_cpu or type(x) not in PLAIN or not (kernels := _kernels(x.device)):
        return None
    memory = find_memory(x)
    return memory if memory and kernels.can_read(x.device, memory) else None


def _is_permuted(x: torch.Tensor) -> bool:
    filled = 1
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length > 1 and stride != filled:
            return False
        filled *= length
    return True


@functools.cache
def _kernels(device: torch.device) -> Any:
    """Return the module of a device's kernels, or None if torch's must do."""
    name = _KERNELS.get(backend_for(device).name) if device.type in ("cpu", "cuda") else None
    return importlib.import_module(name) if name else None
