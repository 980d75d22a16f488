"""Recomputes the probabilities that scaled_dot_product_attention hides, in bounded pieces."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from numscope.capture.taps.tap import Tap
from numscope.kernels.heads import PIECE_ROWS, Pieces
from numscope.kernels.transfer import parked
from numscope.tracing import torch_private
from numscope.tracing.tensors import local

# Values in a piece. Working on one takes about three float32 copies: 200 MB.
PIECE = 2**24


class Probabilities:
    def __init__(
        self,
        tap: Tap,
        inputs: Sequence[torch.Tensor],
        dtype: torch.dtype,
        attn_mask: torch.Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> None:
        self._tap, self._dtype = tap.replace(recomputed=True), dtype
        self._causal, self._device = is_causal, inputs[0].device
        self._scale = 1 / math.sqrt(inputs[0].shape[-1]) if scale is None else scale
        with torch_private.Isolated():
            given = [*inputs] if attn_mask is None else [*inputs, attn_mask]
            self._kept = [local(tensor).detach() for tensor in given]

    def record_forward(self, keep: bool) -> None:
        self._record("probs", None)
        wanted = (
            any(map(self._tap.call.wants, ("grad_probs", "grad_scores"))) or self._tap.call.operands
        )
        if not keep or not wanted:
            self._kept = []
        elif torch_private.saved_tensor_hooks():
            # A checkpoint means to free these. They wait on the host, in the stream's order.
            with torch_private.Isolated():
                self._kept = [parked(tensor) for tensor in self._kept]

    def record_backward(self, grad_output: torch.Tensor) -> None:
        if self._kept:
            with torch_private.Isolated():
                self._kept = [tensor.to(self._device, non_blocking=True) for tensor in self._kept]
            self._record("grad_probs", local(grad_output))
            self._record("grad_scores", local(grad_output))
            if not torch_private.keeps_graph():
                self._kept = []

    def _record(self, role: str, grad_output: torch.Tensor | None) -> None:
        query, key = self._kept[:2]
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
        heads = max(query.shape[-3:-2], key.shape[-3:-2])
        shape = (*batch, *heads, query.shape[-2], key.shape[-2])

        def piece(group: slice, rows: slice) -> torch.Tensor:
            with torch.autocast(self._device.type, enabled=False):
                return self._piece(role, shape, group, rows, grad_output).to(self._dtype)

        def pieces() -> Iterator[torch.Tensor]:
            return (piece(*cut) for cut in _cuts(math.prod(shape[:-2]), *shape[-2:]))

        def head(index: int) -> torch.Tensor:
            return piece(slice(index, index + 1), slice(0, shape[-2]))[0]

        count = sum(1 for _ in _cuts(math.prod(shape[:-2]), *shape[-2:]))
        if count:
            self._tap.record(role, Pieces(pieces, count, shape, self._device, head))

    def _piece(
        self,
        role: str,
        shape: tuple[int, ...],
        group: slice,
        rows: slice,
        grad_output: torch.Tensor | None,
    ) -> torch.Tensor:
        heads = torch.arange(group.start, group.stop, device=self._device)

        def take(tensor: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
            """Return these heads, with broadcasting and grouped-query attention spelt out."""
            tensor = tensor[(None,) * (len(shape) - tensor.dim())]
            tensor = tensor[..., rows, :] if tensor.shape[-2] > 1 else tensor
            index, rest = list[torch.Tensor](), heads
            for whole, size in zip(shape[-3::-1], tensor.shape[-3::-1], strict=True):
                index.insert(0, rest % whole // (whole // size))
                rest = rest // whole
            taken = tensor[tuple(index)] if index else tensor[None]
            return taken if taken.dtype == torch.bool else taken.to(self._dtype).float()

        # In place throughout: a new buffer of this size costs more than the arithmetic.
        query, key, value, *masks = self._kept
        if grad_output is not None:
            grad_probs = take(grad_output, rows) @ take(value).mT
            if role == "grad_probs":
                return grad_probs
        scores = (take(query, rows) * self._scale) @ take(key).mT
        if self._causal:
            scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(rows.start + 1)
        for mask in (take(tensor, rows) for tensor in masks):
            scores += torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        # The kernels give a row that is masked entirely zeros, where softmax gives NaN.
        hidden = scores.amax(-1, keepdim=True) == -math.inf if masks else None
        probs = torch.softmax(scores, -1, out=scores)
        if hidden is not None:
            probs.masked_fill_(hidden, 0)
        if grad_output is None:
            return probs
        grad_probs.mul_(probs)
        grad_probs.addcmul_(probs, grad_probs.sum(-1, keepdim=True), value=-1)
        return grad_probs.mul_(self._scale)


def _cuts(heads: int, queries: int, keys: int) -> Iterator[tuple[slice, slice]]:
    """Cut into groups of whole heads where a head fits a piece, and else into runs of its rows."""
    if not heads * queries * keys:
        return
    group = max(1, PIECE // (queries * keys))
    height = (
        queries if queries * keys <= PIECE else max(1, PIECE // keys // PIECE_ROWS) * PIECE_ROWS
    )
    for head in range(0, heads, group):
        for row in range(0, queries, height):
            yield slice(head, min(head + group, heads)), slice(row, min(row + height, queries))
