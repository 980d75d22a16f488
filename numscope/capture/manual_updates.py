"""Steps of a loop that has no optimizer."""

from collections.abc import Sequence

import torch
from torch import nn

from numscope.capture import placement, torch_private
from numscope.capture.faults import Faults

# Values compared of each watched tensor. Version counters would miss updates through `.data`.
SAMPLE = 1024


class ManualUpdates:
    """A step has ended if a weight changed, or if a gradient that it had was cleared.

    It watches the first and last trainable parameters. Their hooks change nothing, and are neither
    copied nor saved with the model.
    """

    def __init__(self, chunks: Sequence[nn.Module], faults: Faults) -> None:
        every = (p for chunk in chunks for p in chunk.parameters())
        trainable = [p for p in every if p.requires_grad and not nn.parameter.is_lazy(p)]
        watched = [p for p in trainable[:2] + trainable[-2:] if p.is_leaf]
        note = faults.guarded(self._note)
        self._handles = [p.register_post_accumulate_grad_hook(note) for p in watched]
        self._noted: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}

    @property
    def saw_backward(self) -> bool:
        return bool(self._noted)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def happened(self) -> bool:
        """On a GPU this waits for the device."""
        changed = any(
            parameter.grad is None or not all(map(torch.equal, _samples(parameter), before))
            for parameter, before in self._noted.values()
        )
        if changed:
            self._noted.clear()
        return changed

    def _note(self, parameter: torch.Tensor) -> None:
        self._noted[id(parameter)] = parameter, _samples(parameter)


def _samples(parameter: torch.Tensor) -> list[torch.Tensor]:
    # Under DDP the all-reduce changes the gradient too, so there only its absence counts.
    shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    gradient = parameter.grad
    watched = (
        [parameter] if shared or gradient is None or gradient.is_sparse else [parameter, gradient]
    )
    with torch_private.Isolated():
        flat = (placement.values(tensor).reshape(-1) for tensor in watched)
        # As bytes, so that a NaN equals itself.
        return [x[:: max(1, len(x) // SAMPLE)].contiguous().clone().view(torch.uint8) for x in flat]
