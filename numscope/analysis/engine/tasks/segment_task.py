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
    segment: Segment
    # One bit a row.
    chosen: bytes
    # The segment's arrays of raw tensors that the store holds now.
    raw_arrays: tuple[str, ...]
    # What the task must know of other segments, as an encoded table.
    given: bytes = b""
    # One bit a row: a gradient that the GradScaler threw away. Empty if there is none.
    discarded: bytes = b""

    def rows(self, columns: Sequence[str]) -> pa.Table:
        """With `discarded`; and with `has_raw`, if `raw_array` is among the columns."""
        rows = self.segment.rows(list(dict.fromkeys(columns)))
        chosen, discarded = (
            np.unpackbits(np.frombuffer(bits or b"\0", np.uint8), count=len(rows)).view(bool)
            for bits in (self.chosen, self.discarded)
        )
        rows = rows.append_column("discarded", pa.array(discarded))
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
        """A segment never changes, and its name holds its checksum."""
        return str(self.segment.name), self.chosen, self.raw_arrays, self.given, self.discarded
