"""The time that a card takes for a GEMM, and for an exchange with other cards, at peak rates."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from numscope.analysis.cost.architecture import Operands
from numscope.config.cards import Card, hardware_kind
from numscope.formats import Gemm, Recipe, Scaling, parse_recipe

WIDE_BYTES = 2
_BY_ROW, _BY_TENSOR = (hardware_kind(parse_recipe(name))[1] for name in ("fp8_rowwise", "fp8"))


# A product's rows, depth and columns.
Shape = tuple[int, int, int]


def gemm_shape(gemm: Gemm, tokens: int, inputs: int, outputs: int) -> Shape:
    """The rows, depth and columns of one of a linear layer's products."""
    return {
        Gemm.FPROP: (tokens, inputs, outputs),
        Gemm.DGRAD: (tokens, outputs, inputs),
        Gemm.WGRAD: (outputs, tokens, inputs),
    }[gemm]


def gemm_cost(
    card: Card, shape: Shape, pair: Operands, shares: Sequence[float] = (1, 1, 1)
) -> tuple[float, float]:
    """Return the bytes that a GEMM moves, and the time of those or of its FLOPs, if longer.

    Each operand is read once and the result written once; in bf16, if the card lacks them.
    `shares` says how much of the two operands and of the result is in memory, as patches are not.
    """
    (rows, depth, cols), rate = shape, native_tflops(card, pair)
    left, right, _ = pair if rate else Operands()
    bits = shares[0] * rows * left.bits_per_value + shares[1] * cols * right.bits_per_value
    moved = depth * bits / 8 + shares[2] * rows * cols * WIDE_BYTES
    multiplying = 2 * rows * depth * cols / ((rate or card.tflops["bf16"]) * 1e12)
    return moved, max(multiplying, moved / (card.memory_gb_per_s * 1e9))


def cast_bytes(
    recipes: Collection[Recipe], values: float, written: float, shared_by: int = 1
) -> float:
    """The traffic of rounding a tensor by these recipes, whose reads `shared_by` GEMMs share."""
    # A maximum over the whole tensor takes a read of its own.
    reads = 1 + any(
        r.scaling is Scaling.NVFP4 or (r.scaling is Scaling.AMAX and r.block == "tensor")
        for r in recipes
    )
    own_reads = sum(map(extra_passes, recipes))
    return WIDE_BYTES * values * (reads / shared_by + own_reads) + written if recipes else 0


def extra_passes(recipe: Recipe) -> int:
    """A search and a Hadamard transform are each taken to cost one more read of the tensor."""
    return bool(recipe.hadamard) + (recipe.search != "none")


def widening_bytes(card: Card, pair: Operands, values: float) -> float:
    """The traffic of turning fprop's copy back into bf16, for a GEMM that cannot read it as is."""
    if not pair.reuses_forward or native_tflops(card, pair):
        return 0
    return values * (pair.right.bits_per_value / 8 + WIDE_BYTES)


def native_tflops(card: Card, pair: Operands) -> float | None:
    """The rate at which the card multiplies this pair as it is; None if it cannot."""
    elements, layouts = zip(hardware_kind(pair.left), hardware_kind(pair.right), strict=True)
    # A tensor's one scale can be repeated for each row, as torchao does.
    scales = {_BY_ROW} if set(layouts) == {_BY_ROW, _BY_TENSOR} else set(layouts)
    if len(scales) > 1 or pair.blocks_cross_the_sum:
        return None
    rates, layout = _rates_by_kind(tuple(card.tflops.items())), scales.pop()
    return min(rates.get((element, layout), 0) for element in elements) or None


@functools.lru_cache(maxsize=64)
def _rates_by_kind(tflops: tuple[tuple[str, float], ...]) -> dict[tuple[str, str], float]:
    return {hardware_kind(parse_recipe(name)): rate for name, rate in tflops}


@dataclass(frozen=True)
class RankGroup:
    """`size` ranks, `stride` apart, in a job of `gpus`. Only bandwidth counts, not latency."""

    card: Card
    gpus: int
    size: int
    stride: int

    @property
    def on_node(self) -> int:
        """How many members are sure to share a node, in every such group."""
        if self.gpus <= self.card.node_size:
            return self.size
        per_node, ragged = divmod(self.card.node_size, self.stride)
        return 1 if ragged else math.gcd(self.size, per_node)

    def gather_seconds(self, whole_bytes: float) -> float:
        """Time a gather or a scatter: a ring in each node, and one between nodes on each port."""
        near, nodes = self.on_node, self.size // self.on_node
        within = whole_bytes * (near - 1) / near
        return self._within(within) + self._between(whole_bytes / near * (nodes - 1) / nodes)

    def all_to_all_seconds(self, own_bytes: float) -> tuple[float, float]:
        """The time within the node and between nodes, when each member gets an equal share."""
        share = own_bytes / self.size
        near = self.on_node
        return self._within(share * (near - 1)), self._between(share * (self.size - near))

    def send_seconds(self, size: float) -> float:
        return self._within(size) if self.on_node == self.size else self._between(size)

    def _within(self, size: float) -> float:
        return size / (self.card.within_node_gb_per_s * 1e9)

    def _between(self, size: float) -> float:
        return size / (self.card.between_nodes_gb_per_s * 1e9)
