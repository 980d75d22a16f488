"""The rank that differs from the others."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.comparison.outcomes import Comparison, conclude, execution_ranks
from numscope.analysis.engine import Scope, groups, pooling, public_analysis
from numscope.analysis.engine.groups import Group
from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.config.options import Option
from numscope.config.values import real
from numscope.errors import InputError

# Copies have equal values, but a GPU adds them up in no fixed order.
COPY_TOLERANCE = 1e-11


@dataclass(frozen=True, kw_only=True)
class Oddity(Group):
    tensor_id: int
    reason: str
    # False if the others do not agree either, as with two ranks, so that either may be at fault.
    certain: bool


@dataclass(frozen=True)
class RankStanding:
    rank: int
    # Tensors of a step that another rank has too, and those in which this one stands out.
    compared: int
    odd: int
    # Of its own data: the furthest that its rms lay from the others' median, as a factor from 1.
    largest_factor: float
    first: Oddity | None


@dataclass(frozen=True, kw_only=True)
class OddRankResult(Comparison):
    factor: float
    # The rank that stood out first. None if none did, or if that could be either of two.
    rank: int | None
    first: Oddity | None
    rows: tuple[RankStanding, ...]


@public_analysis
def odd_rank(
    scope: Scope,
    *,
    factor: Annotated[
        float,
        Option(
            "A rank's own data stands out if its rms is this far from the others'",
            real(gt=1, le=1e30),
        ),
    ] = 8.0,
) -> OddRankResult:
    """The rank that differs: by NaN or inf, by a copy that is none, or by its magnitudes."""
    scope = replace(scope, copies=True)
    by = ("module", "role", "expert", "call", "step", "rank")
    job = pooling.Pooling(
        by, None, unscale=True, skip_discarded=True, also_by=("placement", "shard")
    )
    found = scope.map_reduce(job)
    if found is None or len(pc.unique(found["rank"])) < 2:
        raise InputError(
            f"What is covered in run {scope.run.name!r} is of fewer than two ranks. Capture on "
            "several, and leave `ranks` open."
        )
    placements = found["placement"].fill_null("local")
    own_data = pc.equal(placements, "local").to_numpy() | groups.is_partial_sum(found)
    own_data |= found["shard"].is_null().to_numpy()
    # Ranks that hold the same shard hold copies. Other shards of a weight need not be alike.
    found = found.append_column("copy_group", pc.if_else(own_data, None, found["shard"]))
    keys = [key for key in job.keys if key not in ("rank", "shard")]
    judged = _judge(found, Grouping(found, [*keys, "copy_group"]), own_data, factor)
    when = np.lexsort((found["rank"].to_numpy(), execution_ranks(found), found["step"].to_numpy()))
    odd = when[judged["kind"][when] > 0]
    ranks, rows = found["rank"].to_numpy(), []
    for rank in np.unique(ranks).tolist():
        own, first = ranks == rank, odd[ranks[odd] == rank]
        rows.append(
            RankStanding(
                rank=rank,
                compared=int(judged["compared"][own].sum()),
                odd=len(first),
                largest_factor=float(judged["factor"][own].max()),
                first=_oddity(found, judged, first[0]) if len(first) else None,
            )
        )
    notes = pooling.notes_for(found, unscaled=True, exact=True)
    earliest = _oddity(found, judged, odd[0]) if len(odd) else None
    doubts = _uncompared(found, judged, own_data)
    notes += doubts
    odd_one = None
    if earliest:
        odd_one = (
            f"Rank {earliest.rank} differs first, at {groups.label(earliest)} at step "
            f"{earliest.step}: {earliest.reason}."
        )
    doubts += scope.completeness.doubts
    outcome, summary = conclude(odd_one, doubts, "No rank stands out.")
    if earliest and not earliest.certain:
        notes.append("No majority of ranks agrees on the first difference, so none can be blamed.")
    return OddRankResult(
        **scope.header(*notes),
        outcome=outcome,
        summary=summary,
        factor=factor,
        rank=earliest.rank if earliest and earliest.certain else None,
        first=earliest,
        rows=tuple(rows),
    )


def _uncompared(found: pa.Table, judged: dict[str, np.ndarray], own_data: np.ndarray) -> list[str]:
    """Name each kind of tensor in which a rank could be odd without standing out."""
    compared, ranks, steps = judged["compared"], found["rank"].to_numpy(), found["step"].to_numpy()
    if not compared.any():
        return ["No two ranks hold the same module, so nothing could be compared."]
    doubts = []
    # Shards of a weight need not be alike, so nothing is lacking where one has no partner.
    if alone := int((~compared & own_data).sum()):
        doubts.append(f"{alone:,} tensors are on one rank only, and could not be compared.")
    present = np.unique(np.stack([steps, ranks]), axis=1)[0]
    each, counts = np.unique(present, return_counts=True)
    if len(partial := each[counts < len(np.unique(ranks))]):
        doubts.append(f"{len(partial):,} steps, such as {partial[0]}, lack some of the ranks.")
    if hidden := int(((found["nans"].to_numpy() > 0) & (judged["kind"] == 0)).sum()):
        doubts.append(f"{hidden:,} tensors hold NaN on every rank that has them.")
    return doubts


_NON_FINITE, _NO_COPY, _MAGNITUDE = 1, 2, 3


def _judge(
    found: pa.Table, cells: Grouping, own_data: np.ndarray, factor: float
) -> dict[str, np.ndarray]:
    """Judge each row against the other ranks' rows of the same tensor."""
    order, sizes = cells.order, cells.spread(np.diff(cells.edges))
    cell, starts = cells.spread(np.arange(len(cells))), cells.spread(cells.edges[:-1])

    def median_of_others(values: np.ndarray) -> np.ndarray:
        """Find the other ranks' median. Of two middle values, take the nearer one."""
        rising = np.lexsort((values, cell))
        place, others = np.argsort(rising) - starts, np.maximum(sizes - 1, 1)
        middles = [(others - 1) // 2, others // 2]
        low, high = (
            values[rising][starts + np.minimum(m + (m >= place), sizes - 1)] for m in middles
        )
        return values.clip(low, high)

    def count(flags: np.ndarray) -> np.ndarray:
        return cells.spread(cells.over(np.add, flags.astype(np.int64)))

    rms, bad = pooling.rms(found)[order], groups.non_finite(found)[order] > 0
    usual, own, compared = median_of_others(rms), own_data[order], sizes > 1
    larger, smaller = np.maximum(rms, usual), np.minimum(rms, usual)
    ratio = np.where(smaller > 0, larger / np.where(smaller > 0, smaller, 1), math.inf)
    # An expert that got no token has nothing to compare.
    judged = own & compared & (larger > 0) & (count(cells.column("finite") == 0) == 0)
    ratio = np.where(judged, ratio, 1.0)
    apart = larger - smaller
    for name in ("mean", "min", "max"):
        values = np.nan_to_num(cells.column(name), posinf=0, neginf=0)
        apart = np.maximum(apart, np.abs(values - median_of_others(values)))
    kind = np.select(
        [
            bad & (count(bad) < sizes),
            ~own & compared & (count(bad) == 0) & (apart > COPY_TOLERANCE * larger),
            (ratio > factor) & (count(bad) == 0),
        ],
        [_NON_FINITE, _NO_COPY, _MAGNITUDE],
    )
    certain = (kind == _NON_FINITE) | (2 * count(kind > 0) < sizes)
    figures = {"kind": kind, "certain": certain, "compared": compared, "factor": ratio}
    figures |= {"rms": rms, "usual": usual}
    return {name: values[np.argsort(order)] for name, values in figures.items()}


def _oddity(found: pa.Table, judged: dict[str, np.ndarray], index: int) -> Oddity:
    row: dict[str, Any] = found.slice(index, 1).to_pylist()[0]
    rms, usual = judged["rms"][index], judged["usual"][index]
    reasons = {
        _NON_FINITE: "it holds NaN or inf, and other ranks do not",
        _NO_COPY: f"it should be a copy, but differs: its rms is {rms:.9g} against {usual:.9g}",
        _MAGNITUDE: f"its rms is {rms:.3g}, against the others' {usual:.3g}",
    }
    return Oddity(
        **groups.group_fields(row),
        tensor_id=row["amax_id"],
        reason=reasons[judged["kind"][index]],
        certain=bool(judged["certain"][index]),
    )
