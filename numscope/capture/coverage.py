"""Tells which matrix weights were captured, and why the others were not.

A product in an unknown op or kernel leaves no record, so it is told from the signs around it: the
module ran, the weight got a gradient, or the weight went into an op that multiplies matrices.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from numscope.tracing import torch_private
from numscope.tracing.adapters import LinearAdapter
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.gemms import op_name
from numscope.tracing.layers import Layer, Layers, is_matrix
from numscope.tracing.stack import Frame
from numscope.tracing.te.weights import gemm_weights, split_names

# A module, and the name of one of its weights.
WeightKey = tuple[Layer, str]

FUSED = "torch's fused kernel for eval mode"

_PRODUCTS = {
    *("einsum", "tensordot", "bilinear", "inner", "mv", "addmv", "addbmm", "addmm_", "baddbmm_"),
    *("linalg_multi_dot", "chain_matmul", "scaled_mm", "scaled_grouped_mm", "int_mm"),
    *("matmul", "__matmul__", "__rmatmul__", "linalg_matmul", "mm", "bmm", "addmm", "baddbmm"),
    *("linear", "lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "grouped_mm"),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
}
# What these make of a weight is still that weight. So is a view of it.
_COPIES = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone"),
    *("detach", "reshape", "mul", "__mul__", "__rmul__", "div", "__truediv__", "cat", "stack"),
}


def matrix_names(layer: Layer) -> list[str]:
    """Return the names of the layer's weights that could be an operand of a product."""
    if layer.is_parametrization:
        return []
    names = [name for name, p in layer.parameters.items() if is_matrix(p)]
    if isinstance(layer.adapter, LinearAdapter) and layer.adapter.te:
        # Under FSDP1 and ZeRO-3, its parameters may be gone or flat now.
        own = (weight.name or "" for weights in gemm_weights(layer) for weight in weights)
        return split_names(layer) or list(dict.fromkeys(own))
    if _always_multiplies(layer):
        # FSDP1, parametrizations and quantized layers keep what the weight is made from elsewhere.
        return ["weight", *(name for name in names if not name.startswith("weight"))]
    return names


def multiplies_by_weight(layer: Layer) -> bool:
    """Return False for a layer, such as an embedding, whose matrix is never multiplied."""
    lookup = "Embedding" in type(layer.module).__name__
    return _always_multiplies(layer) or (layer.has_matrix and not lookup)


