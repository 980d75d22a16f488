"""The choices that each group of GEMMs has, given the pins and the target."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from fnmatch import fnmatchcase

from numscope.analysis.planning.budgets import Budget
from numscope.analysis.planning.scores import NONE, Key, Unit
from numscope.analysis.planning.solver import Option
from numscope.analysis.planning.targets import Target
from numscope.errors import InputError


def groups_of(units: list[Unit], tool: Target | None) -> list[list[Unit]]:
    """GEMMs that must be chosen together."""
    groups: dict[Hashable, list[Unit]] = defaultdict(list)
    for unit in units:
        names = tool.names_of(unit) if tool else []
        groups[tuple(names) or unit.key].append(unit)
    return list(groups.values())


def options_of(
    group: list[Unit],
    names: list[str],
    low: str,
    pins: Mapping[str, str],
    tool: Target | None,
    budget: Budget,
    limits: dict[Key, str],
) -> list[Option]:
    """`limits` is told why a GEMM has no choice."""
    if unscored := next((unit for unit in group if unit.unscored), None):
        why = f"{unscored.key.module} stays as it is, as {unscored.unscored}"
        limits.update((unit.key, why) for unit in group)
        others = {unit.key: NONE for unit in group if not unit.unscored}
        return [Option(others, sum(budget.cost(unit, NONE) for unit in group), 0.0)]
    modules = [unit.key.module for unit in group]
    pinned = {
        found[0]: pins[found[0]]
        for module in modules
        if (found := [pattern for pattern in pins if fnmatchcase(module, pattern)])
    }
    if len(set(pinned.values())) > 1:
        raise InputError(f"The pins {' and '.join(pinned)} differ, but the target fuses the two.")
    allowed = [*pinned.values()][:1] or names
    for unit, name in itertools.product(group, allowed):
        if name not in unit.damage:
            scored = ", ".join(recipe for recipe in unit.damage if recipe != NONE)
            raise InputError(
                f"{name} was not scored in {unit.key.module or 'the model'}, only {scored}. "
                f"Capture with it among the recipes."
            )
    obstacles = {
        name: next(filter(None, (_obstacle(unit, name, tool) for unit in group)), None)
        for name in allowed
    }
    if pinned and (obstacle := obstacles[allowed[0]]):
        raise InputError(f"{modules[0]} is pinned to {allowed[0]}, but {obstacle}.")
    if reason := (f"pinned by {next(iter(pinned))}" if pinned else obstacles[low]):
        limits.update((unit.key, reason) for unit in group)
    usable = [name for name in allowed if not obstacles[name]] or [NONE]
    gemms, options = list(dict.fromkeys(unit.key.gemm for unit in group)), []
    for combination in itertools.product(usable, repeat=len(gemms)):
        by_gemm = dict(zip(gemms, combination, strict=True))
        if tool is None or tool.allows(by_gemm):
            recipes = {unit.key: by_gemm[unit.key.gemm] for unit in group}
            cost = sum(budget.cost(unit, recipes[unit.key]) for unit in group)
            options.append(Option(recipes, cost, sum(u.damage[recipes[u.key]] for u in group)))
    return options


def _obstacle(unit: Unit, recipe: str, tool: Target | None) -> str | None:
    if math.isinf(unit.damage[recipe]):
        return f"{recipe} gives NaN or inf here"
    return tool.obstacle(unit, recipe) if tool else None
