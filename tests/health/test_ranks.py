"""Two real processes over gloo, which run ranks.py."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import numscope
from numscope import analysis
from numscope.schema.live import earliness
from numscope.schema.records import Event
from tests.alerts.receiver import receiver
from tests.ranks import on_ranks
from tests.records import rows


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with receiver() as server:
        on_ranks(Path(__file__).with_name("ranks.py"), server.url, cwd=folder)
    expected = json.loads((folder / "expected.json").read_text())
    store = numscope.open(folder / "numscope-data")
    return SimpleNamespace(store=store, expected=expected, posts=server.posts)


def model_norms(job, run):
    query = "select grad_norm from merged_gradients where run = ? and level = 'model' order by step"
    return [norm for (norm,) in rows(job.store, query, run)]


@pytest.mark.parametrize("run", ["ddp", "fsdp2", "fsdp2-columns", "fsdp1", "fsdp1-unsharded"])
def test_norms_are_those_of_clipping_and_of_one_process(job, run):
    assert model_norms(job, run) == pytest.approx(job.expected[run], rel=1e-6)
    query = "select name, grad_norm from merged_gradients where (run, step, level) = (?, 0, ?)"
    found = dict(rows(job.store, query, run, "parameter"))
    assert found == pytest.approx(job.expected["parameters"], rel=1e-5)


@pytest.mark.parametrize("run", ["ddp", "fsdp2", "fsdp2-columns"])
def test_vocabulary_rows_and_updates_do_not_depend_on_sharding(job, run):
    query = (
        "select token, grad_norm from vocabulary_gradients where (run, step) = (?, 0) order by 1"
    )
    tokens, norms = zip(*rows(job.store, query, run), strict=True)
    assert tokens == tuple(range(64))
    assert norms == pytest.approx(job.expected["rows"], rel=1e-5)
    query = """select update_ratio from merged_gradients
               where (run, step) = (?, 0) and level <> 'parameter' order by layer"""
    ratios = [[ratio for (ratio,) in rows(job.store, query, name)] for name in (run, "ddp")]
    assert len(ratios[0]) == 3
    assert ratios[0] == pytest.approx(ratios[1], rel=1e-4)


def test_a_ranks_share_is_not_called_the_models_norm(job):
    query = "select distinct run, name from scalars where name like '%grad_norm' and run in (?, ?)"
    found = dict(rows(job.store, query, "ddp", "fsdp2"))
    assert found == {"ddp": "grad_norm", "fsdp2": "local_grad_norm"}
    assert model_norms(job, "pipeline")[:1] == pytest.approx(job.expected["pipeline"])


@pytest.mark.parametrize("run", ["half-of-the-shards", "never-reduced"])
def test_a_norm_that_cannot_be_known_is_null(job, run):
    query = "select count(*), count(grad_norm) from merged_gradients where run = ?"
    assert rows(job.store, query, run) == [(23, 0)]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("bad-rank", (2, 0, 1, "model.layers.0.mlp.act_fn.1", "grad_input")),
        ("bad-shard", (1, 0, 0, "model.layers.1.mlp.up_proj", "weight")),
        ("pipeline", (1, 0, 0, "2", "param")),
    ],
)
def test_of_all_ranks_the_earliest_is_shown(job, run, expected):
    [first] = analysis.health(job.store, run).first_nonfinite
    assert (first.step, first.micro_batch, first.rank, first.module, first.role) == expected
    query = "select * exclude (run) from events where run = ? and kind = 'first_nonfinite'"
    every = [Event(**row) for row in job.store.sql(query, [run]).to_pylist()]
    assert sorted(event.rank for event in every) == [0, 1]
    assert min(every, key=earliness) == first


def test_one_message_names_the_bad_rank(job):
    [(_, _, body)] = job.posts
    assert (body["run"], body["kind"], body["rank"]) == ("bad-rank", "first_nonfinite", 1)
