"""What each recipe's bits buy in each GEMM, and where its error comes from."""

import collections
import math
import statistics
from dataclasses import dataclass

import numpy as np

from numscope.analysis.engine import Filter, Page, Scope, public_analysis
from numscope.analysis.engine.filters import covered_modules, items
from numscope.analysis.engine.interface import Answered, answered
from numscope.analysis.engine.outline import no_match, run_outline
from numscope.analysis.engine.schemes import Recipes, find_scheme, find_schemes, mean_bits
from numscope.analysis.engine.versions import memoized
from numscope.analysis.precision.columns import decibels
from numscope.analysis.precision.grading.answer import listed
from numscope.analysis.precision.grading.evidence import scored_gemms
from numscope.analysis.precision.layer_errors import ErrorRow, LayerErrors, layer_errors, mean_gain
from numscope.analysis.precision.overflow import noise_db
from numscope.errors import NotFoundError
from numscope.formats import Gemm, Scheme
from numscope.formats.roles import RoleKind, role_named, role_names
from numscope.store.read.run import RunReader

# For tensors of `record` and of imports, which belong to no GEMM.
OTHER = "other"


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
    # The mean of Σ q·x / Σ x² over the operands that rounding changes. None in an older run.
    gain: float | None
    median_sqnr_db: float
    lowest_sqnr_db: float
    # The operand with the lowest, and its worst tensor.
    module: str
    role: str
    tensor_id: int
    exact: bool


@dataclass(frozen=True)
class FormatsResult(Answered, Page):
    recipes: tuple[str, ...]
    standings: tuple[GemmStanding, ...]


def cached_errors(scope: Scope, recipes: Recipes) -> LayerErrors:
    """Like `layer_errors`, but memoized so that a filter on modules or roles needs no pass."""
    roles = items(scope.where, "roles")
    parameters = set(roles) & set(role_names(RoleKind.PARAMETER))
    wide = scope.filtered(modules=None, exclude=None, roles=roles if parameters else None)
    found = _memoized_errors(wide.run, wide.where, tuple(recipes) if recipes else None)
    kept = found.narrowed(covered_modules(scope.where, found.modules), roles)
    missing = scope.completeness
    if kept.has_rows or (found.rows and any(miss.module is not None for miss in missing.misses)):
        return kept
    # Capture may have scored layers without recording their operands.
    if found.rows and not roles and scored_gemms(scope):
        return kept
    if missing.doubts:
        raise NotFoundError(" ".join(["Nothing that is covered was measured.", *missing.doubts]))
    if found.has_rows or not run_outline(scope.run).attempts:
        raise no_match(scope, "tensor that a recipe applies to")
    raise NotFoundError(
        f"No recipe was measured in run {scope.run.name!r}. Name some that have one scale for a "
        "tensor, such as fp8 or e5m2, or capture with `recipes`."
    )


@memoized("tensors", most=4)
def _memoized_errors(run: RunReader, where: Filter, recipes: Recipes) -> LayerErrors:
    return layer_errors(Scope(run, where), recipes, exact=False, with_energies=True)


