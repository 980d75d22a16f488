"""Taps a replayed layer whose autograd.Function is one node of the graph, as torchao's are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from numscope.capture.recorder import Recorder
from numscope.capture.taps.hidden import hook_boundary
from numscope.capture.taps.tap import tap_weight
from numscope.tracing.autograd import gradient_edge
from numscope.tracing.gemms import Weight
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView


def is_hidden_product(node: fx.Node, frame: Frame) -> bool:
    is_function = getattr(node.target, "__name__", "") == "trampoline_autograd_apply"
    return is_function and frame.layer.hides_product and len(node.args) > 1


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
        tap.record("output", output)
        hook_boundary(tap, output, since, gradient_edge(x), matrix, transposed)
