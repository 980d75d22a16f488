"""The time that cards take to exchange tensors. Only bandwidth counts, not latency."""

import math
from dataclasses import dataclass

from numscope.config.cards import Card


@dataclass(frozen=True)
class Group:
    """`size` ranks, `stride` apart, in a job of `gpus`."""

    card: Card
    gpus: int
    size: int
    stride: int

    @property
    def on_node(self) -> int:
        """Members that are sure to share a node, in every such group."""
        if self.gpus <= self.card.node_size:
            return self.size
        per_node, ragged = divmod(self.card.node_size, self.stride)
        return 1 if ragged else math.gcd(self.size, per_node)

    def gather_seconds(self, whole_bytes: float) -> float:
        """Or a reduce-scatter: a ring within each node, and one between nodes on every port."""
        near, nodes = self.on_node, self.size // self.on_node
        within = whole_bytes * (near - 1) / near
        return self._within(within) + self._between(whole_bytes / near * (nodes - 1) / nodes)

    def all_to_all_seconds(self, own_bytes: float) -> tuple[float, float]:
        """Within the node, and between nodes, when each member gets an equal share."""
        share = own_bytes / self.size
        near = self.on_node
        return self._within(share * (near - 1)), self._between(share * (self.size - near))

    def send_seconds(self, size: float) -> float:
        return self._within(size) if self.on_node == self.size else self._between(size)

    def _within(self, size: float) -> float:
        return size / (self.card.within_node_gb_per_s * 1e9)

    def _between(self, size: float) -> float:
        return size / (self.card.between_nodes_gb_per_s * 1e9)
