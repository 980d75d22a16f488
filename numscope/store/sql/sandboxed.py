"""The process that `sandbox` starts. It accepts only queries, and its DuckDB can open no file."""

import ctypes
import json
import math
import os
import pickle
import secrets
import signal
import sys
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa

from numscope.errors import InputError, NumscopeError, StoreError
from numscope.schema import json_text
from numscope.schema.tables import TABLES
from numscope.store.sql import mistakes, sandbox, views
from numscope.store.sql.query import documented_only, row_objects, unique_names
from numscope.store.sql.snapshot import Snapshot
from numscope.store.without_pandas import do_without_pandas

# `WITH x AS (COPY t TO 'f') SELECT 1` is a SELECT statement too, so every node is looked at.
_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_TABLE_FUNCTIONS = ("range", "generate_series", "unnest")
_ONLY_QUERIES = "Only one SELECT statement is allowed here."
_STACK_BYTES = 8 * 2**20


def answer(snapshot: Snapshot, query: str, limits: sandbox.Limits) -> bytes:
    connection = locked_connection(snapshot, limits)
    check_statement(connection, query)
    try:
        result = connection.sql(documented_only(query)).limit(limits.rows + 1).to_arrow_table()
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        raise mistakes.explain_error(connection, query, error) from None
    rows = result.slice(0, limits.rows)
    if rows.nbytes <= limits.answer_bytes:
        body = {
            "columns": unique_names(rows.column_names),
            "rows": list(row_objects(rows)),
            "truncated": len(result) > limits.rows,
        }
        if len(text := json_text.dumps(body).encode()) <= limits.answer_bytes:
            return text
    raise InputError(
        f"The answer is larger than {limits.answer_bytes:,} bytes. Select fewer rows or columns."
    )


def locked_connection(snapshot: Snapshot, limits: sandbox.Limits) -> views.Connection:
    settings = {
        "autoload_known_extensions": "false",
        "temp_directory": "",
        # Each thread's stack counts against the memory limit, and the defaults grow with the CPUs.
        "threads": "2",
        "async_threads": "2",
        "memory_limit": f"{limits.memory_bytes * 3 // 5}B",
    }
    connection = views.connect(snapshot, settings, _arrow_scan)
    connection.execute("SET allowed_configs = ['errors_as_json']")
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection


def check_statement(connection: views.Connection, query: str) -> None:
    [(text,)] = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    tree = json.loads(text)
    if tree["error"] and tree["error_type"] == "parser":
        raise mistakes.syntax_error(query, tree)
    if tree["error"] or len(tree["statements"]) != 1:
        raise InputError(_ONLY_QUERIES)
    nodes = list(_nodes(tree))
    defined = {
        entry["key"].lower() for node in nodes for entry in node.get("cte_map", {}).get("map", ())
    }
    for node in nodes:
        kind = node.get("type")
        if isinstance(kind, str) and kind.endswith("_NODE") and kind not in _QUERY_NODES:
            raise InputError(_ONLY_QUERIES)
        if kind == "TABLE_FUNCTION":
            name = node["function"].get("function_name", "")
            if name.lower() not in _TABLE_FUNCTIONS:
                raise InputError(
                    f"{name}() is not allowed here. Read the store's tables, or "
                    f"{', '.join(_TABLE_FUNCTIONS)}."
                )
        if kind == "BASE_TABLE":
            name = ".".join(filter(None, [node["schema_name"], node["table_name"]]))
            if name.lower() not in defined | TABLES.keys():
                place = node["query_location"], node.get("query_location_length", len(name))
                raise mistakes.marked(mistakes.unknown_table(name), query, *place)


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node


def _arrow_scan(connection: views.Connection, paths: list[str], schema: pa.Schema) -> str:
    """Let Arrow open the files, as COPY could overwrite any path that DuckDB may read."""
    import pyarrow.dataset as ds  # It would import pandas before `main` can say no.

    options = ds.ParquetFragmentScanOptions(pre_buffer=False)
    parquet = ds.ParquetFileFormat(default_fragment_scan_options=options)
    name = f"files_{secrets.token_hex(8)}"
    # In that schema, `show tables` and DuckDB's suggestions leave it out.
    connection.execute("USE stored")
    connection.from_arrow(ds.dataset(paths, schema, parquet)).create_view(name)
    connection.execute("USE main")
    return f"stored.{name}"


def _confine(limits: sandbox.Limits) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (limits.memory_bytes, limits.memory_bytes))
            _limit_thread_stacks()
        # Ends the query even if the server that would kill it has died.
        signal.alarm(math.ceil(limits.seconds) + 5)


def _limit_thread_stacks() -> None:
    """Give new threads a small stack. The default is `ulimit -s`, which clusters often raise."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_uint64 * 16)()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    libc.pthread_setattr_default_np(attributes)


def main() -> None:
    do_without_pandas()
    snapshot, query, limits = pickle.load(sys.stdin.buffer)
    _confine(limits)
    try:
        status, output = 0, answer(snapshot, query, limits)
    except (MemoryError, duckdb.OutOfMemoryException):
        status, output = sandbox.OUT_OF_MEMORY, b""
    except RecursionError:
        status, output = sandbox.REFUSED, b"The query is nested too deeply. Flatten it."
    except (NumscopeError, duckdb.Error, pa.ArrowException, OSError) as raised:
        error = raised if isinstance(raised, NumscopeError) else views.translate_error(raised)
        status = sandbox.STORE_ERROR if isinstance(error, StoreError) else sandbox.REFUSED
        if any(words in str(error) for words in ("bad_alloc", "Out of Memory", "Out of memory")):
            status = sandbox.OUT_OF_MEMORY
        output = str(error)[:4000].encode(errors="replace")
    sys.stdout.buffer.write(output)
    sys.stdout.flush()
    # Arrow's threads may still be reading ahead, and would hold up a normal exit.
    os._exit(status)


if __name__ == "__main__":
    main()
