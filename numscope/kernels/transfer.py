"""Results leave a GPU through pinned buffers on a side stream, so training never waits."""

import functools

import torch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def parked(tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to the host with no wait. Only `to(device)` on this stream may read it."""
    # torch copies a tensor with gaps through memory that is not pinned, and so waits for it.
    return tensor if tensor.is_cpu else tensor.contiguous().to("cpu", non_blocking=True)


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
        stream = _side_stream(self._device)
        # A blocking event lets this thread sleep, where a plain one would spin on a core.
        copied = torch.cuda.Event(blocking=True)
        # A new thread's device is GPU 0. Leaving the stream alone would switch back to that, which
        # from CUDA 12 on makes a context there, for every rank. Leaving the device makes none.
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            stream.wait_event(self._filled)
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
