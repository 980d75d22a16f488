"""Reads each file for the tensors that it holds, and where they belong."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from numscope.exchange import layouts
from numscope.exchange import megatron_fork_dumps as fork
from numscope.exchange.checkpoints import CheckpointFile, place_checkpoint
from numscope.exchange.entries import Entry, Skipped, SourceFile
from numscope.exchange.opening import open_container
from numscope.exchange.outcome import Imported, Progress, reason_of


def survey(
    files: dict[Path, str], step: int | None, jobs: int, progress: Progress, result: Imported
) -> list[Entry]:
    def look(path: Path) -> Sequence[Entry | Skipped | fork.Dump | CheckpointFile]:
        try:
            container = open_container(path)
            file = SourceFile(path, files[path], _digest([path, *container.shards]))
            dump = fork.read_dump(file, container)
            return [dump] if dump else list(layouts.entries_of(file, container, step))
        except Exception as error:  # Each library has errors of its own for a broken file.
            return [Skipped(files[path], reason_of(error))]

    found: list[Entry | Skipped] = []
    dumps, checkpoints = defaultdict(list), defaultdict(list)
    pool = ThreadPoolExecutor(jobs)
    try:
        for done, items in enumerate(pool.map(look, files), 1):
            for item in items:
                if isinstance(item, fork.Dump):
                    dumps[item.file.path.parent].append(item)
                elif isinstance(item, CheckpointFile):
                    checkpoints[item.file.path.parent].append(item)
                else:
                    found.append(item)
            progress("Reading files", done, len(files))
    finally:
        pool.shutdown(cancel_futures=True)
    for shards in checkpoints.values():
        found += place_checkpoint(shards)
    for folder in dumps.values():
        found += fork.place_dumps(folder)
    result.skipped += [item for item in found if isinstance(item, Skipped)]
    return [item for item in found if isinstance(item, Entry)]


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]
