"""`plan`: a recipe for each GEMM under a budget, with the reasons and the whole curve."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from numscope.analysis.planning import files, solver
from numscope.analysis.planning.budgets import (
    Budget,
    budget_from,
    lowest_of,
    spell_cost,
)
from numscope.analysis.planning.options import groups_of, options_of
from numscope.analysis.planning.scores import (
    GEMMS,
    NONE,
    Key,
    Unit,
    predict,
)
from numscope.analysis.planning.solver import Option
from numscope.analysis.planning.targets import Target, target_named
from numscope.analysis.planning.unscored import load_all_units
from numscope.config.shapes import NUMBERS, walk
from numscope.errors import InputError, did_you_mean
from numscope.formats import parse_scheme
from numscope.store.read.store import Store

Names = str | Sequence[str]


@dataclass(frozen=True)
class Choice:
    module: str
    product: str
    gemm: str
    recipe: str
    flops_share: float
    damage: float
    # Why it does not have the lowest recipe.
    reason: str | None


@dataclass(frozen=True)
class Point:
    """On the curve: the plan before it, with these GEMMs changed. The first lists them all."""

    cost: float
    damage: float
    changes: tuple[tuple[str, str, str, str], ...]


@dataclass(frozen=True)
class Planned:
    run: str
    low: str
    low_share: float
    # `high_share`, `bytes` or `seconds`. The last two are modelled.
    cost_unit: str
    budget: float
    cost: float
    damage: float
    predicted_loss_gap: float
    predicted_gradient_error: float
    choices: tuple[Choice, ...]
    curve: tuple[Point, ...]
    # Layers with a GEMM whose score is missing, on all steps or some. Such GEMMs stay as they are.
    unscored: tuple[str, ...]
    unscored_gemms: int
    # How many of those are of unknown size, and so are in neither `low_share` nor the budget.
    unsized_gemms: int
    # What a plan file holds. `simulate`, `validate` and `export_plan` take it.
    plan: dict[str, Any]


def plan(
    store: Store,
    run: str | None = None,
    *,
    recipes: Names,
    low_share: float | None = None,
    memory: str | None = None,
    step_time: str | None = None,
    card: str = "h100",
    gemms: Names = GEMMS,
    attention: bool = False,
    pin: Mapping[str, str] | None = None,
    exclude: Names = (),
    steps: Any = None,
    target: str | None = None,
) -> Planned:
    """The plan that does the least predicted damage within one budget. See docs/planning.md."""
    found, tool = store._run(run), target_named(target) if target else None
    names = list(dict.fromkeys(map(_recipe_name, _listed(recipes))))
    pins = {pattern: _recipe_name(recipe) for pattern, recipe in (pin or {}).items()}
    if len(names) < 2:
        raise InputError("Give two or more recipes to choose from, as in mxfp8,mxfp4 or none,fp8.")
    if tool:
        tool.check_recipes([*names, *pins.values()])
        planned_gemms = {gemm.lower() for gemm in _listed(gemms)}
        for name in names if tool.switches_gemms else ():
            if not tool.allows({gemm: name if gemm in planned_gemms else NONE for gemm in GEMMS}):
                raise InputError(f"{tool.gemm_rule}, such as {name}. Leave out gemms.")
    chosen = None if steps is None else walk(NUMBERS, steps)
    every = load_all_units(store, found, chosen)
    units = _selected(
        every,
        _listed(gemms),
        attention,
        [exclude] if isinstance(exclude, str) else exclude,
        pins,
        tool,
    )
    scored = [unit for unit in units if not unit.unscored]
    unscored = [unit for unit in units if unit.unscored]
    if not scored:
        raise InputError(
            f"None of the {len(units):,} GEMMs can be planned. In {units[0].key.module}, "
            f"{units[0].unscored}. Choose other steps, or capture again."
        )
    low = lowest_of(names)
    budget = budget_from(units, low, low_share, memory, step_time, card)

    limits: dict[Key, str] = {}
    groups = [
        options_of(group, names, low, pins, tool, budget, limits)
        for group in groups_of(units, tool)
    ]
    options = solver.solve(groups, budget.limit)
    if options is None:
        least = sum(min(option.cost for option in group) for group in groups)
        problem = _out_of_reach(budget, least, low, list(dict.fromkeys(limits.values())))
        if unscored:
            problem += f" Or exclude the layers of the {len(unscored):,} GEMMs that lack a score."
        raise InputError(problem)
    assignment = {key: recipe for option in options for key, recipe in option.recipes.items()}
    assignment = {unit.key: assignment[unit.key] for unit in scored}
    reasons = _reasons(groups, options, low) | limits
    total = sum(unit.flops for unit in units)
    choices = tuple(
        Choice(
            *u.key,
            recipe,
            u.flops / total,
            u.damage[recipe],
            None if recipe == low else reasons[u.key],
        )
        for u, recipe in zip(scored, assignment.values(), strict=True)
    )
    return Planned(
        found.run,
        low,
        sum(unit.flops for unit in scored if assignment[unit.key] == low) / total,
        budget.unit,
        budget.limit,
        sum(option.cost for option in options),
        sum(option.damage for option in options),
        *predict(scored, assignment),
        choices,
        _curve(groups),
        tuple(dict.fromkeys(unit.key.module for unit in unscored)),
        len(unscored),
        sum(not unit.shapes for unit in unscored),
        files.plan_of(assignment),
    )


def unscored_note(planned: Planned) -> str | None:
    """Says how many GEMMs the plan could not judge, and what that means for its figures."""
    if not planned.unscored:
        return None
    note = (
        f"{planned.unscored_gemms:,} GEMMs in {len(planned.unscored):,} layers, such as "
        f"{planned.unscored[0]}, have no score on some or all steps, and stay as they are. "
        "Capture missed them, or no gradient reached them."
    )
    if planned.unsized_gemms:
        note += f" The size of {planned.unsized_gemms:,} is unknown, so no figure counts them."
    return note


def _listed(names: Names) -> list[str]:
    given = names.split(",") if isinstance(names, str) else names
    return [str(name).strip() for name in given if str(name).strip()]


def _recipe_name(text: str) -> str:
    return NONE if str(text).strip().lower() == NONE else parse_scheme(text).name


def _selected(
    units: list[Unit],
    gemms: list[str],
    attention: bool,
    exclude: Sequence[str],
    pins: Mapping[str, str],
    tool: Target | None,
) -> list[Unit]:
    gemms, modules = [gemm.lower() for gemm in gemms], {unit.key.module for unit in units}
    if not gemms or set(gemms) - set(GEMMS):
        raise InputError(f"gemms takes some of {', '.join(GEMMS)}, not {','.join(gemms)[:80]!r}.")
    if tool and not tool.switches_gemms and set(gemms) != set(GEMMS):
        raise InputError(f"{tool.name} gives a layer one recipe for all GEMMs. Leave out gemms.")
    if attention and all(unit.key.product == "linear" for unit in units):
        raise InputError("The run has no scores of attention. Capture with sensitivity='both'.")
    for pattern in exclude:
        if not any(fnmatchcase(module, pattern) for module in modules):
            raise InputError(
                f"The pattern {pattern!r} matches no scored module.{did_you_mean(pattern, modules)}"
                " Patterns match whole names, as in '*.down_proj'."
            )
    selected = [
        unit
        for unit in units
        if unit.key.gemm in gemms
        and (attention or unit.key.product == "linear")
        and not any(fnmatchcase(unit.key.module, pattern) for pattern in exclude)
    ]
    if not selected:
        raise InputError("gemms and exclude leave nothing to plan. Widen them.")
    free = {unit.key.module for unit in selected}
    for pattern in pins:
        if not (pinned := {module for module in free if fnmatchcase(module, pattern)}):
            raise InputError(
                f"The pin {pattern!r} matches no layer that is planned and not yet pinned. "
                "Patterns match whole names, as in '*.down_proj' or '*.self_attn.*'."
            )
        free -= pinned
    return selected


def _reasons(groups: list[list[Option]], chosen: list[Option], low: str) -> dict[Key, str]:
    damage, reasons = sum(option.damage for option in chosen), dict[Key, str]()
    for group, option in zip(groups, chosen, strict=True):
        lowest = [other for other in group if set(other.recipes.values()) == {low}]
        if not lowest or lowest[0] is option:
            continue
        added = lowest[0].damage - option.damage
        if lowest[0].cost >= option.cost:
            reason = f"{low} would save nothing"
        elif damage:
            together = f" in its {len(option.recipes)} GEMMs" if len(option.recipes) > 1 else ""
            share = 100 * added / damage
            digits = f"{share:,.0f}" if abs(share) >= 100 else f"{share:.3g}"
            reason = f"{low}{together} would add {digits}% to the plan's damage"
        else:
            reason = "the budget is met without it"
        reasons |= dict.fromkeys(option.recipes, reason)
    return reasons


def _curve(groups: list[list[Option]]) -> tuple[Point, ...]:
    def changes(options: list[Option]) -> tuple[tuple[str, str, str, str], ...]:
        return tuple((*key, recipe) for o in options for key, recipe in o.recipes.items())

    start = solver.safest(groups)
    points = [Point(sum(o.cost for o in start), sum(o.damage for o in start), changes(start))]
    for step in solver.descent(groups):
        cost = max(0.0, points[-1].cost + step.after.cost - step.before.cost)
        damage = points[-1].damage + step.after.damage - step.before.damage
        points.append(Point(cost, damage, changes([step.after])))
    return tuple(points)


def _out_of_reach(budget: Budget, least: float, low: str, limits: list[str]) -> str:
    why = f" For some layers: {'; '.join(limits[:3])}." if limits else ""
    if budget.unit == "high_share":
        most = math.floor(1e4 * max(0, 1 - least)) / 1e4
        if not most:
            return f"None of the FLOPs can be in {low}.{why} Choose another recipe or target."
        return f"At most {most:g} of the FLOPs can be in {low}.{why} Lower the share."
    if budget.unit == "seconds":
        why += " A format that the card lacks earns no speed, and casts take time."
    return (
        f"The cheapest plan takes {spell_cost(budget.unit, least)}, over the budget of "
        f"{spell_cost(budget.unit, budget.limit)}.{why} Raise it, or add a lower recipe."
    )
