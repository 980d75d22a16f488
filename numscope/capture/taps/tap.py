"""A tap records the tensors of one call of a layer, and hooks the nodes that get its gradients."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import Node

from numscope.capture.recorder import Recorder
from numscope.formats.roles import role_named
from numscope.tracing import torch_private
from numscope.tracing.autograd import Edge, find_feeders, find_producer, nodes_since
from numscope.tracing.calls import LayerCall
from numscope.tracing.gemms import Weight
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import AS_GIVEN, OperandView

Gradient = torch.Tensor | None

# For each product's node, which of its inputs are the left and the right operand.
_PRODUCTS = {
    "MmBackward": (0, 1),
    "BmmBackward": (0, 1),
    "GroupedMmBackward": (0, 1),
    "AddmmBackward": (1, 2),
    "BaddbmmBackward": (1, 2),
    # What `numscope.simulate` puts in place of any of these.
    "SimulatedProductBackward": (0, 1),
}


@dataclass(slots=True)
class Tap:
    recorder: Recorder
    call: LayerCall

    def replace(self, **changes: Any) -> "Tap":
        return Tap(self.recorder, self.call.replace(**changes))

    def record(self, role: str, tensor: Any, view: OperandView = AS_GIVEN) -> None:
        call = self._number_gradient(role) if role_named(role).is_backward else self.call
        if tensor is not None and call is not None:
            self.recorder.record(call, role, tensor, view)

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., None]:
        return self.recorder.errors.guarded(hook, self.call.layer.name)

    def miss(self, message: str, *roles: str) -> None:
        """Store that capture cannot see these roles of the layer, unless they are left out."""
        layer, errors = self.call.layer, self.recorder.errors
        for role in roles:
            is_asked = layer.policy.roles is None or role in layer.policy.roles
            if self.recorder.open and self.call.batch.training and is_asked:
                errors.miss("unsupported", message, layer.name, role)
                errors.notice(
                    "layer_not_captured",
                    f"Some tensors of {layer.name or 'the model'} are NOT CAPTURED. {message} "
                    "The table `missed` lists every such layer.",
                    once=message,
                    module=layer.name,
                )

    def miss_if_hidden(self, frame: Frame) -> None:
        """Miss the gradients of a product inside an autograd.Function, which has no node."""
        if frame.in_own_function:
            self.miss("Its gradients are computed inside an autograd.Function.", "grad_output")

    def on_product(
        self,
        last: Node | None,
        since: int,
        callback: Callable[[Gradient, Gradient, Gradient], None],
    ) -> None:
        """Call back with the gradients of a product's result, and of its left and right operand."""
        if last is None:
            return
        if (found := _find_product(last, since)) is None:
            raise LookupError(f"no matrix product lies behind {last.name()}")
        node, sides = found

        def hook(inputs: Sequence[Gradient], outputs: Sequence[Gradient]) -> None:
            callback(outputs[0], inputs[sides[0]], inputs[sides[1]])

        node.register_hook(self.guarded(hook))

    def on_output(self, output: torch.Tensor, since: int, callback: Callable[..., None]) -> None:
        if producer := find_producer(output, since):
            node, index = producer
            node.register_prehook(self.guarded(lambda gradients: callback(gradients[index])))

    def on_sum(self, slots: list[Edge], callback: Callable[..., None]) -> None:
        """Call back with the sum of these slots' gradients, once all have come."""
        terms: list[Gradient] = []
        expected = len(slots)

        def hook(slot: int, inputs: Sequence[Gradient], outputs: Any) -> None:
            terms.append(inputs[slot])
            if len(terms) == expected:
                given = [term for term in terms if term is not None]
                terms.clear()
                with torch_private.Isolated():
                    total = sum(given[1:], given[0]) if given else None
                callback(total)

        for node, slot in slots:
            node.register_hook(self.guarded(functools.partial(hook, slot)))

    def hook_grad_output(self, output: torch.Tensor, since: int) -> None:
        view = OperandView(shape=output.shape)
        self.on_output(output, since, functools.partial(self.record, "grad_output", view=view))

    def hook_exit(
        self, role: str, output: torch.Tensor, since: int, edge: Edge | None, view: OperandView
    ) -> None:
        """Record the gradient that the call's nodes hand to `edge`."""
        slots = find_feeders(output, since, edge)
        self.on_sum(slots, functools.partial(self.record, role, view=view))

    def _number_gradient(self, role: str) -> LayerCall | None:
        """Return the call to record a gradient under. Each backward pass is a call of its own."""
        call, batch = self.call, self.call.batch
        key, batch.backward_ran = (call.key, call.number), True
        if torch_private.builds_backward_graph():
            batch.differentiated.add(key)
        if key in batch.differentiated:
            # Parts of its gradients then come from products that no forward pass made.
            self.miss("Its backward pass is differentiated, as by a gradient penalty.", role)
            return None
        earlier = batch.arrivals[key, call.expert, role]
        batch.arrivals[key, call.expert, role] += 1
        if not earlier:
            return call
        if (key, earlier) not in batch.later_calls:
            batch.later_calls[key, earlier] = batch.count_call(call.key)
        return call.replace(number=batch.later_calls[key, earlier])


