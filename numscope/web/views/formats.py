"""What each recipe's bits buy in each GEMM, and where its error comes from."""

import collections
import math
import statistics
from dataclasses import dataclass

from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.schemes import Recipes, scheme_of
from numscope.analysis.precision.overflow import Overflow
from numscope.analysis.precision.verdicts import gemms_of
from numscope.config.options import RunName
from numscope.errors import NotFoundError
from numscope.formats import Gemm, Scheme
from numscope.formats.roles import RoleKind, role_named
from numscope.store.read.store import Store
from numscope.web.views.summaries import errors_of

# For tensors of `record` and of imports, which belong to no GEMM.
OTHER = "other"
_KINDS = ("overflow", "underflow", "rounding")


@dataclass(frozen=True)
class Standing:
    """Over operands: one role of one layer, with the energies of its tensors added up."""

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
class FormatsPage:
    run: str
    notes: tuple[str, ...]
    recipes: tuple[str, ...]
    standings: tuple[Standing, ...]


def formats(
    store: Store, run: RunName = None, *, recipes: Recipes = None, where: Filter | None = None
) -> FormatsPage:
    """SQNR against bits per value, and each kind's share of the error, for each GEMM."""
    described = store._run(run)
    found, missing = errors_of(store, described, recipes, where)
    groups: dict[tuple[str, str], list[Overflow]] = collections.defaultdict(list)
    for row in found.rows:
        # Only 16-bit casts are measured on these, which would set them a harder test.
        if role_named(row.role).kind is RoleKind.OPERAND and row.signal_energy > 0:
            for gemm in gemms_of(row) or [OTHER]:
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
        if row.unmeasured and not row.tensors and not role_named(row.role).result_of
        for gemm in gemms_of(row)
    }
    notes = [*missing.notes, *found.notes]
    if names := sorted({recipe for recipe, _ in unknown}):
        notes.append(f"Left out where an operand could not be measured: {', '.join(names)}.")
    if groups.keys() <= unknown:
        raise NotFoundError(" ".join(notes))
    standings = (
        _standing(scheme_of(described, recipe), str(gemm), groups[recipe, gemm])
        for gemm in (*Gemm, OTHER)
        for recipe in found.recipes
        if (recipe, gemm) in groups.keys() - unknown
    )
    return FormatsPage(found.run, tuple(notes), found.recipes, tuple(standings))


def _standing(scheme: Scheme, gemm: str, rows: list[Overflow]) -> Standing:
    noises = [
        statistics.fmean(getattr(row, f"{kind}_energy") / row.signal_energy for row in rows)
        for kind in _KINDS
    ]
    noise, worst = sum(noises), min(rows, key=_sqnr)
    product = Gemm.FPROP if gemm == OTHER else Gemm(gemm)
    operands = scheme.of(product).operands()
    overflow, underflow, rounding = (100 * own / noise if noise else 0.0 for own in noises)
    return Standing(
        recipe=scheme.name,
        gemm=gemm,
        bits_per_value=statistics.fmean(recipe.bits_per_value for recipe in operands),
        operands=len(rows),
        sqnr_db=-10 * math.log10(noise) + 0.0 if noise else math.inf,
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
