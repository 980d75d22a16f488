"""Picks one alternative in each group, for the least damage within a budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numscope.analysis.precision.scores.gemms import Assignment

SOLVER_SECONDS = 20.0
# Sums of costs are rounded, so a budget that is met exactly may seem missed by this share.
SLACK = 1e-12


@dataclass(frozen=True)
class Alternative:
    """One way to give recipes to a group of GEMMs that are chosen together."""

    recipes: Assignment
    cost: float
    damage: float


Alternatives = Sequence[Alternative]


@dataclass(frozen=True)
class Downgrade:
    """A change from one alternative of a group to a cheaper one."""

    group: int
    before: Alternative
    after: Alternative

    @property
    def price(self) -> float:
        return (self.after.damage - self.before.damage) / (self.before.cost - self.after.cost)


def safest(groups: Sequence[Alternatives]) -> list[Alternative]:
    return [min(group, key=lambda own: (own.damage, own.cost)) for group in groups]


def descent(groups: Sequence[Alternatives]) -> list[Downgrade]:
    """List the changes from the safest plan to the cheapest.

    After each change, no plan that is as cheap does less damage.
    """
    priced: list[tuple[float, Downgrade]] = []
    for index, (group, now) in enumerate(zip(groups, safest(groups), strict=True)):
        price = -math.inf
        while cheaper := [Downgrade(index, now, other) for other in group if other.cost < now.cost]:
            step = min(cheaper, key=lambda step: (step.price, -step.after.cost))
            # A group's prices rise, but rounding must not put its changes out of order.
            price, now = max(price, step.price), step.after
            priced.append((price, step))
    return [step for _, step in sorted(priced, key=lambda pair: pair[0])]


def solve(groups: Sequence[Alternatives], limit: float) -> list[Alternative] | None:
    """Choose an alternative in each group, or return None if none is cheap enough."""
    chosen = safest(groups)
    cost = whole = sum(alternative.cost for alternative in chosen)
    limit += SLACK * whole
    if cost <= limit:
        return chosen
    for step in descent(groups):
        chosen[step.group], cost = step.after, cost + step.after.cost - step.before.cost
        if cost <= limit:
            break
    else:
        return None
    # The descent may overshoot by one step. The solver fills the budget, if that does better.
    exact = _by_milp(groups, limit, sum(alternative.damage for alternative in chosen))
    plans = [plan for plan in (exact, chosen) if plan and sum(own.cost for own in plan) <= limit]
    return min(plans or [chosen], key=lambda plan: sum(alternative.damage for alternative in plan))


def _by_milp(
    groups: Sequence[Alternatives], limit: float, bound: float
) -> list[Alternative] | None:
    # SciPy takes a third of a second to load, which no other analysis should wait for.
    from scipy import sparse
    from scipy.optimize import Bounds, LinearConstraint, milp

    if not bound or not limit > 0:
        return None
    # Damages span many orders of magnitude, and the solver's tolerances are absolute.
    usable = [(i, own) for i, group in enumerate(groups) for own in group if own.damage <= bound]
    rows = [index for index, _ in usable]
    one_each = sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    costs = np.array([[own.cost / limit * 1e6 for _, own in usable]])
    result = milp(
        np.array([own.damage / bound * 1e6 for _, own in usable]),
        constraints=[LinearConstraint(one_each, 1, 1), LinearConstraint(costs, ub=1e6)],
        integrality=np.ones(len(usable)),
        bounds=Bounds(0, 1),
        options={"time_limit": SOLVER_SECONDS, "mip_rel_gap": 1e-4},
    )
    if result.x is None:
        return None
    return [own for (_, own), taken in zip(usable, result.x, strict=True) if taken > 0.5]
