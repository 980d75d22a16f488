"""Safe, marginal, unsafe or unknown: each layer's verdict for each recipe, by its worst tensor."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

from numscope.analysis.engine import Result, Scope, public_analysis
from numscope.analysis.engine.completeness import MAX_LISTED, Completeness, Miss
from numscope.analysis.engine.non_finite import NonFinite, first_reported
from numscope.analysis.engine.schemes import Recipes, recipe_schedule
from numscope.analysis.precision.overflow import (
    Exact,
    Gap,
    Overflow,
    OverflowResult,
    WorstTensor,
    errors_by_layer,
)
from numscope.config.options import Option, Real, check_fields
from numscope.errors import InputError
from numscope.formats import RECIPES, Gemm, Scaling
from numscope.formats.roles import role_named
from numscope.schema.naming import natural_order

Grade = Literal["safe", "marginal", "unsafe", "unknown"]
# The first three are in the order of a finding's level.
GRADES: tuple[Grade, ...] = ("safe", "marginal", "unsafe", "unknown")
# An unknown layer may be unsafe, so it is worse than a marginal one.
BADNESS: dict[Grade, int] = {"safe": 0, "marginal": 1, "unknown": 2, "unsafe": 3}
CAVEAT = (
    "A safe verdict means small rounding errors on the captured steps, not that training converges."
)


class Cause(IntEnum):
    """The figure that decides a verdict. Within one grade, a later one is the graver."""

    UNDERFLOW = 0
    OVERFLOW = 1
    SQNR = 2
    OVERFLOW_TO_INF = 3
    NON_FINITE = 4


class Severity(NamedTuple):
    """Sorts verdicts, the worst last."""

    badness: int
    cause: Cause
    size: float


def _limits(what: str) -> Option:
    return Option(f"{what} is marginal, and then unsafe. One number is both", Real, 2)


@dataclass(frozen=True)
class Thresholds:
    """The limits of verdicts. Past the first of each pair a tensor is marginal, and then unsafe.

    docs/verdicts.md explains the defaults.
    """

    sqnr_db: Annotated[Sequence[float], _limits("Under this SQNR a tensor")] = (18.0, 12.0)
    underflow_pct: Annotated[Sequence[float], _limits("More underflow")] = (25.0, 75.0)
    overflow_pct: Annotated[Sequence[float], _limits("More overflow")] = (0.1, 5.0)

    def __post_init__(self) -> None:
        check_fields(self)
        for name, worse in {"sqnr_db": -1, "underflow_pct": 1, "overflow_pct": 1}.items():
            marginal, unsafe = (getattr(self, name) * 2)[:2]
            if worse * marginal > worse * unsafe:
                raise InputError(
                    f"Bad {name}: the marginal limit comes first. Write {unsafe:g},{marginal:g}."
                )
            if worse > 0 and not 0 <= marginal <= unsafe <= 100:
                raise InputError(f"Bad {name}: a percentage is from 0 to 100.")
            object.__setattr__(self, name, (marginal, unsafe))


@dataclass(frozen=True)
class GemmVerdict:
    gemm: str
    verdict: Grade
    reason: str
    # None if none of its tensors was measured.
    tensor_id: int | None
    step: int | None


@dataclass(frozen=True)
class Verdict:
    module: str
    recipe: str
    verdict: Grade
    reason: str
    # The figure that decided it, in a word or two, such as "31% under".
    figure: str
    # The verdict on the tensors that were measured, which differs only if `verdict` is unknown.
    # It and the tensor that decided it are None if there are none.
    seen: Grade | None
    tensor_id: int | None
    step: int | None
    role: str | None
    gemm: str | None
    # The worst of each over the tensors that were measured. NaN if none of them has one.
    sqnr_db: float
    underflow_pct: float
    overflow_pct: float
    exact: bool
    # False if something of the layer was missed, or could not be measured.
    complete: bool
    gemms: tuple[GemmVerdict, ...]
    # It is no field, and so no part of the JSON. Each verdict is given its own.
    severity = Severity(0, Cause.SQNR, 0.0)


@dataclass(frozen=True, kw_only=True)
class VerdictSummary:
    """What is said of all layers together."""

    recipes: tuple[str, ...]
    thresholds: Thresholds
    caveat: str
    # The counts in a sentence, after one on any NaN or inf.
    summary: str
    # For each recipe, how many layers have each verdict.
    counts: dict[str, dict[Grade, int]]
    # The first covered step, captured or not, on which the loss or `watch` showed a NaN or an inf.
    non_finite: NonFinite | None


@dataclass(frozen=True, kw_only=True)
class VerdictResult(VerdictSummary, Result):
    # What capture missed or lost: the first hundred.
    misses: tuple[Miss, ...]
    gaps: tuple[Gap, ...]
    verdicts: tuple[Verdict, ...]


@dataclass(frozen=True)
class _Finding:
    level: int
    # Among findings of one level, the graver cause and then the larger size is the better reason.
    cause: Cause
    size: tuple[float, ...]
    figure: str
    words: str
    row: Overflow
    worst: WorstTensor


@dataclass(frozen=True)
class _Unseen:
    """Something of a layer that was not seen."""

    gemms: Sequence[str]
    figure: str
    words: str


@public_analysis
def verdicts(
    scope: Scope,
    thresholds: Thresholds | None = None,
    *,
    recipes: Recipes = None,
    exact: Exact = False,
) -> VerdictResult:
    """Safe, marginal, unsafe or unknown, for each layer, GEMM and recipe, with the reason."""
    return judge(scope, errors_by_layer(scope, recipes, exact), thresholds or Thresholds())


def judge(scope: Scope, errors: OverflowResult, thresholds: Thresholds) -> VerdictResult:
    """Turn the scope's `errors_by_layer` into verdicts."""
    missing, non_finite = scope.completeness, first_reported(scope.run, scope.where)
    measured: dict[tuple[str, str], list[Overflow]] = collections.defaultdict(list)
    for row in errors.rows:
        measured[str(row.module), row.recipe].append(row)
    missed: dict[str | None, list[_Unseen]] = collections.defaultdict(list)
    for miss in missing.misses:
        gemms = list(Gemm) if miss.role is None else role_named(miss.role).gemms
        missed[miss.module].append(_Unseen(gemms, "not captured", str(miss)))
    anywhere, schedule = missed.pop(None, []), recipe_schedule(scope.run)
    reasons = {gap.recipe: gap.reason for gap in errors.gaps}
    counts = {recipe: dict.fromkeys(GRADES, 0) for recipe in errors.recipes}
    decided = []
    for module in sorted({*(name for name, _ in measured), *map(str, missed)}, key=natural_order):
        for recipe in errors.recipes:
            rows, doubts = measured.get((module, recipe), []), missed.get(module, [])
            own = [*doubts, *_unmeasured(rows, reasons.get(recipe, ""))]
            if not rows and not own:
                continue
            verdict = _decide(module, recipe, rows, [*own, *anywhere], thresholds)
            if own and verdict.verdict == "unknown" and schedule.leaves_out(module, recipe):
                continue
            decided.append(verdict)
            counts[recipe][verdict.verdict] += 1
    return VerdictResult(
        run=errors.run,
        steps=errors.steps,
        notes=(*missing.notes, *errors.notes),
        recipes=errors.recipes,
        thresholds=thresholds,
        caveat=CAVEAT,
        summary=_summary(decided, missing, non_finite),
        counts=counts,
        non_finite=non_finite,
        misses=missing.misses[:MAX_LISTED],
        gaps=errors.gaps,
        verdicts=tuple(decided),
    )


