"""Walks a matrix once, applying every cast to each region while it is still in the cache."""

import numpy as np

from numscope.kernels import casts, totals
from numscope.kernels.cpu import strips as layout
from numscope.kernels.cpu.elements import round_strip, tally, tally_quickly
from numscope.kernels.cpu.jit import Array, add, bits_of, f32, from_bits, helper, i32, kernel
from numscope.kernels.cpu.rounding import INF, CastRow
from numscope.kernels.cpu.scales import scale_tiles, scale_whole_tensor, tensor_amax
from numscope.kernels.cpu.strips import INF_BITS, STRIP, decode, spread, tile_maxima

Box = tuple[int, int, int, int]

# 128 × 1,024 float32 values fill an L2 cache.
REGION_ROWS = 128


@kernel
def sweep(
    words: Array,
    dtype: int,
    rows: int,
    cols: int,
    all_casts: Array,
    extent: Array,
    shard: int,
    shards: int,
    strips: Array,
    ones: Array,
    errors: Array,
    outputs: Array,
) -> None:
    """Add one shard's totals to `errors`, or, given `outputs`, write each cast's rounded values."""
    size = len(outputs) // len(all_casts)
    height = region_rows(rows, cols, shards)
    across = -(-cols // STRIP)
    regions = -(-rows // height) * across
    for region in range(regions * shard // shards, regions * (shard + 1) // shards):
        top, left = region // across * height, region % across * STRIP
        for index in range(len(all_casts)):
            cast, output = all_casts[index], outputs[index * size : (index + 1) * size]
            if cast.tile_rows == casts.WHOLE and cast.tile_cols == casts.WHOLE:
                band = top, min(top + height, rows), left, min(left + STRIP, cols)
                scale_whole_tensor(extent, cast, strips)
                _note_whole_scale(cast, strips, errors[index])
                _round_band(
                    words, dtype, cols, band, cols, cast, strips, ones, errors[index], output
                )
                continue
            tile_rows, tile_cols = cast.tile_rows or rows, cast.tile_cols or cols
            first_row, last_row = owned(top, top + height, tile_rows, rows)
            first_col, last_col = owned(left, left + STRIP, tile_cols, cols)
            span = max(1, STRIP // tile_cols) * tile_cols
            whole_amax = tensor_amax(extent, cast)
            for row in range(first_row, last_row, tile_rows):
                for col in range(first_col, last_col, span):
                    band = row, min(row + tile_rows, rows), col, min(col + span, last_col)
                    sweep_band(
                        words, dtype, cols, band, tile_cols, cast, whole_amax,
                        strips, ones, errors[index], output,
                    )  # fmt: skip


@helper
def region_rows(rows: int, cols: int, shards: int) -> int:
    """The height of a region: less for a small matrix, so that every shard gets some."""
    enough = -(-rows // REGION_ROWS) * -(-cols // STRIP) >= 4 * shards
    return REGION_ROWS if enough or shards == 1 else REGION_ROWS // 4


@helper
def owned(start: int, stop: int, tile: int, size: int) -> tuple[int, int]:
    """The span of the tiles that begin in a region. So any tile size fits any region."""
    return min(-(-start // tile) * tile, size), min(-(-stop // tile) * tile, size)


@helper
def sweep_band(
    words: Array,
    dtype: int,
    cols: int,
    band: Box,
    width: int,
    cast: CastRow,
    whole_amax: float,
    strips: Array,
    ones: Array,
    errors: Array,
    output: Array,
) -> None:
    tiles = -((band[2] - band[3]) // width)
    amax, low = strips[layout.AMAX], strips[layout.LOW]
    tile_maxima(words, dtype, cols, band, width, layout.MAGNITUDE, strips, amax)
    zero_tiles = nan_tiles = f32(0)
    for i in range(tiles):
        zero_tiles = add(zero_tiles, f32(amax[i] == 0))
        nan_tiles = add(nan_tiles, f32(amax[i] != amax[i]))
    # Tiles that hold a NaN are no part of the scale's range, whatever scale they get.
    seen = amax
    if nan_tiles > 0 and cast.skips_nan:
        seen = low
        for i in range(tiles):
            seen[i] = amax[i]
        tile_maxima(words, dtype, cols, band, width, layout.MAGNITUDE_BUT_NAN, strips, amax)
    if cast.formula == casts.AFFINE:
        tile_maxima(words, dtype, cols, band, width, layout.VALUE, strips, strips[layout.HIGH])
        tile_maxima(words, dtype, cols, band, width, layout.NEGATED, strips, low)
        for i in range(tiles):
            low[i] = -low[i]
    scale_tiles(tiles, cast, whole_amax, strips)
    if len(output) == 0:
        errors[totals.ZERO_BLOCKS] += zero_tiles
        _note_scales(seen[:tiles], strips[layout.TILE_DOWN], errors)
    _round_band(words, dtype, cols, band, width, cast, strips, ones, errors, output)


@helper
def _round_band(
    words: Array,
    dtype: int,
    cols: int,
    band: Box,
    width: int,
    cast: CastRow,
    strips: Array,
    ones: Array,
    errors: Array,
    output: Array,
) -> None:
    top, bottom, left, right = band
    factors = spread_factors(width, min(STRIP, right - left), cast, strips)
    # Adding -0 changes nothing; adding +0 turns -0 into +0.
    zero = f32(-0.0) if cast.signed_zero else f32(0.0)
    for row in range(top, bottom):
        for col in range(left, right, STRIP):
            start, count = row * cols + col, min(STRIP, right - col)
            x = decode(words, dtype, start, count, strips)
            if not len(output) and tally_quickly(x, factors, cast, strips, errors):
                continue
            position = cast.noise_start + row * cast.noise_row + col * cast.noise_col
            round_strip(x, factors, cast, position, strips)
            if len(output):
                rounded, target = strips[layout.OUTPUT], output[start : start + count]
                for j in range(count):
                    target[j] = rounded[j] + zero
            else:
                tally(x, ones, ones, cast, strips, errors)


@helper
def spread_factors(
    width: int, count: int, cast: CastRow, strips: Array
) -> tuple[Array, Array, Array]:
    up = spread(strips[layout.TILE_UP], width, count, strips[layout.UP])
    down = spread(strips[layout.TILE_DOWN], width, count, strips[layout.DOWN])
    offset = strips[layout.OFFSET]
    if cast.formula == casts.AFFINE:
        offset = spread(strips[layout.LOW], width, count, offset)
    return up, down, offset


@helper
def _note_scales(amax: Array, scales: Array, errors: Array) -> None:
    largest, smallest = i32(-1), i32(INF_BITS)
    for i in range(len(amax)):
        counted = (amax[i] > 0) & (amax[i] < INF) & (scales[i] < INF)
        bits = bits_of(scales[i])
        largest = max(largest, bits if counted else i32(-1))
        smallest = min(smallest, bits if counted else i32(INF_BITS))
    if largest >= 0:
        _note_scale(from_bits(largest), errors)
        _note_scale(from_bits(smallest), errors)


@helper
def _note_whole_scale(cast: CastRow, strips: Array, errors: Array) -> None:
    # Zeros are rounded under a scale of 1, which is quicker, but MX gives them its smallest.
    zeros = cast.formula == casts.MX and strips[layout.AMAX, 0] == 0
    _note_scale(f32(2.0**-127) if zeros else strips[layout.TILE_DOWN, 0], errors)


@helper
def _note_scale(scale: float, errors: Array) -> None:
    if scale < INF:
        errors[totals.SCALE_MAX] = max(errors[totals.SCALE_MAX], np.float64(scale))
        errors[totals.NEG_SCALE_MIN] = max(errors[totals.NEG_SCALE_MIN], -np.float64(scale))


@kernel
def tally_weighted(
    values: Array,
    counts: Array,
    weights: Array,
    all_casts: Array,
    extent: Array,
    strips: Array,
    errors: Array,
) -> None:
    """Add the errors of distinct values under one scale, that of `extent`."""
    for index in range(len(all_casts)):
        cast = all_casts[index]
        scale_whole_tensor(extent, cast, strips)
        _note_whole_scale(cast, strips, errors[index])
        factors = spread_factors(STRIP, min(STRIP, len(values)), cast, strips)
        for start in range(0, len(values), STRIP):
            x = values[start : start + STRIP]
            round_strip(x, factors, cast, 0, strips)
            tally(x, counts[start:], weights[start:], cast, strips, errors[index])
