"""Runs that diverged, triggered steps, optimizer state, and options in the wrong place."""

import math
import threading

import pytest
import torch

import numscope
from numscope import analysis
from numscope.analysis import Filter
from numscope.errors import InputError
from numscope.store.maintenance.background import repeating
from tests.records import record_of, writer_for

X = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
NAN = torch.full_like(X, math.nan)


def stored(folder, *records, run="run"):
    writer_for(folder, run, 0, '{"recipes": ["fp8"]}').write(list(records))
    return numscope.open(folder)


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    records = [
        record_of(x, ["fp8"], True, step=step, role=role, execution_order=order)
        for step, x in enumerate([X, 2 * X, NAN])
        for order, role in enumerate(["input", "weight"])
    ]
    return stored(tmp_path_factory.mktemp("diverged"), *records)


@pytest.mark.parametrize(
    "name", ["overflow", "scaling", "mx_scaling", "drift", "outliers", "block_loss"]
)
def test_a_nan_is_noted_only_where_it_is_covered(diverged, name):
    for steps, noted in {"0-1": False, "0-2": True}.items():
        notes = getattr(analysis, name)(diverged, where=Filter(steps=steps)).notes
        assert any("NaN" in note for note in notes) == noted


def test_nothing_but_nan_is_not_flawless(diverged):
    where = Filter(steps=2)
    assert math.isnan(analysis.overflow(diverged, where=where).rows[0].lowest_sqnr_db.value)
    [verdict] = analysis.verdicts(diverged, where=where).verdicts
    assert verdict.verdict == "unsafe"
    assert math.isnan(verdict.sqnr_db)
    assert analysis.mx_scaling(diverged, where=where).standings == ()
    assert math.isnan(analysis.block_loss(diverged, where=where).rows[0].lowest_sqnr.sqnr_db)
    assert analysis.outliers(diverged, where=where).rows[0].non_finite == X.numel()
    first = analysis.compare(diverged, where=Filter(steps=0), other_step=2).first
    assert (first.amax, first.difference) == (X.abs().max().item(), math.inf)
    assert math.isnan(first.other_rms)


def test_a_step_of_nan_is_no_drift_to_zero(diverged):
    row = analysis.drift(diverged).rows[0]
    assert (row.steps, row.amax_ratio, row.rms_ratio) == ((0, 1), 2, pytest.approx(2))
    assert analysis.drift(diverged, where=Filter(steps="1-2")).rows == ()


def test_gemm_error_names_the_true_obstacle(diverged):
    assert analysis.gemm_error(diverged).steps == (0, 1)
    with pytest.raises(InputError, match=r"NaN or inf\. Choose other steps"):
        analysis.gemm_error(diverged, where=Filter(steps=2))


def test_a_verdict_blames_the_earliest_nan(tmp_path):
    roles = enumerate(["output", "grad_output"])
    records = [record_of(NAN, ["fp16"], role=role, execution_order=i) for i, role in roles]
    [verdict] = analysis.verdicts(stored(tmp_path, *records), recipes="fp16").verdicts
    assert verdict.role == "output"


def test_a_module_that_a_trigger_added_has_no_drift_of_its_own(tmp_path):
    usual = [record_of(X, module="fc", step=step) for step in (0, 1)]
    store = stored(tmp_path, *usual, record_of(100 * X, module="norm", step=1))
    result = analysis.drift(store)
    assert [(row.module, row.largest_jump_step) for row in result.rows] == [("fc", 1)]
    assert "fewer than two steps" in result.notes[0]
    assert "different numbers of tensors" in analysis.drift(store, by=[]).notes[0]


def test_optimizer_state_diverges_after_its_cause(tmp_path):
    for run, x in {"a": X, "b": 2 * X}.items():
        roles = enumerate(["input", "param_grad", "param_state"])
        records = [record_of(x, role=role, execution_order=i) for i, role in roles]
        store = stored(tmp_path, *records, run=run)
    result = analysis.compare(store, "a", other_run="b")
    assert [row.role for row in result.rows] == ["input", "param_grad", "param_state"]
    assert result.first.role == "input"


def test_a_role_that_is_named_is_measured_or_noted(tmp_path):
    store = stored(tmp_path, record_of(X, raw=True), record_of(X, role="param_state"))
    result = analysis.overflow(store, recipes="fp8,fp16", where=Filter(roles="input,PARAM_STATE"))
    assert [row.recipe for row in result.rows if row.role == "param_state"] == ["fp16"]
    assert result.notes == ("No GEMM reads param_state, so it is left out for fp8.",)
    with pytest.raises(InputError, match="No GEMM reads or gives param_state"):
        analysis.gemm_error(store, where=Filter(roles="param_state"))


def test_background_work_outlives_a_failure(caplog):
    calls, twice = [], threading.Event()

    def work(stop):
        calls.append(stop)
        if len(calls) == 1:
            raise ValueError
        twice.set()

    with repeating("work", work, 0.001):
        assert twice.wait(10)
    assert calls[0].is_set()
    assert "work failed" in caplog.text
