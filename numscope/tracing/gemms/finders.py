"""Finds the GEMMs among torch's ops.

A finder looks only at an op's arguments, so it can be asked before the op runs or after.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor, nn

from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall
from numscope.tracing.gemms.layouts import (
    Labels,
    Layout,
    as_batched_matmul,
    convolution_layout,
    einsum_layout,
    parse_einsum,
)
from numscope.tracing.gemms.weights import Weight, find_source, find_weight, op_name
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import local


class Linear(NamedTuple):
    weight: Weight
    x: Tensor
    matrix: Tensor
    # Whether the op takes the matrix as input × output features.
    transposed: bool
    # If the op takes packed codes as `matrix`, this gives their values.
    decode: Callable[[Tensor], Tensor] | None = None


class Grouped(NamedTuple):
    """Experts × input × output features, times rows cut at `ends`, or times one batch each."""

    weight: Weight
    x: Tensor
    matrices: Tensor
    ends: Tensor | None


class Gather(NamedTuple):
    """A copy of one expert's matrix for each token."""

    weight: Weight
    experts: Tensor


class Gathered(NamedTuple):
    """One product for each token, by its copy from a `Gather`."""

    gather: Gather
    x: Tensor
    copies: Tensor
    weight_first: bool
    # Whether the copies were transposed after they were gathered.
    turned: bool


class Rearranged(NamedTuple):
    """An einsum, a convolution or a matmul that is one linear layer for each group of `layout`."""

    weight: Weight
    x: Tensor
    matrix: Tensor
    layout: Layout
    # A convolution's.
    bias: Tensor | None = None


class NoGemm:
    """It makes a weight, as LoRA's B @ A does, or filters each channel alone, or sums nothing."""


class Activations(NamedTuple):
    left: Tensor
    right: Tensor
    # For an einsum: the order in which a matmul has the axes of the result, `left` and `right`.
    orders: Sequence[Sequence[int]] | None = None
    # Whether it was given `right` first.
    is_swapped: bool = False

    def as_matmul(self, index: int, x: Tensor) -> Tensor:
        return x.permute(*self.orders[index]) if self.orders else x


class Softmax:
    """It is attention's if a product of two activations came before it."""


class AttentionKernel(NamedTuple):
    """Attention in one kernel. Only scaled_dot_product_attention has `options`."""

    inputs: Sequence[Tensor]
    layout: str | None = None
    options: dict[str, Any] | None = None


Found = (
    Linear
    | Grouped
    | Gather
    | Gathered
    | Rearranged
    | NoGemm
    | Activations
    | Softmax
    | AttentionKernel
)
# It takes the frame and the op's arguments.
Finder = Callable[..., Found | None]


