"""Where capture sends its records."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from numscope.schema.records import Record, Run


@runtime_checkable
class Sink(Protocol):
    def begin(self, run: Run, rank: int) -> None:
        """Called once, before any write. It fails if writing would."""

    def write(self, records: Sequence[Record]) -> None:
        """When it returns, the records are durable. After an error, the same may be sent again."""

    def end(self, step: int, stored: bool) -> None:
        """The process may end now, at this step. `stored` says whether every write succeeded."""
