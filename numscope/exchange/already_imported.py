"""Finds the tensors that a run still lacks, so that an import can be run again."""

import dataclasses
import operator
from collections import Counter
from typing import Any

from numscope.errors import NotFoundError
from numscope.exchange.entries import ImportResult, Skipped, SourceTensor
from numscope.schema.records import Site
from numscope.store.filesystem import Location
from numscope.store.parts import escape_surrogates
from numscope.store.read.store import open_run, open_store

_PLACE = ("step", "rank", "micro_batch", "module", "role", "name")


def stored_rows(store: Location, run: str) -> list[dict[str, Any]]:
    try:
        segments = open_run(open_store(store), run).segments()
    except NotFoundError:
        return []
    columns = [*_PLACE, "call", "execution_order", "source", "source_digest"]
    return [row for segment in segments for row in segment.rows(columns).to_pylist()]


def new_tensors(
    entries: list[SourceTensor], stored: list[dict[str, Any]], result: ImportResult
) -> list[SourceTensor]:
    """Return the tensors to store. No two may share a place, or merged views would add them."""
    row_place = operator.itemgetter(*_PLACE)
    holders = {
        (*row_place(row), row["call"]): (row["source"], row["source_digest"]) for row in stored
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
        place, call = escape_surrogates(operator.attrgetter(*_PLACE)(site)), site.call
        holder = holders.get((*place, call))
        if entry.inferred:
            # Its place can shift as its folder grows, but its file's name and bytes cannot.
            if any(
                (one.digest, escape_surrogates(one.path.name)) in sources
                for one in (file, *entry.duplicates)
            ):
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
