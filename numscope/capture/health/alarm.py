"""Stores the events of health, and raises some as alerts: in the log and at the webhooks."""

import dataclasses
import functools
import threading
import time
from typing import TYPE_CHECKING

from numscope.capture.faults import log
from numscope.capture.identity import Identity
from numscope.capture.outbox import Outbox
from numscope.config.settings import Settings
from numscope.schema.live import earliness
from numscope.schema.records import Event

if TYPE_CHECKING:
    from numscope.store.live_status import LiveStatus

# How long ranks have to report the same trouble, before the earliest of them sends it.
GATHER_SECONDS = 2.0


class Alarm:
    def __init__(self, settings: Settings, identity: Identity, outbox: Outbox) -> None:
        self._identity, self._outbox = identity, outbox
        # Where the ranks of a job agree on which of them sends an alert.
        self.board: LiveStatus | None = None
        self._cooldown = settings.alerts.cooldown
        self._last: dict[tuple[int, str], int] = {}
        self._lock = threading.Lock()
        self._delivery = None
        if settings.webhooks:
            from numscope.alerts.delivery import Delivery

            self._delivery = Delivery(settings.webhooks, self._undelivered)

    def store(self, event: Event) -> None:
        self._outbox.put_event(event)

    def sound(self, event: Event, quietly: bool = False) -> bool:
        """False, and nothing is stored, if its kind is cooling down."""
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
        self._outbox.put_event(event, urgent=True)
        if self._delivery:
            from numscope.alerts.delivery import Letter

            is_ours = functools.cache(functools.partial(self._is_earliest, event))
            self._delivery.send(Letter(self._identity.run, event, is_ours))
        return True

    def has_sounded(self, *kinds: str) -> bool:
        """Whether an alert of any of these kinds has been raised in this attempt."""
        return any((self._identity.attempt, kind) in self._last for kind in kinds)

    def close(self) -> None:
        if self._delivery:
            self._delivery.close()

    def _is_earliest(self, event: Event) -> bool:
        """A NaN reaches every rank within a step, and a thousand messages would hide its source."""
        if self.board is None or self._identity.world_size == 1:
            return True
        topic = f"{event.kind}-{event.attempt}-{event.step // (self._cooldown + 1)}"
        self.board.claim(topic, earliness(event))
        time.sleep(max(0.0, event.time + GATHER_SECONDS - time.time()))
        return self.board.is_first(topic, earliness(event))

    def _undelivered(self, message: str) -> None:
        log.warning("numscope: %s", message)
        self._outbox.event("webhook_error", message)
