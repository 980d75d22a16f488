"""Taps products of many experts at once, and records them one expert at a time."""

from collections.abc import Sequence
from typing import Any

import torch

from numscope.capture.recorder import Recorder
from numscope.capture.taps.tap import Gradient, Tap, saves_left_operand, tap_weight
from numscope.tracing import torch_private
from numscope.tracing.gemms import Gathered, Grouped, cut_rows
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import OperandView, local


def tap_grouped(
    recorder: Recorder, frame: Frame, found: Grouped, output: torch.Tensor, since: int
) -> None:
    x, matrices, ends = found.x, found.matrices, found.ends
    if tap := tap_weight(recorder, frame, found.weight):
        tap.miss_if_hidden(frame)
        rows: Sequence[Any] = range(matrices.shape[0])
        if ends is not None:
            # The one place where capture waits for the device: it must know where to cut.
            rows = cut_rows(ends)
        taps = _record_forward(
            tap, rows, x, matrices, output, saves_left_operand(output.grad_fn, since)
        )

        def record_gradients(of_output: Gradient, of_x: Gradient, of_matrices: Gradient) -> None:
            with torch_private.Isolated():
                for expert, (one, where) in enumerate(zip(taps, rows, strict=True)):
                    one.record("grad_output", _part(of_output, where))
                    one.record("grad_input", _part(of_x, where))
                    one.record(
                        "grad_weight", _part(of_matrices, expert), OperandView(transposed=True)
                    )

        tap.on_product(output.grad_fn, since, record_gradients)


def tap_gathered(
    recorder: Recorder, frame: Frame, found: Gathered, output: torch.Tensor, since: int
) -> None:
    weight, experts = found.gather.weight, found.gather.experts
    x, weight_first = found.x, found.weight_first
    if tap := tap_weight(recorder, frame, weight):
        tap.miss_if_hidden(frame)
        with torch_private.Isolated():
            matrices = weight.parameter.mT if weight_first != found.turned else weight.parameter
            rows = [(experts == expert).nonzero()[:, 0] for expert in range(len(matrices))]
            taps = _record_forward(tap, rows, x.flatten(1), matrices, output.flatten(1))

        def record_gradients(of_output: Gradient, of_left: Gradient, of_right: Gradient) -> None:
            of_x, of_copies = (of_right, of_left) if weight_first else (of_left, of_right)
            with torch_private.Isolated():
                for one, where in zip(taps, rows, strict=True):
                    for role, gradient in (("grad_output", of_output), ("grad_input", of_x)):
                        one.record(role, None if gradient is None else gradient[where].flatten(1))
                    if of_copies is not None:
                        total = of_copies[where].sum(0)
                        one.record("grad_weight", total, OperandView(transposed=not weight_first))

        tap.on_product(output.grad_fn, since, record_gradients)


def _record_forward(
    tap: Tap,
    rows: Sequence[Any],
    x: torch.Tensor,
    matrices: torch.Tensor,
    output: torch.Tensor,
    is_saved: bool = False,
) -> list[Tap]:
    """`is_saved` says that the product's node keeps `x`."""
    taps = []
    # Under expert parallelism this rank's experts are a run of all of them.
    first = _first_expert(tap.call.parameter)
    with torch_private.Isolated():
        for expert, where in enumerate(rows):
            own = local(x)[where]
            one = tap.replace(
                expert=first + expert,
                tokens=own.shape[:-1].numel(),
                saved_rows=where if is_saved else None,
            )
            one.record("input", own, OperandView(output.dtype))
            one.record("weight", _part(matrices, expert), OperandView(output.dtype, True))
            one.record("output", _part(output, where))
            taps.append(one)
    return taps


def _first_expert(parameter: Any) -> int:
    for axis, layout in enumerate(getattr(parameter, "placements", ())):
        if layout.is_shard(0):
            return parameter.device_mesh.get_coordinate()[axis] * len(local(parameter))
    return 0


def _part(tensor: Gradient, where: Any) -> Gradient:
    return None if tensor is None else local(tensor)[where]
