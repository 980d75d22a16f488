"""SQL over all of a run's steps, answered from kept summaries of ranges of steps.

The steps are cut into ranges, and the ranges are the leaves of binary trees. A summary is kept
under a digest of all that its steps hold, so it cannot go stale. A new step changes only the last
range, and a resume or a late rank only the ranges that it writes to.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from numscope.analysis.engine.filters import bounds
from numscope.analysis.engine.tasks import cache, execution
from numscope.store import layout
from numscope.store.read.run import RunReader
from numscope.store.sql.snapshot import stored_tables
from numscope.store.sql.views import query_rows

# A range ends with the step that brings it to so many rows. A query on fewer is hardly quicker.
RANGE_ROWS = 2**15
# One query summarizes several ranges, up to so many rows.
QUERY_ROWS = 2**22
# Summaries that wait for a merge are merged once they take so much memory.
MERGE_BYTES = 2**25

# The merge of summaries that are sets.
DISTINCT = "SELECT DISTINCT * FROM result"

# Small tables that a query may read, by name. Each has pairs of a `step` and a `number`, in order.
Given = Mapping[str, Sequence[tuple[int, int]]]


@dataclass(frozen=True)
class _Node:
    """The summary of some neighbouring ranges."""

    key: str
    # The steps of those ranges that are covered.
    spans: tuple[layout.Span, ...]
    rows: int
    parts: int
    children: tuple["_Node", ...] = ()


def step_summary(
    run: RunReader,
    select: str,
    merge: str | None = None,
    parameters: Sequence[Any] = (),
    *,
    steps: Any = None,
    given: Given | None = None,
    most_rows: int | None = None,
    settings: Mapping[str, str] | None = None,
) -> pa.Table:
    """Run `select` on each range of steps that has no summary yet, and merge the summaries.

    `select` sees whole steps, and may ask whether a step is superseded only of those. `merge` is
    SQL on `result` that turns the rows of several summaries into one with the same columns; without
    it they follow one another, by rising range. `steps` are spans, or those of a `Filter`. What
    changes as the run grows belongs in `given`, of which each range gets only its own steps.
    `most_rows` and DuckDB's `settings` are for a `select` that takes much memory.
    """
    names = {table: frozenset(run.part_names(table)) for table in stored_tables(select)}
    repeats = run.repeats(itertools.chain(*names.values()))
    kept = cache.Cache()

    def given_in(first: int, last: int) -> Given:
        return {
            name: pairs[bisect.bisect(pairs, (first,)) : bisect.bisect(pairs, (last + 1,))]
            for name, pairs in (given or {}).items()
        }

    def query(spans: tuple[layout.Span, ...]) -> pa.Table:
        own = with_given(select, given_in(spans[0][0], spans[-1][1]))
        return run.within(*spans).sql_on(names, repeats, own, parameters, settings)

    def is_one_query(node: _Node) -> bool:
        fresh = not any(child.key in kept for child in node.children)
        return not node.children or (fresh and node.rows <= (most_rows or QUERY_ROWS))

    def missing_parts(node: _Node) -> int:
        if node.key in kept:
            return 0
        return node.parts if is_one_query(node) else sum(map(missing_parts, node.children))

    def summaries(nodes: Sequence[_Node]) -> Iterator[pa.Table]:
        # All are built before any is loaded, so that none waits in memory while the next is built.
        unsaved = {}
        for node in nodes[:-1]:
            if node.key not in kept:
                unsaved[node.key] = summary(node)
                if node.key in kept:
                    del unsaved[node.key]
        unsaved[nodes[-1].key] = summary(nodes[-1])
        return (unsaved.pop(n.key) if n.key in unsaved else summary(n) for n in nodes)

    def build(node: _Node) -> pa.Table:
        if not is_one_query(node):
            return _merged(summaries(node.children), merge, settings)
        table = query(node.spans)
        execution.check_in(done=node.parts * is_long)
        return table

    def summary(node: _Node) -> pa.Table:
        execution.check_in()
        return kept.load_or_make(node.key, lambda: build(node))

    inputs = cache.digest(run.info, select, merge, parameters)
    every_step = run.steps or [(-layout.NO_STEP, layout.NO_STEP)]
    wanted = _joined(own if isinstance(own, tuple) else bounds(own) for own in steps or every_step)
    leaves: list[_Node | None] = []
    for span, rows, parts, contents in _ranges(run, names):
        spans, again = _clipped(wanted, span), [(r[0], _clipped([r[1:]], span)) for r in repeats]
        facts = inputs, spans, contents, [own for own in again if own[1]], given_in(*span)
        leaves.append(_Node(cache.digest(facts), spans, rows, parts) if spans else None)
    if not (roots := list(filter(None, _trees(leaves)))):
        return query(((layout.NO_STEP, layout.NO_STEP),))
    is_long = len(leaves) > 1
    whole = cache.digest("whole", [root.key for root in roots])
    if (table := kept.load(whole)) is None:
        execution.check_in(total=sum(map(missing_parts, roots)) * is_long)
        table = _merged(summaries(roots), merge, settings)
        if merge and len(roots) > 1:
            kept.save(whole, cache.encode(table))
    return table


def with_given(select: str, given: Given) -> str:
    """Put the given tables before a query."""
    # DuckDB parses a long list many times faster from text.
    tables = [
        f"""{name} AS (SELECT unnest('{[step for step, _ in pairs]}'::BIGINT[]) AS step,
            unnest('{[number for _, number in pairs]}'::BIGINT[]) AS number)"""
        for name, pairs in given.items()
    ]
    return f"WITH {', '.join(tables)} FROM ({select}\n)" if tables else select


def _merged(
    tables: Iterable[pa.Table], merge: str | None, settings: Mapping[str, str] | None
) -> pa.Table:
    def joined(own: list[pa.Table]) -> pa.Table:
        rows = pa.concat_tables(own)
        if not merge or len(own) == 1:
            return rows
        return query_rows(rows, merge, None, settings).select(rows.column_names).cast(rows.schema)

    waiting: list[pa.Table] = []
    for table in tables:
        waiting.append(table)
        if sum(own.nbytes for own in waiting) > MERGE_BYTES:
            waiting = [joined(waiting)]
    return joined(waiting)


def _ranges(
    run: RunReader, names: dict[str, frozenset[str]]
) -> Iterator[tuple[layout.Span, int, int, int]]:
    """Cut the steps into ranges. Each comes with its rows, its parts and a digest of its files."""
    raw = frozenset(run.raw_arrays() if "tensors" in names else ())
    first, last, rows, digests = np.concatenate(
        [_part_columns(own, raw if table == "tensors" else None) for table, own in names.items()], 1
    )
    order = np.argsort(last)
    ends, counts = last[order], np.concatenate([[0], rows[order].cumsum()])
    edges = [0]
    while edges[-1] < len(ends):
        enough = min(len(ends), int(np.searchsorted(counts, counts[edges[-1]] + RANGE_ROWS)))
        edges.append(int(np.searchsorted(ends, ends[enough - 1], "right")))
    highs = ends[np.array(edges[1:], int) - 1]
    lows = np.concatenate([np.sort(first)[:1], highs + 1])[:-1]
    contents = sums_over_overlaps(first, last, digests.view(np.uint64), lows, highs)
    spans = zip(lows.tolist(), highs.tolist(), strict=True)
    sizes = np.diff(counts[edges]).tolist(), np.diff(edges).tolist()
    return zip(spans, *sizes, contents.tolist(), strict=True)


@functools.lru_cache(16)
def _part_columns(names: frozenset[str], raw: frozenset[str] | None) -> np.ndarray:
    """Make four rows: each part's first and last step, its rows, and a digest of its files."""
    arrays = layout.raw_arrays_by_segment(raw or ())
    found = [
        (p.first_step, p.last_step, p.rows, short_digest(f"{name}{arrays.get(p.first_id)}"))
        for name in names
        if (p := layout.PartName.parse(name))
    ]
    return np.array(found, np.int64).reshape(-1, 4).T


