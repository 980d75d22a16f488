"""Two runs, steps, ranks or micro-batches, layer by layer."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

from numscope.analysis.comparison import elementwise as by_value
from numscope.analysis.comparison.outcomes import (
    Comparison,
    OtherMicroBatch,
    OtherRank,
    OtherStep,
    conclude,
    execution_ranks,
)
from numscope.analysis.engine import Filter, Scope, pooling, public_analysis
from numscope.analysis.engine.filters import bounds, items
from numscope.analysis.engine.fingerprints import Histograms
from numscope.analysis.engine.groups import Group, group_fields, label, non_finite
from numscope.analysis.engine.interface import OtherRun
from numscope.analysis.engine.non_finite import first_reported
from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.config.options import Count, Option
from numscope.config.values import real
from numscope.errors import InputError
from numscope.store.read.run import RunReader

# The default tolerance, for sides that should be the same.
IDENTICAL = 1e-12
_PLACE = ("module", "role", "expert", "call")
_SIDES = {"step": "steps", "rank": "ranks", "micro_batch": "micro_batches"}


@dataclass(frozen=True, kw_only=True)
class Difference(Group):
    """One tensor on both sides, at the first step where they diverge, or else differ the most."""

    call: int
    diverged: bool
    # The largest of: `distance`; the changes in rms and mean, over the larger rms; and those in
    # the minimum and maximum, over the larger amax. Infinite if only one side has NaN or inf.
    # With `elementwise`, the norm of the difference over the larger norm.
    difference: float
    # The largest difference in the share of values under any magnitude.
    distance: float
    # NaN for a side that has no finite value.
    rms: float
    other_rms: float
    amax: float
    other_amax: float
    non_finite: int
    other_non_finite: int
    # Of each side, the tensor with the largest magnitude.
    tensor_id: int
    other_tensor_id: int
    largest_difference: float
    largest_step: int


@dataclass(frozen=True, kw_only=True)
class CompareResult(Comparison):
    other_run: str
    tolerance: float
    # The earliest row that diverged.
    first: Difference | None
    # In the order in which a step computes them.
    rows: tuple[Difference, ...]


@public_analysis
def compare(
    scope: Scope,
    *,
    other_run: OtherRun = None,
    other_step: OtherStep = None,
    other_rank: OtherRank = None,
    other_micro_batch: OtherMicroBatch = None,
    other_attempt: Annotated[int | None, Option("The attempt to compare with", Count)] = None,
    tolerance: Annotated[
        float, Option("A larger difference diverges", real(ge=0, le=1e30))
    ] = IDENTICAL,
    elementwise: Annotated[bool, Option("Subtract raw tensors, value by value", bool)] = False,
) -> CompareResult:
    """Where two runs, steps, ranks or micro-batches first diverge, and by how much."""
    others = {"step": other_step, "rank": other_rank, "micro_batch": other_micro_batch}
    varied = {name: value for name, value in others.items() if value is not None}
    if not varied and other_run is None and other_attempt is None:
        raise InputError(
            "Name what to compare with: other_run, other_step, other_rank, other_micro_batch or "
            "other_attempt. The odd-rank analysis compares all ranks at once."
        )
    their_run = RunReader.open(scope.run.files, other_run or scope.run.name)
    other = Scope(their_run, _other_side(scope.where, varied, other_attempt))
    job = pooling.Pooling((*_PLACE, "step"), "coarse", unscale=True)
    mine, theirs = scope.map_reduce(job), other.map_reduce(job)
    keys = [key for key in job.keys if key not in varied]
    same_ranks = scope.run.info.world_size == their_run.info.world_size
    left, right = _matched(mine, theirs, keys, same_ranks)
    if mine is None or theirs is None or not len(left):
        raise InputError(
            f"The two sides have no tensor in common. One has steps {_list_steps(scope.steps)} "
            f"and the other {_list_steps(other.steps)}; both need the same names of modules."
        )
    both = pa.concat_tables([mine, theirs])
    cells = _cells(mine, theirs, left, right)
    doubts = _unmatched(scope, other, mine, theirs, left, right, "step" in varied)
    if lost := int(cells["lost"].to_numpy().sum()):
        doubts.append(f"{lost:,} tensors have NaN and no finite value on both sides.")
    notes = pooling.notes_for(both, unscaled=True, exact=True)
    if elementwise:
        cells, left_out = by_value.with_differences(cells, scope, other, list(varied))
        doubts += left_out
    else:
        notes.append("Distributions are compared, so the same values in another order look equal.")
        if unequal := int(cells["unequal"].to_numpy().sum()):
            doubts.append(f"{unequal:,} tensors differ in size, so they are not the same tensors.")
            if tolerance <= IDENTICAL:
                # They are bound to differ, which says nothing about where the two sides part.
                cells = cells.filter(~cells["unequal"].to_numpy())
    rows = _rows(cells, [key for key in job.keys if key != "step"], tolerance)
    first = min((row for row in rows if row.diverged), key=lambda r: r.step or 0, default=None)
    found = None
    if first:
        place = f"{label(first)} at step {first.step}"
        found = f"They first diverge at {place}, by {first.difference:.3g}."
    outcome, summary = conclude(found, doubts, f"No difference is over {tolerance:g}.")
    progress = [*scope.completeness.progress, *other.completeness.progress]
    return CompareResult(
        run=scope.run.name,
        steps=tuple(np.unique(cells["step"].to_numpy()).tolist()),
        notes=tuple(dict.fromkeys([*doubts, *progress, *scope.filter_notes, *notes])),
        outcome=outcome,
        summary=summary,
        other_run=their_run.name,
        tolerance=tolerance,
        first=first,
        rows=rows,
    )


def _unmatched(
    scope: Scope,
    other: Scope,
    mine: pa.Table,
    theirs: pa.Table,
    left: np.ndarray,
    right: np.ndarray,
    steps_vary: bool,
) -> list[str]:
    """Name each thing that one side has, or should have, and that finds no partner."""
    doubts = []
    sides = (scope, mine, left, other), (other, theirs, right, scope)
    for (side, pooled, paired, opposite), name in zip(sides, ("this", "the other"), strict=True):
        doubts += [f"On {name} side: {doubt}" for doubt in side.completeness.doubts]
        alone = pooled.select(["module", "role", "step"]).take(
            np.setdiff1d(np.arange(len(pooled)), paired)
        )
        if not steps_vary and (steps := sorted(set(side.steps) - set(opposite.steps))):
            doubts.append(
                f"Only {name} side has steps {_list_steps(tuple(steps))}. Choose `steps`."
            )
            alone = alone.filter(~np.isin(alone["step"].to_numpy(), steps))
        for row in alone.slice(0, 1).to_pylist():
            doubts.append(
                f"{len(alone):,} tensors are on {name} side only, such as {label(Group(**row))}. "
                "Leave them out with `exclude` or `roles`."
            )
        if integers := side.tensor_count - int(pooled["tensors"].to_numpy().sum()):
            doubts.append(f"{integers:,} tensors of {name} side are not of floating point.")
    ours, others = (first_reported(side.run, side.where) for side in (scope, other))
    if bool(ours) != bool(others) or (ours and others and ours.step != others.step):
        named = (("This", ours), ("The other", others))
        doubts += [f"{name} side met NaN or inf. {own.message}" for name, own in named if own]
    return doubts


def _other_side(where: Filter, varied: dict[str, int], attempt: int | None) -> Filter:
    if where.tensor_ids:
        raise InputError("Compare matches tensors by their place. Filter by modules and roles.")
    for name in varied:
        spans = [bounds(span) for span in items(where, _SIDES[name])]
        if len(spans) != 1 or spans[0][0] != spans[0][1]:
            raise InputError(f"other_{name} needs one {name} on this side. Set {_SIDES[name]}.")
    changes: dict[str, Any] = {_SIDES[name]: value for name, value in varied.items()}
    return replace(where, **changes, attempt=where.attempt if attempt is None else attempt)


def _list_steps(steps: tuple[int, ...]) -> str:
    return ",".join(map(str, steps[:8])) + "…" * (len(steps) > 8) or "none"


def _matched(
    mine: pa.Table | None, theirs: pa.Table | None, keys: list[str], same_ranks: bool
) -> tuple[np.ndarray, np.ndarray]:
    if not mine or not theirs:
        return np.zeros(0, int), np.zeros(0, int)
    both = Grouping(pa.concat_tables([mine.select(keys), theirs.select(keys)]), keys)
    starts = both.edges[:-1][np.diff(both.edges) == 2]
    left, right = both.order[starts], both.order[starts + 1] - len(mine)
    # A sum over other ranks has other terms.
    kept = mine["rank"].is_null().to_numpy()[left] | same_ranks | ("rank" not in keys)
    return left[kept], right[kept]


def _cells(mine: pa.Table, theirs: pa.Table, left: np.ndarray, right: np.ndarray) -> pa.Table:
    distance = Histograms.from_table(mine).distances(left, Histograms.from_table(theirs), right)
    order = execution_ranks(mine)[left]
    a, b = (
        side.drop_columns(["codes", "counts"]).take(own)
        for side, own in ((mine, left), (theirs, right))
    )
    figures: dict[str, np.ndarray] = {}
    for prefix, side in (("", a), ("other_", b)):
        figures |= {f"{prefix}rms": pooling.rms(side), f"{prefix}amax": side["amax"].to_numpy()}
        figures |= {f"{prefix}non_finite": non_finite(side)}
        figures |= {f"{prefix}tensor_id": side["amax_id"].to_numpy()}

    def change(name: str, scale: str) -> np.ndarray:
        x, y = (np.nan_to_num(side[name].to_numpy(), posinf=0, neginf=0) for side in (a, b))
        if name == "squares":
            x, y = figures["rms"], figures["other_rms"]
        larger = np.maximum(figures[scale], figures[f"other_{scale}"])
        return np.abs(x - y) / np.where(larger > 0, larger, 1)

    changes = [change(name, "rms") for name in ("squares", "mean")]
    changes += [change(name, "amax") for name in ("min", "max")]
    shares = [non_finite(side) / np.maximum(side["numel"].to_numpy(), 1) for side in (a, b)]
    difference = np.max([distance, *changes, np.abs(shares[0] - shares[1])], 0)
    difference[(shares[0] > 0) != (shares[1] > 0)] = math.inf
    for prefix, side in (("", a), ("other_", b)):
        lost = (side["finite"].to_numpy() == 0) & (non_finite(side) > 0)
        for name in (f"{prefix}rms", f"{prefix}amax"):
            figures[name] = np.where(lost, math.nan, figures[name])
    columns = {name: a[name] for name in (*group_fields(dict.fromkeys(a.column_names)), "call")}
    columns |= {"unequal": a["numel"].to_numpy() != b["numel"].to_numpy(), "order": order}
    # NaN hides what the values were. A gradient that was thrown away does not matter.
    hidden = (a["nans"].to_numpy() > 0) & (a["discarded"].to_numpy() == 0)
    columns["lost"] = hidden & np.isnan(figures["rms"]) & np.isnan(figures["other_rms"])
    return pa.table(columns | figures | {"distance": distance, "difference": difference})


def _rows(cells: pa.Table, keys: list[str], tolerance: float) -> tuple[Difference, ...]:
    if not cells:
        return ()
    cells = cells.sort_by("step")
    merged, differences = Grouping(cells, keys), cells["difference"].to_numpy()
    shown, largest = [], []
    for members in map(merged.members, range(len(merged))):
        over = differences[members] > tolerance
        largest.append(members[differences[members].argmax()])
        shown.append(members[over.argmax()] if over.any() else largest[-1])
    found = cells.take(shown).drop_columns(["unequal", "lost"])
    found = found.append_column("largest_difference", cells["difference"].take(largest))
    found = found.append_column("largest_step", cells["step"].take(largest))
    rows = found.sort_by("order").drop_columns("order").to_pylist()
    return tuple(Difference(**row, diverged=row["difference"] > tolerance) for row in rows)