class WeightUses:
    """Collects the signs of each weight's use on one captured step."""

    def __init__(self, layers: Layers, errors: ErrorLog) -> None:
        self._layers = layers
        self._ran: set[Layer] = set()
        self._multiplied: set[WeightKey] = set()
        self._multiplied_ids: set[int] = set()
        # Weights that went into an op that is no product; those that went into one that may be.
        self._harmless: set[WeightKey] = set()
        self._hidden: dict[WeightKey, str] = {}
        self._copies: dict[int, tuple[weakref.ref[torch.Tensor], list[WeightKey]]] = {}
        self._computed: set[Layer] = set()
        self._with_gradient: set[int] = set()
        note = errors.guarded(lambda parameter: self._with_gradient.add(id(parameter)))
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

    def has_run(self, layer: Layer) -> bool:
        return layer in self._ran

    def note_fused_call(self, layer: Layer) -> None:
        """Note a call that may multiply by every weight inside the layer, with no op to be seen."""
        for name in matrix_names(layer):
            self._hidden[layer, name] = FUSED
        for child in layer.children:
            self.note_fused_call(child)

    def note_product(self, layer: Layer, name: str | None, parameter: Any) -> None:
        """Note that a tap has found a product with this weight."""
        self._multiplied.update((layer, own) for own in split_names(layer) or [name or "weight"])
        self._multiplied_ids.add(id(parameter))

    def note_op(self, frame: Frame, op: Any, arguments: Sequence[Any], result: Any) -> None:
        """Note an op in which no tap has found a weight."""
        keys = self._keys_among(frame, arguments)
        if op is nn.functional.linear and arguments[1:] and arguments[1].dim() == 2:
            # A tap would have taken it, had its matrix been one parameter.
            self._computed.add(frame.layer)
            return
        if not keys:
            return
        name = op_name(op)
        if name in _PRODUCTS or getattr(op, "__name__", "") in _PRODUCTS:
            self._hidden |= dict.fromkeys(
                keys, f"{name.rstrip('_')}, an op that capture does not know"
            )
        elif frame.in_own_function or torch_private.is_custom_op(op):
            self._hidden |= dict.fromkeys(keys, "a kernel that capture cannot see into")
        elif isinstance(result, torch.Tensor):
            is_view = torch_private.view_base(result) is not result
            if is_view or name in _COPIES or getattr(op, "__name__", "") in _COPIES:
                self._copies[id(result)] = weakref.ref(result), keys
            # An embedding's look-up says nothing about the head that is tied to it.
            self._harmless.update(key for key in keys if len(keys) == 1 or key[0] is frame.layer)

    def missed(self) -> Iterator[tuple[Layer, str, str]]:
        """Yield each missed weight's layer and name, and what multiplied by it."""
        for layer in filter(self._computed.__contains__, self._layers):
            yield layer, "input", "a matrix that is not one parameter, such as a buffer"
        for layer, name, parameter in self._weights():
            key, always = (layer, name), _is_always_used(layer, name)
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
                what = "an op that capture does not know, or outside the model's modules"
                yield layer, name, what

    def _weights(self) -> Iterator[tuple[Layer, str, Any]]:
        for layer in self._layers:
            if layer.selected and multiplies_by_weight(layer):
                yield from (
                    (layer, name, layer.parameters.get(name)) for name in matrix_names(layer)
                )

    def _keys_among(self, frame: Frame, arguments: Sequence[Any]) -> list[WeightKey]:
        keys: list[WeightKey] = []
        for argument in arguments:
            argument = frame.originals.get(id(argument), argument)
            if isinstance(argument, list | tuple):
                keys += self._keys_among(frame, argument)
            elif (copy := self._copies.get(id(argument))) and copy[0]() is argument:
                keys += copy[1]
            elif isinstance(argument, nn.Parameter):
                # FSDP swaps a module's parameters in as it begins.
                own = frame.layer.parameters.items()
                held = [(frame.layer, name) for name, other in own if other is argument]
                keys += self._layers.owners(argument) or held
        return keys


def _is_always_used(layer: Layer, name: str) -> bool:
    """Return whether every call of the layer multiplies by this weight."""
    return getattr(layer.adapter, "te", False) or (name == "weight" and _always_multiplies(layer))


def _always_multiplies(layer: Layer) -> bool:
    """Return whether every call of the layer is a product with its `weight`."""
    module = layer.module
    if layer.is_linear:
        return True
    # Quantized layers, such as GPTQ's and AWQ's, keep their weights in buffers.
    kind, buffers = type(module).__name__, module.named_buffers(recurse=False)
    packed = any(b.dim() > 1 and ("Linear" in kind or "weight" in name) for name, b in buffers)
    packed = packed and not layer.children and "Embedding" not in kind
    is_transposed = isinstance(module, torch_private.Convolution) and module.transposed
    return packed or layer.is_convolution or is_transposed


@dataclass(frozen=True)
class WeightCoverage:
    name: str
    captured: bool
    reason: str


def list_coverage(
    layers: Layers, multiplied: set[str], missed: Mapping[str | None, str], waiting: str | None
) -> list[WeightCoverage]:
    """List every matrix weight, with the reason if it was not captured.

    `missed` has a reason for each module with a miss, and under None for one that concerns all.
    `waiting` says why nothing at all has been captured, if that is so.
    """
    found = []
    for layer in layers:
        miss = missed.get(layer.name) or missed.get(None)
        for name in matrix_names(layer):
            gemm = "weight" if split_names(layer) else name
            captured = layer.full_name(gemm) in multiplied and not miss
            reason = "" if captured else _why_not(layer, miss or waiting)
            found.append(WeightCoverage(layer.full_name(name), captured, reason))
    return found


def _why_not(layer: Layer, known: str | None) -> str:
    if not layer.selected:
        return "left out by include or exclude"
    if not multiplies_by_weight(layer):
        kind = type(layer.module).__name__
        advice = "" if layer.boundaries else "; name it in include for its input and output"
        return f"{kind} is no matrix product{advice}"
    return known or (
        "no product with it was recorded: its module did not run, it is never multiplied, or "
        "roles or a section's steps leave it out"
    )
