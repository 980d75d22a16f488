"""Runs tasks on a Dask cluster. Whatever stops the work there becomes an error in bounded time."""

import asyncio
import collections
import concurrent.futures
import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from typing import Any

from numscope.errors import InputError, NumscopeError
from numscope.source import code_digest
from numscope.store.filesystem.checksums import DamageError

Task = Callable[[], bytes]

CONNECT_SECONDS = 10
# How long a scheduler may be silent, or have no worker that works.
STALL_SECONDS = 60
POLL_SECONDS = 0.25
_LOST = "The Dask scheduler was lost. Start it again: what has been done so far is cached."
_OTHER_VERSION = (
    "{} has another version of numscope, or none. Install the same everywhere, then restart the "
    "scheduler, the workers and this program."
)


class ClusterError(NumscopeError):
    """A Dask cluster that cannot be reached, or cannot do the work."""


@contextlib.contextmanager
def connected(scheduler: str) -> Iterator[Any]:
    """Connect a `distributed.Client`, and close it at the end of the block."""
    from distributed import Client
    from distributed.comm.addressing import get_address_host_port

    class BoundedClient(Client):
        def start(self, **options: Any) -> None:
            # `timeout` leaves out the handshake, which a frozen scheduler never answers.
            super().start(callback_timeout=2 * CONNECT_SECONDS, **options)

    try:
        if not 0 < get_address_host_port(scheduler, strict=False)[1] < 2**16:
            raise ValueError(scheduler)
    except (ValueError, NotImplementedError):
        raise InputError(
            f"A scheduler's address is such as tcp://host:8786, not {scheduler[:200]!r}."
        ) from None
    try:
        client = BoundedClient(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, RuntimeError, TypeError) as error:
        raise ClusterError(
            f"No Dask scheduler answers at {scheduler} ({str(error) or 'timed out'}). Start one "
            "with `dask scheduler`, or leave out --scheduler to work on this machine."
        ) from None
    try:
        yield client
    finally:
        # A frozen scheduler does not answer this either, which must not hide the first error.
        with contextlib.suppress(TimeoutError):
            client.close(CONNECT_SECONDS)


def results(
    client: Any, tasks: Sequence[Task], ahead: int, check_in: Callable[[], None]
) -> Generator[bytes, None, None]:
    """Yield the tasks' results in order, with `ahead` tasks for each thread handed out early.

    `check_in` is called during every wait, and may raise to stop it.
    """
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    if not tasks:
        return
    queue, waiting = _Queue(client, check_in), collections.deque(tasks)
    try:
        queue.check_scheduler()
        while waiting or queue.submitted:
            if waiting and len(queue.submitted) < (room := ahead * max(2, queue.threads)):
                queue.submit([waiting.popleft() for _ in range(min(len(waiting), room))])
            yield queue.next_result()
    except KilledWorker as error:
        raise ClusterError(
            "One segment killed worker after worker. Give the workers more memory."
        ) from error
    except (concurrent.futures.CancelledError, CommClosedError) as error:
        raise ClusterError(_LOST) from error
    finally:
        # Dask forgets the tasks that nobody waits for.
        for future, _ in queue.submitted:
            future.release()


