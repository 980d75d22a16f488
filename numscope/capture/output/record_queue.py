"""Queues all that the training thread hands to the writer: records, scalars, events and misses."""

import time
from collections.abc import Callable
from typing import Any

import torch

from numscope.capture.output import writer
from numscope.capture.output.batches import Batches
from numscope.config.settings import Settings
from numscope.errors import StoreError
from numscope.kernels.transfer import Transfer
from numscope.schema.jobs import Identity
from numscope.schema.naming import describe
from numscope.schema.records import Event, Missed, Record, Scalar
from numscope.schema.sink import Sink
from numscope.tracing.error_log import ErrorLog

# Inference that has made this many records is taken to be what the model is for.
MAX_HELD = 50_000

_WRITER_NOTICES = {
    "capture_error": "A record could not be finished, and is skipped: {}",
    "observer_error": "This has failed, and gets no more records: {}. The store still does.",
    "write_error": "Cannot write to the store: {}. Training goes on, and the write is retried.",
    "records_lost": "The store keeps failing ({}), so records of tensors are being DROPPED.",
}


class RecordQueue:
    def __init__(self, sink: Sink, identity: Identity, settings: Settings) -> None:
        self._identity, self.step = identity, 0
        self.errors = ErrorLog(settings.strict, self.event, self.miss)
        self._writer = writer.BackgroundWriter(
            sink, self._writer_failed, settings.merge_micro_batches
        )
        self._failure: Exception | None = None
        self._held: list[writer.Entry] | None = None
        self._held_bytes = 0
        self._waits, self._watching = settings.when_full == "wait", bool(settings.watch)
        self._missed_now: set[tuple[str, str | None, str | None]] = set()
        # For each module that has had a miss, the first one's message.
        self.missed_modules: dict[str | None, str] = {}
        self.used = False
        # Small tensors, and the samples of scores, wait for their launch apart from each other.
        self.batches, self.samples = Batches(), Batches()

    @property
    def behind(self) -> bool:
        return self._writer.behind

    def begin_step(self, step: int) -> None:
        self.step, self._missed_now = step, set()

    def put_scalar(self, name: str, value: torch.Tensor) -> None:
        moment, transfer = self._moment(), Transfer(value.device)
        self._put(
            writer.Entry(lambda: Scalar(*moment, name, float(transfer.fetch(value)[0])), moment)
        )

    def put_tensor(
        self, records: list[Record] | writer.Finish, size: int, after: Batches | None = None
    ) -> None:
        self.used = True
        entry = writer.Entry(records, self._moment(), size)
        (after or self.batches).after_launch(lambda: self._put_or_hold(entry))

    def launch(self) -> None:
        self.batches.launch()
        self.samples.launch()

    def _put_or_hold(self, entry: writer.Entry) -> None:
        if self._held is None:
            self._put(entry)
            return
        self._held.append(entry)
        self._held_bytes += entry.size
        if len(self._held) >= MAX_HELD or self._held_bytes >= writer.MAX_BYTES:
            self.release()

    def put_small(self, records: list[Record] | Callable[[], list[Record]]) -> None:
        """Queue health's records. They come on every step, so they wait only if `when_full` says
        so.
        """
        if records:
            self.used |= self._watching
            self._writer.put(writer.Entry(records, self._moment()), wait=self._waits)

    def observe(self, observer: writer.Observer) -> None:
        self._writer.observers.append(observer)

    def hold(self) -> None:
        """Keep tensors and misses back, until it is known whether they are wanted."""
        self.launch()
        self._held, self._held_bytes = [], 0

    def release(self) -> None:
        held, self._held = self._held or [], None
        for entry in held:
            self._put(entry)

    def discard(self) -> bool:
        """Drop what is held back. Return False if it has been released already."""
        self.launch()
        held, self._held = self._held, None
        if held is not None:
            self.missed_modules.clear()
        return held is not None

    def event(self, kind: str, message: str, **place: Any) -> None:
        self.put_event(Event(*self._moment(), time.time(), kind, message, **place))

    def put_event(self, event: Event, urgent: bool = False) -> None:
        self._writer.put(writer.Entry([event], self._moment()), wait=False)
        if urgent:
            # The job may be about to be killed.
            self._writer.hurry()

    def miss(
        self, cause: str, message: str, module: str | None = None, role: str | None = None
    ) -> None:
        """Store that something was not recorded on this step. Saying it again adds no row."""
        if (cause, module, role) in self._missed_now:
            return
        self._missed_now.add((cause, module, role))
        self.missed_modules.setdefault(module, message)
        place = describe(module or "")
        missed = Missed(*self._moment(), cause, message, module, role, place.layer, place.component)
        entry = writer.Entry([missed], self._moment())
        self._writer.put(entry, wait=False) if self._held is None else self._held.append(entry)

    def flush(self) -> None:
        self.launch()
        self.release()
        if failure := self._writer.flush():
            raise StoreError(f"Not everything captured is stored: {failure}") from failure

    def save(self, deadline: float) -> None:
        """Store all that can be stored by the deadline, as the process may be about to end."""
        self.release()
        self._writer.save(self.step, deadline)

    def close(self, stop_others: Callable[[], None]) -> None:
        """Store the rest. `stop_others` ends threads that the last records may keep busy."""
        self.launch()
        self.release()
        if self._writer.observers:
            self._writer.drain()
        stop_others()
        failure = self._writer.close(self.step)
        if failure := failure or (self._failure if self.errors.strict else None):
            message = f"Capture closed with records that are not stored: {failure}"
            if self.errors.strict:
                raise StoreError(message) from failure
            self.errors.notice("records_lost", message, once="closing")

    def _moment(self) -> writer.Moment:
        return self._identity.attempt, self.step, self._identity.rank

    def _put(self, entry: writer.Entry) -> None:
        if self._failure and self.errors.strict:
            failure, self._failure = self._failure, None
            raise StoreError(f"The writer failed: {failure}") from failure
        self.used = True
        self._writer.put(entry)

    def _writer_failed(self, kind: str, error: Exception) -> None:
        # In strict mode the training thread raises it, at its next record.
        self._failure = error
        self.errors.notice(kind, _WRITER_NOTICES[kind].format(error), once=type(error))
