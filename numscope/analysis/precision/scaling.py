"""Sweeps one power-of-two scale over a tensor, or over a group that would share it."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from numscope.analysis.engine import Result, Scope, pooling, public_analysis, raw
from numscope.analysis.engine.groups import DEFAULT_BY, By, Group, group_fields, in_order
from numscope.analysis.engine.schemes import MAX_MANTISSA_BITS, find_recipe, recipe_option
from numscope.analysis.precision.overflow import noise_db
from numscope.config.options import Option
from numscope.config.values import integer
from numscope.errors import InputError
from numscope.formats import ElementFormat, Recipe
from numscope.formats.elements import FLOAT_FORMATS
from numscope.kernels.casts import lower
from numscope.schema.fingerprint import Encoding
from numscope.store.read.run import RunReader

_Exponent = integer(ge=-200, le=200)
# The columns that `loops.sweep_scales` fills.
_SUMS = ("squared", "absolute", "product", "energy", "underflow", "overflow", "subnormal", "most")
# Without a range, the sweep starts at least this many binades into clipping.
CLIPPED_BINADES = 4


@dataclass(frozen=True)
class ScalePoint:
    """The errors when finite values are divided by 2^exponent, cast, and multiplied back."""

    exponent: int
    mse: float
    sqnr_db: float
    # None if every value becomes zero.
    cosine: float | None
    # 10 log10(amax² / mse).
    psnr_db: float
    mean_error: float
    max_error: float
    overflow_pct: float
    underflow_pct: float
    subnormal_pct: float


@dataclass(frozen=True, kw_only=True)
class Sweep(Group):
    tensors: int
    amax: float
    # The least exponent under which no value is past the format's maximum.
    fitting_exponent: int
    # The least MSE. Among equals, the one that leaves the most headroom.
    best: ScalePoint
    points: tuple[ScalePoint, ...]
    exact: bool


@dataclass(frozen=True, kw_only=True)
class ScalingResult(Result):
    element: str
    rows: tuple[Sweep, ...]


@public_analysis
def scaling(
    scope: Scope,
    *,
    element: Annotated[
        str | Recipe, recipe_option("A float format, or a recipe whose elements to use")
    ] = "e4m3",
    by: By = DEFAULT_BY,
    low: Annotated[int | None, Option("The first exponent. Default: clipping", _Exponent)] = None,
    high: Annotated[int | None, Option("The last. Default: all underflows", _Exponent)] = None,
) -> ScalingResult:
    """Sweep the scale's exponent: the errors at each, and the best."""
    if low is not None and high is not None and low > high:
        raise InputError(f"low must not be over high, but they are {low} and {high}.")
    scope = raw.named_or_operands(scope)
    grid = _element(scope.run, element)
    job = pooling.Pooling(tuple(by), "values", skip_discarded=True)
    found, rows, coarse, empty = scope.map_reduce(job), [], 0, 0
    for figures, values, counts in pooling.pools(found, job.keys):
        if figures["rounded"] and grid.mantissa_bits > MAX_MANTISSA_BITS:
            coarse += 1
        elif not figures["amax"]:
            empty += 1
        else:
            rows.append(_sweep(figures, values, counts, grid, low, high))
    notes = pooling.notes_for(found)
    if coarse:
        notes.append(
            f"The fingerprints of float32 tensors are too coarse for {grid.name}, so {coarse:,} "
            "groups are left out. Capture under bfloat16 autocast, or use the loss-scale analysis."
        )
        if not rows:
            raise InputError(notes[-1])
    if empty:
        notes.append("Groups with no finite value but zero are left out.")
    return ScalingResult(**scope.header(*notes), element=grid.name, rows=in_order(rows, scope.run))


def _element(run: RunReader, typed: str | Recipe) -> ElementFormat:
    named = FLOAT_FORMATS.get(typed.strip().lower()) if isinstance(typed, str) else None
    chosen = named or find_recipe(run, typed)
    grid = chosen.grid if isinstance(chosen, Recipe) else chosen
    if grid.integer or grid.max_exponent > 64:
        raise InputError(
            f"A sweep is of a float format that needs a scale, which {chosen.name} is not. Use "
            f"one of {', '.join(name for name in FLOAT_FORMATS if name != 'bf16')}."
        )
    return grid


def _sweep(
    figures: dict[str, Any],
    values: np.ndarray,
    counts: np.ndarray,
    grid: ElementFormat,
    low: int | None,
    high: int | None,
) -> Sweep:
    from numscope.analysis.engine import loops
    from numscope.kernels.cpu.lowering import as_array

    n, amax = figures["finite"], figures["amax"]
    magnitudes, weights = np.abs(values[values != 0]), counts[values != 0].astype(float)
    # A float32's fingerprint has its maximum rounded.
    magnitudes[magnitudes == magnitudes.max()] = amax
    signal, nonzero = float((magnitudes**2 * weights).sum()), float(weights.sum())
    fitting = math.frexp(amax)[1] - 1 - grid.max_exponent
    fitting += math.ldexp(grid.max_value, fitting) < amax
    # Clipping can pay until it reaches the bulk of the values.
    bulk = math.frexp(math.sqrt(signal / nonzero))[1] - 2 - grid.max_exponent
    vanished = math.frexp(amax)[1] + 1 - round(math.log2(grid.min_positive))
    first = min(fitting - CLIPPED_BINADES, bulk, math.inf if high is None else high)
    first = int(first) if low is None else low
    exponents = np.arange(first, 1 + (max(vanished, first) if high is None else high))
    sums = np.zeros((len(exponents), len(_SUMS)))
    casts = as_array((lower(Recipe(grid.name, grid), -1, Encoding.BF16),))
    loops.sweep_scales(magnitudes, weights, np.ldexp(1.0, exponents), casts, sums)
    points = []
    for exponent, row in zip(exponents.tolist(), sums.tolist(), strict=True):
        own = dict(zip(_SUMS, row, strict=True))
        norms = math.sqrt(signal) * math.sqrt(own["energy"])
        points.append(
            ScalePoint(
                exponent=exponent,
                mse=own["squared"] / n,
                sqnr_db=noise_db(own["squared"] / signal),
                cosine=min(1.0, own["product"] / norms) if norms else None,
                psnr_db=noise_db(own["squared"] / n / amax**2),
                mean_error=own["absolute"] / n,
                max_error=own["most"],
                **{f"{name}_pct": 100 * own[name] / nonzero for name in _SUMS[4:7]},
            )
        )
    return Sweep(
        **group_fields(figures),
        tensors=figures["tensors"],
        amax=amax,
        fitting_exponent=fitting,
        best=min(points, key=lambda point: (point.mse, point.underflow_pct, -point.exponent)),
        points=tuple(points),
        exact=not figures["rounded"],
    )
