"""Taps the six roles of a product with a weight that an autograd.Function hides."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import Node

from numscope.capture.recorder import Recorder
from numscope.capture.taps.tap import Gradient, Tap, tap_weight
from numscope.kernels.gemm import multiply_in_float32
from numscope.tracing import torch_private
from numscope.tracing.adapters import MEGATRON, LinearAdapter
from numscope.tracing.autograd import Edge, find_source, gradient_edge, nodes_since
from numscope.tracing.gemms import Weight
from numscope.tracing.sharding import find_split
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView, local


def tap_hidden_product(
    recorder: Recorder, frame: Frame, adapter: LinearAdapter, arguments: list[Any]
) -> None:
    """Take the operands of a GEMM that torch never sees at the module's boundary."""
    layer, x, own = frame.layer, arguments[0], frame.layer.parameters
    with torch_private.Isolated():
        tokens = x.shape[:-1].numel()
    tap = tap_weight(recorder, frame, Weight(layer, "weight", own.get("weight")), tokens)
    if tap is None:
        return
    x_edge = None if adapter.nodes else gradient_edge(x)

    def record_forward(output: Any) -> None:
        y = output[0] if isinstance(output, tuple | list) else output
        with torch_private.Isolated():
            tap.record("input", x, OperandView(y.dtype))
            # FSDP swaps the whole weight in only after this tap has begun.
            if (weight := own.get("weight")) is None:
                tap.miss("Its weight is kept in several parts.", "weight")
            elif weight.shape == (x.shape[-1], y.shape[-1]) != weight.shape[::-1]:
                tap.miss("Its weight is not stored as output × input features.", "weight")
                weight = None
            tap.record("weight", weight, OperandView(y.dtype))
            tap.record("output", y)
        if not adapter.nodes:
            hook_boundary(tap, y, frame.since, x_edge, weight, transposed=False)

    frame.at_exit.append(record_forward)
    if adapter.nodes:
        hook_function(frame, adapter, tap)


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
    tap: Tap,
    since: int | None = None,
    weight_shape: tuple[int, int] | None = None,
) -> None:
    """Hook the Function's node as the module returns, since only its output leads to the node.

    If torch saw the product, `since` is the sequence number before it.
    """
    module: Any = frame.layer.module
    fused, placement = adapter.find_fused_wgrad(module), None
    if adapter is MEGATRON and (split := find_split(tap.call.parameter)) and split.dim == 0:
        # Its backward sums grad_input over the ranks, or scatters the sum, or leaves it to others.
        others = "local" if module.sequence_parallel else "partial"
        placement = "replicate" if module.allreduce_dgrad else others
        placement = "partial" if module.explicit_expert_comm else placement

    def hook_node(output: Any) -> None:
        last = (output[0] if isinstance(output, tuple | list) else output).grad_fn
        if last is None or not (node := _find_node(frame, adapter, last, since, tap)):
            return
        sources = [find_source(following, frame.since) for following, _ in node.next_functions]
        slots = {id(leaf): (slot, turned) for slot, (leaf, turned) in enumerate(sources)}
        weight = None if tap.call.parameter is None else slots.get(id(tap.call.parameter))
        index: int | None = adapter.input_index
        if adapter.input_index >= len(sources) or (weight and index == weight[0]):
            why = f"Tensor {index} of {node.name()} is not its input. Correct `input_index`."
            tap.miss(why, "grad_input")
            index = None

        def hook(inputs: Sequence[Gradient], outputs: Sequence[Gradient]) -> None:
            with torch_private.Isolated():
                tap.record("grad_output", outputs[0])
                if index is not None:
                    tap.replace(placement=placement).record("grad_input", inputs[index])
                if not fused:
                    _record_grad_weight(tap, inputs, weight, weight_shape)
                elif adapter is MEGATRON and tap.call.wants("grad_weight"):
                    _recompute_megatrons_wgrad(tap, module, outputs[0])

        node.register_hook(tap.guarded(hook))

    frame.at_exit.append(hook_node)


def _recompute_megatrons_wgrad(tap: Tap, module: Any, gradient: Any) -> None:
    """Its kernel has added the weight's gradient to those of earlier micro-batches."""
    if not tap.call.parameter.requires_grad:
        return
    x, rows = torch_private.saved_operand(0), gradient.flatten(0, -2)
    if x.shape[:-1].numel() != len(rows):
        if getattr(module, "grad_output_buffer", None) is not None:
            tap.miss("Its wgrad waits for the pipeline to drain.", "grad_weight")
            return
        # Under sequence parallelism, backward has just gathered the input into this buffer.
        buffer = sys.modules["megatron.core.parallel_state"].get_global_memory_buffer()
        x = buffer.get_tensor((len(rows), x.shape[-1]), x.dtype, "mpu")
    x, dtype = x.flatten(0, -2), getattr(tap.call.parameter, "main_grad", x).dtype
    wgrad = multiply_in_float32(rows.T, x)
    tap.replace(recomputed=True).record("grad_weight", wgrad.to(dtype))


def _find_node(
    frame: Frame, adapter: LinearAdapter, last: Node, since: int | None, tap: Tap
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
        product = tap.call.key, tap.call.number
        if claims.setdefault(id(tap.recorder), product) == product:
            return nodes[0]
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
