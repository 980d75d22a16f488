"""Heat maps of a metric by layer and step or expert. A cell keeps the worst value that it pools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa

from numscope.analysis.engine import Scope, public_analysis
from numscope.analysis.engine.groups import by_depth, six_digits
from numscope.analysis.engine.interface import Answered, answered
from numscope.analysis.engine.non_finite import last_finite_step
from numscope.analysis.engine.outline import no_match, run_outline
from numscope.analysis.engine.schemes import RecipeName, shown_recipe
from numscope.analysis.engine.tasks.summaries import DISTINCT, Given, step_summary, with_given
from numscope.analysis.engine.versions import memoized
from numscope.config.options import Option
from numscope.errors import InputError, NotFoundError, did_you_mean
from numscope.schema.naming import enclosing_block
from numscope.store.read.run import RunReader

# It takes the arguments of `Scope.summary`.
Query = Callable[[str, str, Sequence[Any], Given], pa.Table]

# A cell takes up to 30 bytes.
MAX_CELLS = 2**15
MAX_ROWS = 512

# Of tensors that are equally bad, the first is taken.
_CELLS = """
    SELECT i, columns.number AS j,
        max({{'badness': badness, 'earliness': -tensor_id, 'value': value}})
            FILTER (badness IS NOT NULL) AS worst,
        min({{'x': x, 'order': execution_order, 'id': tensor_id}}) FILTER (broken) AS first_broken
    FROM ({}) JOIN (SELECT unnest(${}) AS label, unnest(${}) AS i) USING (label)
    JOIN columns ON x = columns.step
    GROUP BY i, j
