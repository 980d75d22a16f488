"""Rules of thumb that lower GEMMs in some order, until a share of the FLOPs is low."""

from collections.abc import Sequence

from numscope.analysis.precision.scores.gemms import Assignment, ScoredGemm


def lowered_in_order(gemms: Sequence[ScoredGemm], high: str, low: str, share: float) -> Assignment:
    left, assignment = share * sum(gemm.flops for gemm in gemms) * (1 - 1e-12), {}
    for gemm in gemms:
        assignment[gemm.key] = low if left > 0 else high
        left -= gemm.flops
    return assignment


def first_and_last(gemms: Sequence[ScoredGemm], high: str, low: str, share: float) -> Assignment:
    """Keep the first and the last blocks high, and whatever lies outside the blocks."""
    layers = [gemm.layer for gemm in gemms if gemm.layer is not None] or [0]
    middle = (min(layers) + max(layers)) / 2
    outward = sorted(
        gemms, key=lambda own: (own.layer is None, abs((own.layer or 0) - middle), own.layer)
    )
    return lowered_in_order(outward, high, low, share)
