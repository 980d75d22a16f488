"""Stores a trace's events and tensors within its budget, and keeps its failures out of training."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import google_crc32c
import torch
from torch import nn

from numscope.config.options import setting
from numscope.config.specs import GLOBS
from numscope.config.values import parse_size
from numscope.kernels.reference.sketch import sketch
from numscope.schema.traces import WHOLE_WEIGHT_VALUES, Ending, Shard
from numscope.store.write.traces import Described, TraceWriter, tensor_bytes
from numscope.tracing import torch_private
from numscope.tracing.error_log import ErrorLog, log
from numscope.tracing.sharding import find_split
from numscope.tracing.tensors import dense_values

Result = TypeVar("Result")
# The fields of a `TracedTensor`.
Stored = tuple[tuple[int, ...], str, str | None, list[Shard], bool]


@dataclass(frozen=True)
class TraceSettings:
    passes: int = setting(128, "Record no more passes than this", ge=1)
    budget: int = setting(4 * 10**9, "Keep no more than this, for each rank", parse_size)
    include: tuple[str, ...] | None = setting(None, "Globs on module names", GLOBS)
    exclude: tuple[str, ...] = setting((), "Globs on module names to leave out", GLOBS)
    weights: bool = setting(False, "Keep all weights and their gradients whole")
    strict: bool = setting(False, "Raise failures of tracing, instead of logging them")


class Recording:
    def __init__(self, writer: TraceWriter, settings: TraceSettings, rank: int) -> None:
        self.writer, self.settings, self._rank = writer, settings, rank
        self.is_open, self.is_full = True, False
        self._can_write = True
        self._gaps: set[object] = set()
        # On a GPU, gradients come on autograd's threads.
        self._lock, self._process = threading.RLock(), os.getpid()
        self._sketches: dict[int, tuple[object, list[Stored] | None]] = {}

    def guarded(self, function: Callable[..., Result], module: str, *args: Any) -> Result | None:
        """Run some of the tracer's own work. If that fails, the trace says so and goes on."""
        if not self.is_open or os.getpid() != self._process:
            return None
        with self._lock:
            try:
                return function(*args)
            except Exception as error:
                if isinstance(error, OSError):
                    self.is_open = self._can_write = False
                if self.settings.strict or error is ErrorLog.from_signal_handler:
                    raise
                cause = f"{type(error).__name__}: {str(error)[:200]}".rstrip(".")
                what = "Some tensors are" if self.is_open else "The rest is"
                self.gap(f"{what} left out, as tracing failed at {module!r}: {cause}.", type(error))
                return None

    def gap(self, sentence: str, once: object = None, warn: bool = True) -> None:
        """Say what the trace leaves out, once for each sentence or each `once`."""
        if (once or sentence) not in self._gaps:
            self._gaps.add(once or sentence)
            self.writer.add("gap", sentence)
            if warn:
                log.warning("numscope: trace: %s", sentence)

    def tensor(self, tensor: torch.Tensor, module: str) -> Stored:
        """Store a tensor's values, unless the same bytes are there already."""
        with torch_private.Isolated():
            values = _values(tensor)
            stored = self._store(values, module)
            return (*stored, *_placement(tensor))

    def weight(self, tensor: torch.Tensor, owner: Any, module: nn.Module, name: str) -> Any:
        """Store a weight, or the gradient of the weight `owner`, as the fields of a `Sketched`."""
        with torch_private.Isolated():
            values, state = _values(tensor), None
            if tensor is owner and values.is_cpu and values.is_contiguous():
                # Optimizers write through `.data`, which leaves a tensor's version as it was.
                state = values.shape, values.dtype, google_crc32c.value(tensor_bytes(values))
                if (known := self._sketches.get(id(owner))) and known[0] == state:
                    return known[1]
            shards, is_partial = _placement(tensor)
            if not shards and (split := find_split(owner)):
                shards = [Shard(split.dim, split.ranks.index(self._rank), len(split.ranks))]
            halves = sketch(values, isinstance(module, torch_private.Convolution))
            sketches: list[Stored] = [(*self._store(half, name), [], False) for half in halves]
            is_whole = self.settings.weights or values.numel() <= WHOLE_WEIGHT_VALUES
            whole = self._store(values, name) if is_whole else self.writer.put(values, None)
            fits = all(key for _, _, key, _, _ in sketches)
            stored = [(*whole, shards, is_partial), *sketches] if fits else None
            if state:
                self._sketches[id(owner)] = state, stored
            return stored

    def close(self, ending: Ending) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self.is_open = False
            try:
                self.writer.close(ending if self._can_write else None)
            except OSError as error:
                if self.settings.strict:
                    raise
                log.warning("numscope: the trace is cut short, as a write failed: %s", error)

    def _store(self, values: torch.Tensor, module: str) -> Described:
        budget = self.settings.budget
        room = budget - self.writer.bytes_written if values.nbytes <= budget else None
        shape, dtype, key = self.writer.put(values, room)
        if key is None:
            self.is_full = True
            self.gap(
                f"Its budget of {budget:,} bytes ran out at {module!r}. Tensors that did not fit "
                "and later passes are left out. Raise budget=, or trace fewer tokens or modules.",
                "budget",
            )
        return shape, dtype, key


def _values(tensor: torch.Tensor) -> torch.Tensor:
    # A nested tensor is read as its sequences packed end to end.
    values = torch.cat(tensor.detach().unbind()) if tensor.is_nested else dense_values(tensor)
    if values.numel() and not values.untyped_storage().nbytes():
        # Reading it would end the process.
        raise ValueError("a tensor's memory has been freed")
    return values.dequantize() if values.is_quantized else values


def _placement(tensor: Any) -> tuple[list[Shard], bool]:
    if not hasattr(tensor, "device_mesh"):
        return [], False
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
    shards = [Shard(p.dim, at, size) for p, at, size in axes if hasattr(p, "dim") and size > 1]
    return shards, any(placement.is_partial() for placement in tensor.placements)
