"""Runs trusted SQL on some of a store's runs, in this process."""

import tempfile
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from numscope.errors import InputError
from numscope.store.catalog import RunFolder
from numscope.store.filesystem.files import Files
from numscope.store.sql.snapshot import tables_in, take_snapshot

# Past this, DuckDB works on disk. It would otherwise take most of a training machine's memory.
SPILL_AT = "1200MB"


def query_runs(
    files: Files, runs: Sequence[RunFolder], query: str, parameters: Sequence[Any] | None = None
) -> pa.Table:
    import duckdb

    from numscope.store.sql import views

    check_query(query)
    snapshot = take_snapshot(files, runs, tables_in(query))
    settings = {"memory_limit": SPILL_AT}
    while True:
        try:
            # DuckDB would spill into the working directory.
            with (
                tempfile.TemporaryDirectory(prefix="numscope-") as spill,
                views.connect(
                    snapshot, {"temp_directory": spill, **settings}, views.read_parquet
                ) as db,
            ):
                result = db.sql(query, params=parameters)
                return pa.table({}) if result is None else result.to_arrow_table()
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            # Some operators cannot spill, and are given all that the machine has.
            if isinstance(error, duckdb.OutOfMemoryException) and settings:
                settings = {}
                continue
            if snapshot.is_whole():
                raise views.explain(error) from None
        # Someone removed a pack or a run under the query.
        snapshot = take_snapshot(files, runs, snapshot.tables)


def check_query(query: object) -> None:
    if not isinstance(query, str) or not query.strip():
        raise InputError("The query is empty. Try: select * from runs")
    if "\0" in query or query.encode(errors="replace").decode() != query:
        raise InputError("The query holds a NUL or a lone surrogate. Remove it.")
