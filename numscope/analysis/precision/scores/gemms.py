"""Each GEMM of a run: its size, and the damage that each recipe would do in it, if known."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any, NamedTuple

from numscope.analysis.engine import Scope
from numscope.analysis.engine.filters import covered_modules, covers, items
from numscope.analysis.engine.skipped_steps import skipped_steps
from numscope.analysis.engine.versions import memoized
from numscope.analysis.precision.scores.effect import BIAS_WEIGHT, Effect
from numscope.config.specs import NUMBERS, walk
from numscope.config.values import Numbers
from numscope.errors import InputError
from numscope.formats import Gemm
from numscope.schema.naming import describe, natural_order
from numscope.store.attempts import CURRENT
from numscope.store.read.run import RunReader

NONE = "none"
GEMMS = tuple(map(str, Gemm))
# The fitted gains of fprop's estimate: through the loss's curvature, and through later layers'
# inputs. A loss that is no cross-entropy has an unknown scale, so its curvature is capped.
CURVATURE_GAIN, PASSED_ON_GAIN, MAX_CURVATURE = 0.45, 2.7, 300.0
# A gradient is lost if rounding leaves less than this share of its energy.
LOST_BELOW = 0.25
# For each GEMM, estimated and then not: by what factor its sum over a model may be too high, and
# too low. docs/scores.md says what they cover.
MARGINS = {
    "fprop": ((4.0, 4.0), (4.0, 3.0)),
    "dgrad": ((3.0, 8.0), (2.0, 3.0)),
    "wgrad": ((1.25, 1.25), (1.25, 1.25)),
}
# fprop's estimate may be this much too low in a model with ReLUs, as it leaves their switching out.
RELU_MARGIN = 32.0
_EFFECT = "damage", "noise", "bias", "least", "most"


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
    # True if it is estimated in a model with ReLUs, where its rounding switches gradients.
    switches_gradients: bool = False
    # Why its damage is not known, if it is not. A plan then leaves it alone.
    unscored: str | None = None

    @property
    def flops(self) -> float:
        return sum(2 * s.tokens * s.in_features * s.out_features for s in self.shapes.values())


Assignment = Mapping[GemmKey, str]


def read_scores(run: RunReader, steps: Numbers | None = None) -> tuple[list[ScoredGemm], list[int]]:
    """The GEMMs that have scores, averaged over the usable steps, and those steps."""
    query = f"""
        SELECT attempt, step, bool_and(isfinite(signal)) AS finite FROM sensitivity WHERE {CURRENT}
        GROUP BY ALL
    """
    skipped = set(skipped_steps(run))
    stored = {
        row["step"]: row["finite"] and (row["attempt"], row["step"]) not in skipped
        for row in run.rows(query)
    }
    if not stored:
        raise NoScoresError(
            f"Run {run.name!r} has no sensitivity scores. Capture a backward pass with "
            "capture.attach(model, recipes=[the recipes to choose from]), and leave sensitivity on."
        )
    # A step whose gradients overflowed, even in a parameter without a score, says nothing.
    wanted = [step for step in sorted(stored) if stored[step] and (steps is None or step in steps)]
    spans = _spans(sorted(stored))
    weights = {step: spans[step] for step in wanted} or {-1: 1}
    has_relu = _has_relu(run, max(weights))
    margins = [
        {"gemm": gemm, "exact": bool(exact), "too_high": high, "too_low": low}
        for gemm, both in MARGINS.items()
        for exact, (high, low) in enumerate(both)
    ]
    for margin in margins:
        if has_relu and margin["gemm"] == "fprop" and not margin["exact"]:
            margin["too_low"] = RELU_MARGIN
    gains = CURVATURE_GAIN, PASSED_ON_GAIN, MAX_CURVATURE, BIAS_WEIGHT, margins
    rows = _query_file(run, "scores.sql", list(weights), list(weights.values()), *gains)
    if not rows:
        listed = ", ".join(map(str, sorted(stored)[:20]))
        raise NoScoresError(
            f"None of the chosen steps has finite gradients and scores. Steps scored: {listed}."
        )
    gemms: dict[GemmKey, ScoredGemm] = {}
    scheduled_share = _scheduled_share(run, weights)
    for row in rows:
        key = GemmKey(row["module"], row["product"], row["gemm"])
        gemm = gemms.get(key) or ScoredGemm(key, row["module_type"], row["layer"], exact=True)
        gemms[key] = gemm
        if row["damage"] is None:
            gemm.unscored = "no weight has a gradient to measure its error against, on these steps"
        share = scheduled_share(key.module)
        for mean in ("calls", "tokens", "loss_gap", *_EFFECT):
            # A recipe that makes a NaN of finite values is out of the question.
            row[mean] = math.inf if row[mean] != row[mean] else (row[mean] or 0.0) / share
        _add_scores(gemm, row)
        gemm.switches_gradients = has_relu and key.gemm == "fprop" and not gemm.exact
    if not all(row["has_noise"] for row in rows):
        for gemm in gemms.values():
            gemm.effects.clear()
    return sorted(gemms.values(), key=_model_order), wanted


def _has_relu(run: RunReader, step: int) -> bool:
    """Return whether some product's input has many zeros, and otherwise only positive values."""
    query = """
        SELECT 1 FROM tensors WHERE step = ? AND role = 'input' AND tokens > 0
        AND min = 0 AND amin_nonzero < max AND zeros > 0.2 * numel LIMIT 1
    """
    return bool(run.rows(query, [step]))


def _spans(steps: list[int]) -> dict[int, int]:
    """Weigh each captured step by the steps since the one before, as early ones lie closer."""
    gaps = [after - before for before, after in itertools.pairwise(steps)] or [1]
    return dict(zip(steps, [gaps[0], *gaps], strict=False))


