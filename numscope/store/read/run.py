"""The internal reader of one run. Analyses, routes and commands read a run through it."""

import functools
import hashlib
import json
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from numscope.errors import StoreError
from numscope.schema.records import Run
from numscope.store import catalog, layout, parts
from numscope.store.answer_memo import once_per_answer
from numscope.store.attempts import Repeat, find_repeats
from numscope.store.catalog import RunFolder
from numscope.store.filesystem.files import Files
from numscope.store.live_status import LiveStatus
from numscope.store.processes import Processes
from numscope.store.read.segments import Segment
from numscope.store.sql.query import query_runs

log = logging.getLogger("numscope")


@dataclass(frozen=True)
class RunReader:
    """Reads one run as it is now. During `one_answer`, each table's parts are listed only once."""

    files: Files
    info: Run
    # If there are any, SQL sees only these steps.
    steps: tuple[layout.Span, ...] = ()

    @classmethod
    def open(cls, files: Files, name: str | None = None) -> "RunReader":
        """Open the run of that name, or else the latest."""
        folder = catalog.latest_run(files) if name is None else catalog.find_run(files, name)
        if folder.is_trace:
            raise catalog.only_diff_reads(folder.name)
        if folder.run is None:
            raise StoreError(folder.read_error)
        return cls(files, folder.run)

    @classmethod
    def open_all(cls, files: Files) -> list["RunReader"]:
        """Open every run but traces, oldest first. A damaged description is logged instead."""
        folders = [folder for folder in catalog.run_folders(files) if not folder.is_trace]
        for folder in folders:
            if folder.read_error:
                log.warning("numscope: %s", folder.read_error)
        return [cls(files, folder.run) for folder in folders if folder.run]

    @property
    def name(self) -> str:
        return self.info.run

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The settings that the run was captured with."""
        return json.loads(self.info.config)

    def sql(self, query: str, parameters: Sequence[Any] | None = None) -> pa.Table:
        """Run SQL on tables that hold this run alone."""
        return query_runs(self.files, [self.run_folder], query, parameters)

    def rows(self, query: str, parameters: Sequence[Any] | None = None) -> list[dict[str, Any]]:
        return self.sql(query, parameters).to_pylist()

    def first_row(self, query: str, parameters: Sequence[Any] = ()) -> dict[str, Any] | None:
        return next(iter(self.rows(query, parameters)), None)

    def within(self, *steps: layout.Span) -> "RunReader":
        """A reader whose SQL sees only these steps, and opens no file of the others."""
        return replace(self, steps=steps)

    def sql_on(
        self,
        names: Mapping[str, frozenset[str]],
        repeats: Sequence[Repeat],
        query: str,
        parameters: Sequence[Any] | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> pa.Table:
        """Run SQL on just these tables' parts and repeats, whatever has been committed since."""
        folder = replace(self.run_folder, only=names, repeats=tuple(repeats))
        return query_runs(self.files, [folder], query, parameters, settings)

    def sql_across(self, runs: Sequence["RunReader"], query: str) -> pa.Table:
        """Run SQL on tables that hold several runs of this run's store."""
        return query_runs(self.files, [run.run_folder for run in runs], query)

    @once_per_answer
    def part_names(self, table: str) -> list[str]:
        """The names of a table's committed parts. Its rows change only if they do."""
        return sorted(layout.committed(self.files, self.run_folder.folder, table))

    def parts(self, table: str) -> list[layout.PartName]:
        """The committed parts of a table."""
        return layout.list_parts(self.files, self.run_folder.folder, table)

    @once_per_answer
    def segments(self) -> list[Segment]:
        return [Segment(self.files, self.run_folder.folder, part) for part in self.parts("tensors")]

    def raw_arrays(self) -> list[str]:
        """The arrays of raw tensors that have not been pruned."""
        return layout.raw_arrays(self.files, self.run_folder.folder)

    def repeats(self, listed: Iterable[str] = ()) -> tuple[Repeat, ...]:
        """The steps that later attempts ran again. `listed` are the parts about to be read."""
        return find_repeats(self.files, self.run_folder.folder, list(listed))

    def processes(self) -> Processes:
        return Processes(self.files, self.name)

    def live_status(self) -> LiveStatus:
        return LiveStatus(self.files, self.name)

    def version(self, ignored: Collection[str] = ()) -> str:
        """A digest that changes whenever an answer could, unless only `ignored` tables do.

        It reads no rows, as no file of a run is ever rewritten. It covers the tables' parts, the
        steps that a resume has superseded, the pruned arrays, and which processes have ended.
        """
        processes = self.processes()
        found: list[object] = [self.info, self.repeats(), processes.all, processes.running()]
        found += [self.part_names(table) for table in parts.SCHEMAS if table not in ignored]
        if "scalars" not in ignored:
            # A process whose writes fail shows its progress in its heartbeats alone.
            found.append([(beat.rank, beat.step) for beat in self.live_status().heartbeats()])
        if "tensors" not in ignored:
            folders = ("raw", "pruned", "pruned/fingerprints")
            found += [self.files.names(f"{self.run_folder.folder}/{name}") for name in folders]
        return hashlib.blake2b(ascii(found).encode(), digest_size=20).hexdigest()

    @functools.cached_property
    def run_folder(self) -> RunFolder:
        return replace(RunFolder.for_run(self.info), steps=self.steps)
