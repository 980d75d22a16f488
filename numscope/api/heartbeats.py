"""Notices a rank that has stopped, which nothing in its own process can report."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from numscope.alerts.delivery import Delivery, PendingAlert
from numscope.config.settings import AlertRules
from numscope.config.webhooks import Webhook
from numscope.schema.live import Heartbeat
from numscope.schema.records import Event
from numscope.store.maintenance.background import repeating
from numscope.store.read.run import RunReader
from numscope.store.read.store import Store, list_runs
from numscope.store.write.writer import RunWriter

log = logging.getLogger("numscope")

POLL_SECONDS = 5.0
# A run that stopped longer ago than this gets its event, but nobody is called.
NEWS_SECONDS = 24 * 3600


class Heartbeats:
    """Checks the heartbeats of all runs. It times silence itself, as a rank's clock may be off."""

    def __init__(
        self,
        store: Store,
        send: Callable[[PendingAlert], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._send, self._clock = store, send, clock
        self._since: dict[tuple[str, int], tuple[float, float]] = {}
        self._reported: set[tuple[str, str]] = set()

    def check(self) -> None:
        for run in list_runs(self._store):
            rules = _alert_rules(run)
            beats = sorted(run.live_status().heartbeats(), key=lambda beat: beat.time)
            found = ((beat, self._alert(run, beat, rules)) for beat in beats)
            if new := [(b, event) for b, event in found if event and self._is_new(run, b, event)]:
                self._report(run, new[0][0], [event for _, event in new])

    def _alert(self, run: RunReader, beat: Heartbeat, rules: AlertRules) -> Event | None:
        seen, since = self._since.get((run.name, beat.rank), (None, 0.0))
        if seen != beat.time:
            since = self._clock()
            self._since[run.name, beat.rank] = beat.time, since
        silence, idle = self._clock() - since, beat.time - beat.progress
        kind, is_silent = "heartbeat_stopped", 0 < rules.heartbeat < silence
        if beat.state == "failed" and rules.heartbeat:
            words = "ended with an exception"
        elif beat.state == "running" and is_silent:
            words = f"has given no sign of life for over {rules.heartbeat:g} s"
        elif beat.state == "terminated" and is_silent:
            words = f"was sent SIGTERM, and has not been back for over {rules.heartbeat:g} s"
        elif beat.state == "running" and 0 < rules.stall < idle:
            kind, words = "stalled", f"is alive, but has run no forward pass for {idle:.0f} s"
        else:
            return None
        message = f"Step {beat.step}: rank {beat.rank} {words}."
        return Event(beat.attempt, beat.step, beat.rank, time.time(), kind, message, alert=True)

    def _is_new(self, run: RunReader, beat: Heartbeat, event: Event) -> bool:
        topic = f"{event.kind}-{beat.rank}-{beat.progress * 1000:.0f}"
        if (run.name, topic) in self._reported:
            return False
        self._reported.add((run.name, topic))
        try:
            # Another server, or this one before a restart, may have seen it.
            return run.live_status().claim(topic)
        except OSError:
            return True

    def _report(self, run: RunReader, earliest: Heartbeat, events: list[Event]) -> None:
        others = f" So did {len(events) - 1} more, later." if len(events) > 1 else ""
        first = dataclasses.replace(events[0], message=events[0].message + others)
        log.warning("numscope: %s in run %r: %s", first.kind, run.name, first.message)
        if time.time() - earliest.time < NEWS_SECONDS:
            self._send(PendingAlert(run.name, first))
        writer = RunWriter(run.files.locate())
        writer.begin(run.info, rank=earliest.rank)
        writer.write(events)


def _alert_rules(run: RunReader) -> AlertRules:
    given = run.config.get("alerts") or {}
    return AlertRules(**{key: given[key] for key in ("heartbeat", "stall") if key in given})


@contextlib.contextmanager
def watching_heartbeats(store: Store, webhooks: Sequence[Webhook]) -> Iterator[None]:
    delivery = Delivery(webhooks, lambda message: log.warning("numscope: %s", message))
    heartbeats = Heartbeats(store, delivery.send)

    def work(stop: threading.Event) -> None:
        try:
            heartbeats.check()
        except OSError as error:
            log.warning("numscope: a check of the heartbeats failed: %s", error)

    with contextlib.closing(delivery), repeating("heartbeats", work, POLL_SECONDS):
        yield
