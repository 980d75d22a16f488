"""All that the store knows of one tensor, with a histogram from its fingerprint."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numscope.analysis.engine.schemes import find_recipe
from numscope.analysis.engine.scope import open_tensor_run
from numscope.formats import ElementFormat, Scaling
from numscope.schema.fingerprint import Fingerprint
from numscope.store.read.run import RunReader
from numscope.store.read.segments import find_tensor
from numscope.store.read.store import Store


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` finite values have a magnitude from 2^exponents[i] up to twice that."""

    exponents: tuple[int, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Range:
    """The magnitudes that a format holds under one scale."""

    recipe: str
    zero_below: float
    normal_from: float
    largest: float
    # For a block recipe: `largest` or `smallest`, of the scales of the tensor's blocks.
    block: str | None = None
    gemm: str | None = None

    @classmethod
    def scaled(cls, recipe: str, grid: ElementFormat, scale: float = 1.0, **about: Any) -> "Range":
        edges = grid.min_positive / 2, grid.min_normal, grid.max_value
        return cls(recipe, *(scale * edge for edge in edges), **about)  # type: ignore[arg-type]


@dataclass(frozen=True)
class TensorView:
    # Its rows of `tensors` and of `format_errors`.
    tensor: dict[str, Any]
    errors: tuple[dict[str, Any], ...]
    histogram: Histogram
    ranges: tuple[Range, ...]


def binade_histogram(fingerprint: Fingerprint) -> Histogram:
    values = fingerprint.values
    kept = np.isfinite(values) & (values != 0)
    if not kept.any():
        return Histogram((), ())
    exponents = np.frexp(values[kept])[1] - 1
    counts = np.zeros(exponents.max() - exponents.min() + 1, np.int64)
    np.add.at(counts, exponents - exponents.min(), fingerprint.counts[kept])
    return Histogram(tuple(range(exponents.min(), exponents.max() + 1)), tuple(counts.tolist()))


def tensor_view(store: Store, tensor_id: int) -> TensorView:
    """A tensor's rows, its histogram, and the ranges that recipes give it."""
    return describe_tensor(open_tensor_run(store, None, [tensor_id]), tensor_id)


def describe_tensor(run: RunReader, tensor_id: int) -> TensorView:
    segment, row = find_tensor(run.files, tensor_id)
    own, place = "WHERE step = ? AND tensor_id = ?", [row["step"], tensor_id]
    errors = run.rows(f"FROM format_errors {own}", place)
    return TensorView(
        tensor=run.rows(f"FROM tensors {own}", place)[0],
        errors=tuple(errors),
        histogram=binade_histogram(segment.fingerprints([row])[0]),
        ranges=tuple(held for error in errors for held in _ranges(run, error)),
    )


def _ranges(run: RunReader, error: dict[str, Any]) -> list[Range]:
    name, recipe = error["recipe"], find_recipe(run, error["operand_recipe"])
    if recipe.scaling is Scaling.NONE:
        return [Range.scaled(name, recipe.grid, 2.0**-recipe.shift)]
    # A rotation or a zero point moves the values before they are rounded.
    moved = recipe.hadamard or (recipe.scaling is Scaling.INTEGER and not recipe.symmetric)
    if moved or not error["scale_max"]:
        return []
    if error["blocks"] is None:
        return [Range.scaled(name, recipe.grid, error["scale_max"])]
    scales = {"largest": error["scale_max"], "smallest": error["scale_min"]}
    return [
        Range.scaled(name, recipe.grid, scale, block=block, gemm=error["gemm"])
        for block, scale in scales.items()
        if scale
    ]
