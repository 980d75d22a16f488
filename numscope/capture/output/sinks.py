"""The sinks that records can go to, beside a store."""

from collections.abc import Sequence
from typing import Any

from numscope.schema.records import (
    Event,
    GradientPiece,
    Missed,
    Record,
    Run,
    Scalar,
    Sensitivity,
    TensorRecord,
    Watched,
)
from numscope.schema.sink import Sink


class MemorySink:
    """Keeps records in lists. Pass one as `store=`, and read it after `flush` or `close`."""

    def __init__(self) -> None:
        self.tensors: list[TensorRecord] = []
        self.scalars: list[Scalar] = []
        self.events: list[Event] = []
        self.gradients: list[GradientPiece] = []
        self.watched: list[Watched] = []
        self.sensitivity: list[Sensitivity] = []
        self.missed: list[Missed] = []

    def begin(self, run: Run, rank: int) -> None:
        self.run = run

    def write(self, records: Sequence[Record]) -> None:
        lists: dict[type, list[Any]] = {
            TensorRecord: self.tensors,
            Scalar: self.scalars,
            Event: self.events,
            GradientPiece: self.gradients,
            Watched: self.watched,
            Sensitivity: self.sensitivity,
            Missed: self.missed,
        }
        for record in records:
            lists[type(record)].append(record)

    def end(self, step: int, stored: bool) -> None:
        pass


class NoSink(MemorySink):
    """Discards the records of a rank that `ranks` leaves out."""

    def write(self, records: Sequence[Record]) -> None:
        pass


def sink_for(store: Any) -> Sink:
    if isinstance(store, Sink):
        return store
    # It needs pyarrow, which a MemorySink does not.
    from numscope.store.write.writer import RunWriter

    return RunWriter(store)
