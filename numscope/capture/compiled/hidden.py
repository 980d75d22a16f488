"""Taps a replayed layer whose autograd.Function is one node of the graph, as torchao's are."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from numscope.capture.recorder import Recorder
from numscope.capture.taps.hidden import hook_boundary
from numscope.capture.taps.tap import tap_weight
from numscope.tracing import torch_private
from numscope.tracing.adapters import LinearAdapter
from numscope.tracing.autograd import find_producer, gradient_edge
from numscope.tracing.gemms import Weight
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView, is_wrapper, local


def is_hidden_product(node: fx.Node, frame: Frame) -> bool:
    is_function = getattr(node.target, "__name__", "") == "trampoline_autograd_apply"
    if not is_function or len(node.args) < 2:
        return False
    weight = frame.layer.parameters.get("weight")
    return frame.layer.hides_product or (weight is not None and is_wrapper(local(weight)))


def tap_replayed_product(
    recorder: Recorder, frame: Frame, node: fx.Node, args: Sequence[Any], output: Any, since: int
) -> None:
    """Tap a Function of the input and the weight. Coverage counts any other as missed."""
    (x, matrix), weight = args[:2], frame.layer.parameters.get("weight")
    if weight is None or not all(map(torch.is_tensor, (x, matrix, output))):
        return
    transposed = getattr(node.args[1], "target", None) == "t"
    shape = output.shape[-1], x.shape[-1]
    if not weight.shape == shape == tuple(matrix.shape)[:: -1 if transposed else 1]:
        return
    found = Weight(frame.layer, "weight", weight)
    if tap := tap_weight(recorder, frame, found, x.shape[:-1].numel()):
        tap.record("input", x, OperandView(output.dtype))
        tap.record("weight", matrix, OperandView(output.dtype, transposed))
        has_bias = tap.call.forward and _adds_bias(node, frame)
        with torch_private.Isolated():
            y = output + frame.layer.parameters["bias"].to(output.dtype) if has_bias else output
        tap.record("output", y)
        hook_boundary(tap, output, since, gradient_edge(x), matrix, transposed)


def _adds_bias(node: fx.Node, frame: Frame) -> bool:
    """Return whether the layer goes on to add its bias to this node's result."""
    stack = node.meta.get("nn_module_stack")
    own = (user for user in node.users if user.meta.get("nn_module_stack") == stack)
    has_bias = frame.layer.parameters.get("bias") is not None
    return has_bias and any(user.target in (operator.add, operator.iadd) for user in own)


def hook_replayed_function(frame: Frame, args: Sequence[Any], result: Any, since: int) -> None:
    """Take the gradients of the product that torch saw in a Function at that Function's edges."""
    products, frame.unhooked = frame.unhooked, []
    output = result[0] if isinstance(result, tuple | list) else result
    adapter, base = frame.layer.adapter, torch_private.view_base
    tensors = [argument for argument in args if torch.is_tensor(argument)]
    for tap, x, product in products:
        with torch_private.Isolated():
            given = [t for t in tensors if base(t) is base(x) and t.numel() == x.numel()]
            # A Function without an adapter must be seen to return the product as it is.
            is_bare = base(output) is base(product) and not torch_private.tensor_version(product)
            fits = (is_bare or adapter) and output.numel() == product.numel()
        if len(products) > 1 or len(given) != 1 or not fits:
            why = "Its gradients are computed inside a compiled autograd.Function."
            tap.miss(why, "grad_output", "grad_input", "grad_weight")
            continue
        parameter = tap.call.parameter
        weight = next((t for t in tensors if frame.originals.get(id(t), t) is parameter), None)
        if isinstance(adapter, LinearAdapter) and adapter.find_fused_wgrad(frame.layer.module):
            weight = None
        if weight is None and getattr(parameter, "requires_grad", False):
            tap.miss("Its compiled Function does not return the weight's gradient.", "grad_weight")
        if producer := find_producer(output, since):
            producer[0].register_hook(_turn_gradients_off)
        is_turned = weight is not None and weight.shape[-1] != x.shape[-1]
        hook_boundary(tap, output, since, gradient_edge(given[0]), weight, is_turned)


def _turn_gradients_off(*_: Any) -> None:
    """A traced backward turns them on as it ends, which would look like a gradient penalty."""
    torch.set_grad_enabled(False)
