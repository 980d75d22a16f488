"""The kernels of a tensor's first read: its fingerprint and its moments."""

import triton
import triton.language as tl

from numscope.kernels import totals
from numscope.kernels.gpu.values import FP32, INF, bits_of, load_values
from numscope.schema.fingerprint import PATTERNS

_PATTERNS = tl.constexpr(PATTERNS)
_SLOTS = tl.constexpr(totals.MOMENT_SLOTS)
_FINITE, _SUM, _M2, _MAX = (
    tl.constexpr(slot) for slot in (totals.FINITE, totals.SUM, totals.M2, totals.MAX)
)


@triton.jit
def _load_patterns(
    source: tl.tensor, offsets: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    stored = tl.load(source + offsets, mask=inside, other=0)
    if DTYPE == FP32:
        bits = bits_of(stored)
        patterns = ((bits >> 16) & 0xFFFF) | ((bits & 0xFFFF) != 0).to(tl.int32)
    else:
        patterns = stored.to(tl.int32) & 0xFFFF
    return patterns


# fmt: off
@triton.jit
def count_patterns(
    source: tl.tensor, tables: tl.tensor, size: tl.tensor,
    DTYPE: tl.constexpr, TABLES: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    """Count into TABLES private tables, which spread the atomics of popular patterns.

    Zeros are counted in registers. With a WINDOW, so many magnitudes around the top of the
    program's first block are counted in shared memory, and only the rest by global atomics.
    """
    table = tables + (tl.program_id(0) % TABLES) * _PATTERNS
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    zeros, negative_zeros = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    if WINDOW > 0:
        sample = start + tl.arange(0, 1024)
        top = tl.max(_load_patterns(source, sample, sample < size, DTYPE) & 0x7FFF)
        # An eighth of the window lies above the sample's maximum.
        floor = tl.minimum(tl.maximum(top - WINDOW * 7 // 8, 1), 0x8000 - WINDOW)
        near = tl.zeros((2 * WINDOW,), tl.int32)
    while start < size:
        inside = start + lanes < size
        patterns = _load_patterns(source, start + lanes, inside, DTYPE)
        magnitudes = patterns & 0x7FFF
        zeros += tl.sum((inside & (patterns == 0)).to(tl.int32))
        negative_zeros += tl.sum((patterns == 0x8000).to(tl.int32))
        far = magnitudes != 0
        if WINDOW > 0:
            in_window = (magnitudes >= floor) & (magnitudes < floor + WINDOW)
            bins = tl.where(in_window, magnitudes - floor + (patterns >> 15) * WINDOW, 0)
            near += tl.histogram(bins, 2 * WINDOW, mask=in_window)
            far = far & ~in_window
        tl.atomic_add(table + patterns, 1, mask=far, sem="relaxed")
        start += tl.num_programs(0).to(tl.int64) * BLOCK
    tl.atomic_add(table, zeros, sem="relaxed")
    tl.atomic_add(table + 0x8000, negative_zeros, sem="relaxed")
    if WINDOW > 0:
        window = tl.arange(0, 2 * WINDOW)
        places = floor + window % WINDOW + window // WINDOW * 0x8000
        tl.atomic_add(table + places, near, mask=near > 0, sem="relaxed")


@triton.jit
def compact(counts: tl.tensor, entries: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Move the patterns that occurred to the front of `entries`, which starts as zeros."""
    written = tl.zeros((), tl.int32)
    for start in range(0, _PATTERNS, BLOCK):
        patterns = start + tl.arange(0, BLOCK)
        count = tl.load(counts + patterns)
        occurs = (count > 0).to(tl.int32)
        places = written + tl.cumsum(occurs, 0) - occurs
        tl.store(entries + places, (count << 16) + patterns, mask=count > 0)
        written += tl.sum(occurs)


# fmt: off
@triton.jit
def add_moments(
    source: tl.tensor, partials: tl.tensor, size: tl.tensor,
    DTYPE: tl.constexpr, PACKED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    """Each program's row of moments, without the central ones."""
    counter: tl.constexpr = tl.int64 if PACKED else tl.int32
    zeros, nans = tl.zeros((BLOCK,), counter), tl.zeros((BLOCK,), counter)
    infs, finites = tl.zeros((BLOCK,), counter), tl.zeros((BLOCK,), counter)
    total, l1 = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    squares = tl.zeros((BLOCK,), tl.float64)
    high, low = tl.full((BLOCK,), -INF, tl.float32), tl.full((BLOCK,), INF, tl.float32)
    smallest = low
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < size:
        offsets = start + tl.arange(0, BLOCK)
        x, counts = load_values(source + offsets, offsets < size, DTYPE, PACKED)
        finite = (tl.abs(x) < INF) & (counts > 0)
        zeros += tl.where(x == 0, counts, 0)
        nans += tl.where(x != x, counts, 0)
        infs += tl.where(tl.abs(x) == INF, counts, 0)
        finites += tl.where(finite, counts, 0)
        kept = tl.where(finite, x, 0.0).to(tl.float64)
        weighted = kept * counts.to(tl.float64) if PACKED else kept
        total += weighted
        l1 += tl.abs(weighted)
        squares += weighted * kept
        high = tl.where(finite & (x > high), x, high)
        low = tl.where(finite & (x < low), x, low)
        smallest = tl.where(finite & (x != 0) & (tl.abs(x) < smallest), tl.abs(x), smallest)
        start += tl.num_programs(0).to(tl.int64) * BLOCK
    slots = partials + tl.program_id(0) * _SLOTS
    sums = (zeros, nans, infs, finites, total, l1, squares)
    for slot in tl.static_range(7):
        tl.store(slots + slot, tl.sum(sums[slot].to(tl.float64)))
    tl.store(slots + _MAX, tl.max(high).to(tl.float64))
    tl.store(slots + _MAX + 1, tl.min(low).to(tl.float64) * -1.0)
    tl.store(slots + _MAX + 2, tl.min(smallest).to(tl.float64) * -1.0)


# fmt: off
@triton.jit
def add_central_moments(
    source: tl.tensor, partials: tl.tensor, size: tl.tensor,
    DTYPE: tl.constexpr, PACKED: tl.constexpr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:
    # fmt: on
    """A second pass, about the mean of all the rows that `add_moments` wrote."""
    programs = tl.arange(0, PROGRAMS)
    rows, written = partials + programs * _SLOTS, programs < tl.num_programs(0)
    count = tl.sum(tl.load(rows + _FINITE, mask=written, other=0))
    mean = tl.sum(tl.load(rows + _SUM, mask=written, other=0)) / tl.maximum(count, 1.0)
    m2, m3 = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    m4 = tl.zeros((BLOCK,), tl.float64)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < size:
        offsets = start + tl.arange(0, BLOCK)
        x, counts = load_values(source + offsets, offsets < size, DTYPE, PACKED)
        distance = tl.where((tl.abs(x) < INF) & (counts > 0), x.to(tl.float64) - mean, 0.0)
        square = distance * distance
        weighted = square * counts.to(tl.float64) if PACKED else square
        m2 += weighted
        m3 += weighted * distance
        m4 += weighted * square
        start += tl.num_programs(0).to(tl.int64) * BLOCK
    slots = partials + tl.program_id(0) * _SLOTS + _M2
    tl.store(slots, tl.sum(m2))
    tl.store(slots + 1, tl.sum(m3))
    tl.store(slots + 2, tl.sum(m4))
