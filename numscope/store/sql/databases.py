"""DuckDB's databases in memory. Opening one takes longer than most queries, so some are reused."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Mapping

import duckdb

Connection = duckdb.DuckDBPyConnection

MAX_IDLE = 3
# On fewer rows, handing work to other threads costs more than it saves.
THREADS_FROM_ROWS = 2**14
# A longer query may have taken much memory, which closing gives back.
REUSE_WITHIN_SECONDS = 0.5
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "enable_external_file_cache": False,
}
# Each with the settings that it was opened with.
_idle: dict[Connection, Mapping[str, str]] = {}


def open_database(settings: Mapping[str, str]) -> Connection:
    return duckdb.connect(config={**_SETTINGS, **settings})


def threads_for(rows: int) -> dict[str, str]:
    return {"threads": "1", "async_threads": "0"} if rows < THREADS_FROM_ROWS else {}


@contextlib.contextmanager
def empty_database(settings: Mapping[str, str], reuse: bool) -> Iterator[Connection]:
    """Lend a database for one query. Only numscope's own SQL, which sets nothing, may `reuse`."""
    database = (_take_idle(settings) if reuse else None) or open_database(settings)
    started, is_idle = time.monotonic(), False
    # DuckDB would spill into the working directory.
    with tempfile.TemporaryDirectory(prefix="numscope-") as spill:
        try:
            with database.cursor() as connection:
                connection.execute("SET enable_progress_bar = false")
                connection.execute("SET temp_directory = '{}'".format(spill.replace("'", "''")))
                if reuse:
                    # Closing the connection rolls back the tables and views that it made.
                    connection.execute("BEGIN")
                yield connection
            if reuse and time.monotonic() - started < REUSE_WITHIN_SECONDS:
                # It is refused if the folder was used.
                with contextlib.suppress(duckdb.Error):
                    database.execute("SET temp_directory = ''")
                    is_idle = True
        finally:
            if is_idle:
                _close_idle(keep=MAX_IDLE - 1)
                _idle[database] = dict(settings)
            else:
                database.close()


def _take_idle(settings: Mapping[str, str]) -> Connection | None:
    # Of threads that ask at once, one pops it.
    same = (database for database, own in _idle.copy().items() if own == settings)
    return next((database for database in same if _idle.pop(database, None) is not None), None)


def _close_idle(keep: int = 0) -> None:
    for database in list(_idle.copy())[: -keep or None]:
        if _idle.pop(database, None) is not None:
            database.close()


if hasattr(os, "register_at_fork"):
    # A child would lack their threads.
    os.register_at_fork(before=_close_idle)
