"""Runs trusted SQL on some of a store's runs, in this process, and gives results as Python rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from numscope.errors import InputError
from numscope.store import answer_memo
from numscope.store.catalog import RunFolder
from numscope.store.filesystem.files import Files
from numscope.store.sql.snapshot import tables_in, take_snapshot

# Past this, DuckDB works on disk. It would otherwise take most of a training machine's memory.
SPILL_AT = "1200MB"


def query_runs(
    files: Files,
    runs: Sequence[RunFolder],
    query: str,
    parameters: Sequence[Any] | None = None,
    settings: Mapping[str, str] | None = None,
    by_user: bool = False,
) -> pa.Table:
    """Run SQL on these runs. A user's may change a database, so it does not reuse one."""
    import duckdb

    from numscope.store.sql import databases, mistakes, views

    check_query(query)
    snapshot = take_snapshot(files, runs, tables_in(query))
    reuse = not by_user and not settings
    settings = {"memory_limit": SPILL_AT, **(settings or {})}
    if reuse:
        settings |= databases.threads_for(sum(own.rows for own in snapshot.sources.values()))
    while True:
        mistake = None
        try:
            with databases.empty_database(settings, reuse) as db:
                if not by_user:
                    found = db.sql(views.with_tables(db, snapshot, query), params=parameters)
                    return found.to_arrow_table(views.BATCH_ROWS)
                views.create_views(db, snapshot, views.read_parquet)
                try:
                    rows = db.sql(documented_only(query), params=parameters)
                    return pa.table({}) if rows is None else rows.to_arrow_table(views.BATCH_ROWS)
                except duckdb.Error as error:
                    mistake = mistakes.explain_error(db, query, error, parameters)
                    raise
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            # Some operators cannot spill, and are given all that the machine has.
            if isinstance(error, duckdb.OutOfMemoryException) and "memory_limit" in settings:
                del settings["memory_limit"]
                continue
            if snapshot.is_whole():
                raise mistake or views.translate_error(error) from None
        # Someone removed a pack or a run under the query.
        answer_memo.forget()
        snapshot = take_snapshot(files, runs, snapshot.tables)


def check_query(query: object) -> None:
    if not isinstance(query, str) or not query.strip():
        raise InputError("The query is empty. Try: select * from runs")
    if "\0" in query or query.encode(errors="replace").decode() != query:
        raise InputError("The query holds a NUL or a lone surrogate. Remove it.")


def documented_only(query: str) -> str:
    """Keep the tables behind the views out of a listing of all tables."""
    listing = re.fullmatch(r"\s*(show|describe|desc)(\s+all(\s+tables)?)?[\s;]*", query, re.I)
    return "FROM (SHOW ALL TABLES) WHERE schema = 'main'" if listing else query


def unique_names(names: Sequence[str]) -> list[str]:
    """Number repeated names. A join can repeat one, and a JSON object would keep only the last."""
    found: list[str] = []
    for name in names:
        unique, number = name, 0
        while unique in found or (number and unique in names):
            number += 1
            unique = f"{name}_{number}"
        found.append(unique)
    return found


def row_tuples(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(max_chunksize=8192):
        try:
            columns = [column.to_pylist() for column in batch.columns]
        except (ValueError, OverflowError, ImportError) as error:
            raise InputError(f"A value cannot be shown ({error}). Cast it to VARCHAR.") from None
        yield from zip(*columns, strict=True)


def row_objects(table: pa.Table) -> Iterator[dict[str, Any]]:
    names = unique_names(table.column_names)
    return (dict(zip(names, row, strict=True)) for row in row_tuples(table))
