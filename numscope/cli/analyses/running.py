"""Runs analyses with the scheduler and the progress line of the command line."""

import contextlib
import time
from collections.abc import Iterator

from numscope.analysis.engine.tasks.execution import running
from numscope.cli.progress import reporting

# An analysis that is over by then shows no progress.
QUIET_SECONDS = 2


@contextlib.contextmanager
def working(scheduler: str | None) -> Iterator[None]:
    """Run this block's analyses on the scheduler, and show their progress if they take long."""
    started, shown = time.monotonic(), (0, 0)

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if shown != (done, total) and time.monotonic() - started > QUIET_SECONDS:
            shown = done, total
            report("Segments", done, total)

    with reporting() as report, running(scheduler, progress):
        yield
