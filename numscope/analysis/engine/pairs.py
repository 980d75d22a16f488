"""Work on two raw tensors at once. They may lie in different segments, or in different runs."""

import bisect
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from numscope.analysis.engine import raw
from numscope.analysis.engine.scope import Scope
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.store.layout import PartName


def located_rows(scope: Scope, columns: Sequence[str]) -> list[dict[str, Any]]:
    """The rows that count, each with the `folder` and `part` that hold it."""
    rows = scope.query(f"SELECT {', '.join(dict.fromkeys(['tensor_id', *columns]))} FROM chosen")
    segments = sorted(scope.segments, key=lambda segment: segment.name.first_id)
    firsts, found = [segment.name.first_id for segment in segments], []
    for row in rows.sort_by("tensor_id").to_pylist():
        segment = segments[bisect.bisect(firsts, row["tensor_id"]) - 1]
        found.append(row | {"folder": segment.folder, "part": str(segment.name)})
    return found


def pieces_of(scope: Scope, pairs: Sequence[tuple[raw.Row, raw.Row]]) -> list[SegmentTask]:
    """A pair goes to the task of its first tensor's segment."""
    ids = pa.array([left["tensor_id"] for left, _ in pairs], pa.int64())
    return scope.with_given(pa.table({"tensor_id": ids, "pair": list(map(json.dumps, pairs))}))


def read(piece: SegmentTask) -> Iterator[tuple[raw.Row, raw.Row, raw.Tensor, raw.Tensor]]:
    @functools.lru_cache(8)
    def opened(folder: str, part: str) -> Any:
        segment = replace(piece.segment, folder=folder, name=PartName.parse(part))  # type: ignore[arg-type]
        return segment, segment.rows(raw.COLUMNS)

    # The products of one call share their operands.
    @functools.lru_cache(3)
    def tensor(folder: str, part: str, tensor_id: int) -> raw.Tensor:
        segment, rows = opened(folder, part)
        return segment.tensor(rows.slice(tensor_id - segment.name.first_id, 1).to_pylist()[0])

    for pair in map(json.loads, piece.given_rows["pair"].to_pylist()):
        x, y = (tensor(row["folder"], row["part"], row["tensor_id"]) for row in pair)
        yield pair[0], pair[1], x, y
