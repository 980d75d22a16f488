"""A run's loss, and its gap to another's."""

import re
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from numscope.analysis.engine.filters import Filter
from numscope.config.options import Option, RunName
from numscope.store.read.store import Store
from numscope.web.views.curves import Curve, curve_of, series_of
from numscope.web.views.versions import MAX_OTHER_RUNS

_PLANS = """SELECT run, left(arg_min(message, time), 200) AS message FROM events
    WHERE kind = 'simulation' GROUP BY run"""


@dataclass(frozen=True)
class RunPlan:
    run: str
    # None if it was not simulated.
    plan: str | None


@dataclass(frozen=True)
class LossesPage:
    run: str
    loss: Curve | None
    held_out_loss: float | None
    # Its loss less the other run's, on the steps that both have, and the mean of the last tenth.
    gap: Curve | None
    final_gap: float | None
    # The latest, oldest first.
    runs: tuple[RunPlan, ...]


def losses(
    store: Store,
    run: RunName = None,
    *,
    other_run: Annotated[str | None, Option("The run to take the gap to")] = None,
    where: Filter | None = None,
) -> LossesPage:
    """A run's loss, its gap to another's, and what each run simulated."""
    found, runs = store._run(run), store._runs()[-MAX_OTHER_RUNS:]
    series = series_of(store, found, where, ["loss", "held_out_loss"])
    loss, held_out, gap = series.get("loss"), series.get("held_out_loss"), None
    if other_run is not None and loss:
        other = series_of(store, store._run(other_run), where, ["loss"]).get("loss")
        if other:
            steps, mine, theirs = np.intersect1d(loss[0], other[0], return_indices=True)
            with np.errstate(invalid="ignore"):
                gap = (steps, loss[1][mine] - other[1][theirs]) if len(steps) else None
    plans = {
        row["run"]: re.sub(r"^Training is simulated\. (default: (?=[^;]*$))?", "", row["message"])
        for row in store._sql(_PLANS, None, runs).to_pylist()
    }
    return LossesPage(
        run=found.run,
        loss=loss and curve_of("loss", loss, 500),
        held_out_loss=float(held_out[1][-1]) if held_out else None,
        gap=gap and curve_of("gap", gap, 500),
        final_gap=float(gap[1][-max(1, len(gap[1]) // 10) :].mean()) if gap else None,
        runs=tuple(RunPlan(own.run, plans.get(own.run)) for own in runs),
    )
