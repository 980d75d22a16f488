"""Whether a run has changed."""

import math

import pytest
import torch

import numscope
from numscope import analysis
from numscope.schema.records import Event, Scalar
from numscope.store import layout, parts
from numscope.store.maintenance.compaction import compact
from numscope.store.maintenance.removal import delete_run, prune_raw
from numscope.store.processes import Details, Process, Registration
from numscope.store.read.store import open_run
from tests.api.clients import client_for
from tests.records import record_of, writer_for


@pytest.fixture
def store(tmp_path):
    writer = writer_for(tmp_path)
    for step in range(2):
        writer.write([record_of(torch.ones(2), raw=True, step=step)])
    return numscope.open(tmp_path)


def version(store, ignored=()):
    return open_run(store, "run").version(ignored)


@pytest.mark.parametrize("table", parts.SCHEMAS)
def test_a_part_of_any_table_changes_the_version_unless_the_table_is_ignored(store, table):
    before, without = version(store), version(store, [table])
    part = layout.PartName(1, 1, 0, 0, 0, parts.COLUMN_TAGS[table], 0)
    store.files.create(f"runs/run/{table}/{part}")
    assert version(store) != before
    assert version(store, [table]) == without


def test_pruning_changes_the_version(store):
    before = version(store)
    prune_raw(store, "run", before_step=1)
    assert version(store) != before


def test_a_process_that_ends_without_a_word_changes_the_version(store):
    details = Details("run", "Model", "digest", world_size=1, every=1, stop_after=None)
    registration = Registration(store.files, "run", Process(0, 0, 0, 0, 1), details)
    before = version(store)
    registration.release()
    assert version(store) != before


def test_compaction_keeps_the_version(store):
    before = version(store)
    assert compact(store)[0].packs == 1
    assert version(store) == before


def test_a_run_that_is_deleted_and_begun_again_has_another_version(tmp_path):
    writer_for(tmp_path)
    store = numscope.open(tmp_path)
    before = version(store)
    delete_run(store, "run")
    writer_for(tmp_path)
    assert version(store) != before


def test_the_api_follows_a_resume_that_captures_nothing(tmp_path):
    writer = writer_for(tmp_path, config='{"recipes": ["fp8"]}')
    for step, value in ((10, 1.0), (20, math.nan)):
        writer.write([record_of(torch.full((4, 4), value), ["fp8"], step=step)])
    store = numscope.open(tmp_path)
    client = client_for(tmp_path)
    before = client.get("/api/verdicts?sqnr_db=12").json()
    assert [row["verdict"] for row in before["verdicts"]] == ["unsafe"]
    writer.write([Event(1, 15, 0, 0.0, "resume", "Resumed.")])
    writer.write([Scalar(1, step, 0, "loss", 2.0) for step in range(15, 30)])
    after = client.get("/api/verdicts?sqnr_db=12").json()
    [direct] = analysis.verdicts(store, thresholds=analysis.Thresholds(sqnr_db=12)).verdicts
    assert after["steps"] == [10]
    assert [row["verdict"] for row in after["verdicts"]] == [direct.verdict]
