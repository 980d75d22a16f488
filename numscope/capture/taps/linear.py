"""The six roles of a product with a weight."""

import torch

from numscope.capture import placement, torch_private
from numscope.capture.adapters import ZERO3, FusedLinear
from numscope.capture.frames import Frame
from numscope.capture.taps import fused, gradients
from numscope.capture.taps.gradients import Gradient
from numscope.capture.taps.weights import Weight


def tap_linear(
    frame: Frame,
    weight: Weight,
    x: torch.Tensor,
    matrix: torch.Tensor,
    output: torch.Tensor,
    since: int,
    transposed: bool,
) -> None:
    """`transposed`: the op took the matrix as input × output features."""
    visit = weight.visit(frame)
    if visit is None:
        return
    # Hooks keep shapes only. A tensor kept there would outlive a checkpoint's forward pass.
    x_shape, output_shape = placement.local(x).shape, placement.local(output).shape
    visit = visit.but(tokens=x_shape[:-1].numel())
    visit.record("input", x, dtype=output.dtype)
    visit.record("weight", matrix, dtype=output.dtype, transposed=transposed)
    visit.record("output", output)

    def record_gradients(of_output: Gradient, of_x: Gradient, of_matrix: Gradient) -> None:
        visit.record("grad_output", of_output, shape=output_shape)
        visit.record("grad_input", of_x, shape=x_shape)
        # Whatever the op, its node multiplied by input × output features.
        visit.record("grad_weight", of_matrix, transposed=True)

    if placement.is_wrapper(placement.local(matrix)):
        # A quantized weight multiplies in its own way, so the op's inner nodes are not the GEMM's.
        edges = gradients.edge_of(x), gradients.edge_of(matrix)
        fused.hook_boundary(visit, output, since, *edges, transposed)
    elif isinstance(frame.layer.adapter, FusedLinear):
        fused.hook_at_exit(frame, frame.layer.adapter, [visit], None)
    elif frame.grad_enabled and frame.layer.is_linear and torch_private.in_function_forward():
        # The module multiplies inside an autograd.Function. Any other than this is reported.
        fused.hook_at_exit(frame, ZERO3, [visit], None)
    else:
        gradients.miss_if_hidden(frame, visit)
        gradients.on_product(visit, output.grad_fn, since, record_gradients)
