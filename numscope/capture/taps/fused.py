"""Linear layers that run as one autograd.Function, by what their adapter says."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from numscope.capture import torch_private
from numscope.capture.adapters import FusedLinear
from numscope.capture.frames import Frame
from numscope.capture.taps import gradients
from numscope.capture.taps.gradients import Gradient
from numscope.capture.taps.weights import Weight
from numscope.capture.visits import Visit


def tap_hidden_product(frame: Frame, adapter: FusedLinear, arguments: list[Any]) -> None:
    """For a GEMM that torch never sees: its operands are taken at the module's boundary."""
    layer, x = frame.layer, arguments[0]
    own = torch_private.own_parameters(layer.module)
    rows, weights = [slice(None)], [Weight(layer, "weight", own.get("weight"))]
    if adapter.grouped:
        edges = [0, *itertools.accumulate(int(count) for count in arguments[1])]
        rows = [slice(*pair) for pair in itertools.pairwise(edges)]
        weights = [Weight(layer, f"weight{i}", own.get(f"weight{i}"), i) for i in range(len(rows))]
    found = [weight.visit(frame) for weight in weights]
    with torch_private.Isolated():
        visits = [
            visit.but(tokens=_rows_of(x, where).shape[:-1].numel())
            for visit, where in zip(found, rows, strict=True)
            if visit
        ]

    def record_forward(output: Any) -> None:
        y = output[0] if isinstance(output, tuple | list) else output
        with torch_private.Isolated():
            for visit, where in zip(visits, rows, strict=True):
                if adapter.input_index is not None:
                    visit.record("input", _rows_of(x, where), dtype=y.dtype)
                else:
                    visit.miss("A fused norm hides its GEMM's input.", "input", "grad_input")
                if (weight := weight_of(visit)) is None:
                    visit.miss("Its weight is kept in several parts.", "weight")
                visit.record("weight", weight, dtype=y.dtype)
                visit.record("output", _rows_of(y, where))

    def weight_of(visit: Visit) -> Any:
        # FSDP swaps the whole weight in only after this tap has begun.
        return own.get("weight") if visit.expert is None else visit.parameter

    def hook_edges(y: torch.Tensor) -> None:
        weight = weight_of(visits[0])
        hook_boundary(visits[0], y, frame.since, edge, gradients.edge_of(weight), False)

    if visits:
        frame.at_exit.append(record_forward)
        if adapter.nodes:
            hook_at_exit(frame, adapter, visits, rows)
        else:
            edge = gradients.edge_of(x)
            frame.at_exit.append(hook_edges)


def hook_boundary(
    visit: Visit, output: torch.Tensor, since: int, x_edge: Any, weight_edge: Any, transposed: bool
) -> None:
    """Takes a product's gradients where they enter and leave the nodes made after `since`."""
    dtype, shape = output.dtype, output.shape
    gradients.on_output(visit, output, since, lambda g: visit.record("grad_output", g, shape=shape))
    for role, edge in (("grad_input", x_edge), ("grad_weight", weight_edge)):
        view = {"dtype": dtype, "transposed": transposed and role == "grad_weight"}
        slots = gradients.feeders(output, since, edge) if edge else []
        gradients.on_sum(visit, slots, functools.partial(visit.record, role, **view))


def hook_at_exit(
    frame: Frame, adapter: FusedLinear, visits: list[Visit], rows: list[slice] | None
) -> None:
    """The Function's node can be reached only from what the module returns."""
    module = frame.layer.module
    has_wgrad = all(getattr(module, name, None) in (None, False) for name in adapter.fused_wgrad)

    def hook_node(output: Any) -> None:
        y = output[0] if isinstance(output, tuple | list) else output
        if y.grad_fn is None:
            return
        nodes = gradients.nodes_since(y.grad_fn, frame.since)
        node = next((node for node in nodes if node.name().startswith(adapter.nodes)), None)
        if node is None:
            raise LookupError(f"its gradients are hidden in {y.grad_fn.name()}, which is not known")
        leaves = [id(getattr(following, "variable", node)) for following, _ in node.next_functions]

        def hook(inputs: Sequence[Gradient], outputs: Sequence[Gradient]) -> None:
            with torch_private.Isolated():
                for visit, where in zip(visits, rows or [slice(None)], strict=True):
                    visit.record("grad_output", _rows_of(outputs[0], where))
                    if adapter.input_index is not None:
                        visit.record("grad_input", _rows_of(inputs[adapter.input_index], where))
                    if has_wgrad and id(visit.parameter) in leaves:
                        visit.record("grad_weight", inputs[leaves.index(id(visit.parameter))])

        node.register_hook(visits[0].guarded(hook))

    frame.at_exit.append(hook_node)


def _rows_of(tensor: Any, where: slice) -> torch.Tensor:
    return tensor if tensor is None or where == slice(None) else tensor.flatten(0, -2)[where]
