"""A DuckDB connection on which the store's tables are views of a snapshot's files."""

import dataclasses
import re
import string
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import duckdb
import pyarrow as pa

from numscope.errors import InputError, NumscopeError, StoreError
from numscope.schema.columns import Column, merge_figures_sql
from numscope.schema.live import EARLINESS_SQL
from numscope.schema.records import QuantizationStats, Summary
from numscope.schema.tables import TABLES
from numscope.store import packs, parts
from numscope.store.sql.databases import Connection, empty_database, open_database
from numscope.store.sql.snapshot import VIEW_INPUTS, Snapshot, TableFiles

# Gives the FROM clause that reads Parquet files with these columns.
Scan = Callable[[Connection, list[str], pa.Schema], str]

# A result comes in batches of so many rows, which its reader can free one by one.
BATCH_ROWS = 2**17
_STORE_ERROR = "Store fault: "


def view_sql(name: str) -> str:
    """Return the query behind a derived table, with the rules of `schema` filled in."""
    return string.Template(
        resources.files(__package__).joinpath(f"{name}.sql").read_text()
    ).substitute(
        merged_errors=merge_figures_sql(QuantizationStats, "e"),
        merged_summary=merge_figures_sql(Summary, "pieces"),
        earliness=EARLINESS_SQL,
    )


def read_parquet(connection: Connection, paths: list[str], schema: pa.Schema) -> str:
    # DuckDB reads a path as a glob.
    listed = ", ".join(sql_text(re.sub(r"([*?\[])", r"[\1]", path)) for path in paths)
    # Older parts and packs have statistics of floats, which leave NaN out.
    return f"read_parquet([{listed}], hive_partitioning = false, can_have_nan = true)"


def connect(snapshot: Snapshot, settings: Mapping[str, str], scan: Scan) -> Connection:
    """Open a database in memory, with a view for each of the snapshot's tables."""
    connection = open_database(settings)
    connection.execute("SET enable_progress_bar = false")
    create_views(connection, snapshot, scan)
    return connection


def create_views(connection: Connection, snapshot: Snapshot, scan: Scan) -> None:
    connection.execute("CREATE SCHEMA stored")
    connection.execute(f"CREATE MACRO superseded(r, a, s) AS {_superseded_sql(snapshot)}")
    for name in snapshot.tables:
        if name in VIEW_INPUTS:
            rows = view_sql(name)
        elif name == "runs":
            schema = pa.schema(parts.arrow_fields(TABLES[name].columns))
            runs = pa.Table.from_pylist(list(map(dataclasses.asdict, snapshot.runs)), schema)
            selects = [f"FROM {_load_table(connection, 'runs', runs)}"]
            rows = _union(selects, snapshot.sources[name], schema)
        else:
            rows = _stored_rows_sql(connection, snapshot, name, scan)
        columns = ", ".join(map(_column_sql, TABLES[name].columns))
        connection.execute(f'CREATE VIEW "{name}" AS SELECT {columns} FROM ({rows})')


def query_rows(
    rows: pa.Table,
    query: str,
    parameters: Sequence[Any] | None = None,
    settings: Mapping[str, str] | None = None,
) -> pa.Table:
    """Run SQL on rows that are already in memory, as the table `result`."""
    try:
        with empty_database(settings or {}, reuse=not settings) as db:
            db.register("result", rows)
            return db.sql(query, params=parameters).to_arrow_table(BATCH_ROWS)
    except duckdb.OutOfMemoryException:
        if not settings:
            raise
    return query_rows(rows, query, parameters)


def or_sql(tests: list[str]) -> str:
    """Join SQL conditions with OR, in a balanced tree, as DuckDB limits an expression's depth."""
    half = len(tests) // 2
    return f"({or_sql(tests[:half])} OR {or_sql(tests[half:])})" if half else tests[0]


def translate_error(error: Exception) -> NumscopeError:
    """Turn DuckDB's error into a StoreError if a run is damaged, and else an InputError."""
    _, found, message = str(error).partition(_STORE_ERROR)
    return StoreError(message) if found else InputError(str(error))


def _superseded_sql(snapshot: Snapshot) -> str:
    tests = [
        f"r = {sql_text(run)} AND a < {attempt} AND s BETWEEN {first} AND {last}"
        for run, repeats in snapshot.repeats.items()
        for attempt, first, last in repeats
    ]
    return " OR ".join(tests) or "false"


def _stored_rows_sql(connection: Connection, snapshot: Snapshot, name: str, scan: Scan) -> str:
    table = "tensors" if name in packs.NESTED else name
    source, schema = snapshot.sources[table], parts.SCHEMAS[table]
    flat = packs.flat_schemas(table)[name]
    selects = []
    if source.packs[name]:
        selects.append(f"FROM {scan(connection, source.packs[name], flat)}")
    columns = "* EXCLUDE (errors, statistics)" if name == "tensors" else "*"
    if nested := packs.NESTED.get(name):
        columns = f'{", ".join(packs.NESTED_PLACE)}, unnest("{nested}", recursive := true)'
    for paths in source.parts.values():
        selects.append(f"SELECT {columns} FROM {scan(connection, paths, schema)}")
    # The empty table gives every column its type, also one that no part has yet.
    selects.append(f"FROM {_load_table(connection, f'no_{name}', flat.empty_table())} WHERE false")
    rows = _union(selects, source, flat)
    if snapshot.steps:
        spans = [f"step BETWEEN {low} AND {high}" for low, high in snapshot.steps]
        rows = f"FROM ({rows}) WHERE {or_sql(spans)}"
    if name != "tensors":
        return rows
    if not snapshot.raw_arrays:
        return f"SELECT *, false AS has_raw FROM ({rows})"
    raw = _load_table(connection, "raw_arrays", pa.table({"name": snapshot.raw_arrays}))
    return f"SELECT *, coalesce(raw_array IN (FROM {raw}), false) AS has_raw FROM ({rows})"


def _union(selects: list[str], source: TableFiles, schema: pa.Schema) -> str:
    failing_rows = [_failing_row(run, message, schema) for run, message in source.errors.items()]
    return " UNION ALL BY NAME ".join(failing_rows + selects)


def _failing_row(run: str, message: str, schema: pa.Schema) -> str:
    """Stand for a damaged run by a row that fails when read. Only a filter on `run` skips it.

    Its other columns fail too: were they NULL, a filter on any of them would prune it.
    """
    fail = f"error({sql_text(_STORE_ERROR + message)})"
    columns = ", ".join(f'{fail} AS "{name}"' for name in schema.names if name != "run")
    return f"SELECT {sql_text(run)} AS run, {columns} FROM range(1) WHERE {fail}"


def _load_table(connection: Connection, name: str, rows: pa.Table) -> str:
    """Copy rows into a table that `show tables` leaves out, and return its name."""
    connection.register("arrow_rows", rows)
    connection.execute(f"CREATE TABLE stored.{name} AS FROM arrow_rows")
    connection.unregister("arrow_rows")
    return f"stored.{name}"


def sql_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _column_sql(column: Column) -> str:
    return f'{column.sql} AS "{column.name}"' if column.sql else f'"{column.name}"'