def _summary(decided: list[Verdict], missing: Completeness, non_finite: NonFinite | None) -> str:
    counts = collections.Counter(verdict.verdict for verdict in decided)
    listed = ", ".join(f"{counts[grade]:,} {grade}" for grade in GRADES if counts[grade])
    sentences = [f"The run met NaN or inf. {non_finite.message}"] if non_finite else []
    sentences.append(f"Verdicts: {listed or 'none'}.")
    if counts["unknown"]:
        sentences.append("An unknown layer was not seen in full, and may be unsafe.")
    elif missing.doubts:
        sentences.append("Part of the run may not be stored.")
    return " ".join(sentences)


def _unmeasured(rows: list[Overflow], reason: str) -> Iterator[_Unseen]:
    for row in rows:
        if row.unmeasured:
            of = f"{row.unmeasured:,} of {row.unmeasured + row.tensors:,} tensors"
            why = f"{of} could not be measured: {reason}"
        elif row.tensors:
            continue
        elif row.discarded:
            why = "the GradScaler skipped every step that could be judged"
        else:
            why = "it was captured only on the first step of delayed scaling"
        yield _Unseen(affected_gemms(row), "not measured", f"{_operand(row)}: {why}")


def _decide(
    module: str, recipe: str, rows: list[Overflow], doubts: list[_Unseen], thresholds: Thresholds
) -> Verdict:
    findings = [finding for row in rows for finding in _findings(row, thresholds)]
    findings.sort(key=lambda finding: (finding.level, finding.cause, finding.size), reverse=True)
    gemms = []
    for gemm in Gemm:
        own = next((finding for finding in findings if gemm in affected_gemms(finding.row)), None)
        doubt = next((doubt for doubt in doubts if gemm in doubt.gemms), None)
        if own or doubt:
            grade, _, reason = _graded(own, doubt)
            place = (own.worst.tensor_id, own.worst.step) if own else (None, None)
            gemms.append(GemmVerdict(gemm.value, grade, reason, *place))
    first = next(iter(findings), None)
    grade, figure, reason = _graded(first, next(iter(doubts), None))
    counted = [row for row in rows if row.tensors]
    verdict = Verdict(
        module=module,
        recipe=recipe,
        verdict=grade,
        reason=reason,
        figure=figure,
        seen=GRADES[first.level] if first else None,
        tensor_id=first.worst.tensor_id if first else None,
        step=first.worst.step if first else None,
        role=first.row.role if first else None,
        gemm=first.row.gemm if first else None,
        sqnr_db=lowest(row.lowest_sqnr_db.value for row in counted),
        underflow_pct=max((row.most_underflow_pct.value for row in counted), default=math.nan),
        overflow_pct=max((row.most_overflow_pct.value for row in counted), default=math.nan),
        exact=all(row.exact for row in rows),
        complete=not doubts,
        gemms=tuple(gemms),
    )
    if first and grade != "unknown":
        cause, size = first.cause, first.size[0]
    else:
        # Having no SQNR at all is the worst, and NaN would leave the order undefined.
        cause, size = Cause.SQNR, math.inf if math.isnan(verdict.sqnr_db) else -verdict.sqnr_db
    object.__setattr__(verdict, "severity", Severity(BADNESS[grade], cause, size))
    return verdict


