"""Every plan along the curve of cost against damage, and the file of any one of them."""

import bisect
import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from numscope import analysis
from numscope.analysis.cost.cards import CARDS
from numscope.analysis.engine.filters import Filter
from numscope.analysis.planning import files
from numscope.analysis.planning.budgets import lowest_of
from numscope.analysis.planning.planner import Planned, unscored_note
from numscope.analysis.planning.scores import NONE, Key
from numscope.analysis.planning.targets import TARGETS
from numscope.config.options import Option, Real, RunName
from numscope.errors import InputError, NotFoundError
from numscope.schema.records import Run
from numscope.store.read.store import Store
from numscope.web.views.selection import by_depth
from numscope.web.views.summaries import is_named
from numscope.web.views.versions import remembered

MAX_POINTS, MAX_LAYERS, MAX_REASONS = 2000, 1000, 8
# Budgets that every plan meets: only the curve is wanted.
_BUDGETS: dict[str, dict[str, Any]] = {
    "flops": {"low_share": 0},
    "memory": {"memory": "1e9%"},
    "time": {"step_time": "1e9%"},
}

Choices = Annotated[Sequence[str] | None, Option("Two or more that were scored, or none", str, 16)]
Cost = Annotated[str, Option("What to save", Literal["flops", "memory", "time"])]
Card = Annotated[str, Option("The card that time is modelled on")]
TargetName = Annotated[str | None, Option("The tool to plan for", Literal[*TARGETS])]
Excluded = Annotated[Sequence[str], Option("Globs on modules to leave alone", str, 50)]


@dataclass(frozen=True)
class Layer:
    module: str
    # For each GEMM: the points from which it has each recipe.
    gemms: dict[str, list[tuple[int, str]]]


@dataclass(frozen=True)
class PlanPage:
    run: str
    notes: tuple[str, ...]
    scored: tuple[str, ...]
    recipes: tuple[str, ...]
    low: str
    cards: tuple[str, ...]
    # From the safest plan to the cheapest.
    cost_unit: str
    costs: tuple[float, ...]
    damages: tuple[float, ...]
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class PlanFile:
    name: str
    text: str


