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
from numscope.store.attempts import Repeat, repeats_of
from numscope.store.catalog import RunFolder
from numscope.store.filesystem.checksums import checked
from numscope.store.filesystem.files import Files

log = logging.getLogger("numscope")

# Opening this many files adds about half a second to every query.
SLOW_PARTS = 1000

# What each view is made from.
NEEDS = {
    "distinct_tensors": {"tensors"},
    "merged_tensors": {"distinct_tensors", "tensors"},
    "merged_format_errors": {"distinct_tensors", "tensors", "format_errors"},
    "merged_gradients": {"runs", "gradients"},
    "vocabulary_gradients": {"gradients"},
    "first_nonfinite": {"events"},
}


@dataclass
class Source:
    """The files behind one table of parts."""

    # By flat table.
    packs: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # By their tag of columns.
    parts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # By run: why its rows cannot be read.
    faults: dict[str, str] = field(default_factory=dict)


@dataclass
class Snapshot:
    tables: list[str]
    runs: list[Run]
    sources: dict[str, Source]
    raw_arrays: list[str]
    # By run.
    repeats: dict[str, tuple[Repeat, ...]]

    def is_whole(self) -> bool:
        """False once one of its files has been removed."""
        groups = (g for s in self.sources.values() for g in (*s.packs.values(), *s.parts.values()))
        return all(Path(path).exists() for group in groups for path in group)


def tables_in(query: str) -> list[str]:
    """Listing and checking files costs time, so only tables that a query names get any."""
    named = set(re.findall(r"\w+", query.lower())) & TABLES.keys() or set(TABLES)
    needed = named.union(*(NEEDS.get(table, ()) for table in named))
    return [table for table in TABLES if table in needed]


def take_snapshot(files: Files, runs: Sequence[RunFolder], tables: list[str]) -> Snapshot:
    sources = {"runs": Source(faults={run.name: run.fault for run in runs if run.fault})}
    listed: dict[str, set[str]] = defaultdict(set)
    for table in parts.SCHEMAS:
        if flats := [flat for flat in packs.flat_schemas(table) if flat in tables]:
            source = sources[table] = Source()
            for run in runs:
                try:
                    listed[run.name] |= _add_run(source, files, run, table, flats)
                except StoreError as error:
                    source.faults[run.name] = str(error)
    # Listed after the parts, which are written last.
    raw = [name for run in runs if "tensors" in tables for name in raw_arrays(files, run.folder)]
    repeats = {run.name: _repeats(files, run, listed[run.name]) for run in runs if listed[run.name]}
    return Snapshot(tables, [run.run for run in runs if run.run], sources, raw, repeats)


def _repeats(files: Files, run: RunFolder, listed: set[str]) -> tuple[Repeat, ...]:
    return repeats_of(files, run.folder, listed) if run.repeats is None else run.repeats


def raw_arrays(files: Files, folder: str) -> list[str]:
    names = set(files.names(f"{folder}/raw"))
    pruned = files.names(f"{folder}/pruned") if names else []
    return [f"raw/{name}" for name in names.difference(pruned)]


def _add_run(
    source: Source, files: Files, run: RunFolder, table: str, flats: list[str]
) -> set[str]:
    """Returns the names of the parts."""
    folder, only = run.folder, run.only if table == "tensors" else None
    # Packs are listed before the parts that they were made from.
    found = packs.packs_of(files, folder, table)
    committed = layout.committed(files, folder, table) if only is None else set(only)
    chosen = packs.choose(files, found, committed, flats)
    loose = layout.parse_parts(committed.difference(*(pack.parts for pack in chosen)))
    if len(loose) > SLOW_PARTS:
        _advise_compaction(files.locate(folder))
    paths = checked(files, {f"{folder}/{table}/{part}": part.checksum for part in loose})
    for flat in flats:
        source.packs[flat] += files.local([pack.file(flat) for pack in chosen])
    for part, path in zip(loose, paths, strict=True):
        source.parts[part.columns].append(path)
    return committed


@functools.cache
def _advise_compaction(run: str) -> None:
    log.warning("numscope: %s has many small files. `numscope runs compact` speeds SQL up.", run)
