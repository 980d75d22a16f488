"""`GET /api/views/…`: the data of each view of the dashboard, and whether it has changed."""

import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from numscope.api.analyses import request_type
from numscope.api.answers import answer
from numscope.api.jobs import Jobs
from numscope.store.live_status import LiveStatus
from numscope.store.read.store import Store
from numscope.web.views import VIEWS, View

MAX_RUNS = 2000
# Ranks beat far more often than this.
LIVE_SECONDS = 120


@dataclass(frozen=True)
class Status:
    run: str
    # The latest, newest first.
    runs: tuple[str, ...]
    live: bool
    # The server's clock, in seconds since 1970.
    now: float
    # For each view that was asked about, a digest that changes with its data.
    versions: dict[str, str]
    # Segments, while a summary of this run is being built, and else 0.
    done: int
    total: int


def view_router(store: Store, jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/api/views")
    for view in VIEWS.values():
        _add_route(router, view, store, jobs)
    names: Any = Literal[*VIEWS]

    @router.get("/status", response_model=Status)
    def status(
        run: str | None = None,
        tensor: Annotated[int | None, Query(description="Without `run`: this one's run")] = None,
        views: Annotated[list[names], Query(max_length=len(VIEWS))] = [],  # noqa: B006
        other_run: str | None = None,
    ) -> Response:
        """The runs, and whether one is live and has changed. It reads only the names of files."""
        found = store._run(store._find(tensor)[1]["run"] if run is None and tensor else run)
        beats, now = LiveStatus(store._files, found.run).heartbeats(), time.time()
        busy = (j for j in jobs.all() if j.state == "running" and j.arguments["run"] == found.run)
        done, total = next((job.progress for job in busy if job.progress[1]), (0, 0))
        return answer(
            Status(
                run=found.run,
                runs=tuple(own.run for own in reversed(store._runs()[-MAX_RUNS:])),
                live=any(b.state == "running" and now - b.time < LIVE_SECONDS for b in beats),
                now=now,
                versions={v: _version(store, VIEWS[v], found.run, other_run) for v in views},
                done=done,
                total=total,
            )
        )

    return router


def _add_route(router: APIRouter, view: View, store: Store, jobs: Jobs) -> None:
    query = request_type(view, in_url=True)

    def prepared(flat: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
        arguments = view.arguments(flat)
        arguments["run"] = run = store._run(arguments.get("run")).run
        version = _version(store, view, run, arguments.get("other_run"))
        return arguments, (view.name, repr(sorted(arguments.items())), version)

    async def get(request: Request, options: Annotated[query, Query()]) -> Response:  # type: ignore[valid-type]
        arguments, key = await run_in_threadpool(prepared, dict(options))
        return (await jobs.awaited(jobs.start(view, arguments, key), request)).whole()

    name = f"view_{view.function.__name__}"
    router.get(f"/{view.name}", name=name, response_model=view.result, description=view.summary)(
        get
    )


def _version(store: Store, view: View, run: str, other_run: str | None) -> str:
    names = [run] if other_run is None else [run, other_run]
    return "".join(view.version(store, store._run(name)) for name in names)
