"""Writes that fail and are retried, and names that a file system would refuse."""

import math
from dataclasses import asdict, replace

import pyarrow.parquet as pq
import pytest
import torch

import numscope
from numscope.errors import InputError, StoreError
from numscope.schema.records import Scalar
from numscope.store.filesystem import open_files
from tests.records import record_of, rows, writer_for


@pytest.mark.quick
def test_a_retried_write_stores_nothing_twice(tmp_path):
    writer, records = writer_for(tmp_path), [record_of(torch.ones(1)), Scalar(0, 0, 0, "x", 1.0)]
    obstacle = tmp_path / "runs/run/scalars"
    obstacle.touch()
    with pytest.raises(StoreError, match="File exists"):
        writer.write(records)
    obstacle.unlink()
    writer.write(records)
    query = "select (select count(*) from tensors), (select count(*) from scalars)"
    assert rows(numscope.open(tmp_path), query) == [(1, 1)]


def test_a_commit_that_lands_but_reports_failure_is_stored_once(place, monkeypatch):
    writer, records = writer_for(place.url), [record_of(torch.ones(1), raw=True)]
    files = type(open_files(place.url))
    create = files.create

    def time_out(self, path, *chunks):
        create(self, path, *chunks)
        if "/tensors/" in path:
            raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(files, "create", time_out)
        with pytest.raises(StoreError):
            writer.write(records)
    writer.write(records)
    store = numscope.open(place.url)
    [(tensor_id,)] = rows(store, "select tensor_id from tensors")
    assert store.tensor(tensor_id).tolist() == [1]


def test_odd_names_stay_text_and_stay_inside_the_store(place):
    modules = ["'); drop view tensors; --", "a/../b", "", "nul\0", "=1+1", "层\n", "x" * 70_000]
    runs = ["..", "../x", "/etc", "a/b", "A", "a", "it's", "s3://b/k", "é"]
    for run in runs:
        writer_for(place.url, run).write([record_of(torch.ones(1), module=m) for m in modules])
    found = rows(numscope.open(place.url), "select run, module from tensors")
    assert sorted(found) == sorted((run, module) for run in runs for module in modules)
    assert len(place.glob("runs/*/run.json")) == len(runs)
    for run in ("", "a\nb", "x" * 201, "\udc80"):
        with pytest.raises(InputError, match="printable"):
            writer_for(place.url, run)


def test_a_name_that_is_not_unicode_is_kept_escaped(tmp_path):
    writer_for(tmp_path).write([record_of(torch.ones(1), module="a\udc80")])
    assert rows(numscope.open(tmp_path), "select module from tensors") == [("a\\udc80",)]


def test_packed_errors_and_objects_are_stored_alike_in_one_part(tmp_path):
    """Capture hands over packed errors, and a merge objects. Only None may become NULL."""
    x, recipes = torch.arange(96.0).reshape(3, 32), ["bf16", "fp8", "te_nvfp4"]
    packed, empty = record_of(x, recipes), record_of(x[:0], recipes)
    odd = replace(packed.errors[0], bias_energy=math.nan, numel=2**40 + 1, exact=False)
    records = [packed, empty, replace(packed, errors=(odd, *packed.errors)), record_of(-x)]
    writer_for(tmp_path).write(records)
    [part] = tmp_path.glob("runs/run/tensors/*.parquet")
    stored = pq.read_table(part)["errors"].to_pylist()
    assert repr(stored) == repr([list(map(asdict, record.errors)) for record in records])
    assert (stored[0][0]["blocks"], stored[0][0]["scale_max"]) == (None, None)
    assert (stored[0][2]["blocks"], stored[0][2]["nonzero"]) == (6, 95)
