"""The float64 vectors that kernels fill, and the records that they become.

In both vectors the leading slots merge by adding and the rest by taking the maximum, so minima
are held negated. Counts are exact up to 2^53.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numscope.schema.fingerprint import Encoding, Fingerprint
from numscope.schema.records import KERNEL_FIGURES, Summary

# Moments of a tensor. M2 to M4 are sums of powers of the distance from the mean.
ZEROS, NANS, INFS, FINITE, SUM, L1, SQUARES, M2, M3, M4, MAX, NEG_MIN, NEG_AMIN = range(13)
MOMENT_SUMS, MOMENT_SLOTS = 10, 13

# Errors of a cast: the figures that `QuantizationStats` declares, then the blocks and the scales.
_slot = list(KERNEL_FIGURES).index
UNDERFLOWS, OVERFLOWS = _slot("underflows"), _slot("overflows")
SUBNORMALS, POISONED = _slot("subnormals"), _slot("poisoned")
UNDERFLOW_ENERGY, OVERFLOW_ENERGY = _slot("underflow_energy"), _slot("overflow_energy")
ROUNDING_ENERGY, BIAS_ENERGY = _slot("rounding_energy"), _slot("bias_energy")
ZERO_BLOCKS, SCALE_MAX, NEG_SCALE_MIN, ERROR_SLOTS = (len(KERNEL_FIGURES) + i for i in range(4))
ERROR_SUMS = SCALE_MAX
# Its counts are declared together, and then its energies.
_COUNTS = list(KERNEL_FIGURES.values()).count(int)
_NO_PAIR = math.nan, math.nan

NO_MOMENTS = (0.0,) * MOMENT_SUMS + (-math.inf,) * (MOMENT_SLOTS - MOMENT_SUMS)
NO_ERRORS = (0.0,) * ERROR_SUMS + (-math.inf,) * (ERROR_SLOTS - ERROR_SUMS)


def unpack_fingerprint(encoding: Encoding, entries: NDArray[np.int64]) -> Fingerprint:
    """Unpack the entries that kernels write as count * 2^16 + pattern."""
    return Fingerprint(encoding, entries.astype(np.uint16), entries >> 16)


def to_summary(
    moments: Sequence[float], dtype: str, shape: tuple[int, ...], fingerprint: Fingerprint
) -> Summary:
    zeros, nans, infs, count, total, l1, squares, m2, m3, m4, high, neg_low, neg_amin = moments
    low = -neg_low
    # Rounding in the mean would give a constant tensor a spread.
    variance = m2 / count if high > low else 0.0
    minimum = maximum = amax = mean = std = rms = skewness = kurtosis = None
    if count:
        minimum, maximum, amax, mean = low, high, max(abs(low), abs(high)), total / count
        std, rms = math.sqrt(variance), math.sqrt(squares / count)
    if 0 < variance * variance < math.inf:
        skewness, kurtosis = m3 / count / variance**1.5, m4 / count / variance**2
    amin, l2 = -neg_amin if count > zeros else None, math.sqrt(squares)
    return Summary(
        dtype, shape, math.prod(shape), int(zeros), int(nans), int(infs), minimum, maximum, amax,
        amin, mean, std, rms, l1, l2, skewness, kurtosis, fingerprint=fingerprint,
    )  # fmt: skip


class Use(NamedTuple):
    """Where the figures of one `QuantizationStats` come from."""

    # Which row of errors is its own, and which moments are those of the values that it rounds.
    errors: int
    moments: int
    is_scaled: bool


def pack_errors(
    uses: Iterable[tuple[Use, int | None]],
    errors: list[list[float]],
    moments: list[list[float]],
    exact: bool,
) -> bytes:
    """Return the figures of `PackedErrors`. Each use comes with its number of blocks."""
    figures: list[float] = []
    for (row, source, is_scaled), blocks in uses:
        own, sums = errors[row], moments[source]
        figures += sums[FINITE] + sums[NANS] + sums[INFS], sums[FINITE] - sums[ZEROS]
        figures += own[:_COUNTS]
        energy = own[UNDERFLOW_ENERGY] + own[OVERFLOW_ENERGY] + own[ROUNDING_ENERGY]
        figures += sums[SQUARES], energy
        figures += own[_COUNTS:ZERO_BLOCKS]
        figures += _NO_PAIR if blocks is None else (blocks, own[ZERO_BLOCKS])
        has_scales = is_scaled and math.isfinite(own[SCALE_MAX])
        figures += (-own[NEG_SCALE_MIN], own[SCALE_MAX]) if has_scales else _NO_PAIR
        figures.append(exact)
    return struct.pack(f"{len(figures)}d", *figures)
