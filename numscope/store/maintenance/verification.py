"""Reads every byte that a run has committed, against its checksum."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numscope.schema.records import Missed, Run
from numscope.store import catalog, layout, packs, parts
from numscope.store.filesystem.checksums import DamageError, checked
from numscope.store.filesystem.files import Files
from numscope.store.maintenance.removal import leftovers, remove_array
from numscope.store.read import arrays
from numscope.store.read.segments import Segment
from numscope.store.read.store import Store
from numscope.store.write.writer import RunWriter

# A fault, and what gives up the data that it spoils.
_Fault = tuple[str, Callable[[], object]]
_COLUMNS = ("numel", *(column.name for column in parts.LOCATORS))


@dataclass(frozen=True)
class Verified:
    run: str
    faults: tuple[str, ...]
    discarded: bool
    leftover_bytes: int


def verify(store: Store, run: str | None = None, discard: bool = False) -> list[Verified]:
    """With `discard`, what is damaged is removed, so that the rest can be read again."""
    files, results = store._files, []
    for found in catalog.select(files, run):
        faults = list(_faults(files, found))
        if discard:
            for _, give_up in faults:
                give_up()
        left = sum(entry.size for entry in leftovers(files, found.folder).values())
        messages = tuple(message for message, _ in faults)
        results.append(Verified(found.name, messages, discard and bool(faults), left))
    return results


def _faults(files: Files, found: catalog.RunFolder) -> Iterator[_Fault]:
    folder = found.folder
    if found.fault:
        yield found.fault, functools.partial(_describe_anew, files, found)
    pruned = {f"raw/{name}" for name in files.names(f"{folder}/pruned")}
    for table in parts.SCHEMAS:
        for part in layout.parts_of(files, folder, table):
            try:
                checked(files, {f"{folder}/{table}/{part}": part.checksum}, again=True)
                if table == "tensors":
                    yield from _array_faults(Segment(files, folder, part), pruned)
            except DamageError as error:
                steps = f"steps {part.first_step} to {part.last_step}"
                message = f"{error} Discarding it loses {part.rows:,} rows of {table}, of {steps}."
                yield message, functools.partial(_remove_part, files, found, table, part)
        for pack in packs.packs_of(files, folder, table):
            try:
                for flat in pack.checksums:
                    pack.local(files, flat, again=True)
            except DamageError as error:
                if files.exists(f"{pack.path}.json"):
                    message = f"{error} It is only a cache: that loses nothing."
                    yield message, functools.partial(files.remove, f"{pack.path}.json")


def _array_faults(segment: Segment, pruned: set[str]) -> Iterator[_Fault]:
    rows = segment.rows(_COLUMNS).to_pylist()
    files, folder, array = segment.files, segment.folder, rows[0]["fingerprint_array"]
    try:
        if not files.exists(layout.pruned_file(folder, array)):
            segment.fingerprints(rows)
    except DamageError as error:
        message = f"{error} Discarding it keeps the rows, but loses their histograms."
        yield message, functools.partial(remove_array, files, folder, array)
    by_array: dict[str, list[arrays.Row]] = {}
    for row in rows:
        if row["raw_array"] and row["raw_array"] not in pruned:
            by_array.setdefault(row["raw_array"], []).append(row)
    for array, held in by_array.items():
        try:
            arrays.read_raws(files, folder, held)
        except DamageError as error:
            yield str(error), functools.partial(remove_array, files, folder, array)


def _remove_part(files: Files, found: catalog.RunFolder, table: str, part: layout.PartName) -> None:
    """Its steps are first stored as missed, or what is left of the run would look complete."""
    # A damaged description has been rebuilt by now.
    run = found.run or catalog.find_run(files, found.name).run
    assert run is not None
    rank, _ = _claim(files, found, part.first_id // layout.IDS_PER_WRITER) or (0, "")
    message = f"A damaged file of `{table}` was discarded."
    steps = range(part.first_step, part.last_step + 1)
    writer = RunWriter(files.locate())
    writer.begin(run, rank)
    writer.write([Missed(part.attempt, step, rank, "dropped", message) for step in steps])
    files.remove(f"{found.folder}/{table}/{part}")
    files.remove(layout.receipt_file(found.folder, table, str(part)))


def _claim(files: Files, found: catalog.RunFolder, writer: int) -> tuple[int, str] | None:
    """A writer's rank and settings. A run that was copied in from another store has no claims."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        claim = json.loads(files.read(layout.writer_file(writer)))
        if claim["run"] == found.name:
            return claim["rank"], claim["config"]
    return None


def _describe_anew(files: Files, found: catalog.RunFolder) -> None:
    """Rebuild `run.json` from its writers' claims, which hold the run's ranks and settings."""
    stored = (p for table in parts.SCHEMAS for p in layout.parts_of(files, found.folder, table))
    writers = {p.first_id // layout.IDS_PER_WRITER: p.attempt for p in stored}
    claims = (_claim(files, found, writer) for writer in sorted(writers, key=writers.__getitem__))
    ranks, configs = zip(*filter(None, claims), (0, "{}"), strict=True)
    run = Run(found.name, catalog.start_time(files, found), 1 + max(ranks), configs[0])
    path = f"{found.folder}/{layout.RUN_FILE}"
    files.remove(path)
    files.create(path, json.dumps(dataclasses.asdict(run)).encode())
