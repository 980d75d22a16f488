import dataclasses
import time

import pytest
import torch

import numscope
from numscope.errors import NotFoundError, StoreError
from numscope.schema.records import Event, Scalar
from numscope.schema.tables import TABLES
from numscope.store import layout
from numscope.store.filesystem.files import LocalFiles
from numscope.store.maintenance import compaction
from numscope.store.maintenance import removal as maintenance
from numscope.store.maintenance.compaction import compact, compacting
from numscope.store.maintenance.verification import verify
from numscope.store.write.jobs import next_attempt
from tests.records import record_of, rows, writer_for

on_disk = pytest.mark.parametrize("place", ["disk"], indirect=True)


def write_steps(writer, steps):
    for step in steps:
        record = record_of(torch.tensor([1.0, step]), ["fp8", "mxfp4"], raw=True, step=step)
        record = dataclasses.replace(record, statistics=(("mine", step),))
        writer.write([record, Scalar(0, step, 0, "loss", step), Event(0, step, 0, 1.0, "k", "m")])


def store_with(place, steps, run="run"):
    write_steps(writer_for(place.url, run), range(steps))
    return numscope.open(place.url)


def everything(store):
    return {table: store.sql(f"from {table} order by all").to_pylist() for table in TABLES}


def test_packs_change_no_answer_and_are_what_queries_read(place):
    store = store_with(place, 2)
    before = everything(store)
    assert [(result.parts, result.packs) for result in compact(store)] == [(6, 3)]
    assert [result.packs for result in compact(store)] == [0]
    place.harm(place.glob("runs/run/tensors/*")[0], "flip")
    assert everything(store) == before


@on_disk
def test_packs_merge_as_a_run_grows_and_old_ones_go_after_a_grace(place, monkeypatch):
    monkeypatch.setattr(compaction, "PACK_ROWS", 8)
    writer = writer_for(place.url)
    store = numscope.open(place.url)
    for step in range(0, 20, 2):
        write_steps(writer, [step, step + 1])
        compact(store)
        assert rows(store, "select count(*) from statistics") == [(step + 2,)]
    assert len(place.glob("runs/run/packs/tensors/*.json")) == 10
    monkeypatch.setattr(compaction, "GRACE_SECONDS", -1)
    compact(store)
    assert len(place.glob("runs/run/packs/tensors/*")) == 3 * 4
    packed = everything(store)
    place.fs.rm(f"{place.url}/runs/run/packs", recursive=True)
    assert everything(store) == packed


@on_disk
def test_the_background_compacts_by_itself_and_spares_a_read_only_store(place, monkeypatch):
    store = store_with(place, compaction.BACKGROUND_MIN_PARTS)
    attempts = []

    def read_only(files, path):
        attempts.append(path)
        raise OSError(30, "Read-only file system")

    def wait_for(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFiles, "draft", read_only)
        with compacting(store, 0.02):
            wait_for(lambda: len(attempts) > 1)
            assert rows(store, "select count(*) from tensors") == [(16,)]
    with compacting(store):
        wait_for(lambda: len(place.glob("runs/run/packs/*/*.json")) == 3)


@on_disk
def test_compaction_leaves_a_nearly_full_disk_to_the_writers(place, monkeypatch):
    store = store_with(place, 2)
    monkeypatch.setattr(compaction, "ROOM_FACTOR", 2**50)
    with pytest.raises(StoreError, match="Free some room"):
        compact(store)
    assert store._files.walk("runs/run/packs") == {}


def test_pruning_frees_old_raw_tensors_and_keeps_the_rest(place):
    store = store_with(place, 2)
    compact(store)
    [before] = maintenance.run_sizes(store)
    freed = maintenance.prune_raw(store, "run", before_step=1)
    [after] = maintenance.run_sizes(store)
    assert 0 < freed == before.raw_bytes - after.raw_bytes == before.bytes - after.bytes
    [(old, gone), (new, kept)] = rows(store, "select tensor_id, has_raw from tensors order by step")
    assert (gone, kept, store.tensor(new).tolist()) == (False, True, [1, 1])
    assert store.fingerprint(old).numel == 2
    with pytest.raises(NotFoundError, match="pruned"):
        store.tensor(old)
    assert verify(store)[0].faults == ()


def test_only_old_leftovers_are_removed(place, monkeypatch):
    store = store_with(place, 1)
    store._files.create("runs/run/raw/000001000000000-uint16/c.0", b"12345")
    assert verify(store)[0].leftover_bytes == 5
    assert maintenance.prune_leftovers(store, "run") == 0
    monkeypatch.setattr(maintenance, "LEFTOVER_SECONDS", -5)
    assert maintenance.prune_leftovers(store, "run") == 5
    assert (verify(store)[0].leftover_bytes, verify(store)[0].faults) == (0, ())


def test_deleting_removes_one_run_and_frees_its_name(place):
    store_with(place, 1, "run2")
    store = store_with(place, 1)
    size = {size.run: size.bytes for size in maintenance.run_sizes(store)}["run"]
    assert maintenance.delete_run(store, "run") == size
    assert (rows(store, "select run from tensors"), place.glob("runs/run/**")) == ([("run2",)], [])
    with pytest.raises(NotFoundError, match="Did you mean 'run2'"):
        maintenance.delete_run(store, "run")
    assert next_attempt(store._files, "run", 0) == 0


def test_a_run_half_deleted_is_not_seen_and_can_be_finished_off(place):
    store = store_with(place, 1)
    store._files.create(f"runs/run/{layout.DELETING}")
    store._files.remove("runs/run/tensors")
    assert rows(store, "from runs") == rows(store, "from tensors") == []
    with pytest.raises(StoreError, match="being deleted"):
        writer_for(place.url)
    maintenance.delete_run(store, "run")
    assert place.glob("runs/*") == []
