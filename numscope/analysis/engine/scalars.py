"""Queries on a run's scalars that are asked often, and so are cached until more scalars come."""

import pyarrow as pa

from numscope.analysis.engine.tasks import cache
from numscope.schema.records import Run
from numscope.store import layout
from numscope.store.read.store import Store


def cached_query(store: Store, run: Run, query: str) -> pa.Table | None:
    """`query` reads `scalars` alone, of every attempt. None if the run has no scalar."""
    if not (names := layout.committed(store._files, layout.run_folder(run.run), "scalars")):
        return None
    kept, key = cache.Cache(), cache.key_of(query, run, sorted(names))
    if (found := kept.load(key)) is None:
        found = store._sql(query, None, [run])
        kept.save(key, cache.encode(found))
    return found
