"""Heat maps of a bounded size. A cell that stands for several values keeps the worst."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from numscope.analysis.engine.groups import by_depth, enclosing_block, six_digits

Query = Callable[[str, Sequence[Any]], pa.Table]

# A cell takes up to 30 bytes.
MAX_CELLS = 2**15
MAX_ROWS = 512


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


def pooled_grid(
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
    sides = query(f"SELECT label, x FROM ({source}) GROUP BY GROUPING SETS (label, x)", parameters)
    labels = by_depth(sides["label"].drop_null().to_pylist())
    xs = sorted(sides["x"].drop_null().to_pylist())
    # A power of two, so that the columns of a growing run seldom change.
    stride = 1 << (max(len(xs) - 1, 0) // most_columns).bit_length()
    columns = [(xs[i], xs[i : i + stride][-1]) for i in range(0, len(xs), stride)]
    names, row_of = _rows(labels, blocks, min(MAX_ROWS, most_cells // max(len(columns), 1)))
    values: list[list[Any]] = [[None] * len(columns) for _ in names]
    ids, broken = [list(row) for row in values], []
    if labels and xs:
        a, b, c, d = (f"unnest(${len(parameters) + n})" for n in range(1, 5))
        cells = query(
            f"""SELECT i, j, arg_max(value, badness) AS value, bool_or(broken) AS broken,
                coalesce(
                    arg_min(tensor_id, x * 1e9::DOUBLE + execution_order) FILTER (broken),
                    arg_max(tensor_id, badness)
                ) AS tensor_id
            FROM ({source})
            JOIN (SELECT {a} AS label, {b} AS i) USING (label)
            JOIN (SELECT {c} AS x, {d} AS j) USING (x)
            GROUP BY i, j ORDER BY i, j""",
            [*parameters, labels, row_of, xs, [n // stride for n in range(len(xs))]],
        )
        for i, j, value, bad, tensor_id in zip(*cells.to_pydict().values(), strict=True):
            values[i][j], ids[i][j] = None if value is None else six_digits(value), tensor_id
            broken += [(i, j)] * bool(bad)
    kept, kept_ids = tuple(map(tuple, values)), tuple(map(tuple, ids))
    return Grid(tuple(names), tuple(columns), stride, kept, kept_ids, tuple(broken)), xs


def _rows(labels: list[str], blocks: bool, most: int) -> tuple[list[str], list[int]]:
    """Name the grid's rows, and find the row of each label."""
    own = list(map(enclosing_block, labels)) if blocks or len(labels) > most else labels
    names = list(dict.fromkeys(own))
    stride = max(1, -(-len(names) // most))
    row_of = {name: i // stride for i, name in enumerate(names)}
    ends = ((names[i], names[i : i + stride][-1]) for i in range(0, len(names), stride))
    return [a if a == b else f"{a} … {b}" for a, b in ends], [row_of[name] for name in own]
