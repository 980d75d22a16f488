"""A comparison is equal only if everything was compared."""

import math

import pytest
import torch
from torch import nn

import numscope
from numscope import analysis, capture
from numscope.schema.records import Missed, Scalar
from tests.capture.loops import inputs, mlp, tiny, tokens
from tests.records import record_of, writer_for

X = torch.arange(8.0).reshape(2, 4)


def raw(x=X, **site):
    return record_of(x, raw=True, **site)


def compared(folder, mine, theirs, **options):
    for run, records in (("a", mine), ("b", theirs)):
        writer_for(folder, run).write([raw(module="shared"), *records])
    return analysis.compare(numscope.open(folder), "a", other_run="b", **options)


@pytest.mark.quick
def test_all_compared_and_alike_is_equal(tmp_path):
    assert compared(tmp_path, [raw()], [raw()], elementwise=True).outcome == "equal"


@pytest.mark.parametrize(
    ("mine", "theirs", "elementwise", "why"),
    [
        ([raw()], [], False, "on this side only, such as m input"),
        pytest.param(
            [], [raw(step=1)], False, "Only the other side has steps 1", marks=pytest.mark.thorough
        ),
        pytest.param(
            [raw()],
            [raw(), raw(micro_batch=1)],
            False,
            "differ in size",
            marks=pytest.mark.thorough,
        ),
        ([raw(X * math.nan)], [raw(X * math.nan)], False, "NaN and no finite value on both"),
        pytest.param(
            [],
            [Missed(0, 0, 0, "failed", "It broke.", "m")],
            False,
            "It broke",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            [],
            [Scalar(0, 5, 0, "loss", math.nan)],
            False,
            "The other side met NaN or inf",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            [raw()], [raw(X.reshape(4, 2))], True, "different shapes", marks=pytest.mark.thorough
        ),
        pytest.param(
            [raw()], [record_of(X)], True, "lack their true values", marks=pytest.mark.thorough
        ),
        pytest.param(
            [raw()], [raw(), raw(micro_batch=1)], True, "no partner", marks=pytest.mark.thorough
        ),
    ],
)
def test_what_was_not_compared_is_not_equal(tmp_path, mine, theirs, elementwise, why):
    result = compared(tmp_path, mine, theirs, elementwise=elementwise)
    assert result.outcome == "unknown"
    assert why in result.summary


@pytest.mark.thorough
def test_a_difference_that_was_seen_stands(tmp_path):
    assert compared(tmp_path, [raw(), raw(step=1)], [raw(X * 0)]).outcome == "different"


def test_cached_decoding_is_not_blamed_for_its_shapes(tmp_path):
    ids = tokens(0, 1, 4)
    for run, gain in (("whole", 1), ("cached", 1), ("changed", 2)):
        model = tiny("llama").eval()
        model.model.layers[1].input_layernorm.weight.data *= gain
        with capture.attach(model, tmp_path, run, every=1, raw=True, recipes=[]), torch.no_grad():
            cache = None
            for part in ids.split(4 if run == "whole" else 1, 1):
                cache = model(part, past_key_values=cache, use_cache=True).past_key_values
    store = numscope.open(tmp_path)
    for other in ("cached", "changed"):
        for elementwise in (False, True):
            found = analysis.compare(store, "whole", other_run=other, elementwise=elementwise)
            assert (found.outcome, found.first) == ("unknown", None)


def test_a_whole_pass_and_one_token_at_a_time_cannot_be_subtracted(tmp_path):
    settings = {"raw": True, "evaluation": True, "recipes": []}
    for run, tokens_a_pass, gain in (("whole", 3, 1), ("cached", 1, 2)):
        model = nn.Sequential(nn.LayerNorm(8), mlp()).eval()
        model[0].weight.data *= gain
        with capture.attach(model, tmp_path, run, **settings), torch.no_grad():
            for own in inputs(0, (1, 3, 8)).split(tokens_a_pass, 1):
                model(own)
    store = numscope.open(tmp_path)
    result = analysis.compare(store, "whole", other_run="cached", elementwise=True)
    assert result.outcome == "unknown"
    assert "different shapes" in result.summary
    assert not any("raw" in note for note in result.notes)


@pytest.mark.parametrize(
    ("extra", "outcome"),
    [
        ([], "equal"),
        pytest.param([raw(module="alone")], "unknown", marks=pytest.mark.thorough),
        pytest.param(
            [raw(X * math.nan, module="nan", rank=rank) for rank in range(2)],
            "unknown",
            marks=pytest.mark.thorough,
        ),
        ([Missed(0, 0, 2, "dropped", "The store was behind.")], "unknown"),
        ([raw(X * 100**rank, module="odd", rank=rank) for rank in range(2)], "different"),
    ],
)
def test_no_rank_stands_out_only_if_all_were_compared(tmp_path, extra, outcome):
    writer_for(tmp_path).write([raw(rank=0), raw(rank=1), *extra])
    assert analysis.odd_rank(numscope.open(tmp_path)).outcome == outcome
