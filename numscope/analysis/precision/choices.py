"""Compares settings of one recipe: MX rules and block sizes, or delayed scaling's history."""

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from numscope.analysis.engine import Result, Scope, public_analysis, raw
from numscope.analysis.engine.groups import DEFAULT_BY, FIELDS, By, Group
from numscope.analysis.engine.schemes import find_recipe, find_scheme, mean_bits, recipe_option
from numscope.analysis.precision.measuring.history import delayed_recipes
from numscope.analysis.precision.measuring.totals import ErrorTotals
from numscope.analysis.precision.overflow import Exact, Overflow, measure_or_refuse, noise_db
from numscope.config.options import Option
from numscope.config.values import integer
from numscope.errors import InputError
from numscope.formats import Gemm, Recipe, Scaling, Scheme, parse_scheme
from numscope.formats.names import add_options
from numscope.formats.options import MAX_BLOCK

_Rule = Literal["floor", "ceil", "even", "rceil", "max_minus_1"]
_Block = integer(ge=1, le=MAX_BLOCK)
_History = integer(ge=1, le=65536)
_Margin = integer(ge=0, le=32)


@dataclass(frozen=True)
class Choice:
    recipe: str
    bits_per_value: float
    sqnr_db: float | None
    # Of the worst single tensor.
    lowest_sqnr_db: float
    underflow_pct: float
    overflow_pct: float


@dataclass(frozen=True, kw_only=True)
class Choices(Group):
    gemm: str | None
    tensors: int
    # The highest SQNR. Among equals, the fewest bits, and then the first asked for.
    best: Choice
    choices: tuple[Choice, ...]
    exact: bool


@dataclass(frozen=True)
class Standing(Choice):
    """One choice over all groups. Each group counts alike, however large its values."""

    # From the mean of the groups' ratios of noise to signal.
    sqnr_db: float
    # Groups for which it is the best.
    wins: int


@dataclass(frozen=True, kw_only=True)
class ChoicesResult(Result):
    # The best comes first.
    standings: tuple[Standing, ...]
    rows: tuple[Choices, ...]


@public_analysis
def mx_scaling(
    scope: Scope,
    *,
    recipe: Annotated[str | Recipe, recipe_option("The MX recipe to vary")] = "mxfp4",
    rules: Annotated[Sequence[str], Option("Scale rules", _Rule, 5)] = (
        *("rceil", "floor", "ceil", "even"),
    ),
    blocks: Annotated[Sequence[int], Option("Block sizes", _Block, 12)] = (16, 32, 64, 128),
    by: By = DEFAULT_BY,
) -> ChoicesResult:
    """Compare MX scale rules and block sizes, on raw tensors."""
    scope = raw.operand_scope(scope)
    base = find_recipe(scope.run, recipe)
    if base.scaling is not Scaling.MX:
        raise InputError(f"{base.name} is no MX recipe. Use one such as mxfp8, mxfp6 or mxfp4.")
    pairs = itertools.product(blocks, rules)
    schemes = [
        parse_scheme(add_options(base, {"block": str(n), "rule": rule})) for n, rule in pairs
    ]
    return _compare(raw.raw_scope(scope), by, schemes, exact=False)


@public_analysis
def delayed_scaling(
    scope: Scope,
    *,
    recipe: Annotated[
        str | Scheme, recipe_option("te_delayed, or fp8_delayed with any options")
    ] = "te_delayed",
    histories: Annotated[Sequence[int], Option("History lengths", _History, 8)] = (1, 16, 1024),
    margins: Annotated[Sequence[int], Option("Binades of headroom", _Margin, 8)] = (0, 1, 2),
    by: By = DEFAULT_BY,
    exact: Exact = False,
) -> ChoicesResult:
    """Replay delayed scaling over the recorded maxima, for several histories and margins."""
    scope = raw.operand_scope(scope)
    base = find_scheme(scope.run, recipe)
    if not delayed_recipes([base]):
        raise InputError(f"{base.name} has no history. Use te_delayed or fp8_delayed.")
    schemes: list[Scheme] = []
    for margin, history in itertools.product(margins, histories):
        changes = {"history": str(history), "margin": str(margin)}
        change = functools.partial(_varied_delayed, changes=changes)
        schemes.append(base.varied(f"{base.name} history={history} margin={margin}", change))
    return _compare(scope, by, schemes, exact)


def _varied_delayed(recipe: Recipe, changes: Mapping[str, str]) -> Recipe:
    return add_options(recipe, changes) if recipe.scaling is Scaling.DELAYED else recipe


def _compare(
    scope: Scope, by: Sequence[str], schemes: Sequence[Scheme], exact: bool
) -> ChoicesResult:
    distinct = {scheme.name: scheme for scheme in schemes}
    job = ErrorTotals(tuple(by), tuple(distinct.values()), exact=exact, use_captured=False)
    found = measure_or_refuse(scope, job)
    bits = {name: mean_bits([own.of(Gemm.FPROP)]) for name, own in distinct.items()}
    groups, by_recipe = collections.defaultdict(list), collections.defaultdict(list)
    # Without a signal every choice is as good as any other.
    judged = [row for row in found.rows if row.sqnr_db is not None]
    notes = found.notes
    if len(judged) < len(found.rows):
        notes += ("Groups with no finite value but zero are left out.",)
    for row in judged:
        groups[(*(getattr(row, name) for name in FIELDS), row.gemm)].append(row)
        by_recipe[row.recipe].append(row)
    rows = tuple(_choices(own, bits) for own in groups.values())
    wins = collections.Counter(row.best.recipe for row in rows)
    standings = [_standing(own, bits[name], wins[name]) for name, own in by_recipe.items()]
    standings.sort(key=lambda standing: (-standing.sqnr_db, standing.bits_per_value))
    return ChoicesResult(
        run=found.run, steps=found.steps, notes=notes, standings=tuple(standings), rows=rows
    )


def _choices(rows: list[Overflow], bits: dict[str, float]) -> Choices:
    choices = tuple(
        Choice(
            row.recipe,
            bits[row.recipe],
            row.sqnr_db,
            row.lowest_sqnr_db.value,
            row.underflow_pct,
            row.overflow_pct,
        )
        for row in rows
    )
    return Choices(
        **{name: getattr(rows[0], name) for name in (*FIELDS, "gemm", "tensors")},
        best=min(choices, key=lambda choice: (-(choice.sqnr_db or 0), choice.bits_per_value)),
        choices=choices,
        exact=all(row.exact for row in rows),
    )


def _standing(rows: list[Overflow], bits: float, wins: int) -> Standing:
    noises = [10 ** (-row.sqnr_db / 10) for row in rows if row.sqnr_db is not None]
    nonzero = max(1, sum(row.nonzero for row in rows))
    return Standing(
        recipe=rows[0].recipe,
        bits_per_value=bits,
        sqnr_db=noise_db(sum(noises) / len(noises)) if noises else math.inf,
        lowest_sqnr_db=min(row.lowest_sqnr_db.value for row in rows),
        underflow_pct=100 * sum(row.underflows for row in rows) / nonzero,
        overflow_pct=100 * sum(row.overflows for row in rows) / nonzero,
        wins=wins,
    )
