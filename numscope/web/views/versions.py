"""Whether a view's data has changed, and summaries that are kept until it has."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from numscope.analysis.engine.tasks.cache import key_of
from numscope.schema.records import Run
from numscope.store.catalog import RunFolder
from numscope.store.live_status import LiveStatus
from numscope.store.read.store import Store
from numscope.store.read.versions import run_version

# What a view may read, beside the run's tables.
HEARTBEATS, OTHER_RUNS = "heartbeats", "other runs"
MAX_OTHER_RUNS = 100
# These grow all through a run, so they count only for what reads them. Other tables always count.
_GROWING = frozenset({"tensors", "scalars", "gradients", "sensitivity"})

Make = TypeVar("Make", bound=Callable[..., Any])


def version_of(store: Store, run: Run, reads: Collection[str]) -> str:
    files = store._files
    found: list[object] = [run_version(files, RunFolder.of(run), _GROWING.difference(reads))]
    if HEARTBEATS in reads:
        found.append(LiveStatus(files, run.run).heartbeats())
    if OTHER_RUNS in reads:
        latest = store._runs()[-MAX_OTHER_RUNS:]
        found += [version_of(store, other, ["scalars"]) for other in latest]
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
