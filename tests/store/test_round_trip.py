import dataclasses
import json
import math
import pickle
import shutil

import numpy as np
import pytest
import torch

import numscope
from numscope.errors import InputError, NotFoundError, StoreError
from numscope.schema.fingerprint import Encoding, Fingerprint
from numscope.schema.records import Event, Scalar
from numscope.schema.tables import TABLES
from numscope.store.sql.sandbox import Limits, run_untrusted
from numscope.store.write.jobs import next_attempt
from tests.kernels.engines import heavy_tailed, with_specials
from tests.records import record_of, rows, writer_for

TENSORS = [
    with_specials(heavy_tailed(700, 900)),
    heavy_tailed(5, 7, torch.float32),
    heavy_tailed(5, 7, torch.float16).t(),
    torch.tensor(2.5, dtype=torch.float64),
    torch.tensor([True, False]),
    torch.empty(0, 3),
    torch.full((2,), math.nan),
]


def as_bytes(x):
    return x.contiguous().reshape(-1).view(torch.uint8)


def test_records_come_back_as_they_were_written(place):
    records = [record_of(x, ["fp8", "mxfp4"], raw=True, step=i) for i, x in enumerate(TENSORS)]
    writer = writer_for(place.url)
    writer.write(records[:2])
    writer.write([*records[2:], Scalar(0, 1, 0, "loss", math.inf), Event(0, 1, 0, 5.0, "k", "m")])
    store = numscope.open(place.url)
    stored = store.sql("select * from tensors order by step").to_pylist()
    for row, record, x in zip(stored, records, TENSORS, strict=True):
        summary = dataclasses.asdict(record.summary) | {"shape": list(x.shape)}
        del summary["fingerprint"]
        assert row.items() >= (dataclasses.asdict(record.site) | summary).items()
        assert store.fingerprint(row["tensor_id"]) == record.summary.fingerprint
        raw = store.tensor(row["tensor_id"])
        assert (raw.dtype, raw.shape, row["has_raw"]) == (x.dtype, x.shape, True)
        assert torch.equal(as_bytes(raw), as_bytes(x))
        query = "select * from format_errors where tensor_id = ? order by recipe, axis"
        found = store.sql(query, [row["tensor_id"]]).to_pylist()
        for got, error in zip(found, record.errors, strict=True):
            assert got.items() >= dataclasses.asdict(error).items()
            for ratio in ("underflow_pct", "overflow_pct", "sqnr_db"):
                wanted = getattr(error, ratio)
                assert got[ratio] == (wanted and pytest.approx(wanted, rel=1e-12))
    assert rows(store, "select * from scalars") == [("run", 0, 1, 0, "loss", math.inf)]
    assert rows(store, "select kind, message from events") == [("k", "m")]


def test_an_empty_run_has_every_table_and_column(place):
    writer_for(place.url)
    for table in TABLES.values():
        result = numscope.open(place.url).sql(f"select * from {table.name}")
        assert result.column_names == [column.name for column in table.columns]
        assert len(result) == (table.name == "runs")


def test_counts_past_32_bits_are_kept(place):
    record = record_of(torch.ones(1))
    huge = Fingerprint(Encoding.BF16, np.array([7], np.uint16), np.array([2**33]))
    summary = dataclasses.replace(record.summary, numel=2**33, fingerprint=huge)
    writer_for(place.url).write([dataclasses.replace(record, summary=summary)])
    store = numscope.open(place.url)
    assert store.fingerprint(store.sql("select tensor_id from tensors")[0][0]) == huge


@pytest.mark.parametrize("run", ["../../out", "A", 'it\'s "é"', "x=1/[y]*"])
def test_any_name_is_kept_and_a_store_can_be_moved(tmp_path, run):
    writer_for(tmp_path / "first", run).write([record_of(torch.ones(2), raw=True, module=run)])
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
    moved = shutil.move(tmp_path / "first", tmp_path / "step=3 [it's] *")
    store = numscope.open(moved)
    [(tensor_id, *names)] = rows(store, "select tensor_id, run, module, step from tensors")
    assert names == [run, run, 0]
    assert store.tensor(tensor_id).tolist() == [1, 1]


def test_an_attempt_begins_only_where_steps_repeat(place):
    writer = writer_for(place.url)
    assert next_attempt(writer._files, "run", 0) == 0
    writer.write([record_of(torch.ones(1), step=4), Scalar(0, 6, 0, "loss", 1.0)])
    assert [next_attempt(writer._files, "run", step) for step in (0, 6, 7)] == [1, 1, 0]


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


def test_bad_requests_name_the_cause(place):
    with pytest.raises(NotFoundError, match="no store at"):
        numscope.open(place.url)
    writer_for(place.url).write([record_of(torch.ones(1))])
    store = numscope.open(place.url)
    [(tensor_id,)] = rows(store, "select tensor_id from tensors where not has_raw")
    with pytest.raises(NotFoundError, match="raw=True"):
        store.tensor(tensor_id)
    with pytest.raises(NotFoundError, match="no tensor"):
        store.tensor(tensor_id + 1)
    with pytest.raises(InputError, match="amx"):
        store.sql("select amx from tensors")


def test_a_commit_that_lands_but_reports_failure_is_stored_once(place, monkeypatch):
    writer, records = writer_for(place.url), [record_of(torch.ones(1), raw=True)]
    create = writer._files.create

    def time_out(path, *chunks):
        create(path, *chunks)
        if "/tensors/" in path:
            raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(writer._files, "create", time_out)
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


def test_a_segment_can_be_sent_to_a_worker(place):
    record = record_of(heavy_tailed(4, 4))
    writer_for(place.url).write([record])
    store = numscope.open(place.url)
    [segment] = pickle.loads(pickle.dumps(store._segments(store._run(None))))
    assert segment.fingerprints(segment.rows().to_pylist()) == [record.summary.fingerprint]


@pytest.mark.parametrize("url", ["gs://b/k", "s3://", "s3://b/../k", "s3://b/k*", "s3:/b/k"])
def test_an_unusable_url_is_refused(url):
    with pytest.raises(InputError, match="s3://"):
        numscope.open(url)


def test_a_missing_bucket_is_named(s3_server):
    with pytest.raises(StoreError, match="s3://no-such-bucket"):
        writer_for("s3://no-such-bucket/store")


def test_sql_over_http_reads_the_store_wherever_it_lies(place):
    writer_for(place.url).write([record_of(torch.ones(3))])
    answer = run_untrusted(numscope.open(place.url), "select numel from tensors", Limits())
    assert json.loads(answer)["rows"] == [{"numel": 3}]


def test_a_query_that_cannot_spill_is_not_held_to_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("numscope.store.sql.query.SPILL_AT", "20MB")
    writer_for(tmp_path)
    query = "select len(list(range)), current_setting('memory_limit') from range(10000000)"
    [(count, limit)] = rows(numscope.open(tmp_path), query)
    assert (count, limit.endswith("MiB")) == (10_000_000, False)
