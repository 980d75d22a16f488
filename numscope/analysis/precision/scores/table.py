"""The scores of all GEMMs in columns, as the largest models have over a million."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.precision.columns import (
    empty_rows,
    last_of_each,
    numbered,
    positions,
    present,
    sums,
)
from numscope.analysis.precision.scores.queries import LOST_BELOW
from numscope.formats import Gemm

EFFECT = "damage", "noise", "bias", "most"
_SIZES = "calls", "tokens", "in_features", "out_features"
_NO_GRADIENT = "no weight has a gradient to measure its error against, on these steps"


class GemmRow(NamedTuple):
    """One GEMM of one module. `ScoredGemm` says what most fields mean."""

    # Its places in the table's `modules`, and in `Gemm`.
    module: int
    kind: int
    product: object
    module_type: object
    # -1 outside the blocks.
    layer: int
    is_linear: bool
    # Its rows of the table's `shapes`.
    shapes_start: int
    shapes_end: int
    flops: float
    exact: bool
    unknown_loss: bool
    # True for fprop in a model with ReLUs, where rounding switches gradients.
    switches_gradients: bool
    is_unscored: bool
    why_unscored: object


class ScoreRow(NamedTuple):
    """One recipe in one GEMM. Its figures are 0 unless it `has_damage`."""

    has_damage: bool
    # Whether the damage can be weighed against the batch's noise.
    has_effect: bool
    damage: float
    noise: float
    bias: float
    most: float
    loss_gap: float
    error_ratio: float
    # The share of the layer's gradient that is flushed, if that counts as lost, and else 0.
    lost: float
    lost_step: int


@dataclass(frozen=True)
class ScoreTable:
    modules: list[str]
    # Of `GemmRow`, in order of execution.
    gemms: np.ndarray
    # For each recipe, a `ScoreRow` for each of those.
    scores: dict[str, np.ndarray]
    # The calls, tokens, input features and output features of each weight.
    shapes: np.ndarray

    def __len__(self) -> int:
        return len(self.gemms)

    def where(self, chosen: np.ndarray) -> "ScoreTable":
        if chosen.all():
            return self
        scores = {recipe: own[chosen] for recipe, own in self.scores.items()}
        return replace(self, gemms=self.gemms[chosen], scores=scores)

    def of(self, recipe: str) -> np.ndarray:
        """A recipe's scores, which are blank if it has none."""
        return self.scores[recipe] if recipe in self.scores else empty_rows(ScoreRow, len(self))

    @property
    def weighed_recipes(self) -> list[str]:
        return [recipe for recipe, own in self.scores.items() if own["has_effect"].any()]


NO_SCORES = ScoreTable([], empty_rows(GemmRow, 0), {}, np.zeros((0, len(_SIZES))))


def tabulate(
    rows: pa.Table,
    shares: dict[str, float],
    size_factors: dict[str, float],
    order_of: Callable[[str], Any],
) -> ScoreTable:
    """Add up the rows of `score_rows`, of which a GEMM with several weights has several.

    A row without a recipe only says that its GEMM ran, and perhaps its size. A module's scores and
    sizes are divided by any share that it has, and its sizes multiplied by any factor.
    """
    modules, module = numbered(rows["module"], order_of)
    products, product = numbered(rows["product"])
    kind, layer = positions(rows["gemm"], list(Gemm)), rows["layer"].fill_null(-1).to_numpy()
    keys = (module.astype(np.int64) * len(products) + product) * len(Gemm) + kind
    _, first, gemm = np.unique(keys, return_index=True, return_inverse=True)
    count = len(first)

    gemms = empty_rows(GemmRow, count)
    gemms["module"], gemms["kind"], gemms["layer"] = module[first], kind[first], layer[first]
    gemms["product"] = np.array(products, object)[product[first]]
    types, type_numbers = numbered(rows["module_type"].take(first))
    gemms["module_type"] = np.array(types, object)[type_numbers]
    gemms["is_linear"] = gemms["product"] == "linear"
    gemms["exact"] = ~present(gemm[~_flags(rows["exact"])], count)
    for flag in ("unknown_loss", "switches_gradients"):
        gemms[flag] = present(gemm[_flags(rows[flag])], count)
    recipes, recipe = numbered(rows["recipe"])
    is_score = rows["recipe"].is_valid().to_numpy()
    gemms["is_unscored"] = present(gemm[is_score & rows["damage"].is_null().to_numpy()], count)
    gemms["why_unscored"] = _NO_GRADIENT

    # With each weight's rows in one order, the sums come out the same every time.
    weight = gemm
    for name in ("name", "expert", "shard"):
        values, numbers = numbered(rows[name])
        weight = np.unique(weight * len(values) + numbers, return_inverse=True)[1]
    order = np.lexsort((weight, recipe))
    share = np.array([shares.get(name, 1.0) for name in modules])[module]
    has_noise = bool(_flags(rows["has_noise"])[is_score].all())
    scores = {}
    for number, name in enumerate(recipes):
        if name is not None:
            own = order[recipe[order] == number]
            scores[name] = _added_up(rows, own, gemm[own], share[own], gemms)
            scores[name]["has_effect"] = scores[name]["has_damage"] & has_noise

    sized = last_of_each(weight, order[rows["in_features"].is_valid().to_numpy()[order]], len(rows))
    sized = sized[sized >= 0]
    shapes = np.stack([_numbers(rows[name], sized) for name in _SIZES], 1)
    factors = np.array([size_factors.get(name, 1.0) for name in modules])[module[sized]]
    shapes[:, :2] *= np.where(is_score[sized], factors / share[sized], 1)[:, None]
    gemms["flops"] = sums(gemm[sized], 2 * shapes[:, 1:].prod(1), count)
    gemms["shapes_start"] = np.searchsorted(gemm[sized], np.arange(count))
    gemms["shapes_end"] = np.searchsorted(gemm[sized], np.arange(count), "right")
    return ScoreTable(modules, gemms, scores, shapes)


def _added_up(
    rows: pa.Table, own: np.ndarray, gemm: np.ndarray, share: np.ndarray, gemms: np.ndarray
) -> np.ndarray:
    """Add up one recipe's rows, whose numbers are `own`."""
    count = len(gemms)
    scores = empty_rows(ScoreRow, count)
    scores["has_damage"] = present(gemm, count)
    for name in (*EFFECT, "loss_gap"):
        scores[name] = sums(gemm, _numbers(rows[name], own) / share, count)
    np.fmax.at(scores["error_ratio"], gemm, _taken(rows["error_ratio"], own).to_numpy())
    kept = _taken(rows["least_kept"], own).fill_null(1.0).to_numpy()
    lost = np.flatnonzero((kept < LOST_BELOW) & (gemms["kind"][gemm] > 0))
    worst = last_of_each(gemm, lost[np.argsort(kept[lost], kind="stable")[::-1]], count)
    scores["lost"][worst >= 0] = 1 - kept[worst[worst >= 0]]
    scores["lost_step"][worst >= 0] = _numbers(rows["least_kept_step"], own[worst[worst >= 0]])
    return scores


def _taken(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    return pc.cast(column.take(rows), pa.float64())


def _numbers(column: pa.ChunkedArray, rows: np.ndarray) -> np.ndarray:
    values = _taken(column, rows).fill_null(0.0).to_numpy()
    # A recipe that makes a NaN of finite values is out of the question.
    return np.where(np.isnan(values), np.inf, values)


def _flags(column: pa.ChunkedArray) -> np.ndarray:
    return column.fill_null(False).to_numpy()
