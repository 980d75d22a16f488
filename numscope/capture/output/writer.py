"""The background thread that finishes records and stores them, behind a bounded queue."""

import collections
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from numscope.schema.records import Event, Missed, RealScale, Record, Sensitivity, TensorRecord
from numscope.schema.sink import Sink

# The queue, and the batch being gathered, each hold at most this much, or one larger tensor.
MAX_RECORDS = 2048
MAX_BYTES = 2**28
# A batch is gathered for this long, and a failed write is tried again after this long.
COMMIT_SECONDS = 10.0
# Waking for every small record would take the GIL from training each time.
WAKE_RECORDS = 512
IDLE_SECONDS = 0.25
# Of the time that saving has, this much is kept for storing what is finished without the rest.
RESCUE_SECONDS = 2.0

Finish = Callable[[], Record | list[Record]]
_MEASURED = TensorRecord | Sensitivity | RealScale
# An attempt, a step and a rank.
Moment = tuple[int, int, int]


class Entry(NamedTuple):
    # Finished records, or the function that finishes them, which may wait for a device.
    records: list[Record] | Finish
    moment: Moment
    size: int = 0


class Observer(Protocol):
    """Sees each record once, on the writer's thread."""

    def see(self, record: Record) -> None: ...
    def flush(self) -> None: ...


@dataclass
class _Flush:
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None
    # If not, micro-batches stay unmerged, and an earlier loss is left for the next to report.
    whole: bool = True
    # Set if the process may end after it, at this step.
    last_step: int | None = None


