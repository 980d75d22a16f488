"""Whether a run has changed, told from the names of its files; and summaries kept until it has."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from numscope.analysis.engine.cache import key_of
from numscope.schema.records import Run
from numscope.store import layout, snapshot
from numscope.store.attempts import repeats_of
from numscope.store.board import Board
from numscope.store.reader import Store

# What a view may read, beside the run's tables.
HEARTBEATS, OTHER_RUNS = "heartbeats", "other runs"
MAX_OTHER_RUNS = 100

Make = TypeVar("Make", bound=Callable[..., Any])


def version_of(store: Store, run: Run, reads: Iterable[str]) -> str:
    files, folder = store._files, layout.run_folder(run.run)
    found: list[object] = [run, repeats_of(files, folder)]
    for name in reads:
        if name == HEARTBEATS:
            found.append(Board(files, run.run).heartbeats())
        elif name == OTHER_RUNS:
            latest = store._runs()[-MAX_OTHER_RUNS:]
            found += [version_of(store, other, ["events", "scalars"]) for other in latest]
        else:
            found.append("\n".join(sorted(layout.committed(files, folder, name))).encode())
        if name == "tensors":
            found.append(sorted(snapshot.raw_arrays(files, folder)))
    return key_of(*found)


def remembered(*tables: str, most: int = 16) -> Callable[[Make], Make]:
    """For a function of a store, a run and hashable values, which reads only these tables."""

    def wrap(make: Make) -> Make:
        kept = functools.lru_cache(most)(lambda version, *arguments: make(*arguments))

        @functools.wraps(make)
        def call(store: Store, run: Run, *arguments: Any) -> Any:
            return kept(version_of(store, run, tables), store, run, *arguments)

        return call  # type: ignore[return-value]

    return wrap
