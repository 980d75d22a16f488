"""The second read: each tile is loaded once, and every cast of a table is applied to it.

A tile is 128 × 128 values, held as 1,024 runs of 16 with one run in each thread. So a run's
maximum, scale and Hadamard transform need no other thread. For blocks along columns the tile is
transposed, through shared memory.
"""

import triton
import triton.language as tl

from numscope.kernels import casts, totals
from numscope.kernels.gpu.cast_table import FIELDS, load_cast
from numscope.kernels.gpu.counters import is_last
from numscope.kernels.gpu.figures import figures
from numscope.kernels.gpu.hadamard import rotated
from numscope.kernels.gpu.loads import FP32, as_floats, load_runs, locate, widen
from numscope.kernels.gpu.scales import (
    factors,
    multiply_and_round,
    nvfp4_factors,
    outer_scale,
    tensor_extremes,
)
from numscope.kernels.gpu.values import (
    INF,
    INF_BITS,
    MAGNITUDE_BITS,
    bits_of,
    divide,
    filled,
    from_bits,
    nan_unless,
    round_to_e2m1,
    round_to_e4m3,
)

SIDE, RUNS, WARPS = tl.constexpr(128), tl.constexpr(1024), tl.constexpr(32)
# Each lane of a warp keeps the warp's totals of one cast.
MAX_CASTS = tl.constexpr(32)
_SUMS, _SLOTS = tl.constexpr(totals.ERROR_SUMS), tl.constexpr(totals.ERROR_SLOTS)
_SQUARED = tl.constexpr(casts.SQUARED)
_MOMENT_SLOTS = tl.constexpr(totals.MOMENT_SLOTS)
_PADDED_SLOTS = tl.constexpr(triton.next_power_of_2(totals.ERROR_SLOTS))


