"""Differentiates what a script does between the model's output and its call of `backward`."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from numscope.capture.probe.state import CannotProbeError
from numscope.tracing.autograd import Edge


def output_tensors(output: Any) -> list[Tensor]:
    """List the tensors in a model's output, in an order that a second call repeats."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    elif dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    items = output if isinstance(output, tuple | list) else ()
    return [tensor for item in items for tensor in output_tensors(item)]


def walk(edges: Iterable[Edge], until: Collection[Edge] = ()) -> Iterator[Edge]:
    """Yield these edges and all behind them, but for those behind `until`."""
    pending = list(dict.fromkeys(edges))
    seen: set[Any] = set(pending)
    for edge in pending:
        yield edge
        for following in () if edge in until else edge[0].next_functions:
            if following[0] is not None and following not in seen:
                seen.add(following)
                pending.append(following)  # type: ignore[arg-type]


def check_repeatable(node: Node) -> None:
    """Refuse a node of the loss that might not survive running twice."""
    wrapper = getattr(node, "ddp_weakref", None)
    only_passes_on = wrapper is not None and not wrapper().static_graph
    if isinstance(node, BackwardCFunction) and not only_passes_on:
        raise CannotProbeError(
            f"the loss is computed by {node.name()}, outside the model. Attach a module that "
            "returns the loss"
        )


def moved_gradients(
    losses: Sequence[Tensor], outputs: Sequence[Edge], moves: Sequence[Tensor]
) -> list[Tensor]:
    """Return the gradients that the outputs would get if they moved so, to first order."""
    edges: Any = [GradientEdge(*edge) for edge in outputs]
    gradients = torch.autograd.grad(losses, edges, create_graph=True)
    curved = [i for i, gradient in enumerate(gradients) if gradient.requires_grad]
    changes: Sequence[Tensor | None] = [None] * len(edges)
    if curved:
        changes = torch.autograd.grad(
            [gradients[i] for i in curved],
            edges,
            [moves[i].to(gradients[i].dtype) for i in curved],
            retain_graph=True,
            allow_unused=True,
        )
    return [
        gradient.detach() if change is None else gradient.detach() + change
        for gradient, change in zip(gradients, changes, strict=True)
    ]