def plan(
    store: Store,
    run: RunName = None,
    *,
    recipes: Choices = None,
    cost: Cost = "flops",
    card: Card = "h100",
    target: TargetName = None,
    exclude: Excluded = (),
    where: Filter | None = None,
) -> PlanPage:
    """The curve of cost against damage, and the point at which each GEMM changes its recipe."""
    found, where = store._run(run), where or Filter()
    names = _recipes(store, found, recipes, target)
    planned = _planned(store, found, names, cost, card, target, tuple(exclude), where.steps)
    last = len(planned.curve) - 1
    kept = sorted({round(last * n / (MAX_POINTS - 1)) for n in range(MAX_POINTS)})
    layers: dict[str, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, point in enumerate(planned.curve):
        for module, _, gemm, recipe in point.changes:
            layers[module][gemm].append((bisect.bisect_left(kept, index), recipe))
    modules, notes = by_depth(module for module in layers if is_named(module, where)), []
    if len(modules) < len(layers):
        notes.append("The filter only hides layers. The curve and the file are of them all.")
    if len(modules) > MAX_LAYERS:
        notes.append(f"Only the first {MAX_LAYERS:,} layers are drawn. The file has them all.")
    notes += _never_low(planned)
    if note := unscored_note(planned):
        notes.append(note)
    return PlanPage(
        run=found.run,
        notes=tuple(notes),
        scored=_scored(store, found),
        recipes=names,
        low=planned.low,
        cards=tuple(CARDS),
        cost_unit=planned.cost_unit,
        costs=tuple(planned.curve[index].cost for index in kept),
        damages=tuple(planned.curve[index].damage for index in kept),
        layers=tuple(Layer(module, dict(layers[module])) for module in modules[:MAX_LAYERS]),
    )


def plan_file(
    store: Store,
    run: RunName = None,
    *,
    at: Annotated[float | None, Option("A cost. Default: the safest plan's", Real)] = None,
    recipes: Choices = None,
    cost: Cost = "flops",
    card: Card = "h100",
    target: TargetName = None,
    exclude: Excluded = (),
    python: Annotated[bool, Option("A Python module instead of the target's YAML")] = False,
    where: Filter | None = None,
) -> PlanFile:
    """The first plan on the curve that costs no more than `at`, as a file for the target."""
    found, steps = store._run(run), where and where.steps
    names = _recipes(store, found, recipes, target)
    planned = _planned(store, found, names, cost, card, target, tuple(exclude), steps)
    assignment: dict[Key, str] = {}
    for point in planned.curve:
        assignment |= {Key(*change[:3]): change[3] for change in point.changes}
        if at is None or point.cost <= at:
            break
    else:
        raise InputError(f"The cheapest plan costs {point.cost:g}, which is over {at:g}.")
    chosen = files.plan_of(assignment)
    if target is None:
        return PlanFile("plan.yaml", files.yaml_text(chosen, [f"A plan for run {found.run}."]))
    text = analysis.export_plan(store, found.run, plan=chosen, target=target, python=python)
    return PlanFile("precision.py" if python or target == "torchao" else "precision.yaml", text)


def _never_low(planned: Planned) -> list[str]:
    """Why the cheapest plan too leaves some layers out of the low recipe."""
    changes = (change for point in planned.curve for change in point.changes)
    reached = {module for module, _, _, recipe in changes if recipe == planned.low}
    by_reason: dict[str | None, dict[str, None]] = collections.defaultdict(dict)
    for choice in planned.choices:
        if choice.module not in reached:
            by_reason[choice.reason][choice.module] = None
    return [
        f"No plan puts {next(iter(modules))}"
        f"{f' and {len(modules) - 1:,} more' if len(modules) > 1 else ''} in {planned.low}: {why}."
        for why, modules in list(by_reason.items())[:MAX_REASONS]
    ]


@remembered("sensitivity")
def _scored(store: Store, run: Run) -> tuple[str, ...]:
    rows = store._sql("SELECT DISTINCT recipe FROM sensitivity ORDER BY 1", None, [run])
    if not rows:
        raise NotFoundError(
            f"Run {run.run!r} has no sensitivity scores. Capture a backward pass with "
            'capture.attach(model, sensitivity=True, recipes=["mxfp8", "mxfp4"]).'
        )
    return tuple(rows["recipe"].to_pylist())


def _recipes(
    store: Store, run: Run, given: Sequence[str] | None, target: str | None
) -> tuple[str, ...]:
    scored = _scored(store, run)
    if given:
        return tuple(given)
    usable = [name for name in scored if target is None or name in TARGETS[target].recipes]
    if not usable:
        raise InputError(
            f"{target} has none of the recipes that the run scored. Capture with some of "
            f"{', '.join(TARGETS[str(target)].recipes)}."
        )
    low = "mxfp4" if "mxfp4" in usable else lowest_of(usable)
    mixes = target is None or not TARGETS[target].switches_gemms
    return ("mxfp8" if mixes and "mxfp8" in usable and low != "mxfp8" else NONE), low


@remembered("sensitivity", "tensors", "missed", most=4)
def _planned(
    store: Store,
    run: Run,
    recipes: tuple[str, ...],
    cost: str,
    card: str,
    target: str | None,
    exclude: tuple[str, ...],
    steps: Any,
) -> Planned:
    # The command line also takes a file, which a stranger must not be able to name.
    if card not in CARDS:
        raise InputError(f"card is one of {', '.join(CARDS)}, not {card[:80]!r}.")
    options = {"card": card, "target": target, "exclude": exclude, "steps": steps and list(steps)}
    return analysis.plan(store, run.run, recipes=recipes, **options, **_BUDGETS[cost])  # type: ignore[arg-type]
