"""A trained parameter, and where libraries keep its values, master copy, gradient and state."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from numscope.tracing.layers import Layer
from numscope.tracing.runtime import find_instances

_scattered = WeakIdKeyDictionary()


@dataclass(eq=False)
class ModelParameter:
    layer: Layer
    # The name in the whole model.
    name: str
    tensor: Any

    @property
    def trained_values(self) -> torch.Tensor:
        """What the optimizer updates: the master copy, if that is whole, or else the parameter."""
        master = find_master(self.tensor)
        return master if master.numel() == self.tensor.numel() else self.tensor

    @property
    def gradient(self) -> torch.Tensor | None:
        """What the optimizer will use, if this rank has it."""
        if not has_gradient_buffer(self.tensor):
            return self.tensor.grad
        return None if _is_scattered(self.tensor) else self.tensor.main_grad

    @property
    def is_shared_copy(self) -> bool:
        """Whether this is a later pipeline stage's copy of a tied weight, as Megatron marks it."""
        return getattr(self.tensor, "shared", None) is True

    def state(self, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each tensor of the optimizer's state that has the parameter's shape."""
        master = find_master(self.tensor)
        for key, state in optimizer.state.get(master, {}).items():
            if isinstance(state, torch.Tensor) and state.dim() and state.shape == master.shape:
                yield key, state


def list_parameters(layers: Iterable[Layer]) -> dict[int, ModelParameter]:
    """Index the layers' parameters by id. A tied one goes by the first layer that holds it."""
    found: dict[int, ModelParameter] = {}
    for layer in layers:
        for name, tensor in layer.parameters.items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = ModelParameter(layer, layer.full_name(name), tensor)
    return found


def stored_values(parameter: torch.Tensor) -> torch.Tensor:
    """Return the parameter, or this rank's slice where ZeRO-3 has left the parameter empty."""
    return getattr(parameter, "ds_tensor", parameter)


def find_master(parameter: torch.Tensor) -> torch.Tensor:
    """Return Megatron's float32 master copy, which may be flat, or else the parameter."""
    master = getattr(parameter, "main_param", None)
    return parameter if master is None else master


def has_gradient_buffer(parameter: torch.Tensor) -> bool:
    """Return whether Megatron collects the gradient in a buffer of its own, and not in `.grad`."""
    return hasattr(parameter, "main_grad")


def _is_scattered(parameter: Any) -> bool:
    """Return whether Megatron's distributed optimizer reduces only a slice of the buffer here."""
    if parameter not in _scattered:
        _scattered[parameter] = False
        megatron = sys.modules.get("megatron.core.distributed")
        for wrapper in find_instances(megatron.DistributedDataParallel) if megatron else ():
            sliced = wrapper.ddp_config.use_distributed_optimizer and wrapper.dp_cp_group.size() > 1
            for held in wrapper.parameters():
                _scattered[held] = sliced
    return _scattered[parameter]
