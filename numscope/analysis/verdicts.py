"""Safe, marginal or unsafe: each layer's verdict for each recipe, by its worst tensor."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from numscope.analysis.filters import Filter
from numscope.analysis.groups import Result
from numscope.analysis.options import Option, Real, RunName, check_fields, checked
from numscope.analysis.overflow import Exact, Gap, Overflow, OverflowResult, Worst, overflow
from numscope.analysis.schemes import Recipes
from numscope.errors import InputError
from numscope.formats import RECIPES, Gemm, Scaling
from numscope.formats.gemms import OPERAND_AXES, RESULT_OF
from numscope.store.reader import Store

Grade = Literal["safe", "marginal", "unsafe"]
GRADES: tuple[Grade, ...] = ("safe", "marginal", "unsafe")
NON_FINITE = "NaN/inf"
CAVEAT = (
    "A safe verdict means small rounding errors on the captured steps, not that training converges."
)


def _limits(what: str) -> Option:
    return Option(f"{what} is marginal, and then unsafe. One number is both", Real, 2)


@dataclass(frozen=True)
class Thresholds:
    """Past the first of each pair a tensor is marginal, past the second unsafe.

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
    tensor_id: int
    step: int


@dataclass(frozen=True)
class Verdict:
    module: str
    recipe: str
    verdict: Grade
    reason: str
    # The figure that decided it, in a word or two, such as "31% under".
    figure: str
    # The tensor that decided it.
    tensor_id: int
    step: int
    role: str
    gemm: str | None
    # The worst of each over all the layer's tensors. The SQNR is NaN if none of them has one.
    sqnr_db: float
    underflow_pct: float
    overflow_pct: float
    exact: bool
    # False if one of the layer's roles could not be measured on any step.
    complete: bool
    gemms: tuple[GemmVerdict, ...]


@dataclass(frozen=True, kw_only=True)
class VerdictResult(Result):
    recipes: tuple[str, ...]
    thresholds: Thresholds
    caveat: str
    gaps: tuple[Gap, ...]
    verdicts: tuple[Verdict, ...]


@dataclass(frozen=True)
class _Finding:
    level: int
    # Among findings of one level, the larger is the better reason.
    weight: tuple[float, ...]
    figure: str
    words: str
    row: Overflow
    worst: Worst


@checked
def verdicts(
    store: Store,
    run: RunName = None,
    thresholds: Thresholds | None = None,
    *,
    recipes: Recipes = None,
    where: Filter | None = None,
    exact: Exact = False,
) -> VerdictResult:
    """Safe, marginal or unsafe, for each layer, GEMM and recipe, with the reason."""
    found = overflow(store, run, recipes=recipes, where=where, exact=exact)
    return judge(found, thresholds or Thresholds())


def judge(found: OverflowResult, thresholds: Thresholds) -> VerdictResult:
    layers: dict[Any, dict[str, list[Overflow]]] = collections.defaultdict(dict)
    for row in found.rows:
        layers[row.module].setdefault(row.recipe, []).append(row)
    blind = {(module, gap.recipe) for gap in found.gaps for module in gap.modules}
    decided = tuple(
        _decide(own[recipe], thresholds, (module, recipe) not in blind)
        for module, own in layers.items()
        for recipe in found.recipes
        if recipe in own
    )
    return VerdictResult(
        run=found.run,
        steps=found.steps,
        notes=found.notes,
        recipes=found.recipes,
        thresholds=thresholds,
        caveat=CAVEAT,
        gaps=found.gaps,
        verdicts=decided,
    )


def _decide(rows: list[Overflow], thresholds: Thresholds, complete: bool) -> Verdict:
    findings = [finding for row in rows for finding in _findings(row, thresholds)]
    findings.sort(key=lambda finding: (finding.level, finding.weight), reverse=True)
    finding, gemms = findings[0], []
    for gemm in Gemm:
        if own := next((f for f in findings if gemm in gemms_of(f.row)), None):
            place = own.worst.tensor_id, own.worst.step
            gemms.append(GemmVerdict(gemm.value, GRADES[own.level], _reason(own), *place))
    row, worst = finding.row, finding.worst
    return Verdict(
        module=str(row.module),
        recipe=row.recipe,
        verdict=GRADES[finding.level],
        reason=_reason(finding) + ("" if complete else "; some of its roles were not measured"),
        figure=finding.figure,
        tensor_id=worst.tensor_id,
        step=worst.step,
        role=str(row.role),
        gemm=row.gemm,
        sqnr_db=lowest(row.lowest_sqnr_db.value for row in rows),
        underflow_pct=max(row.most_underflow_pct.value for row in rows),
        overflow_pct=max(row.most_overflow_pct.value for row in rows),
        exact=all(row.exact for row in rows),
        complete=complete,
        gemms=tuple(gemms),
    )


