"""Taps an einsum, a convolution or a weight on the left as linear layers, one for each group."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from numscope.capture.recorder import Recorder
from numscope.capture.taps.tap import Gradient, Tap, tap_weight
from numscope.kernels.heads import PIECE_ROWS
from numscope.tracing import torch_private
from numscope.tracing.autograd import Edge, find_feeders, find_producer, gradient_edge, nodes_since
from numscope.tracing.gemms import Rearranged
from numscope.tracing.gemms.layouts import ALL, Matrices
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView

# Overlapping patches are unfolded this many values at a time, or as many as their input has.
MIN_PIECE = 2**22
# Has a tap call back with each gradient: 0 is that of the result, then come the operands'.
HookGradients = Callable[[Tap, Callable[[int, Gradient], None]], None]


def tap_rearranged(
    recorder: Recorder, frame: Frame, found: Rearranged, output: Tensor, since: int
) -> None:
    x, layout, dtype = found.x, found.layout, output.dtype
    tokens = math.prod(layout.input.rows)
    tap = tap_weight(recorder, frame, found.weight, tokens)
    if tap is None:
        return
    tap.miss_if_hidden(frame)
    if _saves_input(found, output):
        tap = tap.replace(saved_rows=ALL)
    taps = [tap] if layout.groups == 1 else [tap.replace(expert=g) for g in range(layout.groups)]
    spans = _spans(tokens, layout.input.columns, max(MIN_PIECE, x.numel()))

    # Hooks keep no tensor, which would outlive a checkpoint's forward pass.
    def record(role: str, matrices: Matrices, tensor: Any, **view: Any) -> None:
        for group, one in enumerate(taps):
            arrange = functools.partial(matrices.of_group, group)
            one.record(role, tensor, OperandView(dtype, arrange=arrange, **view))

    record("input", layout.input, x, spans=spans)
    record(
        "weight",
        layout.weight,
        found.matrix,
        is_dequantized=found.weight.is_dequantized_as(found.matrix),
    )
    record("output", layout.output, output)
    roles = "grad_output", "grad_input", "grad_weight"
    of_role = layout.output, layout.grad_input, layout.grad_weight
    hook = find_gradients(output, since, (x, found.matrix))
    hook(tap, lambda index, gradient: record(roles[index], of_role[index], gradient))


def _spans(rows: int, columns: int, most: int) -> tuple[range, ...]:
    count = -(-rows * columns // most)
    if count < 2:
        return ()
    height = -(-rows // (count * PIECE_ROWS)) * PIECE_ROWS
    return tuple(range(top, min(rows, top + height)) for top in range(0, rows, height))


def _saves_input(found: Rearranged, output: Tensor) -> bool:
    """Return whether the op's node keeps `x` or its cast. Uneven padding makes a copy first."""
    node = output.grad_fn
    is_convolution = node is not None and node.name().startswith("ConvolutionBackward")
    return is_convolution and found.layout.pads_evenly


def find_gradients(
    output: Tensor, since: int, operands: Sequence[Tensor], is_swapped: bool = False
) -> HookGradients:
    """Find the op's edges now, as a later op may change the output in place."""
    base, place = torch_private.view_base(output), (output.shape, output.stride())
    # If a view is changed in place, its own node drops out of the graph.
    is_view = base is not output and base.numel() == output.numel()
    producer, strides = find_producer(base if is_view else output, since), base.stride()
    edges = [gradient_edge(operand) for operand in operands]
    slots = [_feeders(output, since, edge) for edge in edges]
    if edges[0] == edges[1]:
        # One tensor on both sides is used in the order of the op's arguments.
        slots = [slots[0][:1], slots[0][1:]][:: -1 if is_swapped else 1]

    def hook(tap: Tap, callback: Callable[[int, Gradient], None]) -> None:
        def of_result(gradients: Sequence[Gradient]) -> None:
            if producer and (gradient := gradients[producer[1]]) is not None:
                with torch_private.Isolated():
                    if is_view and gradient.stride() != strides:
                        gradient = gradient.new_empty_strided(gradient.shape, strides).copy_(
                            gradient
                        )
                    callback(0, gradient.as_strided(*place) if is_view else gradient)

        if producer:
            producer[0].register_prehook(tap.guarded(of_result))
        for index, own in enumerate(slots, 1):
            tap.on_sum(own, functools.partial(callback, index))

    return hook


def _feeders(output: Tensor, since: int, edge: Edge | None) -> list[Edge]:
    """Find where the op hands an operand its gradient, before a cast that autocast may share."""
    targets = [t for node in nodes_since(output.grad_fn, since) for t in node.next_functions]
    casts = (t for t in targets if t[0] and t[0].name().startswith("ToCopyBackward"))
    cast: Any = next((t for t in casts if t[0] and t[0].next_functions[0] == edge), edge)
    return find_feeders(output, since, cast)
