"""The range of values by depth, with another run, step, rank or micro-batch beside it."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from numscope.analysis.comparison.outcomes import (
    OtherMicroBatch,
    OtherRank,
    OtherStep,
    Outcome,
    conclude,
)
from numscope.analysis.engine import Page, Scope, public_analysis
from numscope.analysis.engine.filters import items
from numscope.analysis.engine.groups import RowsBy, by_depth, enclosing_block
from numscope.analysis.engine.interface import OtherRun
from numscope.analysis.engine.non_finite import first_reported
from numscope.analysis.engine.outline import no_match, run_outline
from numscope.errors import NotFoundError
from numscope.store.read.run import RunReader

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
class Magnitudes:
    """The range of finite values, with gradients divided by their loss scale."""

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
    spans: tuple[tuple[Magnitudes | None, ...], ...]


@dataclass(frozen=True)
class Side:
    run: str
    step: int
    # None pools all.
    ranks: str | None
    micro_batches: str | None


@dataclass(frozen=True)
class RangeDifference:
    layer: str
    role: str
    # None for a side that lacks it.
    spans: tuple[Magnitudes | None, Magnitudes | None]
    # The overlay's over the first's. None where a side lacks it, or holds NaN or inf.
    amax_ratio: float | None
    rms_ratio: float | None


@dataclass(frozen=True)
class RangesResult(Page):
    sides: tuple[Side, ...]
    panels: tuple[Panel, ...]
    # Of the ranges that are shown. None without an overlay.
    outcome: Outcome | None
    summary: str | None
    # The largest first, after any NaN or inf, and before layers that are equal.
    differences: tuple[RangeDifference, ...]


@public_analysis
def compare_ranges(
    scope: Scope,
    *,
    other_run: OtherRun = None,
    other_step: OtherStep = None,
    other_rank: OtherRank = None,
    other_micro_batch: OtherMicroBatch = None,
    by: RowsBy = "module",
) -> RangesResult:
    """Each layer's smallest, typical and largest magnitude, on the last step that is covered."""
    held, notes = run_outline(scope.run).roles, list[str]()
    roles = tuple(scope.where.roles or [r for r in DEFAULT_ROLES if r in held] or held)[:MAX_ROLES]
    sides = [scope.filtered(roles=roles or None)]
    if not (steps := _whole_steps(sides[0])):
        raise no_match(scope)
    others = {"steps": other_step, "ranks": other_rank, "micro_batches": other_micro_batch}
    others = {name: value for name, value in others.items() if value is not None}
    their_steps = steps
    if others or other_run is not None:
        theirs = sides[0].filtered(**others)
        if other_run not in (None, scope.run.name):
            their_run = RunReader.open(scope.run.files, other_run or scope.run.name)
            theirs = Scope(their_run, replace(theirs.where, attempt=None))
        sides.append(theirs)
        if not (their_steps := _whole_steps(theirs)):
            raise NotFoundError(f"There is nothing to overlay. {no_match(theirs)}")
        if shared := [step for step in steps if other_step is None and step in set(their_steps)]:
            steps = their_steps = shared
        elif other_step is None:
            notes.append("The two have no captured step in common, so each shows its last.")
    last = [steps[-1], their_steps[-1]][: len(sides)]
    scopes = [side.filtered(steps=step) for side, step in zip(sides, last, strict=True)]
    rows = [own.query(_RANGES.format(own.discarded)).to_pylist() for own in scopes]
    panels = [_panel(role, rows, by == "block", notes) for role in roles]
    doubts = [doubt for pair in zip(sides, scopes, strict=True) for doubt in _doubts(*pair)]
    outcome, summary, differences = None, None, []
    if len(sides) > 1:
        # Every module counts, also where the panels pool them or end early.
        differences = sorted(_differences(rows), key=_severity, reverse=True)
        outcome, summary = _conclusion(differences, doubts)
    return RangesResult(
        run=scope.run.name,
        notes=tuple(dict.fromkeys([*notes, *(doubts if outcome != "unknown" else ())])),
        sides=tuple(map(_side, sides, last)),
        panels=tuple(panel for panel in panels if panel.layers),
        outcome=outcome,
        summary=summary,
        differences=tuple(differences[:LISTED]),
    )


