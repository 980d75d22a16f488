"""What a run holds, and SQL on the part of it that a filter covers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from numscope.analysis.engine.filters import Filter, any_of, bounds, conditions, items
from numscope.analysis.engine.skipped_steps import discarded_sql, skipped_steps
from numscope.errors import NotFoundError
from numscope.formats.roles import ROLES, RoleKind, role_names
from numscope.schema.naming import describe, natural_order
from numscope.schema.records import Run
from numscope.store.attempts import CURRENT
from numscope.store.read.store import Store
from numscope.web.views.versions import remembered


@dataclass(frozen=True)
class Outline:
    # The attempt of each captured step that is not superseded, by rising step.
    attempts: dict[int, int]
    ranks: tuple[int, ...]
    micro_batches: tuple[int, ...]
    roles: tuple[str, ...]
    modules: tuple[str, ...]
    trained: bool
    has_raw: bool
    has_experts: bool


@remembered("tensors")
def outline_of(store: Store, run: Run) -> Outline:
    def rows(query: str) -> dict[str, list[Any]]:
        return store._sql(query, None, [run]).to_pydict()

    steps = rows(f"SELECT DISTINCT step, attempt FROM tensors WHERE {CURRENT} ORDER BY step")
    places = rows("SELECT DISTINCT rank, micro_batch FROM tensors")
    kinds = rows(
        "SELECT module, role, bool_or(training) FILTER (direction IS NOT NULL) AS trained, "
        "bool_or(has_raw) AS raw, count(expert) AS experts FROM tensors GROUP BY ALL"
    )
    roles = set(kinds["role"])
    return Outline(
        attempts=dict(zip(steps["step"], steps["attempt"], strict=True)),
        ranks=tuple(sorted(set(places["rank"]) - {None})),
        micro_batches=tuple(sorted(set(places["micro_batch"]) - {None})),
        roles=(*(role for role in ROLES if role in roles), *sorted(roles.difference(ROLES))),
        modules=tuple(by_depth(kinds["module"])),
        trained=True in kinds["trained"] or False not in kinds["trained"],
        has_raw=any(kinds["raw"]),
        has_experts=any(kinds["experts"]),
    )


def kept_sql(store: Store, run: Run) -> str:
    """An SQL condition on `tensors`: the row is no gradient that the GradScaler threw away."""
    return f"NOT {discarded_sql(skipped_steps(store, run))}"


def by_depth(modules: Iterable[str]) -> list[str]:
    """In natural order, with embeddings before the blocks and the head after them."""

    def key(module: str) -> tuple[int, list[str | int]]:
        place = describe(module)
        part = 1 if place.layer is not None else 0 if place.component == "embedding" else 2
        return part, natural_order(module)

    return sorted(set(modules), key=key)


def condition(where: Filter, *fields: str) -> str:
    """Of these fields of the filter, or of all."""
    found = conditions(where)
    tests = (any_of(list(found[name].values())) for name in fields or found if name in found)
    return " AND ".join(["true", *tests])


def of_attempt(where: Filter) -> str:
    return CURRENT if where.attempt is None else f"attempt = {where.attempt}"


class Selection:
    """Unlike a `Scope`, it keeps copies. They change no maximum, and finding them takes a sort."""

    def __init__(self, store: Store, run: Run, where: Filter | None) -> None:
        self.store, self.run, self.where = store, run, where or Filter()
        self.outline = outline_of(store, run)

    @property
    def steps(self) -> list[int]:
        spans = [bounds(span) for span in items(self.where, "steps")]
        every = self.outline.attempts
        return [s for s in every if not spans or any(low <= s <= high for low, high in spans)]

    @property
    def without_parameters(self) -> str:
        """No GEMM reads them, so they count only if the filter names them."""
        return "true" if self.where.roles else f"role NOT IN {role_names(RoleKind.PARAMETER)}"

    def table(self, select: str, parameters: Sequence[Any] | None = None) -> pa.Table:
        """SQL that may read `chosen`, the rows of `tensors` that are covered."""
        training = self.outline.trained if self.where.training is None else self.where.training
        tests = f"{of_attempt(self.where)} AND training = {training} AND {condition(self.where)}"
        query = f"WITH chosen AS NOT MATERIALIZED (FROM tensors WHERE {tests}) FROM ({select})"
        return self.store._sql(query, parameters, [self.run])

    def rows(self, select: str, parameters: Sequence[Any] | None = None) -> list[dict[str, Any]]:
        return self.table(select, parameters).to_pylist()

    def last_step(self, only: str = "true") -> int | None:
        return self.rows(f"SELECT max(step) AS step FROM chosen WHERE {only}")[0]["step"]

    def nothing(self, what: str = "tensor") -> NotFoundError:
        if not self.outline.attempts:
            return NotFoundError(
                f"Run {self.run.run!r} has no tensor yet. They come within 10 seconds of its first "
                "captured step; if none do, its events say why."
            )
        steps = list(self.outline.attempts)
        listed = ", ".join(map(str, steps if len(steps) < 13 else [*steps[:9], "…", *steps[-2:]]))
        return NotFoundError(
            f"No {what} matches {str(self.where)[:300] or 'in this run'}. Widen the filter. "
            f"The captured steps are {listed}."
        )
