"""Taps attention: as one kernel, or written out as a product, a softmax and another product."""

import functools

import torch

from numscope.capture.recorder import Recorder
from numscope.capture.taps.probabilities import Probabilities
from numscope.capture.taps.tap import Gradient, Tap, tap_attention
from numscope.tracing import gemms, torch_private
from numscope.tracing.autograd import find_feeders, gradient_edge
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView

_INPUTS = ("query", "key", "value")


def tap_activations(
    recorder: Recorder, frame: Frame, found: gemms.Activations, output: torch.Tensor, since: int
) -> None:
    left, right = found.left, found.right
    pending = gemms.take_softmaxed(frame, left)
    if pending is None:
        gemms.note_scores(frame, gemms.ScoreProduct(left, right, output, since, output.grad_fn))
    elif pending.call:
        tap, shapes = Tap(recorder, pending.call), (output.shape, left.shape, right.shape)
        tap.record("probs", left, OperandView(output.dtype))
        tap.record("value", right, OperandView(output.dtype))
        tap.record("output", output)

        def record_gradients(*gradients: Gradient) -> None:
            roles = ("grad_output", "grad_probs", "grad_value")
            for role, gradient, shape in zip(roles, gradients, shapes, strict=True):
                tap.record(role, gradient, OperandView(shape=shape))

        tap.on_product(output.grad_fn, since, record_gradients)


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
    with torch_private.Isolated():
        shapes = scores.result.shape, scores.query.shape, scores.key.transpose(-2, -1).shape

    def record_gradients(of_scores: Gradient, of_query: Gradient, of_key: Gradient) -> None:
        tap.record("grad_scores", of_scores, OperandView(shape=shapes[0]))
        tap.record("grad_query", of_query, OperandView(shape=shapes[1]))
        tap.record("grad_key", of_key, OperandView(transposed=True, shape=shapes[2]))

    tap.on_product(scores.node, scores.since, record_gradients)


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
