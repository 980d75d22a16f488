"""One metric by layer and step, beside the loss and the events."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from numscope.analysis.engine.filters import Filter
from numscope.config.options import Option, RunName
from numscope.errors import InputError
from numscope.schema.records import Run
from numscope.store.read.store import Store
from numscope.web.views.alerts import Mark, marks_of
from numscope.web.views.curves import Curve, curve_of, series_of
from numscope.web.views.grids import MAX_CELLS, Grid, grid_of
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
from numscope.web.views.versions import remembered

RowsBy = Annotated[str, Option("A row for each module, or each block", Literal["module", "block"])]


@dataclass(frozen=True)
class TimelinePage:
    run: str
    metric: Metric
    recipe: str | None
    metrics: tuple[Metric, ...]
    grid: Grid
    loss: Curve | None
    events: tuple[Mark, ...]
    # Captured steps are not evenly spaced, and each is given the same width: the nth lies from
    # n to n + 1. These are where the loss's steps and the events lie on that axis.
    captured_steps: int
    loss_at: tuple[float, ...]
    events_at: tuple[float, ...]


def timeline(
    store: Store,
    run: RunName = None,
    *,
    metric: MetricName = "amax",
    recipe: RecipeName = None,
    by: RowsBy = "module",
    where: Filter | None = None,
) -> TimelinePage:
    """The worst of a metric for each layer and step, with the loss and the events."""
    found = store._run(run)
    chosen = metric_named(store, found, metric)
    recipe = recipe_named(found, recipe) if chosen.table == "format_errors" else None
    grid, steps = steps_grid(store, found, where, chosen, recipe, by == "block", MAX_CELLS)
    if not steps:
        selection = Selection(store, found, where)
        if chosen.table == "format_errors" and selection.last_step() is not None:
            raise InputError(
                f"{recipe or 'A recipe'} was not measured at capture on anything that is covered. "
                "This metric needs a recipe that was named at capture, and a role such as input, "
                "weight or grad_output."
            )
        raise selection.nothing()
    loss, events = (
        series_of(store, found, where, ["loss"]).get("loss"),
        marks_of(store, found, where),
    )
    known = [steps[-1], *(event.step for event in events), *(loss[0][-1:] if loss else ())]

    def positions(own: Any) -> np.ndarray:
        # The middle of a column is its step. The last half column holds all that came after.
        edges = [min(steps[0], *known, *(loss[0][:1] if loss else ())) - 1, *steps, max(known) + 1]
        return np.interp(own, edges, [0, *(np.arange(len(steps)) + 0.5), len(steps)])

    curve = loss and curve_of("loss", loss, 600, positions(loss[0]))
    return TimelinePage(
        run=found.run,
        metric=chosen,
        recipe=recipe,
        metrics=metrics_of(store, found),
        grid=grid,
        loss=curve,
        events=events,
        captured_steps=len(steps),
        loss_at=tuple(positions(curve.steps if curve else []).tolist()),
        events_at=tuple(positions([event.step for event in events]).tolist()),
    )


def steps_grid(
    store: Store,
    run: Run,
    where: Filter | None,
    metric: Metric,
    recipe: str | None,
    blocks: bool,
    cells: int,
) -> tuple[Grid, list[int]]:
    return _steps_grid(store, run, where, metric, recipe, blocks, cells, kept_sql(store, run))


@remembered("tensors")
def _steps_grid(
    store: Store,
    run: Run,
    where: Filter | None,
    metric: Metric,
    recipe: str | None,
    blocks: bool,
    cells: int,
    kept: str,
) -> tuple[Grid, list[int]]:
    selection, (rows, parameters) = Selection(store, run, where), measured(metric, recipe, kept)
    source = (
        f"SELECT *, module AS label, step AS x FROM ({rows}) WHERE {selection.without_parameters}"
    )
    return grid_of(selection.table, source, parameters, blocks=blocks, most_cells=cells)
