"""Where in a raw tensor a recipe loses the most: a map of its blocks."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from numscope.analysis.engine import raw
from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.groups import (
    FIELDS,
    Group,
    Result,
    group_of,
    in_order,
    non_finite_notes,
)
from numscope.analysis.engine.schemes import recipe_option, scheme_of
from numscope.analysis.engine.scope import Scope
from numscope.analysis.engine.tasks.map_reduce import reduce_pieces
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.config.options import Option, RunName, checked
from numscope.formats import OperandCast, Scheme, casts_for_role
from numscope.formats.roles import RoleKind, role_named
from numscope.schema.records import sqnr_db
from numscope.store.read.store import Store

Grid = tuple[tuple[float, ...], ...]
# A recipe with one scale has no blocks, so its map is of runs of this length.
NOMINAL_BLOCK = 32
PIECE = 2**22


@dataclass(frozen=True)
class Block:
    """By its first row and column in the tensor as a matrix, with any heads below one another."""

    row: int
    column: int
    sqnr_db: float
    # Its share of the tensor's squared error.
    error_pct: float


@dataclass(frozen=True, kw_only=True)
class BlockLoss(Group):
    tensor_id: int
    shape: tuple[int, ...]
    non_finite: int
    operand_recipe: str
    gemm: str | None
    # Rows and columns: of values in a block, and of blocks in a cell of the maps.
    block: tuple[int, int]
    cell: tuple[int, int]
    sqnr_db: float | None
    lowest_sqnr: Block
    largest_error: Block
    # For each cell, its worst block's SQNR (infinite without an error), and its share of the error.
    # A block of nothing but NaN, inf and zero has an SQNR of NaN, and is the worst.
    sqnr_db_map: Grid
    error_pct_map: Grid


@dataclass(frozen=True, kw_only=True)
class BlockLossResult(Result):
    recipe: str
    rows: tuple[BlockLoss, ...]


@checked
def block_loss(
    store: Store,
    run: RunName = None,
    *,
    recipe: Annotated[str | Scheme, recipe_option("A recipe or a preset")] = "mxfp4",
    where: Filter | None = None,
    size: Annotated[
        int, Option("Most cells along a side of a map", Annotated[int, Field(ge=1, le=1024)])
    ] = 16,
) -> BlockLossResult:
    """A map of a recipe's loss, block by block, for each raw tensor and GEMM."""
    chosen = where is not None and where.tensor_ids
    every = Scope(store, run, where) if chosen else raw.operand_scope(store, run, where)
    scheme = scheme_of(every.run, recipe)
    raw.refuse_delayed(scheme.recipes)
    scope = raw.raw_scope(every)
    raw.check_size(scope, 4 * size * size)
    found = reduce_pieces(scope.run, scope.pieces, _Maps(scheme, size))
    rows = in_order(raw.unpacked(found, BlockLoss))
    return BlockLossResult(
        run=scope.run.run,
        steps=scope.steps,
        notes=(*scope.notes, *non_finite_notes(row.non_finite for row in rows)),
        recipe=scheme.name,
        rows=rows,
    )


@dataclass(frozen=True)
class _Maps:
    scheme: Scheme
    size: int

    def of_piece(self, piece: SegmentTask) -> pa.Table:
        maps = []
        for row in piece.rows([*FIELDS, *raw.COLUMNS, "nans", "infs"]).to_pylist():
            # A tensor that was named by its id may be no operand.
            role = row["role"] if role_named(row["role"]).kind is RoleKind.OPERAND else "custom"
            x = piece.segment.tensor(row)
            maps += [self._map(row, x, use) for use in casts_for_role(role, (self.scheme,))]
        return raw.packed(maps)

    def merge(self, rows: pa.Table) -> pa.Table:
        return rows

    def _map(self, row: raw.Row, x: raw.Tensor, use: OperandCast) -> BlockLoss:
        heads, axis = raw.has_heads(row), -1 if use.axis is None else use.axis
        y = raw.rounded(x, use.recipe, axis, heads)
        columns = x.shape[-1] if x.dim() else 1
        height = x.shape[-2] if heads else x.numel() // columns
        x, y = x.reshape(-1, columns), y.reshape(-1, columns)
        block = _block_shape(use, axis, height, columns)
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

        def worst(values: np.ndarray) -> Block:
            i, j = np.unravel_index(values.argmax(), values.shape)
            return Block(int(tops[i]), int(lefts[j]), float(_decibels(ratio[i, j])), shares[i, j])

        return BlockLoss(
            **group_of(row),
            tensor_id=row["tensor_id"],
            shape=tuple(row["shape"]),
            non_finite=row["nans"] + row["infs"],
            operand_recipe=use.recipe.name,
            gemm=use.gemm and use.gemm.value,
            block=block,
            cell=cell,
            sqnr_db=sqnr_db(signal.sum(), noise.sum()),
            lowest_sqnr=worst(ratio),
            largest_error=worst(noise),
            sqnr_db_map=_decibels(cells(np.maximum, ratio)).tolist(),
            error_pct_map=cells(np.add, shares).tolist(),
        )


def _block_shape(use: OperandCast, axis: int, height: int, columns: int) -> tuple[int, int]:
    block = use.recipe.block
    whole = height if axis == 0 else columns
    length = block if isinstance(block, int) else whole if block == "row" else NOMINAL_BLOCK
    if use.recipe.square:
        return length, length
    return (length, 1) if axis == 0 else (1, length)


def _energies(x: raw.Tensor, y: raw.Tensor, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
    """Of each block's finite values and of their errors. One that comes back as NaN is lost."""
    found = np.empty((2, len(tops), len(lefts)))
    ends = np.append(tops, len(x))
    stride = max(1, math.floor(PIECE * len(tops) / x.numel()))
    for first in range(0, len(tops), stride):
        own = slice(first, first + stride)
        rows = slice(ends[first], ends[min(first + stride, len(tops))])
        values, back = x[rows].double(), y[rows].double().nan_to_num(0, 0, 0)
        for index, part in enumerate((values, values - back)):
            squares = np.add.reduceat(part.nan_to_num(0, 0, 0).numpy() ** 2, lefts, 1)
            found[index, own] = np.add.reduceat(squares, tops[own] - rows.start, 0)
    return found


def _decibels(ratio: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return -10 * np.log10(ratio) + 0.0
