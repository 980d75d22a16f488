"""Picks one alternative in each group, for the least harm within a budget.

This is the multiple-choice knapsack problem. The `descent` solves it if the last change may be made
in part, which bounds the least harm from below. `solve` then tries every way to choose in the
groups that could close the gap, and lets the descent choose in the others.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numscope.analysis.precision.scores.gemms import Assignment

SOLVER_SECONDS = 20.0
# Sums of costs are rounded, so a budget that is met exactly may seem missed by this share.
SLACK = 1e-12
# The search ends once no plan can do this share less harm.
TOLERANCE = 1e-4
# It tries all ways in at most so many groups, and follows at most so many partial plans.
MAX_SEARCHED, MAX_PARTIAL_PLANS = 1024, 2048


@dataclass(frozen=True, slots=True)
class Alternative:
    """One way to give recipes to a group of GEMMs that are chosen together."""

    recipes: Assignment
    cost: float
    # What the plan keeps small: the GEMMs' damage, or their loss gap.
    harm: float


Alternatives = Sequence[Alternative]


@dataclass(frozen=True, slots=True)
class Downgrade:
    """A change from one alternative of a group to a cheaper one."""

    group: int
    before: Alternative
    after: Alternative

    @property
    def price(self) -> float:
        return (self.after.harm - self.before.harm) / (self.before.cost - self.after.cost)


def safest(groups: Sequence[Alternatives]) -> list[Alternative]:
    return [min(group, key=lambda own: (own.harm, own.cost)) for group in groups]


def descent(groups: Sequence[Alternatives]) -> list[Downgrade]:
    """List the changes from the safest plan to the cheapest.

    After each change, no plan that is as cheap does less harm.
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


def solve(
    groups: Sequence[Alternatives], limit: float, steps: Sequence[Downgrade] | None = None
) -> list[Alternative] | None:
    """Choose an alternative in each group, or return None if none is cheap enough.

    The harm is within `TOLERANCE` of the least, unless the search meets one of its limits. Even
    then it exceeds the least by no more than one of the `steps`, which are the groups' descent.
    """
    chosen, steps = safest(groups), descent(groups) if steps is None else steps
    whole = math.fsum(alternative.cost for alternative in chosen)
    limit += SLACK * whole
    if whole <= limit:
        return chosen
    rest = _Descent(groups, steps)
    if rest.costs[-1] > limit:
        return None
    searched, picks, last = _search(groups, rest, limit)
    for step in steps[:last]:
        chosen[step.group] = step.after
    for group, pick in zip(searched, picks, strict=True):
        chosen[group] = groups[group][pick]
    return chosen


class _Descent:
    """The cost and harm of the groups not yet searched, before each step and after the last."""

    def __init__(self, groups: Sequence[Alternatives], steps: Sequence[Downgrade]) -> None:
        self._groups = np.array([step.group for step in steps], int)
        self._saved = np.array([step.before.cost - step.after.cost for step in steps])
        self._added = np.array([step.after.harm - step.before.harm for step in steps])
        self._cheapest = np.array([min(own.cost for own in group) for group in groups])
        self._safest = np.array([min(own.harm for own in group) for group in groups])
        self._add_up()

    def leave_out(self, group: int) -> None:
        own = self._groups == group
        self._saved[own] = self._added[own] = 0
        self._cheapest[group] = self._safest[group] = 0
        self._add_up()

    def _add_up(self) -> None:
        # Summed from the cheap end, so that rounding cannot put the cheapest plan over a budget.
        self.costs = self._cheapest.sum() + np.append(np.cumsum(self._saved[::-1])[::-1], 0)
        self.harms = self._safest.sum() + np.append(0, np.cumsum(self._added))

    def within(self, room: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return how many steps each budget takes, their harm, and the least that any plan has.

        No budget may be under the cheapest plan's cost.
        """
        steps = len(self.costs) - np.searchsorted(self.costs[::-1], room, "right")
        before = np.maximum(steps - 1, 0)
        saved = np.where(steps, self.costs[before] - self.costs[steps], 1)
        needless = (room - self.costs[steps]) / saved * (self.harms[steps] - self.harms[before])
        return steps, self.harms[steps], self.harms[steps] - needless


def _search(
    groups: Sequence[Alternatives], rest: _Descent, limit: float
) -> tuple[list[int], list[int], int]:
    """Return some groups, the alternative of each, and how many steps the other groups take."""
    deadline = time.monotonic() + SOLVER_SECONDS
    [last], [best], [least] = rest.within(np.array([limit]))
    if least >= best * (1 - TOLERANCE):
        return [], [], last
    price = (rest.harms[last] - rest.harms[last - 1]) / (rest.costs[last - 1] - rest.costs[last])
    searched = _worth_searching(groups, price, best - least)
    # For each searched group, the ways that were kept: an earlier partial plan and an alternative.
    ways: list[np.ndarray] = []
    costs, harms, picks = np.zeros(1), np.zeros(1), list[int]()
    for group in searched:
        if not len(costs) or time.monotonic() > deadline:
            break
        rest.leave_out(group)
        costs = np.add.outer(costs, [own.cost for own in groups[group]]).ravel()
        harms = np.add.outer(harms, [own.harm for own in groups[group]]).ravel()
        kept = np.lexsort((harms, costs))
        kept = kept[limit - costs[kept] >= rest.costs[-1]]
        # A partial plan is needless beside a cheaper one that does no more harm.
        kept = kept[harms[kept] < np.minimum.accumulate(np.append(np.inf, harms[kept]))[:-1]]
        steps, reached, bounds = rest.within(limit - costs[kept])
        reached, bounds = reached + harms[kept], bounds + harms[kept]
        if reached.min(initial=np.inf) < best:
            way, last, best = kept[reached.argmin()], steps[reached.argmin()], reached.min()
            picks = _picks([len(groups[own]) for own in searched[: len(ways) + 1]], ways, way)
        order = np.argsort(bounds, kind="stable")[:MAX_PARTIAL_PLANS]
        ways.append(kept[order[bounds[order] < best * (1 - TOLERANCE)]])
        costs, harms = costs[ways[-1]], harms[ways[-1]]
    return searched[: len(picks)], picks, last


def _worth_searching(groups: Sequence[Alternatives], price: float, gap: float) -> list[int]:
    """List the groups in which a better plan could choose otherwise, the costliest first.

    With cost valued at the last step's `price`, choosing otherwise loses at least a group's regret.
    """
    found = []
    for index, group in enumerate(groups):
        values = sorted(own.harm + price * own.cost for own in group)
        if values[1:] and (regret := values[1] - values[0]) <= gap:
            span = max(own.cost for own in group) - min(own.cost for own in group)
            found.append((-span, regret, index))
    return [index for _, _, index in sorted(found)[:MAX_SEARCHED]]


def _picks(sizes: list[int], ways: list[np.ndarray], way: int) -> list[int]:
    """Trace a way in the last group back to each group's alternative."""
    picks = []
    for size, before in zip(sizes[::-1], [*ways[::-1], np.zeros(1, int)], strict=True):
        plan, pick = divmod(way, size)
        picks.append(int(pick))
        way = before[plan]
    return picks[::-1]
