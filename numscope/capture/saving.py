"""What one capture does about SIGTERM: it stores its finished steps before the process ends."""

import contextlib
import time
from collections.abc import Iterator

from numscope.capture import termination
from numscope.capture.outbox import Outbox
from numscope.capture.steps import Steps

# How long an update that has begun may take to finish, and its numbers to arrive.
UPDATE_SECONDS = 1.0
# The time that is kept for writing if the training thread does not let go of its step.
LOCK_SECONDS = 3.0
# How long after a SIGTERM that the script survived each step is stored at once.
AFTER_SIGTERM_SECONDS = 600.0


class Saver:
    def __init__(self, steps: Steps, outbox: Outbox) -> None:
        self._steps, self._outbox = steps, outbox
        # Until a run has been opened, there is nothing to store.
        self.has_run = False
        self._eager_until = 0.0

    @contextlib.contextmanager
    def saved(self, deadline: float) -> Iterator[None]:
        """On SIGTERM's thread: store what has finished, and let no step end during the block."""
        steps = self._steps
        locked = self._lock_between_updates(deadline - LOCK_SECONDS)
        if steps.closed and not locked:
            # Capture is closing, which stores everything itself.
            locked = steps.lock.acquire(timeout=max(0.0, deadline - time.monotonic()))
        try:
            # Whatever fails here, the signal must still take its course.
            with contextlib.suppress(Exception):
                if self.has_run and not steps.closed:
                    self._save(deadline, locked)
            yield
        finally:
            if locked:
                steps.lock.release()

    def keep_saved(self) -> None:
        """A script that has handled SIGTERM may be ended at any moment, so each step is stored."""
        if self._eager_until > time.monotonic() and not self._steps.is_mid_update:
            self._steps.settle()
            self._outbox.save(time.monotonic() + termination.GRACE_SECONDS)

    def _lock_between_updates(self, deadline: float) -> bool:
        lock, patience = self._steps.lock, time.monotonic() + UPDATE_SECONDS
        while lock.acquire(timeout=max(0.0, deadline - time.monotonic())):
            # The training thread may be changing the model as this looks at it.
            with contextlib.suppress(RuntimeError):
                if not self._steps.is_mid_update:
                    return True
            if time.monotonic() > patience:
                return True
            lock.release()
            time.sleep(0.001)
        return False

    def _save(self, deadline: float, locked: bool) -> None:
        if locked:
            self._steps.settle_by(min(deadline, time.monotonic() + UPDATE_SECONDS))
            if termination.is_fatal():
                self._steps.note_interruption()
        self._eager_until = time.monotonic() + AFTER_SIGTERM_SECONDS
        self._outbox.save(deadline)
        self._steps.monitor.pulse.note_termination()
