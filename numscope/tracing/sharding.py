"""Tells how this rank's part of a tensor relates to other ranks', without communicating."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from numscope.tracing import torch_private
from numscope.tracing.runtime import find_instances
from numscope.tracing.trainers.trainer import find_slice

_WEIGHTS = ("weight", "param", "param_grad", "param_state")
Placement = tuple[str | None, int | None]
_flat_slices = WeakIdKeyDictionary()


class Sharding(NamedTuple):
    placement: str | None
    shard: int | None
    shards: int | None


def find_placement(
    tensor: Any, role: str, parameter: Any, transposed: bool, rank: int, exchanges: bool = False
) -> tuple[str, int]:
    """Return how a tensor is spread over the ranks, and the number of this rank's part.

    `parameter` is the layer's weight, or for `param` and `param_grad` the parameter itself. A layer
    that `exchanges` activations inside itself may show each rank other tokens at its edges.
    """
    if role in ("param_grad", "param_state") and find_slice(parameter):
        placement, shard, _ = find_gradient_sharding(parameter, rank, 0)
        return placement or "replicate", shard or 0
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


def find_sharding(parameter: Any, rank: int, world_size: int) -> Sharding:
    if world_size == 1:
        return Sharding(None, None, 1)
    placement, shard = find_placement(parameter, "param", parameter, False, rank)
    if hasattr(parameter, "device_mesh"):
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return Sharding(placement, shard, math.prod(n for n, p in sizes if not p.is_replicate()))
    if placement == "local":
        return Sharding(placement, shard, None)
    split, flat = _megatron_split(parameter), _flat_slice(parameter, rank)
    return Sharding(placement, shard, len(split[1]) if split else flat[1] if flat else 1)


def find_gradient_sharding(parameter: Any, rank: int, world_size: int) -> Sharding:
    """Like `find_sharding`, but a trainer may cut each rank's part further, into flat slices."""
    own, whole = find_slice(parameter), find_sharding(parameter, rank, world_size)
    if own is None or own.parts == 1 or whole.shards is None:
        return whole
    if whole.placement == "replicate" or hasattr(parameter, "ds_tensor"):
        return Sharding("shard(0)", own.part, own.parts)
    shard = (whole.shard or 0) * own.parts + own.part
    return Sharding(f"{whole.placement},shard(0)", shard, whole.shards * own.parts)


def first_row_index(parameter: Any, rank: int) -> int:
    if hasattr(parameter, "device_mesh"):
        return torch_private.shard_offset(parameter)[0]
    split = _megatron_split(parameter)
    return len(parameter) * split[1].index(rank) if split and split[0] == 0 else 0


def holds_whole(chunks: Sequence[torch.nn.Module], world_size: int) -> bool:
    """Return whether every rank is known to have the whole model, and not a pipeline stage."""
    if world_size == 1:
        return True
    own = {id(parameter) for chunk in chunks for parameter in chunk.parameters()}
    return any(
        wrapper.process_group.size() == world_size and own <= set(map(id, wrapper.parameters()))
        for wrapper in find_instances(torch.nn.parallel.DistributedDataParallel)
    )


def _flat_slice(parameter: Any, rank: int) -> tuple[int, int] | None:
    """Return which flat slice FSDP1 or ZeRO-3 has left this rank, and of how many."""
    if hasattr(parameter, "ds_tensor"):
        return rank, torch.distributed.get_world_size()
    if not torch_private.is_flattened(parameter):
        return None
    if parameter not in _flat_slices:
        _flat_slices[parameter] = rank, torch.distributed.get_world_size()
        # Hybrid sharding cuts within a group, which only the wrapper knows.
        for wrapper in find_instances(
            sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
        ):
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
    """Return the dimension that tensor parallelism cuts, and the ranks that share the whole."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not getattr(parameter, "tensor_model_parallel", False):
        return None
    ranks = torch.distributed.get_process_group_ranks(state.get_tensor_model_parallel_group())
    return (parameter.partition_dim, ranks) if len(ranks) > 1 else None