def _doubts(side: Scope, shown: Scope) -> list[str]:
    """Name what this side lacks, and any NaN, on all the steps that the filter covers."""
    doubts = list(side.completeness.doubts)
    if first := first_reported(side.run, side.where):
        doubts.append(f"It met NaN or inf. {first.message}")
    if any(task.discarded for task in shown.tasks):
        doubts.append(f"The loss scaler threw away the gradients of step {shown.steps[0]}.")
    return [f"Run {side.run.name}: {doubt}" for doubt in doubts]


def _differences(sides: list[list[dict[str, Any]]]) -> Iterator[RangeDifference]:
    mine, theirs = ({(r["module"], r["role"]): _magnitudes([r]) for r in rows} for rows in sides)
    depths = {name: n for n, name in enumerate(by_depth(name for name, _ in mine | theirs))}
    for key in sorted(mine | theirs, key=lambda key: (depths[key[0]], key[1])):
        a, b = mine.get(key), theirs.get(key)
        if a and b and not (a.non_finite or b.non_finite):
            yield RangeDifference(*key, (a, b), _ratio(a.amax, b.amax), _ratio(a.rms, b.rms))
        else:
            yield RangeDifference(*key, (a, b), None, None)


def _ratio(first: float | None, overlay: float | None) -> float:
    return (overlay or 0) / first if first else math.inf if overlay else 1.0


def _severity(own: RangeDifference) -> tuple[bool, float]:
    """Make a key that sorts differences.

    The largest is NaN on one side, then NaN on both, then by ratio, then a tensor on one side only.
    """
    if broken := sum(bool(span and span.non_finite) for span in own.spans):
        return True, -broken
    if own.amax_ratio is None or own.rms_ratio is None:
        return False, TOLERANCE
    ratios = own.amax_ratio, own.rms_ratio
    return False, max(abs(math.log(ratio)) if ratio else math.inf for ratio in ratios)


def _conclusion(differences: list[RangeDifference], doubts: list[str]) -> tuple[Outcome, str]:
    """Conclude from `differences`, which have the largest first."""
    paired = [own for own in differences if None not in own.spans]
    broken = [own for own in paired if _severity(own) == _BOTH_BROKEN]
    differing = [own for own in paired if _BOTH_BROKEN != _severity(own) > (False, TOLERANCE)]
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
    return conclude(found, doubts, "The ranges that are shown are equal on this step.")


def _whole_steps(scope: Scope) -> list[int]:
    """List the covered steps, without those on which a trigger captured only a few layers."""
    rows = scope.scan("SELECT step, count(DISTINCT layer) AS n FROM chosen GROUP BY 1").to_pylist()
    most = max((row["n"] for row in rows), default=0)
    return sorted(row["step"] for row in rows if row["n"] == most)


def _side(scope: Scope, step: int) -> Side:
    ranks, batches = (",".join(items(scope.where, n)) for n in ("ranks", "micro_batches"))
    return Side(scope.run.name, step, ranks or None, batches or None)


def _panel(role: str, sides: list[list[dict[str, Any]]], blocks: bool, notes: list[str]) -> Panel:
    sides = [[row for row in rows if row["role"] == role] for rows in sides]
    blocks = blocks or len({row["module"] for rows in sides for row in rows}) > MAX_LAYERS
    groups: list[dict[str, list[dict[str, Any]]]] = [collections.defaultdict(list) for _ in sides]
    for own, rows in zip(groups, sides, strict=True):
        for row in rows:
            own[enclosing_block(row["module"]) if blocks else row["module"]].append(row)
    layers = by_depth(name for own in groups for name in own)
    if len(layers) > MAX_LAYERS:
        notes.append(f"Only the first {MAX_LAYERS} layers are shown. Filter by layer.")
    layers = layers[:MAX_LAYERS]
    spans = (
        tuple(_magnitudes(own[name]) if name in own else None for name in layers) for own in groups
    )
    return Panel(role, tuple(layers), tuple(spans))


def _magnitudes(rows: list[dict[str, Any]]) -> Magnitudes:
    largest, finite = max(rows, key=lambda row: row["amax"] or 0), sum(r["finite"] for r in rows)
    return Magnitudes(
        min(filter(None, (row["least"] for row in rows)), default=None),
        math.sqrt(sum(row["squares"] or 0 for row in rows) / finite) if finite else None,
        largest["amax"],
        sum(row["non_finite"] for row in rows),
        largest["tensor_id"],
    )
