"""Taps an einsum, a convolution or a weight on the left as linear layers, one for each group."""

import functools
import math
from typing import Any

from torch import Tensor

from numscope.capture.recorder import Recorder
from numscope.capture.taps.tap import Gradient, Tap, tap_weight
from numscope.kernels.heads import PIECE_ROWS
from numscope.tracing import torch_private
from numscope.tracing.autograd import Edge, find_feeders, gradient_edge, nodes_since
from numscope.tracing.gemms import Rearranged
from numscope.tracing.gemms.layouts import ALL, Matrices
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView

# Overlapping patches are unfolded this many values at a time, or as many as their input has.
MIN_PIECE = 2**22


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
    _on_result(tap, output, since, functools.partial(record, "grad_output", layout.output))
    for role, operand in (("grad_input", x), ("grad_weight", found.matrix)):
        slots = _feeders(output, since, gradient_edge(operand))
        tap.on_sum(slots, functools.partial(record, role, getattr(layout, role)))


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


def _on_result(tap: Tap, output: Tensor, since: int, callback: Any) -> None:
    """Call back with the output's gradient, even if a later op changes this view in place."""
    base, place = torch_private.view_base(output), (output.shape, output.stride())
    if base is output or not base.is_contiguous() or base.numel() != output.numel():
        tap.on_output(output, since, callback)
        return

    def in_place(gradient: Gradient) -> None:
        with torch_private.Isolated():
            callback(None if gradient is None else gradient.contiguous().as_strided(*place))

    tap.on_output(base, since, in_place)


def _feeders(output: Tensor, since: int, edge: Edge | None) -> list[Edge]:
    """Find where the op hands an operand its gradient, before a cast that autocast may share."""
    targets = [t for node in nodes_since(output.grad_fn, since) for t in node.next_functions]
    casts = (t for t in targets if t[0] and t[0].name().startswith("ToCopyBackward"))
    cast: Any = next((t for t in casts if t[0] and t[0].next_functions[0] == edge), edge)
    return find_feeders(output, since, cast)
