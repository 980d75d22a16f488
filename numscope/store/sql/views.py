"""A DuckDB connection on which the store's tables are views of a snapshot's files."""

import dataclasses
import functools
import re
import string
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import duckdb
import pyarrow as pa

from numscope.errors import InputError, NumscopeError, StoreError
from numscope.schema.columns import merge_figures_sql
from numscope.schema.live import EARLINESS_SQL
from numscope.schema.records import QuantizationStats, Summary
from numscope.schema.tables import TABLES
from numscope.store import packs, parts
from numscope.store.sql.databases import Connection, empty_database, open_database, threads_for
from numscope.store.sql.snapshot import VIEW_INPUTS, Snapshot, TableFiles

# Gives the FROM clause that reads Parquet files with these columns.
Scan = Callable[[Connection, list[str], pa.Schema], str]

# A result comes in batches of so many rows, which its reader can free one by one.
BATCH_ROWS = 2**17
_STORE_ERROR = "Store fault: "


@functools.cache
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
    for name, rows in _define_tables(connection, snapshot, scan).items():
        connection.execute(f'CREATE VIEW "{name}" AS {rows}')


def with_tables(connection: Connection, snapshot: Snapshot, select: str) -> str:
    """Put the tables before a query. That is quicker than views, which are planned twice."""
    tables = _define_tables(connection, snapshot, read_parquet).items()
    defined = ", ".join(f'"{name}" AS NOT MATERIALIZED ({rows})' for name, rows in tables)
    return f"WITH {defined} FROM ({select}\n)"


def _define_tables(connection: Connection, snapshot: Snapshot, scan: Scan) -> dict[str, str]:
    """Define the function `superseded`, and return the query behind each table."""
    connection.execute("CREATE SCHEMA stored")
    connection.execute(f"CREATE MACRO superseded(r, a, s) AS {_superseded_sql(snapshot)}")
    tables, spans = {}, [f"step BETWEEN {low} AND {high}" for low, high in snapshot.steps]
    for name in snapshot.tables:
        if name in VIEW_INPUTS:
            rows = f"({view_sql(name)})"
        elif name == "runs":
            schema = pa.schema(parts.arrow_fields(TABLES[name].columns))
            runs = pa.Table.from_pylist(list(map(dataclasses.asdict, snapshot.runs)), schema)
            rows = _union([_load_table(connection, "runs", runs)], snapshot.sources[name], schema)
        else:
            rows = _stored_rows_sql(connection, snapshot, name, scan)
            rows += f" WHERE {or_sql(spans)}" if spans else ""
        derived = {"has_raw": _has_raw_sql(snapshot)} if name == "tensors" else {}
        columns = (_column_sql(c.name, derived.get(c.name, c.sql)) for c in TABLES[name].columns)
        tables[name] = f"SELECT {', '.join(columns)} FROM {rows}"
    return tables


def query_rows(
    rows: pa.Table,
    query: str,
    parameters: Sequence[Any] | None = None,
    settings: Mapping[str, str] | None = None,
) -> pa.Table:
    """Run SQL on rows that are already in memory, as the table `result`."""
    try:
        with empty_database(settings or threads_for(len(rows)), reuse=not settings) as db:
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
    sources = [scan(connection, source.packs[name], flat)] if source.packs[name] else []
    for paths in source.parts.values():
        rows = scan(connection, paths, schema)
        if nested := packs.NESTED.get(name):
            place = ", ".join(packs.NESTED_PLACE)
            rows = f'(SELECT {place}, unnest("{nested}", recursive := true) FROM {rows})'
        elif name == "tensors" and len(source.parts) > 1:
            # Their fields differ from one version to the next.
            rows = f"(SELECT * EXCLUDE (errors, statistics) FROM {rows})"
        sources.append(rows)
    if not source.packs[name] and parts.COLUMN_TAGS[table] not in source.parts:
        # This gives every column its type, also one that no part has yet.
        nulls = (_column_sql(field.name, f"NULL::{_sql_type(field.type)}") for field in flat)
        sources.append(f"(SELECT {', '.join(nulls)} WHERE false)")
    return _union(sources, source, flat)


def _has_raw_sql(snapshot: Snapshot) -> str:
    if not snapshot.raw_arrays:
        return "false"
    # DuckDB parses a long list many times faster from text.
    names = f"SELECT unnest(string_split({sql_text('//'.join(snapshot.raw_arrays))}, '//'))"
    return f"coalesce(raw_array IN ({names}), false)"


def _union(sources: list[str], source: TableFiles, schema: pa.Schema) -> str:
    """Join what may follow FROM. Every level of nesting takes DuckDB time to plan."""
    selects = [_failing_row(run, message, schema) for run, message in source.errors.items()]
    selects += [f"FROM {own}" for own in sources]
    return f"({' UNION ALL BY NAME '.join(selects)})" if selects[1:] else sources[0]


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


def _sql_type(kind: pa.DataType) -> str:
    """DuckDB knows Arrow's names of the types that a flat table has, but for a list."""
    return f"{kind.value_type}[]" if pa.types.is_list(kind) else str(kind)


def sql_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _column_sql(name: str, sql: str | None) -> str:
    return f'{sql} AS "{name}"' if sql else f'"{name}"'
