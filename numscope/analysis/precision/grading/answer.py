"""The answer in sentences: which recipes are safe, and how sure that is."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from numscope.analysis.engine import Scope
from numscope.analysis.engine.non_finite import NonFinite
from numscope.analysis.precision.grading.evidence import Evidence
from numscope.analysis.precision.grading.findings import WHOLE
from numscope.analysis.precision.grading.keep_high import joint_effect
from numscope.analysis.precision.grading.recipes import Judged
from numscope.analysis.precision.grading.results import (
    Cause,
    RecipeVerdict,
    Verdict,
    count_text,
    layer_name,
    percent_text,
    ratio_text,
)
from numscope.analysis.precision.grading.roll_up import idle_text, roll_up_worst
from numscope.analysis.precision.scores.effect import LIMIT, UNSAFE_LIMIT
from numscope.analysis.precision.scores.idle import covered_idle_layers
from numscope.schema.naming import in_sentence

BASELINE = "bf16"
# A recipe that needs more of the FLOPs high saves too little to be offered.
MOST_KEPT_HIGH = 0.8
# More recipes than this that are safe in part share one sentence.
SPELLED_OUT = 3
# A run whose scores all come before this step has hardly begun.
EARLY = 50
_SWITCHES = "Some layers seem to follow a ReLU, where rounding switches gradients on and off. "
_SWITCHES_PROBED = (
    "Under a cross-entropy, their damage counts a quarter against the batch's noise. Under another "
    "loss it counts in full and may be far too high, so confirm unsafe with a trial."
)
_SWITCHES_ESTIMATED = (
    "Estimates leave those out, so small errors may be several times larger. Safe allows for their "
    "harm, and a probe counts them."
)


def first_non_finite(judged: Sequence[Judged]) -> Verdict | None:
    """The verdict on the earliest captured tensor with a NaN or an inf."""
    found: list[Verdict] = []
    for own in judged:
        # The size of such a verdict is its step, negated.
        cells = own.faulty.cells
        broken = cells["cause"] == Cause.NON_FINITE
        found += own.faulty.where(
            broken & (cells["size"] == cells["size"][broken].max(initial=-np.inf))
        )
    return min(found, key=lambda verdict: (verdict.step, verdict.tensor_id), default=None)


def is_safe_in_part(judged: Judged) -> bool:
    """Whether keeping some layers high is known to make the rest safe, and leaves a saving."""
    whole = judged.whole
    share = whole.keep_high_share
    worth_it = share is not None and share <= MOST_KEPT_HIGH
    # A NaN that the run itself had is not cured by any choice of precision.
    return bool(whole.keep_high) and worth_it and whole.complete and not first_non_finite([judged])


def headline(
    judged: Sequence[Judged], non_finite: NonFinite | None, doubts: bool, faults: Sequence[str]
) -> list[str]:
    """Say the run's own `faults`, then which recipes are safe, safe in part, unsafe and unknown."""
    sentences = [f"The run met NaN or inf. {non_finite.message}"] if non_finite else []
    if not non_finite and (broken := first_non_finite(judged)):
        place = f"the {broken.role} of {_named(broken.module)} on step {broken.step}"
        sentences.append(f"The run met NaN or inf, first seen in {place}.")
    sentences += faults
    groups: dict[tuple[int, str], list[str]] = collections.defaultdict(list)
    in_part = []
    for own in judged:
        if is_safe_in_part(own):
            in_part.append(own.whole)
        else:
            groups[_predicate(own)].append(own.whole.recipe)
    said = [
        (order, f"{listed(names)} {'is' if len(names) == 1 else 'are'} {words}.")
        for (order, words), names in groups.items()
    ]
    said += [(1, sentence) for sentence in _conditions(in_part)]
    sentences += [sentence for _, sentence in sorted(said, key=lambda pair: pair[0])]
    if not judged:
        sentences.append("No recipe was measured.")
    if doubts and not any(own.unknown for own in judged):
        sentences.append("Part of the run may not be stored.")
    return sentences


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _predicate(judged: Judged) -> tuple[int, str]:
    """What is said of a recipe after "is", and where among the sentences that comes."""
    whole, scored = judged.whole, judged.whole.noise_ratio is not None
    by = "" if scored or first_non_finite([judged]) else " by the rounding figures"
    if whole.verdict == "safe":
        return 0, "safe" if scored else "within your thresholds"
    if whole.verdict == "marginal":
        return 2, "marginal: only a trial can tell" if scored else "marginal by your thresholds"
    if whole.verdict == "unsafe":
        return 3, "unsafe" + by
    if not judged.layers:
        return 5, "unknown: nothing that is covered was measured"
    if not scored and judged.unknown.cells["complete"].any():
        return 5, "unknown: without scores, the effect of rounding is not known"
    lacking = f"{len(judged.unknown):,} of {count_text(len(judged.layers), 'layer')}"
    rest = f". What was seen is {whole.seen}" if whole.seen else ""
    return 4, f"unknown: {lacking} could not be judged in full{rest}"


