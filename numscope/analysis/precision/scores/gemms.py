"""Each GEMM of a run: its size, and the damage that each recipe would do in it, if known."""

import collections
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from numscope.analysis.engine import Scope
from numscope.analysis.engine.filters import covered_modules, covers, items
from numscope.analysis.engine.groups import execution_order
from numscope.analysis.engine.versions import memoized
from numscope.analysis.precision.scores import queries
from numscope.analysis.precision.scores.effect import Effect
from numscope.analysis.precision.scores.table import (
    EFFECT,
    NO_SCORES,
    GemmRow,
    ScoreRow,
    ScoreTable,
    tabulate,
)
from numscope.config.specs import NUMBERS, walk
from numscope.config.values import Numbers
from numscope.errors import InputError
from numscope.formats import Gemm
from numscope.formats.schemes import NONE
from numscope.schema.globs import Globs
from numscope.schema.naming import describe
from numscope.store.read.run import RunReader

GEMMS = tuple(map(str, Gemm))


class NoScoresError(InputError):
    """The run, or the chosen steps, have no scores to go by."""


class GemmKey(NamedTuple):
    module: str
    product: str
    gemm: str


class WeightShape(NamedTuple):
    """The sizes of one weight's GEMMs in a step. A module of fused experts has many weights."""

    calls: float
    tokens: float
    in_features: int
    out_features: int


class LostGradient(NamedTuple):
    """Rounding flushes most of a layer's own gradient to zero."""

    step: int
    share: float


@dataclass
class ScoredGemm:
    """One GEMM of one module, which is the smallest thing that a plan gives a recipe."""

    key: GemmKey
    module_type: str
    layer: int | None
    shapes: dict[object, WeightShape] = field(default_factory=dict)
    # By recipe. Damage is what it adds to the squared relative error of the weights' gradients.
    damage: dict[str, float] = field(default_factory=lambda: {NONE: 0.0})
    loss_gaps: dict[str, float] = field(default_factory=lambda: {NONE: 0.0})
    error_ratios: dict[str, float] = field(default_factory=dict)
    # Empty if the run has too little to weigh the damage against the batch's noise.
    effects: dict[str, Effect] = field(default_factory=dict)
    lost: dict[str, LostGradient] = field(default_factory=dict)
    # False if any of its scores is an estimate, made without a probe. wgrad needs none.
    exact: bool = False
    # True if it is estimated under a loss that is no cross-entropy, and so may be far too low.
    unknown_loss: bool = False
    # Why its damage is not known, if it is not. A plan then leaves it alone.
    unscored: str | None = None

    @property
    def flops(self) -> float:
        return sum(2 * s.tokens * s.in_features * s.out_features for s in self.shapes.values())


Assignment = Mapping[GemmKey, str]


def read_scores(run: RunReader, steps: Numbers | None = None) -> tuple[list[ScoredGemm], list[int]]:
    """The GEMMs that have scores, averaged over the usable steps, and those steps."""
    table, chosen = _read_table(run, steps, with_gaps=False)
    return as_objects(table), chosen


@memoized("sensitivity", "tensors", most=1)
def read_table(run: RunReader, steps: Numbers | None) -> ScoreTable:
    """Every GEMM that is known to have run, also those that cannot be judged."""
    return _read_table(run, steps, with_gaps=True)[0]


def read_gemms(
    run: RunReader, steps: Numbers | None, recipes: Collection[str] | None = None
) -> list[ScoredGemm]:
    return as_objects(read_table(run, steps), recipes)


def as_objects(table: ScoreTable, recipes: Collection[str] | None = None) -> list[ScoredGemm]:
    """Make an object of each GEMM. With `recipes`, it has only their damages and loss gaps."""
    shapes = [WeightShape(*row[:2], *map(int, row[2:])) for row in table.shapes.tolist()]
    gemms = [
        ScoredGemm(
            GemmKey(table.modules[row.module], str(row.product), GEMMS[row.kind]),
            str(row.module_type),
            None if row.layer < 0 else row.layer,
            dict(enumerate(shapes[row.shapes_start : row.shapes_end])),
            exact=row.exact,
            unknown_loss=row.unknown_loss,
            unscored=str(row.why_unscored) if row.is_unscored else None,
        )
        for row in map(GemmRow._make, table.gemms.tolist())
    ]
    for recipe, scores in table.scores.items():
        rows = map(ScoreRow._make, scores.tolist()) if recipes is None or recipe in recipes else ()
        for gemm, row in zip(gemms, rows, strict=False):
            if row.has_damage:
                gemm.damage[recipe], gemm.loss_gaps[recipe] = row.damage, row.loss_gap
            if row.has_damage and recipes is None:
                gemm.error_ratios[recipe] = row.error_ratio
                if row.has_effect:
                    gemm.effects[recipe] = Effect(*(getattr(row, name) for name in EFFECT))
                if row.lost:
                    gemm.lost[recipe] = LostGradient(row.lost_step, row.lost)
    return gemms


