"""What a layer's tensors show: NaN, overflow to inf, and figures past the user's thresholds."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numscope.analysis.precision.grading.results import Cause, Thresholds
from numscope.analysis.precision.overflow import Overflow, WorstTensor
from numscope.formats import RECIPES, Scaling
from numscope.formats.roles import role_named

MARGINAL, UNSAFE = 1, 2


class Finding(NamedTuple):
    # 0, MARGINAL or UNSAFE.
    level: int
    # Among findings of one level, the graver cause and then the larger size is the better reason.
    cause: Cause
    size: tuple[float, ...]
    figure: str
    reason: str
    # The tensor that it is about, if any was measured.
    row: Overflow | None = None
    worst: WorstTensor | None = None

    @property
    def rank(self) -> tuple[int, Cause, tuple[float, ...]]:
        return self.level, self.cause, self.size

    def concerns(self, gemm: str) -> bool:
        return self.row is not None and gemm in affected_gemms(self.row)


def affected_gemms(row: Overflow) -> Sequence[str]:
    """The GEMMs that a row is about. One scale for a whole tensor serves all that read it."""
    return [row.gemm] if row.gemm else role_named(str(row.role)).gemms


def operand_name(row: Overflow) -> str:
    return f"{row.role} ({row.gemm})" if row.gemm else str(row.role)


def loss_scale_advice(recipe: str) -> str:
    """What to add to a reason if the recipe loses small gradients for want of a scale."""
    if recipe in RECIPES and RECIPES[recipe].scaling is Scaling.NONE:
        return f"; {recipe} has no scale of its own, so these gradients need a loss scale"
    return ""


def tensor_findings(row: Overflow, thresholds: Thresholds) -> Iterator[Finding]:
    """Yield the row's lowest SQNR, and whatever else makes it marginal or unsafe."""
    sqnr, limits = row.lowest_sqnr_db, thresholds.sqnr_db or ()
    level = sum(sqnr.value < limit for limit in limits)
    against = f"under {limits[level - 1]:g}" if level else "the layer's lowest"
    figure = f"{sqnr.value:z.1f} dB" if sqnr.value < math.inf else "no error"
    words = f"SQNR {figure}, {against}" if sqnr.value < math.inf else "no error"
    if not math.isnan(sqnr.value):
        yield _finding(row, level, Cause.SQNR, (-sqnr.value,), figure, words, sqnr)

    shares = (
        (row.most_underflow_pct, thresholds.underflow_pct or (), "underflow", Cause.UNDERFLOW),
        (row.most_overflow_pct, thresholds.overflow_pct or (), "overflow", Cause.OVERFLOW),
    )
    for worst, limits, verb, cause in shares:
        if level := sum(worst.value > limit for limit in limits):
            words = f"{worst.value:.3g}% of values {verb}, over {limits[level - 1]:g}%"
            yield _finding(row, level, cause, (worst.value,), _share(worst, verb), words, worst)

    worst = row.most_overflow_pct
    if worst.value > 0 and row.recipe.partition(":")[0] in ("fp16", "bf16"):
        words = f"{worst.value:.3g}% of values overflow, which hardware turns into inf"
        figure = _share(worst, "overflow")
        yield _finding(row, UNSAFE, Cause.OVERFLOW_TO_INF, (worst.value,), figure, words, worst)
    worst = row.first_non_finite
    if worst.value > 0:
        # The earliest is the nearest to the cause.
        words, size = "it holds or gives NaN or inf", (-worst.step, -worst.tensor_id)
        yield _finding(row, UNSAFE, Cause.NON_FINITE, size, "NaN/inf", words, worst)


def _finding(
    row: Overflow,
    level: int,
    cause: Cause,
    size: tuple[float, ...],
    figure: str,
    words: str,
    worst: WorstTensor,
) -> Finding:
    too_small = level and cause <= Cause.SQNR and row.underflows and not row.overflows
    if too_small and role_named(str(row.role)).is_backward:
        words += loss_scale_advice(row.recipe)
    reason = f"{operand_name(row)} at step {worst.step}: {words}"
    return Finding(level, cause, size, figure, reason, row, worst)


def _share(worst: WorstTensor, verb: str) -> str:
    digits = f"{worst.value:.0f}" if worst.value >= 10 else f"{worst.value:.2g}"
    return f"{digits}% {verb.removesuffix('flow')}"
