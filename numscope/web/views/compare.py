"""The range of values by depth, with another run, step, rank or micro-batch beside it."""

import collections
import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any

from numscope.analysis.engine.scope import Scope
from numscope.analysis.filters import Filter, items
from numscope.analysis.options import Count, Option, RunName
from numscope.errors import NotFoundError
from numscope.store.reader import Store
from numscope.web.views.grids import block_of
from numscope.web.views.selection import KEPT, Selection, by_depth
from numscope.web.views.timeline import RowsBy

DEFAULT_ROLES = ("input", "weight", "grad_output")
MAX_ROLES, MAX_LAYERS = 4, 600

_RANGES = f"""
    SELECT role, module, min(amin_nonzero / scale) AS least, max(amax / scale) AS amax,
        sum((l2 / scale) ** 2) AS squares, sum(numel - nans - infs)::BIGINT AS finite,
        sum(nans + infs)::BIGINT AS non_finite, coalesce(arg_max(tensor_id, amax), min(tensor_id))
            AS tensor_id
    FROM (
        SELECT *, if(loss_scale > 0 AND isfinite(loss_scale), loss_scale, 1) AS scale
        FROM chosen WHERE {KEPT}
    )
    GROUP BY role, module
"""


@dataclass(frozen=True)
class Span:
    """Of finite values, with gradients divided by their loss scale."""

    amin_nonzero: float | None
    rms: float | None
    amax: float | None
    non_finite: int
    # The one with the largest magnitude.
    tensor_id: int


@dataclass(frozen=True)
class Panel:
    role: str
    layers: tuple[str, ...]
    # For each side and each layer. None where that side lacks it.
    spans: tuple[tuple[Span | None, ...], ...]


@dataclass(frozen=True)
class Side:
    run: str
    step: int
    # None pools all.
    ranks: str | None
    micro_batches: str | None


@dataclass(frozen=True)
class ComparePage:
    run: str
    notes: tuple[str, ...]
    sides: tuple[Side, ...]
    panels: tuple[Panel, ...]


def compare(
    store: Store,
    run: RunName = None,
    *,
    other_run: Annotated[str | None, Option("Overlay this run")] = None,
    other_step: Annotated[int | None, Option("Overlay this step", Count)] = None,
    other_rank: Annotated[int | None, Option("Overlay this rank", Count)] = None,
    other_micro_batch: Annotated[int | None, Option("Overlay this micro-batch", Count)] = None,
    by: RowsBy = "module",
    where: Filter | None = None,
) -> ComparePage:
    """Each layer's smallest, typical and largest magnitude, on the last step that is covered."""
    where, found = where or Filter(), store._run(run)
    mine = Selection(store, found, where)
    present = [role for role in DEFAULT_ROLES if role in mine.outline.roles] or mine.outline.roles
    roles, notes = tuple(where.roles or present)[:MAX_ROLES], []
    own = Selection(store, found, dataclasses.replace(where, roles=roles or None))
    steps = _whole_steps(own)
    if not steps:
        raise mine.nothing()
    sides = [own]
    others = {"steps": other_step, "ranks": other_rank, "micro_batches": other_micro_batch}
    others = {name: value for name, value in others.items() if value is not None}
    their_steps = steps
    if others or other_run is not None:
        theirs = dataclasses.replace(own.where, **others)  # type: ignore[arg-type]
        if other_run not in (None, found.run):
            theirs = dataclasses.replace(theirs, attempt=None)
        sides.append(Selection(store, store._run(other_run or found.run), theirs))
        if not (their_steps := _whole_steps(sides[1])):
            raise NotFoundError(f"There is nothing to overlay. {sides[1].nothing()}")
        if shared := [step for step in steps if other_step is None and step in set(their_steps)]:
            steps = their_steps = shared
        elif other_step is None:
            notes.append("The two have no captured step in common, so each shows its last.")
    last = [steps[-1], their_steps[-1]][: len(sides)]
    ranges = [
        Scope(store, side.run.run, dataclasses.replace(side.where, steps=step)).query(_RANGES)
        for side, step in zip(sides, last, strict=True)
    ]
    rows = [table.to_pylist() for table in ranges]
    panels = [_panel(role, rows, by == "block", notes) for role in roles]
    return ComparePage(
        run=found.run,
        notes=tuple(dict.fromkeys(notes)),
        sides=tuple(map(_side, sides, last)),
        panels=tuple(panel for panel in panels if panel.layers),
    )


def _whole_steps(selection: Selection) -> list[int]:
    """Without those on which a trigger captured only a few layers."""
    rows = selection.rows("SELECT step, count(DISTINCT layer) AS n FROM chosen GROUP BY step")
    most = max((row["n"] for row in rows), default=0)
    return sorted(row["step"] for row in rows if row["n"] == most)


def _side(selection: Selection, step: int) -> Side:
    ranks, batches = (",".join(items(selection.where, n)) for n in ("ranks", "micro_batches"))
    return Side(selection.run.run, step, ranks or None, batches or None)


def _panel(role: str, sides: list[list[dict[str, Any]]], blocks: bool, notes: list[str]) -> Panel:
    sides = [[row for row in rows if row["role"] == role] for rows in sides]
    blocks = blocks or len({row["module"] for rows in sides for row in rows}) > MAX_LAYERS
    groups: list[dict[str, list[dict[str, Any]]]] = [collections.defaultdict(list) for _ in sides]
    for own, rows in zip(groups, sides, strict=True):
        for row in rows:
            own[block_of(row["module"]) if blocks else row["module"]].append(row)
    layers = by_depth(name for own in groups for name in own)
    if len(layers) > MAX_LAYERS:
        notes.append(f"Only the first {MAX_LAYERS} layers are shown. Filter by layer.")
    layers = layers[:MAX_LAYERS]
    spans = (tuple(_span(own[name]) if name in own else None for name in layers) for own in groups)
    return Panel(role, tuple(layers), tuple(spans))


def _span(rows: list[dict[str, Any]]) -> Span:
    largest, finite = max(rows, key=lambda row: row["amax"] or 0), sum(r["finite"] for r in rows)
    return Span(
        min(filter(None, (row["least"] for row in rows)), default=None),
        math.sqrt(sum(row["squares"] or 0 for row in rows) / finite) if finite else None,
        largest["amax"],
        sum(row["non_finite"] for row in rows),
        largest["tensor_id"],
    )
