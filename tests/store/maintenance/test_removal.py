"""Pruning and deleting."""

import pytest

from numscope.errors import NotFoundError, StoreError
from numscope.store import layout
from numscope.store.attempts import next_attempt
from numscope.store.maintenance import removal
from numscope.store.maintenance.compaction import compact
from numscope.store.maintenance.verification import verify
from tests.records import rows, writer_for
from tests.store.maintenance.stores import store_with
from tests.store.marks import S3_IS_THOROUGH


@S3_IS_THOROUGH
def test_pruning_frees_old_raw_tensors_and_keeps_the_rest(place):
    store = store_with(place, 2)
    compact(store)
    [before] = removal.run_sizes(store)
    freed = removal.prune_raw(store, "run", before_step=1)
    [after] = removal.run_sizes(store)
    assert 0 < freed == before.raw_bytes - after.raw_bytes == before.bytes - after.bytes
    [(old, gone), (new, kept)] = rows(store, "select tensor_id, has_raw from tensors order by step")
    assert not (gone)
    assert kept
    assert store.tensor(new).tolist() == [1, 1]
    assert store.fingerprint(old).numel == 2
    with pytest.raises(NotFoundError, match="pruned"):
        store.tensor(old)
    assert verify(store)[0].faults == ()


@S3_IS_THOROUGH
def test_only_old_leftovers_are_removed(place, monkeypatch):
    store = store_with(place, 1)
    store.files.create("runs/run/raw/000001000000000-uint16/c.0", b"12345")
    assert verify(store)[0].leftover_bytes == 5
    assert removal.prune_leftovers(store, "run") == 0
    monkeypatch.setattr(removal, "LEFTOVER_SECONDS", -5)
    assert removal.prune_leftovers(store, "run") == 5
    [verified] = verify(store)
    assert verified.leftover_bytes == 0
    assert verified.faults == ()


def test_deleting_removes_one_run_and_frees_its_name(place):
    store_with(place, 1, "run2")
    store = store_with(place, 1)
    size = {size.run: size.bytes for size in removal.run_sizes(store)}["run"]
    assert removal.delete_run(store, "run") == size
    assert rows(store, "select run from tensors") == [("run2",)]
    assert place.glob("runs/run/**") == []
    with pytest.raises(NotFoundError, match="Did you mean 'run2'"):
        removal.delete_run(store, "run")
    assert next_attempt(store.files, "run", 0) == 0


def test_a_run_half_deleted_is_not_seen_and_can_be_finished_off(place):
    store = store_with(place, 1)
    store.files.create(f"runs/run/{layout.DELETING}")
    store.files.remove("runs/run/tensors")
    assert rows(store, "from runs") == rows(store, "from tensors") == []
    with pytest.raises(StoreError, match="being deleted"):
        writer_for(place.url)
    removal.delete_run(store, "run")
    assert place.glob("runs/*") == []
