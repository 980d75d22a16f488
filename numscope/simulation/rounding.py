"""Rounds an operand along one of its last two dimensions. Blocks never cross from head to head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numscope.capture import placement, torch_private
from numscope.config.plan import WeightRule
from numscope.formats import Recipe, Scaling
from numscope.kernels.gemm import round_along
from numscope.kernels.matrix import check_tensor


def on_shard(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Each rank rounds its own piece of a DTensor, as it would on real hardware."""
    with torch_private.Isolated():
        if not hasattr(x, "device_mesh"):
            return change(check_tensor(placement.local(x)))
        from torch.distributed.tensor import DTensor, Replicate

        whole: Any = x
        # The terms of a sum are not what a GEMM multiplies.
        layout = [Replicate() if part.is_partial() else part for part in whole.placements]
        whole = whole.redistribute(placements=layout)
        piece = change(check_tensor(placement.local(whole))).contiguous()
        strides = torch.empty(whole.shape, device="meta").stride()
        return DTensor.from_local(
            piece, whole.device_mesh, layout, shape=whole.shape, stride=strides
        )


def fits(recipe: Recipe, dtype: torch.dtype) -> bool:
    """Whether a value of `dtype` is still one after rounding, so that no cast rounds it again."""
    if dtype != torch.bfloat16:
        # float16's largest values round up past its range.
        return dtype.itemsize >= 4
    by_powers_of_two = recipe.scaling in (Scaling.NONE, Scaling.MX) or recipe.pow2
    return by_powers_of_two and not recipe.hadamard and recipe.element.bits <= 8


class StoredWeight(torch.autograd.Function):
    """A weight as it comes back from storage, in its own dtype. Its gradient passes through."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rule: WeightRule, transposed: bool) -> Tensor:
        recipe, along = rule.recipe, -1 if (rule.axis == -1) != transposed else -2
        assert recipe is not None

        def restore(x: Tensor) -> Tensor:
            if x.dim() == 2:
                return round_along(x, recipe, along).to(x.dtype)
            return torch.stack([restore(expert) for expert in x]) if len(x) else x.clone()

        return on_shard(weight, restore).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None
