"""Reductions over a matrix's rows or columns: maxima for NVFP4's scales, and sums for scores."""

import triton
import triton.language as tl

from numscope.kernels import totals
from numscope.kernels.gpu.counters import is_last
from numscope.kernels.gpu.loads import load_values
from numscope.kernels.gpu.moments import ROW
from numscope.kernels.gpu.values import INF, INF_BITS, MAGNITUDE_BITS, bits_of, from_bits

# A tile of the matrix, and the rows of `left` that one program multiplies it by.
ROWS, COLS, LEFT = tl.constexpr(32), tl.constexpr(128), tl.constexpr(64)
_NANS, _INFS = tl.constexpr(totals.NANS), tl.constexpr(totals.INFS)
_MAX, _NEG_MIN = tl.constexpr(totals.MAX), tl.constexpr(totals.NEG_MIN)
_MOMENT_SLOTS = tl.constexpr(totals.MOMENT_SLOTS)


# fmt: off
@triton.jit
def line_maxima(
    source: tl.tensor, maxima: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    DTYPE: tl.constexpr, BY_COLUMN: tl.constexpr,
) -> None:
    # fmt: on
    """Raise `maxima`, the bits of float64 zeros, to each line's largest magnitude, NaN aside."""
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(cols, COLS)
    row, col = tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLS + tl.arange(0, COLS)
    inside = (row[:, None] < rows) & (col[None, :] < cols)
    x = load_values(source, row[:, None] * cols + col[None, :], inside, DTYPE)
    magnitude = bits_of(x) & MAGNITUDE_BITS
    largest = tl.max(tl.where(magnitude > INF_BITS, 0, magnitude), 0 if BY_COLUMN else 1)
    bits = from_bits(largest).to(tl.float64).to(tl.int64, bitcast=True)
    if BY_COLUMN:
        tl.atomic_max(maxima + col, bits, mask=col < cols, sem="relaxed")
    else:
        tl.atomic_max(maxima + row, bits, mask=row < rows, sem="relaxed")


