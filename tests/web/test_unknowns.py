"""The views and the API count what was not seen, and are never stale about it."""

import math

import pytest

from numscope.schema.records import Missed, Scalar
from tests.analysis.incomplete import LIMITS, LOST, job, layers
from tests.api.clients import client_for, view
from tests.records import record_of, writer_for
from tests.web.unknowns import ODD, fill_unknowns, write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fill_unknowns(folder := tmp_path_factory.mktemp("store"))
    return folder


@pytest.fixture
def client(folder):
    return client_for(folder)


@pytest.mark.parametrize(
    ("run", "other", "outcome", "ratio"),
    [
        ("whole", "zeros", "different", 0),
        pytest.param("zeros", "whole", "different", "Infinity", marks=pytest.mark.thorough),
        ("whole", "one NaN", "different", None),
        ("one NaN", "one NaN", "unknown", None),
    ],
)
def test_zeros_and_nans_are_the_largest_differences(client, run, other, outcome, ratio):
    page = view(client, "compare", run=run, other_run=other)
    assert page["outcome"] == outcome
    assert page["differences"][0]["layer"] == ODD
    assert page["differences"][0]["amax_ratio"] == ratio


@pytest.mark.parametrize(
    ("other", "outcome"),
    [
        ("whole", "equal"),
        ("missed", "unknown"),
        pytest.param("NaN loss", "unknown", marks=pytest.mark.thorough),
    ],
)
def test_the_page_and_the_api_give_the_same_outcome(client, other, outcome):
    options = {"run": "whole", "other_run": other}
    assert view(client, "compare", **options)["outcome"] == outcome
    assert client.get("/api/compare", params=options).json()["outcome"] == outcome


def test_the_matrix_counts_a_missed_layer_until_it_is_excluded(client):
    assert view(client, "verdicts", **LIMITS, run="missed")["counts"]["fp8"]["unknown"] == 1
    assert view(client, "verdicts", **LIMITS, run="missed", modules="*conv")["total"] == 1
    assert view(client, "verdicts", **LIMITS, run="missed", exclude="*conv")["complete"]


def test_views_open_on_the_preset_with_the_fewest_bits(tmp_path):
    recipes = ["mxfp6", "te_nvfp4", "fp8"]
    config = f'{{"recipes": {recipes}}}'.replace("'", '"')
    writer_for(tmp_path, config=config).write([record_of(LOST, recipes)])
    assert view(client_for(tmp_path), "timeline", metric="sqnr_db")["recipe"] == "te_nvfp4"


def summaries(client):
    pages = view(client, "verdicts", **LIMITS), client.get("/api/verdicts", params=LIMITS).json()
    return {page["summary"] for page in pages}


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (Scalar(0, 7, 0, "loss", math.nan), "NaN or inf"),
        pytest.param(
            Missed(0, 0, 0, "dropped", "The store was behind."),
            "unknown: 12 of 12",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_an_answer_follows_a_row_that_is_no_tensor(tmp_path, record, words):
    write(tmp_path, "run")
    client = client_for(tmp_path)
    assert summaries(client) == {"fp8 is within your thresholds."}
    writer_for(tmp_path).write([record])
    [summary] = summaries(client)
    assert words in summary


def test_an_answer_follows_the_death_of_a_process(tmp_path):
    _, entry = job(tmp_path, [0], reached=5)
    client = client_for(tmp_path)
    assert summaries(client) == {"e4m3 is within your thresholds."}
    entry.release()
    [summary] = summaries(client)
    assert "unknown: 2 of 2" in summary


@pytest.mark.thorough
def test_views_follow_a_step_that_turns_out_to_be_skipped(tmp_path):
    finite = record_of(LOST, ["e4m3"], module="a", role="grad_output", step=3, loss_scale=8.0)
    writer_for(tmp_path).write([*layers(modules="a"), finite])
    client = client_for(tmp_path)
    assert summaries(client) == {"e4m3 is unsafe by the rounding figures."}
    assert len(view(client, "timeline")["grid"]["columns"]) == 4
    writer_for(tmp_path).write([Scalar(0, 3, 0, "skipped", 1.0)])
    assert summaries(client) == {"e4m3 is within your thresholds."}
    assert len(view(client, "timeline")["grid"]["columns"]) == 3
