"""Safe, marginal, unsafe or unknown: the verdict on each recipe, and on each layer under it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np

from numscope.analysis.engine import Scope, public_analysis
from numscope.analysis.engine.completeness import MAX_LISTED
from numscope.analysis.engine.non_finite import first_reported
from numscope.analysis.engine.schemes import Recipes
from numscope.analysis.precision.columns import empty_rows
from numscope.analysis.precision.grading.answer import basis, headline, listed
from numscope.analysis.precision.grading.evidence import (
    Layers,
    gather,
    scored_gemms,
    unfollowed_fields,
)
from numscope.analysis.precision.grading.listing import Cell
from numscope.analysis.precision.grading.next_steps import next_steps
from numscope.analysis.precision.grading.recipes import Judged, judge_recipe
from numscope.analysis.precision.grading.results import (
    GRADES,
    Answer,
    Thresholds,
    VerdictList,
    VerdictResult,
)
from numscope.analysis.precision.layer_errors import LayerErrors, layer_errors
from numscope.analysis.precision.overflow import Exact
from numscope.analysis.precision.real_scales.answer import real_scales, verdict_caveats
from numscope.analysis.precision.verdict_table import roll_up, roll_up_recipes
from numscope.config.options import Option

CAVEAT = "A verdict is a prediction from the captured steps, not proof that training converges."
RolledUp = Annotated[
    bool, Option("One verdict for the layers of repeated blocks and experts: their worst", bool)
]


@public_analysis
def verdicts(
    scope: Scope,
    thresholds: Thresholds | None = None,
    *,
    recipes: Recipes = None,
    exact: Exact = False,
    rolled_up: RolledUp = False,
) -> VerdictResult:
    """Safe, marginal, unsafe or unknown, for each recipe, layer and GEMM, with the reason."""
    found = judge(scope, measure(scope, recipes, exact), thresholds or Thresholds())
    return roll_up_result(found) if rolled_up else found


def roll_up_result(found: VerdictResult) -> VerdictResult:
    pooled = roll_up(found.verdicts)
    return replace(found, verdicts=pooled, recipes=roll_up_recipes(found.recipes))


def measure(scope: Scope, recipes: Recipes, exact: bool) -> LayerErrors:
    """Measure the rounding figures. A recipe that has scores can be judged without any."""
    scored = () if scope.where.roles else scored_gemms(scope).weighed_recipes
    return layer_errors(scope, recipes, exact, scored)


def judge(scope: Scope, errors: LayerErrors, thresholds: Thresholds) -> VerdictResult:
    """Turn the scope's scores and its `layer_errors` into verdicts."""
    missing, non_finite = scope.completeness, first_reported(scope.run, scope.where)
    evidence = gather(scope, errors, thresholds)
    judged = [judge_recipe(Layers(evidence, recipe)) for recipe in errors.rows]
    counts = {
        own.whole.recipe: {
            g: int(np.sum(own.layers.cells["grade"] == n)) for n, g in enumerate(GRADES)
        }
        for own in judged
    }
    is_rounded = scope.run.part_names("real_scales") and not scope.where.tensor_ids
    real = real_scales.on(scope) if is_rounded else None
    faults, caveats = (real.faults, verdict_caveats(real)) if real else ((), ())
    answer = Answer(
        tuple(headline(judged, non_finite, bool(missing.doubts), faults)),
        (*caveats, *basis(scope, judged, evidence)),
        tuple(next_steps(scope, judged, thresholds, non_finite, bool(faults))),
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
        verdicts=_by_module(judged, evidence.modules),
    )


def _by_module(judged: Sequence[Judged], modules: Sequence[str]) -> VerdictList:
    """Join the recipes' verdicts on layers, so that those of one module follow each other."""
    cells = np.concatenate([empty_rows(Cell, 0), *(own.layers.cells for own in judged)])
    cells["recipe"] = np.repeat(
        np.arange(len(judged)), np.array([len(own.layers) for own in judged], int)
    )
    makers = [own.layers.make for own in judged]
    return VerdictList(
        cells[np.argsort(cells["module"], kind="stable")],
        modules,
        [own.whole.recipe for own in judged],
        lambda module, recipe: makers[recipe](module, 0),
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