# fmt: off
@triton.jit(
    do_not_specialize=[
        "rows", "cols", "dtype", "flipped", "count", "left_dtype", "is_weighted", "squared",
        "has_energies", "stretch",
    ],
    do_not_specialize_on_alignment=["left", "weights"],
)
def sum_lines(
    source: tl.tensor, rows: tl.int64, cols: tl.int64, dtype: tl.tensor, flipped: tl.tensor,
    left: tl.tensor, count: tl.tensor, left_dtype: tl.tensor,
    weights: tl.tensor, is_weighted: tl.tensor, squared: tl.tensor, has_energies: tl.tensor,
    stretch: tl.int64, product: tl.tensor, product_parts: tl.tensor,
    squares: tl.tensor, square_parts: tl.tensor, energies: tl.tensor, energy_parts: tl.tensor,
    extent: tl.tensor, extent_parts: tl.tensor, norms: tl.tensor, norm_parts: tl.tensor,
    arrivals: tl.tensor, ALIGNED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    # fmt: on
    """Write the `LineSums` of a matrix, which is column-major if it is `flipped`.

    `left` has `count` rows, of which `squared` follow the weights in `squares`. A program reads a
    strip of columns over one `stretch` of rows, and writes its part of each sum. The last to finish
    adds the parts up in their own order. Where there is one part, it may be the sum itself.
    """
    strip, split, block = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    strips, splits, blocks = tl.num_programs(0), tl.num_programs(1), tl.num_programs(2)
    line, col = block * LEFT + tl.arange(0, LEFT), strip * COLS + tl.arange(0, COLS)
    first, stop = split * stretch, tl.minimum((split + 1) * stretch, rows)
    # These are transposed, so that the matrix is the operand that may stay in registers.
    by_left, by_squares = tl.zeros((COLS, LEFT), tl.float32), tl.zeros((COLS, LEFT), tl.float32)
    by_weights = tl.zeros((COLS,), tl.float32)
    high, low = by_weights - INF, by_weights + INF
    largest, nans = by_weights, tl.zeros((ROWS,), tl.int32)

    top = first // ROWS * ROWS
    while top < stop:
        row = top + tl.arange(0, ROWS)
        is_own = (row >= first) & (row < stop)
        if flipped != 0:
            x = _load_tile(source, col, row, col < cols, rows, dtype, ALIGNED)
        else:
            x = tl.trans(_load_tile(source, row, col, is_own, cols, dtype, ALIGNED))
        x = tl.where(is_own[None, :], x, 0.0)
        finite = (col < cols)[:, None] & is_own[None, :] & (tl.abs(x) < INF)
        high = tl.maximum(high, tl.max(tl.where(finite, x, -INF), 1))
        low = tl.minimum(low, tl.min(tl.where(finite, x, INF), 1))
        largest = tl.maximum(largest, tl.max(tl.where(x == x, tl.abs(x), 0.0), 1))
        square = x * x
        energy = tl.sum(square, 0)
        nans |= (energy != energy).to(tl.int32)
        tl.store(energy_parts + strip * rows + row, energy, is_own & (has_energies > block))
        weight = tl.load(weights + row, is_own & (is_weighted != 0), 1.0)
        by_weights += tl.sum(square * weight[None, :], 1)
        if count > 0:
            inside = is_own[:, None] & (line < count)[None, :]
            factors = load_values(left, row[:, None] + line[None, :] * rows, inside, left_dtype)
            by_left = tl.dot(x, factors, by_left, PRECISION)
            if squared > 0:
                by_squares = tl.dot(square, factors * factors, by_squares, PRECISION)
        top += ROWS

    at = col[:, None] + line[None, :] * cols
    inside = (col < cols)[:, None] & (line < count)[None, :]
    has_squares, has_weights = inside & (squared > 0), (col < cols) & (block == 0)
    product_size, squares_size = count * cols, (1 + squared) * cols
    tl.store(product_parts + split * product_size + at, by_left, inside)
    tl.store(square_parts + split * squares_size + cols + at, by_squares, has_squares)
    tl.store(square_parts + split * squares_size + col, by_weights, has_weights)
    norms_size = (splits + 1) * count
    own_norms = norm_parts + strip * norms_size + line
    tl.store(own_norms + split * count, _energies(by_left, inside), line < count)
    slot = tl.arange(0, ROW)
    ends = tl.where(slot == _MAX, tl.max(high), tl.where(slot == _NEG_MIN, tl.min(low) * -1.0, 0.0))
    ends = tl.where(slot == _NANS, tl.max(nans).to(tl.float32), ends)
    ends = tl.where(slot == _INFS, (tl.max(largest) == INF).to(tl.float32), ends)
    tl.store(extent_parts + ((block * splits + split) * strips + strip) * ROW + slot, ends)

    if is_last(arrivals + 1 + splits + block * strips + strip, splits):
        whole = _add_parts(product_parts, splits, product_size, at, inside)
        tl.store(product + at, whole, inside)
        tl.store(own_norms + splits * count, _energies(whole, inside), line < count)
        whole = _add_parts(square_parts, splits, squares_size, cols + at, has_squares)
        tl.store(squares + cols + at, whole, has_squares)
        weighted = _add_parts(square_parts, splits, squares_size, col, has_weights)
        tl.store(squares + col, weighted, has_weights)
    if has_energies > block:  # noqa: SIM102
        if is_last(arrivals + 1 + split, strips):
            while first < stop:
                some = first + tl.arange(0, ROWS * COLS)
                added = _add_parts(energy_parts, strips, rows, some, some < stop)
                tl.store(energies + some, added, some < stop)
                first += ROWS * COLS
    programs = strips * splits * blocks
    if is_last(arrivals, programs):
        done = 0
        while done < programs:
            other = done + tl.arange(0, COLS)[:, None]
            parts = extent_parts + other * ROW + slot[None, :]
            found = tl.load(parts, other < programs, -INF, cache_modifier=".cg")
            ends, done = tl.maximum(ends, tl.max(found, 0)), done + COLS
        tl.store(extent + slot, ends.to(tl.float64), slot < _MOMENT_SLOTS)
        done = 0
        while done < norms_size * (squared > 0):
            each = done + tl.arange(0, 8 * COLS)
            sums = _add_parts(norm_parts, strips, norms_size, each, each < norms_size)
            tl.store(norms + each, tl.sqrt_rn(sums), each < norms_size)
            done += 8 * COLS


# fmt: off
@triton.jit
def _load_tile(
    source: tl.tensor, row: tl.tensor, col: tl.tensor, wanted: tl.tensor, cols: tl.tensor,
    dtype: tl.tensor, ALIGNED: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    if ALIGNED:
        # This changes nothing, but shows Triton that it may load vectors.
        cols = cols // 16 * 16
    inside = wanted[:, None] & (col < cols)[None, :]
    return load_values(source, row[:, None] * cols + col[None, :], inside, dtype)


@triton.jit
def _energies(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, x * x, 0.0), 0)


@triton.jit
def _add_parts(
    parts: tl.tensor, count: tl.tensor, size: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    sums, part = tl.zeros(at.shape, tl.float32), 0
    while part < count:
        # The load passes by this multiprocessor's own cache.
        sums += tl.load(parts + part * size + at, inside, 0, cache_modifier=".cg")
        part += 1
    return sums
