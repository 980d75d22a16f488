"""Taps attention: as one kernel, or written out as a product, a softmax and another product."""

import functools
from collections.abc import Callable

import torch

from numscope.capture.recorder import Recorder
from numscope.capture.taps.probabilities import Probabilities
from numscope.capture.taps.rearranged import HookGradients, find_gradients
from numscope.capture.taps.tap import Gradient, Tap, tap_attention
from numscope.tracing import gemms, torch_private
from numscope.tracing.autograd import find_feeders, gradient_edge
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import AS_GIVEN, OperandView

_INPUTS = ("query", "key", "value")
_TURNED = OperandView(transposed=True)


def tap_activations(
    recorder: Recorder, frame: Frame, found: gemms.Activations, output: torch.Tensor, since: int
) -> None:
    with torch_private.Isolated():
        result, left, right = (found.as_matmul(*pair) for pair in enumerate((output, *found[:2])))
    hook = _find_gradients(found, output, since)
    pending = gemms.take_softmaxed(frame, left)
    if pending is None:
        gemms.note_scores(frame, gemms.ScoreProduct(left, right, result, hook))
    elif pending.call:
        tap, roles = Tap(recorder, pending.call), ("grad_output", "grad_probs", "grad_value")
        tap.record("probs", left, OperandView(output.dtype))
        tap.record("value", right, OperandView(output.dtype))
        tap.record("output", result)
        hook(tap, lambda index, gradient: tap.record(roles[index], gradient))


def _find_gradients(found: gemms.Activations, output: torch.Tensor, since: int) -> HookGradients:
    """Give the gradients a matmul's shapes. The node is taken before masking in place moves it."""
    node, orders, shapes = output.grad_fn, found.orders, [x.shape for x in (output, *found[:2])]
    at_edges = find_gradients(output, since, found[:2], found.is_swapped) if orders else None

    def hook(tap: Tap, callback: Callable[[int, Gradient], None]) -> None:
        def shaped(index: int, x: Gradient) -> None:
            with torch_private.Isolated():
                if x is not None and x.numel() == shapes[index].numel():
                    x = x.permute(*orders[index]) if orders else x.reshape(shapes[index])
                callback(index, x)

        def at_once(*gradients: Gradient) -> None:
            for pair in enumerate(gradients):
                shaped(*pair)

        if at_edges:
            at_edges(tap, shaped)
        else:
            tap.on_product(node, since, at_once)

    return hook


def tap_softmax(recorder: Recorder, innermost: Frame, probs: torch.Tensor) -> None:
    behind, layer = gemms.find_scores(innermost, probs), innermost.layer
    if behind is None:
        if probs.dim() >= 4 and (call := innermost.new_call(layer, "softmax")):
            if layer.records_passes(call.batch.step):
                message = "Its softmax looks like attention, but no matmul gave the scores."
                recorder.errors.miss("unsupported", message, layer.name)
            recorder.errors.notice(
                "attention_not_captured",
                f"The softmax in {layer.name or 'the model'} looks like attention, but no "
                "matmul gave its scores, so that attention is NOT CAPTURED.",
                module=layer.name,
            )
        return
    frame, scores = behind
    tap = tap_attention(recorder, frame)
    frame.scores, frame.softmaxed = [], gemms.Softmaxed(tap.call if tap else None, probs.shape[-2])
    if tap is None:
        return
    tap.record("query", scores.query, OperandView(scores.result.dtype))
    tap.record("key", scores.key, OperandView(scores.result.dtype, transposed=True))
    roles, views = ("grad_scores", "grad_query", "grad_key"), (AS_GIVEN, AS_GIVEN, _TURNED)
    scores.hook(tap, lambda index, gradient: tap.record(roles[index], gradient, views[index]))


def tap_kernel(
    recorder: Recorder, frame: Frame, found: gemms.AttentionKernel, output: torch.Tensor, since: int
) -> None:
    """Tap a kernel's edges. For scaled_dot_product_attention, recompute its probabilities too."""
    # The edges of the module that chose a back end show its gradients, which a kernel's may not.
    tap = None if frame.layer.is_attention_backend else tap_attention(recorder, frame)
    if tap is None:
        return
    inputs, layout, options = found.inputs, found.layout, found.options
    dtype, head_shape = output.dtype, inputs[0].shape[:-1]

    def record(role: str, tensor: torch.Tensor | None) -> None:
        if layout and tensor is not None:
            with torch_private.Isolated():
                whole = tensor.reshape(*head_shape, -1) if role.endswith("output") else tensor
                tensor = _heads_first(whole, layout)
        tap.record(role, tensor, OperandView(dtype))

    for role, tensor in zip(_INPUTS, inputs, strict=True):
        record(role, tensor)
    hidden = None if options is None else Probabilities(tap, inputs, dtype, **options)
    if hidden:
        hidden.record_forward(keep=output.requires_grad)
    record("output", output)

    def record_backward(gradient: torch.Tensor | None) -> None:
        record("grad_output", gradient)
        if hidden and gradient is not None:
            hidden.record_backward(gradient)

    tap.on_output(output, since, record_backward)
    edges = [gradient_edge(tensor) for tensor in inputs]
    for index, (role, edge) in enumerate(zip(_INPUTS, edges, strict=True)):
        slots = find_feeders(output, since, edge)
        if edges.count(edge) > 1:
            # One tensor in several roles is used in their order.
            turn = edges[:index].count(edge)
            slots = slots[turn : turn + 1] if len(slots) == edges.count(edge) else []
        tap.on_sum(slots, functools.partial(record, f"grad_{role}"))


def _heads_first(x: torch.Tensor, layout: str) -> torch.Tensor:
    """Permute a layout of batch, sequence (or tokens), heads and dimension to b, h, s, d."""
    layout = layout.replace("t", "s")
    return x.permute(*(layout.index(axis) for axis in "bhsd" if axis in layout))
