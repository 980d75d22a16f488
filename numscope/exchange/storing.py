"""Measures imported tensors and stores them, on several threads."""

import functools
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from numscope.exchange.entries import ImportResult, Progress, Skipped, SourceTensor, skip_reason
from numscope.exchange.readers.tensor_files import TensorFile, open_tensor_file
from numscope.formats import Scheme, casts_for_role
from numscope.formats.roles import RoleKind, role_named
from numscope.kernels.heads import reduce_heads
from numscope.kernels.matrix import check_tensor
from numscope.kernels.reduction import Reduction
from numscope.schema.records import Run
from numscope.store.filesystem import Location
from numscope.store.parts import ImportedRecord
from numscope.store.write.writer import RunWriter

FLUSH_TENSORS, FLUSH_BYTES = 2048, 64 * 2**20
_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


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
    progress: Progress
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
                self.progress("Measuring tensors", self._done, len(self.entries))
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
