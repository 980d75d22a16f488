"""Safe, marginal, unsafe or unknown: the verdict on each recipe, and on each layer under it."""

from collections.abc import Sequence

from numscope.analysis.engine import Scope, public_analysis
from numscope.analysis.engine.completeness import MAX_LISTED
from numscope.analysis.engine.non_finite import first_reported
from numscope.analysis.engine.schemes import Recipes
from numscope.analysis.precision.grading.answer import basis, headline, listed
from numscope.analysis.precision.grading.evidence import gather, scored_gemms, unfollowed_fields
from numscope.analysis.precision.grading.next_steps import next_steps
from numscope.analysis.precision.grading.recipes import Judged, judge_recipe
from numscope.analysis.precision.grading.results import (
    GRADES,
    Answer,
    Thresholds,
    VerdictResult,
)
from numscope.analysis.precision.overflow import Exact, OverflowResult, errors_by_layer
from numscope.analysis.precision.real_scales import real_scales, verdict_caveats
from numscope.schema.naming import natural_order

CAVEAT = "A verdict is a prediction from the captured steps, not proof that training converges."


@public_analysis
def verdicts(
    scope: Scope,
    thresholds: Thresholds | None = None,
    *,
    recipes: Recipes = None,
    exact: Exact = False,
) -> VerdictResult:
    """Safe, marginal, unsafe or unknown, for each recipe, layer and GEMM, with the reason."""
    return judge(scope, measure(scope, recipes, exact), thresholds or Thresholds())


def measure(scope: Scope, recipes: Recipes, exact: bool) -> OverflowResult:
    """Measure the rounding figures. A recipe that has scores can be judged without any."""
    gemms = [] if scope.where.roles else scored_gemms(scope)
    return errors_by_layer(scope, recipes, exact, {name for g in gemms for name in g.effects})


def judge(scope: Scope, errors: OverflowResult, thresholds: Thresholds) -> VerdictResult:
    """Turn the scope's scores and its `errors_by_layer` into verdicts."""
    missing, non_finite = scope.completeness, first_reported(scope.run, scope.where)
    gemms = scored_gemms(scope)
    evidence = gather(scope, errors, gemms, thresholds)
    judged = [judge_recipe(name, own, bool(thresholds)) for name, own in evidence.layers.items()]
    counts = {own.whole.recipe: dict.fromkeys(GRADES, 0) for own in judged}
    decided = [verdict for own in judged for verdict in own.layers]
    for verdict in decided:
        counts[verdict.recipe][verdict.verdict] += 1
    modules = sorted({verdict.module for verdict in decided}, key=natural_order)
    places = {module: place for place, module in enumerate(modules)}
    is_rounded = scope.run.part_names("real_scales") and not scope.where.tensor_ids
    real = real_scales.on(scope) if is_rounded else None
    faults, caveats = (real.faults, verdict_caveats(real)) if real else ((), ())
    answer = Answer(
        tuple(headline(judged, non_finite, bool(missing.doubts), faults)),
        (*caveats, *basis(scope, judged, evidence, gemms, thresholds)),
        tuple(next_steps(scope, judged, evidence, thresholds, non_finite, bool(faults))),
    )
    return VerdictResult(
        run=errors.run,
        steps=errors.steps,
        notes=tuple(dict.fromkeys([*missing.notes, *errors.notes, *_filter_notes(scope, judged)])),
        summary=" ".join(answer.sentences),
        answer=answer,
        recipes=tuple(own.whole for own in judged),
        thresholds=thresholds,
        caveat=CAVEAT,
        counts=counts,
        non_finite=non_finite,
        misses=missing.misses[:MAX_LISTED],
        gaps=errors.gaps,
        verdicts=tuple(sorted(decided, key=lambda verdict: places[verdict.module])),
    )


def _filter_notes(scope: Scope, judged: Sequence[Judged]) -> list[str]:
    fields = unfollowed_fields(scope)
    if not fields or all(own.whole.gradient_error is None for own in judged):
        return []
    return [
        f"Scores cannot follow the filter on {listed(fields)}, so it narrows only the layers and "
        "their rounding figures. Damage is of all ranks, micro-batches and roles, in each step's "
        "latest attempt."
    ]
