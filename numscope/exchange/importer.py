"""Runs an import: scans every file, leaves out what the run has, and measures the rest."""

import functools
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from numscope.config.recipes import defining_recipes, read_scheme_or_file
from numscope.config.user_files import expanded
from numscope.display.progress import report_and_log
from numscope.errors import InputError
from numscope.exchange.already_imported import new_tensors, stored_rows
from numscope.exchange.discovery import discover
from numscope.exchange.entries import ImportResult, Skipped, SourceTensor, skip_reason
from numscope.exchange.missed_rows import UNFINISHED, MissedRows
from numscope.exchange.readers.tensor_files import TensorFile, open_tensor_file
from numscope.exchange.sglang_dumps import import_dumps, is_sglang_dump
from numscope.exchange.sites.scanning import scan_files
from numscope.formats import DEFAULT_RECIPES, Recipe, Scheme, casts_for_role
from numscope.formats.definitions import stored_definitions
from numscope.formats.roles import RoleKind, role_named
from numscope.kernels.backend import check_tensor
from numscope.kernels.heads import reduce_heads
from numscope.kernels.reduction import Reduction
from numscope.schema.records import Run
from numscope.store import catalog, layout
from numscope.store.filesystem import Location, open_files
from numscope.store.parts import ImportedRecord
from numscope.store.write.writer import RunWriter

MAX_DEFAULT_JOBS = 8
FLUSH_TENSORS, FLUSH_BYTES = 2048, 64 * 2**20
_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def import_path(
    path: str | os.PathLike[str],
    store: Location,
    run: str,
    *,
    recipes: Sequence[str | Recipe | Scheme] = DEFAULT_RECIPES,
    raw: bool = True,
    step: int | None = None,
    jobs: int | None = None,
) -> ImportResult:
    """Import a file or a folder into a run. A second call adds only what the run lacks."""
    layout.run_folder(run)  # A bad name should fail before any file is read.
    with defining_recipes():
        schemes = tuple(dict.fromkeys(map(read_scheme_or_file, recipes)))
    jobs = jobs or min(os.cpu_count() or 1, MAX_DEFAULT_JOBS)
    files, skipped = discover(expanded(path))
    result = ImportResult(run, skipped=skipped)
    if any(map(is_sglang_dump, files)):
        import_dumps(files, store, result)
        return result
    if open_files(store).names(f"{layout.run_folder(run)}/{layout.TRACE}"):
        raise InputError(f"Run {run!r} is a trace. Import into another --run.")
    stored = stored_rows(store, run)
    if any(row["source"] is None for row in stored):
        raise InputError(
            f"Run {run!r} was captured, and imported tensors would be merged with its own. "
            "Import into another --run."
        )
    if name := catalog.redefined_name(open_files(store), run, schemes):
        raise InputError(f"Run {run!r} has another recipe named {name!r}. Rename yours.")
    found, skipped = scan_files(files, step, jobs)
    result.skipped += skipped
    # A file that clashes with a stored one leaves the run whole, so only these are missed.
    unread = [item for item in result.skipped if item.failed or item.modules]
    entries = new_tensors(found, stored, result)
    if entries or result.already_there:
        asked = [scheme.name for scheme in schemes]
        config = json.dumps({"recipes": asked, "raw": raw, **stored_definitions(schemes)})
        about = Run(run, time.time(), 1 + max(entry.site.rank for entry in found), config)
        names = {*files.values(), *(item.file for item in result.skipped)}
        missed, before = MissedRows(store, about, expanded(path), names, found), len(result.skipped)
        if entries:
            firsts = {entry.file.path.parent: entry.file.name for entry in reversed(entries)}
            unfinished = [Skipped(name, UNFINISHED) for name in firsts.values()]
            missed.record([*unread, *unfinished], is_rerun=False)
            ImportWriter(entries, store, about, schemes, raw, result).run(jobs)
        missed.record([*unread, *result.skipped[before:]], is_rerun=result.already_there > 0)
    result.skipped.sort(key=lambda skipped: skipped.file)
    return result


class _Opener:
    """Opens a file once for all the threads that read it. Dropping the opener closes the file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = functools.cache(open_tensor_file)

    def __call__(self, path: Path) -> TensorFile:
        with self._lock:
            return self._open(path)


@dataclass
class ImportWriter:
    """Runs a RunWriter on each thread. Kernels, compression and I/O all release the GIL."""

    entries: list[SourceTensor]
    store: Location
    about: Run
    schemes: tuple[Scheme, ...]
    raw: bool
    result: ImportResult

    def run(self, jobs: int) -> None:
        self._lock, self._stop, self._done = threading.Lock(), threading.Event(), 0
        self._waiting = self._with_openers()
        jobs = min(jobs, len(self.entries))
        with ThreadPoolExecutor(jobs) as pool:
            try:
                for future in [pool.submit(self._work) for _ in range(jobs)]:
                    future.result()
            finally:
                self._stop.set()

    def _with_openers(self) -> Iterator[tuple[SourceTensor, _Opener]]:
        for _, entries in itertools.groupby(self.entries, lambda entry: entry.file.path):
            opener = _Opener()
            yield from ((entry, opener) for entry in entries)

    def _work(self) -> None:
        try:
            writer = RunWriter(self.store)
            writer.begin(self.about, 0)
            while batch := self._next_batch():
                writer.write(batch)
                with self._lock:
                    self.result.imported += len(batch)
        except BaseException:
            self._stop.set()
            raise

    def _next_batch(self) -> list[ImportedRecord]:
        batch: list[ImportedRecord] = []
        size = 0
        while len(batch) < FLUSH_TENSORS and size < FLUSH_BYTES and not self._stop.is_set():
            with self._lock:
                if not (task := next(self._waiting, None)):
                    break
            entry, opener = task
            try:
                tensor = entry.load(opener)
                batch.append(self._measure(entry, tensor))
                size += tensor.nbytes if self.raw else 0
                if entry.encoded:
                    with self._lock:
                        layouts, name = self.result.dequantized, entry.encoded.layout.name
                        layouts[name] = layouts.get(name, 0) + 1
            except Exception as error:
                which = f"{entry.key!r}: " if entry.named else ""
                reason, modules = which + skip_reason(error), (entry.site.module,)
                self.result.skipped.append(Skipped(entry.file.name, reason, modules=modules))
            with self._lock:
                self._done += 1
                report_and_log("Measuring tensors", self._done, len(self.entries))
        return batch

    def _measure(self, entry: SourceTensor, tensor: torch.Tensor) -> ImportedRecord:
        x = check_tensor(tensor)
        x = (x.mT if entry.transposed else x).contiguous()
        is_operand = entry.gemm and role_named(entry.site.role).kind is RoleKind.OPERAND
        site = replace(entry.site, is_operand=is_operand)
        casts = casts_for_role(site.role, self.schemes, entry.gemm) if x.is_floating_point() else ()
        by_head = site.component == "attention_core" and x.dim() > 2
        summary, errors = (reduce_heads if by_head else Reduction)(x, casts, {}).result()
        return ImportedRecord(
            site,
            summary,
            errors,
            raw=x.reshape(-1).view(_WORDS[x.itemsize]).numpy() if self.raw else None,
            source=entry.file.name,
            source_key=entry.key if entry.named else None,
            source_digest=entry.file.digest,
            source_transposed=entry.transposed,
        )
