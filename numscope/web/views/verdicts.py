"""The matrix of layers and recipes, a page at a time."""

import collections
from dataclasses import dataclass
from typing import Annotated, Literal

from numscope.analysis.filters import Filter
from numscope.analysis.options import Count, Option, RunName
from numscope.analysis.schemes import Recipes
from numscope.analysis.verdicts import GRADES, Grade, Thresholds, Verdict, judge, severity
from numscope.errors import InputError, NotFoundError
from numscope.store.reader import Store
from numscope.web.views.selection import by_depth
from numscope.web.views.summaries import errors_of

# A verdict takes about 900 bytes.
MAX_CELLS = 2000


@dataclass(frozen=True)
class Layer:
    module: str
    # In the order of `recipes`; None where one was not measured.
    verdicts: tuple[Verdict | None, ...]


@dataclass(frozen=True)
class VerdictsPage:
    run: str
    notes: tuple[str, ...]
    caveat: str
    thresholds: Thresholds
    # For each recipe, the layers with each verdict, over all pages.
    counts: dict[str, dict[Grade, int]]
    recipes: tuple[str, ...]
    layers: tuple[Layer, ...]
    total: int
    page_size: int


def verdicts(
    store: Store,
    run: RunName = None,
    *,
    thresholds: Thresholds,
    recipes: Recipes = None,
    only: Annotated[str | None, Option("Only this recipe, with its worst layers first")] = None,
    order: Annotated[str, Option("Of the layers", Literal["depth", "worst"])] = "depth",
    page: Annotated[int, Option("From 0", Count)] = 0,
    where: Filter | None = None,
) -> VerdictsPage:
    """Each layer's verdict for each recipe."""
    found = judge(errors_of(store, store._run(run), recipes, where), thresholds)
    if only is not None and only not in found.recipes:
        raise InputError(f"{only[:80]!r} is none of {', '.join(found.recipes)}. Choose one.")
    shown = found.recipes if only is None else (only,)
    counts = {recipe: dict.fromkeys(GRADES, 0) for recipe in found.recipes}
    layers: dict[str, dict[str, Verdict]] = collections.defaultdict(dict)
    for verdict in found.verdicts:
        counts[verdict.recipe][verdict.verdict] += 1
        if verdict.recipe in shown:
            layers[verdict.module][verdict.recipe] = verdict

    if not layers:
        raise NotFoundError(
            f"{only or 'No recipe'} {'does not apply' if only else 'applies'} to the tensors that "
            "are covered. Block recipes round only GEMMs' operands, such as input, weight and "
            "grad_output: choose one of those roles, or another recipe."
        )

    def trouble(module: str) -> tuple[float, ...]:
        own = layers[module].values()
        grades = [sum(v.verdict == grade for v in own) for grade in ("unsafe", "marginal")]
        return *grades, *max(map(severity, own))

    modules = by_depth(layers)
    if only is not None or order == "worst":
        modules.sort(key=trouble, reverse=True)
    size = MAX_CELLS // len(shown)
    # A narrower filter may have left fewer pages.
    first = size * min(page, max(0, len(modules) - 1) // size)
    return VerdictsPage(
        run=found.run,
        notes=found.notes,
        caveat=found.caveat,
        thresholds=found.thresholds,
        counts=counts,
        recipes=shown,
        layers=tuple(Layer(m, tuple(map(layers[m].get, shown))) for m in modules[first:][:size]),
        total=len(modules),
        page_size=size,
    )
