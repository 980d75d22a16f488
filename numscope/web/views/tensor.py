"""One tensor: its histogram, the ranges of recipes, its best scale, and its past."""

import bisect
from dataclasses import dataclass
from typing import Annotated, Any

from numscope.analysis.distributions.tensor_view import (
    Histogram,
    Range,
    TensorView,
    histogram_of,
    tensor_view,
)
from numscope.analysis.engine import fingerprints
from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.schemes import MAX_MANTISSA_BITS, scheme_of
from numscope.analysis.monitoring.health import lead_up_to
from numscope.analysis.precision.overflow import Overflow, overflow
from numscope.analysis.precision.scaling import Sweep, scaling
from numscope.config.options import Option, RunName
from numscope.errors import InputError
from numscope.formats import casts_for_role
from numscope.formats.elements import FLOAT_FORMATS
from numscope.schema.records import Event, Run, Watched
from numscope.store.read.store import Store
from numscope.web.views import alerts
from numscope.web.views.metrics import RecipeName, recipe_named
from numscope.web.views.selection import Selection, condition
from numscope.web.views.subject import (
    SITE,
    Like,
    ModuleName,
    Neighbours,
    TensorId,
    choose,
    lineage_of,
    neighbours_of,
    same_as,
)

# Each is one fingerprint to read.
MAX_HISTORY = 32
ELEMENTS = tuple(name for name in FLOAT_FORMATS if name != "bf16")


@dataclass(frozen=True)
class Earlier:
    """Of a stretch of steps: the first with a NaN or an inf, or else the largest magnitude."""

    tensor_id: int
    step: int
    histogram: Histogram
    non_finite: int


@dataclass(frozen=True)
class Scales:
    element: str
    # What it holds without a scale.
    range: Range
    sweep: Sweep | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class TensorPage:
    run: str
    # How the tensor stands to the event.
    event: Event | None
    relation: str | None
    # From the flight recorder.
    lead_up: tuple[Watched, ...]
    recipe: str | None
    elements: tuple[str, ...]
    # These are None or empty if an event has no tensor.
    view: TensorView | None = None
    neighbours: Neighbours | None = None
    scales: Scales | None = None
    history: tuple[Earlier, ...] = ()
    # The recipe's errors, if capture did not measure them and the store can.
    afterwards: tuple[Overflow, ...] = ()


def tensor(
    store: Store,
    run: RunName = None,
    *,
    tensor: TensorId = None,
    like: Like = None,
    module: ModuleName = None,
    alert: Annotated[str | None, Option("The first bad tensor of this event, by its key")] = None,
    recipe: RecipeName = None,
    element: Annotated[str | None, Option("The format to sweep. Default: the recipe's")] = None,
    where: Filter | None = None,
) -> TensorPage:
    """A tensor's histogram, errors, sweep of scales, and histogram on other steps."""
    found = store._run(run)
    selection, event, relation = Selection(store, found, where), None, None
    if alert is not None:
        event = alerts.event_named(store, found, alert)
        tensor, relation = alerts.tensor_of(store, found, event)
    lead_up = lead_up_to(store, found, event) if event else ()
    about = found.run, event, relation, lead_up, (recipe := recipe_named(found, recipe)), ELEMENTS
    if event and tensor is None:
        return TensorPage(*about)
    if not (row := choose(selection, tensor, like, module)):
        raise selection.nothing()
    view = tensor_view(store, row["tensor_id"])
    scales = _scales(store, view, element or _element_of(found, view, recipe))
    neighbours, history = neighbours_of(selection, row), _history(selection, row)
    return TensorPage(*about, view, neighbours, scales, history, _afterwards(store, view, recipe))


def _element_of(run: Run, view: TensorView, recipe: str | None) -> str:
    for use in casts_for_role(view.tensor["role"], (scheme_of(run, recipe),)) if recipe else ():
        grid = use.recipe.grid
        coarse = grid.mantissa_bits > MAX_MANTISSA_BITS and "16" not in view.tensor["dtype"]
        if grid.name in ELEMENTS and not coarse:
            return grid.name
    return "e4m3"


def _afterwards(store: Store, view: TensorView, recipe: str | None) -> tuple[Overflow, ...]:
    if recipe is None or any(error["recipe"] == recipe for error in view.errors):
        return ()
    where = Filter(tensor_ids=view.tensor["tensor_id"])
    try:
        return overflow(store, view.tensor["run"], recipes=[recipe], where=where).rows
    except InputError:
        return ()


def _scales(store: Store, view: TensorView, element: str) -> Scales:
    if (grid := FLOAT_FORMATS.get(element := element.lower())) is None or element not in ELEMENTS:
        raise InputError(f"element is one of {', '.join(ELEMENTS)}, not {element[:80]!r}.")
    held, where = Range.of(element, grid), Filter(tensor_ids=view.tensor["tensor_id"])
    try:
        found = scaling(store, view.tensor["run"], element=element, where=where)
    except InputError as error:
        return Scales(element, held, None, (str(error),))
    none = ("No scale can help: it has no finite value but zero, or a GradScaler threw it away.",)
    return Scales(element, held, next(iter(found.rows), None), found.notes if found.rows else none)


def _history(selection: Selection, row: dict[str, Any]) -> tuple[Earlier, ...]:
    store, run = selection.store, selection.run
    same, parameters = same_as(row, *SITE, "rank", "micro_batch")
    # One step is chosen to look at its tensor, not to hide the others.
    steps = condition(selection.where, "steps") if len(selection.steps) > 1 else "true"
    query = f"""
        FROM (
            SELECT tensor_id, step, amax, nans + infs AS non_finite,
                ntile({MAX_HISTORY}) OVER (ORDER BY step) AS stretch
            FROM (
                FROM tensors WHERE {same} AND {steps} AND {lineage_of(row)}
                QUALIFY 1 = row_number() OVER (PARTITION BY step ORDER BY tensor_id)
            )
        )
        QUALIFY 1 = row_number() OVER (
            PARTITION BY stretch ORDER BY non_finite = 0, if(non_finite > 0, step, 0), amax DESC
        )
        ORDER BY step
    """
    chosen = store._sql(query, parameters, [run]).to_pylist()
    segments, found = store._segments(run), []
    for own in chosen:
        number = own["tensor_id"]
        segment = segments[bisect.bisect(segments, number, key=lambda s: s.name.first_id) - 1]
        stored = segment.rows(fingerprints.COLUMNS).slice(number - segment.name.first_id, 1)
        histogram = histogram_of(segment.fingerprints(stored.to_pylist())[0])
        found.append(Earlier(number, own["step"], histogram, own["non_finite"]))
    return tuple(found)
