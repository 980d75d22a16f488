"""Notices a rank that has stopped, which nothing in its own process can report."""

import contextlib
import dataclasses
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from numscope.alerts.delivery import Delivery, Letter
from numscope.config.settings import AlertRules, Webhook
from numscope.schema.live import Heartbeat
from numscope.schema.records import Event, Run
from numscope.store.live_status import LiveStatus
from numscope.store.maintenance.background import repeating
from numscope.store.read.store import Store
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
    """Silence is timed by this process's clock, as a rank's own may be wrong."""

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
        for run in self._store._runs():
            board, rules = LiveStatus(self._store._files, run.run), _rules_of(run)
            found = (self._trouble(run, beat, rules) for beat in board.heartbeats())
            new = [trouble for trouble in found if trouble and self._is_new(run, board, trouble)]
            if new:
                self._report(run, sorted(new, key=lambda trouble: trouble.beat.time))

    def _trouble(self, run: Run, beat: Heartbeat, rules: AlertRules) -> _Trouble | None:
        seen, since = self._since.get((run.run, beat.rank), (None, 0.0))
        if seen != beat.time:
            since = self._clock()
            self._since[run.run, beat.rank] = beat.time, since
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

    def _is_new(self, run: Run, board: LiveStatus, trouble: _Trouble) -> bool:
        beat = trouble.beat
        topic = f"{trouble.kind}-{beat.rank}-{beat.progress * 1000:.0f}"
        if (run.run, topic) in self._reported:
            return False
        self._reported.add((run.run, topic))
        try:
            # Another server, or this one before a restart, may have seen it.
            return board.claim(topic)
        except OSError:
            return True

    def _report(self, run: Run, troubles: Sequence[_Trouble]) -> None:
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
        log.warning("numscope: %s in run %r: %s", first.kind, run.run, first.message)
        if time.time() - troubles[0].beat.time < NEWS_SECONDS:
            self._send(Letter(run.run, first))
        writer = RunWriter(self._store._files.locate())
        writer.begin(run, rank=troubles[0].beat.rank)
        writer.write(events)


def _rules_of(run: Run) -> AlertRules:
    given = json.loads(run.config).get("alerts") or {}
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