class _Queue:
    """The tasks that the cluster has been given, in order."""

    def __init__(self, client: Any, check_in: Callable[[], None]) -> None:
        self._client, self._check_in, self._version = client, check_in, code_digest()
        self.submitted: collections.deque[tuple[Any, Task]] = collections.deque()
        self.threads = 0

    def check_scheduler(self) -> None:
        def has_numscope() -> bool:  # Nested for the reason given in `_map`.
            import importlib.util

            return importlib.util.find_spec("numscope") is not None

        if not self._answer(lambda: self._client.run_on_scheduler(has_numscope)):
            raise ClusterError(_OTHER_VERSION.format("The scheduler"))

    def submit(self, tasks: list[Task]) -> None:
        self.submitted += zip(self._map(tasks), tasks, strict=True)
        self._workers()

    def next_result(self) -> bytes:
        last_work = time.monotonic()
        while True:
            future, task = self.submitted[0]
            try:
                # A result is lost with its worker, and worked out again, so even this may wait.
                result = future.result(STALL_SECONDS if future.done() else POLL_SECONDS)
                break
            except ImportError as error:
                raise ClusterError(
                    f"A worker cannot load what numscope needs ({error}). Install the same "
                    "packages everywhere, and restart the workers."
                ) from error
            except OSError as error:
                if future.status == "error":
                    raise _worker_cannot_read(task, error) from error
                if not isinstance(error, TimeoutError):
                    raise ClusterError(_LOST) from error
            self._check_in()
            workers = self._workers()
            stalled = [address for address, worker in workers.items() if _is_stalled(worker)]
            if len(stalled) < len(workers):
                last_work = time.monotonic()
                if stalled and self.threads:
                    self._move_tasks_from(stalled)
            elif time.monotonic() - last_work > STALL_SECONDS:
                raise self._no_worker(workers)
        if result is None:
            raise ClusterError(_OTHER_VERSION.format("A worker"))
        self.submitted.popleft()[0].release()
        return result

    def _map(self, tasks: list[Task]) -> list[Any]:
        from distributed.protocol.pickle import dumps

        # A worker that cannot unpickle a task exits. A nested function is sent by value, so any
        # worker can run it, and the task inside is unpickled only by the right version.
        def run_task(pickled: bytes, version: str) -> bytes | None:
            import pickle

            try:
                from numscope.source import code_digest
            except ImportError:
                return None
            if code_digest() != version:
                return None
            from numscope.analysis.engine.tasks.cluster import call_on_worker

            result = call_on_worker(pickle.loads(pickled))
            # The task may have loaded more modules.
            return result if code_digest() == version else None

        pickled = [dumps(task) for task in tasks]
        return self._client.map(run_task, pickled, version=self._version, pure=False)

    def _workers(self) -> dict[str, Any]:
        """Ask the scheduler about each worker, by its address, and update `threads`."""
        workers = self._answer(lambda: self._client.scheduler.identity())["workers"]
        self.threads = sum(w["nthreads"] for w in workers.values() if w["status"] == "running")
        return workers

    def _move_tasks_from(self, workers: list[str]) -> None:
        """Submit these workers' tasks again, as Dask leaves a paused worker the tasks it has."""
        held = self._answer(lambda: self._client.scheduler.processing(workers=workers))
        keys = {key for own in held.values() for key in own}
        for index, (future, task) in enumerate(list(self.submitted)):
            if future.key in keys:
                self.submitted[index] = self._map([task])[0], task
                future.release()

    def _answer(self, ask: Callable[[], Awaitable[Any]]) -> Any:
        """Wait for the scheduler's answer. The client's methods would hang on a frozen one."""

        async def asked() -> Any:
            return await ask()

        if self._client.status != "running":
            raise ClusterError(_LOST)
        deadline = time.monotonic() + STALL_SECONDS
        answer = asyncio.run_coroutine_threadsafe(asked(), self._client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([answer], POLL_SECONDS).done:
                self._check_in()
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"The Dask scheduler has not answered for {STALL_SECONDS} s. Restart it: "
                        "what has been done so far is cached."
                    )
        finally:
            answer.cancel()
        try:
            return answer.result()
        # A closing client drops its scheduler.
        except (OSError, RuntimeError, AttributeError) as error:
            raise ClusterError(_LOST) from error

    def _no_worker(self, workers: dict[str, Any]) -> ClusterError:
        if any(worker["status"] == "paused" for worker in workers.values()):
            return ClusterError(
                f"Every worker has been paused for {STALL_SECONDS} s, as Dask pauses one that "
                "nears its memory limit. Restart the workers with a larger --memory-limit."
            )
        return ClusterError(
            f"The scheduler has had no worker for {STALL_SECONDS} s. Start one with "
            f"`dask worker {self._client.scheduler.address}`."
        )


def _is_stalled(worker: dict[str, Any]) -> bool:
    """Whether a worker is paused, with no task left to finish that might free its memory."""
    executing = worker["metrics"].get("task_counts", {}).get("executing")
    return worker["status"] != "running" and not executing


def _worker_cannot_read(task: Task, error: OSError) -> ClusterError:
    """Runs the task here, which raises if the store is at fault and not the worker's view of it."""
    task()
    cause = error.cause if isinstance(error, DamageError) else str(error)
    return ClusterError(
        f"A worker cannot see a file that this machine can read, so the store is intact. On the "
        f"worker: {cause.rstrip('.')}. Its mount or copy of the store may lag: try again, or "
        "mount the store anew there."
    )


def call_on_worker(task: Task) -> bytes:
    _keep_small_buffers()
    return task()


@functools.cache
def _keep_small_buffers() -> None:
    """Raise glibc's thresholds for giving memory back, on a worker.

    Dask's nanny has glibc return every freed buffer of 64 KB, and Blosc takes some for each chunk.
    The page faults would cost more than the decoding.
    """
    if "MALLOC_TRIM_THRESHOLD_" in os.environ:
        with contextlib.suppress(OSError, AttributeError, TypeError):
            mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
            mallopt(trim_threshold, 2**25)
            mallopt(mmap_threshold, 2**24)
