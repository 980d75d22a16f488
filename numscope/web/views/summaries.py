"""A run's errors by layer, role and recipe: the summary that verdicts and formats are read from."""

import dataclasses
from collections.abc import Sequence

from numscope.analysis.engine.completeness import Completeness, completeness
from numscope.analysis.engine.filters import Filter, covers_module, items
from numscope.analysis.engine.scope import Scope
from numscope.analysis.engine.skipped_steps import Skipped, skipped_steps
from numscope.analysis.precision.overflow import OverflowResult, errors_by_layer
from numscope.errors import NotFoundError
from numscope.formats import Scheme
from numscope.formats.roles import RoleKind, role_names
from numscope.schema.records import Run
from numscope.store.read.store import Store
from numscope.web.views.selection import Selection
from numscope.web.views.versions import remembered


def errors_of(
    store: Store, run: Run, recipes: Sequence[str | Scheme] | None, where: Filter | None
) -> tuple[OverflowResult, Completeness]:
    """The errors, and what capture missed. A filter on modules or roles needs no new pass."""
    where = where or Filter()
    roles = items(where, "roles")
    wide = dataclasses.replace(
        where,
        modules=None,
        exclude=None,
        roles=roles if set(roles) & set(role_names(RoleKind.PARAMETER)) else None,
    )
    found = _overflow(
        store, run, tuple(recipes) if recipes else None, wide, skipped_steps(store, run)
    )
    rows = tuple(
        row
        for row in found.rows
        if (not roles or row.role in roles) and covers_module(where, str(row.module))
    )
    missing = completeness(store, run, where)
    if not rows and not (found.recipes and any(m.module is not None for m in missing.misses)):
        if missing.doubts:
            raise NotFoundError(
                " ".join(["Nothing that is covered was measured.", *missing.doubts])
            )
        selection = Selection(store, run, where)
        if found.rows or not selection.outline.attempts:
            raise selection.nothing("tensor that a recipe applies to")
        raise NotFoundError(
            f"No recipe was measured in run {run.run!r}. Name some that have one scale for a "
            "tensor, such as fp8 or e5m2, or capture with `recipes`."
        )
    return dataclasses.replace(found, rows=rows), missing


def is_named(module: str, where: Filter) -> bool:
    return covers_module(where, module)


@remembered("tensors", most=4)
def _overflow(
    store: Store,
    run: Run,
    recipes: tuple[str | Scheme, ...] | None,
    where: Filter,
    skipped: Skipped,
) -> OverflowResult:
    """`skipped` is there to be part of the key, as scalars change far more often than it does."""
    return errors_by_layer(Scope(store, run.run, where), recipes, exact=False)
