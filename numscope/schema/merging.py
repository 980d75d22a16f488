"""The records of two tensors as the record of both. Counts and energies add; ratios never do."""

import dataclasses
import math

from numscope.schema.columns import merge_figures
from numscope.schema.records import QuantizationStats, Summary


def merge_summaries(a: Summary, b: Summary) -> Summary:
    pieces = [(s.numel - s.nans - s.infs, s.mean, s) for s in (a, b) if s.mean is not None]
    count = sum(n for n, _, _ in pieces)
    mean = sum(n * own for n, own, _ in pieces) / count if count else 0.0
    m2 = m3 = m4 = 0.0
    # Moments are moved to the common mean. Sums of raw powers would cancel when it is large.
    for n, own, piece in pieces:
        d, std = own - mean, piece.std or 0.0
        variance = std * std
        third = (piece.skewness or 0.0) * variance * std
        fourth = (piece.kurtosis or 0.0) * variance * variance
        m2 += n / count * (variance + d * d)
        m3 += n / count * (third + d * (3 * variance + d * d))
        m4 += n / count * (fourth + d * (4 * third + d * (6 * variance + d * d)))
    figures = merge_figures(a, b)
    if figures["min"] == figures["max"]:
        m2 = 0.0
    has_shape = 0 < m2 * m2 < math.inf
    l2 = math.hypot(a.l2, b.l2)
    return Summary(
        dtype=a.dtype,
        shape=_stacked(a.shape, b.shape),
        mean=mean if count else None,
        std=math.sqrt(m2) if count else None,
        rms=l2 / math.sqrt(count) if count else None,
        **figures,
        l2=l2,
        skewness=m3 / m2**1.5 if has_shape else None,
        kurtosis=m4 / m2**2 if has_shape else None,
        fingerprint=a.fingerprint + b.fingerprint,
    )


def merge_errors(a: QuantizationStats, b: QuantizationStats) -> QuantizationStats:
    return dataclasses.replace(a, **merge_figures(a, b))


def _stacked(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of both together, with as many of the last dimensions as they share."""
    if a and b and a[1:] == b[1:]:
        return (a[0] + b[0], *a[1:])
    if a and b and a[-1] == b[-1]:
        return (math.prod(a[:-1]) + math.prod(b[:-1]), a[-1])
    return (math.prod(a) + math.prod(b),)
