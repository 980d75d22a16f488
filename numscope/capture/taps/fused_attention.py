"""Attention in one kernel: its inputs, its output and their gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from numscope.capture import torch_private
from numscope.capture.frames import Frame
from numscope.capture.taps import gradients
from numscope.capture.taps.probabilities import Probabilities

_INPUTS = ("query", "key", "value")


def heads_first(layout: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """From batch, sequence (or tokens), heads and dimension in this order, to b, h, s, d."""
    layout = layout.replace("t", "s")
    return lambda x: x.permute(*(layout.index(axis) for axis in "bhsd" if axis in layout))


def tap_fused_attention(
    frame: Frame,
    inputs: Sequence[torch.Tensor],
    output: torch.Tensor,
    since: int,
    layout: str | None = None,
    options: dict[str, Any] | None = None,
) -> None:
    """With the `options` of scaled_dot_product_attention, its probabilities are recomputed."""
    frame.multiplied = True
    found = frame.visit(frame.layer, "attention")
    if found is None:
        return
    visit, dtype, head_shape = found.of_product("attention"), output.dtype, inputs[0].shape[:-1]

    gradients.miss_if_hidden(frame, visit)

    def record(role: str, tensor: torch.Tensor | None) -> None:
        if layout and tensor is not None:
            with torch_private.Isolated():
                whole = tensor.reshape(*head_shape, -1) if role.endswith("output") else tensor
                tensor = heads_first(layout)(whole)
        visit.record(role, tensor, dtype=dtype)

    for role, tensor in zip(_INPUTS, inputs, strict=True):
        record(role, tensor)
    hidden = None if options is None else Probabilities(visit, inputs, dtype, **options)
    if hidden:
        hidden.record_forward(keep=output.requires_grad)
    record("output", output)

    def record_backward(gradient: torch.Tensor | None) -> None:
        record("grad_output", gradient)
        if hidden and gradient is not None:
            hidden.record_backward(gradient)

    gradients.on_output(visit, output, since, record_backward)
    edges = [gradients.edge_of(tensor) for tensor in inputs]
    for index, (role, edge) in enumerate(zip(_INPUTS, edges, strict=True)):
        slots = gradients.feeders(output, since, edge) if edge else []
        if edges.count(edge) > 1:
            # One tensor in several roles: it is used in their order.
            turn = edges[:index].count(edge)
            slots = slots[turn : turn + 1] if len(slots) == edges.count(edge) else []
        gradients.on_sum(visit, slots, functools.partial(record, f"grad_{role}"))
