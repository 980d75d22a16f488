import pytest

import numscope
from numscope.errors import StoreError
from numscope.schema.tables import TABLES
from numscope.store.filesystem.files import LocalFiles
from numscope.store.maintenance import compaction
from numscope.store.maintenance.compaction import compact, compacting
from tests.processes import wait_until
from tests.records import rows, writer_for
from tests.store.maintenance.stores import store_with, write_steps
from tests.store.marks import S3_IS_THOROUGH

on_disk = pytest.mark.parametrize("place", ["disk"], indirect=True)


def everything(store):
    """The rows of every table, from one query, as each query lists the store again."""
    lists = (f"(select list(r order by r) from {table} r) as {table}" for table in TABLES)
    return store.sql(f"select {', '.join(lists)}").to_pylist()


@S3_IS_THOROUGH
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

    with monkeypatch.context() as patch:
        patch.setattr(LocalFiles, "draft", read_only)
        with compacting(store, 0.02):
            wait_until(lambda: len(attempts) > 1)
            assert rows(store, "select count(*) from tensors") == [(16,)]
    with compacting(store):
        wait_until(lambda: len(place.glob("runs/run/packs/*/*.json")) == 3)


@on_disk
def test_compaction_leaves_a_nearly_full_disk_to_the_writers(place, monkeypatch):
    store = store_with(place, 2)
    monkeypatch.setattr(compaction, "ROOM_FACTOR", 2**50)
    with pytest.raises(StoreError, match="Free some room"):
        compact(store)
    assert store.files.walk("runs/run/packs") == {}
