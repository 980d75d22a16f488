"""This rank's piece of a tensor, and how it relates to other ranks'. Nothing here communicates."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from numscope.capture import torch_private
from numscope.capture.optimizers import live

_WEIGHTS = ("weight", "param", "param_grad", "param_state")
Placement = tuple[str | None, int | None]
_flat_slices = WeakIdKeyDictionary()
_scattered = WeakIdKeyDictionary()


class Sharding(NamedTuple):
    placement: str | None
    shard: int | None
    shards: int | None


def local(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(tensor, "device_mesh"):
        tensor = torch_private.local_tensor(tensor)
    # The result of a collective that may still be running. This waits on the stream, not the host.
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it keeps its values in other tensors, as a quantized weight does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def values(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values as a plain, dense tensor. A sparse or quantized one is expanded."""
    tensor = local(tensor)
    if tensor.layout is not torch.strided and not tensor.is_nested:
        return tensor.detach().to_dense()
    if is_wrapper(tensor):
        tensor = torch_private.unwrapped(tensor)
    return tensor.detach()


def gradient_of(parameter: Any) -> torch.Tensor | None:
    """What the optimizer will use, if this rank has it. Megatron has a buffer of its own."""
    if not hasattr(parameter, "main_grad"):
        return parameter.grad
    return None if _is_scattered(parameter) else parameter.main_grad


def _is_scattered(parameter: Any) -> bool:
    """Megatron's distributed optimizer reduces only a slice of the buffer on each rank."""
    if parameter not in _scattered:
        _scattered[parameter] = False
        megatron = sys.modules.get("megatron.core.distributed")
        for wrapper in live(megatron.DistributedDataParallel) if megatron else ():
            sliced = wrapper.ddp_config.use_distributed_optimizer and wrapper.dp_cp_group.size() > 1
            for held in wrapper.parameters():
                _scattered[held] = sliced
    return _scattered[parameter]


def placement_of(
    tensor: Any, role: str, parameter: Any, transposed: bool, rank: int, exchanges: bool = False
) -> tuple[str, int]:
    """`parameter` is the layer's weight, or for `param` and `param_grad` the parameter itself.

    A layer that `exchanges` activations inside itself may show each rank other tokens at its edges.
    """
    if hasattr(tensor, "device_mesh"):
        return _on_mesh(tensor, role, transposed)
    if getattr(parameter, "allreduce", True) is False:
        # Megatron's experts: other ranks have others under the same name.
        return ("partial" if role == "grad_weight" else "local"), rank
    split = _megatron_split(parameter)
    if role == "grad_weight":
        # Each data-parallel rank's product covers its own tokens only.
        return "partial", rank
    if role in _WEIGHTS:
        if split:
            return f"shard({split[0]})", split[1].index(rank)
        flat = None if role == "weight" else _flat_slice(parameter, rank)
        return ("shard(0)", flat[0]) if flat else ("replicate", 0)
    if exchanges:
        # Counting a copy twice changes no share, where dropping a piece as a copy would hide it.
        return "local", rank
    if split and role == "output" and split[0] == 1:
        return "partial", rank
    if split and role in (("input", "grad_input"), ("grad_output",))[split[0]]:
        return "replicate", min(split[1])
    return "local", rank


def sharding_of(parameter: Any, rank: int, world_size: int) -> Sharding:
    if world_size == 1:
        return Sharding(None, None, 1)
    placement, shard = placement_of(parameter, "param", parameter, False, rank)
    if hasattr(parameter, "device_mesh"):
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return Sharding(placement, shard, math.prod(n for n, p in sizes if not p.is_replicate()))
    if placement == "local":
        return Sharding(placement, shard, None)
    split, flat = _megatron_split(parameter), _flat_slice(parameter, rank)
    return Sharding(placement, shard, len(split[1]) if split else flat[1] if flat else 1)


def first_row_of(parameter: Any, rank: int) -> int:
    if hasattr(parameter, "device_mesh"):
        return torch_private.first_index_of(parameter)[0]
    split = _megatron_split(parameter)
    return len(parameter) * split[1].index(rank) if split and split[0] == 0 else 0


def holds_whole(chunks: Sequence[torch.nn.Module], world_size: int) -> bool:
    """Whether every rank is known to have the whole model. A pipeline stage looks just like one."""
    if world_size == 1:
        return True
    own = {id(parameter) for chunk in chunks for parameter in chunk.parameters()}
    return any(
        wrapper.process_group.size() == world_size and own <= set(map(id, wrapper.parameters()))
        for wrapper in live(torch.nn.parallel.DistributedDataParallel)
    )


def _flat_slice(parameter: Any, rank: int) -> tuple[int, int] | None:
    """FSDP1 and ZeRO-3 leave each rank a flat slice: which one, and of how many."""
    if hasattr(parameter, "ds_tensor"):
        return rank, torch.distributed.get_world_size()
    if not torch_private.is_flattened(parameter):
        return None
    if parameter not in _flat_slices:
        _flat_slices[parameter] = rank, torch.distributed.get_world_size()
        # Hybrid sharding cuts within a group, which only the wrapper knows.
        for wrapper in live(sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel):
            for held, index, count in torch_private.flat_slices(wrapper):
                _flat_slices[held] = index, count
    return _flat_slices[parameter] if _flat_slices[parameter][1] > 1 else None


def _on_mesh(tensor: Any, role: str, transposed: bool) -> tuple[str, int]:
    mesh, words = tensor.device_mesh, []
    coordinate = list(mesh.get_coordinate())
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            coordinate[axis] = 0
            words.append("replicate")
        elif placement.is_partial():
            words.append("partial")
        else:
            words.append(f"shard({1 - placement.dim if transposed else placement.dim})")
    if role == "grad_weight" and mesh.size() < torch.distributed.get_world_size():
        words.append("partial")
    if role not in _WEIGHTS:
        # Ranks outside the mesh have other data, so a piece goes by the first rank that has it.
        return ",".join(words), int(mesh.mesh[tuple(coordinate)])
    piece = 0
    for size, index in zip(mesh.shape, coordinate, strict=True):
        piece = piece * size + index
    return ",".join(words), piece


def _megatron_split(parameter: Any) -> tuple[int, list[int]] | None:
    """The dimension that tensor parallelism cuts, and the ranks that share the whole."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not getattr(parameter, "tensor_model_parallel", False):
        return None
    ranks = torch.distributed.get_process_group_ranks(state.get_tensor_model_parallel_group())
    return (parameter.partition_dim, ranks) if len(ranks) > 1 else None
