"""The back end's operations, piece by piece so that float64 copies stay small."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from numscope.kernels import totals
from numscope.kernels.backend import TensorStats, merge_totals, pieces
from numscope.kernels.casts import HADAMARD_SIGNS, Cast, Casts
from numscope.kernels.reference import sampling
from numscope.kernels.reference.scaling import Quantized, fake_quantize
from numscope.kernels.rotation import quantize_separately, reduce_separately
from numscope.schema.fingerprint import PATTERNS

PIECE = 2**21


class ReferenceBackend:
    name = "torch"
    reduce = reduce_separately
    quantize_stack = quantize_separately
    draw, sum_lines = staticmethod(sampling.draw), staticmethod(sampling.sum_lines)

    def read_stats(self, matrix: Tensor) -> TensorStats:
        table = torch.zeros(PATTERNS, dtype=torch.int64, device=matrix.device)
        for piece in matrix.reshape(-1).split(PIECE):
            patterns = _patterns(piece)
            table.index_add_(0, patterns, torch.ones_like(patterns))
        order = torch.argsort((table == 0).byte(), stable=True)
        entries = torch.where(table[order] > 0, (table[order] << 16) + order, 0)
        return TensorStats(compute_moments(matrix), entries)

    def errors(self, matrix: Tensor, stats: TensorStats, casts: Casts, extent: Tensor) -> Tensor:
        rows = []
        for cast in casts:
            parts = [
                _tally(matrix[where], quantized, cast)
                for where, quantized in _quantize_pieces(matrix, cast, extent)
            ]
            rows.append(merge_totals(torch.stack(parts), totals.ERROR_SUMS))
        return torch.stack(rows)

    def quantize(self, matrix: Tensor, cast: Cast, extent: Tensor | None) -> Tensor:
        result = torch.empty_like(matrix, dtype=torch.float32)
        for where, quantized in _quantize_pieces(matrix, cast, extent):
            result[where] = quantized.values
        return result

    def quantize_each(self, matrix: Tensor, casts: Casts, extent: Tensor) -> Tensor:
        return torch.stack([self.quantize(matrix, cast, extent) for cast in casts])

    def hadamard(self, matrix: Tensor, axis: int, inverse: bool, size: int) -> Tensor:
        lines = matrix.float().movedim(axis, -1)
        # Made on the device, 16 at a time, as a copy from the host would wait for it.
        places = torch.arange(16, device=matrix.device)
        words = [(HADAMARD_SIGNS >> first) & 0xFFFF for first in range(0, size, 16)]
        signs = 1 - 2 * torch.cat([(word >> places) & 1 for word in words])
        runs = lines.reshape(-1, size) * size**-0.5
        if not inverse:
            runs = runs * signs
        # Butterflies fix the order of the sums, which a matrix product would leave open.
        for gap in (2**level for level in range(size.bit_length() - 1)):
            first, second = runs.reshape(-1, 2, gap).unbind(1)
            runs = torch.stack([first + second, first - second], 1).reshape(-1, size)
        runs = runs * signs if inverse else runs.bfloat16()
        return runs.reshape(lines.shape).movedim(-1, axis).contiguous()


def compute_moments(tensor: Tensor) -> Tensor:
    """The moments of a tensor of any real dtype, in float64."""
    parts = tensor.reshape(-1).split(PIECE)
    moments = merge_totals(torch.stack([_plain_moments(p) for p in parts]), totals.MOMENT_SUMS)
    mean = moments[totals.SUM] / moments[totals.FINITE].clamp(min=1)
    for part in parts:
        distance = torch.where(part.isfinite(), part.double() - mean, 0)
        for power, slot in enumerate((totals.M2, totals.M3, totals.M4), start=2):
            moments[slot] += (distance**power).sum()
    return moments


def _plain_moments(part: Tensor) -> Tensor:
    x = part.double()
    finite = x.isfinite()
    kept = torch.where(finite, x, 0)
    sums = [x == 0, x.isnan(), x.isinf(), finite, kept, kept.abs(), kept * kept]
    maxima = [(x, finite), (-x, finite), (-x.abs(), kept != 0)]
    return torch.stack(
        [term.sum(dtype=torch.float64) for term in sums]
        + [x.new_zeros(())] * 3
        + [_max_where(term, mask) for term, mask in maxima]
    )


def _patterns(values: Tensor) -> Tensor:
    if values.dtype != torch.float32:
        return values.view(torch.int16).long() & 0xFFFF
    bits = values.view(torch.int32).long()
    return ((bits >> 16) & 0xFFFF) | ((bits & 0xFFFF) != 0)


def _quantize_pieces(
    matrix: Tensor, cast: Cast, extent: Tensor | None
) -> Iterator[tuple[tuple[slice, slice], Quantized]]:
    for rows, cols in pieces(matrix.shape, cast.span(*matrix.shape), PIECE):
        placed = cast.starting_at(rows.start, cols.start)
        yield (rows, cols), fake_quantize(matrix[rows, cols], placed, extent)


def _tally(matrix: Tensor, quantized: Quantized, cast: Cast) -> Tensor:
    x, y, elements = matrix.double(), quantized.values.double(), quantized.elements
    poisoned = x.isfinite() & ~y.isfinite()
    kept = x.isfinite() & y.isfinite()
    underflow = kept & (x != 0) & (y == 0)
    overflow = kept & ~underflow & ((elements > cast.max_value) | (elements < cast.min_value))
    rounded = kept & ~underflow & ~overflow
    subnormal = rounded & (elements != 0) & (elements.abs() < cast.min_normal)
    error = torch.where(poisoned, -x, y - x)
    energy = error**2
    sums = [underflow, overflow, subnormal, poisoned]
    sums += [torch.where(mask, energy, 0) for mask in (underflow, overflow | poisoned, rounded)]
    sums.append(torch.where(x.isfinite(), error * x, 0))
    sums.append((quantized.amax == 0) & (not cast.per_tensor))
    scale = quantized.scale.double()
    counted = ((quantized.amax > 0) & quantized.amax.isfinite()) | cast.per_tensor
    return torch.stack(
        [term.sum(dtype=torch.float64) for term in sums]
        + [_max_where(term, counted & scale.isfinite()) for term in (scale, -scale)]
    )


def _max_where(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, -math.inf).max()
