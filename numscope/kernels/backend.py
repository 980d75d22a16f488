"""What a back end provides. Results stay on the matrix's device, and no method waits for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from numscope.kernels.casts import Cast, Casts
from numscope.schema.fingerprint import Encoding

ENCODINGS = {
    torch.bfloat16: Encoding.BF16,
    torch.float16: Encoding.FP16,
    torch.float32: Encoding.FP32_TOP16,
}


@dataclass(frozen=True)
class TensorStats:
    """The moments and the fingerprint of a matrix, which its first read gives."""

    moments: Tensor
    # The fingerprint, as rising count * 2^16 + pattern. A device pads it with zeros to 65,536.
    entries: Tensor


class Backend(Protocol):
    """The four operations of a back end.

    Matrices are 2-D, contiguous, not empty, and of a dtype in ENCODINGS. An `extent` is the moments
    that scales of the whole tensor come from: the matrix's own, those of the tensor that it is a
    piece of, or those of an amax history.
    """

    @property
    def name(self) -> str: ...

    def read_stats(self, matrix: Tensor) -> TensorStats: ...

    def errors(self, matrix: Tensor, stats: TensorStats, casts: Casts, extent: Tensor) -> Tensor:
        """One row of error totals for each cast."""

    def quantize(self, matrix: Tensor, cast: Cast, extent: Tensor | None) -> Tensor:
        """The rounded values, as float32."""

    def hadamard(self, matrix: Tensor, axis: int, inverse: bool) -> Tensor:
        """Rotate runs of 16 along `axis` into bfloat16, or back into float32."""


def merge_totals(rows: Tensor, sums: int) -> Tensor:
    """Merge vectors of totals along the second-last axis."""
    return torch.cat([rows[..., :sums].sum(-2), rows[..., sums:].amax(-2)], -1)


def pieces(
    shape: tuple[int, ...], tile: tuple[int, int], budget: int
) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix between tiles, into pieces of at most `budget` values or one tile."""
    (rows, cols), (tile_rows, tile_cols) = shape, tile
    width = max(1, budget // min(tile_rows, rows) // tile_cols) * tile_cols
    height = max(1, budget // min(width, cols) // tile_rows) * tile_rows
    for row in range(0, rows, height):
        for col in range(0, cols, width):
            yield slice(row, min(row + height, rows)), slice(col, min(col + width, cols))
