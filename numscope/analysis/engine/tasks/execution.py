"""Runs tasks on Dask, and hands their results back in the order in which they were given."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from numscope.analysis.engine.tasks import cluster
from numscope.analysis.engine.tasks.cluster import Task

# Told how many tasks are done and how many there are. It may raise, to stop the analysis.
Progress = Callable[[int, int], None]

# Results wait in memory for their turn, so only so many tasks a thread are handed out ahead.
AHEAD = 8
# Each thread may hold a few copies of a raw tensor.
MAX_LOCAL_THREADS = 8


class _Execution:
    def __init__(self, client: Any = None, progress: Progress | None = None) -> None:
        self.client, self._progress, self._done, self._total = client, progress, 0, 0

    def advance(self, done: int = 0, total: int = 0) -> None:
        self._done, self._total = self._done + done, self._total + total
        if self._progress:
            self._progress(self._done, self._total)


_current: contextvars.ContextVar[_Execution] = contextvars.ContextVar("numscope_analysis")


@contextlib.contextmanager
def running(scheduler: str | None = None, progress: Progress | None = None) -> Iterator[None]:
    """Set the scheduler and the progress callback of the analyses that run in this block."""
    with contextlib.nullcontext() if scheduler is None else cluster.connected(scheduler) as client:
        token = _current.set(_Execution(client, progress))
        try:
            yield
        finally:
            _current.reset(token)


def check_in(done: int = 0, total: int = 0) -> None:
    """Report progress, which gives the callback a chance to stop the analysis."""
    _current.get(_Execution()).advance(done, total)


def results(tasks: Sequence[Task]) -> Generator[bytes, None, None]:
    run = _current.get(_Execution())
    run.advance(total=len(tasks))
    client = run.client or _open_client()
    yield from _on_cluster(client, tasks, run) if client else _on_this_machine(tasks, run)


def _open_client() -> Any:
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler

    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "scheduler_info") else None


def _on_this_machine(tasks: Sequence[Task], run: _Execution) -> Iterator[bytes]:
    if len(tasks) == 1:  # As for one tensor, which takes less time than Dask takes to load.
        result = tasks[0]()
        run.advance(done=1)
        yield result
        return
    import dask
    from dask.system import CPU_COUNT

    threads = dask.config.get("num_workers", None) or min(CPU_COUNT, MAX_LOCAL_THREADS)
    # Not dask.callbacks, whose registry all threads share.
    callbacks = [(None, None, None, lambda *_: run.advance(done=1), None)]
    for start in range(0, len(tasks), AHEAD * threads):
        wave = [dask.delayed(task, pure=False)() for task in tasks[start : start + AHEAD * threads]]
        yield from dask.compute(*wave, num_workers=threads, callbacks=callbacks)


def _on_cluster(client: Any, tasks: Sequence[Task], run: _Execution) -> Iterator[bytes]:
    with contextlib.closing(cluster.results(client, tasks, AHEAD, run.advance)) as computed:
        for result in computed:
            run.advance(done=1)
            yield result
