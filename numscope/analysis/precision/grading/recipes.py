"""The verdict on a recipe as a whole, and through it on each layer."""

import math
from dataclasses import dataclass

import numpy as np

from numscope.analysis.precision.columns import sums
from numscope.analysis.precision.grading.evidence import Layers
from numscope.analysis.precision.grading.keep_high import joint_effect, round_what_fits
from numscope.analysis.precision.grading.layers import LayerVerdicts
from numscope.analysis.precision.grading.results import (
    GRADES,
    Cause,
    RecipeVerdict,
    VerdictList,
    count_text,
    layer_name,
    percent_text,
    ratio_text,
    unweighted_text,
)
from numscope.analysis.precision.grading.roll_up import roll_up_worst
from numscope.analysis.precision.layer_errors import mean_gain
from numscope.analysis.precision.scores.effect import UNSAFE_LIMIT, Effect
from numscope.formats.roles import RoleKind, role_named
from numscope.schema.naming import in_sentence


@dataclass(frozen=True)
class Judged:
    whole: RecipeVerdict
    evidence: Layers
    # In order of execution.
    layers: VerdictList
    # Those of `keep_high` that must stay high whatever their damage.
    faulty: VerdictList
    # The layers that keep the whole from being known.
    unknown: VerdictList


def judge_recipe(layers: Layers) -> Judged:
    """Grade the layers together and one by one, so that rounding all the safe ones is safe."""
    evidence, scores, table = layers.evidence, layers.scores, layers.evidence.scores.gemms
    every = layers.gets_verdict[evidence.gemm_modules]
    # Attention's products make up the whole only if a filter has left nothing else.
    gemms = linear if (linear := every & table["is_linear"]).any() else every
    # A fault is a NaN, an overflow to inf, a lost gradient or a threshold that is crossed.
    faults = layers.gets_verdict & (layers.is_troubled | evidence.with_gemm(scores["lost"] > 0))
    kept, high = _choose_high(layers, gemms, every, faults)
    graded = LayerVerdicts(layers, high)
    verdicts = VerdictList(
        graded.cells[layers.gets_verdict],
        evidence.modules,
        [layers.recipe],
        lambda module, _: graded.verdict(module),
    )
    ranked = verdicts.ranked()
    cells, modules = ranked.cells, ranked.cells["module"]
    faulty, counted = ranked.where(faults[modules]), layers.is_linear | evidence.with_gemm(gemms)
    lacking = ranked.where(counted[modules] & ((cells["seen"] < 0) | ~cells["complete"]))

    own, flops = scores[gemms], table["flops"][gemms]
    effect = joint_effect(own) if own["has_effect"].any() else None
    level = int((faulty.cells if effect else cells)["seen"].max(initial=-1))
    if effect and (effect.grade != "safe" or any(own["has_effect"] > table["is_unscored"][gemms])):
        level = max(level, GRADES.index(effect.grade))
    seen, has_damage = GRADES[level] if level >= 0 else None, bool(own["has_damage"].any())
    keep_high = tuple(ranked.where(kept[modules]).names)
    kept_flops = flops[kept[evidence.gemm_modules[gemms]]].sum()
    estimated = bool(np.any(own["has_damage"] & ~table["exact"][gemms]))

    reasons = [_effect_reason(effect, estimated, bool(lacking))] if effect else []
    reasons += _source_reason(layers, gemms) if effect and effect.grade != "safe" else []
    reasons += _examples(faulty, "must stay high whatever the gradient error")
    incomplete = lacking.where(~lacking.cells["complete"])
    reasons += _examples(incomplete, "could not be judged in full")
    others = ranked.where(~kept[modules] & (cells["seen"] > 0))
    reasons += _examples(others, "cannot also have attention's own products rounded")
    if effect is None:
        reasons.append(_no_scores_reason(verdicts, bool(evidence.thresholds), has_damage))
    whole = RecipeVerdict(
        recipe=layers.recipe,
        verdict=seen if seen and (seen == "unsafe" or not lacking) else "unknown",
        reason=" ".join(reasons),
        seen=seen,
        gradient_error=math.sqrt(own["damage"].sum()) if has_damage else None,
        noise_ratio=effect.size if effect else None,
        bias_share=_bias_share(effect) if effect else None,
        complete=bool(verdicts) and not incomplete,
        estimated=estimated,
        keep_high=keep_high,
        keep_high_share=float(kept_flops / flops.sum()) if effect and flops.any() else None,
        keep_high_groups=roll_up_worst(keep_high),
        gain=_gain(layers),
    )
    return Judged(whole, layers, verdicts, faulty, lacking)


