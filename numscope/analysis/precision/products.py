"""The products of a linear layer and of attention, multiplied out in float64."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numscope.analysis.engine import raw
from numscope.formats import Gemm, Scheme
from numscope.formats.roles import ROLES

# An output is worked out in pieces of so many values.
PIECE = 2**23
KEPT_PIECES = 4


@dataclass(frozen=True)
class Product:
    """Each operand is summed along the axis that the GEMM blocks it by."""

    gemm: Gemm
    left: str
    right: str
    result: str

    def fits(self, left: Sequence[int], right: Sequence[int]) -> bool:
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


PRODUCTS = (
    Product(Gemm.FPROP, "input", "weight", "output"),
    Product(Gemm.DGRAD, "grad_output", "weight", "grad_input"),
    Product(Gemm.WGRAD, "grad_output", "input", "grad_weight"),
    Product(Gemm.FPROP, "query", "key", "scores"),
    Product(Gemm.DGRAD, "grad_scores", "key", "grad_query"),
    Product(Gemm.WGRAD, "grad_scores", "query", "grad_key"),
    Product(Gemm.FPROP, "probs", "value", "output"),
    Product(Gemm.DGRAD, "grad_output", "value", "grad_probs"),
    Product(Gemm.WGRAD, "grad_output", "probs", "grad_value"),
)


def energies(
    product: Product, left: raw.Tensor, right: raw.Tensor, schemes: Sequence[Scheme], heads: bool
) -> tuple[float, list[float]]:
    """The sum of squares of the true output, and of each scheme's error in it."""

    from numscope.kernels.gemm import rounded_factors

    def as_stack(x: raw.Tensor, role: str) -> raw.Tensor:
        for dim in range(x.dim() - 2 if heads else 0):
            x = x.repeat_interleave(max(left.shape[dim], right.shape[dim]) // x.shape[dim], dim)
        x = x.reshape(-1, *x.shape[-2:]) if heads else x.reshape(-1, x.shape[-1])
        # In probs · value, the value's transpose stands where a linear layer has its weight.
        return x.mT if role == "value" else x

    operands = as_stack(left, product.left), as_stack(right, product.right)

    def output(scheme: Scheme | None) -> Iterator[np.ndarray]:
        recipes = scheme.of(product.gemm).operands(product.right == "weight") if scheme else None
        a, b = (x.double().numpy() for x in rounded_factors(product.gemm, *operands, recipes))
        height = max(1, PIECE // (b.size // b.shape[-2]))
        return (a[..., top : top + height, :] @ b for top in range(0, a.shape[-2], height))

    signal, kept = 0.0, list[np.ndarray]()
    for count, part in enumerate(output(None)):
        signal += float(np.square(part).sum())
        # A vocabulary's logits would take gigabytes, and are multiplied out again instead.
        kept = [*kept, part] if count < KEPT_PIECES else []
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
