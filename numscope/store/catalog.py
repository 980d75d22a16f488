"""The runs of a store. One whose description is damaged does not hide the others."""

import contextlib
import functools
import json
import logging
from dataclasses import astuple, dataclass, fields

from numscope.errors import InputError, NotFoundError, did_you_mean
from numscope.schema.records import Run
from numscope.store import layout, parts
from numscope.store.attempts import Repeat
from numscope.store.filesystem.checksums import checked, damaged, missing
from numscope.store.filesystem.files import Files

log = logging.getLogger("numscope")


@dataclass(frozen=True)
class RunFolder:
    name: str
    folder: str
    # Its description, or else why that cannot be read.
    run: Run | None
    fault: str | None = None
    # If set, queries see only these parts of `tensors`, whatever has been committed since.
    only: frozenset[str] | None = None
    # If set, these say what is superseded, whatever has been committed since.
    repeats: tuple[Repeat, ...] | None = None

    @classmethod
    def of(cls, run: Run) -> "RunFolder":
        return cls(run.run, layout.run_folder(run.run), run)


def run_folders(files: Files) -> list[RunFolder]:
    """Oldest first."""
    found = (_read(files, f"runs/{name}") for name in files.names("runs"))
    return sorted(filter(None, found), key=lambda r: (r.run.created if r.run else 0, r.name))


def find_run(files: Files, name: str) -> RunFolder:
    with contextlib.suppress(InputError):
        if found := _read(files, layout.run_folder(name)):
            return found
    runs = {run.name: run for run in run_folders(files)}
    if name in runs:
        return runs[name]
    if not runs:
        raise no_runs(files)
    latest = ", ".join(map(repr, list(runs)[-5:]))
    raise NotFoundError(
        f"There is no run {name[:300]!r}.{did_you_mean(name, runs)} The latest: {latest}."
    )


def latest_run(files: Files) -> RunFolder:
    """The run that began last. A damaged one is not passed over, or an older would stand for it."""
    if not (runs := run_folders(files)):
        raise no_runs(files)
    return max(reversed(runs), key=lambda run: start_time(files, run))


def start_time(files: Files, run: RunFolder) -> float:
    """When the run began: by its description, or else by its oldest file."""
    if run.run:
        return run.run.created
    return min((entry.modified for entry in files.walk(run.folder).values()), default=0)


def select(files: Files, name: str | None) -> list[RunFolder]:
    return run_folders(files) if name is None else [find_run(files, name)]


def no_runs(files: Files) -> NotFoundError:
    return NotFoundError(
        f"{files.locate()} holds no run yet. Add capture.attach(model) to a training loop, or run "
        "`numscope demo`."
    )


def _read(files: Files, folder: str) -> RunFolder | None:
    path, entries = f"{folder}/{layout.RUN_FILE}", set(files.names(folder))
    # A writer makes the folder a moment before the description, and its parts after that.
    if layout.DELETING in entries or not entries & {layout.RUN_FILE, *parts.SCHEMAS}:
        return None
    try:
        about = json.loads(files.read(path))
        run = Run(**{field.name: about[field.name] for field in fields(Run)})
        if not all(map(isinstance, astuple(run), (str, int | float, int, str))):
            raise ValueError("a field has the wrong type")
        if layout.run_folder(run.run) != folder:
            raise ValueError(f"run {run.run!r} belongs in {layout.run_folder(run.run)}")
        return RunFolder(run.run, folder, run)
    except FileNotFoundError:
        fault = missing(files, path)
    except (ValueError, TypeError, KeyError) as error:
        fault = damaged(files, path, str(error))
    name = _first_name_in_rows(files, folder)
    if name is not None and layout.run_folder(name) != folder:
        _warn_of_stray(files.locate(folder), name)
        return None
    return RunFolder(name or folder.removeprefix("runs/"), folder, None, str(fault))


def _first_name_in_rows(files: Files, folder: str) -> str | None:
    for table in parts.SCHEMAS:
        for part in layout.parts_of(files, folder, table)[:1]:
            with contextlib.suppress(OSError, ValueError):
                relative = f"{folder}/{table}/{part}"
                checked(files, {relative: part.checksum})
                return parts.read(files.local([relative])[0], table, ["run"])["run"][0].as_py()
    return None


@functools.cache
def _warn_of_stray(folder: str, run: str) -> None:
    """Its rows carry the run's name, so reading them would count the original's twice."""
    log.warning(
        "numscope: %s is a copied or renamed folder of run %r, and is passed over. Move it out of "
        "the store, or back to %s.",
        folder,
        run,
        layout.run_folder(run),
    )
