"""The rows that count: those that match the filter, of each step's latest attempt, copies once.

That depends on other segments of the same steps, so it is settled here, with SQL, before any task
starts. What is known of a segment is kept until another arrives that shares a step with it.
"""

import bisect
import collections
import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from importlib import resources

import numpy as np
import pyarrow as pa

from numscope.analysis.engine.completeness import Completeness, completeness
from numscope.analysis.engine.filters import Filter, any_of, bounds, conditions, items
from numscope.analysis.engine.skipped_steps import discarded_sql, skipped_steps
from numscope.analysis.engine.tasks import cache
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.errors import InputError, NotFoundError, did_you_mean
from numscope.store import layout
from numscope.store.attempts import CURRENT, repeats_of
from numscope.store.catalog import RunFolder
from numscope.store.read.segments import Segment
from numscope.store.read.store import Store
from numscope.store.sql import snapshot

_KNOWN = pa.schema(
    {
        "segment": pa.string(),
        "neighbours": pa.uint64(),
        "chosen": pa.binary(),
        "discarded": pa.binary(),
        "steps": pa.list_(pa.int64()),
        "matched": pa.list_(pa.string()),
    }
)
_WORDS = {"modules": "module", "components": "component", "roles": "role"}


class Scope:
    """`only` is a further SQL condition. With `copies`, every rank's and micro-batch's counts."""

    def __init__(
        self,
        store: Store,
        run: str | None,
        where: Filter | None,
        only: str = "true",
        copies: bool = False,
    ) -> None:
        if not isinstance(store, Store):
            raise InputError(f"Expected what numscope.open gives, not {type(store).__name__}.")
        if not isinstance(where, Filter | None):
            raise InputError(f"where takes an analysis.Filter, not {type(where).__name__}.")
        self.store, self.where = store, where or Filter()
        ids = items(self.where, "tensor_ids")
        self.run = store._run(store._find(ids[0])[1]["run"] if ids and run is None else run)
        self._only, self._copies, self._cache = only, copies or bool(ids), cache.Cache()
        self.segments = sorted(
            store._segments(self.run), key=lambda s: (s.name.first_step, s.name.first_id)
        )
        folder = layout.run_folder(self.run.run)
        repeats = repeats_of(store._files, folder, [str(segment.name) for segment in self.segments])
        last = math.inf if self.where.attempt is None else self.where.attempt
        # What is asked for by its attempt or its id is given, whatever came after it.
        self._repeats = () if ids else tuple(own for own in repeats if own.attempt <= last)
        self._raw = collections.defaultdict(list)
        for array in sorted(snapshot.raw_arrays(store._files, folder)):
            self._raw[array.removeprefix("raw/").partition("-")[0]].append(array)
        self._skipped = skipped_steps(store, self.run)
        # An SQL condition: the row is a gradient that the GradScaler threw away.
        self.discarded = discarded_sql(self._skipped)
        self.training = self.where.training
        if self.training is None and not ids:
            self.training = self._has_trained()

        segments = [segment for segment in self.segments if self._may_match(segment.name)]
        found = [
            (segment, known)
            for segment, known in zip(segments, self._settle(segments), strict=True)
            if known["steps"]
        ]
        self.pieces = [
            SegmentTask(s, known["chosen"], self.raw_arrays(s), discarded=known["discarded"])
            for s, known in found
        ]
        self.steps = tuple(sorted({step for _, known in found for step in known["steps"]}))
        matched = {word for _, known in found for word in known["matched"]}
        unmatched = [word for word in self._words() if word not in matched]
        self.filter_notes = [f"Nothing that is covered matches {word}." for word in unmatched]
        if not found and only == "true" and self.where != Filter():
            # A layer that capture missed altogether has no tensor, and is still answered for.
            missing = self.completeness
            if all(miss.module is None for miss in missing.misses):
                raise NotFoundError(" ".join([self._nothing_matches(), *missing.doubts]))

    @functools.cached_property
    def completeness(self) -> Completeness:
        return completeness(self.store, self.run, self.where)

    @functools.cached_property
    def notes(self) -> list[str]:
        """What every result says first: what the store lacks, and words that matched nothing."""
        return [*self.completeness.notes, *self.filter_notes]

    def query(self, select: str, segments: Sequence[Segment] | None = None) -> pa.Table:
        """SQL on `chosen`, the rows that count, and `current`, those of the right attempts."""
        attempt, tests = self.where.attempt, [self._only]
        current = f"FROM tensors WHERE {CURRENT}"
        if attempt is not None or self.where.tensor_ids:
            current = "FROM tensors" + ("" if attempt is None else f" WHERE attempt = {attempt}")
        if self.training is not None:
            tests.append(f"training = {self.training}")
        tests += [any_of(list(each.values())) for each in conditions(self.where).values()]
        chosen = f"FROM current WHERE {' AND '.join(f'({test})' for test in tests)}"
        if not self._copies:
            # Copies are dropped after the filter, or rank 1 would have no weights.
            distinct = resources.files("numscope.store.sql").joinpath("distinct_tensors.sql")
            chosen = f"WITH tensors AS NOT MATERIALIZED ({chosen}) FROM ({distinct.read_text()})"
        views = f"current AS NOT MATERIALIZED ({current}), chosen AS NOT MATERIALIZED ({chosen})"
        return self._sql(f"WITH {views} FROM ({select})", segments)

    def narrowed(self, only: str) -> "Scope":
        return Scope(
            self.store, self.run.run, self.where, f"({self._only}) AND {only}", self._copies
        )

    def with_given(self, rows: pa.Table) -> list[SegmentTask]:
        """The pieces that hold a `tensor_id` of these rows, each with its own of them."""
        rows = rows.sort_by("tensor_id")
        ids, pieces = rows["tensor_id"].to_numpy(), []
        for piece in self.pieces:
            start, stop = _span_in(ids, piece.segment.name)
            if stop > start:
                # A slice would be encoded with bits of its neighbours, and so change its digest.
                own = cache.encode(rows.take(np.arange(start, stop)))
                pieces.append(dataclasses.replace(piece, given=own))
        return pieces

    def raw_arrays(self, segment: Segment) -> tuple[str, ...]:
        return tuple(self._raw.get(f"{segment.name.first_id:015d}", ()))

    def _sql(self, query: str, segments: Sequence[Segment] | None = None) -> pa.Table:
        names = frozenset(str(s.name) for s in (self.segments if segments is None else segments))
        folder = dataclasses.replace(RunFolder.of(self.run), only=names, repeats=self._repeats)
        return self.store._query(query, None, [folder])

    def _has_trained(self) -> bool:
        """False only if every pass so far was an evaluation. Once true, it stays so."""
        settled = cache.key_of("trained", self.run)
        for_now = cache.key_of("trained", self.run, [str(s.name) for s in self.segments])
        if (found := self._cache.load(settled) or self._cache.load(for_now)) is None:
            found = self._sql("SELECT bool_or(training) FROM tensors WHERE direction IS NOT NULL")
            self._cache.save(settled if found[0][0].as_py() else for_now, cache.encode(found))
        return found[0][0].as_py() is not False

    def _may_match(self, part: layout.PartName) -> bool:
        spans, ids = map(bounds, items(self.where, "steps")), items(self.where, "tensor_ids")
        if ids and not any(0 <= number - part.first_id < part.rows for number in ids):
            return False
        return not self.where.steps or any(
            low <= part.last_step and part.first_step <= high for low, high in spans
        )

    def _skipped_in(self, part: layout.PartName) -> Sequence[tuple[int, int]]:
        start = bisect.bisect_left(self._skipped, (part.attempt, part.first_step))
        return self._skipped[start : bisect.bisect(self._skipped, (part.attempt, part.last_step))]

    def _words(self) -> dict[str, str]:
        found = conditions(self.where)
        named = [name for name in (*_WORDS, "tensor_ids") if len(found.get(name, ())) > 1]
        return {f"{name}={word}": sql for name in named for word, sql in found[name].items()}

    def _settle(self, segments: list[Segment]) -> list[dict]:
        rules = self.where, self._only, self._copies, self.training, self._repeats
        key = cache.key_of("scope", self.run, *rules)
        kept = self._cache.load(key)
        known = {row["segment"]: row for row in (kept.to_pylist() if kept else ())}
        names = [str(segment.name) for segment in segments]
        own = [f"{s.name}{self.raw_arrays(s)}{self._skipped_in(s.name)}" for s in segments]
        digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in own)
        neighbours = _sums_over_neighbours(segments, np.frombuffer(digests, np.uint64)).tolist()
        stale = [known.get(n, {}).get("neighbours") != neighbours[i] for i, n in enumerate(names)]
        if any(stale):
            needed = np.flatnonzero(_sums_over_neighbours(segments, np.array(stale, np.uint64)))
            words = self._words()
            flags = "".join(f", ({sql}) IS TRUE AS m{i}" for i, sql in enumerate(words.values()))
            select = f"SELECT tensor_id, step, {self.discarded} AS discarded{flags} FROM chosen"
            rows = self.query(select, [segments[i] for i in needed]).sort_by("tensor_id")
            ids, steps, discarded, *matches = (column.to_numpy() for column in rows.columns)
            for i in np.flatnonzero(stale):
                part = segments[i].name
                span, chosen = slice(*_span_in(ids, part)), np.zeros(part.rows, bool)
                chosen[ids[span] - part.first_id] = True
                thrown = np.zeros(part.rows, bool)
                thrown[ids[span] - part.first_id] = discarded[span]
                known[names[i]] = {
                    "segment": names[i],
                    "neighbours": neighbours[i],
                    "chosen": np.packbits(chosen).tobytes(),
                    "discarded": np.packbits(thrown).tobytes() if thrown.any() else b"",
                    "steps": np.unique(steps[span]).tolist(),
                    "matched": [w for w, m in zip(words, matches, strict=True) if m[span].any()],
                }
            table = pa.Table.from_pylist([known[name] for name in names], _KNOWN)
            self._cache.save(key, cache.encode(table))
        return [known[name] for name in names]

    def _nothing_matches(self) -> str:
        found = self._sql(
            "SELECT min(step) || '-' || max(step) AS steps, min(rank) || '-' || max(rank) AS ranks,"
            " min(micro_batch) || '-' || max(micro_batch) AS micro_batches,"
            " min(layer) || '-' || max(layer) AS layers, max(attempt) AS last_attempt, "
            + ", ".join(f"list(DISTINCT {c} ORDER BY {c}) AS {n}" for n, c in _WORDS.items())
            + " FROM tensors"
        ).to_pylist()[0]
        words = {name: list(filter(None, found.pop(name) or ())) for name in _WORDS}
        hints = [
            did_you_mean(word, words[name])
            for name in _WORDS
            for word in items(self.where, name)
            if word not in words[name] and "*" not in word
        ]
        found |= {name: ",".join(words[name]) for name in ("components", "roles")}
        holds = " ".join(f"{name}={value}" for name, value in found.items() if value)
        return (
            f"No tensor of run {self.run.run!r} matches {str(self.where)[:300]}."
            f"{next(filter(None, hints), '')} It holds {holds or 'no tensor yet'}."
        )


def _span_in(ids: np.ndarray, part: layout.PartName) -> tuple[int, int]:
    start, stop = np.searchsorted(ids, [part.first_id, part.first_id + part.rows])
    return int(start), int(stop)


def _sums_over_neighbours(segments: list[Segment], values: np.ndarray) -> np.ndarray:
    """For each segment, the sum modulo 2^64 over all whose steps overlap its own."""
    first = np.array([segment.name.first_step for segment in segments], np.int64)
    last = np.array([segment.name.last_step for segment in segments], np.int64)

    def sums_below(edges: np.ndarray, limits: np.ndarray) -> np.ndarray:
        order = np.argsort(edges)
        sums = np.concatenate([np.zeros(1, np.uint64), values[order].cumsum(dtype=np.uint64)])
        return sums[np.searchsorted(edges[order], limits)]

    return sums_below(first, last + 1) - sums_below(last, first)
