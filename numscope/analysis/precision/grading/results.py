"""The records of verdicts, and the optional limits on rounding figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from numscope.analysis.engine import Result
from numscope.analysis.engine.completeness import Miss
from numscope.analysis.engine.non_finite import NonFinite
from numscope.analysis.precision.grading.listing import Listing
from numscope.analysis.precision.overflow import Gap
from numscope.analysis.precision.scores.effect import UNSAFE_LIMIT, Effect
from numscope.config.options import Option, Real, check_fields
from numscope.errors import InputError

Grade = Literal["safe", "marginal", "unsafe", "unknown"]
# The first three are in the order of a finding's level.
GRADES: tuple[Grade, ...] = ("safe", "marginal", "unsafe", "unknown")
UNKNOWN = GRADES.index("unknown")
# An unknown layer may be unsafe, so it is worse than a marginal one.
BADNESS: dict[Grade, int] = {"safe": 0, "marginal": 1, "unknown": 2, "unsafe": 3}


class Cause(IntEnum):
    """The figure that decides a verdict. Within one grade, a later one is the graver."""

    UNDERFLOW = 0
    OVERFLOW = 1
    SQNR = 2
    DAMAGE = 3
    LOST_GRADIENT = 4
    OVERFLOW_TO_INF = 5
    NON_FINITE = 6


class Severity(NamedTuple):
    """Sorts verdicts, the worst last."""

    badness: int
    cause: Cause
    size: float


def _limits(what: str) -> Option:
    return Option(f"An extra limit: {what} is marginal, then unsafe. One number is both", Real, 2)


@dataclass(frozen=True)
class Thresholds:
    """Optional limits on each tensor. Past the first of a pair it is marginal, and then unsafe."""

    sqnr_db: Annotated[Sequence[float] | None, _limits("a tensor under this SQNR")] = None
    underflow_pct: Annotated[Sequence[float] | None, _limits("more underflow")] = None
    overflow_pct: Annotated[Sequence[float] | None, _limits("more overflow")] = None

    def __post_init__(self) -> None:
        check_fields(self)
        for name, worse in {"sqnr_db": -1, "underflow_pct": 1, "overflow_pct": 1}.items():
            if getattr(self, name) is None:
                continue
            marginal, unsafe = (getattr(self, name) * 2)[:2]
            if worse * marginal > worse * unsafe:
                raise InputError(
                    f"Bad {name}: the marginal limit comes first. Write {unsafe:g},{marginal:g}."
                )
            if worse > 0 and not 0 <= marginal <= unsafe <= 100:
                raise InputError(f"Bad {name}: a percentage is from 0 to 100.")
            object.__setattr__(self, name, (marginal, unsafe))

    def __bool__(self) -> bool:
        return bool(self.sqnr_db or self.underflow_pct or self.overflow_pct)


# What is suggested for a run without scores. docs/reference/verdicts.md says where they come from.
RULES_OF_THUMB = Thresholds((18, 12), (25, 75), (0.1, 5))


@dataclass(frozen=True)
class GemmVerdict:
    gemm: str
    verdict: Grade
    reason: str
    # None if none of its tensors was measured.
    tensor_id: int | None
    step: int | None
    figure: str
    # What rounding it adds to the squared relative error of the weights' gradients, if scored.
    damage: float | None


@dataclass(frozen=True)
class Verdict:
    module: str
    recipe: str
    verdict: Grade
    reason: str
    # What decided it, in a word or two: the gradient error, as "3.1%", or "31% underflow".
    figure: str
    # The verdict on what was seen, which differs only if `verdict` is unknown.
    seen: Grade | None
    # The tensor that decided it. If damage did, the lowest SQNR of the most damaging GEMM.
    tensor_id: int | None
    step: int | None
    role: str | None
    gemm: str | None
    # The worst of each over the tensors that were measured. NaN if none of them has one.
    sqnr_db: float
    underflow_pct: float
    overflow_pct: float
    # Whether those three are exact.
    exact: bool
    # False if something of the layer was missed, or could not be measured or scored.
    complete: bool
    # The sum over its GEMMs that were scored. None if none was.
    damage: float | None
    # Whether any of that damage was estimated without a probe.
    estimated: bool
    gemms: tuple[GemmVerdict, ...]
    # It is no field, and so no part of the JSON. Each verdict is given its own.
    severity = Severity(0, Cause.SQNR, 0.0)


VerdictList = Listing[Verdict]
if TYPE_CHECKING:
    Verdicts = VerdictList
else:
    # The schemas of the API are made from annotations, and in JSON the two are the same.
    Verdicts = tuple[Verdict, ...]


def with_severity(verdict: Verdict, severity: Severity) -> Verdict:
    object.__setattr__(verdict, "severity", severity)
    return verdict


@dataclass(frozen=True)
class RecipeVerdict:
    """The verdict on rounding every covered linear layer with one recipe."""

    recipe: str
    verdict: Grade
    reason: str
    # The verdict on what was seen, which differs only if `verdict` is unknown.
    seen: Grade | None
    # The relative error of the weights' gradients. A lower bound unless `complete`.
    gradient_error: float | None
    # That error as a multiple of the batch's own noise, and the share of it that is bias. Both are
    # None if the recipe has no scores to go by.
    noise_ratio: float | None
    bias_share: float | None
    complete: bool
    estimated: bool
    # The modules that must not be rounded for the rest to be safe, the worst first.
    keep_high: tuple[str, ...]
    # Their share of the linear layers' FLOPs. None without scores.
    keep_high_share: float | None
    # Their names rolled up, with a count in place of all but the worst groups.
    keep_high_groups: tuple[str, ...]
    # The mean of Σ q·x / Σ x² over the operands that it rounds. None in an older run.
    gain: float | None = None


@dataclass(frozen=True)
class NextStep:
    why: str
    # Quoted for a shell. `train.py` stands for the user's script.
    command: str
    # Whether it reads this run, and so needs the `--store` that the run is in.
    reads_store: bool


@dataclass(frozen=True)
class Answer:
    sentences: tuple[str, ...]
    # How sure it is: the limit, the kind of scores, the steps, and what was not judged.
    basis: tuple[str, ...]
    next_steps: tuple[NextStep, ...]


@dataclass(frozen=True, kw_only=True)
class VerdictSummary:
    """What is said of all layers together."""

    # The sentences of `answer` as one text.
    summary: str
    answer: Answer
    recipes: tuple[RecipeVerdict, ...]
    thresholds: Thresholds
    caveat: str
    # For each recipe, how many layers have each verdict.
    counts: dict[str, dict[Grade, int]]
    # The first covered step, captured or not, on which the loss or `watch` showed a NaN or an inf.
    non_finite: NonFinite | None


@dataclass(frozen=True, kw_only=True)
class VerdictResult(VerdictSummary, Result):
    # What capture missed or lost: the first hundred.
    misses: tuple[Miss, ...]
    gaps: tuple[Gap, ...]
    verdicts: Verdicts


def percent_text(share: float) -> str:
    """Write a share with two digits. One that is not 0 or 1 never reads as 0% or 100%."""
    value = 100 * share
    if not math.isfinite(value):
        return "inf"
    if 0 < value < 0.01:
        return "<0.01%"
    if 99.5 <= value < 100:
        return ">99%"
    if value >= 10_000:
        return ">9999%"
    return f"{value:.0f}%" if value >= 9.95 else f"{value:.2g}%"


def ratio_text(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "inf"
    if 0 < ratio < 0.001 or ratio >= 10_000:
        return "<0.001×" if ratio < 1 else ">9999×"
    return f"{ratio:.0f}×" if ratio >= 9.95 else f"{ratio:.2g}×"


def unweighted_text(effect: Effect) -> str:
    """The figure that decides unsafe, if the one that is shown is over that limit and differs."""
    once = ratio_text(math.sqrt(effect.unweighed))
    differs = effect.size > UNSAFE_LIMIT and once != ratio_text(effect.size)
    return f"{once} with bias counted once" * differs


def gain_text(gain: float | None) -> str:
    """Say what a gain does to values."""
    if gain is None:
        return "has no known gain"
    if abs(gain - 1) < 0.0001:
        return "keeps the size of values"
    return f"{'shrinks' if gain < 1 else 'enlarges'} values by {percent_text(abs(gain - 1))}"


def count_text(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def layer_name(module: str) -> str:
    return module or "(the model itself)"
