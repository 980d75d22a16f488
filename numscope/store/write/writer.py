"""One process's writes to a run. Writers need no coordination: each has file names of its own."""

import collections
import contextlib
import dataclasses
import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from numscope.errors import StoreError
from numscope.schema.jobs import Admission, Details, Job
from numscope.schema.records import Record, Run, TensorRecord
from numscope.store import arrays, catalog, layout, parts
from numscope.store.filesystem import Location, open_files
from numscope.store.filesystem.checksums import checksum
from numscope.store.live_status import LiveStatus
from numscope.store.processes import Mark, Process, Registration
from numscope.store.write import jobs

_RECORDS: dict[str, type] = {"tensors": TensorRecord, **parts.PLAIN_TABLES}


@dataclasses.dataclass
class _Commit:
    table: str
    rows: list[Any]
    arrays: list[str] = dataclasses.field(default_factory=list)
    part: str | None = None


class RunWriter:
    """The `Sink` that writes to a store. A part commits the arrays that were written before it."""

    takes_packed_errors = True

    def __init__(self, store: Location) -> None:
        self._files = open_files(store)
        self._next_id = self._end_id = 0
        # The records of a write that failed halfway, which a retry must not store again.
        self._committed: dict[int, Record] = {}
        self._in_doubt: _Commit | None = None
        self._registration: Registration | None = None

    def admit(self, job: Job) -> Admission | None:
        """Choose the job's run, attempt and first step."""
        with self._opening(job.details.asked_name):
            return jobs.admit(self._files, job)

    def begin(self, run: Run, rank: int) -> None:
        self._run, self._rank, self._folder = run, rank, layout.run_folder(run.run)
        # Arrow's first conversion imports pandas if that is installed, which fails at exit.
        pa.array([])
        with self._opening(run.run):
            catalog.write_description(self._files, run)
            self._claim_ids()

    def register(self, admission: Admission, details: Details) -> None:
        """Register a training process after `begin`, so that readers notice if it never ends."""
        writer = self._next_id // layout.IDS_PER_WRITER
        place = admission.job, self._rank, admission.attempt, admission.start_step
        with self._opening(self._run.run):
            process = Process(*place, writer)
            self._registration = Registration(self._files, self._run.run, process, details)

    def end(self, step: int, stored: bool) -> None:
        if self._registration:
            self._registration.mark("stored" if stored else "failing", step)

    def release(self) -> None:
        """Stop counting as a running process."""
        if self._registration:
            self._registration.release()

    @contextlib.contextmanager
    def _opening(self, run: str) -> Iterator[None]:
        files = self._files
        try:
            layout.open_to_write(files, run)
            yield
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(
                f"Cannot write to the store {files.locate()}: {error}. Choose a writable folder "
                "with store= or NUMSCOPE_STORE."
            ) from error

    def live_status(self) -> LiveStatus:
        return LiveStatus(self._files, self._run.run)

    def write(self, records: Sequence[Record]) -> None:
        mark: Mark | None = "failing"
        try:
            self._write(records)
            mark = None
        finally:
            if self._registration:
                steps = (getattr(record, "site", record).step for record in records)  # type: ignore[union-attr]
                self._registration.mark(mark, max(steps) if mark else 0)

    def _write(self, records: Sequence[Record]) -> None:
        self._resolve_failed_commit()
        for table, rows in _by_part([r for r in records if id(r) not in self._committed]):
            commit = self._in_doubt = _Commit(table, rows)
            try:
                self._commit(commit)
            except OSError as error:
                with contextlib.suppress(OSError):
                    self._resolve_failed_commit()
                if isinstance(error, StoreError):
                    raise
                failure = StoreError(f"Cannot write to the store {self._files.locate()}: {error}.")
                raise failure from error
            self._acknowledge(commit)
        self._committed.clear()

    def _resolve_failed_commit(self) -> None:
        """Find out whether a write that reported an error was stored anyway, and else undo it."""
        if not (commit := self._in_doubt):
            return
        if commit.part and self._files.exists(f"{self._folder}/{commit.table}/{commit.part}"):
            self._acknowledge(commit)
            return
        # On a full disk, retries would otherwise take whatever room is freed.
        for array in commit.arrays:
            self._files.remove(f"{self._folder}/{array}")
        self._in_doubt = None

    def _acknowledge(self, commit: _Commit) -> None:
        self._committed.update((id(row), row) for row in commit.rows)
        self._in_doubt = None
        # The rows are safe whether or not this succeeds.
        with contextlib.suppress(OSError):
            self._files.create(layout.receipt_file(self._folder, commit.table, str(commit.part)))

    def _claim_ids(self) -> None:
        # Random, so that runs copied in from another store are unlikely to clash.
        about = {"run": self._run.run, "rank": self._rank, "config": self._run.config}
        for _ in range(200):
            writer = 1 + secrets.randbelow(layout.WRITERS - 1)
            if self._files.create(layout.writer_file(writer), json.dumps(about).encode()):
                self._next_id = writer * layout.IDS_PER_WRITER
                self._end_id = self._next_id + layout.IDS_PER_WRITER
                return
        raise StoreError(
            f"{self._files.locate()} has had nearly {layout.WRITERS:,} writers. Start a new store."
        )

    def _commit(self, commit: _Commit) -> None:
        table, rows = commit.table, commit.rows
        if self._next_id + len(rows) > self._end_id:
            self._claim_ids()
        # Ids are spent even if the write fails, so a retry meets none of its leftovers.
        first_id, self._next_id = self._next_id, self._next_id + len(rows)
        if table == "tensors":
            columns = parts.tensor_columns(rows) | self._write_arrays(first_id, commit)
            columns["tensor_id"] = list(range(first_id, self._next_id))
        else:
            columns = parts.by_column(rows, type(rows[0]))
        columns["run"] = [self._run.run] * len(rows)
        steps = columns["step"]
        data = parts.encode(table, columns)
        span = max(columns["attempt"]), min(steps), max(steps)
        tag = parts.COLUMN_TAGS[table]
        commit.part = str(layout.PartName(first_id, len(rows), *span, tag, checksum(data)))
        self._files.create(f"{self._folder}/{table}/{commit.part}", data)

    def _write_arrays(self, first_id: int, commit: _Commit) -> dict[str, list[Any]]:
        """Write the records' arrays, and return the columns that say where each tensor lies."""
        fingerprints = [record.summary.fingerprint for record in commit.rows]
        fingerprint_array = f"fingerprints/{first_id:015d}"
        commit.arrays.append(fingerprint_array)
        arrays.write_fingerprints(self._files, f"{self._folder}/{fingerprint_array}", fingerprints)
        rows, offset = [], 0
        raw_arrays = collections.defaultdict(list)
        raw_ends: collections.Counter[str] = collections.Counter()
        for record, fingerprint in zip(commit.rows, fingerprints, strict=True):
            raw: tuple[Any, ...] = (None,) * 4
            if (words := record.raw) is not None:
                array = f"raw/{first_id:015d}-{words.dtype.name}"
                raw = array, raw_ends[array], len(words), arrays.raw_checksum(words)
                raw_arrays[array].append(words)
                raw_ends[array] += len(words)
            length = len(fingerprint.patterns)
            rows.append((fingerprint.encoding.value, fingerprint_array, offset, length, *raw))
            offset += 2 * length
        for array, tensors in raw_arrays.items():
            commit.arrays.append(array)
            arrays.write_raw(self._files, f"{self._folder}/{array}", tensors)
        columns = zip(parts.LOCATORS, zip(*rows, strict=True), strict=True)
        return {column.name: list(values) for column, values in columns}


def _by_part(records: Sequence[Record]) -> Iterator[tuple[str, list[Any]]]:
    """Group records by table and attempt. Readers take an attempt's steps from its parts' names."""
    for table, kind in _RECORDS.items():
        by_attempt = collections.defaultdict(list)
        for record in records:
            if isinstance(record, kind):
                place: Any = record.site if isinstance(record, TensorRecord) else record
                by_attempt[place.attempt].append(record)
        yield from ((table, by_attempt[attempt]) for attempt in sorted(by_attempt))
