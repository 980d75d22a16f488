"""The local files that a query reads: what was committed at one moment, each row once."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from numscope.errors import StoreError
from numscope.schema.records import Run
from numscope.schema.tables import TABLES
from numscope.store import layout, packs, parts
from numscope.store.attempts import Repeat, find_repeats
from numscope.store.catalog import RunFolder
from numscope.store.filesystem.files import Files
from numscope.store.layout import raw_arrays

log = logging.getLogger("numscope")

# Opening this many files adds about half a second to every query.
SLOW_PARTS = 1000

# What each view is made from.
VIEW_INPUTS = {
    "distinct_tensors": {"tensors"},
    "merged_tensors": {"distinct_tensors", "tensors"},
    "merged_format_errors": {"distinct_tensors", "tensors", "format_errors"},
    "merged_gradients": {"runs", "gradients"},
    "vocabulary_gradients": {"gradients"},
    "first_nonfinite": {"events"},
}


@dataclass
class TableFiles:
    """The files behind one table of parts."""

    # By flat table.
    packs: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # By their tag of columns.
    parts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # By run: why its rows cannot be read.
    errors: dict[str, str] = field(default_factory=dict)
    rows: int = 0


@dataclass
class Snapshot:
    tables: list[str]
    runs: list[Run]
    sources: dict[str, TableFiles]
    raw_arrays: list[str]
    # By run.
    repeats: dict[str, tuple[Repeat, ...]]
    # If there are any, only these steps are seen.
    steps: tuple[layout.Span, ...]

    def is_whole(self) -> bool:
        """Tell whether all of the snapshot's files still exist."""
        groups = (g for s in self.sources.values() for g in (*s.packs.values(), *s.parts.values()))
        return all(Path(path).exists() for group in groups for path in group)


def tables_in(query: str) -> list[str]:
    """Return the tables that a query needs, so that only their files are listed and checked."""
    named = set(re.findall(r"\w+", query.lower())) & TABLES.keys() or set(TABLES)
    needed = named.union(*(VIEW_INPUTS.get(table, ()) for table in named))
    return [table for table in TABLES if table in needed]


def stored_tables(query: str) -> list[str]:
    """Return the tables of parts that a query's rows can come from."""
    needed = set(tables_in(query))
    return [table for table in parts.SCHEMAS if needed & packs.flat_schemas(table).keys()]


def take_snapshot(files: Files, runs: Sequence[RunFolder], tables: list[str]) -> Snapshot:
    sources = {
        "runs": TableFiles(errors={run.name: run.read_error for run in runs if run.read_error})
    }
    listed: dict[str, set[str]] = defaultdict(set)
    for table in parts.SCHEMAS:
        if flats := [flat for flat in packs.flat_schemas(table) if flat in tables]:
            source = sources[table] = TableFiles()
            for run in runs:
                try:
                    listed[run.name] |= _add_run(source, files, run, table, flats)
                except StoreError as error:
                    source.errors[run.name] = str(error)
    # Listed after the parts, which are written last.
    raw = [name for run in runs if "tensors" in tables for name in raw_arrays(files, run.folder)]
    repeats = {
        run.name: find_repeats(files, run.folder, names) if run.repeats is None else run.repeats
        for run in runs
        if (names := listed[run.name])
    }
    steps = tuple(span for run in runs for span in run.steps)
    return Snapshot(tables, [run.run for run in runs if run.run], sources, raw, repeats, steps)


def _add_run(
    source: TableFiles, files: Files, run: RunFolder, table: str, flats: list[str]
) -> frozenset[str]:
    """Add a run's packs and loose parts to `source`, and return the names of all its parts."""
    folder, only = run.folder, run.only.get(table)
    # Packs are listed before the parts that they were made from.
    found = packs.list_packs(files, folder, table)
    committed = layout.committed(files, folder, table) if only is None else only
    chosen, loose = packs.choose(files, found, committed, flats)
    if run.steps:
        low, high = min(run.steps)[0], max(last for _, last in run.steps)
        chosen = [pack for pack in chosen if low <= pack.steps[1] and pack.steps[0] <= high]
        loose = [part for part in loose if low <= part.last_step and part.first_step <= high]
    if len(loose) > SLOW_PARTS:
        _advise_compaction(files.locate(folder))
    source.rows += sum(pack.rows for pack in chosen) + sum(part.rows for part in loose)
    paths = parts.local_paths(files, folder, table, loose)
    for flat in flats:
        source.packs[flat] += files.local([pack.file(flat) for pack in chosen])
    for part, path in zip(loose, paths, strict=True):
        source.parts[part.columns].append(path)
    return committed


@functools.cache
def _advise_compaction(run: str) -> None:
    log.warning("numscope: %s has many small files. `numscope runs compact` speeds SQL up.", run)
