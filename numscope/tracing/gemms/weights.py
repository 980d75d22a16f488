"""Tells whose weight a tensor is: the weight itself, a view of it, or what is computed from it."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from numscope.tracing import torch_private
from numscope.tracing.layers import Layer, is_codes, is_matrix
from numscope.tracing.stack import Frame

# Their later arguments lend a dtype or a shape, and no values.
_LIKE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_LOOK_UPS = {"getitem__", "index_select", "gather"}
_JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}


class Weight(NamedTuple):
    layer: Layer
    name: str | None
    parameter: Any
    # Set for one expert's slice of a fused 3-D parameter.
    expert: int | None = None

    @property
    def is_quantized(self) -> bool:
        held = self.parameter
        return held is not None and (is_codes(held) or torch_private.can_dequantize(held))

    def is_dequantized_as(self, matrix: Tensor) -> bool:
        return self.is_quantized and type(matrix) is Tensor and not is_codes(matrix)


def op_name(op: Any) -> str:
    return getattr(op, "__name__", "").removesuffix(".default").lstrip("_")


def find_weight(frame: Frame, operand: Tensor, may_be_derived: bool) -> Weight | None:
    """Return the weight that an operand is, if it is one.

    `may_be_derived` says that the op takes a weight here, so a cast or a computed one counts too.
    """
    layer, base = frame.layer, torch_private.view_base(operand)
    candidates = [frame.originals.get(id(tensor), tensor) for tensor in (operand, base)]
    for owner in (layer, *layer.children):
        for name, parameter in owner.parameters.items():
            if (parameter is candidates[0] or parameter is candidates[1]) and parameter.dim() > 1:
                return Weight(owner, name, parameter, _expert_index(operand, base))
    if may_be_derived and (source := find_source(frame, operand)):
        return source
    owners = [owner for candidate in candidates for owner in frame.layers.owners(candidate)]
    is_its_product = layer.is_convolution if operand.dim() > 2 else layer.is_linear
    if is_its_product and operand.dim() > 1 and (may_be_derived or owners):
        # Parametrized, a view of FSDP's flat parameter, or another layer's, passed in.
        parameter = layer.parameters.get("weight")
        if parameter is not None and parameter.numel() != operand.numel():
            return (
                Weight(layer, "weight", parameter)
                if is_codes(parameter)
                else Weight(layer, None, None)
            )
        return Weight(layer, "weight", base if parameter is None else parameter)
    if torch_private.is_flattened(base) and (view := _find_view(layer, operand)):
        return view
    if owners and base.dim() > 1:
        return Weight(*owners[0], base, _expert_index(operand, base))
    if may_be_derived:
        # A kernel leaves no sign of what it has read, nor does a cast that another module made.
        held = {**vars(layer.module), **layer.parameters}
        alike = [
            (name, value)
            for name, value in held.items()
            if isinstance(value, Tensor)
            and value.dim() == operand.dim() > 1
            and sorted(value.shape) == sorted(operand.shape)
        ]
        same = [pair for pair in alike if pair[1].untyped_storage() is base.untyped_storage()]
        if len(same or alike) == 1:
            return Weight(layer, *(same or alike)[0])
    return None


def _find_view(layer: Layer, operand: Tensor) -> Weight | None:
    """Find the weight that an operand lies in, among FSDP1's views of its flat parameter."""
    start = operand.storage_offset()
    for owner in (layer, *layer.children):
        for name, view in {**vars(owner.module), **owner.parameters}.items():
            is_view = isinstance(view, Tensor) and view.dim() > 1
            is_view = is_view and view.untyped_storage() is operand.untyped_storage()
            if is_view and 0 <= start - view.storage_offset() < view.numel():
                return Weight(owner, name, view, _expert_index(operand, view))
    return None


def _expert_index(operand: Tensor, base: Tensor) -> int | None:
    if base.dim() != 3 or operand.dim() != 2 or operand.numel() > base.shape[1:].numel():
        return None
    return int(operand.storage_offset() - base.storage_offset()) // base.stride(0)


