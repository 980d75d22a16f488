"""Verdicts on loss curves whose truth is known."""

import math

import numpy as np
import pytest
from scipy import stats

from numscope.simulation.trial.comparison import compare
from numscope.simulation.trial.runs import Ending, Record, merge_ranks

pytestmark = pytest.mark.quick

# It falls from 5 to 2, where the limit is 0.02.
FALLING = np.r_[np.linspace(5, 2, 50), np.full(50, 2.0)]


def record(losses, **fields):
    same = {"start": "weights", "inputs": ["data"] * len(losses), "has_rounded": True}
    return Record(**{"ending": Ending.FINISHED, "losses": list(losses)} | same | fields)


def judged(recipe, baseline=FALLING, noise=(0.001, -0.001, 0.001), tolerance=1.0, **fields):
    noise_runs = [record(baseline + gap) for gap in noise]
    recipe = recipe if isinstance(recipe, Record) else record(recipe)
    return compare(record(baseline, **fields), noise_runs, [("x", recipe)], tolerance).recipes[0]


def test_the_gap_is_the_mean_of_the_last_quarter():
    assert judged(FALLING + np.arange(100) / 100).loss_gap == pytest.approx(0.87)


def test_the_noise_is_students_bound_on_the_noise_runs_gaps():
    expected = stats.t.ppf(0.975, 2) * math.sqrt((0.003**2 + 0.004**2) / 2)
    assert judged(FALLING + 0.01, noise=(0.003, -0.004)).noise == pytest.approx(expected)


@pytest.mark.parametrize(
    ("gap", "noise", "verdict"),
    [
        (0.001, 0.001, "level"),
        (0.015, 0.001, "level"),
        (-0.5, 0.001, "level"),
        (0.018, 0.001, "cannot tell"),
        (0.022, 0.001, "cannot tell"),
        (0.024, 0.001, "behind"),
        (0.001, 0.01, "cannot tell"),
        (0.3, 0.1, "cannot tell"),
        (0.4, 0.1, "behind"),
    ],
)
def test_a_verdict_holds_at_both_ends_of_the_noise(gap, noise, verdict):
    assert judged(FALLING + gap, noise=(noise, -noise, noise)).verdict == verdict


def test_the_tolerance_moves_the_limit():
    assert judged(FALLING + 0.05, tolerance=3).verdict == "level"


def test_a_harmless_run_is_beyond_the_noise_at_most_once_in_twenty():
    random, beyond = np.random.default_rng(0), []
    for _ in range(400):
        baseline, recipe, *others = (FALLING + gap for gap in random.normal(0, 0.05, 5))
        result = compare(record(baseline), [*map(record, others)], [("x", record(recipe))], 1)
        beyond.append(abs(result.recipes[0].loss_gap) > result.recipes[0].noise)
    assert 0.005 < np.mean(beyond) <= 0.06


def test_a_stall_is_behind_though_the_loss_falls_by_under_one_percent():
    assert judged(np.full(100, 2.015), 2 + (FALLING - 2) / 200).verdict == "behind"


def test_a_trifle_is_level_though_the_loss_falls_to_zero():
    assert judged(FALLING - 1.998, FALLING - 1.999).verdict == "level"


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_level_if_the_loss_does_not_fall(seed):
    flat = np.random.default_rng(seed).normal(2, 0.1, 100)
    assert "does not fall" in judged(flat + 0.001, flat).reason


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (lambda: judged(FALLING[::10] + 1, FALLING[::10]), "needs at least 20"),
        (lambda: judged(FALLING + 1e-3, ending=Ending.EARLY), "--steps 100"),
        (lambda: judged(record(FALLING + 1e-3, has_rounded=False)), "changes nothing"),
        (lambda: judged(FALLING), "changes nothing"),
        (lambda: judged(FALLING + 1e-3, noise=(0, 0, 0)), "no noise floor"),
        (lambda: judged(FALLING + 1e-3, noise=(1e-3,)), "no noise floor"),
        (lambda: judged(FALLING + 1e-3, noise=(1e-3, 1e-3, math.nan)), "unstable"),
        (lambda: judged(FALLING * math.nan, noise=(1e-3, 1e-3, math.nan)), "unstable"),
        (lambda: judged(FALLING, FALLING * math.nan), "with no rounding at all"),
        (lambda: judged(FALLING[:60]), "only 60 of 100"),
        (lambda: judged(np.r_[FALLING[:90], math.inf, FALLING[91:]]), "some of the last"),
        (lambda: judged(record(FALLING + 1e-3, misses=["no head"])), "no head"),
        (lambda: judged(record(FALLING + 1, start="other")), "same weights"),
        (lambda: judged(record(FALLING + 1, inputs=["data", "other"])), "differ on step 1"),
    ],
)
def test_it_cannot_tell_and_says_why(row, cause):
    assert row().verdict == "cannot tell"
    assert cause in row().reason


def test_runs_on_other_data_have_no_gap():
    assert judged(record(FALLING + 1, inputs=["other"])).loss_gap is None


def test_a_loss_that_stays_nan_has_diverged():
    row = judged(np.r_[FALLING[:7], np.full(93, math.nan)])
    assert row.verdict == "diverged"
    assert "from step 7" in row.reason
    assert row.loss_gap == math.inf


def test_the_first_rank_to_fail_is_the_cause():
    ranks = [Record(error="reset", rank=0, time=2), Record(error="bug", rank=1, time=1)]
    assert merge_ranks(ranks).error == "bug"


def test_a_rank_without_a_loss_is_left_out_of_the_mean():
    assert merge_ranks([record([None]), record([1.0]), record([2.0])]).losses == [1.5]


def test_a_loss_that_is_clearly_doubled_is_not_level_however_far_it_fell():
    row = judged(FALLING - 1.998, FALLING - 1.999, noise=(1e-5, -1e-5, 1e-5))
    assert row.verdict == "cannot tell"
    assert "100% above" in row.reason
