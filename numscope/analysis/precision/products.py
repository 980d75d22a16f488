"""The products of a linear layer and of attention, multiplied out in float64."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numscope.analysis.engine import raw
from numscope.analysis.precision.measuring import history
from numscope.formats import Gemm, Recipe, Scaling, Scheme
from numscope.formats.roles import ROLES

# An output is worked out in chunks of so many values.
CHUNK_VALUES = 2**23
KEPT_CHUNKS = 4


@dataclass(frozen=True)
class OperandPair:
    """The roles of a GEMM's two operands and of its result."""

    gemm: Gemm
    left: str
    right: str
    result: str

    def fits(self, left: Sequence[int], right: Sequence[int]) -> bool:
        """Whether operands of these shapes have the same size along the axes that are summed."""
        if not left or not right:
            return False
        if self.right not in ("input", "weight"):
            if len(left) != len(right) or len(left) < 2:
                return False
            # Grouped-query attention has fewer heads of keys and values.
            if any(max(a, b) % min(a, b) for a, b in zip(left[:-2], right[:-2], strict=True)):
                return False
            left, right = left[-2:], right[-2:]
        elif self.right == "weight" and len(right) != 2:
            return False
        sizes = [
            shape[-1] if ROLES[role].axes[self.gemm] else math.prod(shape[:-1])
            for role, shape in ((self.left, left), (self.right, right))
        ]
        return sizes[0] == sizes[1]


OPERAND_PAIRS = (
    OperandPair(Gemm.FPROP, "input", "weight", "output"),
    OperandPair(Gemm.DGRAD, "grad_output", "weight", "grad_input"),
    OperandPair(Gemm.WGRAD, "grad_output", "input", "grad_weight"),
    OperandPair(Gemm.FPROP, "query", "key", "scores"),
    OperandPair(Gemm.DGRAD, "grad_scores", "key", "grad_query"),
    OperandPair(Gemm.WGRAD, "grad_scores", "query", "grad_key"),
    OperandPair(Gemm.FPROP, "probs", "value", "output"),
    OperandPair(Gemm.DGRAD, "grad_output", "value", "grad_probs"),
    OperandPair(Gemm.WGRAD, "grad_output", "probs", "grad_value"),
)


def energies(
    pair: OperandPair,
    left: raw.Tensor,
    right: raw.Tensor,
    rows: tuple[raw.Row, raw.Row],
    schemes: Sequence[Scheme],
) -> tuple[float, list[float]]:
    """Sum the squares of the true output, and of each scheme's error in it.

    For a delayed recipe, the operands' `rows` have the columns of `history.replayed_maxima`.
    """
    from numscope.kernels.gemm import round_along, rounded_factors

    heads = raw.has_heads(rows[0])

    def rounder(x: raw.Tensor, role: str, recipe: Recipe, dim: int) -> raw.Tensor:
        if recipe.scaling is not Scaling.DELAYED:
            return round_along(x, recipe, dim)
        amax = rows[pair.gemm.operands.index(role)][history.amax_column(recipe)]
        return round_along(x, recipe, dim, history.history_at(recipe, amax))

    def as_stack(x: raw.Tensor, role: str) -> raw.Tensor:
        for dim in range(x.dim() - 2 if heads else 0):
            x = x.repeat_interleave(max(left.shape[dim], right.shape[dim]) // x.shape[dim], dim)
        x = x.reshape(-1, *x.shape[-2:]) if heads else x.reshape(-1, x.shape[-1])
        # In probs · value, the value's transpose stands where a linear layer has its weight.
        return x.mT if role == "value" else x

    operands = as_stack(left, pair.left), as_stack(right, pair.right)

    def output(scheme: Scheme | None) -> Iterator[np.ndarray]:
        recipes = scheme.of(pair.gemm).operands(pair.right == "weight") if scheme else None
        factors = rounded_factors(pair.gemm, *operands, recipes, rounder)
        a, b = (x.double().numpy() for x in factors)
        height = max(1, CHUNK_VALUES // (b.size // b.shape[-2]))
        return (a[..., top : top + height, :] @ b for top in range(0, a.shape[-2], height))

    signal, kept = 0.0, list[np.ndarray]()
    for count, part in enumerate(output(None)):
        signal += float(np.square(part).sum())
        # A vocabulary's logits would take gigabytes, and are multiplied out again instead.
        kept = [*kept, part] if count < KEPT_CHUNKS else []
    with np.errstate(invalid="ignore"):
        # What comes back as NaN is lost whole, as it is for a single tensor.
        noises = [
            sum(
                float(np.square(a - np.nan_to_num(b, False, 0, 0, 0)).sum())
                for a, b in zip(kept or output(None), output(scheme), strict=True)
            )
            for scheme in schemes
        ]
    return signal, noises
