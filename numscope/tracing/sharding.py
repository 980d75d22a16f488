"""Tells how this rank's part of a tensor relates to other ranks', without communicating."""

import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from numscope.formats.roles import RoleKind, role_names
from numscope.tracing import torch_private
from numscope.tracing.runtime import find_instances
from numscope.tracing.trainers.trainer import find_slice

_WEIGHTS = ("weight", *role_names(RoleKind.PARAMETER))
Placement = tuple[str | None, int | None]
_flat_slices, _owners = WeakIdKeyDictionary(), WeakIdKeyDictionary()


class Sharding(NamedTuple):
    placement: str | None
    shard: int | None
    shards: int | None


class Split(NamedTuple):
    """The dimension that tensor parallelism cuts, and the ranks that share the whole."""

    dim: int
    ranks: list[int]


def note_owner(parameter: Any, module: nn.Module) -> None:
    """Remember a parameter's module, which knows the ranks that it is cut among."""
    _owners.setdefault(parameter, weakref.ref(module))


def find_placement(
    tensor: Any, role: str, parameter: Any, transposed: bool, rank: int, known: str | None = None
) -> tuple[str, int]:
    """Return how a tensor is spread over the ranks, and the number of this rank's part.

    `parameter` is the layer's weight, or for `param` and `param_grad` the parameter itself.
    `known` is the placement of an activation, if the tap could tell it.
    """
    if role in ("param_grad", "param_state") and (own := find_slice(parameter)) and own.parts > 1:
        placement, shard = find_placement(parameter, "param", parameter, False, rank)
        if placement == "replicate" or hasattr(parameter, "ds_tensor"):
            return "shard(0)", own.part
        if placement != "local":
            return f"{placement},shard(0)", shard * own.parts + own.part
    if hasattr(tensor, "device_mesh"):
        return _on_mesh(tensor, role, transposed)
    split = find_split(parameter)
    if role == "grad_weight" and not _sees_all_tokens(parameter, split):
        # Each data-parallel rank's product covers its own tokens only.
        return "partial", rank
    if role in (*_WEIGHTS, "grad_weight"):
        if _is_expert(parameter) and hasattr(_owner(parameter), "num_local_experts"):
            # One parameter holds all of this rank's experts. Others have theirs under its name.
            return "local", rank
        if split:
            return f"shard({split.dim})", split.ranks.index(rank)
        flat = None if role.endswith("weight") else _flat_slice(parameter, rank)
        return ("shard(0)", flat[0]) if flat else ("replicate", 0)
    if split is None:
        copies = _copying_ranks(parameter)
        return ("replicate", min(copies)) if copies else (known or "local", rank)
    # A layer that is cut by columns has its whole input, and one cut by rows a term of its output.
    usual = ({"input": "replicate"}, {"grad_output": "replicate", "output": "partial"})[split.dim]
    placement = known or usual.get(role, "local")
    return placement, min(split.ranks) if placement == "replicate" else rank


def _sees_all_tokens(parameter: Any, split: Split | None) -> bool:
    """Return whether no other rank multiplies other tokens by this piece of the weight."""
    if not torch.distributed.is_initialized():
        return False
    sharing, state = torch.distributed.get_world_size(), _megatron_state()
    if state and hasattr(parameter, "allreduce"):
        sharing //= state.get_pipeline_model_parallel_world_size()
        sharing //= state.get_expert_model_parallel_world_size() if _is_expert(parameter) else 1
    return sharing == (len(split.ranks if split else _copying_ranks(parameter)) or 1)


def _copying_ranks(parameter: Any) -> list[int]:
    """Return the ranks that all run this layer on the same tokens, as with MLA's first two."""
    module, state = _owner(parameter), _megatron_state()
    config = getattr(module, "config", None)
    if not state or type(module).__name__ != "TELinear" or _is_expert(parameter):
        return []
    if not config or config.tensor_model_parallel_size == 1 or config.sequence_parallel:
        return []
    return torch.distributed.get_process_group_ranks(state.get_tensor_model_parallel_group())


