"""The time of one matrix product: that of its FLOPs or that of its bytes, whichever is longer."""

import functools
from collections.abc import Iterable

from numscope.config.cards import Card, hardware_kind
from numscope.formats import Gemm, Recipe, Scaling, parse_recipe

WIDE_BYTES = 2


def gemm_shape(gemm: Gemm, tokens: int, inputs: int, outputs: int) -> tuple[int, int, int]:
    """The rows, depth and columns of one of a linear layer's products."""
    return {
        Gemm.FPROP: (tokens, inputs, outputs),
        Gemm.DGRAD: (tokens, outputs, inputs),
        Gemm.WGRAD: (outputs, tokens, inputs),
    }[gemm]


def gemm_seconds(
    card: Card, rows: int, depth: int, cols: int, left: Recipe | None, right: Recipe | None
) -> float:
    """Of (rows × depth) by (depth × cols), with a 16-bit result. None is bf16."""
    rate = native_tflops(card, left, right) or card.tflops["bf16"]
    moved = gemm_bytes(card, rows, depth, cols, left, right)
    return max(2 * rows * depth * cols / (rate * 1e12), moved / (card.memory_gb_per_s * 1e9))


def gemm_bytes(
    card: Card, rows: int, depth: int, cols: int, left: Recipe | None, right: Recipe | None
) -> float:
    """Each operand is read once and the result written once; in bf16, if the card lacks them."""
    if native_tflops(card, left, right) is None:
        left = right = None
    operands = rows * _value_bytes(left) + cols * _value_bytes(right)
    return depth * operands + rows * cols * WIDE_BYTES


def cast_read_bytes(recipes: Iterable[Recipe]) -> int:
    """For each value that is cast: one read, and one before it for a maximum over the tensor."""
    twice = any(
        r.scaling is Scaling.NVFP4 or (r.scaling is Scaling.AMAX and r.block == "tensor")
        for r in recipes
    )
    return WIDE_BYTES * (1 + twice)


def native_tflops(card: Card, left: Recipe | None, right: Recipe | None) -> float | None:
    """The rate at which the card multiplies this pair as it is; None if it cannot."""
    (left_element, left_scales), (right_element, right_scales) = (
        hardware_kind(left),
        hardware_kind(right),
    )
    rates = _rates_by_kind(tuple(card.tflops.items()))
    pair = [rates.get((element, left_scales)) for element in (left_element, right_element)]
    if left_scales != right_scales or pair[0] is None or pair[1] is None:
        return None
    return min(pair[0], pair[1])


def _value_bytes(recipe: Recipe | None) -> float:
    return recipe.bits_per_value / 8 if recipe else WIDE_BYTES


@functools.lru_cache(maxsize=64)
def _rates_by_kind(tflops: tuple[tuple[str, float], ...]) -> dict[tuple[str, str], float]:
    return {hardware_kind(parse_recipe(name)): rate for name, rate in tflops}
