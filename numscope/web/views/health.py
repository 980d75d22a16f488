"""Gradient norms, zeros, the vocabulary's rows, throughput, and the ranks' heartbeats."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from numscope.analysis.engine.completeness import completeness
from numscope.analysis.engine.filters import Filter
from numscope.config.options import RunName
from numscope.schema.live import Heartbeat
from numscope.schema.records import Run
from numscope.store.live_status import LiveStatus
from numscope.store.read.store import Store
from numscope.store.sql.views import query_rows
from numscope.web.views.alerts import Mark, marks_of
from numscope.web.views.curves import MAX_NAMES, Curve, curve_of, series_of
from numscope.web.views.grids import Grid, grid_of, shortened
from numscope.web.views.metrics import metric_named
from numscope.web.views.selection import condition
from numscope.web.views.timeline import steps_grid
from numscope.web.views.versions import remembered

CELLS = 2**13
MAX_HEARTBEATS, MAX_VOCABULARIES, VOCABULARY_BINS, TOP_ROWS = 1024, 4, 512, 8
# Shown first, in this order.
_FIRST = ("loss", "grad_norm", "tokens_per_second", "tflops", "step_time", "lr", "loss_scale")


@dataclass(frozen=True)
class Vocabulary:
    """The gradient norms of an embedding's or a head's rows, on one step."""

    name: str
    step: int
    rows: int
    zero_rows: int
    # Of the others.
    median: float | None
    largest: tuple[tuple[int, float], ...]
    # The largest of each `stride` rows.
    stride: int
    norms: tuple[float, ...]


@dataclass(frozen=True)
class Gradients:
    model_norm: Curve | None
    norms: Grid
    update_ratios: Grid
    vocabularies: tuple[Vocabulary, ...]


@dataclass(frozen=True)
class HealthPage:
    run: str
    # What was lost, so that the curves lack it.
    notes: tuple[str, ...]
    # Means over ranks.
    scalars: tuple[Curve, ...]
    gradients: Gradients
    # The percentage of zeros in each parameter's gradient.
    zeros: Grid
    events: tuple[Mark, ...]
    # Of too many, those that failed or have been silent the longest.
    heartbeats: tuple[Heartbeat, ...]
    ranks: int


def health(store: Store, run: RunName = None, *, where: Filter | None = None) -> HealthPage:
    """Scalars, gradients by layer and step, the vocabulary's rows, events and heartbeats."""
    found, where = store._run(run), where or Filter()
    gradients = dataclasses.replace(where, roles=["param_grad"])
    metric = metric_named(store, found, "zeros_pct")
    zeros, _ = steps_grid(store, found, gradients, metric, None, not where.modules, CELLS)
    beats = LiveStatus(store._files, found.run).heartbeats()
    beats.sort(key=lambda beat: (beat.state != "failed", beat.state != "running", beat.time))
    return HealthPage(
        run=found.run,
        notes=completeness(store, found, where).doubts,
        scalars=_scalars(store, found, dataclasses.replace(where, modules=None)),
        gradients=_gradients(store, found, where),
        zeros=zeros,
        events=marks_of(store, found, where),
        heartbeats=tuple(sorted(beats[:MAX_HEARTBEATS], key=lambda beat: beat.rank)),
        ranks=found.world_size,
    )


@remembered("scalars")
def _scalars(store: Store, run: Run, where: Filter) -> tuple[Curve, ...]:
    series = series_of(store, run, where)
    names = [*(name for name in _FIRST if name in series), *sorted(series.keys() - {*_FIRST})]
    return tuple(curve_of(name, series[name]) for name in names[:MAX_NAMES])


@remembered("gradients")
def _gradients(store: Store, run: Run, where: Filter) -> Gradients:
    steps = condition(where, "steps")
    query = functools.partial(query_rows, _merged(store, run, steps))
    # A block's norm is that of all its parameters, not the largest of theirs.
    blocks = "level = 'layer' OR level = 'parameter' AND layer IS NULL"
    level = "level = 'parameter'" if where.modules or where.exclude else blocks
    rows = f"({level}) AND {condition(where, 'modules', 'exclude')}"

    def grid(value: str) -> Grid:
        source = f"""
            SELECT coalesce(name, 'block.' || layer) AS label, step AS x, {value} AS value,
                value AS badness, NOT isfinite(value) AS broken, NULL::BIGINT AS tensor_id,
                0 AS execution_order
            FROM result WHERE {rows} AND value IS NOT NULL
        """
        return grid_of(query, source, most_cells=CELLS)[0]

    whole = query(
        "SELECT step, grad_norm FROM result WHERE level = 'model' AND grad_norm IS NOT NULL "
        "ORDER BY step"
    )
    series = whole["step"].to_numpy(), whole["grad_norm"].to_numpy()
    return Gradients(
        curve_of("grad_norm", series) if len(whole) else None,
        grid("grad_norm"),
        grid("update_ratio"),
        _vocabularies(store, run, steps),
    )


@remembered("gradients", most=2)
def _merged(store: Store, run: Run, steps: str) -> pa.Table:
    """Merging the ranks is most of this view's time, and no filter on layers changes it."""
    columns = "step, level, name, module, layer, grad_norm, update_ratio"
    return store._sql(f"SELECT {columns} FROM merged_gradients WHERE {steps}", None, [run])


@remembered("gradients")
def _vocabularies(store: Store, run: Run, steps: str) -> tuple[Vocabulary, ...]:
    last = f"SELECT max(step) FROM gradients WHERE first_row IS NOT NULL AND {steps}"
    if (step := store._sql(last, None, [run])[0][0].as_py()) is None:
        return ()
    query = f"""SELECT name, list(grad_norm ORDER BY token) AS norms FROM vocabulary_gradients
        WHERE step = ? GROUP BY name ORDER BY name LIMIT {MAX_VOCABULARIES}"""
    found = store._sql(query, [step], [run])
    return tuple(
        _vocabulary(name, step, norms.values.to_numpy())
        for name, norms in zip(found["name"].to_pylist(), found["norms"], strict=True)
    )


def _vocabulary(name: str, step: int, norms: np.ndarray) -> Vocabulary:
    stride, live = -(-len(norms) // VOCABULARY_BINS), norms[norms > 0]
    top = np.argsort(-np.nan_to_num(norms, nan=np.inf), kind="stable")[:TOP_ROWS].tolist()
    binned = np.maximum.reduceat(norms, np.arange(0, len(norms), stride))
    return Vocabulary(
        name=name,
        step=step,
        rows=len(norms),
        zero_rows=int((norms == 0).sum()),
        median=float(np.median(live)) if len(live) else None,
        largest=tuple((row, float(norms[row])) for row in top),
        stride=stride,
        norms=tuple(map(shortened, binned)),
    )
