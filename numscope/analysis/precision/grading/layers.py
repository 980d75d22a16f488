"""The verdict on one layer, and on each of its GEMMs."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from numscope.analysis.precision.grading.evidence import Layer, Unseen
from numscope.analysis.precision.grading.findings import (
    MARGINAL,
    UNSAFE,
    Finding,
    loss_scale_advice,
)
from numscope.analysis.precision.grading.keep_high import joint_effect
from numscope.analysis.precision.grading.results import (
    BADNESS,
    GRADES,
    Cause,
    GemmVerdict,
    Grade,
    Severity,
    Verdict,
    percent_text,
    ratio_text,
    with_severity,
)
from numscope.analysis.precision.scores.gemms import GEMMS, GemmKey, ScoredGemm

_DAMAGE_WORDS = ("", "; too much beside the other layers", "; too much even on its own")


class _Decision(NamedTuple):
    grade: Grade
    figure: str
    reason: str
    seen: Grade | None


def judge_layer(layer: Layer, recipe: str, high: Container[GemmKey], by_figures: bool) -> Verdict:
    """Grade a layer. `high` are the GEMMs that do not fit into what can be rounded safely.

    With `by_figures`, tensors that are within the thresholds are enough to call it safe.
    """
    gemms, deciding = [], []
    for name in GEMMS:
        own = [gemm for gemm in layer.gemms if gemm.key.gemm == name]
        tensor = next((finding for finding in layer.findings if finding.concerns(name)), None)
        doubt = next((doubt for doubt in layer.doubts if name in doubt.gemms), None)
        # Scores show which GEMMs ran. A frozen weight has no wgrad, though its operands exist.
        if own or doubt or (tensor and (tensor.level or not layer.gemms)):
            finding = _gravest([tensor, _score_finding(own, recipe, high, tensor)])
            grade, figure, reason, _ = _decide(finding, doubt, by_figures)
            worst = finding and finding.worst
            tensor_id, step = (worst.tensor_id, worst.step) if worst else (None, None)
            damage = _damage(own, recipe)
            gemms.append(GemmVerdict(name, grade, reason, tensor_id, step, figure, damage))
            deciding.append(tensor)
    damages = [gemm.damage or 0.0 for gemm in gemms]
    most = damages.index(max(damages)) if any(damages) else None
    tensor = next(iter(layer.findings), None)
    shown, mostly = (tensor, "") if most is None else (deciding[most], gemms[most].gemm)
    first = _gravest([tensor, _score_finding(layer.gemms, recipe, high, shown, mostly)])
    decision = _decide(first, next(iter(layer.doubts), None), by_figures)
    row, worst = (first.row, first.worst) if first else (None, None)
    counted = [own for own in layer.rows if own.tensors]
    verdict = Verdict(
        module=layer.module,
        recipe=recipe,
        verdict=decision.grade,
        reason=decision.reason,
        figure=decision.figure,
        seen=decision.seen,
        tensor_id=worst.tensor_id if worst else None,
        step=worst.step if worst else None,
        role=row.role if row else None,
        gemm=row.gemm if row else None,
        sqnr_db=lowest(own.lowest_sqnr_db.value for own in counted),
        underflow_pct=max((own.most_underflow_pct.value for own in counted), default=math.nan),
        overflow_pct=max((own.most_overflow_pct.value for own in counted), default=math.nan),
        exact=all(own.exact for own in layer.rows),
        complete=not layer.doubts,
        damage=_damage(layer.gemms, recipe),
        estimated=any(recipe in gemm.damage and not gemm.exact for gemm in layer.gemms),
        gemms=tuple(gemms),
    )
    return with_severity(verdict, _severity(verdict, first))


def lowest(figures: Iterable[float]) -> float:
    """Return the least figure that is not NaN. With a NaN, `min` would depend on the order."""
    return min((figure for figure in figures if not math.isnan(figure)), default=math.nan)


def _damage(gemms: Sequence[ScoredGemm], recipe: str) -> float | None:
    known = [gemm.damage[recipe] for gemm in gemms if recipe in gemm.damage]
    return sum(known) if known else None


def _gravest(findings: Iterable[Finding | None]) -> Finding | None:
    return max(filter(None, findings), key=lambda finding: finding.rank, default=None)


def _score_finding(
    gemms: Sequence[ScoredGemm],
    recipe: str,
    high: Container[GemmKey],
    shown: Finding | None,
    mostly: str = "",
) -> Finding | None:
    """What the scores say of rounding these GEMMs alone. It points to the tensor of `shown`."""
    place = (shown.row, shown.worst) if shown else (None, None)
    if losses := [(*gemm.lost[recipe], gemm.key.gemm) for gemm in gemms if recipe in gemm.lost]:
        step, share, gemm = max(losses, key=lambda loss: loss[1])
        words = (
            f"{gemm} at step {step}: rounding flushes {percent_text(share)} of the layer's own "
            f"gradient to zero{loss_scale_advice(recipe)}"
        )
        return Finding(UNSAFE, Cause.LOST_GRADIENT, (share,), "lost", words, *place)
    if not any(recipe in gemm.effects for gemm in gemms):
        return None
    effect = joint_effect(gemms, recipe)
    level = UNSAFE if effect.grade == "unsafe" else MARGINAL * any(g.key in high for g in gemms)
    figure, estimated = percent_text(effect.gradient_error), not all(g.exact for g in gemms)
    why = _DAMAGE_WORDS[level]
    if level == MARGINAL and any(gemm.unknown_loss for gemm in gemms):
        why = "; under this loss it may be far more"
    elif level == MARGINAL and any(gemm.switches_gradients for gemm in gemms):
        why = "; with ReLUs it may be far more"
    words = (
        f"{'an estimated' if estimated else 'a'} gradient error of {figure}, "
        f"{ratio_text(effect.size)} the batch's noise"
        f"{f', most from {mostly}' * bool(mostly)}{why}"
    )
    return Finding(level, Cause.DAMAGE, (effect.damage,), figure, words, *place)


def _decide(finding: Finding | None, doubt: Unseen | None, by_figures: bool) -> _Decision:
    """Choose the grade, its figure and its reason. What was not seen cannot make unsafe better."""
    graded = finding and (by_figures or finding.cause >= Cause.DAMAGE or finding.level)
    seen = GRADES[finding.level] if finding and graded else None
    if finding and seen and (doubt is None or seen == "unsafe"):
        return _Decision(seen, finding.figure, finding.reason, seen)
    if finding and doubt is None:
        words = f"{finding.reason}; without a score its effect is unknown"
        return _Decision("unknown", finding.figure, words, None)
    doubt = doubt or Unseen((), "not measured", "none of its tensors has a figure")
    return _Decision("unknown", doubt.figure, doubt.words, seen)


def _severity(verdict: Verdict, first: Finding | None) -> Severity:
    badness = BADNESS[verdict.verdict]
    by_scores = first is None or first.cause in (Cause.DAMAGE, Cause.LOST_GRADIENT)
    if verdict.damage is not None and by_scores:
        return Severity(badness, Cause.DAMAGE, verdict.damage)
    if first and verdict.verdict != "unknown":
        return Severity(badness, first.cause, first.size[0])
    # Having no SQNR at all is the worst, and NaN would leave the order undefined.
    size = math.inf if math.isnan(verdict.sqnr_db) else -verdict.sqnr_db
    return Severity(badness, Cause.SQNR, size)