def short_digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def sums_over_overlaps(
    first: np.ndarray, last: np.ndarray, values: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> np.ndarray:
    """For each span from low to high, sum modulo 2^64 the values of the spans that overlap it."""

    def sums_below(edges: np.ndarray, limits: np.ndarray) -> np.ndarray:
        order = np.argsort(edges)
        sums = np.concatenate([np.zeros(1, np.uint64), values[order].cumsum(dtype=np.uint64)])
        return sums[np.searchsorted(edges[order], limits)]

    return sums_below(first, highs + 1) - sums_below(last, lows)


def _trees(leaves: list[_Node | None]) -> Iterator[_Node | None]:
    """Make the largest full binary trees. The last range may still grow, so it stands alone."""
    start, closed = 0, max(0, len(leaves) - 1)
    for bit in reversed(range(closed.bit_length())):
        yield _tree(leaves[start : (start := start + (closed & 1 << bit))])
    yield from leaves[start:]


def _tree(leaves: list[_Node | None]) -> _Node | None:
    if len(leaves) < 2:
        return next(iter(leaves), None)
    left, right = _tree(leaves[: len(leaves) // 2]), _tree(leaves[len(leaves) // 2 :])
    if not (left and right):
        return left or right
    key, spans = cache.digest(left.key + right.key), _joined(left.spans + right.spans)
    return _Node(key, spans, left.rows + right.rows, left.parts + right.parts, (left, right))


def _clipped(spans: Iterable[layout.Span], to: layout.Span) -> tuple[layout.Span, ...]:
    return tuple((max(a, to[0]), min(b, to[1])) for a, b in spans if a <= to[1] and to[0] <= b)


def _joined(spans: Iterable[layout.Span]) -> tuple[layout.Span, ...]:
    """Sort spans, and join those that touch."""
    found: list[layout.Span] = []
    for low, high in sorted(spans):
        if found and low <= found[-1][1] + 1:
            low, high = found[-1][0], max(high, found.pop()[1])
        found.append((low, high))
    return tuple(found)
