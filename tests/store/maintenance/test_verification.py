import os
import shutil

import duckdb
import pytest
import torch

import numscope
from numscope.errors import StoreError
from numscope.schema.records import Run, Scalar
from numscope.schema.tables import TABLES
from numscope.store import catalog
from numscope.store.maintenance.compaction import compact
from numscope.store.maintenance.verification import verify
from numscope.store.read.store import list_runs, open_run
from numscope.store.sql import views
from numscope.store.sql.snapshot import take_snapshot
from numscope.store.write.writer import RunWriter
from tests.kernels.engines import heavy_tailed
from tests.records import record_of, rows, writer_for
from tests.store.marks import S3_IS_THOROUGH

HARMS = ["delete", "flip", "truncate"]


def two_runs(place):
    for run in ("Bad", "good"):
        writer = writer_for(place.url, run)
        for step in range(2):
            writer.write([record_of(heavy_tailed(9, 9), ["fp8"], raw=True, step=step)])
    writer.write([Scalar(0, 0, 0, "loss", 1.0)])
    return numscope.open(place.url)


def faults(store, **options):
    return {result.run: " ".join(result.faults) for result in verify(store, **options)}


@pytest.mark.parametrize("harm", HARMS)
@S3_IS_THOROUGH
def test_a_damaged_part_is_named_and_blocks_no_other_run(place, harm):
    store = two_runs(place)
    assert rows(store, "select count(*) from tensors") == [(4,)]
    part = place.glob("runs/bad*/tensors/*")[-1]
    name = part.rpartition("/")[2]
    place.harm(part, harm)
    for query in ("select count(*) from tensors", "from format_errors where run = 'Bad'"):
        with pytest.raises(StoreError, match=name):
            store.sql(query)
    assert rows(store, "select count(*) from tensors where run = ?", "good") == [(2,)]
    assert rows(store, "select (select count(*) from runs), count(*) from scalars") == [(2, 1)]
    with pytest.raises(StoreError, match=name):
        open_run(store, "Bad").segments()[-1].rows()
    assert [name in " ".join(result.faults) for result in compact(store)] == [True, False]
    found = faults(store, discard=True)
    assert name in found["Bad"]
    assert found["good"] == ""
    assert rows(store, "select step from tensors where run = 'Bad'") == [(0,)]


@pytest.mark.parametrize("place", ["disk"], indirect=True)
def test_every_view_of_tensors_fails_for_a_damaged_run_only(place):
    store = two_runs(place)
    place.harm(place.glob("runs/bad*/tensors/*")[0], "flip")
    names = [
        name for name in TABLES if name == "statistics" or name.endswith(("tensors", "errors"))
    ]
    snapshot = take_snapshot(store.files, catalog.run_folders(store.files), list(TABLES))
    connection = views.connect(snapshot, {}, views.read_parquet)
    for view in names:
        found = rows(store, f"select count(*) from {view} where run = 'good' and step < 5")
        assert found == [(0 if view == "statistics" else 2,)]
        filters = ["step = 0", "role <> 'x'", "step is null", "step > 99", "role like 'in%'"]
        for where in ("true", "module = 'm' and run = 'Bad'", *filters):
            with pytest.raises(duckdb.Error, match="checksum") as raised:
                connection.sql(f"select count(*) from {view} where {where}").fetchall()
            assert isinstance(views.translate_error(raised.value), StoreError)


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        *((f"{folder}/*/c.0", harm) for folder in ("raw", "fingerprints") for harm in HARMS[:2]),
        ("raw/*/c.0", "truncate"),
        ("raw/*/zarr.json", "delete"),
    ],
)
@S3_IS_THOROUGH
def test_a_damaged_array_is_named_and_never_read_as_zeros(place, file, harm):
    writer_for(place.url).write([record_of(heavy_tailed(9, 9), raw=True)])
    store = numscope.open(place.url)
    [path] = place.glob(f"runs/run/{file}")
    array = "/".join(path.split("/")[-3:-1])
    place.harm(path, harm)
    read = store.tensor if file.startswith("raw") else store.fingerprint
    with pytest.raises(StoreError, match=array):
        read(rows(store, "select tensor_id from tensors")[0][0])
    assert array in faults(store, discard=True)["run"]
    assert faults(store) == {"run": ""}
    assert rows(store, "select has_raw from tensors") == [(not file.startswith("raw"),)]


@pytest.mark.parametrize("harm", ["delete", "truncate"])
@S3_IS_THOROUGH
def test_a_damaged_description_hides_no_other_run(place, harm):
    store = two_runs(place)
    place.harm(place.glob("runs/bad*/run.json")[0], harm)
    assert [run.name for run in list_runs(store)] == ["good"]
    assert rows(store, "select run from runs where run = 'good'") == [("good",)]
    assert rows(store, "select count(*) from tensors") == [(4,)]
    for read in (lambda: open_run(store, "Bad"), lambda: store.sql("from runs")):
        with pytest.raises(StoreError, match=r"run\.json"):
            read()
    assert "run.json" in faults(store, discard=True)["Bad"]
    assert sorted(rows(store, "select run from runs")) == [("Bad",), ("good",)]


