"""Whether a run has changed, told without reading its rows. No file of a run is ever rewritten."""

import hashlib
from collections.abc import Collection

from numscope.store import layout, parts
from numscope.store.attempts import repeats_of
from numscope.store.catalog import RunFolder
from numscope.store.filesystem.files import Files
from numscope.store.live_status import LiveStatus
from numscope.store.processes import Processes


def run_version(files: Files, run: RunFolder, ignored: Collection[str] = ()) -> str:
    """A digest that changes whenever an answer about the run could.

    It covers every table but the `ignored` ones, the steps that a resume has superseded, the
    arrays that were pruned or discarded, and which of the run's processes have ended, and how. A
    run that is deleted and written again has another.
    """
    folder, processes = run.folder, Processes(files, run.name)
    found: list[object] = [run, repeats_of(files, folder), processes.all, processes.running()]
    if "scalars" not in ignored:
        # A process whose writes fail shows its progress in its heartbeats alone.
        found.append([(beat.rank, beat.step) for beat in LiveStatus(files, run.name).heartbeats()])
    for table in parts.SCHEMAS:
        if table not in ignored:
            found.append(sorted(layout.committed(files, folder, table)))
    if "tensors" not in ignored:
        found += [files.names(f"{folder}/{n}") for n in ("raw", "pruned", "pruned/fingerprints")]
    return hashlib.blake2b(ascii(found).encode(), digest_size=20).hexdigest()
