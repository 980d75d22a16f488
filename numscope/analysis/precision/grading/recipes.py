"""The verdict on a recipe as a whole, and through it on each layer."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from numscope.analysis.precision.grading.evidence import Layer, is_linear
from numscope.analysis.precision.grading.keep_high import joint_effect, round_what_fits
from numscope.analysis.precision.grading.layers import judge_layer
from numscope.analysis.precision.grading.results import (
    GRADES,
    Cause,
    RecipeVerdict,
    Verdict,
    count_text,
    layer_name,
    percent_text,
    ratio_text,
)
from numscope.analysis.precision.grading.roll_up import roll_up_worst
from numscope.analysis.precision.scores.effect import Effect
from numscope.analysis.precision.scores.gemms import GemmKey, ScoredGemm


@dataclass(frozen=True)
class Judged:
    whole: RecipeVerdict
    # In the order in which they were given.
    layers: list[Verdict]
    # Those of `keep_high` that must stay high whatever their damage.
    faulty: list[Verdict]
    # The layers that keep the whole from being known.
    unknown: list[Verdict]


def judge_recipe(recipe: str, layers: Sequence[Layer], has_thresholds: bool = False) -> Judged:
    """Grade the layers together and one by one, so that rounding all the safe ones is safe."""
    every = [gemm for layer in layers for gemm in layer.gemms]
    # Attention's products make up the whole only if a filter has left nothing else.
    gemms = list(filter(is_linear, every)) or every
    scored = any(recipe in gemm.effects for gemm in gemms)
    faults = {layer.module for layer in layers if _has_fault(layer, recipe)}
    kept, high = _choose_high(recipe, gemms, every, faults)
    verdicts = [judge_layer(layer, recipe, high, has_thresholds) for layer in layers]
    ranked = sorted(verdicts, key=lambda verdict: verdict.severity, reverse=True)
    faulty = [verdict for verdict in ranked if verdict.module in faults]
    counted = {layer.module for layer in layers if layer.linear} | {g.key.module for g in gemms}
    lacking = [v for v in ranked if v.module in counted and (v.seen is None or not v.complete)]

    effect = joint_effect(gemms, recipe) if scored else None
    grades = [verdict.seen for verdict in faulty]
    if effect is None:
        grades += [verdict.seen for verdict in verdicts]
    elif effect.grade != "safe" or any(recipe in g.effects and not g.unscored for g in gemms):
        grades.append(effect.grade)
    seen = next((grade for grade in reversed(GRADES) if grade in grades), None)
    damages = [gemm.damage[recipe] for gemm in gemms if recipe in gemm.damage]
    keep_high = tuple(verdict.module for verdict in ranked if verdict.module in kept)
    flops = sum(gemm.flops for gemm in gemms)
    kept_flops = sum(gemm.flops for gemm in gemms if gemm.key.module in kept)
    estimated = any(recipe in gemm.damage and not gemm.exact for gemm in gemms)

    reasons = [_effect_reason(effect, estimated, bool(lacking))] if effect else []
    reasons += _source_reason(gemms, recipe) if effect and effect.grade != "safe" else []
    reasons += _examples(faulty, "must stay high whatever the gradient error")
    reasons += _examples([v for v in lacking if not v.complete], "could not be judged in full")
    others = [v for v in ranked if v.module not in kept and v.seen in ("marginal", "unsafe")]
    reasons += _examples(others, "cannot also have attention's own products rounded")
    if effect is None:
        reasons.append(_no_scores_reason(verdicts, has_thresholds, bool(damages)))
    whole = RecipeVerdict(
        recipe=recipe,
        verdict=seen if seen and (seen == "unsafe" or not lacking) else "unknown",
        reason=" ".join(reasons),
        seen=seen,
        gradient_error=math.sqrt(sum(damages)) if damages else None,
        noise_ratio=effect.size if effect else None,
        bias_share=_bias_share(effect) if effect else None,
        complete=bool(verdicts) and all(verdict.complete for verdict in lacking),
        estimated=estimated,
        keep_high=keep_high,
        keep_high_share=kept_flops / flops if scored and flops else None,
        keep_high_groups=roll_up_worst(keep_high),
    )
    return Judged(whole, verdicts, faulty, lacking)


def _has_fault(layer: Layer, recipe: str) -> bool:
    """Whether it has a NaN, overflows to inf, loses its gradient or crosses a threshold."""
    crossed = any(finding.level for finding in layer.findings[:1])
    return crossed or any(recipe in gemm.lost for gemm in layer.gemms)


def _choose_high(
    recipe: str, whole: Sequence[ScoredGemm], every: Sequence[ScoredGemm], faults: set[str]
) -> tuple[set[str], set[GemmKey]]:
    """Choose the layers that stay high, and then the GEMMs that cannot join the rounded rest."""
    candidates = collections.defaultdict(list)
    for gemm in whole:
        if gemm.key.module not in faults:
            candidates[gemm.key.module].append(gemm)
    kept, rounded = round_what_fits(candidates, recipe, Effect())
    low = {gemm.key for module, own in candidates.items() if module not in kept for gemm in own}
    rest = {gemm.key: [gemm] for gemm in every if gemm.key not in low}
    return kept | faults, round_what_fits(rest, recipe, rounded)[0]


def _bias_share(effect: Effect) -> float | None:
    """The share of the graded figure's square that is bias, which is weighed more than noise."""
    weighed = effect.weighed
    if not math.isfinite(weighed):
        return None
    return 1 - effect.noise / weighed if effect.bias else 0.0


def _effect_reason(effect: Effect, estimated: bool, partial: bool) -> str:
    if not math.isfinite(effect.damage):
        return "Rounding gives NaN or inf in the gradients."
    share = _bias_share(effect)
    bias = f", with {percent_text(share)} of it bias" if share and share >= 0.01 else ""
    least, most = (ratio_text(math.sqrt(bound)) for bound in (effect.least, effect.most))
    margin = f" ({least} to {most} if the scores are off)" * (least != most and not partial)
    return (
        f"{'An estimated' if estimated else 'A'} gradient error of {'at least ' * partial}"
        f"{percent_text(effect.gradient_error)}, which is {ratio_text(effect.size)} the batch's "
        f"own noise{margin}{bias}."
    )


def _source_reason(gemms: Sequence[ScoredGemm], recipe: str) -> list[str]:
    damages: dict[str, float] = {}
    for gemm in gemms:
        damages[gemm.key.module] = damages.get(gemm.key.module, 0.0) + gemm.damage.get(recipe, 0.0)
    module, whole = max(damages, key=damages.__getitem__), sum(damages.values())
    if len(damages) == 1 or not whole:
        return []
    share = f", {percent_text(damages[module] / whole)} of it" if math.isfinite(whole) else ""
    return [f"{layer_name(module)} does the most damage{share}."]


def _examples(verdicts: Sequence[Verdict], words: str) -> list[str]:
    if not verdicts:
        return []
    first = verdicts[0]
    if first.severity.cause is Cause.NON_FINITE:
        words = "met NaN or inf, or another fault"
    reason = first.reason.rstrip(".")
    count = count_text(len(verdicts), "layer")
    return [f"{count} {words}. In {layer_name(first.module)}, {reason}."]


def _no_scores_reason(verdicts: Sequence[Verdict], has_thresholds: bool, has_damage: bool) -> str:
    if not verdicts:
        return "It was not measured on anything that is covered."
    lack = "Its scores cannot be weighed against the batch's noise" if has_damage else ""
    decided = "so only your thresholds judge it" if has_thresholds else "so its effect is unknown"
    return f"{lack or 'It has no scores'}, {decided}."
