"""`GET /api/views/…`: the data of each view of the dashboard, and whether it has changed."""

import functools
import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from numscope.analysis.engine.scope import open_tensor_run
from numscope.analysis.engine.versions import data_version
from numscope.api.analyses import waiting_route
from numscope.api.answers import answer
from numscope.api.jobs import Jobs
from numscope.store.read.store import list_runs, open_run
from numscope.web.views import VIEWS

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


def view_router(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/api/views")
    for view in VIEWS.values():
        get = waiting_route(view, jobs, functools.partial(data_version, reads=view.reads))
        about: dict[str, Any] = {"name": f"view_{view.name}", "description": view.summary}
        router.get(f"/{view.name}", response_model=view.result, **about)(get)
    names: Any = Literal[*VIEWS]

    @router.get("/status", response_model=Status)
    def status(
        run: str | None = None,
        tensor: Annotated[int | None, Query(description="Without `run`: this one's run")] = None,
        views: Annotated[list[names], Query(max_length=len(VIEWS))] = [],  # noqa: B006
        other_run: str | None = None,
    ) -> Response:
        """The runs, and whether one is live and has changed. It reads only the names of files."""
        found = open_tensor_run(jobs.store, run, [tensor] if tensor else [])
        both = [found, *([open_run(jobs.store, other_run)] if other_run and views else [])]
        beats, now = found.live_status().heartbeats(), time.time()
        busy = (j for j in jobs.all() if j.state == "running" and j.arguments["run"] == found.name)
        done, total = next((job.progress for job in busy if job.progress[1]), (0, 0))
        return answer(
            Status(
                run=found.name,
                runs=tuple(own.name for own in reversed(list_runs(jobs.store)[-MAX_RUNS:])),
                live=any(b.state == "running" and now - b.time < LIVE_SECONDS for b in beats),
                now=now,
                versions={v: "".join(data_version(r, VIEWS[v].reads) for r in both) for v in views},
                done=done,
                total=total,
            )
        )

    return router
