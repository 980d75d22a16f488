"""Many small numbers that lie on a device, fetched together without training waiting for them."""

import threading

import numpy as np
import torch

# Each loose number takes an allocation of 512 bytes on a GPU.
_PACK_FROM = 4096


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
