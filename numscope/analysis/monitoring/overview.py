"""What a run holds, for the dashboard's filter bar, and what every page should warn of."""

from dataclasses import dataclass

from numscope.analysis.engine.interface import public_analysis
from numscope.analysis.engine.outline import run_outline
from numscope.analysis.engine.schemes import captured_recipes
from numscope.analysis.engine.scope import Scope
from numscope.analysis.monitoring.events import NonFiniteOrigin, find_origin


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
    first_nonfinite: NonFiniteOrigin | None


@public_analysis
def overview(scope: Scope) -> Overview:
    """A run's steps, ranks, roles and recipes, and its first NaN or inf."""
    run, outline = scope.run, run_outline(scope.run)
    query = """SELECT count(DISTINCT (attempt, step, kind)) FILTER (alert) AS alerts,
        coalesce(max(attempt), 0) AS attempt FROM events"""
    [events] = run.rows(query)
    return Overview(
        run=run.name,
        captured_steps=len(outline.attempts),
        first_step=min(outline.attempts, default=None),
        last_step=max(outline.attempts, default=None),
        ranks=outline.ranks,
        micro_batches=outline.micro_batches,
        attempts=1 + max([events["attempt"], *outline.attempts.values()]),
        roles=outline.roles,
        recipes=tuple(captured_recipes(run)),
        watched=bool(run.config.get("watch")),
        has_raw=outline.has_raw,
        has_experts=outline.has_experts,
        scored=bool(run.part_names("sensitivity")),
        alerts=events["alerts"],
        first_nonfinite=find_origin(run),
    )
