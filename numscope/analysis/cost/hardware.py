"""The time that a card takes for a GEMM, and for an exchange with other cards, at peak rates."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

from numscope.analysis.cost.architecture import BF16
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
    card: Card, rows: int, depth: int, cols: int, left: Recipe, right: Recipe
) -> float:
    """The time of (rows × depth) by (depth × cols): that of its FLOPs or its bytes, if longer."""
    rate = native_tflops(card, left, right) or card.tflops["bf16"]
    moved = gemm_bytes(card, rows, depth, cols, left, right)
    return max(2 * rows * depth * cols / (rate * 1e12), moved / (card.memory_gb_per_s * 1e9))


def gemm_bytes(card: Card, rows: int, depth: int, cols: int, left: Recipe, right: Recipe) -> float:
    """Each operand is read once and the result written once; in bf16, if the card lacks them."""
    if native_tflops(card, left, right) is None:
        left = right = BF16
    operands = (rows * left.bits_per_value + cols * right.bits_per_value) / 8
    return depth * operands + rows * cols * WIDE_BYTES


def cast_bytes(
    recipes: Collection[Recipe], values: float, written: float, shared_by: int = 1
) -> float:
    """The traffic of rounding a tensor by these recipes, whose reads `shared_by` GEMMs share."""
    # A maximum over the whole tensor takes a read of its own.
    reads = 1 + any(
        r.scaling is Scaling.NVFP4 or (r.scaling is Scaling.AMAX and r.block == "tensor")
        for r in recipes
    )
    return WIDE_BYTES * reads * values / shared_by + written if recipes else 0


def native_tflops(card: Card, left: Recipe, right: Recipe) -> float | None:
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