def _add_scores(gemm: ScoredGemm, row: dict[str, Any]) -> None:
    """Add a row of scores.sql. A GEMM with several weights has several."""
    recipe, kind = row["recipe"], gemm.key.gemm
    _add_shape(gemm, row)
    gemm.exact &= row["exact"]
    gemm.unknown_loss |= row["unknown_loss"]
    gemm.damage[recipe] = gemm.damage.get(recipe, 0.0) + row["damage"]
    gemm.loss_gaps[recipe] = gemm.loss_gaps.get(recipe, 0.0) + row["loss_gap"]
    gemm.error_ratios[recipe] = max(gemm.error_ratios.get(recipe, 0.0), row["error_ratio"])
    effect = Effect(*(row[name] for name in _EFFECT))
    gemm.effects[recipe] = gemm.effects[recipe] + effect if recipe in gemm.effects else effect
    if kind != "fprop" and row["least_kept"] is not None and row["least_kept"] < LOST_BELOW:
        lost = LostGradient(row["least_kept_step"], 1 - row["least_kept"])
        gemm.lost[recipe] = max(lost, gemm.lost.get(recipe, lost), key=lambda own: own.share)


@memoized("sensitivity", "tensors", most=1)
def read_gemms(run: RunReader, steps: Numbers | None) -> list[ScoredGemm]:
    """Every GEMM that is known to have run. Those that cannot be judged have `unscored` set."""
    scored, chosen = read_scores(run, steps)
    gemms = {gemm.key: gemm for gemm in scored}
    modules = {gemm.key.module for gemm in scored}
    gaps = {row["module"]: row for row in _query_file(run, "gaps.sql", chosen)}
    for gemm in scored:
        if gap := gaps.get(gemm.key.module):
            gemm.unscored = f"its score is missing on step {gap['step']}"
            # It ran on the steps without scores too, which its mean size took for zeros.
            factor = len(chosen) / (len(chosen) - gap["empty_steps"])
            gemm.shapes = {
                weight: shape._replace(calls=shape.calls * factor, tokens=shape.tokens * factor)
                for weight, shape in gemm.shapes.items()
            }
    sizes = _query_file(run, "unscored_sizes.sql", chosen) if gaps.keys() - modules else []
    for module in gaps.keys() - modules:
        failed, backward = gaps[module]["missed"], gaps[module]["backward"]
        reason = "capture missed it" if failed else "it has no score"
        reason += "" if failed or backward else ", as no gradient reached it"
        for kind in GEMMS if failed or backward else GEMMS[:1]:
            key = GemmKey(module, "linear", kind)
            gemms[key] = ScoredGemm(key, "", describe(module).layer, unscored=reason)
    for row in sizes:
        for kind in GEMMS if row["module"] not in modules else ():
            if found := gemms.get(GemmKey(row["module"], "linear", kind)):
                _add_shape(found, row)
    return sorted(gemms.values(), key=_model_order)


def covered_gemms(scope: Scope) -> list[ScoredGemm]:
    """The GEMMs that the scope's filter covers. There are none if its steps have no scores."""
    where = scope.where
    steps = walk(NUMBERS, ",".join(items(where, "steps"))) if where.steps else None
    try:
        gemms = read_gemms(scope.run, steps)
    except NoScoresError:
        return []
    modules = covered_modules(where, (gemm.key.module for gemm in gemms))
    return [
        gemm
        for gemm in gemms
        if gemm.key.module in modules
        and covers(where, "layers", -1 if gemm.layer is None else gemm.layer)
    ]


def _scheduled_share(run: RunReader, weights: dict[int, int]) -> Callable[[str], float]:
    """For a module, the share of the steps on which its section of the settings captures it."""
    shares = {}
    for pattern, section in (run.config.get("layers") or {}).items():
        spans = walk(NUMBERS, section["steps"] or "0-")
        shares[pattern] = sum(w for step, w in weights.items() if step in spans) / sum(
            weights.values()
        )
    return lambda module: next((s for p, s in shares.items() if fnmatchcase(module, p)), 1) or 1


def list_unscored_modules(run: RunReader) -> tuple[str, ...]:
    """List the layers that ran and have no score, such as frozen ones before any trained."""
    query = """
        SELECT module FROM tensors WHERE training AND tokens > 0
        EXCEPT SELECT module FROM sensitivity
    """
    return tuple(sorted(run.sql(query)["module"].to_pylist(), key=natural_order))


def predict(gemms: list[ScoredGemm], assignment: Assignment) -> tuple[float, float]:
    """Predict the loss gap, and the relative error of the weights' gradients."""
    chosen = [(gemm, assignment.get(gemm.key, NONE)) for gemm in gemms]
    damage = sum(gemm.damage[recipe] for gemm, recipe in chosen)
    return sum(gemm.loss_gaps[recipe] for gemm, recipe in chosen), math.sqrt(damage)


def _query_file(run: RunReader, file: str, *parameters: Any) -> list[dict[str, Any]]:
    return run.rows(resources.files(__package__).joinpath(file).read_text(), list(parameters))


def _add_shape(gemm: ScoredGemm, row: dict[str, Any]) -> None:
    shape = WeightShape(*(row[name] for name in WeightShape._fields))
    gemm.shapes[row["name"], row["expert"], row["shard"]] = shape


def _model_order(gemm: ScoredGemm) -> tuple[object, ...]:
    module, product, kind = gemm.key
    return gemm.layer is None, gemm.layer or 0, natural_order(module), product, GEMMS.index(kind)
