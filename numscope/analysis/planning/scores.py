"""Each GEMM of a run: its size, and the damage that each recipe would do in it."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from typing import NamedTuple

from numscope.analysis.engine.skipped_steps import skipped_steps
from numscope.config.values import Numbers, parse_span
from numscope.errors import InputError
from numscope.schema.naming import natural_order
from numscope.schema.records import Run
from numscope.store.attempts import CURRENT
from numscope.store.read.store import Store

NONE = "none"
GEMMS = ("fprop", "dgrad", "wgrad")
# How much more an error in fprop disturbs the gradients than it does the loss and the outputs.
# docs/planning.md has the measurements.
FORWARD_GAIN = 3.0


class Key(NamedTuple):
    module: str
    product: str
    gemm: str


class Shape(NamedTuple):
    """One weight's products in a step. A module of fused experts has many."""

    calls: float
    tokens: float
    in_features: int
    out_features: int


@dataclass
class Unit:
    """One GEMM of one module: the least that a plan can give a recipe."""

    key: Key
    module_type: str
    layer: int | None
    shapes: dict[object, Shape] = field(default_factory=dict)
    # By recipe. Damage is what it adds to the squared relative error of the weights' gradients.
    damage: dict[str, float] = field(default_factory=lambda: {NONE: 0.0})
    loss_gaps: dict[str, float] = field(default_factory=lambda: {NONE: 0.0})
    error_ratios: dict[str, float] = field(default_factory=dict)
    # Why its damage is not known, if it is not. A plan then leaves it alone.
    unscored: str | None = None

    @property
    def flops(self) -> float:
        return sum(2 * s.tokens * s.in_features * s.out_features for s in self.shapes.values())


Assignment = Mapping[Key, str]


def load_units(store: Store, run: Run, steps: Numbers | None = None) -> list[Unit]:
    """The GEMMs that have scores, averaged over the steps, in the model's order."""
    return load_scores(store, run, steps)[0]


def load_scores(store: Store, run: Run, steps: Numbers | None) -> tuple[list[Unit], list[int]]:
    """The same, and the steps that they are from."""
    query = f"""
        SELECT attempt, step, bool_and(isfinite(signal)) AS finite FROM sensitivity WHERE {CURRENT}
        GROUP BY ALL
    """
    skipped = set(skipped_steps(store, run))
    stored = {
        row["step"]: row["finite"] and (row["attempt"], row["step"]) not in skipped
        for row in store._sql(query, None, [run]).to_pylist()
    }
    if not stored:
        raise InputError(
            f"Run {run.run!r} has no sensitivity scores. Capture a backward pass with "
            "capture.attach(model, sensitivity=True, recipes=[the recipes to choose from])."
        )
    # A step whose gradients overflowed, even in a parameter without a score, says nothing.
    wanted = [step for step in sorted(stored) if stored[step] and (steps is None or step in steps)]
    query = resources.files(__package__).joinpath("scores.sql").read_text()
    rows = store._sql(query, [wanted or [-1]], [run]).to_pylist()
    if not rows:
        listed = ", ".join(map(str, sorted(stored)[:20]))
        raise InputError(
            f"None of the chosen steps has finite gradients and scores. Steps scored: {listed}."
        )
    units: dict[Key, Unit] = {}
    scheduled_share = _scheduled_share(run, wanted)
    for row in rows:
        key, recipe = Key(row["module"], row["product"], row["gemm"]), row["recipe"]
        unit = units.setdefault(key, Unit(key, row["module_type"], row["layer"]))
        if row["relative"] is None:
            unit.unscored = "no weight has a gradient to measure its error against"
        share = scheduled_share(key.module)
        for mean in ("calls", "tokens", "loss_gap", "relative"):
            row[mean] = (row[mean] or 0.0) / share
        unit.shapes[row["name"], row["expert"], row["shard"]] = Shape(
            *(row[f] for f in Shape._fields)
        )
        damage = (row["loss_gap"] + row["relative"]) * (FORWARD_GAIN if key.gemm == "fprop" else 1)
        # A recipe that makes a NaN of finite values is out of the question.
        damage = math.inf if math.isnan(damage) else damage
        unit.damage[recipe] = unit.damage.get(recipe, 0.0) + damage
        unit.loss_gaps[recipe] = unit.loss_gaps.get(recipe, 0.0) + row["loss_gap"]
        unit.error_ratios[recipe] = max(unit.error_ratios.get(recipe, 0.0), row["error_ratio"])
    return in_model_order(units.values()), wanted


def _scheduled_share(run: Run, steps: list[int]) -> Callable[[str], float]:
    """For a module, the share of the steps on which its section of the settings captures it."""
    shares = {}
    for pattern, section in (json.loads(run.config).get("layers") or {}).items():
        spans = Numbers(tuple(map(parse_span, (section["steps"] or "0-").split(", "))))
        shares[pattern] = sum(step in spans for step in steps) / len(steps)
    return lambda module: next((s for p, s in shares.items() if fnmatchcase(module, p)), 1) or 1


def unscored_modules(store: Store, run: Run) -> tuple[str, ...]:
    """Layers that ran and have no score, such as frozen ones before any that trains."""
    query = """
        SELECT module FROM tensors WHERE training AND tokens > 0
        EXCEPT SELECT module FROM sensitivity
    """
    return tuple(sorted(store._sql(query, None, [run])["module"].to_pylist(), key=natural_order))


def predict(units: list[Unit], assignment: Assignment) -> tuple[float, float]:
    """The loss gap, and the relative error of the weights' gradients."""
    chosen = [(unit, assignment.get(unit.key, NONE)) for unit in units]
    damage = sum(unit.damage[recipe] for unit, recipe in chosen)
    return sum(unit.loss_gaps[recipe] for unit, recipe in chosen), math.sqrt(damage)


def in_model_order(units: Iterable[Unit]) -> list[Unit]:
    return sorted(units, key=_order)


def _order(unit: Unit) -> tuple[object, ...]:
    module, product, gemm = unit.key
    return unit.layer is None, unit.layer or 0, natural_order(module), product, GEMMS.index(gemm)
