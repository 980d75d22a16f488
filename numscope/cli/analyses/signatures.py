"""Runs analyses with the scheduler and the progress line of the command line."""

import contextlib
import time
from collections.abc import Callable, Iterator

from numscope.analysis.engine.tasks.execution import running
from numscope.analysis.registry import Analysis
from numscope.cli.options import add_flags
from numscope.cli.progress import reporting

# An analysis that is over by then shows no progress.
QUIET_SECONDS = 2


def with_options(command: Callable[..., None], analysis: Analysis) -> Callable[..., None]:
    return add_flags(command, analysis.options)  # TRANSITIONAL


@contextlib.contextmanager
def working(scheduler: str | None) -> Iterator[None]:
    started, shown = time.monotonic(), (0, 0)

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if shown != (done, total) and time.monotonic() - started > QUIET_SECONDS:
            shown = done, total
            report("Segments", done, total)

    with reporting() as report, running(scheduler, progress):
        yield
