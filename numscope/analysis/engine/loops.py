"""Compiled loops over fingerprints. They round with the very kernels that capture uses."""

from typing import Any

import numba
import numpy as np

from numscope.kernels.casts import FLOAT32_MAX
from numscope.kernels.cpu import strips
from numscope.kernels.cpu.compiler.jit import Array, emitted, helper, kernel, vector_kernel
from numscope.kernels.cpu.compiler.vectors import (
    F32,
    F64,
    I32,
    LANES,
    Buffer,
    Variable,
    loop,
    maximum,
    minimum,
    splat,
)
from numscope.kernels.cpu.distinct import no_positions, tally_distinct
from numscope.kernels.cpu.elements import Factors, round_values
from numscope.kernels.cpu.lowering import read_cast
from numscope.kernels.cpu.rounding import INF_BITS, MAGNITUDE_BITS

# A coarse bin is a magnitude's exponent and two mantissa bits. Zero has bin 0 to itself.
COARSE_SHIFT = 21
COARSE_BINS = 1 + (INF_BITS >> COARSE_SHIFT)
# Numba widens float32 and int32 arithmetic unless each step is cast back.
f32: Any = np.float32
f64: Any = np.float64
i32: Any = np.int32
i64: Any = np.int64

bits_of = emitted(lambda value: value.view(I32), numba.int32)
from_bits = emitted(lambda bits: bits.view(F32), numba.float32)
float_of_half = emitted(strips.float_of_half, numba.float32)
float_of_bfloat = emitted(strips.float_of_bfloat, numba.float32)


@kernel
def tally_fingerprints(
    words: Array,
    starts: Array,
    lengths: Array,
    halves: Array,
    true_amax: Array,
    first_jobs: Array,
    job_casts: Array,
    extents: Array,
    casts: Array,
    values: Array,
    counts: Array,
    errors: Array,
    numels: Array,
) -> None:
    """Add up rounding errors. Fingerprint i has the jobs first_jobs[i] to first_jobs[i + 1]."""
    for i in range(len(starts)):
        length = lengths[i]
        gaps, own = words[starts[i] :][:length], words[starts[i] + length :][:length]
        x, patterns, pattern, numel = values[:length], values.view(np.int32), 0, 0
        for j in range(length):
            pattern += i64(gaps[j])
            patterns[j] = pattern
        for j in range(length):
            numel += i64(own[j])
            counts[j] = own[j]
        numels[i] = numel
        if halves[i]:
            for j in range(length):
                x[j] = float_of_half(patterns[j])
        else:
            for j in range(length):
                patterns[j] = i32(patterns[j] << 16)
        if true_amax[i] > 0:
            _restore_maximum(x, f32(true_amax[i]))
        for job in range(first_jobs[i], first_jobs[i + 1] if length else 0):
            cast = casts[job_casts[job] : job_casts[job] + 1]
            tally_distinct(x, counts, cast, extents[job], errors[job : job + 1])


@helper
def _restore_maximum(x: Array, amax: float) -> None:
    """Put back the true maximum, which a float32's fingerprint rounds. It may hold most energy."""
    bits = bits_of(amax)
    top = i32(((bits >> 16) | i32((bits & 0xFFFF) != 0)) << 16)
    for j in range(len(x)):
        own = bits_of(x[j])
        if i32(own & MAGNITUDE_BITS) == top:
            x[j] = from_bits(i32((own & ~MAGNITUDE_BITS) | bits))