def _conditions(recipes: list[RecipeVerdict]) -> list[str]:
    recipes = sorted(recipes, key=lambda whole: whole.keep_high_share or 0.0)
    shares = [percent_text(whole.keep_high_share or 0.0) for whole in recipes]
    if len(recipes) > SPELLED_OUT:
        each = [f"{whole.recipe} ({share})" for whole, share in zip(recipes, shares, strict=True)]
        return [f"With a share of the FLOPs kept high, these are safe: {listed(each)}."]
    return [
        f"{whole.recipe} is safe if {_named(whole.keep_high[0])}, {share} of the FLOPs, stays high."
        if len(whole.keep_high) == 1
        else f"{whole.recipe} is safe if these {len(whole.keep_high):,} layers, {share} of the "
        "FLOPs, stay high."
        for whole, share in zip(recipes, shares, strict=True)
    ]


def _named(module: str) -> str:
    return in_sentence(module, layer_name(""))


def basis(scope: Scope, judged: Sequence[Judged], evidence: Evidence) -> Iterator[str]:
    """Say what the answer rests on, and what it leaves out."""
    gemms, thresholds = evidence.scores.gemms, evidence.thresholds
    scored = [own.whole for own in judged if own.whole.noise_ratio is not None]
    if scored:
        steps = _steps_text(evidence.steps.scored)
        if any(whole.estimated for whole in scored):
            probed = scope.run.config.get("probe")
            how = "as the probe did not reach every score," if probed else "made without a probe"
            yield f"The errors are estimates, {how} on {steps}."
        else:
            yield f"The errors are from probed scores, on {steps}."
        if len(probed_switches := gemms["exact"][gemms["switches_gradients"]]):
            yield _SWITCHES + (_SWITCHES_PROBED if probed_switches.all() else _SWITCHES_ESTIMATED)
        if gemms["unknown_loss"].any():
            yield (
                "The loss is not seen to be a cross-entropy on labels, so near a good fit the "
                "errors may be many times larger. Safe allows for that, and a probe measures it."
            )
        if max(evidence.steps.scored, default=EARLY) < EARLY:
            yield "Errors often grow as a model learns, so capture later steps too."
        if unscored := evidence.steps.unscored:
            yield f"There are no scores for {_steps_text(unscored).removesuffix(' alone')}."
        yield (
            f"A recipe is safe if its error is under {ratio_text(LIMIT)} the batch's own noise "
            "even at worst, where bias counts four times, as in the table. It is unsafe if over "
            f"{ratio_text(UNSAFE_LIMIT)} with bias counted once, and otherwise marginal."
        )
        linear = evidence.scores.of(BASELINE)[gemms["is_linear"]]
        if linear["has_effect"].any():
            error = percent_text(joint_effect(linear).gradient_error)
            yield f"The baseline, {BASELINE}, has a gradient error of {error}."
        yield from _not_judged(scope, judged, evidence)
    elif any(own.layers for own in judged):
        yield f"The rounding figures are of {_steps_text(scope.steps)}."
        if any(own.whole.gradient_error is not None for own in judged):
            yield "The gradient errors are rough estimates, from scores that cannot be graded."
    yield from (message for _, message in evidence.steps.events.values())
    limits = [
        f"{words} {pair[0]:g} and {pair[1]:g}{unit}"
        for words, pair, unit in (
            ("SQNR under", thresholds.sqnr_db, " dB"),
            ("underflow over", thresholds.underflow_pct, "%"),
            ("overflow over", thresholds.overflow_pct, "%"),
        )
        if pair
    ]
    if limits:
        yield f"Your thresholds for marginal and unsafe: {'; '.join(limits)}."


def _steps_text(steps: Sequence[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]} alone"
    return count_text(len(steps), "step") + (f" from {steps[0]} to {steps[-1]}" if steps else "")


def _not_judged(scope: Scope, judged: Sequence[Judged], evidence: Evidence) -> Iterator[str]:
    checked = "your thresholds, NaN and inf" if evidence.thresholds else "NaN and inf"
    known = {*evidence.scores.modules, *evidence.names(evidence.missed[:, WHOLE])}
    idle = dict.fromkeys(covered_idle_layers(scope, evidence.steps.scored, known))
    attention = np.any([own.evidence.in_attention for own in judged], 0)
    unjudged = np.any([own.evidence.is_unjudged for own in judged], 0)
    if np.any(attention & ~evidence.with_gemm(~evidence.scores.gemms["is_linear"])):
        yield (
            f"Attention's own products were not judged, except for {checked}; "
            'sensitivity="both" scores them.'
        )
    if idle:
        yield idle_text(list(idle), "so rounding was not judged there")
    if others := [name for name in evidence.names(unjudged & ~attention) if name not in idle]:
        names = ", ".join(roll_up_worst(others, 2))
        yield f"Modules that multiply by no weight were checked only for {checked}: {names}."
    for recipe, count in ((own.whole.recipe, own.evidence.left_out) for own in judged):
        if count:
            yield f"The run's `layers` setting keeps {recipe} from {count_text(count, 'layer')}."
    where, config = scope.where, scope.run.config
    filtered = where.modules or where.exclude or where.layers or where.components
    if filtered or config.get("include") or config.get("exclude"):
        chooser = "the filter" if filtered else "capture's `include` and `exclude`"
        yield f"Only the layers chosen by {chooser} count. Rounding others too would add error."