def _read_table(
    run: RunReader, steps: Numbers | None, with_gaps: bool
) -> tuple[ScoreTable, list[int]]:
    stored = queries.scored_steps(run)
    if not stored:
        raise NoScoresError(
            f"Run {run.name!r} has no sensitivity scores. Capture a backward pass with "
            "capture.attach(model, recipes=[the recipes to choose from]), and leave sensitivity on."
        )
    wanted = [step for step in sorted(stored) if stored[step] and (steps is None or step in steps)]
    spans = _spans(sorted(stored))
    weights = {step: spans[step] for step in wanted} or {-1: 1}
    rows = queries.score_rows(run, weights)
    if not rows:
        listed = ", ".join(map(str, sorted(stored)[:20]))
        raise NoScoresError(
            f"None of the chosen steps has finite gradients and scores. Steps scored: {listed}."
        )
    scored = set(rows["module"].unique().to_pylist())
    found = queries.score_gaps(run, wanted).to_pylist() if with_gaps else []
    gaps = {gap["module"]: gap for gap in found}
    # A module ran on the steps without scores too, which its mean size took for zeros.
    factors = {m: len(wanted) / (len(wanted) - gaps[m]["empty_steps"]) for m in scored & {*gaps}}
    if never := {module: gap for module, gap in gaps.items() if module not in scored}:
        rows = _with_unscored(rows, never, queries.unscored_sizes(run, wanted, never))
    table = tabulate(rows, _scheduled_shares(run, weights, scored), factors, execution_order(run))
    gemms = table.gemms
    reasons = [_gap_reason(gaps[m], m in scored) if m in gaps else None for m in table.modules]
    in_gap = np.array(list(map(bool, reasons)))[gemms["module"]]
    gemms["is_unscored"] |= in_gap
    gemms["why_unscored"][in_gap] = np.array(reasons, object)[gemms["module"][in_gap]]
    return table, wanted


def _gap_reason(gap: dict[str, Any], has_scores: bool) -> str:
    if has_scores:
        return f"its score is missing on step {gap['step']}"
    if gap["missed"]:
        return "capture missed it"
    return "it has no score" + ", as no gradient reached it" * (not gap["backward"])


def _with_unscored(rows: pa.Table, gaps: dict[str, dict[str, Any]], sizes: pa.Table) -> pa.Table:
    """Add rows without a recipe, for the GEMMs of modules that have no score at all."""
    weights = collections.defaultdict(list)
    for size in sizes.to_pylist():
        weights[size["module"]].append(size)
    shared = {"product": "linear", "module_type": ""}
    added = [
        {**size, **shared, "module": module, "layer": describe(module).layer, "gemm": kind}
        for module, gap in gaps.items()
        for kind in (GEMMS if gap["missed"] or gap["backward"] else GEMMS[:1])
        for size in weights.get(module, [{}])
    ]
    return pa.concat_tables([rows, pa.Table.from_pylist(added, rows.schema)])


def _spans(steps: list[int]) -> dict[int, int]:
    """Weigh each captured step by the steps since the one before, as early ones lie closer."""
    gaps = [after - before for before, after in itertools.pairwise(steps)] or [1]
    return dict(zip(steps, [gaps[0], *gaps], strict=False))


def covered_scores(scope: Scope) -> ScoreTable:
    """The GEMMs that the scope's filter covers. There are none if its steps have no scores."""
    where = scope.where
    steps = walk(NUMBERS, ",".join(items(where, "steps"))) if where.steps else None
    try:
        table = read_table(scope.run, steps)
    except NoScoresError:
        return NO_SCORES
    modules = covered_modules(where, table.modules)
    layers = [n for n in np.unique(table.gemms["layer"]).tolist() if covers(where, "layers", n)]
    chosen = np.array([module in modules for module in table.modules])[table.gemms["module"]]
    return table.where(chosen & np.isin(table.gemms["layer"], layers))


def _scheduled_shares(
    run: RunReader, weights: dict[int, int], modules: Collection[str]
) -> dict[str, float]:
    """For modules with a section of the settings, the share of the steps that it captures."""
    sections, shares = run.config.get("layers") or {}, []
    for section in sections.values():
        spans = walk(NUMBERS, section["steps"] or "0-")
        shares.append(
            sum(w for step, w in weights.items() if step in spans) / sum(weights.values())
        )
    globs = Globs(sections)
    return {m: shares[found[0]] or 1 for m in modules if (found := globs.matching(m))}


def list_unscored_modules(run: RunReader) -> tuple[str, ...]:
    """List the layers that ran and have no score, such as frozen ones before any trained."""
    query = """
        SELECT module FROM tensors WHERE training AND tokens > 0
        EXCEPT SELECT module FROM sensitivity
    """
    return tuple(sorted(run.sql(query)["module"].to_pylist(), key=execution_order(run)))


def predict(gemms: list[ScoredGemm], assignment: Assignment) -> tuple[float, float]:
    """Predict the loss gap, and the relative error of the weights' gradients."""
    chosen = [(gemm, assignment.get(gemm.key, NONE)) for gemm in gemms]
    damage = sum(gemm.damage[recipe] for gemm, recipe in chosen)
    return sum(gemm.loss_gaps[recipe] for gemm, recipe in chosen), math.sqrt(damage)
