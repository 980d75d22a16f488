"""Has a child process work out the main figures now and then, and writes them to the loggers."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from numscope.capture.loggers.finding import active, as_logger
from numscope.capture.loggers.libraries import Logger
from numscope.config.settings import LOGGERS
from numscope.schema.figures import Figures, FiguresRequest
from numscope.schema.jobs import Identity
from numscope.store.filesystem.files import Files
from numscope.store.live_status import LiveStatus
from numscope.tracing.clock import StepListener
from numscope.tracing.error_log import ErrorLog

POLL_SECONDS = 1.0
# The pause between two rounds: so many seconds, or so many times what the last round took.
PAUSE_SECONDS, PAUSE_FACTOR = 30.0, 30
# The longest that a round may take while training runs, and that the last may keep the script.
ROUND_SECONDS, CLOSING_SECONDS = 1800.0, 60.0
_NO_RANK = 10**11


class Publisher(StepListener):
    """The training thread only finds the loggers. A thread of its own does all else."""

    def __init__(
        self,
        log_to: Iterable[Any],
        trainers_loggers: list[Any],
        files: Files,
        identity: Identity,
        errors: ErrorLog,
        flush: Callable[[], None],
    ) -> None:
        self._files, self._identity, self._errors, self._flush = files, identity, errors, flush
        self._log_to, self._status = tuple(log_to), LiveStatus(files, identity.run)
        self._wanted = {given for given in self._log_to if isinstance(given, str)}
        self._trainers_loggers, self._loggers = trainers_loggers, list[Logger]()
        self._claimed: set[str] = set()
        self._first_attempt, self._sent = identity.attempt, (identity.attempt, -1)
        self._written: dict[tuple[Logger, str], Figures] = {}
        self._steps, self._pid, self._is_closed = 0, os.getpid(), False
        self._child: subprocess.Popen[str] | None = None
        # `_finished` is set by the thread, once it has done the last round that was asked for.
        self._wake, self._finishing, self._finished = (threading.Event() for _ in range(3))
        # It starts now, as Python starts no thread at exit.
        threading.Thread(target=self._run, name="numscope-loggers", daemon=True).start()
        for given in self._log_to:
            if not isinstance(given, str):
                with self._guarded("A logger in log_to"):
                    self.add(as_logger(given))

    def add(self, logger: Logger | None) -> None:
        if logger:
            self._wanted.discard(logger.name)
            self._loggers = [*self._loggers, logger]
            self._wake.set()
            logger.before_finish(self._finish_early)

    def step_started(self) -> None:
        self._steps += 1
        # A search for a writer walks all objects, so it is made ever more rarely.
        if not self._steps & (self._steps - 1):
            self._search()

    def close(self, quickly: bool) -> None:
        """Send the last figures, unless the user is waiting to leave."""
        if not quickly:
            self._search()
            self._finish()
        self._is_closed = True
        self._stop_child()

    def _search(self) -> None:
        for name in sorted(self._wanted):
            with self._guarded(name):
                own = [x for x in self._trainers_loggers if name in type(x).__name__.lower()]
                for found in own or active(name):
                    self.add(as_logger(found))

    def _finish_early(self) -> None:
        """A logger is about to end, before capture has."""
        if not self._is_closed and self._pid == os.getpid():
            with self._guarded("Storing the run"):
                self._flush()
                self._finish()

    def _finish(self) -> None:
        self._finished.clear()
        self._finishing.set()
        self._stop_child()
        self._wake.set()
        if not self._finished.wait(CLOSING_SECONDS):
            self._warn(f"The last figures were not logged within {CLOSING_SECONDS:g} seconds")

    def _stop_child(self) -> None:
        if child := self._child:
            child.kill()

    def _run(self) -> None:
        due, steps = time.monotonic() + PAUSE_SECONDS, 0
        while not self._is_closed:
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()
            began, is_last = time.monotonic(), self._finishing.is_set()
            with self._guarded("Working out the figures"):
                self._claim()
                if is_last or (began >= due and steps != self._steps):
                    try:
                        steps = self._steps
                        self._publish(is_last)
                    finally:
                        now = time.monotonic()
                        due = now + max(PAUSE_SECONDS, PAUSE_FACTOR * (now - began))
            self._to_each(self._loggers, lambda logger: logger.poll())
            if is_last:
                self._finishing.clear()
                self._finished.set()

    def _topic(self, name: str) -> str:
        return f"log_to-{name}-{self._first_attempt}"

    def _claim(self) -> None:
        """Of the ranks that have a logger, the lowest writes to it. Megatron's is on the last."""
        for name in {logger.name for logger in self._loggers} - self._claimed:
            self._status.claim(self._topic(name), [self._identity.rank])
            self._claimed.add(name)

    def _is_first(self, name: str, rank: int) -> bool:
        return self._status.is_first(self._topic(name), [rank])

    def _publish(self, is_last: bool) -> None:
        rank = self._identity.rank
        if is_last and not rank:
            self._report_missing()
        loggers = [x for x in self._loggers if x.is_open and self._is_first(x.name, rank)]
        finished = rank if is_last else None
        request = FiguresRequest(self._files.locate(), self._identity.run, *self._sent, finished)
        for figures in self._work_out(request) if loggers else ():
            fresh = loggers
            if figures.attempt is None:
                key = "".join(figures.texts)
                said = dataclasses.replace(figures, step=0)
                fresh = [x for x in loggers if self._written.get((x, key)) != said]
                self._written |= dict.fromkeys([(x, key) for x in fresh], said)
            else:
                self._sent = figures.attempt, figures.step
            self._to_each(fresh, lambda logger: logger.write(figures))  # noqa: B023

    def _report_missing(self) -> None:
        missing = sorted(name for name in self._wanted if self._is_first(name, _NO_RANK))
        asked_for_any = self._log_to == LOGGERS
        if len(missing) >= (len(LOGGERS) if asked_for_any else 1):
            self._warn(
                f"log_to found no open run or writer of {' or '.join(missing)}, so NOTHING WAS "
                "LOGGED there. Start one before training"
            )

    def _work_out(self, request: FiguresRequest) -> Iterator[Figures]:
        is_last = request.finished_rank is not None
        # The child must load this very numscope, and leave the GPUs and most cores to training.
        paths = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]
        own = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "CUDA_VISIBLE_DEVICES": ""}
        own |= dict.fromkeys(["OMP_NUM_THREADS", "DASK_NUM_WORKERS"], "1")
        module = "numscope.analysis.main_figures"
        command = [sys.executable, "-P", "-m", module, json.dumps(dataclasses.asdict(request))]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, -1, None, subprocess.DEVNULL, pipe, pipe, env=os.environ | own, text=True
        ) as child:
            if not is_last:
                self._child = child
                with contextlib.suppress(AttributeError, OSError):
                    os.setpriority(os.PRIO_PROCESS, child.pid, 19)
                if self._finishing.is_set() or self._is_closed:
                    child.kill()
            try:
                # The last round leaves the loggers some of its time.
                output, said = child.communicate(
                    None, CLOSING_SECONDS * 0.75 if is_last else ROUND_SECONDS
                )
            except subprocess.TimeoutExpired:
                child.kill()
                output, said = child.communicate()[0], "it took too long"
        self._child = None
        # What follows the last line break was cut off.
        yield from (Figures(**json.loads(line)) for line in output.split("\n")[:-1])
        was_stopped = self._is_closed or (self._finishing.is_set() and not is_last)
        if child.returncode and not was_stopped:
            raise RuntimeError((said.strip() or f"status {child.returncode}").splitlines()[-1])

    def _to_each(self, loggers: Iterable[Logger], call: Callable[[Logger], None]) -> None:
        for logger in loggers:
            with self._guarded(f"Logging to {logger.name}"):
                if logger.is_open:
                    call(logger)

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        """Not even `strict` raises a logger's failure, as nothing is missing from the store."""
        try:
            yield
        except Exception as error:
            if error is self._errors.from_signal_handler:
                raise
            self._warn(f"{what} failed: {str(error)[:300].rstrip('.')}", once=what)

    def _warn(self, problem: str, once: str | None = None) -> None:
        message = f"{problem}. The store is not affected, and `numscope report` has the figures."
        self._errors.notice("logger_error", message, once=once or problem)