def _linear(frame: Frame, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Found | None:
    found = find_weight(frame, weight, may_be_derived=True) if weight.dim() == 2 else None
    return Linear(found, input, weight, transposed=False) if found else None


def _bitsandbytes(frame: Frame, x: Tensor, *_: Any, **__: Any) -> Found | None:
    codes = frame.layer.parameters.get("weight")
    if codes is None or (state := getattr(codes, "quant_state", None)) is None:
        return None
    dequantize = sys.modules["bitsandbytes.functional"].dequantize_4bit
    decode = functools.partial(dequantize, quant_state=state)
    return Linear(Weight(frame.layer, "weight", codes), x, codes, False, decode)


def tensor_operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return a matmul's two operands. For addmm and baddbmm, the addend comes first."""
    named = [value for key, value in kwargs.items() if key != "out"]
    return [value for value in (*args, *named) if isinstance(value, Tensor)]


def _product(frame: Frame, *args: Any, **kwargs: Any) -> Found | None:
    left, right = tensor_operands(args, kwargs)[-2:]
    for copies, x in ((left, right), (right, left)):
        gather, whole = frame.gathered.get(id(torch_private.view_base(copies)), (None, None))
        if whole is not None and (copies is whole or copies.shape == whole.mT.shape):
            turned = copies.stride() != whole.stride()
            return Gathered(gather, x, copies, copies is left, turned)
    on_left = find_weight(frame, left, may_be_derived=False)
    on_right = find_weight(frame, right, may_be_derived=False)
    if on_left and isinstance(right, nn.Parameter):
        return NoGemm()
    on_left = on_left or (None if on_right else find_source(frame, left))
    on_right = on_right or find_source(frame, right)
    if not (on_left or on_right) and right.dim() == 2:
        on_right = find_weight(frame, right, may_be_derived=True)
    if not (on_left or on_right):
        return Activations(left, right) if min(left.dim(), right.dim()) >= 2 else None
    if on_right and not on_left:
        if right.dim() == 2:
            return Linear(on_right, left, right, transposed=True)
        if right.dim() == left.dim() == 3 and len(left) == len(right) and right.stride(0):
            return Grouped(on_right, left, right, None)
    # A vector has only the axis that is summed over.
    rows, columns = "m" * (left.dim() > 1), "n" * (right.dim() > 1)
    return _einsum(frame, f"...{rows}k,...k{columns}->...{rows}{columns}", left, right)


def _einsum(frame: Frame, equation: str, *operands: Any) -> Found | None:
    given = operands[0] if isinstance(operands[0], list | tuple) else operands
    if len(given) != 2:
        return None
    return _contraction(frame, given, *parse_einsum(equation, [x.dim() for x in given]))


def _tensordot(frame: Frame, a: Tensor, b: Tensor, dims: Any = 2, out: Any = None) -> Found | None:
    if isinstance(dims, Tensor) or out is not None:
        return None
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    of_a, of_b = list(range(a.dim())), list(range(a.dim(), a.dim() + b.dim()))
    for in_a, in_b in zip(*summed, strict=True):
        of_b[in_b] = of_a[in_a]
    result = [label for label in of_a + of_b if (label in of_a) != (label in of_b)]
    return _contraction(frame, (a, b), [of_a, of_b], result)


def _contraction(
    frame: Frame, operands: Sequence[Tensor], labels: Sequence[Labels], result: Labels
) -> Found | None:
    weights = [find_weight(frame, x, False) or find_source(frame, x) for x in operands]
    if not any(weights):
        found = as_batched_matmul(labels, result) if _can_rearrange(frame, *operands) else None
        return found and Activations(
            operands[found[0]], operands[1 - found[0]], found[1], bool(found[0])
        )
    if {*labels[0], *labels[1]} <= {*result}:
        return NoGemm()
    side = int(weights[1] is not None)
    weight, matrix, x = weights[side], operands[side], operands[1 - side]
    # Spectral normalization multiplies its weight by a vector, in a hook or a parametrization.
    is_constant = weights[1 - side] or (x.dim() < 2 and not x.requires_grad)
    if weight is None or is_constant or not _can_rearrange(frame, x, matrix):
        return None
    layout = einsum_layout(x, labels[1 - side], matrix, labels[side], result)
    return Rearranged(weight, x, matrix, layout) if layout else None


def _convolution(
    frame: Frame, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Found | None:
    if weight.shape[1] == 1 < input.shape[1 - weight.dim()]:
        return NoGemm()
    found = find_weight(frame, weight, may_be_derived=True)
    if found is None or not _can_rearrange(frame, input, weight):
        return None
    layout = convolution_layout(input, weight, *args, **kwargs)
    return Rearranged(found, input, weight, layout, bias)


def _can_rearrange(frame: Frame, *operands: Tensor) -> bool:
    """A DTensor's placements would not hold for its matrices."""
    odd = (hasattr(x, "device_mesh") or x.is_nested or x.layout != torch.strided for x in operands)
    are_floats = all(x.is_floating_point() for x in operands)
    return are_floats and not (frame.layer.is_parametrization or any(odd))


def _grouped(
    frame: Frame, x: Tensor, matrices: Tensor, offs: Any = None, *_: Any, **__: Any
) -> Found | None:
    weight = find_weight(frame, matrices, may_be_derived=True) if matrices.dim() == 3 else None
    return Grouped(weight, x, matrices, offs) if weight else None


def _index(frame: Frame, source: Tensor, index: Any) -> Found | None:
    gathers = isinstance(index, Tensor) and source.dim() == 3 and index.dim() == 1
    weight = find_weight(frame, source, may_be_derived=False) if gathers else None
    return Gather(weight, index) if weight else None


def cut_rows(ends: Tensor) -> list[slice]:
    """Return each expert's rows. This waits for the device."""
    with torch_private.Isolated():
        return [slice(*pair) for pair in itertools.pairwise([0, *local(ends).tolist()])]


def remember_gather(frame: Frame, gather: Gather, copies: Tensor) -> None:
    # The copies are held too, so that their id stays their own.
    frame.gathered[id(copies)] = gather, copies


_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _sdpa(frame: Frame, *args: Any, **kwargs: Any) -> Found:
    options = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
    return AttentionKernel([options.pop(name) for name in _SDPA_ARGUMENTS[:3]], options=options)


def _flash(frame: Frame, *args: Any, **_: Any) -> Found:
    return AttentionKernel(args[:3], "bshd" if args[0].dim() == 4 else "thd")


def _softmax(*_: Any, **__: Any) -> Found:
    return Softmax()


_NAMES = ("matmul", "mm", "bmm", "addmm", "baddbmm")
MATMULS = {
    Tensor.__matmul__,
    torch.linalg.matmul,
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES),
}
_FINDERS: dict[Any, Finder | None] = {
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _sdpa,
    Tensor.__getitem__: _index,
    torch.einsum: _einsum,
    torch.tensordot: _tensordot,
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolution),
    **dict.fromkeys(MATMULS, _product),
    **dict.fromkeys((functional.softmax, torch.softmax, Tensor.softmax), _softmax),
}
# Ops of libraries that need not be installed, by the end of their names.
_FINDERS_BY_NAME: dict[str, Finder] = {
    "gemm_4bit": _bitsandbytes,
    "grouped_mm": _grouped,
    "grouped_mm_fallback": _grouped,
    "flex_attention": lambda frame, *args, **_: AttentionKernel(args[:3]),
    "flash_attn_forward": _flash,
    "flash_attn_varlen_forward": _flash,
}
# A mode calls this in place of the original, to see the products inside.
traceable_multi_head_attention = torch_private.without_override_check(
    functional.multi_head_attention_forward
)


