"""The channels, tokens and heads of raw tensors that stand out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from numscope.analysis.engine import raw
from numscope.analysis.engine.groups import non_finite_notes
from numscope.analysis.engine.interface import Result, public_analysis
from numscope.analysis.engine.scope import Scope
from numscope.config.options import Option
from numscope.config.values import integer, real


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
class Outliers(raw.TensorRow):
    """Channels are the columns of the tensor as a matrix, and tokens its rows.

    In attention, channel `head × width + i` is column i of that head.
    """

    channels: Profile
    tokens: Profile
    heads: Profile | None


@dataclass(frozen=True, kw_only=True)
class OutliersResult(Result):
    factor: float
    rows: tuple[Outliers, ...]


@public_analysis
def outliers(
    scope: Scope,
    *,
    factor: Annotated[
        float,
        Option(
            "An outlier's maximum is over so many times the median one",
            real(ge=1, le=1e30),
        ),
    ] = 6.0,
    top: Annotated[int, Option("How many of the largest to name", integer(ge=1, le=1000))] = 5,
    size: Annotated[int, Option("Most entries of a profile", integer(ge=1, le=65536))] = 64,
) -> OutliersResult:
    """Outlier channels, tokens and heads of each raw tensor."""
    scope = raw.raw_scope(raw.named_or_operands(scope))
    rows = _Profiles(factor, top, size).run(scope, Outliers, 3 * size + 12 * top)
    header = scope.header(*non_finite_notes(row.non_finite for row in rows))
    return OutliersResult(**header, factor=factor, rows=rows)


def as_matrix(x: raw.Tensor, row: raw.Row) -> raw.Tensor:
    """View a tensor as tokens × channels, with any heads side by side."""
    x = x.transpose(-3, -2).flatten(-2) if raw.has_heads(row) else x
    return x.reshape(-1, x.shape[-1] if x.dim() else 1)


@dataclass(frozen=True)
class _Profiles(raw.PerTensor[Outliers]):
    factor: float
    top: int
    size: int

    def describe(self, x: raw.Tensor, row: raw.Row, **fields: Any) -> Iterator[Outliers]:
        x = as_matrix(x, row)
        heads = row["shape"][-3] if raw.has_heads(row) else 0
        # Each is the maxima, and the sums of squares.
        channels, tokens = np.zeros((2, x.shape[1])), np.zeros((2, x.shape[0]))
        height = max(1, raw.CHUNK_VALUES // x.shape[1])
        for top in range(0, len(x), height):
            own = x[top : top + height].double().abs().nan_to_num(0, 0, 0).numpy()
            squares = own * own
            channels[0] = np.maximum(channels[0], own.max(0))
            channels[1] += squares.sum(0)
            tokens[:, top : top + height] = own.max(1), squares.sum(1)
        by_head = channels.reshape(2, heads or 1, -1)
        yield Outliers(
            **fields,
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
