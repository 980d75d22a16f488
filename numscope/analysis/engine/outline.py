"""What a run holds: its steps, ranks and roles."""

from dataclasses import dataclass

from numscope.analysis.engine.scope import Scope
from numscope.analysis.engine.versions import memoized
from numscope.errors import NotFoundError
from numscope.formats.roles import ROLES
from numscope.store.attempts import CURRENT
from numscope.store.read.run import RunReader


@dataclass(frozen=True)
class Outline:
    # The attempt of each captured step that is not superseded, by rising step.
    attempts: dict[int, int]
    ranks: tuple[int, ...]
    micro_batches: tuple[int, ...]
    roles: tuple[str, ...]
    has_raw: bool
    has_experts: bool


@memoized("tensors")
def run_outline(run: RunReader) -> Outline:
    steps = run.rows(f"SELECT DISTINCT step, attempt FROM tensors WHERE {CURRENT} ORDER BY step")
    places = run.sql("SELECT DISTINCT rank, micro_batch FROM tensors").to_pydict()
    query = "SELECT role, bool_or(has_raw) AS raw, count(expert) AS experts FROM tensors GROUP BY 1"
    kinds = run.sql(query).to_pydict()
    roles = set(kinds["role"])
    return Outline(
        attempts={row["step"]: row["attempt"] for row in steps},
        ranks=tuple(sorted(set(places["rank"]) - {None})),
        micro_batches=tuple(sorted(set(places["micro_batch"]) - {None})),
        roles=(*(role for role in ROLES if role in roles), *sorted(roles.difference(ROLES))),
        has_raw=any(kinds["raw"]),
        has_experts=any(kinds["experts"]),
    )


def no_match(scope: Scope, what: str = "tensor") -> NotFoundError:
    """The error for a page whose filter leaves nothing to show."""
    if not (steps := list(run_outline(scope.run).attempts)):
        return NotFoundError(
            f"Run {scope.run.name!r} has no tensor yet. They come within 10 seconds of its first "
            "captured step; if none do, its events say why."
        )
    listed = ", ".join(map(str, steps if len(steps) < 13 else [*steps[:9], "…", *steps[-2:]]))
    return NotFoundError(
        f"No {what} matches {str(scope.where)[:300] or 'in this run'}. Widen the filter. "
        f"The captured steps are {listed}."
    )
