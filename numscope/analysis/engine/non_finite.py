"""Where a run first had a NaN or an inf: in its loss, or in what it watched or captured."""

from dataclasses import dataclass
from typing import Any

from numscope.analysis.engine.completeness import of_steps
from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.scalars import cached_query
from numscope.formats.roles import is_backward_sql
from numscope.schema.records import Run
from numscope.store import layout
from numscope.store.read.store import Store

_BAD_LOSS = "ends_with(name, 'loss') AND NOT isfinite(value)"
_REPORTED = """
    SELECT attempt, step, message FROM (
        SELECT attempt, step, rank, if(kind = 'first_nonfinite', inherited::INT, 2) AS distance,
            left(message, 400) AS message
        FROM events WHERE {covered} AND (
            kind IN ('first_nonfinite', 'nonfinite_loss', 'nonfinite_weights')
            -- Overflows that no loss scale cures.
            OR kind = 'skipped_step' AND alert
        )
        UNION ALL
        SELECT attempt, step, rank, 3,
            concat('Step ', step, ', rank ', rank, ': the ', left(name, 80), ' is ',
                if(isnan(value), 'nan', value::VARCHAR), '.')
        FROM scalars WHERE {bad_loss} AND {covered}
    )
    ORDER BY step, distance NULLS FIRST, rank LIMIT 1
"""
# Each rank counts its own tensors, so ranks are set against each other by the place in the model.
IN_MODEL_ORDER = f"""
    role <> 'param', micro_batch NULLS LAST, {is_backward_sql()},
    coalesce(layer, if(component = 'embedding', -1, 1e9)) * if({is_backward_sql()}, -1, 1),
    execution_order, rank
"""
_CAPTURED = f"""
    FROM (
        FROM tensors WHERE nans + infs > 0 AND {{}}
        QUALIFY 1 = row_number() OVER (
            PARTITION BY rank ORDER BY attempt, step, role <> 'param', execution_order
        )
    )
    ORDER BY attempt, step, {IN_MODEL_ORDER} LIMIT 1
"""


@dataclass(frozen=True)
class NonFinite:
    """The first step with a NaN or an inf."""

    attempt: int
    step: int
    message: str


def first_reported(store: Store, run: Run, where: Filter) -> NonFinite | None:
    """Of the losses, the weights and `watch`, on the covered steps, captured or not."""
    folder = layout.run_folder(run.run)
    stored = any(layout.committed(store._files, folder, table) for table in ("events", "scalars"))
    if where.tensor_ids or not stored:
        return None
    query = _REPORTED.format(covered=of_steps(where), bad_loss=_BAD_LOSS)
    rows = store._sql(query, None, [run]).to_pylist()
    return NonFinite(**rows[0]) if rows else None


def bad_losses(store: Store, run: Run) -> int:
    """How many stored losses are not finite. Other scalars change nothing in `first_reported`."""
    found = cached_query(store, run, f"SELECT count(*) FROM scalars WHERE {_BAD_LOSS}")
    return found[0][0].as_py() if found else 0


def first_captured(store: Store, run: Run, only: str) -> dict[str, Any] | None:
    """The row of `tensors`, among those that meet the SQL condition `only`."""
    return next(iter(store._sql(_CAPTURED.format(only), None, [run]).to_pylist()), None)


def described(row: dict[str, Any]) -> str:
    """The sentences for a row of `first_captured`."""
    return (
        f"Step {row['step']}, rank {row['rank']}: {'NaN' if row['nans'] else 'inf'} in the "
        f"{row['role']} of {row['module'] or 'the model'}. That is the first among the captured "
        "tensors; it may have begun on an earlier step or in another module."
    )
