"""What each recipe's bits buy in each GEMM, and where its error comes from."""

import collections
import math
import statistics
from dataclasses import dataclass, replace

from numscope.analysis.engine import Filter, Page, Scope, public_analysis
from numscope.analysis.engine.filters import covered_modules, items
from numscope.analysis.engine.outline import no_match, run_outline
from numscope.analysis.engine.schemes import Recipes, find_scheme
from numscope.analysis.engine.versions import memoized
from numscope.analysis.precision.grading.evidence import scored_gemms
from numscope.analysis.precision.grading.findings import affected_gemms
from numscope.analysis.precision.overflow import Overflow, OverflowResult, errors_by_layer, noise_db
from numscope.errors import NotFoundError
from numscope.formats import Gemm, Scheme
from numscope.formats.roles import RoleKind, role_named, role_names
from numscope.store.read.run import RunReader

# For tensors of `record` and of imports, which belong to no GEMM.
OTHER = "other"
_KINDS = ("overflow", "underflow", "rounding")


@dataclass(frozen=True)
class GemmStanding:
    """One recipe in one GEMM, over its operands. An operand is one role of one layer."""

    recipe: str
    gemm: str
    bits_per_value: float
    operands: int
    # With each operand scaled to the same energy, so that the largest do not hide the others.
    sqnr_db: float
    overflow_pct: float
    underflow_pct: float
    rounding_pct: float
    median_sqnr_db: float
    lowest_sqnr_db: float
    # The operand with the lowest, and its worst tensor.
    module: str
    role: str
    tensor_id: int
    exact: bool


@dataclass(frozen=True)
class FormatsResult(Page):
    recipes: tuple[str, ...]
    standings: tuple[GemmStanding, ...]


def cached_errors(scope: Scope, recipes: Recipes) -> OverflowResult:
    """Like `errors_by_layer`, but memoized so that a filter on modules or roles needs no pass."""
    roles = items(scope.where, "roles")
    parameters = set(roles) & set(role_names(RoleKind.PARAMETER))
    wide = scope.filtered(modules=None, exclude=None, roles=roles if parameters else None)
    found = _memoized_errors(wide.run, wide.where, tuple(recipes) if recipes else None)
    modules = covered_modules(scope.where, (str(row.module) for row in found.rows))
    rows = tuple(r for r in found.rows if r.module in modules and (not roles or r.role in roles))
    missing = scope.completeness
    if rows or (found.recipes and any(miss.module is not None for miss in missing.misses)):
        return replace(found, rows=rows)
    # Capture may have scored layers without recording their operands.
    if found.recipes and not roles and scored_gemms(scope):
        return replace(found, rows=rows)
    if missing.doubts:
        raise NotFoundError(" ".join(["Nothing that is covered was measured.", *missing.doubts]))
    if found.rows or not run_outline(scope.run).attempts:
        raise no_match(scope, "tensor that a recipe applies to")
    raise NotFoundError(
        f"No recipe was measured in run {scope.run.name!r}. Name some that have one scale for a "
        "tensor, such as fp8 or e5m2, or capture with `recipes`."
    )


@memoized("tensors", most=4)
def _memoized_errors(run: RunReader, where: Filter, recipes: Recipes) -> OverflowResult:
    return errors_by_layer(Scope(run, where), recipes, exact=False)


@public_analysis
def formats(scope: Scope, *, recipes: Recipes = None) -> FormatsResult:
    """SQNR against bits per value, and each kind's share of the error, for each GEMM."""
    found = cached_errors(scope, recipes)
    groups: dict[tuple[str, str], list[Overflow]] = collections.defaultdict(list)
    for row in found.rows:
        # Only 16-bit casts are measured on these, which would set them a harder test.
        if role_named(str(row.role)).kind is RoleKind.OPERAND and row.signal_energy > 0:
            for gemm in affected_gemms(row) or [OTHER]:
                groups[row.recipe, gemm].append(row)
    if not groups:
        raise NotFoundError(
            "Nothing that is covered is a GEMM's operand with a finite value. Choose a role such "
            "as input, weight or grad_output, and steps before any NaN."
        )
    # A figure from some of a GEMM's operands would be set against others from all of them.
    unknown = {
        (row.recipe, gemm)
        for row in found.rows
        if row.unmeasured and not row.tensors and not role_named(str(row.role)).result_of
        for gemm in affected_gemms(row)
    }
    notes = [*scope.completeness.notes, *found.notes]
    if names := sorted({recipe for recipe, _ in unknown}):
        notes.append(f"Left out where an operand could not be measured: {', '.join(names)}.")
    if groups.keys() <= unknown:
        raise NotFoundError(" ".join(notes))
    standings = (
        _standing(find_scheme(scope.run, recipe), str(gemm), groups[recipe, gemm])
        for gemm in (*Gemm, OTHER)
        for recipe in found.recipes
        if (recipe, gemm) in groups.keys() - unknown
    )
    return FormatsResult(found.run, tuple(notes), found.recipes, tuple(standings))


def _standing(scheme: Scheme, gemm: str, rows: list[Overflow]) -> GemmStanding:
    noises = [
        statistics.fmean(getattr(row, f"{kind}_energy") / row.signal_energy for row in rows)
        for kind in _KINDS
    ]
    noise, worst = sum(noises), min(rows, key=_sqnr)
    product = Gemm.FPROP if gemm == OTHER else Gemm(gemm)
    operands = scheme.of(product).operands()
    overflow, underflow, rounding = (100 * own / noise if noise else 0.0 for own in noises)
    return GemmStanding(
        recipe=scheme.name,
        gemm=gemm,
        bits_per_value=statistics.fmean(recipe.bits_per_value for recipe in operands),
        operands=len(rows),
        sqnr_db=noise_db(noise),
        overflow_pct=overflow,
        underflow_pct=underflow,
        rounding_pct=rounding,
        median_sqnr_db=statistics.median(map(_sqnr, rows)),
        lowest_sqnr_db=_sqnr(worst),
        module=str(worst.module),
        role=str(worst.role),
        tensor_id=worst.lowest_sqnr_db.tensor_id,
        exact=all(row.exact for row in rows),
    )


def _sqnr(row: Overflow) -> float:
    return math.inf if row.sqnr_db is None else row.sqnr_db
