"""Writes figures to Weights & Biases or MLflow, with the modules that the loop has imported."""

import atexit
import collections
import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from numscope.schema.figures import Figures, Table

PREFIX = "numscope"


class Logger:
    """All methods but `before_finish` are called on the publisher's thread."""

    name: str
    is_open = True

    def write(self, figures: Figures) -> None:
        raise NotImplementedError

    def poll(self) -> None:
        """Write what had to wait."""

    def before_finish(self, finish: Callable[[], None]) -> None:
        """Have `finish` called if the logger is about to take no more."""


def tag(figures: Figures, name: str) -> str:
    is_total = figures.attempt is None and name in figures.numbers
    return f"{PREFIX}/{'run/' * is_total}{name}"


def plain_texts(figures: Figures) -> dict[str, str]:
    """Return the texts, and the tables as aligned text."""
    return figures.texts | {name: _aligned(table) for name, table in figures.tables.items()}


def _aligned(table: Table) -> str:
    rows = [[*map(_cell, row)] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return " ".join(text.split())


class WeightsAndBiases(Logger):
    """Never names a step and never ends a row while the loop may log.

    W&B drops a point whose step is below its own counter, and each row that ends moves the counter
    on. So a step's figures join the loop's open row, with an axis of their own, one step to a row.
    """

    name = "wandb"
    AXIS = f"{PREFIX}/step"

    def __init__(self, run: Any) -> None:
        self._run, self._wandb = run, sys.modules["wandb"]
        self._waiting = collections.deque[dict[str, float]]()
        self._defined: set[str] = set()
        self._taken_row: int | None = None
        self._lock = threading.Lock()

    def write(self, figures: Figures) -> None:
        values: dict[str, Any] = {tag(figures, k): v for k, v in figures.numbers.items()}
        if figures.attempt is not None:
            self._waiting.extend([values | {self.AXIS: figures.step}] if values else [])
            return
        self._run.summary.update(values | {tag(figures, k): v for k, v in figures.texts.items()})
        for name, (columns, *rows) in figures.tables.items():
            table = self._wandb.Table(columns=columns, data=rows)
            self._run.log({tag(figures, name): table}, commit=False)

    def poll(self) -> None:
        # In shared mode rows have no numbers, and so none can be shifted.
        if self._waiting:
            self._send(may_end_rows=self._run.settings.mode == "shared")

    def _send(self, may_end_rows: bool) -> None:
        with self._lock:
            while self._waiting and (may_end_rows or self._run.step != self._taken_row):
                if may_end_rows:
                    self._run.log({}, commit=True)
                point = self._waiting.popleft()
                for key in sorted(point.keys() - self._defined):
                    # By its full name, which wins over the trainers' pattern `*`.
                    self._run.define_metric(key, None if key == self.AXIS else self.AXIS)
                self._defined.update(point)
                self._run.log(point, commit=False)
                # Asked afterwards, as the loop may have ended a row meanwhile.
                self._taken_row = None if may_end_rows else self._run.step

    def before_finish(self, finish: Callable[[], None]) -> None:
        def end() -> None:
            atexit.unregister(end)
            finish()
            self.is_open = False
            with contextlib.suppress(Exception):  # The script's own `finish` must go on.
                self._send(may_end_rows=True)

        # At exit W&B ends its runs without their hooks. This runs first, as it is registered later.
        atexit.register(end)
        internals = sys.modules["wandb.sdk.wandb_run"]
        hook = internals.TeardownHook(end, internals.TeardownStage.EARLY)
        self._run._teardown_hooks.insert(0, hook)  # noqa: SLF001  (there is no public hook)


class MLflow(Logger):
    name = "mlflow"

    def __init__(self, run_id: str, make_client: Callable[[], Any]) -> None:
        self._run_id, self._make_client, self._client = run_id, make_client, None

    def write(self, figures: Figures) -> None:
        client = self._client = self._client or self._make_client()
        metric, now = sys.modules["mlflow.entities"].Metric, int(1000 * time.time())
        metrics = [
            # It refuses other characters, such as the = in a recipe's options.
            metric(re.sub(r"[^\w/.:-]", "_", tag(figures, name)), value, now, figures.step)
            for name, value in figures.numbers.items()
        ]
        client.log_batch(self._run_id, metrics, synchronous=True)
        for name, text in plain_texts(figures).items():
            client.log_text(self._run_id, text, f"{tag(figures, name)}.txt")
