"""Taps the six roles of a product with a weight, whether or not an autograd.Function hides it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from numscope.capture.recorder import Recorder
from numscope.capture.taps.tap import Gradient, Tap, tap_weight
from numscope.tracing import torch_private
from numscope.tracing.adapters import ZERO3, LinearAdapter
from numscope.tracing.autograd import Edge, gradient_edge, nodes_since
from numscope.tracing.gemms import Linear, Weight
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView, is_wrapper, local

ALL_ROWS = slice(None)


def tap_linear(
    recorder: Recorder, frame: Frame, found: Linear, output: torch.Tensor, since: int
) -> None:
    x, matrix, layer = found.x, found.matrix, frame.layer
    # Hooks keep shapes only. A tensor kept there would outlive a checkpoint's forward pass.
    x_shape, output_shape = local(x).shape, local(output).shape
    tap = tap_weight(recorder, frame, found.weight, x_shape[:-1].numel())
    if tap is None:
        return
    tap.record("input", x, OperandView(output.dtype))
    tap.record("weight", matrix, OperandView(output.dtype, found.transposed))
    tap.record("output", output)

    def record_gradients(of_output: Gradient, of_x: Gradient, of_matrix: Gradient) -> None:
        tap.record("grad_output", of_output, OperandView(shape=output_shape))
        tap.record("grad_input", of_x, OperandView(shape=x_shape))
        # Whatever the op, its node multiplied by input × output features.
        tap.record("grad_weight", of_matrix, OperandView(transposed=True))

    if is_wrapper(local(matrix)):
        # A quantized weight multiplies in its own way, so the op's inner nodes are not the GEMM's.
        _hook_boundary(tap, output, since, gradient_edge(x), matrix, found.transposed)
    elif isinstance(layer.adapter, LinearAdapter):
        _hook_function(frame, layer.adapter, [tap], [ALL_ROWS])
    elif layer.is_linear and frame.in_own_function:
        # Any Function but ZeRO-3's is reported as unknown.
        _hook_function(frame, ZERO3, [tap], [ALL_ROWS])
    else:
        tap.miss_if_hidden(frame)
        tap.on_product(output.grad_fn, since, record_gradients)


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
                tap.record("weight", weight, OperandView(y.dtype))
                tap.record("output", _select_rows(y, where))
        if not adapter.nodes:
            _hook_boundary(taps[0], y, frame.since, x_edge, weight, transposed=False)

    frame.at_exit.append(record_forward)
    if adapter.nodes:
        _hook_function(frame, adapter, taps, rows)


def _hook_boundary(
    tap: Tap, output: torch.Tensor, since: int, x_edge: Edge | None, weight: Any, transposed: bool
) -> None:
    """Take a product's gradients where they enter and leave the nodes made after `since`."""
    weight_edge = None if weight is None else gradient_edge(weight)
    tap.hook_grad_output(output, since)
    tap.hook_exit("grad_input", output, since, x_edge, OperandView(output.dtype))
    tap.hook_exit("grad_weight", output, since, weight_edge, OperandView(output.dtype, transposed))


def _hook_function(
    frame: Frame, adapter: LinearAdapter, taps: list[Tap], rows: list[slice]
) -> None:
    """Hook the Function's node as the module returns, since only its output leads to the node."""
    has_wgrad = not adapter.find_fused_wgrad(frame.layer.module)

    def hook_node(output: Any) -> None:
        y = output[0] if isinstance(output, tuple | list) else output
        if y.grad_fn is None:
            return
        nodes = nodes_since(y.grad_fn, frame.since)
        node = next((node for node in nodes if node.name().startswith(adapter.nodes)), None)
        if node is None:
            raise LookupError(f"its gradients are hidden in {y.grad_fn.name()}, which is not known")
        leaves = [id(getattr(following, "variable", node)) for following, _ in node.next_functions]

        def hook(inputs: Sequence[Gradient], outputs: Sequence[Gradient]) -> None:
            with torch_private.Isolated():
                for tap, where in zip(taps, rows, strict=True):
                    tap.record("grad_output", _select_rows(outputs[0], where))
                    if adapter.input_index is not None:
                        tap.record("grad_input", _select_rows(inputs[adapter.input_index], where))
                    if has_wgrad and id(tap.call.parameter) in leaves:
                        tap.record("grad_weight", inputs[leaves.index(id(tap.call.parameter))])

        node.register_hook(taps[0].guarded(hook))

    frame.at_exit.append(hook_node)


def _select_rows(tensor: Any, where: slice) -> torch.Tensor:
    return tensor if tensor is None or where == ALL_ROWS else tensor.flatten(0, -2)[where]
