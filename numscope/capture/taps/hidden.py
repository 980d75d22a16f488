"""Taps the six roles of a product with a weight that an autograd.Function hides."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import Node

from numscope.capture.recorder import Recorder
from numscope.capture.taps.tap import Gradient, Tap, tap_weight
from numscope.tracing import torch_private
from numscope.tracing.adapters import LinearAdapter
from numscope.tracing.autograd import Edge, find_source, gradient_edge, nodes_since
from numscope.tracing.gemms import Weight
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView, local

ALL_ROWS = slice(None)


def tap_hidden_product(
    recorder: Recorder, frame: Frame, adapter: LinearAdapter, arguments: list[Any]
) -> None:
    """Take the operands of a GEMM that torch never sees at the module's boundary."""
    layer, x, own = frame.layer, arguments[0], frame.layer.parameters
    rows, weights = [ALL_ROWS], [Weight(layer, "weight", own.get("weight"))]
    if adapter.grouped:
        edges = [0, *itertools.accumulate(int(count) for count in arguments[1])]
        rows = [slice(*pair) for pair in itertools.pairwise(edges)]
        weights = [Weight(layer, f"weight{i}", own.get(f"weight{i}"), i) for i in range(len(rows))]
    with torch_private.Isolated():
        tokens = [_select_rows(x, where).shape[:-1].numel() for where in rows]
    found = (tap_weight(recorder, frame, *pair) for pair in zip(weights, tokens, strict=True))
    taps = [tap for tap in found if tap]
    if not taps:
        return
    x_edge = None if adapter.nodes else gradient_edge(x)

    def record_forward(output: Any) -> None:
        y = output[0] if isinstance(output, tuple | list) else output
        with torch_private.Isolated():
            for tap, where in zip(taps, rows, strict=True):
                if adapter.input_index is not None:
                    tap.record("input", _select_rows(x, where), OperandView(y.dtype))
                else:
                    tap.miss("A fused norm hides its GEMM's input.", "input", "grad_input")
                # FSDP swaps the whole weight in only after this tap has begun.
                weight = tap.call.parameter if adapter.grouped else own.get("weight")
                if weight is None:
                    tap.miss("Its weight is kept in several parts.", "weight")
                elif weight.shape == (x.shape[-1], y.shape[-1]) != weight.shape[::-1]:
                    tap.miss("Its weight is not stored as output × input features.", "weight")
                    weight = None
                tap.record("weight", weight, OperandView(y.dtype))
                tap.record("output", _select_rows(y, where))
        if not adapter.nodes:
            hook_boundary(taps[0], y, frame.since, x_edge, weight, transposed=False)

    frame.at_exit.append(record_forward)
    if adapter.nodes:
        hook_function(frame, adapter, taps, rows)


def hook_boundary(
    tap: Tap, output: torch.Tensor, since: int, x_edge: Edge | None, weight: Any, transposed: bool
) -> None:
    """Take a product's gradients where they enter and leave the nodes made after `since`."""
    weight_edge = None if weight is None else gradient_edge(weight)
    tap.hook_grad_output(output, since)
    tap.hook_exit("grad_input", output, since, x_edge, OperandView(output.dtype))
    tap.hook_exit("grad_weight", output, since, weight_edge, OperandView(output.dtype, transposed))


def hook_function(
    frame: Frame,
    adapter: LinearAdapter,
    taps: list[Tap],
    rows: list[slice],
    since: int | None = None,
    weight_shape: tuple[int, int] | None = None,
) -> None:
    """Hook the Function's node as the module returns, since only its output leads to the node.

    If torch saw the product, `since` is the sequence number before it.
    """
    has_wgrad = not adapter.find_fused_wgrad(frame.layer.module)

    def hook_node(output: Any) -> None:
        y = output[0] if isinstance(output, tuple | list) else output
        if y.grad_fn is None or not (node := _find_node(frame, adapter, y.grad_fn, since, taps)):
            return
        sources = [find_source(following, frame.since) for following, _ in node.next_functions]
        slots = {id(leaf): (slot, turned) for slot, (leaf, turned) in enumerate(sources)}
        weights = [
            slots.get(id(t.call.parameter)) if t.call.parameter is not None else None for t in taps
        ]
        index = adapter.input_index
        if index is not None and (index >= len(sources) or index in [w and w[0] for w in weights]):
            why = f"Tensor {index} of {node.name()} is not its input. Correct `input_index`."
            taps[0].miss(why, "grad_input")
            index = None

        def hook(inputs: Sequence[Gradient], outputs: Sequence[Gradient]) -> None:
            with torch_private.Isolated():
                for tap, where, weight in zip(taps, rows, weights, strict=True):
                    tap.record("grad_output", _select_rows(outputs[0], where))
                    if index is not None:
                        tap.record("grad_input", _select_rows(inputs[index], where))
                    if has_wgrad:
                        _record_grad_weight(tap, inputs, weight, weight_shape)

        node.register_hook(taps[0].guarded(hook))

    frame.at_exit.append(hook_node)


def _find_node(
    frame: Frame, adapter: LinearAdapter, last: Node, since: int | None, taps: list[Tap]
) -> Node | None:
    """Return the node of the Function that made this product, or else miss its gradients."""
    nodes = [n for n in nodes_since(last, frame.since) if n.name().startswith(adapter.nodes)]
    if not nodes:
        raise LookupError(
            f"its gradients are hidden in {last.name()}, which is not known. Describe the layer "
            "and its Function with capture.register_adapter"
        )
    if since is not None:
        # A Function's node is made just before its forward runs.
        earlier = (node for node in nodes if torch_private.sequence_number(node) < since)
        nodes = sorted(earlier, key=torch_private.sequence_number)[-1:]
    if len(nodes) == 1:
        # The first product claims the node, so that a second one in the same call is missed.
        claims: Any = nodes[0].metadata
        product = taps[0].call.key, taps[0].call.number
        if claims.setdefault(id(taps[0].recorder), product) == product:
            return nodes[0]
    for tap in taps:
        why = "Its products do not match the calls of its Function one to one."
        tap.miss(why, "grad_output", "grad_input", "grad_weight")
    return None


def _record_grad_weight(
    tap: Tap,
    gradients: Sequence[Gradient],
    place: tuple[int, bool] | None,
    shape: tuple[int, int] | None,
) -> None:
    """`place` is the weight's slot in the Function, and whether it is transposed there."""
    if place is None:
        if getattr(tap.call.parameter, "requires_grad", False):
            tap.miss("Its Function is not given the weight, or a cast of it.", "grad_weight")
    elif (gradient := gradients[place[0]]) is not None:
        seen = tuple(local(gradient).shape)[:: -1 if place[1] else 1]
        # Only its shape can tell that a weight is stored as input × output features.
        is_turned = shape is not None and seen != shape and seen[::-1] == shape
        tap.record("grad_weight", gradient, OperandView(transposed=place[1] != is_turned))


def _select_rows(tensor: Any, where: slice) -> torch.Tensor:
    return tensor if tensor is None or where == ALL_ROWS else tensor.flatten(0, -2)[where]
