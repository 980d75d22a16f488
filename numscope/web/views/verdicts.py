"""The matrix of layers and recipes, a page at a time."""

import collections
from dataclasses import dataclass
from typing import Annotated, Literal

from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.non_finite import NonFinite, first_reported
from numscope.analysis.engine.schemes import Recipes
from numscope.analysis.precision.verdicts import Grade, Thresholds, Verdict, judge, severity
from numscope.config.options import Count, Option, RunName
from numscope.errors import InputError, NotFoundError
from numscope.store.read.store import Store
from numscope.web.views.selection import by_depth
from numscope.web.views.summaries import errors_of

# A verdict takes about 900 bytes.
MAX_CELLS = 2000


@dataclass(frozen=True)
class Layer:
    module: str
    # In the order of `recipes`; None where one does not apply, or was not asked for.
    verdicts: tuple[Verdict | None, ...]


@dataclass(frozen=True)
class VerdictsPage:
    run: str
    notes: tuple[str, ...]
    caveat: str
    summary: str
    non_finite: NonFinite | None
    # False if a verdict is unknown, or if part of the run may not be stored.
    complete: bool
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
    described, where = store._run(run), where or Filter()
    errors, missing = errors_of(store, described, recipes, where)
    found = judge(described, errors, missing, first_reported(store, described, where), thresholds)
    if only is not None and only not in found.recipes:
        raise InputError(f"{only[:80]!r} is none of {', '.join(found.recipes)}. Choose one.")
    shown = found.recipes if only is None else (only,)
    layers: dict[str, dict[str, Verdict]] = collections.defaultdict(dict)
    for verdict in found.verdicts:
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
        grades = [
            sum(v.verdict == grade for v in own) for grade in ("unsafe", "unknown", "marginal")
        ]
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
        summary=found.summary,
        non_finite=found.non_finite,
        complete=not missing.doubts and not any(own["unknown"] for own in found.counts.values()),
        counts=found.counts,
        recipes=shown,
        layers=tuple(Layer(m, tuple(map(layers[m].get, shown))) for m in modules[first:][:size]),
        total=len(modules),
        page_size=size,
    )
