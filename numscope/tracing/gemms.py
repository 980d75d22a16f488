"""Finds the GEMMs among torch's ops, and whose weight each multiplies by.

A finder looks only at an op's arguments, so it can be asked before the op runs or after.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor

from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall
from numscope.tracing.layers import Layer
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import local


class Weight(NamedTuple):
    layer: Layer
    name: str | None
    parameter: Any
    # Set for one expert's slice of a fused 3-D parameter.
    expert: int | None = None


def find_weight(frame: Frame, operand: torch.Tensor, may_be_derived: bool) -> Weight | None:
    """Return the weight that an operand is, if it is one.

    `may_be_derived` says that the op takes a weight here, so a cast or a computed one counts too.
    """
    layer, base = frame.layer, torch_private.view_base(operand)
    candidates = [frame.originals.get(id(tensor), tensor) for tensor in (operand, base)]
    for owner in (layer, *layer.children):
        for name, parameter in owner.parameters.items():
            if (parameter is candidates[0] or parameter is candidates[1]) and parameter.dim() > 1:
                return Weight(owner, name, parameter, _expert_index(operand, base))
    owners = [owner for candidate in candidates for owner in frame.layers.owners(candidate)]
    if layer.is_linear and operand.dim() == 2 and (may_be_derived or owners):
        # Parametrized, a view of FSDP's flat parameter, or another layer's, passed in.
        parameter = layer.parameters.get("weight")
        if parameter is not None and parameter.numel() != operand.numel():
            return Weight(layer, None, None)
        return Weight(layer, "weight", base if parameter is None else parameter)
    if owners and base.dim() > 1:
        return Weight(*owners[0], base, _expert_index(operand, base))
    if may_be_derived:
        # Routers multiply in float32, by a cast of their weight. FSDP's views are plain attributes.
        held = {**vars(layer.module), **layer.parameters}
        alike = [
            (name, value)
            for name, value in held.items()
            if isinstance(value, torch.Tensor)
            and value.dim() == operand.dim() > 1
            and sorted(value.shape) == sorted(operand.shape)
        ]
        same = [pair for pair in alike if pair[1].untyped_storage() is base.untyped_storage()]
        if len(same or alike) == 1:
            return Weight(layer, *(same or alike)[0])
    return None


def _expert_index(operand: torch.Tensor, base: torch.Tensor) -> int | None:
    if base.dim() != 3 or operand.dim() != 2:
        return None
    return int(operand.storage_offset() - base.storage_offset()) // base.stride(0)


class Linear(NamedTuple):
    weight: Weight
    x: Tensor
    matrix: Tensor
    # Whether the op takes the matrix as input × output features.
    transposed: bool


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


class WeightFirst(NamedTuple):
    """A product with a weight on the left, such as LoRA's B @ A."""

    weight: Weight
    right: Tensor


class Activations(NamedTuple):
    left: Tensor
    right: Tensor


class Softmax:
    """It is attention's if a product of two activations came before it."""


class AttentionKernel(NamedTuple):
    """Attention in one kernel. Only scaled_dot_product_attention has `options`."""

    inputs: Sequence[Tensor]
    layout: str | None = None
    options: dict[str, Any] | None = None


Found = Linear | Grouped | Gather | Gathered | WeightFirst | Activations | Softmax | AttentionKernel
# It takes the frame and the op's arguments.
Finder = Callable[..., Found | None]


def _linear(frame: Frame, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Found | None:
    found = find_weight(frame, weight, may_be_derived=True) if weight.dim() == 2 else None
    return Linear(found, input, weight, transposed=False) if found else None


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
    if weight := find_weight(frame, left, may_be_derived=False):
        return WeightFirst(weight, right)
    weight = find_weight(frame, right, may_be_derived=right.dim() == 2)
    if weight is None:
        return Activations(left, right) if min(left.dim(), right.dim()) >= 2 else None
    if right.dim() == 2:
        return Linear(weight, left, right, transposed=True)
    return Grouped(weight, left, right, None) if right.dim() == left.dim() == 3 else None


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
    **dict.fromkeys(MATMULS, _product),
    **dict.fromkeys((functional.softmax, torch.softmax, Tensor.softmax), _softmax),
}
# Ops of libraries that need not be installed, by the end of their names.
_FINDERS_BY_NAME: dict[str, Finder] = {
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


def op_name(op: Any) -> str:
    return getattr(op, "__name__", "").removesuffix(".default").lstrip("_")


def finder_for(op: Any) -> Finder | None:
    if op not in _FINDERS:
        _FINDERS[op] = _FINDERS_BY_NAME.get(op_name(op))
    return _FINDERS[op]


def may_have_weight(op: Any) -> bool:
    return finder_for(op) in (_linear, _product, _grouped)


class ScoreProduct(NamedTuple):
    """A product that will prove to be query · keyᵀ if a softmax follows."""

    query: torch.Tensor
    key: torch.Tensor
    result: torch.Tensor
    since: int
    # Taken at once, as masking in place moves the result to another node.
    node: torch.autograd.graph.Node | None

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