@kernel
def unpack_fingerprints(
    words: Array,
    starts: Array,
    lengths: Array,
    halves: Array,
    divisors: Array,
    table: Array,
    codes: Array,
    counts: Array,
    edges: Array,
    numels: Array,
) -> None:
    """Append each fingerprint's patterns; or given a `table`, its magnitudes in coarse bins."""
    for i in range(len(starts)):
        length, at, pattern, numel = lengths[i], edges[i], 0, 0
        for j in range(length):
            pattern += i64(words[starts[i] + j])
            count = i64(words[starts[i] + length + j])
            numel += count
            if not len(table):
                codes[at], counts[at], at = pattern, count, at + 1
                continue
            value = abs(float_of_half(pattern) if halves[i] else float_of_bfloat(pattern))
            if value == 0:
                table[0] += count
            elif value < np.inf:
                scaled = f32(min(f64(value) / divisors[i], FLOAT32_MAX))
                table[1 + (bits_of(scaled) >> COARSE_SHIFT)] += count
        edges[i + 1], numels[i] = _drain(table, 0, len(table), codes, counts, at), numel


@kernel
def add_histograms(
    codes: Array,
    counts: Array,
    edges: Array,
    order: Array,
    groups: Array,
    table: Array,
    new_codes: Array,
    new_counts: Array,
    new_edges: Array,
) -> None:
    for group in range(len(groups) - 1):
        low, high = len(table), 0
        for row in order[groups[group] : groups[group + 1]]:
            for j in range(edges[row], edges[row + 1]):
                table[codes[j]] += counts[j]
            if edges[row + 1] > edges[row]:
                low = min(low, i64(codes[edges[row]]))
                high = max(high, i64(codes[edges[row + 1] - 1]) + 1)
        new_edges[group + 1] = _drain(table, low, high, new_codes, new_counts, new_edges[group])


@helper
def _drain(table: Array, low: int, high: int, codes: Array, counts: Array, at: int) -> int:
    for code in range(low, high):
        if table[code]:
            codes[at], counts[at], at = code, table[code], at + 1
            table[code] = 0
    return at


@kernel
def distances(
    left: tuple[Array, Array, Array, Array], right: tuple[Array, Array, Array, Array], found: Array
) -> None:
    """Find the largest gap between cumulative shares. A side is codes, counts, edges and rows."""
    for pair in range(len(found)):
        i, i_end = left[2][left[3][pair]], left[2][left[3][pair] + 1]
        j, j_end = right[2][right[3][pair]], right[2][right[3][pair] + 1]
        if i == i_end or j == j_end:
            found[pair] = f64((i == i_end) != (j == j_end))
            continue
        all_left, all_right = left[1][i:i_end].sum(), right[1][j:j_end].sum()
        below_left, below_right, largest = 0, 0, 0.0
        while i < i_end and j < j_end:
            code = min(left[0][i], right[0][j])
            if left[0][i] == code:
                below_left, i = below_left + left[1][i], i + 1
            if right[0][j] == code:
                below_right, j = below_right + right[1][j], j + 1
            largest = max(largest, abs(below_left / all_left - below_right / all_right))
        found[pair] = largest


@vector_kernel
def sweep_scales(
    values: Buffer, counts: Buffer, scales: Buffer, casts: Buffer, found: Buffer
) -> None:
    """Round positive finite magnitudes under each scale, and fill the `scaling._SUMS` columns."""
    cast, one = read_cast(casts, 0), splat(1, F32)
    for k in loop(scales.size):
        *sums, largest = (Variable(splat(0, F64)) for _ in range(8))
        for at in loop(0, values.size, LANES):
            x, n = (own.vector(at, values.size - at) for own in (values, counts))
            scaled = minimum(x * (1 / scales[k]), FLOAT32_MAX / 4).to(F32)
            element, back = round_values(scaled, Factors(one, one, one), cast, no_positions)
            y = back.to(F64) * scales[k]
            miss, is_small = abs(x - y), (y != 0) & (element < cast.min_normal)
            terms = miss * miss, miss, x * y, y * y, y == 0, element > cast.max_value, is_small
            for total, term in zip(sums, terms, strict=True):
                total.value += term.to(F64) * n
            largest.value = maximum(largest.value, miss)
        row = [*(total.value.reduce() for total in sums), largest.value.reduce(maximum)]
        for column, figure in enumerate(row):
            found[k * len(row) + column] = figure
