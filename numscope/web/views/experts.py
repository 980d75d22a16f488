"""The experts of each layer side by side, on one step."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from numscope.analysis.engine.filters import Filter
from numscope.config.options import RunName
from numscope.errors import NotFoundError
from numscope.store.read.store import Store
from numscope.web.views.grids import Grid, grid_of
from numscope.web.views.metrics import (
    Metric,
    MetricName,
    RecipeName,
    measured,
    metric_named,
    metrics_of,
    recipe_named,
)
from numscope.web.views.selection import Selection, kept_sql

# One for each product of a layer's experts, whether they are modules or slices of a weight.
_LABEL = r"""regexp_replace(
    CASE WHEN name IS NULL THEN module WHEN starts_with(name, module) THEN name
        ELSE module || '.' || name END,
    '(expert[^.]*\.)\d+', '\1*', 'i'
)"""
_SIZE: dict[str, Any] = {"most_columns": 512, "most_cells": 2**14}


@dataclass(frozen=True)
class ExpertsPage:
    run: str
    notes: tuple[str, ...]
    step: int
    roles: tuple[str, ...]
    metric: Metric
    recipe: str | None
    metrics: tuple[Metric, ...]
    # Columns are experts. Tokens add up over ranks and micro-batches.
    tokens: Grid
    grid: Grid


def experts(
    store: Store,
    run: RunName = None,
    *,
    metric: MetricName = "amax",
    recipe: RecipeName = None,
    where: Filter | None = None,
) -> ExpertsPage:
    """The tokens of each expert, and the worst of a metric, on the last step that is covered."""
    found, where = store._run(run), where or Filter()
    selection = Selection(store, found, where)
    if not selection.outline.has_experts:
        raise NotFoundError(
            f"Run {found.run!r} has no experts. They appear here when a mixture of experts is "
            "captured, with nothing to set."
        )
    if (step := selection.last_step("expert IS NOT NULL")) is None:
        raise selection.nothing("expert")
    chosen, roles = metric_named(store, found, metric), tuple(where.roles or ["input"])
    recipe = recipe_named(found, recipe) if chosen.table == "format_errors" else None
    one_step = Selection(store, found, dataclasses.replace(where, steps=step, roles=roles))
    rows, parameters = measured(chosen, recipe, kept_sql(store, found))
    source = f"SELECT *, {_LABEL} AS label, expert AS x FROM ({rows}) WHERE expert IS NOT NULL"
    tokens = f"""
        SELECT {_LABEL} AS label, expert AS x, sum(tokens)::BIGINT AS value, value AS badness,
            false AS broken, min(tensor_id) AS tensor_id, 0 AS execution_order
        FROM chosen WHERE expert IS NOT NULL GROUP BY label, x, role
    """
    notes = ("Ranks that number their own experts from 0 are pooled. Choose a rank to part them.",)
    return ExpertsPage(
        run=found.run,
        notes=notes if len(selection.outline.ranks) > 1 and not where.ranks else (),
        step=step,
        roles=roles,
        metric=chosen,
        recipe=recipe,
        metrics=metrics_of(store, found),
        tokens=grid_of(one_step.table, tokens, **_SIZE)[0],
        grid=grid_of(one_step.table, source, parameters, **_SIZE)[0],
    )
