"""A run's errors by layer, role and recipe: the summary that verdicts and formats are read from."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase

from numscope.analysis.filters import Filter, items
from numscope.analysis.overflow import OverflowResult, overflow
from numscope.analysis.schemes import Scheme
from numscope.errors import NotFoundError
from numscope.formats.gemms import PARAMETER_ROLES
from numscope.schema.records import Run
from numscope.store.reader import Store
from numscope.web.views.selection import Selection
from numscope.web.views.versions import remembered


def errors_of(
    store: Store, run: Run, recipes: Sequence[str | Scheme] | None, where: Filter | None
) -> OverflowResult:
    """Its rows keep modules and roles apart, so a filter on those needs no new pass."""
    where = where or Filter()
    roles = items(where, "roles")
    wide = dataclasses.replace(
        where, modules=None, roles=roles if set(roles) & set(PARAMETER_ROLES) else None
    )
    found = _overflow(store, run, tuple(recipes) if recipes else None, wide)
    rows = tuple(
        row
        for row in found.rows
        if (not roles or row.role in roles) and is_named(str(row.module), where)
    )
    if not rows:
        selection = Selection(store, run, where)
        if found.rows or not selection.outline.attempts:
            raise selection.nothing("tensor that a recipe applies to")
        raise NotFoundError(
            f"No recipe was measured in run {run.run!r}. Name some that have one scale for a "
            "tensor, such as fp8 or e5m2, or capture with `recipes`."
        )
    return dataclasses.replace(found, rows=rows)


def is_named(module: str, where: Filter) -> bool:
    globs = items(where, "modules")
    return not globs or any(module == glob or fnmatchcase(module, glob) for glob in globs)


@remembered("tensors", most=4)
def _overflow(
    store: Store, run: Run, recipes: tuple[str | Scheme, ...] | None, where: Filter
) -> OverflowResult:
    return overflow(store, run.run, recipes=recipes, where=where)
