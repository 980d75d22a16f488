"""Runs an import: scans every file, leaves out what the run has, and measures the rest."""

import json
import os
import time
from collections.abc import Sequence

from numscope.config.user_files import expanded
from numscope.errors import InputError
from numscope.exchange.already_imported import new_tensors, stored_rows
from numscope.exchange.discovery import discover
from numscope.exchange.entries import ImportResult, Progress, Skipped
from numscope.exchange.missed_rows import UNFINISHED, MissedRows
from numscope.exchange.sites.scanning import scan_files
from numscope.exchange.storing import ImportWriter
from numscope.formats import DEFAULT_RECIPES, parse_scheme
from numscope.schema.records import Run
from numscope.store import layout
from numscope.store.filesystem import Location

MAX_DEFAULT_JOBS = 8


def import_path(
    path: str | os.PathLike[str],
    store: Location,
    run: str,
    *,
    recipes: Sequence[str] = DEFAULT_RECIPES,
    raw: bool = True,
    step: int | None = None,
    jobs: int | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> ImportResult:
    layout.run_folder(run)
    schemes = tuple(dict.fromkeys(map(parse_scheme, recipes)))
    jobs = jobs or min(os.cpu_count() or 1, MAX_DEFAULT_JOBS)
    files, skipped = discover(expanded(path))
    result = ImportResult(run, skipped=skipped)
    stored = stored_rows(store, run)
    if any(row["source"] is None for row in stored):
        raise InputError(
            f"Run {run!r} was captured, and imported tensors would be merged with its own. "
            "Import into another --run."
        )
    found, skipped = scan_files(files, step, jobs, progress)
    result.skipped += skipped
    # A file that clashes with a stored one leaves the run whole, so only these are missed.
    unread = [item for item in result.skipped if item.failed or item.modules]
    entries = new_tensors(found, stored, result)
    if entries or result.already_there:
        config = json.dumps({"recipes": [scheme.name for scheme in schemes], "raw": raw})
        about = Run(run, time.time(), 1 + max(entry.site.rank for entry in found), config)
        names = {*files.values(), *(item.file for item in result.skipped)}
        missed, before = MissedRows(store, about, expanded(path), names, found), len(result.skipped)
        if entries:
            firsts = {entry.file.path.parent: entry.file.name for entry in reversed(entries)}
            unfinished = [Skipped(name, UNFINISHED) for name in firsts.values()]
            missed.record([*unread, *unfinished], is_rerun=False)
            ImportWriter(entries, store, about, schemes, raw, progress, result).run(jobs)
        missed.record([*unread, *result.skipped[before:]], is_rerun=result.already_there > 0)
    result.skipped.sort(key=lambda skipped: skipped.file)
    return result