"""
_MERGED_CELLS = """SELECT i, j, max(worst) AS worst, min(first_broken) AS first_broken FROM result
    GROUP BY i, j"""


@dataclass(frozen=True)
class Grid:
    rows: tuple[str, ...]
    # The first and the last of the steps, or experts, in each column. All but the last column have
    # `stride` of them.
    columns: tuple[tuple[int, int], ...]
    stride: int
    # By row, to 6 digits. None where there is no value.
    values: tuple[tuple[float | None, ...], ...]
    # The earliest tensor with a NaN or an inf, or else the worst.
    tensor_ids: tuple[tuple[int | None, ...], ...]
    # The row and the column of each cell with a NaN or an inf.
    non_finite: tuple[tuple[int, int], ...]


def in_one_query(sql: Callable[[str, Sequence[Any]], pa.Table]) -> Query:
    """Make a `Query` for rows that are too few to need summaries."""
    return lambda select, merge, parameters, given: sql(with_given(select, given), parameters)


def pooled_grid(
    run: RunReader,
    query: Query,
    source: str,
    parameters: Sequence[Any] = (),
    *,
    blocks: bool = False,
    most_columns: int = 128,
    most_cells: int = MAX_CELLS,
) -> tuple[Grid, list[int]]:
    """Pool the rows of the SQL `source` into a grid, and return it with every `x`.

    `source` has the columns label, x, value, badness, broken, tensor_id and execution_order.
    """
    select = f"SELECT label, x FROM ({source}) GROUP BY GROUPING SETS (label, x)"
    sides = query(select, DISTINCT, parameters, {})
    labels = by_depth(sides["label"].drop_null().to_pylist(), run)
    xs = sorted(sides["x"].drop_null().to_pylist())
    # A power of two, so that the columns of a growing run seldom change.
    stride = 1 << (max(len(xs) - 1, 0) // most_columns).bit_length()
    columns = [(xs[i], xs[i : i + stride][-1]) for i in range(0, len(xs), stride)]
    names, row_of = _rows(labels, blocks, min(MAX_ROWS, most_cells // max(len(columns), 1)))
    values: list[list[Any]] = [[None] * len(columns) for _ in names]
    ids, broken = [list(row) for row in values], []
    if labels and xs:
        select = _CELLS.format(source, len(parameters) + 1, len(parameters) + 2)
        given = {"columns": [(x, n // stride) for n, x in enumerate(xs)]}
        cells = query(select, _MERGED_CELLS, [*parameters, labels, row_of], given).flatten()
        wanted = cells.select(
            ["i", "j", "worst.value", "worst.earliness", "first_broken.x", "first_broken.id"]
        )
        for i, j, value, earliness, broken_at, first in zip(
            *wanted.to_pydict().values(), strict=True
        ):
            values[i][j] = None if value is None else six_digits(value)
            ids[i][j] = earliness and -earliness if first is None else first
            broken += [(i, j)] * (broken_at is not None)
    kept, kept_ids = tuple(map(tuple, values)), tuple(map(tuple, ids))
    return Grid(tuple(names), tuple(columns), stride, kept, kept_ids, tuple(sorted(broken))), xs


def _rows(labels: list[str], blocks: bool, most: int) -> tuple[list[str], list[int]]:
    """Name the grid's rows, and find the row of each label."""
    own = list(map(enclosing_block, labels)) if blocks or len(labels) > most else labels
    names = list(dict.fromkeys(own))
    stride = max(1, -(-len(names) // most))
    row_of = {name: i // stride for i, name in enumerate(names)}
    ends = ((names[i], names[i : i + stride][-1]) for i in range(0, len(names), stride))
    return [a if a == b else f"{a} … {b}" for a, b in ends], [row_of[name] for name in own]


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    worst: Literal["largest", "smallest", "farthest from zero"] = "largest"
    logarithmic: bool = False
    table: Literal["tensors", "format_errors", "statistics"] = "tensors"


_BUILT_IN = {
    Metric("amax", "largest magnitude", logarithmic=True): "amax",
    Metric("rms", "RMS", logarithmic=True): "rms",
    Metric("crest", "largest magnitude / RMS", logarithmic=True): "amax / nullif(rms, 0)",
    Metric("amin_nonzero", "smallest magnitude", "smallest", True): "amin_nonzero",
    Metric("range", "range (binades)"): "log2(amax / nullif(amin_nonzero, 0))",
    Metric("zeros_pct", "zeros (%)"): "100 * zeros / nullif(numel, 0)",
    Metric("non_finite", "NaNs and infs (values)"): "nans + infs",
    Metric("mean", "mean", "farthest from zero"): "mean",
    Metric("std", "standard deviation", logarithmic=True): "std",
    Metric("min", "smallest value", "smallest"): "min",
    Metric("max", "largest value"): "max",
    Metric("l1", "L1 norm", logarithmic=True): "l1",
    Metric("l2", "L2 norm", logarithmic=True): "l2",
    Metric("skewness", "skewness", "farthest from zero"): "skewness",
    Metric("kurtosis", "kurtosis", logarithmic=True): "kurtosis",
    Metric("sqnr_db", "SQNR (dB)", "smallest", table="format_errors"): "sqnr_db",
    Metric("underflow_pct", "underflow (%)", table="format_errors"): "underflow_pct",
    Metric("overflow_pct", "overflow (%)", table="format_errors"): "overflow_pct",
    Metric("subnormal_pct", "subnormal (%)", table="format_errors"): (
        "100 * subnormals / nullif(nonzero, 0)"
    ),
}
_BADNESS = {"largest": "value", "smallest": "-value", "farthest from zero": "abs(value)"}
_OWN = "own:"
# One for each product of a layer's experts, whether they are modules or slices of a weight.
_EXPERT_LABEL = r"""regexp_replace(
    CASE WHEN name IS NULL THEN module WHEN starts_with(name, module) THEN name
        ELSE module || '.' || name END,
    '(expert[^.]*\.)\d+', '\1*', 'i'
)"""
_FAMILY = r"regexp_replace({}, '^(.*?expert[^.]*)\..*', '\1', 'i')"
# An expert that never runs is known by its parameters, which may be a stack of all the experts.
_IDLE = f"""
    SELECT family, list(expert ORDER BY expert) FILTER (tokens = 0) AS experts, count(*) AS total
    FROM (
        SELECT {_FAMILY.format("module")} AS family, expert, coalesce(max(tokens), ?) AS tokens
        FROM (
            SELECT module, expert, tokens FROM chosen WHERE expert IS NOT NULL
            UNION ALL
            SELECT module, unnest(range(shape[1])), NULL FROM chosen
            WHERE role = 'param' AND component = 'routed_expert' AND expert IS NULL
                AND len(shape) = 3 AND coalesce(placement, 'replicate') = 'replicate'
        )
        GROUP BY ALL
    )
    GROUP BY family HAVING max(tokens) > 0 AND min(tokens) = 0
"""
# Adds a cell with this value for each idle expert.
_WITH_IDLE = f"""
    WITH seen AS ({{source}}) FROM seen UNION ALL BY NAME
    SELECT label, x, {{value}} AS value, value AS badness, false AS broken
    FROM (SELECT DISTINCT label, {_FAMILY.format("label")} AS family FROM seen)
    JOIN (SELECT unnest(${{n}}::VARCHAR[]) AS family, unnest(${{m}}::BIGINT[]) AS x) USING (family)
    ANTI JOIN seen USING (label, x)
"""
_EXPERTS_SIZE: dict[str, Any] = {"most_columns": 512, "most_cells": 2**14}

MetricName = Annotated[
    str, Option(f"One of {', '.join(m.name for m in _BUILT_IN)}; or own:NAME for a statistic")
]


@dataclass(frozen=True)
class MetricMap:
    """A heat map of the worst of one metric."""

    run: str
    metric: Metric
    # None unless the metric is an error of a recipe.
    recipe: str | None
    # All that can be chosen.
    metrics: tuple[Metric, ...]
    grid: Grid


@dataclass(frozen=True)
class IdleExperts:
    """Those of one layer's experts that got no tokens on a step."""

    layer: str
    step: int
    experts: tuple[int, ...]
    total: int


@dataclass(frozen=True)
class ExpertsResult(Answered, MetricMap):
    notes: tuple[str, ...]
    step: int
    roles: tuple[str, ...]
    # Columns are experts, as in `grid`. Tokens add up over ranks and micro-batches.
    tokens: Grid
    idle: tuple[IdleExperts, ...]


@memoized("tensors")
def metric_by_step(
    scope: Scope, metric: str, recipe: str | None, blocks: bool, cells: int
) -> tuple[MetricMap, list[int]]:
    """Map a metric by layer, or by block, and step. It also returns every step with a value."""
    fields, rows, parameters = _metric_rows(scope, metric, recipe)
    source = f"SELECT *, module AS label, step AS x FROM ({rows}) WHERE {scope.without_parameters}"
    grid, steps = pooled_grid(
        scope.run, scope.summary, source, parameters, blocks=blocks, most_cells=cells
    )
    return MetricMap(**fields, grid=grid), steps


@public_analysis
def experts(
    scope: Scope, *, metric: MetricName = "amax", recipe: RecipeName = None
) -> ExpertsResult:
    """The tokens of each expert, and the worst of a metric, on the last step that is covered."""
    if not (outline := run_outline(scope.run)).has_experts:
        raise NotFoundError(
            f"Run {scope.run.name!r} has no experts. They appear here when a mixture of experts is "
            "captured, with nothing to set."
        )
    step, why = expert_step(scope)
    if step is None:
        raise no_match(scope, "expert")
    roles = tuple(scope.where.roles or ["input"])
    scan = in_one_query(scope.filtered(steps=step, roles=roles).scan)
    fields, rows, parameters = _metric_rows(scope, metric, recipe)
    source = f"SELECT *, {_EXPERT_LABEL} AS label, expert AS x FROM ({rows}) WHERE x IS NOT NULL"
    tokens = f"""
        SELECT {_EXPERT_LABEL} AS label, expert AS x, sum(tokens)::BIGINT AS value,
            value AS badness, false AS broken, min(tensor_id) AS tensor_id, 0 AS execution_order
        FROM chosen WHERE expert IS NOT NULL GROUP BY label, x, role
    """
    notes = ("Ranks that number their own experts from 0 are pooled. Choose a rank to part them.",)
    idle = idle_experts(scope, step)
    pairs = [(own.layer, expert) for own in idle for expert in own.experts]

    def grid(source: str, value: str, *given: Any) -> Grid:
        filled = _WITH_IDLE.format(source=source, value=value, n=len(given) + 1, m=len(given) + 2)
        lists = ([pair[side] for pair in pairs] for side in (0, 1))
        return pooled_grid(scope.run, scan, filled, [*given, *lists], **_EXPERTS_SIZE)[0]

    values = grid(source, "NULL::DOUBLE", *parameters)
    fed = f"Every expert that was captured got tokens on step {step}."
    worst = describe_worst(values, fields["metric"], fields["recipe"], "in expert")
    return ExpertsResult(
        **fields,
        **answered(scope, describe_idle(idle) or fed, worst, why, is_bad=bool(values.non_finite)),
        grid=values,
        notes=notes if len(outline.ranks) > 1 and not scope.where.ranks else (),
        step=step,
        roles=roles,
        tokens=grid(tokens, "0"),
        idle=idle,
    )


def expert_step(scope: Scope) -> tuple[int | None, str | None]:
    """Find the last step to show experts on. A router that gets NaN sends all tokens one way."""
    step, why = last_finite_step(scope, "expert IS NOT NULL")
    return step if why else scope.last_step("expert IS NOT NULL"), why


def idle_experts(scope: Scope, step: int) -> tuple[IdleExperts, ...]:
    """Find the experts without tokens on a step. One that capture missed may have had some."""
    whole = scope.filtered(steps=step, roles=None, micro_batches=None)
    missed = [miss.module for miss in whole.completeness.misses if miss.module is not None]
    # Under a section's own roles, an expert may run and leave only its parameters' records.
    narrowed = any(own["roles"] for own in (scope.run.config.get("layers") or {}).values())
    rows = {row["family"]: row for row in whole.scan(_IDLE, [None if narrowed else 0]).to_pylist()}
    return tuple(
        IdleExperts(family, step, tuple(rows[family]["experts"]), rows[family]["total"])
        for family in by_depth(rows, scope.run)
        if not any(f"{module}.".startswith(f"{family}.") for module in missed)
    )


def describe_idle(idle: Sequence[IdleExperts]) -> str | None:
    if not idle:
        return None
    first, count = f"{idle[0].experts[0]} of {idle[0].layer}", sum(len(i.experts) for i in idle)
    if count == 1:
        return f"Expert {first} got no tokens on step {idle[0].step}."
    return f"{count:,} experts got no tokens on step {idle[0].step}, such as expert {first}."


def describe_worst(
    grid: Grid, metric: Metric, recipe: str | None, column: str, with_nan: bool = True
) -> str | None:
    """Say where a grid first has a NaN or an inf, and where its worst finite value lies."""

    def place(i: int, j: int) -> str:
        first, last = grid.columns[j]
        where = f"{column} {first}" if first == last else f"{column}s {first} to {last}"
        return f"{where}, in {grid.rows[i] or 'the model itself'}"

    sentences, values = [], np.array(grid.values, float)
    if grid.non_finite and with_nan:
        i, j = min(grid.non_finite, key=lambda c: (c[1], grid.tensor_ids[c[0]][c[1]] or 0))
        sentences.append(f"The first NaN or inf of this map is {place(i, j)}.")
    if np.isfinite(values).any():
        badness = {"largest": values, "smallest": -values}.get(metric.worst, abs(values))
        i, j = divmod(int(np.where(np.isfinite(values), badness, -np.inf).argmax()), len(values[0]))
        what = f"{metric.label}{f' in {recipe}' if recipe else ''}"
        start = "Where it is finite, the" if grid.non_finite else "The"
        sentences.append(f"{start} {what} is at its worst {place(i, j)}: {values[i, j]:.3g}.")
    return " ".join(sentences) or None


def _metric_rows(
    scope: Scope, name: str, typed: str | None
) -> tuple[dict[str, Any], str, list[Any]]:
    """Return the first fields of a `MetricMap`, and SQL for its values with the parameters."""
    known = {metric.name: metric for metric in _available_metrics(scope.run)}
    if (metric := known.get(name)) is None:
        raise InputError(
            f"There is no metric {name[:80]!r}.{did_you_mean(name, known)} "
            f"Choose from {', '.join(known)}."
        )
    recipe = shown_recipe(scope.run, typed) if metric.table == "format_errors" else None
    place = (
        "tensor_id, module, name, expert, role, step, execution_order, nans + infs > 0 AS broken"
    )
    if metric.table == "tensors":
        rows, parameters = f"SELECT {place}, {_BUILT_IN[metric]} AS value FROM chosen", []
    else:
        own = metric.table == "statistics"
        value, key = ("value", "name") if own else (_BUILT_IN[metric], "recipe")
        joined = f"SELECT tensor_id, {value} AS value FROM {metric.table} WHERE {key} = $1"
        rows = f"SELECT {place}, value FROM chosen JOIN ({joined}) USING (tensor_id)"
        parameters = [metric.label if own else recipe]
    rows = f"SELECT *, {_BADNESS[metric.worst]} AS badness FROM ({rows} WHERE NOT discarded)"
    fields = {"run": scope.run.name, "metric": metric, "recipe": recipe}
    return fields | {"metrics": tuple(known.values())}, rows, parameters


@memoized("tensors")
def _available_metrics(run: RunReader) -> tuple[Metric, ...]:
    first = "SELECT DISTINCT name FROM {} ORDER BY 1 LIMIT 100"
    own = step_summary(run, first.format("statistics"), first.format("result"))["name"].to_pylist()
    return (*_BUILT_IN, *(Metric(_OWN + name, name, table="statistics") for name in own))
