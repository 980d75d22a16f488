"""Shows the progress of long work on stderr: a bar on a terminal, and a rare line in a log.

A command or a public function opens `showing`. The code that it calls tells `report` how far it is,
from any thread. A clock runs too, so work that cannot count its parts still shows that it is alive.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from numscope.display.text import columns, line_width, visible, wrapped

Item = TypeVar("Item")
# A function that is given the stage, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]

# Work that is over by then shows nothing.
QUIET_SECONDS = 2.0
# In a log, the pause between two lines doubles from the first figure to the second.
LOG_PAUSES = 5.0, 600.0
_REDRAW_SECONDS, _BAR_WIDTH = 0.2, 20


class _Meter:
    def __init__(self, stage: str, is_shown: bool) -> None:
        self.state, self._stream = (stage, 0, 0), sys.stderr
        self.is_log = is_shown and not _is_terminal(self._stream)
        self._started, self._is_drawn = time.monotonic(), False
        self._ended, self.lock = threading.Event(), threading.RLock()
        self._thread = threading.Thread(target=self._run, name="numscope-progress", daemon=True)
        if is_shown:
            with contextlib.suppress(RuntimeError):  # The process may have no thread left.
                self._thread.start()

    def end(self) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        self.erase()

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write("\r\x1b[K")

    def _run(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            pause, next_pause = QUIET_SECONDS, LOG_PAUSES[0]
            while not self._ended.wait(pause):
                with self.lock:
                    self.log() if self.is_log else self._draw()
                pause = next_pause if self.is_log else _REDRAW_SECONDS
                next_pause = min(2 * next_pause, LOG_PAUSES[1])

    def _count(self, done: int, total: int) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{done:,} of {total:,} " * bool(total) + f"({minutes}:{seconds:02} so far)"

    def log(self) -> None:
        stage, done, total = self.state
        line = f"{stage}{':' * bool(total)} {self._count(done, total)}"
        self._write("\n".join(wrapped(line, 0, 2)) + "\n")

    def _draw(self) -> None:
        stage, done, total = self.state
        filled = min(_BAR_WIDTH, _BAR_WIDTH * done // (total or 1))
        end = f" [{'#' * filled:.<{_BAR_WIDTH}}]" * bool(total) + f" {self._count(done, total)}"
        # A line that wraps could not be drawn over.
        room = min(line_width(), os.get_terminal_size(self._stream.fileno()).columns or 80) - 1
        line = visible(stage)[:room]
        while line and columns(line + end) > room:
            line = line[:-1]
        self._is_drawn = True
        self._write(f"\r{(line + end)[:room]}\x1b[K")

    def _write(self, text: str) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


def _is_terminal(stream: Any) -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return stream.isatty() and os.environ.get("TERM") != "dumb"
    return False


# The first is the one in use. A forked child has no thread to draw it.
_meters: list[_Meter] = []
os.register_at_fork(after_in_child=_meters.clear)


def is_wanted() -> bool:
    """Only a job's first rank shows progress, and NUMSCOPE_PROGRESS=0 turns it off."""
    return os.environ.get("RANK", "0") == "0" and os.environ.get("NUMSCOPE_PROGRESS") != "0"


@contextlib.contextmanager
def showing(stage: str | None) -> Iterator[None]:
    """Show this block's progress if it takes long. Print results after the block, not in it.

    A block inside another joins the outer one. So with None, as in a server, nothing is shown.
    """
    # Not under a lock, which a fork could copy while it is held.
    outer = next(iter(_meters), None)
    meter = outer or _Meter(stage or "", stage is not None and is_wanted())
    if not outer:
        _meters.append(meter)
    before, meter.state = meter.state, (stage or "", 0, 0)
    try:
        yield
    finally:
        meter.state = before
        if not outer:
            with contextlib.suppress(ValueError):
                _meters.remove(meter)
            meter.end()


def report(stage: str | None, done: int = 0, total: int = 0) -> None:
    """Say what is being done, and how much of it. With None, the stage stays as it is."""
    for meter in _meters[:1]:
        meter.state = stage or meter.state[0], done, total


def report_and_log(stage: str, done: int, total: int) -> None:
    """Like `report`, but the end of the stage always gets its line in a log."""
    report(stage, done, total)
    for meter in _meters[:1]:
        if meter.is_log and done == total:
            with meter.lock:
                meter.log()


def counted(stage: str, items: Collection[Item]) -> Iterator[Item]:
    """Go through items, and report how many are done."""
    for done, item in enumerate(items):
        report(stage, done, len(items))
        yield item


@functools.cache
def say_once(sentence: str) -> None:
    """Announce long work that comes in many short pieces."""
    if is_wanted() and sys.stderr:
        with paused(), contextlib.suppress(OSError, ValueError):
            print(sentence, file=sys.stderr, flush=True)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Take the bar off the terminal while this block prints."""
    with contextlib.ExitStack() as stack:
        for meter in _meters[:1]:
            stack.enter_context(meter.lock)
            meter.erase()
        yield
