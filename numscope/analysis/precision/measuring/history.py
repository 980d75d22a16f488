"""Replays delayed scaling over the maxima that a run recorded."""

import dataclasses
from collections.abc import Iterable

import pyarrow as pa

from numscope.analysis.engine.scope import Scope
from numscope.analysis.engine.tasks import cache
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.formats import Recipe
from numscope.store.attempts import CURRENT

# As in capture, each rank keeps a history for each tensor, and adds to it on every call.
_TENSOR = "PARTITION BY rank, module, name, expert, training, role"
_ORDER = "ORDER BY step, execution_order, tensor_id"


def column_of(recipe: Recipe) -> str:
    return f"amax_{recipe.history if recipe.algo == 'max' else 1}"


def with_histories(scope: Scope, recipes: Iterable[Recipe]) -> list[SegmentTask]:
    """Each piece is given, for each of its rows, the maximum that each recipe scales it by.

    A history holds all earlier steps and micro-batches, whatever the filter leaves out.
    """
    columns = sorted({column_of(recipe) for recipe in recipes})
    largest = ", ".join(
        f"max(peak) OVER ({_TENSOR} {_ORDER} ROWS {int(name[5:]) - 1} PRECEDING) AS {name}"
        for name in columns
    )
    # A maximum of zero or infinity keeps the last scale. With none, 0 stands for a scale of 1.
    usable = ", ".join(
        f"coalesce(last_value(CASE WHEN {name} > 0 AND isfinite({name}) THEN {name} END "
        f"IGNORE NULLS) OVER earlier, 0) AS {name}"
        for name in columns
    )
    query = f"""
        SELECT * FROM (
            SELECT tensor_id, {usable},
                -- An expert that got no token on a step has not missed that step's maximum.
                CASE WHEN expert IS NULL THEN dense_rank() OVER ({_TENSOR} ORDER BY step)
                    ELSE captured_steps END <= step AS gaps
            FROM (
                SELECT *, {largest} FROM (
                    SELECT *, CASE WHEN infs > 0 THEN 'inf'::DOUBLE ELSE coalesce(amax, 0) END
                        AS peak
                    FROM (SELECT DISTINCT module AS m, role AS r FROM chosen)
                    JOIN ({_earlier_rows(scope)}) ON module = m AND role = r
                )
            )
            WINDOW earlier AS ({_TENSOR} {_ORDER} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
        ) SEMI JOIN chosen USING (tensor_id)
    """
    return scope.with_given(scope.query(query))


def _earlier_rows(scope: Scope) -> str:
    """An attempt goes on from the steps that earlier attempts took before it began."""
    attempt = scope.where.attempt
    if attempt is None and scope.where.tensor_ids:
        attempt = "(SELECT max(attempt) FROM chosen)"  # type: ignore[assignment]
    allowed = "true" if attempt is None else f"attempt <= {attempt}"
    return f"""
        FROM tensors JOIN (
            SELECT *, dense_rank() OVER (ORDER BY step) AS captured_steps FROM (
                SELECT step, max(attempt) AS attempt FROM tensors
                WHERE {allowed} AND {CURRENT} GROUP BY step
                UNION SELECT step, attempt FROM chosen
            )
        ) USING (step, attempt)
    """


def cold_steps(scope: Scope) -> list[int]:
    """Where an attempt began, and so a history. Unless the run has nothing else to go by."""
    first: dict[int, int] = {}
    for part in (segment.name for segment in scope.segments):
        first.setdefault(part.attempt, part.first_step)
    cold = sorted(set(first.values()))
    return cold if set(scope.steps) - set(cold) else []


def with_cold_steps(pieces: list[SegmentTask], steps: list[int]) -> list[SegmentTask]:
    """Only pieces that hold such a step are told, so that the others stay cached."""

    def told(piece: SegmentTask) -> SegmentTask:
        part = piece.segment.name
        if not (own := [step for step in steps if part.first_step <= step <= part.last_step]):
            return piece
        given = piece.given_rows if piece.given else pa.table({})
        given = given.replace_schema_metadata({"cold": ",".join(map(str, own))})
        return dataclasses.replace(piece, given=cache.encode(given))

    return [told(piece) for piece in pieces]


def cold_steps_of(piece: SegmentTask) -> list[int]:
    notes = (piece.given and piece.given_rows.schema.metadata) or {}
    return [int(step) for step in notes[b"cold"].split(b",")] if notes else []
