"""What the filter bar offers, and what every page should warn of."""

import json
from dataclasses import dataclass

from numscope.analysis.engine.schemes import captured_recipes
from numscope.config.options import RunName
from numscope.store import layout
from numscope.store.read.store import Store
from numscope.web.views.alerts import Origin, origin_of
from numscope.web.views.selection import outline_of


@dataclass(frozen=True)
class Overview:
    run: str
    captured_steps: int
    first_step: int | None
    last_step: int | None
    ranks: tuple[int, ...]
    micro_batches: tuple[int, ...]
    attempts: int
    roles: tuple[str, ...]
    recipes: tuple[str, ...]
    watched: bool
    has_raw: bool
    has_experts: bool
    # Whether it has sensitivity scores.
    scored: bool
    alerts: int
    first_nonfinite: Origin | None


def overview(store: Store, run: RunName = None) -> Overview:
    """A run's steps, ranks, roles and recipes, and its first NaN or inf."""
    found = store._run(run)
    outline = outline_of(store, found)
    query = """SELECT count(DISTINCT (attempt, step, kind)) FILTER (alert) AS alerts,
        coalesce(max(attempt), 0) AS attempt FROM events"""
    [events] = store._sql(query, None, [found]).to_pylist()
    return Overview(
        run=found.run,
        captured_steps=len(outline.attempts),
        first_step=min(outline.attempts, default=None),
        last_step=max(outline.attempts, default=None),
        ranks=outline.ranks,
        micro_batches=outline.micro_batches,
        attempts=1 + max([events["attempt"], *outline.attempts.values()]),
        roles=outline.roles,
        recipes=tuple(captured_recipes(found)),
        watched=bool(json.loads(found.config).get("watch")),
        has_raw=outline.has_raw,
        has_experts=outline.has_experts,
        scored=bool(layout.committed(store._files, layout.run_folder(found.run), "sensitivity")),
        alerts=events["alerts"],
        first_nonfinite=origin_of(store, found),
    )
