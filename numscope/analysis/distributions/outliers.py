"""The channels, tokens and heads of raw tensors that stand out."""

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
from numscope.analysis.engine.scope import Scope
from numscope.analysis.engine.tasks.map_reduce import reduce_pieces
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.config.options import Option, RunName, checked
from numscope.store.read.store import Store

# Values that are widened to float64 at once.
PIECE = 2**22


@dataclass(frozen=True)
class Outlier:
    index: int
    amax: float
    # Over the median of the non-zero maxima of its kind.
    ratio: float
    # Its share of the tensor's sum of squares.
    energy_pct: float


@dataclass(frozen=True)
class Profile:
    """The channels, the tokens or the heads of one tensor. NaN and inf count as zero."""

    count: int
    median_amax: float
    # How many have a ratio over the factor.
    outliers: int
    largest: tuple[Outlier, ...]
    # The maximum of each run of `stride` of them.
    stride: int
    amax: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Outliers(Group):
    """Channels are the columns of the tensor as a matrix, and tokens its rows.

    In attention, channel `head × width + i` is column i of that head.
    """

    tensor_id: int
    shape: tuple[int, ...]
    non_finite: int
    channels: Profile
    tokens: Profile
    heads: Profile | None


@dataclass(frozen=True, kw_only=True)
class OutliersResult(Result):
    factor: float
    rows: tuple[Outliers, ...]


@checked
def outliers(
    store: Store,
    run: RunName = None,
    *,
    where: Filter | None = None,
    factor: Annotated[
        float,
        Option(
            "An outlier's maximum is over so many times the median one",
            Annotated[float, Field(ge=1, le=1e30)],
        ),
    ] = 6.0,
    top: Annotated[
        int, Option("How many of the largest to name", Annotated[int, Field(ge=1, le=1000)])
    ] = 5,
    size: Annotated[
        int, Option("Most entries of a profile", Annotated[int, Field(ge=1, le=65536)])
    ] = 64,
) -> OutliersResult:
    """Outlier channels, tokens and heads of each raw tensor."""
    chosen = where is not None and (where.roles or where.tensor_ids)
    every = Scope(store, run, where) if chosen else raw.operand_scope(store, run, where)
    scope = raw.raw_scope(every)
    raw.check_size(scope, 3 * size + 12 * top)
    found = reduce_pieces(scope.run, scope.pieces, _Profiles(factor, top, size))
    rows = in_order(raw.unpacked(found, Outliers))
    return OutliersResult(
        run=scope.run.run,
        steps=scope.steps,
        notes=(*scope.notes, *non_finite_notes(row.non_finite for row in rows)),
        factor=factor,
        rows=rows,
    )


def as_matrix(x: raw.Tensor, row: raw.Row) -> raw.Tensor:
    """Tokens × channels, with any heads side by side."""
    x = x.transpose(-3, -2).flatten(-2) if raw.has_heads(row) else x
    return x.reshape(-1, x.shape[-1] if x.dim() else 1)


@dataclass(frozen=True)
class _Profiles:
    factor: float
    top: int
    size: int

    def of_piece(self, piece: SegmentTask) -> pa.Table:
        rows = piece.rows([*FIELDS, *raw.COLUMNS, "nans", "infs"]).to_pylist()
        return raw.packed(self._of_tensor(piece, row) for row in rows)

    def merge(self, rows: pa.Table) -> pa.Table:
        return rows

    def _of_tensor(self, piece: SegmentTask, row: raw.Row) -> Outliers:
        x = as_matrix(piece.segment.tensor(row), row)
        heads = row["shape"][-3] if raw.has_heads(row) else 0
        # Each is the maxima, and the sums of squares.
        channels, tokens = np.zeros((2, x.shape[1])), np.zeros((2, x.shape[0]))
        height = max(1, PIECE // x.shape[1])
        for top in range(0, len(x), height):
            own = x[top : top + height].double().abs().nan_to_num(0, 0, 0).numpy()
            squares = own * own
            channels[0] = np.maximum(channels[0], own.max(0))
            channels[1] += squares.sum(0)
            tokens[:, top : top + height] = own.max(1), squares.sum(1)
        by_head = channels.reshape(2, heads or 1, -1)
        return Outliers(
            **group_of(row),
            tensor_id=row["tensor_id"],
            shape=tuple(row["shape"]),
            non_finite=row["nans"] + row["infs"],
            channels=self._profile(*channels),
            tokens=self._profile(*tokens),
            heads=self._profile(by_head[0].max(1), by_head[1].sum(1)) if heads else None,
        )

    def _profile(self, amax: np.ndarray, energy: np.ndarray) -> Profile:
        # Padding tokens and dead channels are all zero, and would make every other an outlier.
        median = float(np.median(amax[amax > 0])) if amax.any() else 0.0
        largest = [i for i in np.argsort(-amax, kind="stable")[: self.top].tolist() if amax[i]]
        shares, stride = 100 * energy / (energy.sum() or 1), -(-len(amax) // self.size)
        return Profile(
            count=len(amax),
            median_amax=median,
            outliers=int((amax > self.factor * median).sum()),
            largest=tuple(Outlier(i, amax[i], amax[i] / median, shares[i]) for i in largest),
            stride=stride,
            amax=tuple(np.maximum.reduceat(amax, np.arange(0, len(amax), stride)).tolist()),
        )
