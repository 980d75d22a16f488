"""Parquet's statistics leave NaN out. Every reader must give what a table in memory gives."""

import dataclasses
import math

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import numscope
from numscope.schema.records import Scalar
from numscope.store import catalog, packs, parts
from numscope.store.maintenance.compaction import compact
from numscope.store.sql import sandboxed
from numscope.store.sql.sandbox import Limits
from numscope.store.sql.snapshot import take_snapshot
from tests.records import record_of, rows, writer_for

VALUES = [2.0, 2.0, math.nan, 2.0, 3.0]
COLUMNS = {
    "scalars": "value",
    "tensors": "kurtosis",
    "format_errors": "error_energy",
    "statistics": "value",
}
QUERIES = [
    "select step from {table} where isnan({column}) order by 1",
    "select step from {table} where {column} <> 2 order by 1",
    "select step from {table} where {column} < 10 order by 1",
    "select step from {table} where {column} > 10 order by 1",
    "select max({column}) from {table}",
]
NO_EXTENSIONS = {"autoinstall_known_extensions": False}


def write_values(folder):
    """Each value in a column of each table, in two parts."""
    writer, records = writer_for(folder), []
    for step, value in enumerate(VALUES):
        record = record_of(torch.ones(2), ["fp8"], step=step)
        record = dataclasses.replace(
            record,
            summary=dataclasses.replace(record.summary, kurtosis=value),
            errors=(dataclasses.replace(record.errors[0], error_energy=value),),
            statistics=(("mine", value),),
        )
        records += [record, Scalar(0, step, 0, "loss", value)]
    writer.write(records[:-2])
    writer.write(records[-2:])
    return numscope.open(folder)


@pytest.mark.parametrize("packed", [False, True])
def test_sql_sees_a_nan_in_files_that_have_statistics_of_floats(tmp_path, monkeypatch, packed):
    # As parts and packs were first written.
    monkeypatch.setattr(parts, "columns_with_statistics", lambda schema: True)
    store = write_values(tmp_path)
    if packed:
        assert compact(store)[0].packs == 2
    snapshot = take_snapshot(store.files, catalog.run_folders(store.files), list(COLUMNS))
    over_http = sandboxed.locked_connection(snapshot, Limits())
    memory = duckdb.connect(config=NO_EXTENSIONS)
    memory.register("given", pa.table({"step": range(len(VALUES)), "x": VALUES}))
    for query in QUERIES:
        expected = repr(memory.sql(query.format(table="given", column="x")).fetchall())
        for table, column in COLUMNS.items():
            asked = query.format(table=table, column=column)
            assert repr(rows(store, asked)) == expected, asked
            assert repr(over_http.sql(asked).fetchall()) == expected, asked


def test_plain_duckdb_and_plain_pyarrow_find_the_nan_in_parts_and_packs(tmp_path):
    compact(write_values(tmp_path))
    plain = duckdb.connect(config=NO_EXTENSIONS)
    for pattern in ("scalars/*.parquet", "packs/scalars/*.parquet"):
        paths = [str(path) for path in tmp_path.glob(f"runs/run/{pattern}")]
        assert plain.read_parquet(paths).filter("isnan(value)").select("step").fetchall() == [(2,)]
        assert pq.read_table(paths, filters=pc.field("value").is_nan())["step"].to_pylist() == [2]
    nested = plain.read_parquet(f"{tmp_path}/runs/run/tensors/*.parquet")
    assert nested.filter("isnan(errors[1].error_energy)").select("step").fetchall() == [(2,)]


@pytest.mark.parametrize("table", parts.SCHEMAS)
def test_only_columns_that_cannot_hold_a_nan_have_statistics(tmp_path, table):
    for schema in (parts.SCHEMAS[table], *packs.flat_schemas(table).values()):
        chosen = parts.columns_with_statistics(schema)
        assert {"run", "step"} <= set(chosen)
        types = {schema.field(name).type for name in chosen}
        assert types <= {pa.int64(), pa.string(), pa.bool_()}
