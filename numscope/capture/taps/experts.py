"""Products of many experts at once, recorded one expert at a time."""

from collections.abc import Sequence
from typing import Any

import torch

from numscope.capture import placement, torch_private
from numscope.capture.frames import Frame
from numscope.capture.taps import gradients
from numscope.capture.taps.gradients import Gradient
from numscope.capture.taps.products import Gathered
from numscope.capture.taps.weights import Weight
from numscope.capture.visits import Visit


def tap_grouped(
    frame: Frame,
    weight: Weight,
    x: torch.Tensor,
    matrices: torch.Tensor,
    ends: torch.Tensor | None,
    output: torch.Tensor,
    since: int,
) -> None:
    """Experts × input × output features, times rows cut at `ends`, or times one batch each."""
    if visit := weight.visit(frame):
        gradients.miss_if_hidden(frame, visit)
        rows: Sequence[Any] = range(matrices.shape[0])
        if ends is not None:
            # The one place where capture waits for the device: it must know where to cut.
            with torch_private.Isolated():
                edges = [0, *placement.local(ends).tolist()]
            rows = [slice(*edges[expert : expert + 2]) for expert in range(len(edges) - 1)]
        visits = _record_forward(visit, rows, x, matrices, output)

        def record_gradients(of_output: Gradient, of_x: Gradient, of_matrices: Gradient) -> None:
            with torch_private.Isolated():
                for expert, (one, where) in enumerate(zip(visits, rows, strict=True)):
                    one.record("grad_output", _part(of_output, where))
                    one.record("grad_input", _part(of_x, where))
                    one.record("grad_weight", _part(of_matrices, expert), transposed=True)

        gradients.on_product(visit, output.grad_fn, since, record_gradients)


def tap_gathered(frame: Frame, found: Gathered, output: torch.Tensor, since: int) -> None:
    """One product for each token, by a copy of its expert's matrix."""
    weight, experts = found.gather.weight, found.gather.experts
    x, weight_first = found.x, found.weight_first
    if visit := weight.visit(frame):
        gradients.miss_if_hidden(frame, visit)
        with torch_private.Isolated():
            matrices = weight.parameter.mT if weight_first != found.turned else weight.parameter
            rows = [(experts == expert).nonzero()[:, 0] for expert in range(len(matrices))]
            visits = _record_forward(visit, rows, x.flatten(1), matrices, output.flatten(1))

        def record_gradients(of_output: Gradient, of_left: Gradient, of_right: Gradient) -> None:
            of_x, of_copies = (of_right, of_left) if weight_first else (of_left, of_right)
            with torch_private.Isolated():
                for one, where in zip(visits, rows, strict=True):
                    for role, gradient in (("grad_output", of_output), ("grad_input", of_x)):
                        one.record(role, None if gradient is None else gradient[where].flatten(1))
                    if of_copies is not None:
                        total = of_copies[where].sum(0)
                        one.record("grad_weight", total, transposed=not weight_first)

        gradients.on_product(visit, output.grad_fn, since, record_gradients)


def _record_forward(
    visit: Visit, rows: Sequence[Any], x: torch.Tensor, matrices: torch.Tensor, output: torch.Tensor
) -> list[Visit]:
    visits = []
    # Under expert parallelism this rank's experts are a run of all of them.
    first = _first_expert(visit.parameter)
    with torch_private.Isolated():
        for expert, where in enumerate(rows):
            own = placement.local(x)[where]
            one = visit.but(expert=first + expert, tokens=own.shape[:-1].numel())
            one.record("input", own, dtype=output.dtype)
            one.record("weight", _part(matrices, expert), dtype=output.dtype, transposed=True)
            one.record("output", _part(output, where))
            visits.append(one)
    return visits


def _first_expert(parameter: Any) -> int:
    for axis, layout in enumerate(getattr(parameter, "placements", ())):
        if layout.is_shard(0):
            return parameter.device_mesh.get_coordinate()[axis] * len(placement.local(parameter))
    return 0


def _part(tensor: Gradient, where: Any) -> Gradient:
    return None if tensor is None else placement.local(tensor)[where]