def _is_expert(parameter: Any) -> bool:
    """Return whether Megatron's expert parallelism gives other ranks other such parameters."""
    return getattr(parameter, "allreduce", True) is False


def find_sharding(parameter: Any, rank: int, world_size: int) -> Sharding:
    if world_size == 1:
        return Sharding(None, None, 1)
    placement, shard = find_placement(parameter, "param", parameter, False, rank)
    if hasattr(parameter, "device_mesh"):
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return Sharding(placement, shard, math.prod(n for n, p in sizes if not p.is_replicate()))
    if _is_expert(parameter):
        return Sharding("local", rank, None)
    split, flat = find_split(parameter), _flat_slice(parameter, rank)
    return Sharding(placement, shard, len(split.ranks) if split else flat[1] if flat else 1)


def find_gradient_sharding(parameter: Any, rank: int, world_size: int) -> Sharding:
    """Like `find_sharding`, but a trainer may cut each rank's part further, into flat slices."""
    own, whole = find_slice(parameter), find_sharding(parameter, rank, world_size)
    if own is None or own.parts == 1 or whole.shards is None:
        return whole
    shards = own.parts * (1 if hasattr(parameter, "ds_tensor") else whole.shards)
    return Sharding(*find_placement(parameter, "param_grad", parameter, False, rank), shards)


def first_row_index(parameter: Any, rank: int) -> int:
    if hasattr(parameter, "device_mesh"):
        return torch_private.shard_offset(parameter)[0]
    split = find_split(parameter)
    return len(parameter) * split.ranks.index(rank) if split and split.dim == 0 else 0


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


def find_split(parameter: Any) -> Split | None:
    module = _owner(parameter)
    dim = parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None
    groups = [getattr(module, name) for name in ("_tp_group", "tp_group") if hasattr(module, name)]
    if getattr(module, "parallel_mode", "") is None:
        # TransformerEngine marks every weight. Megatron cuts its experts without telling it.
        kind = type(module).__name__
        is_row = "RowParallel" in kind and parameter.dim() > 1
        dim = 0 if "ColumnParallel" in kind else 1 if is_row else None
    elif hasattr(module, "is_fused_op"):
        dim, groups = _split_of_op(module, parameter)
    elif not groups and dim is not None and (state := _megatron_state()):
        groups = [state.get_tensor_model_parallel_group()]
    if dim is None or (group := next((g for g in groups if g is not None), None)) is None:
        return None
    ranks = torch.distributed.get_process_group_ranks(group)
    return Split(dim, ranks) if len(ranks) > 1 else None


def _split_of_op(op: Any, parameter: Any) -> tuple[int | None, list[Any]]:
    """`te.ops.Linear` is a BasicLinear, then a Bias, and if it is cut by rows a reduction."""
    for part in op.modules():
        if (mode := getattr(part, "tensor_parallel_mode", None)) == "column":
            return 0, [part.tensor_parallel_group]
        if parameter.dim() > 1 and (mode or hasattr(part, "process_group")):
            return 1, [part.tensor_parallel_group if mode else part.process_group]
    return None, []


def _owner(parameter: Any) -> nn.Module | None:
    owner = None if parameter is None else _owners.get(parameter)
    return owner() if owner else None


def megatron_groups() -> dict[str, list[int]]:
    """Return the ranks of each of Megatron's groups that this rank is in, if it has any."""
    if not (state := _megatron_state()):
        return {}
    kinds = {"tp": "tensor_model", "pp": "pipeline_model", "ep": "expert_model"}
    kinds |= {"dp": "data", "cp": "context"}
    groups = {name: getattr(state, f"get_{kind}_parallel_group")() for name, kind in kinds.items()}
    return {name: torch.distributed.get_process_group_ranks(g) for name, g in groups.items()}


def _megatron_state() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state and state.model_parallel_is_initialized() else None
