"""The verdicts on the layers under one recipe, and on their GEMMs.

They are decided for all layers at once, in arrays with a row for each module and a column for each
of its `PARTS`. Only a verdict that is asked for is put into words.
"""

import math

import numpy as np

from numscope.analysis.precision.columns import empty_rows, present, sums
from numscope.analysis.precision.grading.evidence import Layers, Unseen
from numscope.analysis.precision.grading.findings import (
    MARGINAL,
    NOTHING,
    PARTS,
    UNSAFE,
    WHOLE,
    Finding,
    level_and_cause,
    loss_scale_advice,
    rank_of,
)
from numscope.analysis.precision.grading.listing import Cell
from numscope.analysis.precision.grading.results import (
    BADNESS,
    GRADES,
    UNKNOWN,
    Cause,
    GemmVerdict,
    Severity,
    Verdict,
    percent_text,
    ratio_text,
    unweighted_text,
    with_severity,
)
from numscope.analysis.precision.scores.effect import UNSAFE_LIMIT, Effect
from numscope.analysis.precision.scores.gemms import GEMMS
from numscope.analysis.precision.scores.table import GemmRow, ScoreRow

_DAMAGE_WORDS = ("", "; too much beside the other layers", "; too much even on its own")
_NO_FIGURE = Unseen((), "not measured", "none of its tensors has a figure")

# A GEMM, and its scores under the recipe.
Scored = tuple[GemmRow, ScoreRow]


