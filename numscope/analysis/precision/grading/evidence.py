"""Gathers what is known of each layer under each recipe: its tensors, scores and misses."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numscope.analysis.engine import Scope
from numscope.analysis.engine.filters import covers, items
from numscope.analysis.engine.outline import run_outline
from numscope.analysis.engine.schemes import recipe_schedule
from numscope.analysis.engine.skipped_steps import skipped_steps
from numscope.analysis.engine.versions import memoized
from numscope.analysis.precision.grading.findings import (
    Finding,
    affected_gemms,
    operand_name,
    tensor_findings,
)
from numscope.analysis.precision.grading.results import Thresholds
from numscope.analysis.precision.overflow import Overflow, OverflowResult
from numscope.analysis.precision.scores.gemms import GEMMS, ScoredGemm, covered_gemms
from numscope.formats.roles import role_named
from numscope.schema.naming import describe, natural_order
from numscope.store.attempts import CURRENT
from numscope.store.read.run import RunReader

# The fields of a filter that choose among the tensors which one score is made from.
_FINER_THAN_SCORES = ("ranks", "micro_batches", "roles", "attempt", "tensor_ids")
_ATTENTION = "attention_core"
# The figure of a layer that lacks a score, under a recipe that has some.
NOT_SCORED = "not scored"


@dataclass(frozen=True, slots=True)
class Unseen:
    """Something of a layer that was not seen."""

    gemms: Sequence[str]
    figure: str
    words: str


@dataclass(frozen=True, slots=True)
class Layer:
    """One module under one recipe."""

    module: str
    rows: Sequence[Overflow] = ()
    # From its tensors, the gravest first.
    findings: Sequence[Finding] = ()
    gemms: Sequence[ScoredGemm] = ()
    doubts: Sequence[Unseen] = ()
    # False if it is known to have no linear product, as attention and norms have none.
    linear: bool = True


class ScoredSteps(NamedTuple):
    """The covered steps with scores, the captured ones without, and what capture said of that."""

    scored: list[int]
    unscored: list[int]
    # The first message of each kind of event, and its step.
    events: dict[str, tuple[int, str]]


@dataclass(frozen=True)
class Evidence:
    # For each recipe, the layers that get a verdict.
    layers: dict[str, list[Layer]]
    # Modules whose tensors were captured, and which capture does not score: those with attention's
    # own products, and the others.
    unjudged_attention: list[str]
    unjudged_others: list[str]
    # For each recipe, how many linear layers a `layers` section keeps it from.
    left_out: dict[str, int]
    steps: ScoredSteps


def scored_gemms(scope: Scope) -> list[ScoredGemm]:
    """The GEMMs that the filter covers, unless it chooses passes that scores are not made from."""
    where = scope.where
    if where.training is False:
        return []
    if where.attempt is not None:
        latest = run_outline(scope.run).attempts
        if all(latest.get(step) != where.attempt for step in scope.steps):
            return []
    gemms, components = covered_gemms(scope), items(where, "components")
    return [gemm for gemm in gemms if not components or _component(gemm) in components]


def _component(gemm: ScoredGemm) -> str | None:
    return describe(gemm.key.module).component if is_linear(gemm) else _ATTENTION


def is_linear(gemm: ScoredGemm) -> bool:
    return gemm.key.product == "linear"


def unfollowed_fields(scope: Scope) -> list[str]:
    """The fields of the filter that are set, and that scores cannot follow."""
    return [name for name in _FINER_THAN_SCORES if getattr(scope.where, name) is not None]


def scored_steps(scope: Scope) -> ScoredSteps:
    finite, events = _read_scored_steps(scope.run)
    scored = [
        step for step in sorted(finite) if finite[step] and covers(scope.where, "steps", step)
    ]
    thrown_away = {step for _, step in skipped_steps(scope.run)}
    unscored = [step for step in scope.steps if step not in finite and step not in thrown_away]
    last = max([*scored, *unscored], default=-1)
    return ScoredSteps(scored, unscored, {k: own for k, own in events.items() if own[0] <= last})


@memoized("sensitivity", "tensors")
def _read_scored_steps(run: RunReader) -> tuple[dict[int, bool], dict[str, tuple[int, str]]]:
    """Read whether each step's scores can be used, and the first reasons for skipping any."""
    skipped = set(skipped_steps(run))
    steps = run.rows(f"""
        SELECT attempt, step, bool_and(isfinite(signal)) AS finite FROM sensitivity
        WHERE {CURRENT} GROUP BY ALL
    """)
    events = run.rows(f"""
        SELECT kind, min(step) AS step, left(arg_min(message, step), 400) AS message FROM events
        WHERE kind IN ('scores_skipped', 'probe_skipped') AND {CURRENT} GROUP BY kind ORDER BY kind
    """)
    return (
        {r["step"]: r["finite"] and (r["attempt"], r["step"]) not in skipped for r in steps},
        {row["kind"]: (row["step"], row["message"]) for row in events},
    )


