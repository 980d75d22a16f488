"""The moments of values, worked out one strip at a time and then merged."""

import numpy as np

from numscope.kernels import totals
from numscope.kernels.cpu.jit import Array, add, bits_of, f32, f64, from_bits, helper, i32, kernel
from numscope.kernels.cpu.strips import INF_BITS, MAGNITUDE_BITS, ordered
from numscope.kernels.totals import FINITE, M2, M3, M4, SUM

# Of some values: how many are finite, their sum, and sums of powers 2 to 4 about their mean.
Spread = tuple[float, float, float, float, float]


@kernel
def add_weighted(values: Array, counts: Array, moments: Array) -> None:
    _add_extremes(values, moments)
    _add_any(values, counts, moments)


@helper
def add_strip(x: Array, ones: Array, moments: Array) -> None:
    if _add_extremes(x, moments):
        _add_finite(x, moments)
    else:
        _add_any(x, ones, moments)


@kernel
def merge_into_first(rows: Array) -> None:
    merged = rows[0]
    for index in range(1, len(rows)):
        row = rows[index]
        _merge_moments((row[FINITE], row[SUM], row[M2], row[M3], row[M4]), merged)
        for slot in (totals.ZEROS, totals.NANS, totals.INFS, totals.L1, totals.SQUARES):
            merged[slot] += row[slot]
        for slot in range(totals.MOMENT_SUMS, totals.MOMENT_SLOTS):
            merged[slot] = max(merged[slot], row[slot])


@helper
def _merge_moments(spread: Spread, moments: Array) -> None:
    """Merge two sets of moments about their common mean. Powers about zero could cancel."""
    count, total = spread[0] + moments[FINITE], spread[1] + moments[SUM]
    earlier = moments[FINITE], moments[SUM], moments[M2], moments[M3], moments[M4]
    moments[FINITE], moments[SUM] = count, total
    moments[M2] = moments[M3] = moments[M4] = 0.0
    for n, own_total, m2, m3, m4 in (earlier, spread):
        d = own_total / n - total / count if n else 0.0
        moments[M2] += m2 + d * d * n
        moments[M3] += m3 + d * (3 * m2 + d * d * n)
        moments[M4] += m4 + d * (4 * m3 + d * (6 * m2 + d * d * n))


@helper
def _add_extremes(x: Array, moments: Array) -> bool:
    """Whether every value is finite."""
    lowest_key = i32(-MAGNITUDE_BITS)
    high = low = smallest = largest = lowest_key
    for j in range(len(x)):
        bits = bits_of(x[j])
        magnitude = i32(bits & MAGNITUDE_BITS)
        finite, largest = magnitude < INF_BITS, max(largest, magnitude)
        high = max(high, ordered(bits) if finite else lowest_key)
        low = max(low, i32(~ordered(bits)) if finite else lowest_key)
        smallest = max(smallest, i32(-magnitude) if finite & (magnitude > 0) else lowest_key)
    if high > lowest_key:
        moments[totals.MAX] = max(moments[totals.MAX], from_bits(ordered(high)))
        moments[totals.NEG_MIN] = max(moments[totals.NEG_MIN], from_bits(ordered(low)))
    if smallest > lowest_key:
        moments[totals.NEG_AMIN] = max(moments[totals.NEG_AMIN], -from_bits(i32(-smallest)))
    return largest < INF_BITS


@helper
def _add_finite(x: Array, moments: Array) -> None:
    """The usual strip, at twice the speed of `_add_any`."""
    zeros, count = f32(0), f64(len(x))
    total = l1 = m2 = m3 = m4 = 0.0
    for j in range(len(x)):
        zeros = add(zeros, f32(1) if x[j] == f32(0) else f32(0))
    for j in range(len(x)):
        total, l1 = add(total, f64(x[j])), add(l1, abs(f64(x[j])))
    mean = total / count
    for j in range(len(x)):
        distance = f64(x[j]) - mean
        square = distance * distance
        m2, m3, m4 = add(m2, square), add(m3, square * distance), add(m4, square * square)
    moments[totals.ZEROS] += zeros
    moments[totals.L1] += l1
    moments[totals.SQUARES] += m2 + total * mean
    _merge_moments((count, total, m2, m3, m4), moments)


@helper
def _add_any(x: Array, counts: Array, moments: Array) -> None:
    zeros = nans = everything = finites = total = l1 = squares = m2 = m3 = m4 = 0.0
    for j in range(len(x)):
        value, count = f64(x[j]), counts[j]
        finite = abs(value) < np.inf
        kept = value if finite else 0.0
        zeros = add(zeros, count if value == 0 else 0.0)
        nans = add(nans, count if value != value else 0.0)
        everything = add(everything, count)
        finites = add(finites, count if finite else 0.0)
        total = add(total, kept * count)
        l1 = add(l1, abs(kept * count))
        squares = add(squares, kept * count * kept)
    mean = total / max(1.0, finites)
    for j in range(len(x)):
        distance = f64(x[j]) - mean if abs(f64(x[j])) < np.inf else 0.0
        square = distance * distance * counts[j]
        m2, m3 = add(m2, square), add(m3, square * distance)
        m4 = add(m4, square * distance * distance)
    moments[totals.ZEROS] += zeros
    moments[totals.NANS] += nans
    moments[totals.INFS] += everything - finites - nans
    moments[totals.L1] += l1
    moments[totals.SQUARES] += squares
    _merge_moments((finites, total, m2, m3, m4), moments)
