"""Merges the tables of segments along a tree whose shape depends on the store alone.

So sums come out the same on any number of workers. Every node is cached, and a new segment costs
its own task and the few merges above it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from numscope.analysis.engine.tasks import cache, execution
from numscope.analysis.engine.tasks.cluster import ClusterError
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.errors import InputError
from numscope.schema.records import Run
from numscope.store import layout

FAN_IN = 8
MAX_TABLE_BYTES = 2**30


class MapReduce(Protocol):
    """A frozen dataclass, whose `repr` is part of the key of its results."""

    def of_piece(self, piece: SegmentTask) -> pa.Table: ...

    def merge(self, rows: pa.Table) -> pa.Table: ...


@dataclass(frozen=True)
class _Node:
    key: str
    piece: SegmentTask | None = None
    children: tuple["_Node", ...] = ()


def reduce_pieces(run: Run, pieces: Sequence[SegmentTask], work: MapReduce) -> pa.Table | None:
    """None if there are no pieces."""
    inputs = cache.key_of(run, work)
    nodes = [_Node(cache.key_of(inputs, *piece.identity), piece) for piece in pieces]
    while len(nodes) > 1:
        families = (tuple(nodes[i : i + FAN_IN]) for i in range(0, len(nodes), FAN_IN))
        nodes = [
            _Node(cache.key_of([node.key for node in own]), None, own) if own[1:] else own[0]
            for own in families
        ]
    return _value(nodes[0], work, cache.Cache(), set()) if nodes else None


def _value(root: _Node, work: MapReduce, kept: cache.Cache, lost: set[str]) -> pa.Table:
    cached: set[str] = set()

    def missing(node: _Node) -> Iterator[SegmentTask]:
        if node.key not in lost and node.key in kept:
            cached.add(node.key)
        elif node.piece:
            yield node.piece
        else:
            for child in node.children:
                yield from missing(child)

    def value(node: _Node) -> pa.Table:
        execution.check_in()
        if node.key in cached:
            table = kept.load(node.key)
            return _value(node, work, kept, {node.key}) if table is None else table
        if node.piece:
            kept.save(node.key, data := next(computed))
            return cache.decode(data)
        table = work.merge(pa.concat_tables(map(value, node.children)).combine_chunks())
        if table.nbytes > MAX_TABLE_BYTES:
            raise InputError(
                f"The result would be over {MAX_TABLE_BYTES:,} bytes. Filter by steps or modules, "
                "or group by less."
            )
        kept.save(node.key, cache.encode(table))
        return table

    tasks = [functools.partial(_task, work, piece) for piece in missing(root)]
    with contextlib.closing(execution.results(tasks)) as computed:
        return value(root)


def _task(work: MapReduce, piece: SegmentTask) -> bytes:
    try:
        return cache.encode(work.of_piece(piece))
    except OSError:
        files = piece.segment.files
        if not files.exists(layout.MARKER):
            raise ClusterError(
                f"A worker finds no store at {files.locate()}. Workers read it themselves: mount "
                "it at that path on each, or keep it on S3."
            ) from None
        raise
