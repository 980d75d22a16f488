"""Analyses that run in the background, with progress, and can be cancelled."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import HTTPException, Request

from numscope.analysis.engine.tasks.execution import running
from numscope.analysis.registry import Analysis
from numscope.api.answers import Pages, http_status, readable
from numscope.errors import NotFoundError, NumscopeError
from numscope.store.read.store import Store

log = logging.getLogger("numscope")

MAX_RUNNING = 2
MAX_WAITING = 64
# The newest finished jobs are kept, within both.
MAX_KEPT = 256
MAX_KEPT_BYTES = 256 * 2**20
HANG_UP_SECONDS = 0.2

State = Literal["queued", "running", "done", "failed", "cancelled"]


@dataclass(frozen=True)
class JobStatus:
    id: str
    analysis: str
    state: State
    # Segments. What was cached is in neither, and `total` may grow while the job runs.
    done: int
    total: int
    error: str | None


class _Cancelled(Exception):
    pass


@dataclass
class Job:
    analysis: Analysis
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: State = "queued"
    progress: tuple[int, int] = (0, 0)
    pages: Pages | None = None
    # A status of HTTP, and the cause.
    failure: tuple[int, str] | None = None
    # Requests that wait for it.
    waiters: int = 0
    future: Future[None] = field(default_factory=Future)

    @property
    def status(self) -> JobStatus:
        error = self.failure[1] if self.failure else None
        return JobStatus(self.id, self.analysis.name, self.state, *self.progress, error)

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    def result(self) -> Pages:
        if self.pages:
            return self.pages
        raise HTTPException(*self.failure or (409, f"The job is {self.state}, and has no result."))


class Jobs:
    """A queue of jobs, which keeps the latest results."""

    def __init__(self, store: Store, scheduler: str | None) -> None:
        self.store, self._scheduler = store, scheduler
        self._jobs: dict[Hashable, Job] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(MAX_RUNNING, "numscope-job")

    def start(self, analysis: Analysis, arguments: dict[str, Any], key: Hashable = None) -> Job:
        """Start a job, or return the one with the same key, unless that failed or was cancelled."""
        with self._lock:
            job = self._jobs.pop(key, None)
            if job is None or job.failure or job.state == "cancelled":
                live = sum(other.is_live for other in self._jobs.values())
                if live >= MAX_RUNNING + MAX_WAITING:
                    message = f"{live} analyses are running or waiting. Try again."
                    raise HTTPException(429, message, {"Retry-After": "1"})
                job = Job(analysis, arguments)
                job.future = self._threads.submit(self._run, job)
            self._jobs[job.id if key is None else key] = job
            return job

    async def awaited(self, job: Job, request: Request) -> Pages:
        """Wait for a job. It is cancelled once all who wait have hung up, as on a new filter."""
        job.waiters += 1
        ended = asyncio.wrap_future(job.future)
        try:
            while not ended.done() and not await request.is_disconnected():
                await asyncio.wait([ended], timeout=HANG_UP_SECONDS)
        finally:
            job.waiters -= 1
            if not job.waiters:
                self.cancel(job)
        return job.result()

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def find(self, job_id: str) -> Job:
        if job := self._jobs.get(job_id):
            return job
        raise NotFoundError(
            f"There is no job {job_id[:40]!r}. Only the latest are kept, until the server stops: "
            "start it again."
        )

    def cancel(self, job: Job) -> None:
        """Cancel a job. Its tasks that have begun run to their end, and no other starts."""
        with self._lock:
            if job.is_live:
                job.state = "cancelled"
                self._forget_oldest()

    def close(self) -> None:
        for job in self.all():
            self.cancel(job)
        self._threads.shutdown()

    def _run(self, job: Job) -> None:
        def progress(done: int, total: int) -> None:
            if not job.is_live:
                raise _Cancelled
            job.progress = done, total

        with self._lock:
            if not job.is_live:
                return
            job.state = "running"
        pages = failure = None
        try:
            with running(self._scheduler, progress):
                result = job.analysis.function(self.store, **job.arguments)
            pages = Pages(result, job.analysis.rows)
        except _Cancelled:
            return
        except NumscopeError as error:
            failure = http_status(error), readable(error)
        except Exception as error:
            log.exception("numscope: the analysis %s failed", job.analysis.name)
            failure = 500, f"The analysis failed with {type(error).__name__}. See the server's log."
        with self._lock:
            if job.is_live:
                job.pages, job.failure, job.state = pages, failure, "done" if pages else "failed"
                self._forget_oldest(job)

    def _forget_oldest(self, spared: Job | None = None) -> None:
        count = size = 0
        for key, job in reversed(list(self._jobs.items())):
            if not job.is_live and job is not spared:
                count, size = count + 1, size + (job.pages.size if job.pages else 0)
                if count >= MAX_KEPT or size > MAX_KEPT_BYTES:
                    del self._jobs[key]
