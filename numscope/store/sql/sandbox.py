"""Runs untrusted SQL in a process of its own, which can be killed and can open no file."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass

from numscope.errors import InputError, StoreError
from numscope.store import catalog
from numscope.store.filesystem.files import Files
from numscope.store.sql.query import check_query
from numscope.store.sql.snapshot import tables_in, take_snapshot

# Exit statuses of the process. Its output is the answer, or else the reason.
REFUSED, STORE_ERROR, OUT_OF_MEMORY = 3, 4, 5


@dataclass(frozen=True)
class Limits:
    seconds: float = 30
    memory_bytes: int = 2 * 2**30
    rows: int = 10_000
    answer_bytes: int = 16 * 2**20


def run_untrusted(files: Files, query: str, limits: Limits) -> bytes:
    """Answer a query as JSON: `columns`, `rows` as objects, and whether those are `truncated`."""
    check_query(query)
    while True:
        snapshot = take_snapshot(files, catalog.run_folders(files), tables_in(query))
        done = _run(pickle.dumps((snapshot, query, limits)), limits)
        if done.returncode == 0:
            return done.stdout
        # Otherwise someone removed a pack or a run under the query.
        if snapshot.is_whole():
            break
    reason = done.stdout.decode(errors="replace")
    if done.returncode == REFUSED:
        raise InputError(reason)
    if done.returncode == STORE_ERROR:
        raise StoreError(reason)
    # Native code that is refused memory may abort instead of raising.
    if done.returncode == OUT_OF_MEMORY or done.returncode < 0 or b"memory" in done.stderr.lower():
        raise InputError(
            f"The query needs more than {limits.memory_bytes // 2**20:,} MB of memory. Filter by "
            "run and step, or run it with `numscope sql`."
        )
    raise StoreError(f"The query's process failed: {done.stderr.decode(errors='replace')[-500:]}")


def _run(request: bytes, limits: Limits) -> subprocess.CompletedProcess[bytes]:
    # Pass on no secret of the server. Arrow's own allocator reserves more than the memory limit.
    kept = ("PATH", "LD_LIBRARY_PATH", "SYSTEMROOT")
    environment = {name: os.environ[name] for name in kept if name in os.environ} | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "OMP_NUM_THREADS": "2",
        "OPENBLAS_NUM_THREADS": "1",
    }
    try:
        return subprocess.run(
            [sys.executable, "-P", "-m", "numscope.store.sql.sandboxed"],
            input=request,
            capture_output=True,
            timeout=limits.seconds,
            env=environment,
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"The query ran past the time limit of {limits.seconds:g} s. Filter by run and step, "
            "or run it with `numscope sql`."
        ) from None
