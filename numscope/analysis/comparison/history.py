"""How far the ranges of two sides differ on each of their steps, and where they first part.

A digest of each step, which is kept with the run's summaries, shows the steps that are equal. Of
the others, only a bounded number are read.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from numscope.analysis.comparison.outcomes import execution_ranks
from numscope.analysis.engine import Scope
from numscope.analysis.engine.groups import (
    ModuleOrder,
    execution_order,
    six_digits,
)
from numscope.formats.roles import role_named
from numscope.schema.naming import enclosing_block
from numscope.store.sql.views import query_rows

MAX_ROWS = 480
# Steps to read at once: at most so many, and no more than hold so many tensors.
MAX_STEPS, MAX_TENSORS = 32, 50_000

_UNSCALED = """(
    SELECT *, if(loss_scale > 0 AND isfinite(loss_scale), loss_scale, 1) AS scale
    FROM chosen WHERE NOT {}
)"""
_DIGESTS = f"""
    SELECT step, count(DISTINCT layer) AS layers, count(*) AS tensors,
        bool_or(nans + infs > 0) AS non_finite,
        sum(hash(module, role, amax / scale, l2 / scale, numel, nans + infs) >> 32)::BIGINT
            AS digest
    FROM {_UNSCALED.format("discarded")} GROUP BY step
"""
RANGES = f"""
    SELECT step, role, module, min(amin_nonzero / scale) AS least, max(amax / scale) AS amax,
        sum((l2 / scale) ** 2) AS squares, sum(numel - nans - infs)::BIGINT AS finite,
        sum(nans + infs)::BIGINT AS non_finite,
        coalesce(arg_max(tensor_id, amax), min(tensor_id)) AS tensor_id, min(layer) AS layer,
        min(rank) AS first_rank, min(execution_order) AS execution_order
    FROM {_UNSCALED} GROUP BY step, role, module
"""
_DIFFERENCES = """
    SELECT step, role, module, min(layer) AS layer, min(first_rank) AS first_rank,
        arg_min(execution_order, side) AS execution_order, count(*) = 1 AS alone,
        CASE WHEN count(*) = 1 OR min(non_finite) > 0 THEN NULL
            WHEN max(non_finite) > 0 THEN 'inf'::DOUBLE
            ELSE greatest(0, 1 - min(largest) / nullif(max(largest), 0),
                1 - min(rms) / nullif(max(rms), 0))
        END AS difference
    FROM (
        SELECT *, coalesce(amax, 0) AS largest,
            coalesce(sqrt(squares / nullif(finite, 0)), 0) AS rms
        FROM result
    )
    GROUP BY step, role, module