def _skipped_whole_steps(steps: ScoredSteps) -> list[Unseen]:
    """A step on which every score was skipped leaves no gap among the steps that have some."""
    first, message = steps.events.get("scores_skipped", (math.inf, ""))
    lost = [step for step in steps.unscored if step >= first]
    return [Unseen(GEMMS, NOT_SCORED, f"step {step} has no scores. {message}") for step in lost[:1]]


def gather(
    scope: Scope, errors: OverflowResult, gemms: Sequence[ScoredGemm], thresholds: Thresholds
) -> Evidence:
    measured: dict[tuple[str, str], list[Overflow]] = collections.defaultdict(list)
    for row in errors.rows:
        measured[str(row.module), row.recipe].append(row)
    by_module: dict[str, list[ScoredGemm]] = collections.defaultdict(list)
    for gemm in gemms:
        by_module[gemm.key.module].append(gemm)
    missed: dict[str | None, list[Unseen]] = collections.defaultdict(list)
    for miss in scope.completeness.misses:
        concerned = GEMMS if miss.role is None else role_named(miss.role).gemms
        missed[miss.module].append(Unseen(concerned, "not captured", str(miss)))
    anywhere, schedule = missed.pop(None, []), recipe_schedule(scope.run)
    steps = scored_steps(scope)
    skipped = _skipped_whole_steps(steps)
    reasons = {gap.recipe: gap.reason for gap in errors.gaps}
    # Such a filter may leave a layer no tensor, and then it is not asked about.
    needs_tensors = bool(unfollowed_fields(scope))
    modules = {*(module for module, _ in measured), *map(str, missed), *by_module}
    ordered = sorted(modules, key=natural_order)

    layers: dict[str, list[Layer]] = {recipe: [] for recipe in errors.recipes}
    left_out, unjudged = dict.fromkeys(errors.recipes, 0), set()
    for recipe in errors.recipes:
        scored = any(recipe in gemm.effects for gemm in gemms)
        for module in ordered:
            rows, misses = measured.get((module, recipe), []), missed.get(module, [])
            own = by_module.get(module, [])
            if not (rows or misses or (own and scored and not needs_tensors)):
                continue
            findings = [finding for row in rows for finding in tensor_findings(row, thresholds)]
            findings.sort(key=lambda finding: finding.rank, reverse=True)
            troubled = any(finding.level for finding in findings[:1])
            doubts = [*misses, *_unmeasured(rows, reasons.get(recipe, ""))]
            linear = not scored or not rows or any(map(is_linear, own)) or _multiplied(rows)
            lacks_score: list[Unseen] = []
            if schedule.leaves_out(module, recipe) and not troubled:
                if scored or doubts or not thresholds:
                    left_out[recipe] += linear
                    continue
            elif scored and (own or linear):
                lacks_score += [*skipped, *_unscored(own, recipe)]
            elif scored and not (thresholds or troubled or misses):
                unjudged.add(module)
                continue
            # The first doubt is the reason, and a miss may be why a score is lacking.
            doubts += [*anywhere, *lacks_score]
            layers[recipe].append(Layer(module, rows, findings, own, doubts, linear))
    attention = {str(row.module) for row in errors.rows if row.component == _ATTENTION}
    others = sorted(unjudged - attention, key=natural_order)
    attention -= {gemm.key.module for gemm in gemms if not is_linear(gemm)}
    return Evidence(layers, sorted(attention, key=natural_order), others, left_out, steps)


def _multiplied(rows: Sequence[Overflow]) -> bool:
    """Whether a weight met an input. An expert that got no tokens has no effect to score."""
    return {"input", "weight"} <= {row.role for row in rows if row.nonzero}


def _unscored(gemms: Sequence[ScoredGemm], recipe: str) -> Iterator[Unseen]:
    if not gemms:
        yield Unseen(GEMMS, NOT_SCORED, "it has no score on these steps")
    for gemm in gemms:
        if gemm.unscored or recipe not in gemm.effects:
            why = gemm.unscored or f"its {gemm.key.gemm} has no score for this recipe"
            yield Unseen([gemm.key.gemm], NOT_SCORED, why)


def _unmeasured(rows: Sequence[Overflow], reason: str) -> Iterator[Unseen]:
    for row in rows:
        if row.unmeasured:
            of = f"{row.unmeasured:,} of {row.unmeasured + row.tensors:,} tensors"
            why = f"{of} could not be measured: {reason}"
        elif row.tensors:
            continue
        elif row.discarded:
            why = "the loss scaler skipped every step that could be judged"
        else:
            why = "it was captured only on the first step of delayed scaling"
        yield Unseen(affected_gemms(row), "not measured", f"{operand_name(row)}: {why}")