class BackgroundWriter:
    def __init__(
        self, sink: Sink, on_error: Callable[[str, Exception], None], merge_micro_batches: bool
    ) -> None:
        self._sink, self._on_error = sink, on_error
        # A user's sink gets errors as a tuple, which it can compare, print and convert.
        self._unpacks = not getattr(sink, "takes_packed_errors", False)
        self._queue, self._queued_bytes = collections.deque[Entry | _Flush | None](), 0
        self._changed = threading.Condition()
        # Guards the batch and the sink, which `save` uses from another thread.
        self._gathering = threading.RLock()
        self._batch: list[Record] = []
        self._batch_bytes, self._due = 0, float("inf")
        self._finishing: Moment | None = None
        # Misses must not be lost, so they wait beside the batch and outside its limit.
        self._misses: dict[tuple[Moment, str], Missed] = {}
        self._lost: Exception | None = None
        self.observers: list[Observer] = []
        self._merger = None
        if merge_micro_batches:
            from numscope.store.write.micro_batches import MicroBatchMerger

            self._merger = MicroBatchMerger()
        self._thread = threading.Thread(target=self._run, name="numscope-writer", daemon=True)
        self._thread.start()

    @property
    def behind(self) -> bool:
        return 2 * len(self._queue) >= MAX_RECORDS or 2 * self._queued_bytes >= MAX_BYTES

    def put(self, entry: Entry, wait: bool = True) -> None:
        with self._changed:
            while wait and self._is_full(entry.size) and self._thread.is_alive():
                self._changed.notify_all()
                self._changed.wait(IDLE_SECONDS)
            self._queue.append(entry)
            self._queued_bytes += entry.size
            if len(self._queue) == WAKE_RECORDS or 8 * self._queued_bytes >= MAX_BYTES:
                self._changed.notify_all()

    def hurry(self) -> None:
        """Commit what is queued now, without waiting for that."""
        self._signal(_Flush(whole=False))

    def drain(self) -> None:
        """Wait until the observers have seen all that is queued."""
        self._await(_Flush(whole=False))

    def flush(self) -> Exception | None:
        """Commit all that is queued. Return the error if not everything so far is durable."""
        return self._await(_Flush())

    def save(self, step: int, deadline: float) -> None:
        """Flush by the deadline. If a device hangs, store what is finished and miss the rest."""
        self._signal(flush := _Flush(last_step=step))
        if flush.done.wait(deadline - RESCUE_SECONDS - time.monotonic()):
            return
        if not self._gathering.acquire(timeout=RESCUE_SECONDS):
            return
        try:
            entries = [item for item in self._queue.copy() if isinstance(item, Entry)]
            for entry in entries:
                if isinstance(entry.records, list):
                    self._take(entry)
            unfinished = [entry.moment for entry in entries if callable(entry.records)]
            for moment in filter(None, [self._finishing, *unfinished]):
                self._miss(moment, "dropped", "The job was stopped before its device had finished.")
            self._gather(*(self._merger.drain() if self._merger else ()))
            self._commit()
        finally:
            self._gathering.release()

    def close(self, step: int) -> Exception | None:
        error = self._await(_Flush(last_step=step))
        self._signal(None)
        self._thread.join()
        return error

    def _await(self, flush: _Flush) -> Exception | None:
        self._signal(flush)
        while not flush.done.wait(IDLE_SECONDS):
            if not self._thread.is_alive():
                return RuntimeError("the writer has stopped")
        return flush.error

    def _is_full(self, size: int) -> bool:
        over_bytes = self._queued_bytes > 0 and self._queued_bytes + size > MAX_BYTES
        return over_bytes or len(self._queue) >= MAX_RECORDS

    def _signal(self, item: _Flush | None) -> None:
        with self._changed:
            self._queue.append(item)
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._changed.wait(IDLE_SECONDS)
            while self._queue:
                item = self._queue.popleft()
                if item is None:
                    return
                if isinstance(item, _Flush):
                    self._flush(item)
                    continue
                size, self._finishing = item.size, item.moment
                self._take(item)
                # It holds device memory until it goes.
                item = self._finishing = None
                with self._changed:
                    self._queued_bytes -= size
                    if size > MAX_BYTES // 64 or len(self._queue) == MAX_RECORDS // 2:
                        self._changed.notify_all()
                if len(self._batch) >= MAX_RECORDS or self._batch_bytes >= MAX_BYTES:
                    self._commit(or_drop=True)
            if time.monotonic() >= self._due:
                self._commit()

    def _take(self, entry: Entry) -> None:
        try:
            made = entry.records() if callable(entry.records) else entry.records
            records = made if isinstance(made, list) else [made]
            with self._gathering:
                for record in records:
                    if self._merger and isinstance(record, TensorRecord):
                        self._gather(*self._merger.add(record))
                    else:
                        self._gather(record)
                    if self.observers:
                        self._show(record)
                # `save` and the writer's thread may both come by this entry.
                records.clear()
        except Exception as error:
            self._miss(entry.moment, "failed", f"A record could not be finished: {error}"[:300])
            self._on_error("capture_error", error)

    def _show(self, record: Record | None) -> None:
        """Show a record to the observers, or with None have them flush. Drop any that fails."""
        for observer in self.observers:
            try:
                observer.flush() if record is None else observer.see(record)
            except Exception as error:
                self.observers = [other for other in self.observers if other is not observer]
                self._on_error(
                    "observer_error", RuntimeError(f"{type(observer).__name__}: {error}")
                )

    def _gather(self, *records: Record) -> None:
        for record in records:
            self._batch.append(record)
            self._due = min(self._due, time.monotonic() + COMMIT_SECONDS)
            if isinstance(record, TensorRecord):
                record.errors = tuple(record.errors) if self._unpacks else record.errors
                self._batch_bytes += 0 if record.raw is None else record.raw.nbytes

    def _miss(self, moment: Moment, cause: str, message: str) -> None:
        with self._gathering:
            self._misses.setdefault((moment, cause), Missed(*moment, cause, message))
            self._due = min(self._due, time.monotonic() + COMMIT_SECONDS)

    def _flush(self, flush: _Flush) -> None:
        with self._gathering:
            if self._merger and flush.whole:
                self._gather(*self._merger.drain())
            failure = self._commit()
            if flush.last_step is not None:
                self._sink.end(flush.last_step, stored=failure is None)
        flush.error = failure or self._lost
        self._lost = None if flush.whole else self._lost
        flush.done.set()

    def _commit(self, or_drop: bool = False) -> Exception | None:
        with self._gathering:
            failure, batch = None, self._batch
            try:
                if batch or self._misses:
                    self._sink.write([*self._misses.values(), *batch])
                self._misses.clear()
            except Exception as error:
                failure = error
            self._show(None)
            self._batch, self._batch_bytes, self._due = [], 0, float("inf")
            if failure:
                self._gather(*(self._drop_most(batch, failure) if or_drop else batch))
                self._due = time.monotonic() + COMMIT_SECONDS
                self._on_error("records_lost" if or_drop else "write_error", failure)
            return failure

    def _drop_most(self, batch: list[Record], failure: Exception) -> list[Record]:
        """Keep memory bounded while the store fails. Return the small records to keep."""
        self._lost = failure
        small: list[Record] = [record for record in batch if not isinstance(record, _MEASURED)]
        # Events go last, as they matter more than any scalar.
        kept = sorted(small, key=lambda record: isinstance(record, Event))[-MAX_RECORDS // 2 :]
        spared = set(map(id, kept))
        for record in batch:
            if id(record) not in spared and isinstance(record, _MEASURED | Missed):
                place = record.site if isinstance(record, TensorRecord) else record
                moment = place.attempt, place.step, place.rank
                self._miss(moment, "dropped", f"The store could not be written: {failure}"[:300])
        return kept
