"""Stores one capture's finished steps when SIGTERM comes, before the process ends."""

import contextlib
import time
from collections.abc import Iterator

from numscope.capture import termination
from numscope.capture.output.record_queue import RecordQueue
from numscope.capture.schedule import Schedule
from numscope.health.monitor import Monitor
from numscope.tracing.clock import StepClock, StepListener

# How long an update that has begun may take to finish, and its numbers to arrive.
UPDATE_SECONDS = 1.0
# The time that is kept for writing if the training thread does not let go of its step.
LOCK_SECONDS = 3.0
# How long after a SIGTERM that the script survived each step is stored at once.
AFTER_SIGTERM_SECONDS = 600.0


class Saver(StepListener):
    def __init__(
        self, clock: StepClock, schedule: Schedule, monitor: Monitor, queue: RecordQueue
    ) -> None:
        self._clock, self._schedule, self._monitor, self._queue = clock, schedule, monitor, queue
        # Until a run has been opened, there is nothing to store.
        self.has_run = False
        self._eager_until = 0.0

    @contextlib.contextmanager
    def saved(self, deadline: float) -> Iterator[None]:
        """Store what has finished, from SIGTERM's thread, and let no step end during the block."""
        clock = self._clock
        locked = self._lock_between_updates(deadline - LOCK_SECONDS)
        if clock.closed and not locked:
            # Capture is closing, which stores everything itself.
            locked = clock.lock.acquire(timeout=max(0.0, deadline - time.monotonic()))
        try:
            # Whatever fails here, the signal must still take its course.
            with contextlib.suppress(Exception):
                if self.has_run and not clock.closed:
                    self._save(deadline, locked)
            yield
        finally:
            if locked:
                clock.lock.release()

    def keep_saved(self) -> None:
        """Store each step at once after a SIGTERM that the script survived: it may end any time."""
        if self._eager_until > time.monotonic() and not self._clock.is_mid_update:
            self.settle()
            self._queue.save(time.monotonic() + termination.GRACE_SECONDS)

    step_ended = keep_saved

    def settle(self, deadline: float | None = None) -> None:
        """Queue all that is known of the steps so far, waiting for the device.

        SIGTERM's thread gives a deadline: a pass may be running, and the device may be hung.
        """
        ended, guarded = self._clock.step.ended, self._queue.errors.guarded
        if ended or deadline is None:
            guarded(self._schedule.finish_records)(ended)
        guarded(self._monitor.settle)(ended, deadline)

    def _lock_between_updates(self, deadline: float) -> bool:
        lock, patience = self._clock.lock, time.monotonic() + UPDATE_SECONDS
        while lock.acquire(timeout=max(0.0, deadline - time.monotonic())):
            # The training thread may be changing the model as this looks at it.
            with contextlib.suppress(RuntimeError):
                if not self._clock.is_mid_update:
                    return True
            if time.monotonic() > patience:
                return True
            lock.release()
            time.sleep(0.001)
        return False

    def _save(self, deadline: float, locked: bool) -> None:
        if locked:
            self.settle(min(deadline, time.monotonic() + UPDATE_SECONDS))
            if termination.is_fatal():
                self._schedule.note_interruption()
        self._eager_until = time.monotonic() + AFTER_SIGTERM_SECONDS
        self._queue.save(deadline)
        self._monitor.heartbeat.note_termination()
