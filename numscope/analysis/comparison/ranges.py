"""The range of values by depth, beside another run, step, rank or micro-batch, where they part."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

from numscope.analysis.comparison.history import RANGES, History, compare_steps, whole_steps
from numscope.analysis.comparison.outcomes import (
    OtherMicroBatch,
    OtherRank,
    OtherStep,
    Outcome,
    conclude,
)
from numscope.analysis.engine import Page, Scope, public_analysis
from numscope.analysis.engine.filters import items
from numscope.analysis.engine.groups import ModuleOrder, RowsBy, execution_order
from numscope.analysis.engine.interface import OtherRun, tensor_name
from numscope.analysis.engine.non_finite import first_reported, last_finite_step
from numscope.analysis.engine.outline import no_match, run_outline
from numscope.config.options import Count, Option
from numscope.config.values import real
from numscope.errors import NotFoundError
from numscope.schema.naming import enclosing_block
from numscope.store.read.run import RunReader

DEFAULT_ROLES = ("input", "weight", "grad_output")
MAX_ROLES, MAX_LAYERS = 4, 600
LISTED = 10
# Sums differ by this much with the order of their terms.
TOLERANCE = 1e-9
_BOTH_BROKEN = True, -2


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
    # None without an overlay, or if the two sides share no step.
    history: History | None
    # Of the roles that are shown, on all shared steps. None without an overlay.
    outcome: Outcome | None
    # Without an overlay, it names the largest magnitude.
    summary: str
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
    shown_step: Annotated[
        int | None, Option("Default: where they part, or the last", Count)
    ] = None,
    tolerance: Annotated[
        float, Option("The two part at a larger relative difference", real(ge=0, le=1))
    ] = TOLERANCE,
) -> RangesResult:
    """Each layer's range of magnitudes, and the first step and layer where an overlay's differs."""
    held, notes = run_outline(scope.run).roles, list[str]()
    roles = tuple(scope.where.roles or [r for r in DEFAULT_ROLES if r in held] or held)[:MAX_ROLES]
    sides = [scope.filtered(roles=roles or None)]
    if not (steps := whole_steps(sides[0])):
        raise no_match(scope)
    others = {"steps": other_step, "ranks": other_rank, "micro_batches": other_micro_batch}
    others = {name: value for name, value in others.items() if value is not None}
    their_steps, history, unseen = steps, None, list[str]()
    if others or other_run is not None:
        theirs = sides[0].filtered(**others)
        if other_run not in (None, scope.run.name):
            their_run = RunReader.open(scope.run.files, other_run or scope.run.name)
            theirs = Scope(their_run, replace(theirs.where, attempt=None))
        sides.append(theirs)
        if not (their_steps := whole_steps(theirs)):
            raise NotFoundError(f"There is nothing to overlay. {no_match(theirs)}")
        if other_step is None and steps.keys() & their_steps.keys():
            both = steps, their_steps
            history, unseen = compare_steps(sides, both, tolerance, shown_step, by == "block")
        elif other_step is None:
            notes.append("The two have no captured step in common, so each shows its last.")
    last = [max(steps), max(their_steps)][: len(sides)]
    finite, why = last_finite_step(sides[0]) if len(sides) == 1 else (None, None)
    if why and finite in steps:
        last = [finite]
        notes.append(why)
    if history:
        opening = history.first.step if history.first else history.steps[-1]
        last = [shown_step if shown_step in history.steps else opening] * 2
    scopes = [side.filtered(steps=step) for side, step in zip(sides, last, strict=True)]
    rows = [own.query(RANGES.format(own.discarded)).to_pylist() for own in scopes]
    order = execution_order(scope.run)
    panels = [_panel(role, rows, by == "block", order, notes) for role in roles]
    doubts = [doubt for pair in zip(sides, scopes, strict=True) for doubt in _doubts(*pair)]
    outcome, summary, differences = None, _describe_alone(rows[0], last[0]), []
    if len(sides) > 1:
        # Every module counts, also where the panels pool them or end early.
        differences = sorted(_differences(rows, order), key=_severity, reverse=True)
        doubts = list(dict.fromkeys([*doubts, *unseen]))
        outcome, summary = (
            _conclude_steps(history, doubts)
            if history
            else _conclude_pair(differences, doubts, tolerance)
        )
    return RangesResult(
        run=scope.run.name,
        notes=tuple(dict.fromkeys([*notes, *(doubts if outcome != "unknown" else ())])),
        sides=tuple(map(_side, sides, last)),
        panels=tuple(panel for panel in panels if panel.layers),
        history=history,
        outcome=outcome,
        summary=summary,
        differences=tuple(differences[:LISTED]),
    )


def _describe_alone(rows: list[dict[str, Any]], step: int) -> str:
    if broken := [row for row in rows if row["non_finite"]]:
        row, what = min(broken, key=lambda row: row["execution_order"]), "the first NaN or inf is"
    elif row := max(rows, key=lambda row: row["amax"] or 0, default={}):
        what = f"the largest magnitude is {row['amax'] or 0:.3g},"
    where = f" On step {step}, {what} in {tensor_name(row['role'], row['module'])}." if row else ""
    return f"Nothing is compared yet: choose the other side.{where}"


def _doubts(side: Scope, shown: Scope) -> list[str]:
    """Name what this side lacks, and any NaN, on all the steps that the filter covers."""
    doubts = list(side.completeness.doubts)
    if first := first_reported(side.run, side.where):
        doubts.append(f"It met NaN or inf. {first.message}")
    if any(task.discarded for task in shown.tasks):
        doubts.append(f"The loss scaler threw away the gradients of step {shown.steps[0]}.")
    return [f"Run {side.run.name}: {doubt}" for doubt in doubts]


def _differences(
    sides: list[list[dict[str, Any]]], order: ModuleOrder
) -> Iterator[RangeDifference]:
    mine, theirs = ({(r["module"], r["role"]): _magnitudes([r]) for r in rows} for rows in sides)
    for key in sorted(mine | theirs, key=lambda key: (order(key[0]), key[1])):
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


def _conclude_steps(history: History, doubts: list[str]) -> tuple[Outcome, str]:
    found = None
    if first := history.first:
        how = f"whose range differs by {first.difference:.3g}"
        found = (
            f"They first part at step {first.step}, in the {first.role} of "
            f"{first.module or 'the model itself'}, "
            f"{'where only one has NaN or inf' if math.isinf(first.difference) else how}."
        )
    steps = "their one step" if history.shared_steps == 1 else f"all {history.shared_steps:,} steps"
    return conclude(found, doubts, f"The ranges that are shown agree on {steps}.")


def _conclude_pair(
    differences: list[RangeDifference], doubts: list[str], tolerance: float
) -> tuple[Outcome, str]:
    """Conclude on two different steps, from `differences`, which have the largest first."""
    limit = False, -math.log1p(-tolerance) if tolerance < 1 else math.inf
    paired = [own for own in differences if None not in own.spans]
    broken = [own for own in paired if _severity(own) == _BOTH_BROKEN]
    differing = [own for own in paired if _BOTH_BROKEN != _severity(own) > limit]
    doubts = list(doubts)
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


def _side(scope: Scope, step: int) -> Side:
    ranks, batches = (",".join(items(scope.where, n)) for n in ("ranks", "micro_batches"))
    return Side(scope.run.name, step, ranks or None, batches or None)


def _panel(
    role: str, sides: list[list[dict[str, Any]]], blocks: bool, order: ModuleOrder, notes: list[str]
) -> Panel:
    sides = [[row for row in rows if row["role"] == role] for rows in sides]
    blocks = blocks or len({row["module"] for rows in sides for row in rows}) > MAX_LAYERS
    groups: list[dict[str, list[dict[str, Any]]]] = [collections.defaultdict(list) for _ in sides]
    for own, rows in zip(groups, sides, strict=True):
        for row in rows:
            own[enclosing_block(row["module"]) if blocks else row["module"]].append(row)
    layers = sorted({name for own in groups for name in own}, key=order)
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