# fmt: off
@triton.jit(
    do_not_specialize=["rows", "cols", "dtype", "count", "seed", "extent_stride", "result_stride"],
    do_not_specialize_on_alignment=["source", "extent", "moments"],
)
def apply_casts(
    source: tl.tensor, shapes: tl.tensor, rows: tl.int64, cols: tl.int64, dtype: tl.tensor,
    table: tl.tensor, count: tl.tensor, seed: tl.tensor,
    extent: tl.tensor, extent_stride: tl.tensor, moments: tl.tensor,
    result: tl.tensor, result_stride: tl.tensor, partials: tl.tensor, arrivals: tl.tensor,
    MEASURE: tl.constexpr, ALIGNED: tl.constexpr, PART: tl.constexpr, LINES: tl.constexpr,
) -> None:
    # fmt: on
    """Write a row of totals for each of `count` casts, or else a matrix of its rounded values.

    Scales of the whole tensor come from `extent`, or for a rotated cast from the second row of the
    matrix's `moments`. `seed` is added to each cast's `noise_start`. The rounded values of a batch
    lie `result_stride` matrices apart.

    Only the build with LINES takes casts that follow lines, so that the others keep their
    registers. For a cast that scales lines, `extent` holds the maximum of each line.
    """
    source, rows, cols = locate(source, shapes, rows, cols, ALIGNED)
    matrix = tl.program_id(1)
    across = tl.cdiv(cols, SIDE).to(tl.int32)
    tiles = tl.cdiv(rows, SIDE).to(tl.int32) * across
    run = tl.arange(0, RUNS)[:, None]
    line, start = run // 8, run % 8 * 16
    counts = tl.zeros((WARPS, MAX_CASTS), tl.int32)
    # The figures and the blocks of zeros, then the bits of the extreme scales.
    sums = _no_figures(counts, load_cast(table, 0)) + (counts, counts - 1, counts + INF_BITS)  # noqa: RUF005

    tile = tl.program_id(0)
    while tile < tiles:
        top, left = (tile // across).to(tl.int64) * SIDE, (tile % across).to(tl.int64) * SIDE
        height = tl.minimum(rows - top, SIDE).to(tl.int32)
        width = tl.minimum(cols - left, SIDE).to(tl.int32)
        offsets = (top + line) * cols + left + start
        x = _load(source, offsets, tl.where(line < height, width - start, 0), dtype, ALIGNED)
        # Whether `x` is transposed (1) and rotated (2), and the maxima of its runs.
        state = -1
        seen, amax = tl.zeros((RUNS, 1), tl.int32), tl.zeros((RUNS, 1), tl.int32)
        index = 0
        while index < count:
            cast = load_cast(table, index)
            if cast.transposed + 2 * cast.rotated != state:
                if cast.transposed != tl.maximum(state, 0) & 1:
                    x, top, left, height, width = _transposed(x), left, top, width, height
                x, seen, amax = _prepare(x, tl.where(line < height, width - start, 0), cast)
                state = cast.transposed + 2 * cast.rotated
            if cast.rotated != 0:
                whole = moments + (2 * matrix + 1) * _MOMENT_SLOTS
            else:
                whole = extent + matrix * extent_stride
            if LINES and cast.scales_lines != 0:
                whole_amax = tl.load(extent + top + line, line < height, 0).to(tl.float32)
            else:
                whole_amax = tl.broadcast_to(tensor_extremes(whole, cast)[0], (RUNS, 1))
            up, down, is_zero, is_counted = _scales(x, seen, amax, whole_amax, cast, LINES, PART)
            position = cast.noise_start + seed + (top.to(tl.int32) + line) * cast.noise_row
            position += (left.to(tl.int32) + start) * cast.noise_col
            if MEASURE:
                terms = _tally(x, up, down, position, cast, PART) + (is_zero.to(tl.int32),)  # noqa: RUF005
                sums = _add(sums, index, terms, down, is_counted)
            else:
                y = _rounded(x, up, down, position, cast, PART)
                row, col = top, left
                if cast.transposed != 0:
                    y, row, col = _transposed(y), left, top
                row += tl.arange(0, SIDE)[:, None]
                cols_of_tile = col // SIDE * SIDE + tl.arange(0, SIDE)[None, :]
                inside = (row < rows) & (cols_of_tile < cols)
                row += (matrix * result_stride + cast.place) * rows
                tl.store(result + row * cols + cols_of_tile, tl.reshape(y, (SIDE, SIDE)), inside)
            index += 1
        tile += tl.num_programs(0)

    if MEASURE:
        partials += matrix * tl.num_programs(0) * _SLOTS * MAX_CASTS
        _store(sums, partials + tl.program_id(0) * _SLOTS * MAX_CASTS)
        if is_last(arrivals + matrix, tl.num_programs(0)):
            _merge(partials, table, count, result + matrix * result_stride)


@triton.jit
def _load(
    source: tl.tensor, offsets: tl.tensor, room: tl.tensor, dtype: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    if dtype == FP32:
        x = load_runs(as_floats(source) + offsets, 4 if ALIGNED else 1, room, 4 if ALIGNED else 1)
    else:
        words = load_runs(source + offsets, 8 if ALIGNED else 1, room, 8 if ALIGNED else 1)
        x = widen(words, dtype)
    return x


@triton.jit
def _transposed(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.trans(tl.reshape(x, (SIDE, SIDE))), (RUNS, 16))


@triton.jit
def _prepare(x: tl.tensor, room: tl.tensor, cast: tl.tuple) -> tuple[tl.tensor, ...]:
    """Rotate runs that have `room` values, and fill their ends with NaN, which no total counts.

    Also give the bits of each run's largest magnitude, with NaN as the largest (and -1 for a run
    past the edge), and without NaN.
    """
    place = tl.arange(0, 16)[None, :]
    x = tl.where(place < room, x, 0.0)
    if cast.rotated != 0:
        x, room = rotated(x, False), tl.where(room > 0, 16, 0)
    magnitude = bits_of(x) & MAGNITUDE_BITS
    seen = tl.where(room > 0, tl.max(magnitude, 1, keep_dims=True), -1)
    amax = tl.max(tl.where(magnitude > INF_BITS, 0, magnitude), 1, keep_dims=True)
    return nan_unless(place < room, x), seen, amax


# fmt: off
@triton.jit
def _scales(
    x: tl.tensor, seen: tl.tensor, amax: tl.tensor, whole_amax: tl.tensor, cast: tl.tuple,
    LINES: tl.constexpr, PART: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    # fmt: on
    """Each run's two factors, whether it begins a block of zeros, and whether its scale counts."""
    for level in tl.static_range(1, 4):
        if cast.tile_cols == 16 << level:
            seen, amax = _shared(seen, 1 << level, 1), _shared(amax, 1 << level, 1)
    if cast.tile_rows > 1:
        for level in tl.static_range(4):
            if cast.tile_rows == 16 << level:
                seen, amax = _shared(seen, 16 << level, 8), _shared(amax, 16 << level, 8)
    in_blocks = cast.tile_cols > 0
    largest = from_bits(tl.where(cast.skips_nan != 0, amax, tl.maximum(seen, 0)))
    if LINES and cast.search != 0:
        up, down = _search(x, largest, whole_amax, cast, PART)
    else:
        up, down = factors(tl.where(in_blocks, largest, whole_amax), whole_amax, cast)
    run = tl.arange(0, RUNS)[:, None]
    is_first = (run // 8 & (cast.tile_rows - 1)) | (run % 8 * 16 & (cast.tile_cols - 1)) == 0
    is_counted = (((seen > 0) & (seen < INF_BITS)) | ~in_blocks) & (down < INF)
    return up, down, in_blocks & is_first & (seen == 0), is_counted


@triton.jit
def _search(
    x: tl.tensor, amax: tl.tensor, outer_amax: tl.tensor, cast: tl.tuple, PART: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Four over six: the factors of the scale, of two, that gives each block the smaller error."""
    outer = outer_scale(outer_amax, cast)
    wanted = divide(amax, filled(amax, 6.0)) * outer
    six, four = round_to_e4m3(wanted), round_to_e4m3(wanted * 1.5)
    of_six = _search_error(x, nvfp4_factors(six, outer)[0], six, outer_amax, cast, PART)
    of_four = _search_error(x, nvfp4_factors(four, outer)[0], four, outer_amax, cast, PART)
    return nvfp4_factors(tl.where(of_four < of_six, four, six), outer)


# fmt: off
@triton.jit
def _search_error(
    x: tl.tensor, up: tl.tensor, block: tl.tensor, outer_amax: tl.tensor, cast: tl.tuple,
    PART: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Each block's error under one scale, added up in TransformerEngine's order."""
    error, part = tl.zeros((RUNS, 1), tl.float32), 0
    while part < 16 // PART:
        values = tl.abs(_part(x, part, PART))
        values = tl.where(values > 0, values, 0.0)
        back = round_to_e2m1(values * up) * block * outer_amax
        miss = tl.abs(divide(back, filled(back, cast.outer_target)) - values)
        terms = bits_of(tl.where(cast.search == _SQUARED, miss * miss, miss))
        for place in tl.static_range(PART):
            own = tl.where(tl.arange(0, PART)[None, :] == place, terms, 0)
            error += from_bits(tl.sum(own, 1, keep_dims=True))
        part += 1
    if cast.tile_rows > 1:
        # A square tile's lines are added by halves. Its runs lie 8 apart.
        for level in tl.static_range(4):
            halves = tl.reshape(error, (8 << level, 2, 64 >> level))
            both = tl.sum(halves, 1, keep_dims=True)
            error = tl.reshape(tl.broadcast_to(both, halves.shape), (RUNS, 1))
    return error


@triton.jit
def _shared(keys: tl.tensor, COUNT: tl.constexpr, GAP: tl.constexpr) -> tl.tensor:
    """Give each run the maximum of its group of COUNT runs, which lie GAP apart."""
    groups = tl.reshape(keys, (RUNS // COUNT // GAP, COUNT, GAP))
    return tl.reshape(tl.broadcast_to(tl.max(groups, 1, keep_dims=True), groups.shape), (RUNS, 1))


@triton.jit
def _part(x: tl.tensor, part: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """Select PART values of each run.

    A loop over parts keeps a thread within its 64 registers and 7 predicates, and builds faster.
    """
    chosen = tl.arange(0, 16 // PART)[None, :, None] == part
    parts = tl.reshape(bits_of(x), (RUNS, 16 // PART, PART))
    return from_bits(tl.sum(tl.where(chosen, parts, 0), 1))


# fmt: off
@triton.jit
def _tally(
    x: tl.tensor, up: tl.tensor, down: tl.tensor, position: tl.tensor, cast: tl.tuple,
    PART: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """Each run's figures."""
    sums, part = _no_figures(position, cast), 0
    while part < 16 // PART:
        values = _part(x, part, PART)
        positions = position + (part * PART + tl.arange(0, PART)[None, :]) * cast.noise_col
        elements, y = multiply_and_round(values, up, down, positions, cast)
        terms = figures(values, elements, y, cast)
        added: tl.tuple = ()
        for slot in tl.static_range(_SUMS - 1):
            added += (sums[slot] + tl.sum(terms[slot].to(sums[slot].dtype), 1, keep_dims=True),)
        sums, part = added, part + 1
    return sums


# fmt: off
@triton.jit
def _rounded(
    x: tl.tensor, up: tl.tensor, down: tl.tensor, position: tl.tensor, cast: tl.tuple,
    PART: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    result, part = tl.reshape(x, (RUNS, 16 // PART, PART)), 0
    while part < 16 // PART:
        positions = position + (part * PART + tl.arange(0, PART)[None, :]) * cast.noise_col
        y = multiply_and_round(_part(x, part, PART), up, down, positions, cast)[1]
        y = from_bits(tl.where((y == 0) & (cast.signed_zero == 0), 0, bits_of(y)))
        chosen = tl.arange(0, 16 // PART)[None, :, None] == part
        result, part = tl.where(chosen, tl.reshape(y, (RUNS, 1, PART)), result), part + 1
    return tl.reshape(result, (RUNS, 16))


@triton.jit
def _no_figures(like: tl.tensor, cast: tl.tuple) -> tl.tuple:
    """Zeros for each figure: int32 for a count, and else float64."""
    x = tl.zeros((1,), tl.float32)
    sums: tl.tuple = ()
    terms = figures(x, x, x, cast)
    for slot in tl.static_range(_SUMS - 1):
        sums += (tl.zeros(like.shape, tl.int32 if terms[slot].dtype == tl.int1 else tl.float64),)
    return sums


# fmt: off
@triton.jit
def _add(
    sums: tl.tuple, index: tl.tensor, terms: tl.tuple,
    down: tl.tensor, is_counted: tl.tensor,
) -> tuple[tl.tensor, ...]:
    # fmt: on
    """Add a tile's terms to the totals of cast `index`. No warp waits for another."""
    own = tl.arange(0, MAX_CASTS)[None, :] == index
    added: tl.tuple = ()
    for slot in tl.static_range(_SUMS):
        by_run = tl.reshape(terms[slot], (WARPS, 32))
        added += (tl.where(own, sums[slot] + tl.sum(by_run, 1, keep_dims=True), sums[slot]),)
    high = tl.reshape(tl.where(is_counted, bits_of(down), -1), (WARPS, 32))
    low = tl.reshape(tl.where(is_counted, bits_of(down), INF_BITS), (WARPS, 32))
    high = tl.maximum(sums[_SUMS], tl.where(own, tl.max(high, 1, keep_dims=True), -1))
    low = tl.minimum(sums[_SUMS + 1], tl.where(own, tl.min(low, 1, keep_dims=True), INF_BITS))
    return added + (high, low)  # noqa: RUF005


@triton.jit
def _store(sums: tl.tuple, slots: tl.tensor) -> None:
    slots += tl.arange(0, MAX_CASTS)
    for slot in tl.static_range(_SUMS):
        tl.store(slots + slot * MAX_CASTS, tl.sum(sums[slot].to(tl.float64), 0))
    high, low = tl.max(sums[_SUMS], 0), tl.min(sums[_SUMS + 1], 0)
    tl.store(slots + _SUMS * MAX_CASTS, tl.where(high < 0, -INF, from_bits(high)).to(tl.float64))
    tl.store(slots + (_SUMS + 1) * MAX_CASTS, from_bits(low).to(tl.float64) * -1.0)


@triton.jit
def _merge(partials: tl.tensor, table: tl.tensor, count: tl.tensor, result: tl.tensor) -> None:
    """Merge the programs' totals in their own order, whichever program does it."""
    column = tl.arange(0, _PADDED_SLOTS * MAX_CASTS)
    slot, index = column // MAX_CASTS, column % MAX_CASTS
    wanted = (slot < _SLOTS) & (index < count)
    merged = tl.where(slot < _SUMS, 0.0, -INF).to(tl.float64)
    program = 0
    while program < tl.num_programs(0):
        # Four loads are in flight at once. They pass by this multiprocessor's own cache.
        for ahead in tl.static_range(4):
            exists = tl.where(wanted, tl.num_programs(0), 0) > program + ahead
            row = partials + (program + ahead) * _SLOTS * MAX_CASTS
            part = tl.load(row + column, mask=exists, other=0, cache_modifier=".cg")
            both = tl.where(slot < _SUMS, merged + part, tl.maximum(merged, part))
            merged = tl.where(exists, both, merged)
        program += 4
    place = tl.load(table + (index + 1) * FIELDS - 1, mask=wanted, other=0)
    tl.store(result + place * _SLOTS + slot, merged, mask=wanted)
