"""What a task is given: one segment, and which of its rows count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine.tasks import cache
from numscope.store.read.segments import Segment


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