def _find_product(last: Node | None, since: int) -> tuple[Node, tuple[int, int]] | None:
    for node in nodes_since(last, since):
        name = node.name().rstrip("0123456789")
        if sides := (0, 1) if "grouped_mm" in name else _PRODUCTS.get(name):
            return node, sides
    return None


def saves_left_operand(last: Node | None, since: int) -> bool:
    """Return whether a product's node keeps its left operand where a score can read it.

    Without a node no gradient comes, so there too nothing else needs to keep it.
    """
    if last is None:
        return True
    node, sides = _find_product(last, since) or (None, (0, 1))
    is_known = node is not None and node.name().rstrip("0123456789") in _PRODUCTS
    return bool(node and is_known and node.next_functions[sides[1]][0])


def tap_weight(
    recorder: Recorder, frame: Frame, weight: Weight, tokens: int | None = None
) -> Tap | None:
    """Open a tap on a product with a weight, unless the product is not to be recorded."""
    frame.multiplied = True
    call = frame.new_call(weight.layer, (weight.name, weight.expert))
    if call is None:
        return None
    if recorder.uses:
        recorder.uses.note_product(weight.layer, weight.name, weight.parameter)
    call = call.replace(
        parameter_name=weight.name and weight.layer.full_name(weight.name),
        parameter=weight.parameter,
        expert=weight.expert,
        tokens=tokens,
        module_type=_describe(frame, weight),
        has_dgrad=frame.input_needs_grad,
        operands={} if _is_scored(recorder, call) else None,
    )
    return Tap(recorder, call)


def _describe(frame: Frame, weight: Weight) -> str | None:
    """Qualify the class of a linear layer that an export could not round by replacing it."""
    layer = weight.layer
    if not layer.is_linear or layer.adapter:
        return None
    if layer.module is not frame.layer.module:
        return f"{layer.class_name} that {frame.layer.class_name} multiplies by"
    return f"{layer.class_name} with a quantized weight" if weight.is_quantized else None


def _is_scored(recorder: Recorder, call: LayerCall) -> bool:
    return bool(recorder.scorer and call.batch.training and call.layer.policy.schemes)


def tap_attention(recorder: Recorder, frame: Frame) -> Tap | None:
    """Open a tap on attention's two products, unless they are not to be recorded."""
    frame.multiplied = True
    layer = frame.layer
    if layer.is_attention_backend and layer.parent:
        # Whichever back end runs, the records have the name of the module that chose it.
        layer = layer.parent
        if frame.parent and frame.parent.is_packed:
            return None
        if frame.parent:
            frame.parent.multiplied = True
    call = frame.new_call(layer, "attention")
    if call is None:
        return None
    scored = recorder.scorer and recorder.scorer.attention and _is_scored(recorder, call)
    tap = Tap(recorder, call.replace(kind="attention", operands={} if scored else None))
    tap.miss_if_hidden(frame)
    return tap
