"""Scalars over steps, thinned so that every spike, dip and NaN stays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.schema.records import Run
from numscope.store.read.store import Store
from numscope.web.views.selection import condition, of_attempt

Series = tuple[np.ndarray, np.ndarray]
MAX_NAMES = 32


@dataclass(frozen=True)
class Curve:
    name: str
    steps: tuple[int, ...]
    values: tuple[float, ...]
    # Steps before it was thinned.
    count: int


def series_of(
    store: Store, run: Run, where: Filter | None, names: Sequence[str] | None = None
) -> dict[str, Series]:
    """Steps and values by name: the mean over ranks."""
    where = where or Filter()
    query = f"""
        SELECT name, step, avg(value) AS value FROM scalars
        WHERE {condition(where, "steps", "ranks")} AND {of_attempt(where)}
            AND ($1 IS NULL OR list_contains($1, name))
        GROUP BY ALL ORDER BY ALL
    """
    rows = store._sql(query, [names and list(names)], [run])
    groups, steps, values = (
        Grouping(rows, ["name"]),
        *(rows[n].to_numpy() for n in ("step", "value")),
    )
    return {
        name: (steps[groups.members(i)], values[groups.members(i)])
        for i, name in enumerate(groups.keys["name"].to_pylist())
    }


def curve_of(name: str, series: Series, buckets: int = 250, at: np.ndarray | None = None) -> Curve:
    """Buckets are of equal width in `at`, which is the steps by default."""
    steps, values = series
    kept = extremes(steps if at is None else at, values, buckets)
    return Curve(name, tuple(steps[kept].tolist()), tuple(values[kept].tolist()), len(steps))


def extremes(at: np.ndarray, values: np.ndarray, buckets: int) -> np.ndarray:
    """Indices of both ends, and of each bucket's least, greatest and first non-finite value."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    edges = np.unique(np.searchsorted(at, np.linspace(at[0], at[-1], buckets, endpoint=False)))
    kept = {0, len(values) - 1}
    for start, own in zip(edges, np.split(values, edges[1:]), strict=True):
        finite = np.isfinite(own)
        kept |= {start + np.where(finite, sign * own, -np.inf).argmax() for sign in (1, -1)}
        kept |= {start + finite.argmin()} if not finite.all() else set()
    return np.array(sorted(kept))