@pytest.mark.parametrize(
    ("file", "harm"),
    [("*.tensors.parquet", "flip"), ("*.tensors.parquet", "delete"), ("*.json", "flip")],
)
@S3_IS_THOROUGH
def test_a_damaged_pack_is_passed_over_and_rebuilt(place, file, harm):
    store = two_runs(place)
    query = "from tensors order by tensor_id"
    before = store.sql(query)
    compact(store)
    place.harm(place.glob(f"runs/good/packs/tensors/{file}")[0], harm)
    assert store.sql(query) == before
    assert [result.packs for result in compact(store)] == [0, 1]
    assert store.sql(query) == before


def test_a_store_from_a_newer_version_is_refused(place):
    writer_for(place.url).write([record_of(torch.ones(1))])
    marker = f"{place.url}/numscope.json"
    assert place.fs.cat_file(marker) == b'{"format_version": 1}'
    place.fs.pipe_file(marker, b'{"format_version": 2}')
    for use in (numscope.open, writer_for):
        with pytest.raises(StoreError, match="Upgrade numscope"):
            use(place.url)
    place.fs.rm_file(marker)
    with pytest.raises(StoreError, match=r"numscope\.json"):
        numscope.open(place.url)


def test_a_copied_run_folder_is_not_counted_twice(tmp_path, caplog):
    writer_for(tmp_path).write([record_of(torch.ones(3))])
    shutil.copytree(tmp_path / "runs/run", tmp_path / "runs/run-backup")
    store = numscope.open(tmp_path)
    assert faults(store, discard=True) == {"run": ""}
    assert rows(store, "select run, sum(numel) from tensors group by 1") == [("run", 3)]
    assert caplog.text.count("run-backup is a copied or renamed folder") == 1


def test_an_older_run_does_not_stand_in_for_a_latest_that_is_damaged(tmp_path):
    for run, created in (("first", 1e9), ("second", 2e9)):
        RunWriter(tmp_path).begin(Run(run, created, 1, "{}"), 0)
    store, first, second = numscope.open(tmp_path), *sorted(tmp_path.glob("runs/*/run.json"))
    whole = first.read_bytes()
    first.write_bytes(b"")
    os.utime(first, (1e9, 1e9))
    assert open_run(store).name == "second"
    first.write_bytes(whole)
    second.write_bytes(b"")
    with pytest.raises(StoreError, match=r"second/run\.json"):
        open_run(store)


def test_a_discarded_description_is_rebuilt_with_the_runs_ranks_and_settings(tmp_path):
    for rank in range(3):
        writer_for(tmp_path, rank=rank, config='{"every": 5}').write([Scalar(0, 0, rank, "x", 1)])
    writer_for(tmp_path, "later").write([Scalar(0, 0, 0, "x", 1)])
    (tmp_path / "runs/run/run.json").unlink()
    store = numscope.open(tmp_path)
    verify(store, discard=True)
    query = "select run, world_size, config from runs order by created"
    assert rows(store, query) == [("run", 3, '{"every": 5}'), ("later", 1, "{}")]


def test_the_steps_of_a_discarded_part_are_stored_as_missed(tmp_path):
    writer_for(tmp_path, rank=1).write([Scalar(0, step, 1, "loss", 1.0) for step in (4, 5, 6)])
    next(tmp_path.glob("runs/run/scalars/*")).write_bytes(b"")
    store = numscope.open(tmp_path)
    verify(store, discard=True)
    found = rows(store, "select step, rank, cause, module from missed order by step")
    assert found == [(step, 1, "dropped", None) for step in (4, 5, 6)]


def test_a_reader_that_cannot_start_a_thread_discards_nothing(tmp_path, monkeypatch):
    def refused(*arguments, **options):
        raise RuntimeError("can't start new thread")

    writer_for(tmp_path).write([record_of(torch.ones(3), raw=True)])
    monkeypatch.setattr("zarr.open_array", refused)
    with pytest.raises(StoreError, match="Cannot read"):
        verify(numscope.open(tmp_path), discard=True)
    assert len(list(tmp_path.glob("runs/run/*/*/c.0"))) == 2


def test_a_discarded_fingerprint_is_not_called_missing(tmp_path):
    writer_for(tmp_path).write([record_of(torch.ones(3))])
    next(tmp_path.glob("runs/run/fingerprints/*/c.0")).unlink()
    store = numscope.open(tmp_path)
    verify(store, discard=True)
    with pytest.raises(StoreError, match="was pruned or discarded"):
        store.fingerprint(rows(store, "select tensor_id from tensors")[0][0])
