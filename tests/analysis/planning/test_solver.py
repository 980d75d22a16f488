"""The solver against SciPy's exact one, and against the bound that a fractional plan gives."""

import math
import random

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from numscope.analysis.planning import solver
from numscope.analysis.planning.solver import Alternative

pytestmark = pytest.mark.quick


def problem(seed, count):
    """Sizes are all different, or a few that repeat beside one as large as a vocabulary's head."""
    draw, groups = random.Random(seed), []
    for index in range(count):
        size = draw.uniform(1, 9) if seed % 2 else draw.choice([1, 1, 4]) if index else count / 2
        damage = size * draw.lognormvariate(0, draw.choice([0.1, 2]) if index else 0.1)
        shares = [(1, 0), (0.5, draw.uniform(0.05, 0.7)), (0.25, 1)][: draw.randint(2, 3)]
        groups.append([Alternative({}, size * cost, damage * harm) for cost, harm in shares])
    least, most = (sum(end(own.cost for own in group) for group in groups) for end in (min, max))
    return groups, least + draw.uniform(0.1, 0.9) * (most - least)


def least_damage(groups, limit, whole=True):
    rows = [index for index, group in enumerate(groups) for _ in group]
    costs, damages = np.array([(own.cost, own.harm) for group in groups for own in group]).T
    one_each = sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    limits = [LinearConstraint(one_each, 1, 1), LinearConstraint(costs, ub=limit)]
    options = {"mip_rel_gap": 1e-7}
    return milp(
        damages, integrality=whole, bounds=Bounds(0, 1), constraints=limits, options=options
    ).fun


def solved(groups, limit):
    plan = solver.solve(groups, limit)
    assert all(own in group for own, group in zip(plan, groups, strict=True))
    assert math.fsum(own.cost for own in plan) <= limit * (1 + 1e-11)
    return sum(own.harm for own in plan)


@pytest.mark.parametrize("seed", range(12))
def test_the_damage_is_the_least_to_within_the_tolerance(seed):
    groups, limit = problem(seed, 40)
    assert solved(groups, limit) == pytest.approx(least_damage(groups, limit), rel=1.01e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("cut", ["SOLVER_SECONDS", "MAX_SEARCHED", "MAX_PARTIAL_PLANS"])
def test_a_search_that_is_cut_short_is_off_by_at_most_one_step(monkeypatch, seed, cut):
    groups, limit = problem(seed, 40)
    monkeypatch.setattr(solver, cut, -1 if cut == "SOLVER_SECONDS" else 1)
    step = max(own.after.harm - own.before.harm for own in solver.descent(groups))
    assert solved(groups, limit) <= least_damage(groups, limit, whole=False) + step


def test_many_small_gemms_go_low_in_place_of_a_head_that_is_too_large():
    head = [Alternative({}, 5000, 0), Alternative({}, 0, 5000)]
    experts = [[Alternative({}, 1, 0), Alternative({}, 0, 1.5 + n / 1e4)] for n in range(5000)]
    # The head does the least damage for its size, but only 2,000 must be saved.
    assert solved([head, *experts], 8000) == pytest.approx(sum(g[1].harm for g in experts[:2000]))


def test_everything_can_go_low_however_many_costs_are_added_up():
    groups = [[Alternative({}, 1 / 30_000, 0), Alternative({}, 0, 1)]] * 30_000
    assert solved(groups, 0) == 30_000
