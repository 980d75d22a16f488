"""`numscope import`: survey every file, leave out what the run has, then measure the rest."""

import json
import os
import time
from collections.abc import Sequence

from numscope.config.user_files import expanded
from numscope.errors import InputError
from numscope.exchange.already_imported import new_entries, stored_rows
from numscope.exchange.discovery import discover
from numscope.exchange.entries import Skipped
from numscope.exchange.gaps import UNFINISHED, Gaps
from numscope.exchange.outcome import Imported, Progress
from numscope.exchange.storing import Storing
from numscope.exchange.survey import survey
from numscope.formats import DEFAULT_RECIPES, parse_scheme
from numscope.schema.records import Run
from numscope.store import layout

MAX_DEFAULT_JOBS = 8


def import_path(
    path: str | os.PathLike[str],
    store: str | os.PathLike[str] | None,
    run: str,
    *,
    recipes: Sequence[str] = DEFAULT_RECIPES,
    raw: bool = True,
    step: int | None = None,
    jobs: int | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> Imported:
    layout.run_folder(run)
    schemes = tuple(dict.fromkeys(map(parse_scheme, recipes)))
    jobs = jobs or min(os.cpu_count() or 1, MAX_DEFAULT_JOBS)
    files, skipped = discover(expanded(path))
    result = Imported(run, skipped=skipped)
    stored = stored_rows(store, run)
    if any(row["source"] is None for row in stored):
        raise InputError(
            f"Run {run!r} was captured, and imported tensors would be merged with its own. "
            "Import into another --run."
        )
    if found := survey(files, step, jobs, progress, result):
        # A file that clashes with a stored one leaves the run whole, so those are not gaps.
        unread = [item for item in result.skipped if item.failed or item.modules]
        entries = new_entries(found, stored, result)
        config = json.dumps({"recipes": [scheme.name for scheme in schemes], "raw": raw})
        about = Run(run, time.time(), 1 + max(entry.site.rank for entry in found), config)
        if entries or result.already_there:
            names = {*files.values(), *(item.file for item in result.skipped)}
            gaps, before = Gaps(store, about, expanded(path), names, found), len(result.skipped)
            if entries:
                firsts = {entry.file.path.parent: entry.file.name for entry in reversed(entries)}
                unfinished = [Skipped(name, UNFINISHED) for name in firsts.values()]
                gaps.record([*unread, *unfinished], is_rerun=False)
                Storing(entries, store, about, schemes, raw, progress, result).run(jobs)
            gaps.record([*unread, *result.skipped[before:]], is_rerun=result.already_there > 0)
    result.skipped.sort(key=lambda skipped: skipped.file)
    return result
