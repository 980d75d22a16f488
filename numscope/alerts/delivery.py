"""Posts alerts with retries. Each webhook has a thread, so a slow one holds up nothing else."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numscope.alerts import webhooks
from numscope.config.webhooks import Webhook
from numscope.schema.records import Event

# The wait before each retry, unless the service asks for a longer one.
RETRY_SECONDS = (1.0, 4.0, 15.0)
MAX_RETRY_SECONDS = 60.0
MAX_WAITING = 100
CLOSE_SECONDS = 6.0


@dataclass(frozen=True)
class PendingAlert:
    run: str
    event: Event
    # Asked on the sending thread, and may wait: false if another process sends it.
    is_ours: Callable[[], bool] = lambda: True


class Delivery:
    """`failed` is told, in words without the URL, of each alert that was given up."""

    def __init__(self, targets: Sequence[Webhook], failed: Callable[[str], None]) -> None:
        self._senders = [
            WebhookSender(webhook, f"Webhook {number} ({webhook.format})", failed)
            for number, webhook in enumerate(targets, start=1)
        ]

    def send(self, alert: PendingAlert) -> None:
        for sender in self._senders:
            sender.take(alert)

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for sender in self._senders:
            sender.finish()
        for sender in self._senders:
            sender.wait_until(deadline)


class WebhookSender:
    def __init__(self, webhook: Webhook, name: str, failed: Callable[[str], None]) -> None:
        self._webhook, self._name, self._failed = webhook, name, failed
        self._alerts = queue.SimpleQueue[PendingAlert | None]()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="numscope-webhook", daemon=True)
        self._thread.start()

    def take(self, alert: PendingAlert) -> None:
        if self._alerts.qsize() < MAX_WAITING:
            self._alerts.put(alert)
        else:
            self._give_up(alert, f"{MAX_WAITING} alerts are waiting already")

    def finish(self) -> None:
        self._closing.set()
        self._alerts.put(None)

    def wait_until(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._failed(f"{self._name} was too slow: some alerts may NOT have been delivered.")
            self._failed = lambda message: None

    def _run(self) -> None:
        while alert := self._alerts.get():
            is_ours = True
            # Better twice than never.
            with contextlib.suppress(OSError):
                is_ours = alert.is_ours()
            if is_ours:
                self._deliver(alert)

    def _deliver(self, alert: PendingAlert) -> None:
        waits = iter(RETRY_SECONDS)
        while failure := webhooks.post(self._webhook, alert.run, alert.event):
            wait = next(waits, None)
            if wait is None or not failure.may_pass:
                self._give_up(alert, failure.reason)
                return
            if self._closing.wait(min(max(wait, failure.wait_seconds), MAX_RETRY_SECONDS)):
                # The process is about to end: one last try, without holding it up for long.
                time.sleep(min(wait, 1.0))
                waits = iter(())

    def _give_up(self, alert: PendingAlert, reason: str) -> None:
        self._failed(f"{self._name} did NOT get the alert {alert.event.kind}: {reason}.")
