"""Brings results from a device to the host through pinned buffers, so training never waits."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# Each loose number takes an allocation of 512 bytes on a GPU.
_PACK_FROM = 4096


class Recordings:
    """Keeps our copies and the recording of a CUDA graph apart.

    A recording fails if any thread of the process waits for an event or pins memory during it.
    """

    def __init__(self) -> None:
        # What stands for each recording in progress, with its thread.
        self.current: dict[Any, int] = {}
        self._copying, self._changed = 0, threading.Condition()

    @contextlib.contextmanager
    def during(self, recording: Any) -> Iterator[None]:
        """Wait for the copies that have begun, and hold others back until the block ends."""
        try:
            with self._changed:
                self.current = self.current | {recording: threading.get_ident()}
                self._changed.wait_for(lambda: not self._copying)
            yield
        finally:
            with self._changed:
                self.current = {k: v for k, v in self.current.items() if k is not recording}
                self._changed.notify_all()

    @contextlib.contextmanager
    def between(self) -> Iterator[None]:
        """Wait until no other thread records, and let none begin before the block ends."""
        with self._changed:
            self._changed.wait_for(lambda: {*self.current.values()} <= {threading.get_ident()})
            self._copying += 1
        try:
            yield
        finally:
            with self._changed:
                self._copying -= 1
                self._changed.notify_all()


RECORDINGS = Recordings()


def is_recording() -> bool:
    """Return whether a kernel that is queued now would go into a CUDA graph, or warm one up."""
    return bool(RECORDINGS.current) or (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def parked(tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to the host with no wait. Only `to(device)` on this stream may read it."""
    # torch copies a tensor with gaps through memory that is not pinned, and so waits for it.
    return tensor if tensor.is_cpu else tensor.contiguous().to("cpu", non_blocking=True)


def sent_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to where it is used. Only the host must wait, as no stream orders its reads."""
    return tensor.to(device, non_blocking=device.type != "cpu")


class Transfer:
    """Brings results to the host, without making the training thread wait.

    Make it on the training thread once the work that fills the tensors is queued, which records
    an event. `fetch` runs on another thread, and does the waiting.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._filled = None
        if device.type == "cuda":
            self._filled = torch.cuda.current_stream(device).record_event()

    def fetch(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._filled is None:
            return tuple(tensor.cpu() for tensor in tensors)
        with RECORDINGS.between():
            return self._copy(self._filled, tensors)

    def _copy(
        self, filled: torch.cuda.Event, tensors: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        stream = _side_stream(self._device)
        # A blocking event lets this thread sleep, where a plain one would spin on a core.
        copied = torch.cuda.Event(blocking=True)
        # A new thread's device is GPU 0. Leaving the stream alone would switch back to that, which
        # from CUDA 12 on makes a context there, for every rank. Leaving the device makes none.
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            stream.wait_event(filled)
            pinned = [
                torch.empty(t.shape, dtype=t.dtype, device="cpu", pin_memory=True) for t in tensors
            ]
            for source, target in zip(tensors, pinned, strict=True):
                target.copy_(source, non_blocking=True)
            copied.record(stream)
        # The caller holds the sources until this returns, so their memory is not reused too early.
        copied.synchronize()
        # Cloning hands the pinned buffers back to torch's pool at once.
        return tuple(buffer.clone() for buffer in pinned)


class Readings:
    """Collects 0-d tensors, and gives them back as float64 in the same order."""

    def __init__(self) -> None:
        self._loose: list[torch.Tensor] = []
        self._count = 0
        self._packs: list[tuple[np.ndarray, torch.Tensor]] = []
        self._arrivals: list[torch.cuda.Event] = []
        # With several GPUs, backward runs on several threads.
        self._lock = threading.Lock()

    def add(self, *numbers: torch.Tensor) -> int:
        """Add numbers, and return the index of the first."""
        with self._lock:
            self._loose += numbers
            self._count += len(numbers)
            return self._count - len(numbers)

    def send_if_many(self) -> None:
        if len(self._loose) >= _PACK_FROM:
            self.send()

    def send(self) -> None:
        """Queue the copy to the host of all that has been added."""
        with self._lock:
            loose, self._loose, first = self._loose, [], self._count - len(self._loose)
        kinds = [(number.device, number.dtype) for number in loose]
        for kind in set(kinds):
            indices = [index for index, other in enumerate(kinds) if other == kind]
            pack = torch.stack([loose[index] for index in indices])
            self._packs.append((first + np.array(indices), self.to_host(pack)))

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy that may be read once the readings have `arrived`."""
        if not tensor.is_cuda:
            return tensor.cpu()
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        self._arrivals.append(torch.cuda.current_stream(tensor.device).record_event())
        return copy

    @property
    def arrived(self) -> bool:
        return all(event.query() for event in self._arrivals)

    def values(self) -> np.ndarray:
        """Every number. This waits for the device, unless all were sent and have `arrived`."""
        self.send()
        for event in self._arrivals:
            if not event.query():
                event.synchronize()
        values = np.empty(self._count)
        for indices, pack in self._packs:
            values[indices] = pack.double().numpy()
        return values
