"""Stores the events of health, and raises some as alerts: in the log and at the webhooks."""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from numscope.config.settings import Settings
from numscope.schema.jobs import Identity
from numscope.schema.live import earliness
from numscope.schema.records import Event, Record
from numscope.tracing.error_log import ErrorLog, log

if TYPE_CHECKING:
    from numscope.store.live_status import LiveStatus

# How long ranks have to report the same trouble, before the earliest of them sends it.
GATHER_SECONDS = 2.0


class RecordOutput(Protocol):
    """Where health's records go."""

    errors: ErrorLog
    step: int

    def event(self, kind: str, message: str) -> None: ...
    def put_event(self, event: Event, urgent: bool = False) -> None: ...
    def put_small(self, records: list[Record] | Callable[[], list[Record]]) -> None: ...


class Alerter:
    def __init__(self, settings: Settings, identity: Identity, output: RecordOutput) -> None:
        self._identity, self._output = identity, output
        # Where the ranks of a job agree on which of them sends an alert.
        self.live_status: LiveStatus | None = None
        self._cooldown = settings.alerts.cooldown
        self._last: dict[tuple[int, str], int] = {}
        self._lock = threading.Lock()
        self._delivery = None
        if settings.webhooks:
            from numscope.alerts.delivery import Delivery

            self._delivery = Delivery(settings.webhooks, self._undelivered)

    def store(self, event: Event) -> None:
        self._output.put_event(event)

    def raise_alert(self, event: Event, quietly: bool = False) -> bool:
        """Raise an alert. While its kind is cooling down, store nothing and return False."""
        with self._lock:
            last = self._last.get((event.attempt, event.kind))
            if last is not None and event.step - last <= self._cooldown:
                return False
            self._last[event.attempt, event.kind] = event.step
        if quietly:
            self.store(event)
            return True
        event = dataclasses.replace(event, alert=True)
        log.warning("numscope: %s: %s", event.kind, event.message)
        self._output.put_event(event, urgent=True)
        if self._delivery:
            from numscope.alerts.delivery import PendingAlert

            is_ours = functools.cache(functools.partial(self._is_earliest, event))
            self._delivery.send(PendingAlert(self._identity.run, event, is_ours))
        return True

    def has_raised(self, *kinds: str) -> bool:
        """Return whether an alert of any of these kinds has been raised in this attempt."""
        return any((self._identity.attempt, kind) in self._last for kind in kinds)

    def close(self) -> None:
        if self._delivery:
            self._delivery.close()

    def _is_earliest(self, event: Event) -> bool:
        """Return whether this rank saw the trouble first. A NaN soon reaches them all."""
        if self.live_status is None or self._identity.world_size == 1:
            return True
        topic = f"{event.kind}-{event.attempt}-{event.step // (self._cooldown + 1)}"
        self.live_status.claim(topic, earliness(event))
        time.sleep(max(0.0, event.time + GATHER_SECONDS - time.time()))
        return self.live_status.is_first(topic, earliness(event))

    def _undelivered(self, message: str) -> None:
        log.warning("numscope: %s", message)
        self._output.event("webhook_error", message)
