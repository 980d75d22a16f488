"""Merges the tables of segments along a tree whose shape depends on the store alone.

Sums therefore come out the same on any number of workers. Every node is cached, so a new segment
costs only its own task and the few merges above it.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine.tasks import cache, execution
from numscope.analysis.engine.tasks.cluster import ClusterError
from numscope.errors import InputError
from numscope.store import layout
from numscope.store.read.run import RunReader
from numscope.store.read.segments import Segment

FAN_IN = 8
MAX_TABLE_BYTES = 2**30


@dataclass(frozen=True)
class SegmentTask:
    """What a worker is given: one segment, and what SQL has found out about its rows."""

    segment: Segment
    # Each has one bit a row, and is empty if none is set. They say that the row counts, that it is
    # a gradient which the GradScaler threw away, and that a GEMM reads it.
    chosen: bytes
    discarded: bytes
    is_operand: bytes
    # The segment's arrays of raw tensors that the store holds now.
    raw_arrays: tuple[str, ...]
    # What the task must know of other segments, as an encoded table.
    given: bytes = b""

    def rows(self, columns: Sequence[str]) -> pa.Table:
        """Read the rows that count, with `discarded`, `is_operand` and any `has_raw` added."""
        rows = self.segment.rows(list(dict.fromkeys(columns)))
        chosen, discarded, is_operand = (
            np.unpackbits(np.frombuffer(bits or b"\0", np.uint8), count=len(rows)).view(bool)
            for bits in (self.chosen, self.discarded, self.is_operand)
        )
        rows = rows.append_column("discarded", pa.array(discarded))
        rows = rows.append_column("is_operand", pa.array(is_operand))
        rows = (rows if chosen.all() else rows.filter(chosen)).combine_chunks()
        if "raw_array" not in columns:
            return rows
        held = pc.is_in(rows["raw_array"], pa.array(self.raw_arrays, pa.string()))
        return rows.append_column("has_raw", held)

    @property
    def given_rows(self) -> pa.Table:
        return cache.decode(self.given)

    @property
    def identity(self) -> tuple[object, ...]:
        """What the task's result depends on. A segment's name holds its checksum."""
        return str(self.segment.name), self.chosen, self.discarded, self.raw_arrays, self.given


class MapReduce(ABC):
    """A job over segments: a frozen dataclass, whose `repr` is part of the key of its results."""

    @abstractmethod
    def map(self, task: SegmentTask) -> pa.Table:
        """Work out the table of one segment, on a worker."""

    def merge(self, rows: pa.Table) -> pa.Table:
        """Reduce the concatenated tables of several segments. By default all rows stay."""
        return rows


@dataclass(frozen=True)
class _Node:
    key: str
    task: SegmentTask | None = None
    children: tuple["_Node", ...] = ()


def map_reduce(run: RunReader, tasks: Sequence[SegmentTask], job: MapReduce) -> pa.Table | None:
    """Run the job on each task, and merge the tables. Without a task the result is None."""
    inputs = cache.digest(run.info, job)
    nodes = [_Node(cache.digest(inputs, *task.identity), task) for task in tasks]
    while len(nodes) > 1:
        families = (tuple(nodes[i : i + FAN_IN]) for i in range(0, len(nodes), FAN_IN))
        nodes = [
            _Node(cache.digest([node.key for node in own]), None, own) if own[1:] else own[0]
            for own in families
        ]
    return _value(nodes[0], job, cache.Cache(), set()) if nodes else None


def _value(root: _Node, job: MapReduce, kept: cache.Cache, lost: set[str]) -> pa.Table:
    cached: set[str] = set()

    def missing(node: _Node) -> Iterator[SegmentTask]:
        if node.key not in lost and node.key in kept:
            cached.add(node.key)
        elif node.task:
            yield node.task
        else:
            for child in node.children:
                yield from missing(child)

    def value(node: _Node) -> pa.Table:
        execution.check_in()
        if node.key in cached:
            table = kept.load(node.key)
            return _value(node, job, kept, {node.key}) if table is None else table
        if node.task:
            kept.save(node.key, data := next(computed))
            return cache.decode(data)
        table = job.merge(pa.concat_tables(map(value, node.children)).combine_chunks())
        if table.nbytes > MAX_TABLE_BYTES:
            raise InputError(
                f"The result would be over {MAX_TABLE_BYTES:,} bytes. Filter by steps or modules, "
                "or group by less."
            )
        kept.save(node.key, cache.encode(table))
        return table

    calls = [functools.partial(_task, job, task) for task in missing(root)]
    with contextlib.closing(execution.results(calls)) as computed:
        return value(root)


def _task(job: MapReduce, task: SegmentTask) -> bytes:
    try:
        return cache.encode(job.map(task))
    except OSError:
        files = task.segment.files
        if not files.exists(layout.MARKER):
            raise ClusterError(
                f"A worker finds no store at {files.locate()}. Workers read it themselves: mount "
                "it at that path on each, or keep it on S3."
            ) from None
        raise
