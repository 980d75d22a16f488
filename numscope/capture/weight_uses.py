"""Finds the matrix weights that a captured step used in a product which no tap recorded.

A product in an unknown op or kernel leaves no record, so it is told from the signs around it: the
module ran, the weight got a gradient, or the weight went into an op that multiplies matrices.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from numscope.capture import torch_private
from numscope.capture.faults import Faults
from numscope.capture.layers import Layer, Layers, is_matrix

if TYPE_CHECKING:
    from numscope.capture.frames import Frame

# A module, and the name of one of its weights.
Key = tuple[Layer, str]

FUSED = "torch's fused kernel for eval mode"

_PRODUCTS = {
    *("einsum", "tensordot", "bilinear", "inner", "mv", "addmv", "addbmm", "addmm_", "baddbmm_"),
    *(
        "linalg_multi_dot",
        "chain_matmul",
        "scaled_mm",
        "scaled_grouped_mm",
        "int_mm",
        "__rmatmul__",
    ),
    *("matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "addmm", "baddbmm", "linear"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "grouped_mm"),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
}
# What these make of a weight is still that weight. So is a view of it.
_COPIES = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone"),
    *("detach", "reshape", "mul", "__mul__", "__rmul__", "div", "__truediv__", "cat", "stack"),
}


def matrix_names(layer: Layer) -> list[str]:
    """The names of the layer's weights that could be an operand of a product."""
    if "parametrizations" in layer.name.split("."):
        return []
    own = torch_private.own_parameters(layer.module)
    names = [name for name, p in own.items() if is_matrix(p)]
    if _always_multiplies(layer):
        # FSDP1, parametrizations and quantized layers keep what the weight is made from elsewhere.
        return ["weight", *(name for name in names if not name.startswith("weight"))]
    return names


def is_product_layer(layer: Layer) -> bool:
    """False for a layer, such as an embedding, whose matrix is never multiplied."""
    lookup = "Embedding" in type(layer.module).__name__
    return _always_multiplies(layer) or (layer.has_matrix and not lookup)


class WeightUses:
    """The evidence of one captured step."""

    def __init__(self, layers: Layers, faults: Faults) -> None:
        self._layers = layers
        self._ran: set[Layer] = set()
        self._multiplied: set[Key] = set()
        self._multiplied_ids: set[int] = set()
        # Weights that went into an op that is no product; those that went into one that may be.
        self._harmless: set[Key] = set()
        self._hidden: dict[Key, str] = {}
        self._copies: dict[int, tuple[weakref.ref[torch.Tensor], list[Key]]] = {}
        self._computed: set[Layer] = set()
        self._with_gradient: set[int] = set()
        note = faults.guarded(lambda parameter: self._with_gradient.add(id(parameter)))
        self._handles = [
            parameter.register_post_accumulate_grad_hook(note)
            for _, _, parameter in self._weights()
            if parameter is not None and parameter.requires_grad and parameter.is_leaf
            if not nn.parameter.is_lazy(parameter)
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def note_call(self, layer: Layer) -> None:
        self._ran.add(layer)

    def note_fused_call(self, layer: Layer) -> None:
        """A call that may multiply by every weight inside the layer, with no op to be seen."""
        for name in matrix_names(layer):
            self._hidden[layer, name] = FUSED
        for child in layer.children:
            self.note_fused_call(child)

    def note_product(self, layer: Layer, name: str | None, parameter: Any) -> None:
        """A tap has found a product with this weight."""
        self._multiplied.add((layer, name or "weight"))
        self._multiplied_ids.add(id(parameter))

    def note_op(self, frame: "Frame", op: Any, arguments: Sequence[Any], result: Any) -> None:
        """An op in which no tap has found a weight."""
        keys = self._keys_among(frame, arguments)
        if op is nn.functional.linear and arguments[1:] and arguments[1].dim() == 2:
            # A tap would have taken it, had its matrix been one parameter.
            self._computed.add(frame.layer)
            return
        if not keys:
            return
        name = getattr(op, "__name__", "").removesuffix(".default").lstrip("_")
        own_function = frame.grad_enabled and torch_private.in_function_forward()
        if name in _PRODUCTS or getattr(op, "__name__", "") in _PRODUCTS:
            self._hidden |= dict.fromkeys(
                keys, f"{name.rstrip('_')}, an op that capture does not know"
            )
        elif own_function or torch_private.is_custom_op(op):
            self._hidden |= dict.fromkeys(keys, "a kernel that capture cannot see into")
        elif isinstance(result, torch.Tensor):
            is_view = torch_private.base_of(result) is not result
            if is_view or name in _COPIES or getattr(op, "__name__", "") in _COPIES:
                self._copies[id(result)] = weakref.ref(result), keys
            # An embedding's look-up says nothing about the head that is tied to it.
            self._harmless.update(key for key in keys if len(keys) == 1 or key[0] is frame.layer)

    def missed(self) -> Iterator[tuple[Layer, str, str]]:
        """Each weight whose product was missed: its layer, its name, and what multiplied it."""
        for layer in filter(self._computed.__contains__, self._layers):
            yield layer, "input", "a matrix that is not one parameter, such as a buffer"
        for layer, name, parameter in self._weights():
            key, always = (layer, name), name == "weight" and _always_multiplies(layer)
            if key in self._multiplied or (
                parameter is not None and id(parameter) in self._multiplied_ids
            ):
                continue
            trains = parameter is not None and parameter.requires_grad
            ran = layer in self._ran
            used = id(parameter) in self._with_gradient or (ran and not trains)
            # Such as a class token, which has a matrix's dimensions and a vector's size.
            is_vector = not always and sum(size > 1 for size in parameter.shape) < 2
            if key in self._hidden and not is_vector:
                yield layer, name, self._hidden[key]
            elif (always and ran) or (used and not is_vector and key not in self._harmless):
                yield (
                    layer,
                    name,
                    "an op that capture does not know, or outside the model's modules",
                )

    def _weights(self) -> Iterator[tuple[Layer, str, Any]]:
        for layer in self._layers:
            if layer.selected and is_product_layer(layer):
                own = torch_private.own_parameters(layer.module)
                yield from ((layer, name, own.get(name)) for name in matrix_names(layer))

    def _keys_among(self, frame: "Frame", arguments: Sequence[Any]) -> list[Key]:
        keys: list[Key] = []
        for argument in arguments:
            argument = frame.originals.get(id(argument), argument)
            if isinstance(argument, list | tuple):
                keys += self._keys_among(frame, argument)
            elif (copy := self._copies.get(id(argument))) and copy[0]() is argument:
                keys += copy[1]
            elif isinstance(argument, nn.Parameter):
                # FSDP swaps a module's parameters in as it begins.
                own = torch_private.own_parameters(frame.layer.module).items()
                held = [(frame.layer, name) for name, other in own if other is argument]
                keys += self._layers.owners(argument) or held
        return keys


def _always_multiplies(layer: Layer) -> bool:
    """Whether any call of the layer is a product with its `weight`."""
    module = layer.module
    if layer.is_linear:
        return not getattr(layer.adapter, "grouped", False)
    # Quantized layers, such as GPTQ's and AWQ's, keep their weights in buffers.
    kind, buffers = type(module).__name__, module.named_buffers(recurse=False)
    packed = any(b.dim() > 1 and ("Linear" in kind or "weight" in name) for name, b in buffers)
    packed = packed and not layer.children and "Embedding" not in kind
    return packed or isinstance(module, torch_private.Convolution)
