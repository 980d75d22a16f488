"""Queries in this process and in the sandbox."""

import json

import torch

import numscope
from numscope.schema.tables import TABLES
from numscope.store import catalog
from numscope.store.filesystem import open_files
from numscope.store.sql import views
from numscope.store.sql.sandbox import Limits, run_untrusted
from numscope.store.sql.snapshot import take_snapshot
from tests.records import record_of, rows, writer_for


def test_an_empty_run_has_every_table_and_column(place):
    writer_for(place.url)
    store = numscope.open(place.url)
    snapshot = take_snapshot(store.files, catalog.run_folders(store.files), list(TABLES))
    connection = views.connect(snapshot, {}, views.read_parquet)
    for table in TABLES.values():
        query = f"select * from {table.name}"
        # Each query lists the store again, which is slow on S3 and no different.
        result = connection.sql(query).to_arrow_table() if "s3:" in place.url else store.sql(query)
        assert result.column_names == [column.name for column in table.columns]
        assert len(result) == (table.name == "runs")


def test_sql_over_http_reads_the_store_wherever_it_lies(place):
    writer_for(place.url).write([record_of(torch.ones(3))])
    answer = run_untrusted(open_files(place.url), "select numel from tensors", Limits())
    assert json.loads(answer)["rows"] == [{"numel": 3}]


def test_a_query_that_cannot_spill_is_not_held_to_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("numscope.store.sql.query.SPILL_AT", "20MB")
    writer_for(tmp_path)
    query = "select len(list(range)), current_setting('memory_limit') from range(10000000)"
    [(count, limit)] = rows(numscope.open(tmp_path), query)
    assert count == 10_000_000
    assert not (limit.endswith("MiB"))