def severity(verdict: Verdict) -> tuple[float, ...]:
    """The larger is the worse: by grade, and then by the figure that decided it."""
    grade = GRADES.index(verdict.verdict)
    if verdict.figure == NON_FINITE:
        return grade, 3, -verdict.step
    if verdict.figure.endswith("under"):
        return grade, 0, verdict.underflow_pct
    if verdict.figure.endswith("over"):
        return grade, 1, verdict.overflow_pct
    # NaN, where no tensor has an SQNR, is the worst, and would else leave the order undefined.
    return grade, 2, math.inf if math.isnan(verdict.sqnr_db) else -verdict.sqnr_db


def lowest(figures: Iterable[float]) -> float:
    """With a NaN among them, `min` would depend on their order."""
    return min((figure for figure in figures if not math.isnan(figure)), default=math.nan)


def gemms_of(row: Overflow) -> list[str]:
    """One scale for the whole tensor serves both GEMMs that read it."""
    if row.gemm:
        return [row.gemm]
    return (
        [RESULT_OF[row.role]] if row.role in RESULT_OF else [*OPERAND_AXES.get(str(row.role), ())]
    )


def _reason(finding: _Finding) -> str:
    row = finding.row
    tensor = f"{row.role} ({row.gemm})" if row.gemm else row.role
    return f"{tensor} at step {finding.worst.step}: {finding.words}{_advice(finding)}"


def _advice(finding: _Finding) -> str:
    row = finding.row
    recipe = RECIPES.get(row.recipe)
    gradient = str(row.role).startswith("grad_")
    too_small = finding.level and row.underflows and not row.overflows and finding.weight[0] < 3
    if too_small and gradient and recipe and recipe.scaling is Scaling.NONE:
        return f"; {row.recipe} has no scale of its own, so these gradients need a loss scale"
    return ""


def _findings(row: Overflow, thresholds: Thresholds) -> Iterator[_Finding]:
    sqnr = row.lowest_sqnr_db
    level = sum(sqnr.value < limit for limit in thresholds.sqnr_db)
    against = f"under {thresholds.sqnr_db[level - 1]:g}" if level else "the layer's lowest"
    figure = f"{sqnr.value:z.1f} dB" if sqnr.value < math.inf else "no error"
    words = f"SQNR {figure}, {against}" if sqnr.value < math.inf else "no error"
    if not math.isnan(sqnr.value):
        yield _Finding(level, (2, -sqnr.value), figure, words, row, sqnr)

    shares = (
        (row.most_underflow_pct, thresholds.underflow_pct, "underflow", 0),
        (row.most_overflow_pct, thresholds.overflow_pct, "overflow", 1),
    )
    for worst, limits, verb, rank in shares:
        if level := sum(worst.value > limit for limit in limits):
            words = f"{worst.value:.3g}% of values {verb}, over {limits[level - 1]:g}%"
            yield _Finding(level, (rank, worst.value), _share(worst, verb), words, row, worst)

    worst = row.most_overflow_pct
    if worst.value > 0 and row.recipe.partition(":")[0] in ("fp16", "bf16"):
        words = f"{worst.value:.3g}% of values overflow, which hardware turns into inf"
        yield _Finding(2, (3, worst.value), _share(worst, "overflow"), words, row, worst)
    worst = row.first_non_finite
    if worst.value > 0:
        # The earliest is the nearest to the cause.
        words = "it holds or gives NaN or inf"
        yield _Finding(2, (4, -worst.step, -worst.tensor_id), NON_FINITE, words, row, worst)


def _share(worst: Worst, verb: str) -> str:
    digits = f"{worst.value:.0f}" if worst.value >= 10 else f"{worst.value:.2g}"
    return f"{digits}% {verb.removesuffix('flow')}"