def _graded(finding: _Finding | None, doubt: _Unseen | None) -> tuple[Grade, str, str]:
    """Choose the grade, its figure and its reason. What was not seen cannot make unsafe better."""
    if finding and (doubt is None or GRADES[finding.level] == "unsafe"):
        return GRADES[finding.level], finding.figure, _reason(finding)
    doubt = doubt or _Unseen((), "not measured", "none of its tensors has a figure")
    return "unknown", doubt.figure, doubt.words


def lowest(figures: Iterable[float]) -> float:
    """Return the least figure that is not NaN. With a NaN, `min` would depend on the order."""
    return min((figure for figure in figures if not math.isnan(figure)), default=math.nan)


def affected_gemms(row: Overflow) -> Sequence[str]:
    """The GEMMs that a row is about. One scale for a whole tensor serves all that read it."""
    return [row.gemm] if row.gemm else role_named(str(row.role)).gemms


def _operand(row: Overflow) -> str:
    return f"{row.role} ({row.gemm})" if row.gemm else str(row.role)


def _reason(finding: _Finding) -> str:
    return (
        f"{_operand(finding.row)} at step {finding.worst.step}: {finding.words}{_advice(finding)}"
    )


def _advice(finding: _Finding) -> str:
    row = finding.row
    recipe = RECIPES.get(row.recipe)
    gradient = role_named(str(row.role)).is_backward
    too_small = row.underflows and not row.overflows and finding.cause <= Cause.SQNR
    if finding.level and too_small and gradient and recipe and recipe.scaling is Scaling.NONE:
        return f"; {row.recipe} has no scale of its own, so these gradients need a loss scale"
    return ""


def _findings(row: Overflow, thresholds: Thresholds) -> Iterator[_Finding]:
    sqnr = row.lowest_sqnr_db
    level = sum(sqnr.value < limit for limit in thresholds.sqnr_db)
    against = f"under {thresholds.sqnr_db[level - 1]:g}" if level else "the layer's lowest"
    figure = f"{sqnr.value:z.1f} dB" if sqnr.value < math.inf else "no error"
    words = f"SQNR {figure}, {against}" if sqnr.value < math.inf else "no error"
    if not math.isnan(sqnr.value):
        yield _Finding(level, Cause.SQNR, (-sqnr.value,), figure, words, row, sqnr)

    shares = (
        (row.most_underflow_pct, thresholds.underflow_pct, "underflow", Cause.UNDERFLOW),
        (row.most_overflow_pct, thresholds.overflow_pct, "overflow", Cause.OVERFLOW),
    )
    for worst, limits, verb, cause in shares:
        if level := sum(worst.value > limit for limit in limits):
            words = f"{worst.value:.3g}% of values {verb}, over {limits[level - 1]:g}%"
            yield _Finding(level, cause, (worst.value,), _share(worst, verb), words, row, worst)

    worst = row.most_overflow_pct
    if worst.value > 0 and row.recipe.partition(":")[0] in ("fp16", "bf16"):
        words = f"{worst.value:.3g}% of values overflow, which hardware turns into inf"
        figure = _share(worst, "overflow")
        yield _Finding(2, Cause.OVERFLOW_TO_INF, (worst.value,), figure, words, row, worst)
    worst = row.first_non_finite
    if worst.value > 0:
        # The earliest is the nearest to the cause.
        words = "it holds or gives NaN or inf"
        size = -worst.step, -worst.tensor_id
        yield _Finding(2, Cause.NON_FINITE, size, "NaN/inf", words, row, worst)


def _share(worst: WorstTensor, verb: str) -> str:
    digits = f"{worst.value:.0f}" if worst.value >= 10 else f"{worst.value:.2g}"
    return f"{digits}% {verb.removesuffix('flow')}"