def _gain(layers: Layers) -> float | None:
    """Average the gain over the operands of the layers that get a verdict."""
    operands = layers.evidence.errors.operands
    is_read = np.array([role_named(own.role).kind is RoleKind.OPERAND for own in operands], bool)
    return mean_gain(
        layers.rows[is_read[layers.rows["operand"]] & layers.gets_verdict[layers.row_modules]]
    )


def _choose_high(
    layers: Layers, whole: np.ndarray, every: np.ndarray, faults: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Choose the layers that stay high, and then the GEMMs that cannot join the rounded rest."""
    evidence, modules = layers.evidence, layers.evidence.gemm_modules
    effects = np.where(layers.scores["has_effect"], layers.scores["most"], 0)
    flops, kept, high = evidence.scores.gemms["flops"], faults.copy(), np.zeros_like(every)
    free = evidence.with_gemm(whole) & ~faults
    of_layers = (sums(modules[whole], own[whole], len(free))[free] for own in (effects, flops))
    kept[free], rounded = round_what_fits(next(of_layers), next(of_layers), 0.0)
    rest = evidence.gemm_order[(every & (kept[modules] | ~whole))[evidence.gemm_order]]
    high[rest] = round_what_fits(effects[rest], flops[rest], rounded)[0]
    return kept, high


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
    if bias and effect.grade == "marginal" and effect.size > UNSAFE_LIMIT:
        bias += ", whose harm is uncertain"
    worst = "" if partial else f"at worst {ratio_text(math.sqrt(effect.most))}"
    margin = "; ".join(filter(None, [worst, unweighted_text(effect)]))
    return (
        f"{'An estimated' if estimated else 'A'} gradient error of {'at least ' * partial}"
        f"{percent_text(effect.gradient_error)}, which is {ratio_text(effect.size)} the batch's "
        f"own noise{f' ({margin})' * bool(margin)}{bias}."
    )


def _source_reason(layers: Layers, gemms: np.ndarray) -> list[str]:
    evidence = layers.evidence
    modules = evidence.gemm_modules[gemms]
    damages = sums(modules, layers.scores["damage"][gemms], len(evidence.modules))
    worst, whole = int(damages.argmax()), float(damages.sum())
    if modules.min() == modules.max() or not whole:
        return []
    share = f", {percent_text(damages[worst] / whole)}," if math.isfinite(whole) else ""
    return [f"The most damage{share} is in {in_sentence(evidence.modules[worst])}."]


def _examples(verdicts: VerdictList, words: str) -> list[str]:
    if not verdicts:
        return []
    first = verdicts[0]
    if first.severity.cause is Cause.NON_FINITE:
        words = "met NaN or inf, or another fault"
    reason = first.reason.rstrip(".")
    count = count_text(len(verdicts), "layer")
    return [f"{count} {words}. In {in_sentence(first.module, layer_name(''))}, {reason}."]


def _no_scores_reason(verdicts: VerdictList, has_thresholds: bool, has_damage: bool) -> str:
    if not verdicts:
        return "It was not measured on anything that is covered."
    lack = "Its scores cannot be weighed against the batch's noise" if has_damage else ""
    decided = "so only your thresholds judge it" if has_thresholds else "so its effect is unknown"
    return f"{lack or 'It has no scores'}, {decided}."
