"""Every MX recipe of one block shape from a single pass over a bfloat16 matrix.

An MX scale is a power of two, so a value's relative error depends only on its mantissa, on how
many binades it lies below its block's maximum, and on which rules round that maximum up. One pass
counts values and adds their squares in a table with those three axes. Each recipe then rounds the
few thousand cells instead of the tensor.
"""

import numpy as np

from numscope.kernels import casts, totals
from numscope.kernels.casts import Cast, Casts
from numscope.kernels.cpu import strips as layout
from numscope.kernels.cpu.jit import Array, bits_of, f32, f64, from_bits, i32, kernel, u32
from numscope.kernels.cpu.lowering import as_array
from numscope.kernels.cpu.strips import BF16, STRIP, decode, own_scratch, spread, tile_maxima
from numscope.kernels.cpu.sweep import tally_weighted
from numscope.kernels.cpu.threads import run_shards, shard_count

# Binades below the maximum. The last cell takes everything lower, which underflows.
DEPTH = 40
CELLS = DEPTH * 128
# Between these maxima no scale is clamped and no subnormal reaches the table's depth.
LOWEST_AMAX, HIGHEST_AMAX = 2.0**-80, 2.0**100
# On a smaller tensor, clearing and reading the table would outweigh the pass itself.
MIN_VALUES = 2**16


def fits(cast: Cast) -> bool:
    if cast.formula != casts.MX or cast.per_tensor or cast.rounding == casts.STOCHASTIC:
        return False
    lowest_kept = cast.min_exponent - cast.mantissa_bits - 1
    return (
        cast.min_value == -cast.max_value
        and cast.taper1 == casts.NO_TAPER
        and 0 < cast.tile_cols <= STRIP
        and -20 <= cast.target_exponent <= 40
        and cast.target_exponent - lowest_kept < DEPTH - 1
    )


def errors_by_table(
    words: Array, shape: tuple[int, int], group: Casts, threads: int
) -> Array | None:
    """Error totals of casts that share a tile shape, or None if a block is out of the range."""
    # Maxima whose mantissas every rule treats alike share a class.
    edges = sorted({-(-cast.bump_at >> 16) for cast in group} - {128} | {0})
    class_of = np.searchsorted(edges, np.arange(128), side="right").astype(np.int32) - 1
    shards = shard_count(len(words), least=2**21)
    tables = np.zeros((shards, len(edges), CELLS + 1, 2))
    seen = np.tile([0.0, 0.0, np.inf], (shards, 1))
    tile = group[0].tile(*shape)
    in_range = [False] * shards

    def fill(shard: int) -> None:
        in_range[shard] = _fill(
            words, *shape, *tile, shard, shards, class_of,
            own_scratch().strips, tables[shard].reshape(-1), seen[shard],
        )  # fmt: skip

    run_shards(fill, shards, threads)
    if not all(in_range):
        return None

    lowered, strips = as_array(group), own_scratch().strips
    errors = np.tile(totals.NO_ERRORS, (len(group), 1))
    for mantissa, table in zip(edges, tables.sum(0)[:, :CELLS], strict=True):
        cells = np.flatnonzero(table[:, 0])
        values = (((127 << 7) + 127 - cells) << 16).astype(np.uint32).view(np.float32)
        weights = table[cells, 1] / values.astype(np.float64) ** 2
        extent = _extent(1 + mantissa / 128)
        tally_weighted(values, table[cells, 0], weights, lowered, extent, strips, errors)

    # Those were the cells' scales. Scales rise with the maximum, so two give the true range.
    errors[:, totals.ERROR_SUMS :] = -np.inf
    errors[:, totals.ZERO_BLOCKS] = seen[:, 0].sum()
    if seen[:, 1].max() > 0:
        no_values, no_counts = np.empty(0, np.float32), np.empty(0)
        for amax in (seen[:, 1].max(), seen[:, 2].min()):
            extent = _extent(amax)
            tally_weighted(no_values, no_counts, no_counts, lowered, extent, strips, errors)
    return errors


def _extent(amax: float) -> Array:
    extent = np.array(totals.NO_MOMENTS)
    extent[totals.MAX] = amax
    return extent


@kernel
def _fill(
    words: Array,
    rows: int,
    cols: int,
    height: int,
    width: int,
    shard: int,
    shards: int,
    class_of: Array,
    strips: Array,
    table: Array,
    seen: Array,
) -> bool:
    """Fill the table, and `seen`: the zero blocks, and the extreme maxima of the others."""
    amax, cells = strips[layout.AMAX], strips[layout.KEYS].view(np.uint32)
    anchors = strips[layout.TILE_UP]
    span = STRIP // width * width
    across = -(-cols // span)
    bands = -(-rows // height) * across
    zero_tiles, largest, smallest = 0, f32(0), f32(np.inf)
    for index in range(bands * shard // shards, bands * (shard + 1) // shards):
        top, left = index // across * height, index % across * span
        band = top, min(top + height, rows), left, min(left + span, cols)
        count = band[3] - left
        tile_maxima(words, BF16, cols, band, width, layout.MAGNITUDE, strips, amax)
        for i in range(-(-count // width)):
            if amax[i] == 0:
                zero_tiles += 1
            elif LOWEST_AMAX <= amax[i] <= HIGHEST_AMAX:
                largest, smallest = max(largest, amax[i]), min(smallest, amax[i])
            else:
                return False
            # The class, above the last pattern of the maximum's binade.
            pattern = bits_of(amax[i]) >> 16
            anchors[i] = from_bits(i32((class_of[pattern & 127] << 16) | pattern | 127))
        anchor = spread(anchors, width, count, strips[layout.UP])
        for row in range(top, band[1]):
            x = decode(words, BF16, row * cols + left, count, strips)
            for j in range(count):
                packed, pattern = bits_of(anchor[j]), i32((bits_of(x[j]) >> 16) & 0x7FFF)
                cell = min(i32((packed & 0xFFFF) - pattern), i32(CELLS - 1))
                cells[j] = 2 * ((packed >> 16) * (CELLS + 1) + (cell if pattern else i32(CELLS)))
            for j in range(count):
                cell = cells[j]
                table[cell] += 1.0
                table[u32(cell + u32(1))] += f64(x[j]) * f64(x[j])
    seen[0], seen[1], seen[2] = zero_tiles, largest, smallest
    return True