def find_source(frame: Frame, tensor: Tensor) -> Weight | None:
    """Return the weight of which the module has made this tensor, as by a cast or its scales."""
    made, source = frame.constants.get(id(tensor), (None, None))
    return source if made and made() is tensor else None


def note_constant(frame: Frame, op: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Remember a result that no activation went into, and the weight that it stands for, if any."""
    args = (*args, *kwargs.values()) if kwargs else args
    result = args[0] if op is Tensor.__setitem__ else result
    if not isinstance(result, Tensor) or nn.parameter.is_lazy(result):
        return
    name, sources, foreign = op_name(op), list[tuple[Weight, Tensor]](), False
    given = args[0] if name in _JOINS and args else args[:1] if name in _LIKE else args
    for x in given:
        if not isinstance(x, Tensor):
            continue
        is_constant, source = _as_constant(frame, x)
        if source:
            sources.append((source, x))
        elif not is_constant and (x.dim() > 1 or x.requires_grad):
            # An op may have changed a constant in place.
            frame.constants.pop(id(result), None)
            return
        foreign |= not is_constant
    source = _main_source(sources, result, name in _JOINS)
    if source and name in _LOOK_UPS and sources[0][1] is args[0]:
        # Rows or experts that are copied out for each token are not the weight.
        source = source if torch_private.view_base(result) is not result else None
    # A table that decodes a quantized weight may be held anywhere.
    if not foreign or (source and is_codes(source.parameter)):
        frame.constants[id(result)] = weakref.ref(result), source
    else:
        frame.constants.pop(id(result), None)


def _as_constant(frame: Frame, x: Tensor) -> tuple[bool, Weight | None]:
    made, source = frame.constants.get(id(x), (None, None))
    if made and made() is x:
        return True, source
    layer = frame.layer
    for name, buffer in layer.buffers.items():
        if buffer is x:
            return True, Weight(layer, _codes_name(layer, name), x) if is_codes(x) else None
    is_flat = torch_private.is_flattened(torch_private.view_base(x))
    if is_flat or isinstance(frame.originals.get(id(x), x), nn.Parameter):
        # A class token has a matrix's dimensions and a vector's size.
        counts = is_codes(x) or (is_matrix(x) and sum(size > 1 for size in x.shape) > 1)
        return True, find_weight(frame, x, may_be_derived=False) if counts else None
    return not x.dim(), None


def _codes_name(layer: Layer, name: str) -> str:
    """A layer's one quantized matrix stands for its `weight`, whatever its buffer is called."""
    size = layer.buffers[name].numel()
    others = (b for key, b in layer.buffers.items() if key != name and is_codes(b))
    is_only = "weight" not in layer.parameters and all(b.numel() < size for b in others)
    return "weight" if is_only else name


def _main_source(
    sources: list[tuple[Weight, Tensor]], result: Tensor, joins: bool
) -> Weight | None:
    """Tell the weight from its scales and zero points, which are far smaller."""
    if not sources:
        return None
    main, x = max(sources, key=lambda pair: pair[0].parameter.numel())
    others = [s.parameter for s, _ in sources if s.parameter is not main.parameter]
    if others and (joins or 4 * max(map(torch.numel, others)) > main.parameter.numel()):
        return None
    if len({s.expert for s, _ in sources if s.parameter is main.parameter}) > 1:
        return None
    base = torch_private.view_base(x)
    if torch_private.view_base(result) is base:
        is_slice = main.expert is None and base.shape == main.parameter.shape
        return main._replace(expert=_expert_index(result, base)) if is_slice else main
    # Unpacking makes more values. Otherwise, a sum or a repetition is no longer the weight.
    is_whole = result.numel() == x.numel() or (
        is_codes(main.parameter) and result.numel() > x.numel()
    )
    return main if is_whole else None