class LayerVerdicts:
    """`high` tells which GEMMs of the scores do not fit into what can be rounded safely."""

    def __init__(self, layers: Layers, high: np.ndarray) -> None:
        self._layers, evidence, scores = layers, layers.evidence, layers.scores
        count, gemms = len(evidence.modules), evidence.scores.gemms

        def added(values: np.ndarray) -> np.ndarray:
            parts = sums(evidence.gemm_modules * PARTS + gemms["kind"], values, count * PARTS)
            parts = parts.reshape(count, PARTS)
            parts[:, WHOLE] = parts.sum(1)
            return parts

        weighed = scores["has_effect"]
        error = added(np.where(weighed, scores["noise"] + scores["bias"], 0))
        level = np.where(error > UNSAFE_LIMIT**2, UNSAFE, MARGINAL * (added(high) > 0))
        by_scores = np.where(added(weighed), rank_of(level, Cause.DAMAGE), NOTHING)
        by_scores[added(scores["lost"]) > 0] = rank_of(UNSAFE, Cause.LOST_GRADIENT)
        self._rank = np.maximum(layers.findings.rank, by_scores).astype(np.int8)
        self._damage = np.where(added(scores["has_damage"]), added(scores["damage"]), math.nan)

        level, cause = level_and_cause(self._rank)
        # Only with thresholds are tensors that are within them enough to call a layer safe.
        is_graded = bool(evidence.thresholds) | (cause >= Cause.DAMAGE) | (level > 0)
        self._seen = np.where(is_graded, level, -1)
        # What was not seen cannot make unsafe better.
        is_known = (self._seen == UNSAFE) | ((self._seen >= 0) & ~layers.doubted)
        self._grade = np.where(is_known, self._seen, UNKNOWN).astype(np.int8)
        estimated = added(scores["has_damage"] & ~gemms["exact"])[:, WHOLE] > 0
        self.cells = self._cells(cause[:, WHOLE], estimated)

    def _cells(self, cause: np.ndarray, estimated: np.ndarray) -> np.ndarray:
        layers, rows, count = self._layers, self._layers.rows, len(estimated)
        cells, modules = empty_rows(Cell, count), layers.row_modules
        cells["module"], cells["estimated"] = np.arange(count), estimated
        cells["grade"], cells["seen"] = self._grade[:, WHOLE], self._seen[:, WHOLE]
        cells["damage"], cells["complete"] = self._damage[:, WHOLE], ~layers.doubted[:, WHOLE]
        cells["lacks_only_score"] = layers.lacks_only_score
        cells["exact"] = ~present(modules[~rows["exact"]], count)
        for field, name, worst in (
            ("sqnr_db", "sqnr", np.fmin),
            ("underflow_pct", "underflow", np.fmax),
            ("overflow_pct", "overflow", np.fmax),
        ):
            worst.at(figures := np.full(count, math.nan), modules, rows[name].copy())
            cells[field] = figures

        cells["badness"] = np.array([BADNESS[grade] for grade in GRADES])[cells["grade"]]
        is_found = self._rank[:, WHOLE] > NOTHING
        by_scores = ~is_found | (cause == Cause.DAMAGE) | (cause == Cause.LOST_GRADIENT)
        cases = [by_scores & ~np.isnan(cells["damage"]), is_found & (cells["grade"] != UNKNOWN)]
        cells["cause"] = np.select(cases, [int(Cause.DAMAGE), cause], int(Cause.SQNR))
        # Having no SQNR at all is the worst, and NaN would leave the order undefined.
        noise = np.where(np.isnan(cells["sqnr_db"]), math.inf, -cells["sqnr_db"])
        cells["size"] = np.select(cases, [cells["damage"], layers.findings.size[:, WHOLE]], noise)
        return cells

    def verdict(self, module: int) -> Verdict:
        layers, cell = self._layers, Cell._make(self.cells[module].item())
        scored, doubts = layers.scored_gemms(module), layers.doubts(module)
        damages = [None if math.isnan(own) else own for own in self._damage[module].tolist()]
        tensors = [layers.finding(module, part) for part in range(PARTS)]
        gemms = []
        for part, name in enumerate(GEMMS):
            own = [pair for pair in scored if pair[0].kind == part]
            doubt = next((doubt for doubt in doubts if name in doubt.gemms), None)
            is_troubled = layers.findings.rank[module, part] >= len(Cause)
            # Scores show which GEMMs ran. A frozen weight has no wgrad, though its operands exist.
            if own or doubt or is_troubled or (tensors[part] and not scored):
                found = self._decided(module, part, own, doubt, tensors[part], tensors[part])
                grade, traced = GRADES[self._grade[module, part]], (found.tensor_id, found.step)
                gemms.append(
                    GemmVerdict(name, grade, found.reason, *traced, found.figure, damages[part])
                )
        most = max(range(WHOLE), key=lambda part: damages[part] or 0.0) if damages[WHOLE] else WHOLE
        doubt, mostly = next(iter(doubts), None), (*GEMMS, "")[most]
        found = self._decided(module, WHOLE, scored, doubt, tensors[WHOLE], tensors[most], mostly)
        verdict = Verdict(
            module=layers.evidence.modules[module],
            recipe=layers.recipe,
            verdict=GRADES[cell.grade],
            seen=GRADES[cell.seen] if cell.seen >= 0 else None,
            **found._asdict(),
            sqnr_db=_same_nan(cell.sqnr_db),
            underflow_pct=_same_nan(cell.underflow_pct),
            overflow_pct=_same_nan(cell.overflow_pct),
            exact=cell.exact,
            complete=cell.complete,
            damage=damages[WHOLE],
            estimated=cell.estimated,
            gemms=tuple(gemms),
        )
        return with_severity(
            verdict, Severity(int(cell.badness), Cause(int(cell.cause)), cell.size)
        )

    def _decided(
        self,
        module: int,
        part: int,
        scored: list[Scored],
        doubt: Unseen | None,
        tensor: Finding | None,
        shown: Finding | None,
        mostly: str = "",
    ) -> Finding:
        """Say what decided a part's grade. If scores did, it points to the tensor of `shown`."""
        level, cause = divmod(int(self._rank[module, part]), len(Cause))
        if level >= 0 and cause in (Cause.DAMAGE, Cause.LOST_GRADIENT):
            words = _score_words(self._layers.recipe, scored, level, mostly)
            tensor = Finding(*words, *(shown[2:] if shown else ()))
        if tensor and self._grade[module, part] != UNKNOWN:
            return tensor
        if tensor and not doubt:
            return tensor._replace(reason=f"{tensor.reason}; without a score its effect is unknown")
        doubt = doubt or _NO_FIGURE
        return Finding(doubt.figure, doubt.words, *(tensor[2:] if tensor else ()))


def _same_nan(figure: float) -> float:
    """Verdicts that have a NaN are equal only if it is the same object."""
    return math.nan if math.isnan(figure) else figure


def _score_words(recipe: str, scored: list[Scored], level: int, mostly: str) -> tuple[str, str]:
    """The figure and the reason that scores give for rounding these GEMMs alone."""
    gemm, score = max(scored, key=lambda pair: pair[1].lost)
    if score.lost:
        return "lost", (
            f"{GEMMS[gemm.kind]} at step {score.lost_step}: rounding flushes "
            f"{percent_text(score.lost)} of the layer's own gradient to zero"
            f"{loss_scale_advice(recipe)}"
        )
    effect = sum((Effect(s.damage, s.noise, s.bias) for _, s in scored if s.has_effect), Effect())
    figure, once = percent_text(effect.gradient_error), unweighted_text(effect)
    why = _DAMAGE_WORDS[level]
    if level == MARGINAL and any(gemm.unknown_loss for gemm, _ in scored):
        why = "; under this loss it may be far more"
    return figure, (
        f"{'a' if all(gemm.exact for gemm, _ in scored) else 'an estimated'} gradient error of "
        f"{figure}, {ratio_text(effect.size)} the batch's noise{f' ({once})' * bool(once)}"
        f"{f', most from {mostly}' * bool(mostly)}{why}"
    )
