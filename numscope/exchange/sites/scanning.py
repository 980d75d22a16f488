"""Opens each file, tells which kind of source it is, and gives each of its tensors a site."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from numscope.display.progress import report_and_log
from numscope.errors import InputError
from numscope.exchange.entries import (
    Skipped,
    SourceFile,
    SourceTensor,
    make_site,
    name_some,
    skip_reason,
)
from numscope.exchange.readers.tensor_files import (
    NumpyFile,
    TensorFile,
    is_tensor_class,
    open_tensor_file,
)
from numscope.exchange.readers.training_state import training_state
from numscope.exchange.sites import upstream_dumps
from numscope.exchange.sites.checkpoints import CheckpointFile, place_checkpoint
from numscope.exchange.sites.megatron_fork_dumps import ForkDump, place_dumps, read_dump
from numscope.schema.naming import natural_order

_STEP_FOLDER = re.compile(r"(?:checkpoint|iter|step|global_step)[-_]?(\d{1,9})")

# The last two get their sites once every file of their folder has been read.
_Found = SourceTensor | Skipped | ForkDump | CheckpointFile


def scan_files(
    files: Mapping[Path, str], step: int | None, jobs: int
) -> tuple[list[SourceTensor], list[Skipped]]:
    """Find the tensors in the files. `step` is for files that are not dumps of a known step."""

    def scan(path: Path) -> list[_Found]:
        try:
            return list(_scan_file(path, files[path], step))
        except Exception as error:  # Each library has errors of its own for a broken file.
            return [Skipped(files[path], skip_reason(error))]

    found: list[SourceTensor | Skipped] = []
    dumps, checkpoints = defaultdict(list), defaultdict(list)
    pool = ThreadPoolExecutor(jobs)
    try:
        for done, items in enumerate(pool.map(scan, files), 1):
            for item in items:
                if isinstance(item, ForkDump):
                    dumps[item.file.path.parent].append(item)
                elif isinstance(item, CheckpointFile):
                    checkpoints[item.file.path.parent].append(item)
                else:
                    found.append(item)
            report_and_log("Reading files", done, len(files))
    finally:
        pool.shutdown(cancel_futures=True)
    for shards in checkpoints.values():
        found += place_checkpoint(shards)
    for folder in dumps.values():
        found += place_dumps(folder)
    skipped = [item for item in found if isinstance(item, Skipped)]
    return [item for item in found if isinstance(item, SourceTensor)], skipped


def _scan_file(path: Path, name: str, step: int | None) -> Iterator[_Found]:
    opened, digest = open_tensor_file(path), hashlib.sha256()
    for part in (path, *opened.shards):
        with part.open("rb") as data:
            hashlib.file_digest(data, lambda: digest)
    file = SourceFile(path, name, digest.hexdigest()[:16])
    if dump := read_dump(file, opened) or upstream_dumps.engine_dump(file, opened):
        yield dump
    elif not opened.keys and not opened.left_out and not _unread(opened):
        raise InputError("it holds no plain tensor")
    elif (tensors := upstream_dumps.megatron_dump(file, opened)) is not None:
        yield from tensors
        yield from _skip_unread(file, _unread(opened))
    else:
        yield from _named_tensors(file, opened, step)


def _named_tensors(file: SourceFile, opened: TensorFile, step: int | None) -> Iterator[_Found]:
    """Place loose arrays, or describe a file of a checkpoint."""
    if step is None:
        folders = (_STEP_FOLDER.fullmatch(up.name) for up in file.path.absolute().parents[:2])
        step = next((int(match[1]) for match in folders if match), 0)
    is_model = not isinstance(opened, NumpyFile) or any(k.endswith("weight") for k in opened.keys)
    if opened.keys == [""] or not is_model:
        stem = str(PurePosixPath(file.name).with_suffix(""))
        for key in sorted(opened.keys, key=natural_order):
            module = f"{stem}/{key}" if key else stem
            yield SourceTensor(file, key, make_site(module, "custom", step), named=bool(key))
        return
    state = training_state([*opened.keys, *opened.objects], opened.outer)
    headers = {key: opened.header(key) for key in opened.keys if key not in state}
    yield CheckpointFile(file, headers, step, *upstream_dumps.model_parallel_place(file.path))
    unread = {key: origin for key, origin in _unread(opened).items() if key not in state}
    yield from _skip_unread(file, unread)
    others = (state[key] for key in opened.keys if key in state)
    if left_out := list(dict.fromkeys([*opened.left_out, *others])):
        reason = f"only the model is imported, not {name_some(left_out)}"
        yield Skipped(file.name, reason, failed=False)


def _unread(opened: TensorFile) -> dict[str, str]:
    """Return the class of each object whose values only its own code could load."""
    return {key: origin for key, origin in opened.objects.items() if is_tensor_class(origin)}


def _skip_unread(file: SourceFile, unread: Mapping[str, str]) -> Iterator[Skipped]:
    for origin in sorted(set(unread.values())):
        keys = [key for key in unread if unread[key] == origin]
        is_numpy = origin.startswith("numpy")
        kind = "a NumPy array" if is_numpy else origin[:200]
        reason = f"{name_some(keys)}: loading {kind} would run code. Save plain torch tensors"
        # Scripts keep such things as their history of losses in NumPy arrays.
        failed = not is_numpy or any(key.endswith(("weight", "bias")) for key in keys)
        modules = tuple(dict.fromkeys(key.rpartition(".")[0] for key in keys if failed))
        yield Skipped(file.name, reason, failed, modules)
