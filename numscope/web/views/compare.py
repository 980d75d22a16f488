"""The range of values by depth, with another run, step, rank or micro-batch beside it."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from numscope.analysis.comparison.outcomes import Outcome, concluded
from numscope.analysis.engine.completeness import completeness
from numscope.analysis.engine.filters import Filter, items
from numscope.analysis.engine.non_finite import first_reported
from numscope.analysis.engine.scope import Scope
from numscope.config.options import Count, Option, RunName
from numscope.errors import NotFoundError
from numscope.store.read.store import Store
from numscope.web.views.grids import block_of
from numscope.web.views.selection import Selection, by_depth
from numscope.web.views.timeline import RowsBy

DEFAULT_ROLES = ("input", "weight", "grad_output")
MAX_ROLES, MAX_LAYERS = 4, 600
LISTED = 10
# Sums differ by this much with the order of their terms.
TOLERANCE = 1e-9
_BOTH_BROKEN = True, -2

_RANGES = """
    SELECT role, module, min(amin_nonzero / scale) AS least, max(amax / scale) AS amax,
        sum((l2 / scale) ** 2) AS squares, sum(numel - nans - infs)::BIGINT AS finite,
        sum(nans + infs)::BIGINT AS non_finite, coalesce(arg_max(tensor_id, amax), min(tensor_id))
            AS tensor_id
    FROM (
        SELECT *, if(loss_scale > 0 AND isfinite(loss_scale), loss_scale, 1) AS scale
        FROM chosen WHERE NOT {}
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
class Difference:
    layer: str
    role: str
    # None for a side that lacks it.
    spans: tuple[Span | None, Span | None]
    # The overlay's over the first's. None where a side lacks it, or holds NaN or inf.
    amax_ratio: float | None
    rms_ratio: float | None


@dataclass(frozen=True)
class ComparePage:
    run: str
    notes: tuple[str, ...]
    sides: tuple[Side, ...]
    panels: tuple[Panel, ...]
    # Of the ranges that are shown. None without an overlay.
    outcome: Outcome | None
    summary: str | None
    # The largest first, after any NaN or inf, and before layers that are equal.
    differences: tuple[Difference, ...]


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
    scopes = [
        Scope(store, side.run.run, dataclasses.replace(side.where, steps=step))
        for side, step in zip(sides, last, strict=True)
    ]
    rows = [scope.query(_RANGES.format(scope.discarded)).to_pylist() for scope in scopes]
    panels = [_panel(role, rows, by == "block", notes) for role in roles]
    doubts = [doubt for pair in zip(sides, scopes, strict=True) for doubt in _doubts(*pair)]
    outcome, summary, differences = None, None, []
    if len(sides) > 1:
        # Every module counts, also where the panels pool them or end early.
        differences = sorted(_differences(rows), key=_size, reverse=True)
        outcome, summary = _concluded(differences, doubts)
    return ComparePage(
        run=found.run,
        notes=tuple(dict.fromkeys([*notes, *(doubts if outcome != "unknown" else ())])),
        sides=tuple(map(_side, sides, last)),
        panels=tuple(panel for panel in panels if panel.layers),
        outcome=outcome,
        summary=summary,
        differences=tuple(differences[:LISTED]),
    )


def _doubts(side: Selection, shown: Scope) -> list[str]:
    """What this side lacks, and any NaN, on all the steps that the filter covers."""
    doubts = list(completeness(side.store, side.run, side.where).doubts)
    if first := first_reported(side.store, side.run, side.where):
        doubts.append(f"It met NaN or inf. {first.message}")
    if any(piece.discarded for piece in shown.pieces):
        doubts.append(f"The GradScaler threw away the gradients of step {shown.steps[0]}.")
    return [f"Run {side.run.run}: {doubt}" for doubt in doubts]


def _differences(sides: list[list[dict[str, Any]]]) -> Iterator[Difference]:
    mine, theirs = ({(r["module"], r["role"]): _span([r]) for r in rows} for rows in sides)
    depths = {name: n for n, name in enumerate(by_depth(name for name, _ in mine | theirs))}
    for key in sorted(mine | theirs, key=lambda key: (depths[key[0]], key[1])):
        a, b = mine.get(key), theirs.get(key)
        if a and b and not (a.non_finite or b.non_finite):
            yield Difference(*key, (a, b), _ratio(a.amax, b.amax), _ratio(a.rms, b.rms))
        else:
            yield Difference(*key, (a, b), None, None)


def _ratio(first: float | None, overlay: float | None) -> float:
    return (overlay or 0) / first if first else math.inf if overlay else 1.0


def _size(own: Difference) -> tuple[bool, float]:
    """The larger comes first: NaN on one side, on both, by ratio, one side only, and equal."""
    if broken := sum(bool(span and span.non_finite) for span in own.spans):
        return True, -broken
    if own.amax_ratio is None or own.rms_ratio is None:
        return False, TOLERANCE
    ratios = own.amax_ratio, own.rms_ratio
    return False, max(abs(math.log(ratio)) if ratio else math.inf for ratio in ratios)


def _concluded(differences: list[Difference], doubts: list[str]) -> tuple[Outcome, str]:
    """`differences` are in order, the largest first."""
    paired = [own for own in differences if None not in own.spans]
    broken = [own for own in paired if _size(own) == _BOTH_BROKEN]
    differing = [own for own in paired if _BOTH_BROKEN != _size(own) > (False, TOLERANCE)]
    doubts = list(dict.fromkeys(doubts))
    if alone := len(differences) - len(paired):
        doubts.append(f"{alone:,} tensors are on one side only.")
    if broken:
        doubts.append(f"{len(broken):,} tensors hold NaN or inf on both sides.")
    found = None
    for own in differing[:1]:
        found = (
            f"{len(differing):,} of {len(differences):,} ranges differ, the most in the {own.role} "
            f"of {own.layer or 'the model itself'}."
        )
    return concluded(found, doubts, "The ranges that are shown are equal on this step.")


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
