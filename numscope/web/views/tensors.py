"""The Tensor and Outliers views, which put together several answers about one tensor."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, Any

from numscope import analysis
from numscope.analysis.distributions.outliers import (
    MagnitudeMap,
    Outliers,
    magnitude_map,
    no_raw_tensor,
)
from numscope.analysis.distributions.tensor_view import (
    HistoryEntry,
    Neighbours,
    Range,
    TensorChoice,
    TensorView,
    choose_tensor,
    describe_tensor,
    find_neighbours,
    tensor_history,
)
from numscope.analysis.engine import Filter, Page, Scope, public_analysis, raw
from numscope.analysis.engine.outline import no_match
from numscope.analysis.engine.schemes import (
    MAX_MANTISSA_BITS,
    RecipeName,
    find_scheme,
    shown_recipe,
)
from numscope.analysis.monitoring.events import find_event, nearest_tensor
from numscope.analysis.monitoring.health import lead_up_to
from numscope.analysis.precision.block_loss import BlockLoss
from numscope.analysis.precision.overflow import Overflow
from numscope.analysis.precision.scaling import Sweep
from numscope.config.options import Option
from numscope.errors import InputError
from numscope.formats import casts_for_role
from numscope.formats.elements import FLOAT_FORMATS
from numscope.schema.records import Event, Watched
from numscope.store.read.run import RunReader

BLOCK_MAP_SIDE, PROFILE_SIZE = 80, 1024
ELEMENTS = tuple(name for name in FLOAT_FORMATS if name != "bf16")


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
    # What `watch` kept of the event's tensor.
    lead_up: tuple[Watched, ...]
    recipe: str | None
    elements: tuple[str, ...]
    # These are None or empty if an event has no tensor.
    view: TensorView | None = None
    neighbours: Neighbours | None = None
    scales: Scales | None = None
    history: tuple[HistoryEntry, ...] = ()
    # The recipe's errors, if capture did not measure them and the store can.
    afterwards: tuple[Overflow, ...] = ()


@dataclass(frozen=True)
class OutliersPage(Page):
    tensor: dict[str, Any]
    neighbours: Neighbours
    factor: float
    profiles: Outliers
    magnitudes: MagnitudeMap
    recipe: str
    blocks: tuple[BlockLoss, ...]


@public_analysis
def tensor(
    scope: Scope,
    *,
    choice: TensorChoice,
    alert: Annotated[str | None, Option("The first bad tensor of this event, by its key")] = None,
    recipe: RecipeName = None,
    element: Annotated[str | None, Option("The format to sweep. Default: the recipe's")] = None,
) -> TensorPage:
    """A tensor's histogram, errors, sweep of scales, and histogram on other steps."""
    run, event, relation = scope.run, None, None
    if alert is not None:
        nearest, relation = nearest_tensor(run, event := find_event(run, alert))
        choice = TensorChoice(nearest)
    lead_up, recipe = lead_up_to(run, event) if event else (), shown_recipe(run, recipe)
    about = run.name, event, relation, lead_up, recipe, ELEMENTS
    if event and choice.tensor is None:
        return TensorPage(*about)
    if not (row := choose_tensor(scope, choice)):
        raise no_match(scope)
    view, alone = (
        describe_tensor(run, row["tensor_id"]),
        Scope(run, Filter(tensor_ids=row["tensor_id"])),
    )
    scales = _scales(alone, (element or _default_element(run, view, recipe)).lower())
    afterwards: tuple[Overflow, ...] = ()
    if recipe and all(error["recipe"] != recipe for error in view.errors):
        with contextlib.suppress(InputError):
            afterwards = analysis.overflow.on(alone, recipes=[recipe]).rows
    neighbours, history = find_neighbours(scope, row), tensor_history(scope, row)
    return TensorPage(*about, view, neighbours, scales, history, afterwards)


@public_analysis
def outliers(scope: Scope, *, choice: TensorChoice, recipe: RecipeName = None) -> OutliersPage:
    """Maps of one raw tensor: its channels, its tokens, and a recipe's loss in its blocks."""
    if not (row := choose_tensor(scope, choice, raw.TRUE_VALUES)):
        raise no_raw_tensor(scope, "tensor")
    alone = Scope(scope.run, Filter(tensor_ids=row["tensor_id"]))
    recipe = shown_recipe(scope.run, recipe) or "mxfp4"
    profiles = analysis.outliers.on(alone, size=PROFILE_SIZE)
    notes, blocks = profiles.notes, tuple[BlockLoss, ...]()
    if choice.tensor not in (None, row["tensor_id"]):
        notes += ("The chosen tensor's values were not kept. This is the nearest whose were.",)
    try:
        blocks = analysis.block_loss.on(alone, recipe=recipe, size=BLOCK_MAP_SIDE).rows
    except InputError as error:
        notes += (str(error),)
    return OutliersPage(
        run=scope.run.name,
        notes=notes,
        tensor=row,
        neighbours=find_neighbours(scope, row, raw.TRUE_VALUES),
        factor=profiles.factor,
        profiles=profiles.rows[0],
        magnitudes=magnitude_map(scope.run, row["tensor_id"]),
        recipe=recipe,
        blocks=blocks,
    )


def _default_element(run: RunReader, view: TensorView, recipe: str | None) -> str:
    for cast in casts_for_role(view.tensor["role"], (find_scheme(run, recipe),)) if recipe else ():
        grid = cast.recipe.grid
        coarse = grid.mantissa_bits > MAX_MANTISSA_BITS and "16" not in view.tensor["dtype"]
        if grid.name in ELEMENTS and not coarse:
            return grid.name
    return "e4m3"


def _scales(alone: Scope, element: str) -> Scales:
    if element not in ELEMENTS:
        raise InputError(f"element is one of {', '.join(ELEMENTS)}, not {element[:80]!r}.")
    held = Range.scaled(element, FLOAT_FORMATS[element])
    try:
        found = analysis.scaling.on(alone, element=element)
    except InputError as error:
        return Scales(element, held, None, (str(error),))
    none = ("No scale can help: it has no finite value but zero, or a loss scaler threw it away.",)
    return Scales(element, held, next(iter(found.rows), None), found.notes if found.rows else none)