"""

# For each step: its `layers`, `tensors`, `non_finite` and `digest`.
Steps = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class Parting:
    """The first tensor, in order of execution, whose range differs by more than the tolerance."""

    step: int
    module: str
    role: str
    difference: float
    # Its row in the history.
    row: int


@dataclass(frozen=True)
class History:
    tolerance: float
    first: Parting | None
    shared_steps: int
    # Those that were read. They include the first parting and the step before it.
    steps: tuple[int, ...]
    # Modules or blocks in order of execution, so most come twice: forward, then backward.
    layers: tuple[str, ...]
    backward: tuple[bool, ...]
    # By row and step: the change in the largest magnitude or the RMS, over the larger side's.
    # It is infinite if one side has NaN or inf, and None if both do, or a side lacks the tensor.
    differences: tuple[tuple[float | None, ...], ...]


def whole_steps(scope: Scope) -> Steps:
    """Digest the covered steps, without those on which a trigger captured only a few layers."""
    rows = sorted(scope.summary(_DIGESTS).to_pylist(), key=lambda row: row["step"])
    most = max((row["layers"] for row in rows), default=0)
    return {row["step"]: row for row in rows if row["layers"] == most}


def compare_steps(
    sides: Sequence[Scope],
    steps: Sequence[Steps],
    tolerance: float,
    shown: int | None,
    blocks: bool,
) -> tuple[History, list[str]]:
    """Compare the steps that both sides have. The sentences say what could not be compared."""
    mine, theirs = steps
    shared = [step for step in mine if step in theirs]
    unequal = [step for step in shared if mine[step]["digest"] != theirs[step]["digest"]]
    count = max(4, min(MAX_STEPS, MAX_TENSORS // mine[shared[0]]["tensors"]))
    wanted = {*_spread(shared, count), *_spread(unequal, count // 2)}
    wanted |= {step for step in shared if step == shown}
    read, tables = set[int](), []
    while wanted := wanted - read:
        tables.append(_differences(sides, sorted(wanted)))
        read |= wanted
        cells = pa.concat_tables(tables)
        over = cells.filter(cells["difference"].to_numpy() > tolerance)
        if len(over):
            # Close in on the first one, from the last step before it that was read.
            first = int(over["step"].to_numpy().min())
            before = max((step for step in read if step < first), default=-1)
            wanted = {*_spread([step for step in unequal if before < step < first], count // 2)}
            wanted |= {*shared[: bisect.bisect_left(shared, first)][-1:]}
    history = _history(cells, tolerance, len(shared), blocks, execution_order(sides[0].run))
    end = history.first.step if history.first else shared[-1]
    unread = sum(step not in read for step in unequal if step <= end)
    broken = sum(mine[step]["non_finite"] and theirs[step]["non_finite"] for step in shared)
    counts = {
        "steps are on one side only": len(mine) + len(theirs) - 2 * len(shared),
        "tensors are on one side only": int(cells["alone"].to_numpy().sum()),
        "steps hold NaN or inf on both sides": broken,
        f"steps before {end} differ by an amount that was not read. Narrow the steps": unread,
    }
    return history, [f"{count:,} {words}." for words, count in counts.items() if count]


def _spread(steps: list[int], count: int) -> list[int]:
    """Choose evenly spaced ones, with the first and the last."""
    return [steps[round(i)] for i in np.linspace(0, len(steps) - 1, min(count, len(steps)))]


def _differences(sides: Sequence[Scope], steps: list[int]) -> pa.Table:
    both = []
    for number, side in enumerate(sides):
        scope = side.filtered(steps=steps)
        rows = scope.query(RANGES.format(scope.discarded))
        both.append(rows.append_column("side", [np.full(len(rows), number)]))
    return query_rows(pa.concat_tables(both), _DIFFERENCES)


def _history(
    cells: pa.Table, tolerance: float, shared: int, blocks: bool, order: ModuleOrder
) -> History:
    cells = cells.take(np.lexsort((execution_ranks(cells), cells["step"].to_numpy())))
    modules, roles = cells["module"].to_pylist(), cells["role"].to_pylist()
    places = [(m, role_named(role).is_backward) for m, role in zip(modules, roles, strict=True)]
    forward = sorted(dict.fromkeys(places), key=lambda place: order(place[0]))
    ordered = [own for own in forward if not own[1]] + [own for own in forward[::-1] if own[1]]
    blocks = blocks or len(ordered) > MAX_ROWS
    pooled = {(m, back): (enclosing_block(m) if blocks else m, back) for m, back in ordered}
    rows = list(dict.fromkeys(pooled.values()))
    # If even the blocks are too many, a row holds several and has the name of the first.
    stride = -(-len(rows) // MAX_ROWS)
    row_of = {row: number // stride for number, row in enumerate(rows)}
    at = np.array([row_of[pooled[place]] for place in places])
    steps, columns = np.unique(cells["step"].to_numpy(), return_inverse=True)
    values, grid = cells["difference"].to_numpy(), np.full((at.max() + 1, len(steps)), np.nan)
    np.fmax.at(grid, (at, columns), values)
    first = None
    for i in np.flatnonzero(values > tolerance)[:1]:
        first = Parting(int(steps[columns[i]]), modules[i], roles[i], float(values[i]), int(at[i]))
    layers, backward = zip(*rows[::stride], strict=True)
    differences = (tuple(None if v != v else six_digits(v) for v in row) for row in grid.tolist())
    return History(
        tolerance, first, shared, tuple(steps.tolist()), layers, backward, tuple(differences)
    )
