"""Progress on stderr: bars on a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TaskID

LOG_EVERY_SECONDS = 10


def progress_bars(transient: bool = False) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=Console(stderr=True), transient=transient)


@contextlib.contextmanager
def reporting() -> Iterator[Callable[[str, int, int], None]]:
    """Give a function that reports a stage, how much of it is done, and its total."""
    tasks: dict[str, TaskID] = {}
    bars, logged = progress_bars(transient=True), time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal logged
        if bars.console.is_terminal:
            if stage not in tasks:
                tasks[stage] = bars.add_task(escape(stage), total=total)
            bars.update(tasks[stage], completed=done, total=total)
        elif done == total or time.monotonic() - logged > LOG_EVERY_SECONDS:
            logged = time.monotonic()
            print(f"{stage}: {done:,} of {total:,}", file=sys.stderr)

    with bars if bars.console.is_terminal else contextlib.nullcontext():
        yield report
