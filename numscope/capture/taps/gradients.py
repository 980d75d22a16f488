"""Hooks on autograd nodes, which see one call's own gradients.

A hook on a tensor would see the sum over all its uses, and is lost if a view of it is later
changed in place.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from numscope.capture import torch_private
from numscope.capture.frames import Frame
from numscope.capture.visits import Visit

Gradient = torch.Tensor | None

# For each product's node, which of its inputs are the left and the right operand.
_PRODUCTS = {
    "MmBackward": (0, 1),
    "BmmBackward": (0, 1),
    "GroupedMmBackward": (0, 1),
    "AddmmBackward": (1, 2),
    "BaddbmmBackward": (1, 2),
    # What `numscope.simulate` puts in place of any of these.
    "SimulatedProductBackward": (0, 1),
}


def miss_if_hidden(frame: Frame, visit: Visit) -> None:
    """A product inside an autograd.Function has no node, and so no gradients that can be hooked."""
    if frame.grad_enabled and torch_private.in_function_forward():
        visit.miss("Its gradients are computed inside an autograd.Function.", "grad_output")


def on_product(
    visit: Visit,
    last: Node | None,
    since: int,
    callback: Callable[[Gradient, Gradient, Gradient], None],
) -> None:
    """Calls back with the gradients of the result and of the left and right operands."""
    if last is None:
        return
    for node in nodes_since(last, since):
        name = node.name().rstrip("0123456789")
        sides = (0, 1) if "grouped_mm" in name else _PRODUCTS.get(name)
        if sides:
            break
    else:
        raise LookupError(f"no matrix product lies behind {last.name()}")

    def hook(inputs: Sequence[Gradient], outputs: Sequence[Gradient]) -> None:
        callback(outputs[0], inputs[sides[0]], inputs[sides[1]])

    node.register_hook(visit.guarded(hook))


def on_output(
    visit: Visit, output: torch.Tensor, since: int, callback: Callable[..., None]
) -> None:
    if producer := producer_of(output, since):
        node, index = producer
        hook = visit.guarded(lambda gradients: callback(gradients[index]))
        node.register_prehook(hook)


def producer_of(output: torch.Tensor, since: int) -> tuple[Node, int] | None:
    """The node that gets its gradient, with the slot, if that was made after `since`."""
    base = torch_private.base_of(output)
    is_reshape = base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous()
    if is_reshape and base.grad_fn and torch_private.sequence_number(base.grad_fn) >= since:
        # If the view is changed in place, its own node drops out of the graph.
        output = base
    if output.grad_fn and torch_private.sequence_number(output.grad_fn) >= since:
        return output.grad_fn, output.output_nr
    return None


def edge_of(tensor: torch.Tensor) -> tuple[Node, int] | None:
    """Where its gradient goes. Take it before an op that may change the tensor in place."""
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return None
    if tensor.grad_fn:
        return tensor.grad_fn, tensor.output_nr
    return get_gradient_edge(tensor).node, 0


def feeders(output: torch.Tensor, since: int, edge: tuple[Node, int]) -> list[tuple[Node, int]]:
    """The nodes, with their slots, that hand `edge` a gradient; in the order they were made."""
    found = [
        (node, slot)
        for node in nodes_since(output.grad_fn, since)
        for slot, target in enumerate(node.next_functions)
        if target == edge
    ]
    return sorted(found, key=lambda pair: (torch_private.sequence_number(pair[0]), pair[1]))


def exits(outputs: Sequence[torch.Tensor], since: int) -> dict[Node, list[tuple[int, Any]]]:
    """The nodes behind `outputs` that hand gradients to older ones: each slot, and its edge."""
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


def on_sum(visit: Visit, slots: list[tuple[Node, int]], callback: Callable[..., None]) -> None:
    """Calls back once the slots have all given their gradients."""
    terms: list[Gradient] = []
    expected = len(slots)

    def hook_for(slot: int) -> Callable[..., None]:
        def hook(inputs: Sequence[Gradient], outputs: Any) -> None:
            terms.append(inputs[slot])
            if len(terms) == expected:
                given = [term for term in terms if term is not None]
                terms.clear()
                with torch_private.Isolated():
                    total = sum(given[1:], given[0]) if given else None
                callback(total)

        return visit.guarded(hook)

    for node, slot in slots:
        node.register_hook(hook_for(slot))


def nodes_since(last: Node | None, since: int) -> Iterator[Node]:
    """The nodes from `last` back that were made after sequence number `since`, nearest first."""
    pending, seen = [last], set()
    for node in pending:
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            if torch_private.sequence_number(node) >= since:
                yield node
                pending += [following for following, _ in node.next_functions]
