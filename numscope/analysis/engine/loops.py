"""Compiled loops over fingerprints. They round with the very kernels that capture uses."""

from typing import Any

import numpy as np

from numscope.kernels.cpu.elements import round_strip
from numscope.kernels.cpu.jit import Array, add, bits_of, f32, f64, from_bits, helper, i32, kernel
from numscope.kernels.cpu.strips import (
    ELEMENTS,
    INF_BITS,
    INPUT,
    MAGNITUDE_BITS,
    OUTPUT,
    STRIP,
    float_of_bfloat,
    float_of_half,
)
from numscope.kernels.cpu.sweep import tally_weighted

# A coarse bin is a magnitude's exponent and two mantissa bits. Zero has bin 0 to itself.
COARSE_SHIFT = 21
COARSE_BINS = 1 + (INF_BITS >> COARSE_SHIFT)
i64: Any = np.int64
_FLOAT32_MAX = float(np.finfo(np.float32).max)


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
    strips: Array,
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
            tally_weighted(x, counts, counts, cast, extents[job], strips, errors[job : job + 1])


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
                scaled = f32(min(f64(value) / divisors[i], _FLOAT32_MAX))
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


@kernel
def sweep_scales(
    values: Array,
    counts: Array,
    scales: Array,
    casts: Array,
    ones: Array,
    strips: Array,
    found: Array,
) -> None:
    """Round positive finite magnitudes under each scale, and fill the `scaling._SUMS` columns."""
    cast, scaled, elements, back = casts[0], strips[INPUT], strips[ELEMENTS], strips[OUTPUT]
    for k in range(len(scales)):
        scale, inverse = scales[k], 1 / scales[k]
        for start in range(0, len(values), STRIP):
            x, n = values[start : start + STRIP], counts[start : start + STRIP]
            for j in range(len(x)):
                scaled[j] = f32(min(x[j] * inverse, _FLOAT32_MAX / 4))
            round_strip(scaled[: len(x)], (ones, ones, ones), cast, 0, strips)
            squared = absolute = product = energy = under = over = small = largest = 0.0
            for j in range(len(x)):
                y = f64(back[j]) * scale
                miss = abs(x[j] - y)
                squared, absolute = add(squared, miss * miss * n[j]), add(absolute, miss * n[j])
                product, energy = add(product, x[j] * y * n[j]), add(energy, y * y * n[j])
                under = add(under, n[j] if y == 0 else 0.0)
                over = add(over, n[j] if elements[j] > cast.max_value else 0.0)
                small = add(small, n[j] if (y != 0) & (elements[j] < cast.min_normal) else 0.0)
            for j in range(len(x)):
                largest = max(largest, abs(x[j] - f64(back[j]) * scale))
            for column, total in enumerate(
                (squared, absolute, product, energy, under, over, small)
            ):
                found[k, column] += total
            found[k, 7] = max(found[k, 7], largest)
