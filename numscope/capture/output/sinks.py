"""The sinks that records can go to, beside a store, and the line that says where they went."""

import contextlib
import contextvars
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from numscope.display.text import command_lines, program, wrapped
from numscope.schema import records as schema
from numscope.schema.sink import Sink
from numscope.tracing.layers import Layers

# In a script's own log, `announce` takes one line. `numscope run` folds it, as it does all output.
# A run that numscope makes for its own use is not announced.
Announcement = Literal["line", "folded", "none"]
_announcement = contextvars.ContextVar[Announcement]("announcement", default="line")


class MemorySink:
    """Keeps records in lists. Pass one as `store=`, and read it after `flush` or `close`."""

    def __init__(self) -> None:
        self.tensors: list[schema.TensorRecord] = []
        self.scalars: list[schema.Scalar] = []
        self.events: list[schema.Event] = []
        self.gradients: list[schema.GradientPiece] = []
        self.watched: list[schema.Watched] = []
        self.signals: list[schema.Signal] = []
        self.sensitivity: list[schema.Sensitivity] = []
        self.real_scales: list[schema.RealScale] = []
        self.missed: list[schema.Missed] = []

    def begin(self, run: schema.Run, rank: int) -> None:
        self.run = run

    def write(self, records: Sequence[schema.Record]) -> None:
        lists: dict[type, list[Any]] = {
            schema.TensorRecord: self.tensors,
            schema.Scalar: self.scalars,
            schema.Event: self.events,
            schema.GradientPiece: self.gradients,
            schema.Watched: self.watched,
            schema.Signal: self.signals,
            schema.Sensitivity: self.sensitivity,
            schema.RealScale: self.real_scales,
            schema.Missed: self.missed,
        }
        for record in records:
            lists[type(record)].append(record)

    def end(self, step: int, stored: bool) -> None:
        pass


class NoSink(MemorySink):
    """Discards the records of a rank that `ranks` leaves out."""

    def write(self, records: Sequence[schema.Record]) -> None:
        pass


def sink_for(store: Any) -> Sink:
    if isinstance(store, Sink):
        return store
    # It needs pyarrow, which a MemorySink does not.
    from numscope.store.write.writer import RunWriter

    return RunWriter(store)


@contextlib.contextmanager
def announcing(style: Announcement) -> Iterator[None]:
    """Announce the runs that open within this block in another way."""
    token = _announcement.set(style)
    try:
        yield
    finally:
        _announcement.reset(token)


def announce(layers: Layers, run: str, store: str, is_watched: bool) -> None:
    """Print the run's name, and a command that shows it from any folder."""
    if (style := _announcement.get()) == "none":
        return
    model, chunks = type(layers.roots[0].module).__name__, len(layers.chunks)
    model += f" in {chunks} chunks" * (chunks > 1)
    said = f"numscope: capturing {model} as {run}. To view it:"
    words = [*program(), "health" if is_watched else "report", "--run", run, "--store", store]
    lines = [*wrapped(said, 0, 2), *command_lines(words)]
    text = "\n".join(lines) if style == "folded" else f"{said} {shlex.join(words)}"
    with contextlib.suppress(OSError, ValueError):
        print(text, file=sys.stderr)
