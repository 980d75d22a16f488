"""The simulated ops that replace linear layers, experts' products and attention."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from numscope.simulation.calls import SimulatedCall
from numscope.simulation.gemms import (
    Dequantized,
    ExpertRows,
    SimulatedProduct,
    StoredWeight,
    as_given,
    autocast,
)
from numscope.tracing import torch_private
from numscope.tracing.gemms import Gathered, Grouped, Linear, Rearranged, cut_rows

# More probabilities or patches than this are made again in the backward pass, as kernels do.
MAX_KEPT = 2**24


def _values(weight: Tensor) -> Tensor:
    return Dequantized.apply(weight) if torch_private.can_dequantize(weight) else weight


def as_stored(call: SimulatedCall, weight: Tensor, transposed: bool) -> Tensor:
    """Round a weight as it is stored. If `transposed`, it ends in input × output features."""
    weight = _values(weight)
    return StoredWeight.apply(weight, call.stored, transposed) if call.stored else weight


def linear(call: SimulatedCall, found: Linear, addend: Tensor | None) -> Tensor:
    matrix = found.decode(found.matrix).to(found.x.dtype) if found.decode else found.matrix
    weight = as_stored(call, matrix, found.transposed)
    x, weight, *bias = autocast(found.x, weight, *([] if addend is None else [addend]))
    right = weight if found.transposed else weight.t()
    return SimulatedProduct.apply(x, right, bias[0] if bias else None, call, None, False)


def rearranged(call: SimulatedCall, found: Rearranged) -> Tensor:
    layout, experts = found.layout, range(found.layout.groups)

    def by_group(x: Tensor, weight: Tensor) -> Tensor:
        with as_given(x.device):
            x = layout.input.stack(x)
            if layout.groups == 1:
                return SimulatedProduct.apply(x[0], weight[0].t(), None, call, None, False)
            parts = [ExpertRows(expert, expert, expert) for expert in experts]
            return SimulatedProduct.apply(x, weight.mT, None, call, parts, False)

    weight = layout.weight.stack(_values(found.matrix))
    x, weight = autocast(found.x, as_stored(call, weight, transposed=False))
    unfolded = layout.groups * math.prod(layout.input.rows) * layout.input.columns
    if torch.is_grad_enabled() and unfolded > max(MAX_KEPT, x.numel()):
        stack = checkpoint(by_group, x, weight, use_reentrant=False)
    else:
        stack = by_group(x, weight)
    if found.bias is not None:
        stack = stack + found.bias.to(stack.dtype).view(layout.groups, 1, -1)
    return layout.restore(stack).contiguous()


def grouped(call: SimulatedCall, found: Grouped, is_autocast: bool) -> Tensor:
    x, matrices = found.x, as_stored(call, found.matrices, transposed=True)
    if is_autocast:
        x, matrices = autocast(x, matrices)
    if found.ends is None:
        (count,) = torch.broadcast_shapes(x.shape[:1], matrices.shape[:1])
        x, matrices = x.expand(count, -1, -1), matrices.expand(count, -1, -1)
        parts = [ExpertRows(expert, expert, expert) for expert in range(count)]
    else:
        # An expert's blocks of tokens start at its first row.
        cuts = enumerate(cut_rows(found.ends))
        parts = [ExpertRows(e, rows, e) for e, rows in cuts if rows.start < rows.stop]
    return SimulatedProduct.apply(x, matrices, None, call, parts, False)


def gathered(call: SimulatedCall, found: Gathered) -> Tensor:
    """Multiply each expert's tokens together, by the first of their copies of its matrix."""
    x, copies = autocast(found.x, as_stored(call, found.copies, not found.weight_first))
    with torch_private.Isolated():
        experts = found.gather.experts
        rows = {e: (experts == e).nonzero()[:, 0] for e in experts.unique().tolist()}
        parts = [ExpertRows(expert, own, int(own[0])) for expert, own in rows.items()]
    operands = (copies, x) if found.weight_first else (x, copies)
    return SimulatedProduct.apply(*operands, None, call, parts, found.weight_first)


def multiply(call: SimulatedCall, left: Tensor, right: Tensor) -> Tensor:
    left, right = autocast(left, right)
    if left.shape[:-2] != right.shape[:-2]:
        heads = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = left.expand(*heads, -1, -1), right.expand(*heads, -1, -1)
    return SimulatedProduct.apply(left, right, None, call, None, False)


def attend(
    calls: Sequence[SimulatedCall],
    inputs: Sequence[Tensor],
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replace scaled_dot_product_attention. As in its kernels, the softmax is in float32."""
    query, key, value = autocast(*inputs)
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    wide = torch.promote_types(query.dtype, torch.float32)

    def written_out(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        with as_given(query.device):
            if enable_gqa:
                key, value = (
                    x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)
                )
            scores = multiply(calls[0], query.to(wide), key.to(wide).mT) * factor
            if is_causal:
                future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
                scores = scores.masked_fill(future.triu(1), -math.inf)
            probs = scores.softmax(-1) if mask is None else _masked_softmax(scores, mask)
            probs = functional.dropout(probs, dropout_p) if dropout_p else probs
            return multiply(calls[1], probs, value.to(wide)).to(query.dtype)

    if torch.is_grad_enabled() and query.shape[:-1].numel() * key.shape[-2] > MAX_KEPT:
        return checkpoint(written_out, query, key, value, attn_mask, use_reentrant=False)
    return written_out(query, key, value, attn_mask)


def _masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    # The kernels give a row that is masked entirely zeros, where softmax gives NaN.
    hidden = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0)
