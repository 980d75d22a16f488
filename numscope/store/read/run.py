"""The internal reader of one run. Analyses, routes and commands read a run through it."""

import functools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from numscope.schema.records import Run
from numscope.store import layout
from numscope.store.attempts import Repeat, repeats_of
from numscope.store.catalog import RunFolder
from numscope.store.filesystem.files import Files
from numscope.store.live_status import LiveStatus
from numscope.store.processes import Processes
from numscope.store.read.segments import Segment
from numscope.store.read.versions import run_version
from numscope.store.sql import snapshot
from numscope.store.sql.query import query_runs


@dataclass(frozen=True)
class RunReader:
    """Every call sees what has been committed by then."""

    files: Files
    info: Run

    @property
    def name(self) -> str:
        return self.info.run

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The settings that the run was captured with."""
        return json.loads(self.info.config)

    def sql(self, query: str, parameters: Sequence[Any] | None = None) -> pa.Table:
        """Run SQL on tables that hold this run alone."""
        return query_runs(self.files, [self._folder], query, parameters)

    def rows(self, query: str, parameters: Sequence[Any] | None = None) -> list[dict[str, Any]]:
        return self.sql(query, parameters).to_pylist()

    def sql_on(
        self, segments: Sequence[Segment], repeats: Sequence[Repeat], query: str
    ) -> pa.Table:
        """Run SQL on just these segments and repeats, whatever has been committed since."""
        names = frozenset(str(segment.name) for segment in segments)
        folder = replace(self._folder, only=names, repeats=tuple(repeats))
        return query_runs(self.files, [folder], query)

    def parts(self, table: str) -> list[layout.PartName]:
        """The committed parts of a table."""
        return layout.parts_of(self.files, self._folder.folder, table)

    def segments(self) -> list[Segment]:
        return [Segment(self.files, self._folder.folder, part) for part in self.parts("tensors")]

    def raw_arrays(self) -> list[str]:
        """The arrays of raw tensors that have not been pruned."""
        return snapshot.raw_arrays(self.files, self._folder.folder)

    def repeats(self, segments: Sequence[Segment] = ()) -> tuple[Repeat, ...]:
        """The steps that later attempts ran again. `segments` are those about to be read."""
        return repeats_of(self.files, self._folder.folder, [str(own.name) for own in segments])

    def processes(self) -> Processes:
        return Processes(self.files, self.name)

    def live_status(self) -> LiveStatus:
        return LiveStatus(self.files, self.name)

    def version(self, ignored: Collection[str] = ()) -> str:
        """A digest that changes whenever an answer could, unless only `ignored` tables do."""
        return run_version(self.files, self._folder, ignored)

    @functools.cached_property
    def _folder(self) -> RunFolder:
        return RunFolder.of(self.info)
