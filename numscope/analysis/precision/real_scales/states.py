"""Grades what a library's own scales did to each operand: clipped, stale or fine."""

from dataclasses import dataclass
from typing import Any, Literal

from numscope.analysis.engine import Scope
from numscope.analysis.engine.filters import attempt_condition, condition
from numscope.analysis.engine.groups import (
    Group,
    group_fields,
)
from numscope.analysis.engine.versions import memoized
from numscope.formats import Gemm
from numscope.formats.schemes import FORWARD
from numscope.schema.records import percent, sqnr_db

State = Literal["outdated", "clipped", "underflowed", "cold", "fine", "unseen"]
# The gravest comes first.
FAULTS: tuple[State, ...] = ("outdated", "clipped", "underflowed")
_STATES: tuple[State, ...] = (*FAULTS, "cold", "fine", "unseen")
# A cached weight with this many times the error of a new copy is of an earlier weight.
OUTDATED = 1.1
# A stale scale has cost something once it doubles the error of a fresh one.
COSTLY = 2
_BEST_DB = 32.0

_QUERY = f"""
    WITH graded AS (
        SELECT *, CASE WHEN outdated THEN cached_error_energy ELSE error_energy END AS error,
            CASE
                WHEN error_energy IS NULL OR ({{discarded}}) IS TRUE THEN 'unseen'
                WHEN outdated THEN 'outdated'
                WHEN fill IS NULL OR NOT (overflows > 0 OR coarse) THEN 'fine'
                WHEN scale = 1 AND ({{first_step}}) THEN 'cold'
                WHEN overflows > 0 THEN 'clipped'
                ELSE 'underflowed'
            END AS state
        FROM (
            SELECT *, cached_error_energy > {OUTDATED} * error_energy AS outdated,
                -- Rounding alone never takes more than half a step from a value.
                error_energy > greatest(
                    {COSTLY} * fresh_error_energy,
                    signal_energy / CASE WHEN contains(recipe, 'e5m2') THEN 64 ELSE 256 END
                ) AS coarse
            FROM real_scales WHERE {{chosen}}
        )
    )
    SELECT module, name, expert, layer, component, role, state, library,
        list(DISTINCT [gemm, recipe]) AS casts, list(DISTINCT step ORDER BY step) AS steps,
        count(*) AS tensors, bool_or(prerounded) AS prerounded, bool_and(exact) AS exact,
        max(fill) AS most_fill, min(fill) AS least_fill,
        arg_max(
            struct_pack(
                step, micro_batch, rank, recipe, scale, fill, nonzero, overflows, underflows,
                signal_energy, error, fresh_error_energy
            ),
            (coalesce(error / nullif(signal_energy, 0), 0), -step, -rank, -micro_batch)
        ) AS worst
    FROM graded GROUP BY ALL
"""


@dataclass(frozen=True)
class WorstCast:
    """The tensor with the lowest SQNR, of those in an operand's `state`."""

    step: int
    micro_batch: int | None
    rank: int
    recipe: str | None
    scale: float | None
    # Its largest magnitude over the most that the scale could hold. Over 1 clips.
    fill: float | None
    overflows: int
    overflow_pct: float
    underflow_pct: float
    sqnr_db: float | None
    # With a scale from the tensor itself, and no cached copy.
    fresh_sqnr_db: float | None


@dataclass(frozen=True, kw_only=True)
class OperandScales(Group):
    # The gravest state of any of its tensors. The next four fields are of the tensors in it.
    state: State
    steps: tuple[int, ...]
    tensors: int
    # The smallest if it underflowed, and else the largest.
    fill: float | None
    worst: WorstCast | None
    recipes: tuple[str, ...]
    # The GEMMs that read it rounded.
    gemms: tuple[str, ...]
    prerounded: bool
    exact: bool


@memoized("real_scales", "tensors", most=4)
def read_groups(scope: Scope) -> list[dict[str, Any]]:
    """Read a row for each operand and each state that it was in."""
    where, first = scope.where, dict[int, int]()
    for part in scope.run.parts("real_scales"):
        first[part.attempt] = min(part.first_step, first.get(part.attempt, part.first_step))
    if not first:
        return []
    training = where.training
    passes = "(SELECT bool_or(training) FROM real_scales)" if training is None else training
    return scope.run.rows(
        _QUERY.format(
            chosen=f"{condition(where)} AND {attempt_condition(where)} AND training = {passes}",
            discarded=scope.discarded,
            first_step=" OR ".join(f"attempt = {a} AND step = {s}" for a, s in first.items()),
        )
    )


def operand_scales(groups: list[dict[str, Any]]) -> OperandScales:
    own = min(groups, key=lambda group: _STATES.index(group["state"]))
    casts = [cast for group in groups for cast in group["casts"]]
    is_seen = own["state"] != "unseen"
    return OperandScales(
        **group_fields(own),
        state=own["state"],
        steps=tuple(own["steps"]),
        tensors=own["tensors"],
        fill=own["least_fill" if own["state"] == "underflowed" else "most_fill"]
        if is_seen
        else None,
        worst=_worst(own["worst"]) if is_seen else None,
        recipes=tuple(sorted({recipe for _, recipe in casts if recipe not in (None, FORWARD)})),
        gemms=in_gemm_order({gemm for gemm, _ in casts}),
        prerounded=any(group["prerounded"] for group in groups),
        exact=is_seen and own["exact"],
    )


def gravity(row: OperandScales) -> tuple[int, float]:
    """Sort by state, and faults by what they lost against a fresh scale."""
    worst, kept = row.worst, 0.0
    if row.state in FAULTS and worst:
        # Under a fresh scale, a tensor of few distinct values may have no error at all.
        kept = (worst.sqnr_db or 0.0) - min(worst.fresh_sqnr_db or 0.0, _BEST_DB)
    return _STATES.index(row.state), kept


def _worst(cast: dict[str, Any]) -> WorstCast:
    return WorstCast(
        **{name: cast[name] for name in ("step", "micro_batch", "rank", "recipe", "scale", "fill")},
        overflows=cast["overflows"],
        overflow_pct=percent(cast["overflows"], cast["nonzero"]),
        underflow_pct=percent(cast["underflows"], cast["nonzero"]),
        sqnr_db=sqnr_db(cast["signal_energy"], cast["error"]),
        fresh_sqnr_db=sqnr_db(cast["signal_energy"], cast["fresh_error_energy"]),
    )


def in_gemm_order(gemms: set[str]) -> tuple[str, ...]:
    return tuple(gemm.value for gemm in Gemm if gemm in gemms)
