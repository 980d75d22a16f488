"""Notices a rank that has stopped, which nothing in its own process can report."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from numscope.alerts.delivery import Delivery, Letter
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


@dataclass(frozen=True)
class _Trouble:
    kind: str
    beat: Heartbeat
    words: str


class Heartbeats:
    """Checks the heartbeats of all runs. It times silence itself, as a rank's clock may be off."""

    def __init__(
        self,
        store: Store,
        send: Callable[[Letter], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._send, self._clock = store, send, clock
        self._since: dict[tuple[str, int], tuple[float, float]] = {}
        self._reported: set[tuple[str, str]] = set()

    def check(self) -> None:
        for run in list_runs(self._store):
            rules = _alert_rules(run)
            found = (self._trouble(run, beat, rules) for beat in run.live_status().heartbeats())
            new = [trouble for trouble in found if trouble and self._is_new(run, trouble)]
            if new:
                self._report(run, sorted(new, key=lambda trouble: trouble.beat.time))

    def _trouble(self, run: RunReader, beat: Heartbeat, rules: AlertRules) -> _Trouble | None:
        seen, since = self._since.get((run.name, beat.rank), (None, 0.0))
        if seen != beat.time:
            since = self._clock()
            self._since[run.name, beat.rank] = beat.time, since
        silence, idle = self._clock() - since, beat.time - beat.progress
        if beat.state == "failed" and rules.heartbeat:
            return _Trouble("heartbeat_stopped", beat, "ended with an exception")
        if beat.state == "running" and 0 < rules.heartbeat < silence:
            words = f"has given no sign of life for over {rules.heartbeat:g} s"
            return _Trouble("heartbeat_stopped", beat, words)
        if beat.state == "terminated" and 0 < rules.heartbeat < silence:
            words = f"was sent SIGTERM, and has not been back for over {rules.heartbeat:g} s"
            return _Trouble("heartbeat_stopped", beat, words)
        if beat.state == "running" and 0 < rules.stall < idle:
            words = f"is alive, but has run no forward pass for {idle:.0f} s"
            return _Trouble("stalled", beat, words)
        return None

    def _is_new(self, run: RunReader, trouble: _Trouble) -> bool:
        beat = trouble.beat
        topic = f"{trouble.kind}-{beat.rank}-{beat.progress * 1000:.0f}"
        if (run.name, topic) in self._reported:
            return False
        self._reported.add((run.name, topic))
        try:
            # Another server, or this one before a restart, may have seen it.
            return run.live_status().claim(topic)
        except OSError:
            return True

    def _report(self, run: RunReader, troubles: Sequence[_Trouble]) -> None:
        events = [
            Event(
                *(trouble.beat.attempt, trouble.beat.step, trouble.beat.rank, time.time()),
                trouble.kind,
                f"Step {trouble.beat.step}: rank {trouble.beat.rank} {trouble.words}.",
                alert=True,
            )
            for trouble in troubles
        ]
        others = f" So did {len(events) - 1} more, later." if len(events) > 1 else ""
        first = dataclasses.replace(events[0], message=events[0].message + others)
        log.warning("numscope: %s in run %r: %s", first.kind, run.name, first.message)
        if time.time() - troubles[0].beat.time < NEWS_SECONDS:
            self._send(Letter(run.name, first))
        writer = RunWriter(run.files.locate())
        writer.begin(run.info, rank=troubles[0].beat.rank)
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
