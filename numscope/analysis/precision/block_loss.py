"""Where in a raw tensor a recipe loses the most: a map of its blocks."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from numscope.analysis.engine import Result, Scope, public_analysis, raw
from numscope.analysis.engine.groups import non_finite_notes
from numscope.analysis.engine.schemes import find_scheme, recipe_option
from numscope.analysis.precision.columns import decibels
from numscope.analysis.precision.measuring import history
from numscope.config.options import Option
from numscope.config.values import integer
from numscope.errors import InputError
from numscope.formats import OperandCast, Scheme, casts_for_role
from numscope.formats.roles import RoleKind, role_named
from numscope.schema.records import sqnr_db

_Map = tuple[tuple[float, ...], ...]
# A recipe with one scale has no blocks, so its map is of runs of this length.
NOMINAL_BLOCK = 32


@dataclass(frozen=True)
class WorstBlock:
    """A block, by its first row and column in the tensor as a matrix, with any heads stacked."""

    row: int
    column: int
    sqnr_db: float
    # Its share of the tensor's squared error.
    error_pct: float


@dataclass(frozen=True, kw_only=True)
class BlockLoss(raw.TensorRow):
    operand_recipe: str
    gemm: str | None
    # Rows and columns: of values in a block, and of blocks in a cell of the maps.
    block: tuple[int, int]
    cell: tuple[int, int]
    sqnr_db: float | None
    lowest_sqnr: WorstBlock
    largest_error: WorstBlock
    # For each cell, its worst block's SQNR (infinite without an error), and its share of the error.
    # A block of nothing but NaN, inf and zero has an SQNR of NaN, and is the worst.
    sqnr_db_map: _Map
    error_pct_map: _Map


@dataclass(frozen=True, kw_only=True)
class BlockLossResult(Result):
    recipe: str
    rows: tuple[BlockLoss, ...]


@public_analysis
def block_loss(
    scope: Scope,
    *,
    recipe: Annotated[str | Scheme, recipe_option("A recipe, a preset or a scheme")] = "mxfp4",
    size: Annotated[int, Option("Most cells along a side of a map", integer(ge=1, le=1024))] = 16,
) -> BlockLossResult:
    """A map of a recipe's loss, block by block, for each raw tensor and GEMM."""
    scope = scope if scope.where.tensor_ids else raw.operand_scope(scope)
    scheme = find_scheme(scope.run, recipe)
    if delayed := history.delayed_recipes([scheme]):
        raise InputError(
            f"{delayed[0].name} scales by earlier steps, and this looks at each tensor alone. Use "
            "fp8, or the delayed-scaling analysis."
        )
    scope = raw.raw_scope(scope)
    rows = _Maps(scheme, size).run(scope, BlockLoss, 4 * size * size)
    header = scope.header(*non_finite_notes(row.non_finite for row in rows))
    return BlockLossResult(**header, recipe=scheme.name, rows=rows)


@dataclass(frozen=True)
class _Maps(raw.PerTensor[BlockLoss]):
    scheme: Scheme
    size: int

    def describe(self, x: raw.Tensor, row: raw.Row, **fields: Any) -> list[BlockLoss]:
        # A tensor that was named by its id may be no operand.
        role = row["role"] if role_named(row["role"]).kind is RoleKind.OPERAND else "custom"
        return [
            self._cast_map(x, row, cast, fields) for cast in casts_for_role(role, (self.scheme,))
        ]

    def _cast_map(
        self, x: raw.Tensor, row: raw.Row, cast: OperandCast, fields: dict[str, Any]
    ) -> BlockLoss:
        from numscope.kernels.gemm import round_along

        heads, axis = raw.has_heads(row), -1 if cast.axis is None else cast.axis
        # Each head is a matrix of its own, whose blocks end where it does.
        matrices = x if heads or x.dim() < 2 else x.flatten(0, -2)
        y = round_along(matrices, cast.recipe, -1 if axis else -2)
        columns = x.shape[-1] if x.dim() else 1
        height = x.shape[-2] if heads else x.numel() // columns
        x, y = x.reshape(-1, columns), y.reshape(-1, columns)
        block = _block_shape(cast, axis, height, columns)
        tops = (np.arange(0, len(x), height)[:, None] + np.arange(0, height, block[0])).ravel()
        lefts = np.arange(0, columns, block[1])
        signal, noise = _energies(x, y, tops, lefts)
        ratio = noise / np.where(signal > 0, signal, np.inf)
        if row["nans"] or row["infs"]:
            broken = np.logical_or.reduceat(~x.float().isfinite().numpy(), lefts, 1)
            # Nothing is left of such a block to have an error, which does not make it flawless.
            ratio[np.logical_or.reduceat(broken, tops, 0) & (signal == 0)] = np.nan
        shares = 100 * noise / (noise.sum() or 1)
        cell = -(-len(tops) // self.size), -(-len(lefts) // self.size)

        def cells(how: np.ufunc, values: np.ndarray) -> np.ndarray:
            values = how.reduceat(values, np.arange(0, len(tops), cell[0]), 0)
            return how.reduceat(values, np.arange(0, len(lefts), cell[1]), 1)

        def worst(values: np.ndarray) -> WorstBlock:
            i, j = np.unravel_index(values.argmax(), values.shape)
            return WorstBlock(
                int(tops[i]), int(lefts[j]), float(decibels(ratio[i, j])), shares[i, j]
            )

        return BlockLoss(
            **fields,
            operand_recipe=cast.recipe.name,
            gemm=cast.gemm and cast.gemm.value,
            block=block,
            cell=cell,
            sqnr_db=sqnr_db(signal.sum(), noise.sum()),
            lowest_sqnr=worst(ratio),
            largest_error=worst(noise),
            sqnr_db_map=decibels(cells(np.maximum, ratio)).tolist(),
            error_pct_map=cells(np.add, shares).tolist(),
        )


def _block_shape(cast: OperandCast, axis: int, height: int, columns: int) -> tuple[int, int]:
    block = cast.recipe.block
    whole = height if axis == 0 else columns
    length = block if isinstance(block, int) else whole if block == "row" else NOMINAL_BLOCK
    if cast.recipe.square:
        return length, length
    return (length, 1) if axis == 0 else (1, length)


def _energies(x: raw.Tensor, y: raw.Tensor, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
    """Sum the squares of each block's finite values, and of their errors. NaN comes back as 0."""
    found = np.empty((2, len(tops), len(lefts)))
    ends = np.append(tops, len(x))
    stride = max(1, math.floor(raw.CHUNK_VALUES * len(tops) / x.numel()))
    for first in range(0, len(tops), stride):
        own = slice(first, first + stride)
        rows = slice(ends[first], ends[min(first + stride, len(tops))])
        values, back = x[rows].double(), y[rows].double().nan_to_num(0, 0, 0)
        for index, part in enumerate((values, values - back)):
            squares = np.add.reduceat(part.nan_to_num(0, 0, 0).numpy() ** 2, lefts, 1)
            found[index, own] = np.add.reduceat(squares, tops[own] - rows.start, 0)
    return found
