"""Chooses launch shapes, and queues the Triton kernels on the current stream."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from numscope.kernels import totals
from numscope.kernels.backend import TensorStats, merge_totals
from numscope.kernels.casts import STOCHASTIC, Cast, Casts
from numscope.kernels.gpu import hadamard, sweep, tensor_stats
from numscope.schema.fingerprint import PATTERNS

_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}

# About four programs for each multiprocessor of an H100. Fixed, so sums do not depend on the card.
PROGRAMS = 512
CHUNK = 2048
# Private fingerprint tables of 256 KB each.
TABLES = 16
# Before Triton 3.9, the cost of `tl.histogram` grows with its number of bins.
SHARED_HISTOGRAM = tuple(int(part) for part in triton.__version__.split(".")[:2]) >= (3, 9)

Launch = Callable[..., None]


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    device = args[0].device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[(programs,)](*args, **constants, enable_fp_fusion=False)


@dataclass(frozen=True)
class TritonBackend:
    launch: Launch = launch
    shared_histogram: bool = SHARED_HISTOGRAM
    chunk: int = CHUNK
    name: str = "triton"

    def fingerprint(self, matrix: Tensor) -> Tensor:
        size = matrix.numel()
        # Clearing and reading the window's 4,096 counters must be small beside a block.
        window, block, warps = (2048, 16384, 16) if self.shared_histogram else (0, 4096, 8)
        programs = min(PROGRAMS, triton.cdiv(size, block))
        # Each table counts in 31 bits.
        count = max(TABLES, triton.next_power_of_2(triton.cdiv(size, 2**30)))
        tables = matrix.new_zeros((min(count, programs), PATTERNS), dtype=torch.int32)
        self.launch(
            tensor_stats.count_patterns, programs, _stored(matrix), tables, size,
            DTYPE=_DTYPES[matrix.dtype], TABLES=count, WINDOW=window, BLOCK=block, num_warps=warps,
        )  # fmt: skip
        entries = matrix.new_zeros(PATTERNS, dtype=torch.int64)
        self.launch(tensor_stats.compact, 1, tables.sum(0), entries, BLOCK=8192, num_warps=16)
        return entries

    def read_stats(self, matrix: Tensor) -> TensorStats:
        entries = self.fingerprint(matrix)
        packed = matrix.dtype != torch.float32
        source = entries if packed else matrix
        size, block = source.numel(), self.chunk // 2
        programs = min(PROGRAMS, triton.cdiv(size, block))
        partials = matrix.new_empty((programs, totals.MOMENT_SLOTS), dtype=torch.float64)
        constants = {"DTYPE": _DTYPES[matrix.dtype], "PACKED": packed, "BLOCK": block}
        self.launch(
            tensor_stats.add_moments, programs, source, partials, size, **constants, num_warps=8
        )
        self.launch(
            tensor_stats.add_central_moments, programs, source, partials, size,
            **constants, PROGRAMS=triton.next_power_of_2(PROGRAMS), num_warps=8,
        )  # fmt: skip
        return TensorStats(merge_totals(partials, totals.MOMENT_SUMS), entries)

    def errors(self, matrix: Tensor, stats: TensorStats, casts: Casts, extent: Tensor) -> Tensor:
        partials = matrix.new_zeros((len(casts), PROGRAMS, totals.ERROR_SLOTS), dtype=torch.float64)
        partials[..., totals.ERROR_SUMS :].fill_(-torch.inf)
        for cast, rows in zip(casts, partials.unbind(), strict=True):
            packed = cast.order_free and matrix.dtype != torch.float32
            source = stats.entries[None] if packed else _stored(matrix)
            self._sweep(source, matrix.dtype, cast, extent, rows, packed=packed, measure=True)
        return merge_totals(partials, totals.ERROR_SUMS)

    def quantize(self, matrix: Tensor, cast: Cast, extent: Tensor | None) -> Tensor:
        result = torch.empty_like(matrix, dtype=torch.float32)
        self._sweep(
            _stored(matrix), matrix.dtype, cast, extent, result, packed=False, measure=False
        )
        return result

    def quantize_each(self, matrix: Tensor, casts: Casts, extent: Tensor) -> Tensor:
        return torch.stack([self.quantize(matrix, cast, extent) for cast in casts])

    def hadamard(self, matrix: Tensor, axis: int, inverse: bool) -> Tensor:
        result = torch.empty_like(matrix, dtype=torch.float32 if inverse else torch.bfloat16)
        runs, each = matrix.numel() // 16, self.chunk // 16
        self.launch(
            hadamard.rotate, triton.cdiv(runs, each), _stored(matrix), _stored(result), runs,
            matrix.shape[1] if axis == 0 else 1,
            DTYPE=_DTYPES[matrix.dtype], INVERSE=inverse, RUNS=each, num_warps=4,
        )  # fmt: skip
        return result

    def _sweep(
        self,
        source: Tensor,
        dtype: torch.dtype,
        cast: Cast,
        extent: Tensor | None,
        result: Tensor,
        *,
        packed: bool,
        measure: bool,
    ) -> None:
        rows, cols = _dense_shape(source.shape[0], source.shape[1], cast)
        tile_rows, tile_cols = cast.tile(rows, cols)
        over_rows = not cast.per_tensor and cast.tile_rows != 1
        over_cols = not cast.per_tensor and (cast.tile_cols != 1 or not over_rows)
        chunk_rows, chunk_cols = _chunk_shape(
            self.chunk, tile_rows if over_rows else None, tile_cols if over_cols else None
        )
        height = tile_rows if over_rows else chunk_rows
        width = tile_cols if over_cols else chunk_cols
        regions = triton.cdiv(rows, height) * triton.cdiv(cols, width)
        self.launch(
            sweep.sweep, min(PROGRAMS, regions), source, extent if cast.needs_extent else None,
            result, rows, cols, height, width, (cast.noise_start ^ 2**31) - 2**31,
            CAST=cast.unseeded, DTYPE=_DTYPES[dtype], PACKED=packed, MEASURE=measure,
            USES_EXTENT=cast.needs_extent, OVER_ROWS=over_rows, OVER_COLS=over_cols,
            ROWS=chunk_rows, COLS=chunk_cols, num_warps=8,
        )  # fmt: skip


def _stored(matrix: Tensor) -> Tensor:
    return matrix if matrix.dtype == torch.float32 else matrix.view(torch.int16)


def _dense_shape(rows: int, cols: int, cast: Cast) -> tuple[int, int]:
    """A shape that the cast cannot tell from the real one, whose chunks are contiguous."""
    if cast.order_free:
        width = 256 if rows * cols % 256 == 0 else cols
    elif cast.rounding != STOCHASTIC and cast.tile_rows == 1 and cast.tile_cols:
        width = cast.tile_cols if cols % cast.tile_cols == 0 else cols
    else:
        width = cols
    return rows * cols // width, width


def _chunk_shape(chunk: int, tile_rows: int | None, tile_cols: int | None) -> tuple[int, int]:
    """Rows of 128 bytes or more where the tile allows, and no more of a tile than it has."""
    cols = min(triton.next_power_of_2(tile_cols), 256) if tile_cols else 256
    if not tile_rows:
        return chunk // cols, cols
    rows = min(triton.next_power_of_2(tile_rows), chunk // (cols if tile_cols else 64))
    return rows, cols if tile_cols else chunk // rows
