"""Which of the surveyed tensors a run lacks, so that an import can be run again."""

import dataclasses
import operator
import os
from collections import Counter
from typing import Any

from numscope.errors import NotFoundError
from numscope.exchange.entries import Entry, Skipped
from numscope.exchange.outcome import Imported
from numscope.schema.records import Site
from numscope.store.parts import utf8
from numscope.store.read.store import open_store

_PLACE = ("step", "rank", "micro_batch", "module", "role", "name")


def stored_rows(store: str | os.PathLike[str] | None, run: str) -> list[dict[str, Any]]:
    try:
        opened = open_store(store)
        segments = opened._segments(opened._run(run))
    except NotFoundError:
        return []
    columns = [*_PLACE, "call", "execution_order", "source", "source_digest"]
    return [row for segment in segments for row in segment.rows(columns).to_pylist()]


def new_entries(
    entries: list[Entry], stored: list[dict[str, Any]], result: Imported
) -> list[Entry]:
    """No two rows may share a place, or merged views would add them up as one tensor."""
    place_of = operator.itemgetter(*_PLACE)
    holders = {
        (*place_of(row), row["call"]): (row["source"], row["source_digest"]) for row in stored
    }
    sources = {(row["source_digest"], (row["source"] or "").rpartition("/")[2]) for row in stored}
    orders: Counter[tuple[int, int]] = Counter()
    for row in stored:
        when = row["step"], row["rank"]
        orders[when] = max(orders[when], row["execution_order"] + 1)
    new = []
    clashes: dict[str, tuple[Site, str | None]] = {}
    for entry in entries:
        site, file = entry.site, entry.file
        place, call = utf8(operator.attrgetter(*_PLACE)(site)), site.call
        holder = holders.get((*place, call))
        if entry.inferred:
            # Its place can shift as its folder grows, but its file's name and bytes cannot.
            if any((one.digest, utf8(one.path.name)) in sources for one in (file, *entry.twins)):
                result.already_there += 1
                continue
            while (*place, call) in holders:
                call += 1
        elif holder:
            if holder[1] == file.digest:
                result.already_there += 1
            else:
                clashes.setdefault(file.name, (site, holder[0]))
            continue
        holders[(*place, call)] = file.name, file.digest
        site = dataclasses.replace(site, call=call, execution_order=orders[site.step, site.rank])
        orders[site.step, site.rank] += 1
        new.append(dataclasses.replace(entry, site=site))
    for name, (site, source) in clashes.items():
        reason = (
            f"the run has another {site.name or site.module!r} on step {site.step}, from "
            f"{source}. Import this file with another --step or --run"
        )
        result.skipped.append(Skipped(name, reason))
    return [entry for entry in new if entry.file.name not in clashes]
