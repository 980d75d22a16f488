"""What is watched of each module."""

from torch import nn

from numscope.capture import torch_private
from numscope.capture.health.figures import STRICT, Places
from numscope.capture.layers import Layer, is_matrix


class Plan:
    def __init__(self, layer: Layer, places: Places) -> None:
        module = layer.module
        # These run no child, or only children that compute their weight.
        self.is_leaf = (
            not layer.children or layer.is_linear or isinstance(module, nn.MultiheadAttention)
        )
        self.weights = [
            (owner.module, name, weight_place(owner, name, places))
            for owner in ([layer, *_descendants(layer)] if self.is_leaf else [layer])
            for name in torch_private.own_parameters(owner.module)
        ]
        own = torch_private.own_parameters(module).values()
        stacked = layer.has_matrix and any(
            is_matrix(p) and p.dim() == 3 and len(p) > 1 for p in own
        )
        if stacked or getattr(layer.adapter, "grouped", False):
            places.padded.add(layer.name)
        # FSDP1 keeps them elsewhere.
        self.has_parameters = bool(self.weights) or layer.is_linear
        # A product's -inf is an overflow. Elsewhere it may be a mask, or a masked score.
        self.strict_output = STRICT if layer.has_matrix else 0
        self.input, self.output, self.grad_output, self.grad_input, self.grad_weight = (
            places.number_of(layer.name, role)
            for role in ("input", "output", "grad_output", "grad_input", "grad_weight")
        )


def weight_place(owner: Layer, name: str, places: Places) -> int:
    parameter = torch_private.own_parameters(owner.module).get(name)
    is_weight = owner.has_matrix and "bias" not in name and parameter is not None
    return places.number_of(owner.name, "weight" if is_weight else "param", name)


def _descendants(layer: Layer) -> list[Layer]:
    return [below for child in layer.children for below in (child, *_descendants(child))]
