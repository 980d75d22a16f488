"""Finds the autograd nodes that one call made. `since` is the sequence number before the call.

Hooks go on nodes, which see one call's own gradients. A hook on a tensor would see the sum over all
its uses, and is lost if a view of the tensor is later changed in place.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from numscope.tracing import torch_private

# A node, and one of its slots.
Edge = tuple[Node, int]
_COPIES = ("ToCopyBackward", "CloneBackward", "AliasBackward")
_TRANSPOSES = ("TBackward", "TransposeBackward", "PermuteBackward")


def find_producer(output: torch.Tensor, since: int) -> Edge | None:
    """Return the node and slot that get the tensor's gradient, if the call made that node."""
    base = torch_private.view_base(output)
    is_reshape = base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous()
    if is_reshape and base.grad_fn and torch_private.sequence_number(base.grad_fn) >= since:
        # If the view is changed in place, its own node drops out of the graph.
        output = base
    if output.grad_fn and torch_private.sequence_number(output.grad_fn) >= since:
        return output.grad_fn, output.output_nr
    return None


def gradient_edge(tensor: torch.Tensor) -> Edge | None:
    """Return where the tensor's gradient goes. Ask before an op that may change it in place."""
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return None
    if tensor.grad_fn:
        return tensor.grad_fn, tensor.output_nr
    return get_gradient_edge(tensor).node, 0


def find_feeders(output: torch.Tensor, since: int, edge: Edge | None) -> list[Edge]:
    """Return the call's nodes and slots that hand `edge` a gradient, oldest first."""
    found = [
        (node, slot)
        for node in nodes_since(output.grad_fn if edge else None, since)
        for slot, target in enumerate(node.next_functions)
        if target == edge
    ]
    return sorted(found, key=lambda pair: (torch_private.sequence_number(pair[0]), pair[1]))


def find_source(node: Node | None, since: int) -> tuple[Any, bool]:
    """Follow the call's casts and transposes back from `node`.

    Return the leaf tensor that they began with, or None, and whether it ends up transposed.
    """
    transposed = False
    while node and _is_since(node, since) and node.name().startswith((*_COPIES, *_TRANSPOSES)):
        transposed ^= node.name().startswith(_TRANSPOSES)
        node = node.next_functions[0][0]
    return getattr(node, "variable", None), transposed


def find_exits(outputs: Sequence[torch.Tensor], since: int) -> dict[Node, list[tuple[int, Any]]]:
    """Return the call's nodes that hand gradients to older ones, with each slot and its edge."""
    # One walk, as it is made for every module on every watched step.
    last = dict.fromkeys(output.grad_fn for output in outputs)
    nodes = [node for node in last if node and _is_since(node, since)]
    seen, found = set(nodes), dict[Node, list[tuple[int, Any]]]()
    for node in nodes:
        for slot, edge in enumerate(node.next_functions):
            if (target := edge[0]) is None or target in seen:
                continue
            if _is_since(target, since):
                seen.add(target)
                nodes.append(target)
            else:
                found.setdefault(node, []).append((slot, edge))
    return found


def _is_since(node: Node, since: int) -> bool:
    # A leaf's accumulator has the largest number there is.
    return since <= torch_private.sequence_number(node) < 2**63


def nodes_since(last: Node | None, since: int) -> Iterator[Node]:
    """Yield the call's nodes from `last` backwards, nearest first."""
    pending, seen = [last], set()
    for node in pending:
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            if torch_private.sequence_number(node) >= since:
                yield node
                pending += [following for following, _ in node.next_functions]