def finder_for(op: Any) -> Finder | None:
    if op not in _FINDERS:
        _FINDERS[op] = _FINDERS_BY_NAME.get(op_name(op))
    return _FINDERS[op]


def may_have_weight(op: Any) -> bool:
    return finder_for(op) in (_linear, _product, _grouped, _convolution)


class ScoreProduct(NamedTuple):
    """A product that will prove to be query · keyᵀ if a softmax follows."""

    query: torch.Tensor
    key: torch.Tensor
    result: torch.Tensor
    # For capture: hooks its gradients.
    hook: Any = None

    def fits(self, probs: torch.Tensor) -> bool:
        queries, keys = self.result.shape[-2:]
        # A sink adds one column to the scores.
        return probs.shape[-2:] in ((queries, keys), (queries, keys + 1))


class Softmaxed(NamedTuple):
    call: LayerCall | None
    queries: int


def take_softmaxed(frame: Frame, left: torch.Tensor) -> Softmaxed | None:
    """Return the softmax that gave `left`, if the product with it is attention's second."""
    pending, frame.softmaxed = frame.softmaxed, None
    return pending if pending and left.shape[-2] == pending.queries else None


def note_scores(frame: Frame, scores: ScoreProduct) -> None:
    # Relative positions add products of their own before the softmax.
    frame.scores = [*frame.scores[-3:], scores]


def find_scores(innermost: Frame, probs: torch.Tensor) -> tuple[Frame, ScoreProduct] | None:
    # The softmax may be a module of its own, below the one that multiplies.
    frame: Frame | None = innermost
    while frame and not frame.scores:
        frame = frame.parent
    return next(((frame, s) for s in frame.scores if s.fits(probs)), None) if frame else None