@public_analysis
def formats(scope: Scope, *, recipes: Recipes = None) -> FormatsResult:
    """SQNR and gain against bits per value, and each kind's share of the error, for each GEMM."""
    found = cached_errors(scope, recipes)
    roles = [role_named(operand.role) for operand in found.operands]
    # Only 16-bit casts are measured on the others, which would set them a harder test.
    is_operand = np.array([role.kind is RoleKind.OPERAND for role in roles], bool)
    is_read = np.array([not role.result_of for role in roles], bool)
    groups, unknown = {}, set()
    for gemm in (*map(str, Gemm), OTHER):
        concerned = np.array([gemm in (own.gemms or [OTHER]) for own in found.operands], bool)
        for recipe, rows in found.rows.items():
            has_signal, operands = found.energies[recipe][:, 0] > 0, rows["operand"]
            if (own := (concerned & is_operand)[operands] & has_signal).any():
                groups[recipe, gemm] = own
            # A figure from some of a GEMM's operands would be set against others from all of them.
            is_blind = (rows["unmeasured"] > 0) & (rows["tensors"] == 0)
            if gemm != OTHER and np.any((concerned & is_read)[operands] & is_blind):
                unknown.add((recipe, gemm))
    if not groups:
        raise NotFoundError(
            "Nothing that is covered is a GEMM's operand with a finite value. Choose a role such "
            "as input, weight or grad_output, and steps before any NaN."
        )
    notes = [*scope.completeness.notes, *found.notes]
    if names := sorted({recipe for recipe, _ in unknown}):
        notes.append(f"Left out where an operand could not be measured: {', '.join(names)}.")
    if groups.keys() <= unknown:
        raise NotFoundError(" ".join(notes))
    # A scheme that the caller passes need not be one of the run's.
    given = {own.name: own for own in find_schemes(scope.run, recipes or ())}
    standings = tuple(
        _standing(found, find_scheme(scope.run, given.get(recipe, recipe)), recipe, gemm, chosen)
        for (recipe, gemm), chosen in groups.items()
        if (recipe, gemm) not in unknown
    )
    answer = answered(scope, _describe_best(standings))
    return FormatsResult(found.run, tuple(notes), tuple(found.rows), standings, **answer)


def _describe_best(standings: tuple[GemmStanding, ...]) -> str:
    """Name each recipe whose worst GEMM has a higher SQNR than any other's of as few bits."""
    by_recipe = collections.defaultdict(list)
    for own in standings:
        by_recipe[own.recipe].append(own)
    most, best = max(map(len, by_recipe.values())), dict[int, GemmStanding]()
    # One that lacks a GEMM may lack its worst.
    lowest = [min(own, key=lambda s: s.sqnr_db) for own in by_recipe.values() if len(own) == most]
    # A scheme's GEMMs differ in their bits.
    bits = {recipe: {s.bits_per_value for s in own} for recipe, own in by_recipe.items()}
    for worst in sorted(lowest, key=lambda own: -own.sqnr_db):
        if (width := int(max(bits[worst.recipe]))) < min(best, default=math.inf):
            best[width] = worst
    named = [
        f"{own.recipe} at {'up to ' * (len(bits[own.recipe]) > 1)}{max(bits[own.recipe]):.3g} bits "
        f"({f'{own.sqnr_db:.1f} dB' if own.sqnr_db < math.inf else 'no error'})"
        for _, own in sorted(best.items())
    ]
    return (
        f"For their bits, these keep the highest SQNR in their worst GEMM: {listed(named)}. "
        "SQNR alone does not say that a recipe is safe to train in: its verdict does."
    )


def _standing(
    found: LayerErrors, scheme: Scheme, recipe: str, gemm: str, chosen: np.ndarray
) -> GemmStanding:
    rows, energies = found.rows[recipe][chosen], found.energies[recipe][chosen]
    ratios = energies[:, 1:] / energies[:, :1]
    sqnrs = decibels(ratios.sum(1))
    noises, worst = ratios.mean(0).tolist(), ErrorRow._make(rows.item(sqnrs.argmin()))
    noise, product = sum(noises), Gemm.FPROP if gemm == OTHER else Gemm(gemm)
    overflow, underflow, rounding = (100 * own / noise if noise else 0.0 for own in noises)
    # An operand that is left high has no error, and would make the median infinite.
    rounded = sqnrs[sqnrs < math.inf] if None in scheme.of(product).operands() else sqnrs
    return GemmStanding(
        recipe=scheme.name,
        gemm=gemm,
        bits_per_value=mean_bits([scheme.of(product)]),
        operands=len(rows),
        sqnr_db=noise_db(noise),
        overflow_pct=overflow,
        underflow_pct=underflow,
        rounding_pct=rounding,
        gain=mean_gain(rows),
        median_sqnr_db=statistics.median(rounded.tolist() or [math.inf]),
        lowest_sqnr_db=float(sqnrs.min()),
        module=found.modules[worst.module],
        role=found.operands[worst.operand].role,
        tensor_id=worst.sqnr_id,
        exact=bool(rows["exact"].all()),
    )
