"""Which tensor a page is about, and those that lie one click from it."""

from dataclasses import dataclass
from typing import Annotated, Any

from numscope.analysis.engine.raw import OPERANDS
from numscope.config.options import Count, Option
from numscope.errors import NotFoundError
from numscope.store.attempts import CURRENT
from numscope.web.views.selection import Selection, by_depth

TensorId = Annotated[int | None, Option("This tensor, whatever the filter", Count)]
Like = Annotated[int | None, Option("The covered tensor that is most like this one", Count)]
ModuleName = Annotated[str | None, Option("The covered tensor of this module")]

MAX_CHOICES = 1000
# What stays the same for one tensor from step to step.
SITE = ("module", "role", "name", "expert", "call", "training")


@dataclass(frozen=True)
class Choice:
    """A tensor of the same module, step and rank; or the same tensor on another rank."""

    tensor_id: int
    role: str
    name: str | None
    expert: int | None
    call: int | None
    rank: int
    micro_batch: int | None


@dataclass(frozen=True)
class Neighbours:
    modules: tuple[str, ...]
    roles: tuple[Choice, ...]
    # Of the same role: other ranks, micro-batches, experts, calls and weights.
    others: tuple[Choice, ...]
    earlier: int | None
    later: int | None


def choose(
    selection: Selection,
    tensor: int | None,
    like: int | None,
    module: str | None,
    only: str = "true",
) -> dict[str, Any] | None:
    """Its row of `tensors`. With nothing to go by: the last step's most peaked input."""
    store, run = selection.store, selection.run
    anchor = (
        store._find(given)[1] if (given := like if tensor is None else tensor) is not None else {}
    )
    if tensor is not None:
        if anchor["run"] != run.run:
            raise NotFoundError(f"Tensor {tensor} is of run {anchor['run']!r}. Choose that run.")
        query = f"FROM tensors WHERE step = ? AND tensor_id = ? AND {only}"
        for row in store._sql(query, [anchor["step"], tensor], [run]).to_pylist():
            return row
    wanted = {name: anchor[name] for name in (*SITE, "step", "rank", "micro_batch") if anchor}
    wanted |= {} if module is None else {"module": module}
    order = [f'"{name}" IS DISTINCT FROM ?' for name in wanted]
    order += [
        "role <> 'input'",
        f"NOT ({OPERANDS})",
        "step DESC",
        "nans + infs = 0",
        "amax / nullif(rms, 0) DESC NULLS LAST",
        "tensor_id",
    ]
    query = f"SELECT tensor_id FROM chosen WHERE {only} ORDER BY {', '.join(order)} LIMIT 1"
    for row in selection.rows(query, list(wanted.values())):
        return choose(selection, row["tensor_id"], None, None, only)
    return None


def same_as(row: dict[str, Any], *names: str) -> tuple[str, list[Any]]:
    """A condition and its parameters. `=` lets DuckDB skip row groups."""
    tests = [f'"{name}" IS NULL' if row[name] is None else f'"{name}" = ?' for name in names]
    return " AND ".join(tests), [row[name] for name in names if row[name] is not None]


def lineage_of(row: dict[str, Any]) -> str:
    """The rows of the same course of training: for a superseded one, of that which was given up."""
    attempt = row["attempt"]
    given_up = f"attempt = {attempt} OR attempt < {attempt} AND {CURRENT}"
    return f"if(superseded(run, {attempt}, {row['step']}), {given_up}, {CURRENT})"


def neighbours_of(selection: Selection, row: dict[str, Any], only: str = "true") -> Neighbours:
    def rows(query: str, parameters: list[Any]) -> list[dict[str, Any]]:
        return selection.store._sql(query, parameters, [selection.run]).to_pylist()

    columns = ", ".join(f'"{name}"' for name in Choice.__annotations__)
    same, parameters = same_as(row, "attempt", "step", "module", "training")
    nearness = ("rank", "expert", "call", "name", "micro_batch")
    roles = rows(
        f"""SELECT {columns} FROM tensors WHERE {same} AND {only} QUALIFY 1 = row_number() OVER (
            PARTITION BY role
            ORDER BY {", ".join(f'"{name}" IS DISTINCT FROM ?' for name in nearness)}, tensor_id
        ) ORDER BY execution_order LIMIT 64""",
        [*parameters, *(row[name] for name in nearness)],
    )
    others = rows(
        f"""FROM (
            SELECT {columns} FROM tensors WHERE {same} AND {only} AND role = ?
            ORDER BY tensor_id <> ?, rank, micro_batch LIMIT {MAX_CHOICES}
        ) ORDER BY rank, micro_batch, name, expert, "call" """,
        [*parameters, row["role"], row["tensor_id"]],
    )
    same, parameters = same_as(row, *SITE, "rank", "micro_batch")
    [steps] = rows(
        f"""SELECT arg_max(tensor_id, step) FILTER (step < {row["step"]}) AS earlier,
            arg_min(tensor_id, step) FILTER (step > {row["step"]}) AS later
        FROM tensors WHERE {same} AND {only} AND {lineage_of(row)}""",
        parameters,
    )
    query = f"SELECT DISTINCT module FROM chosen WHERE {only} AND {selection.without_parameters}"
    modules = by_depth(selection.table(query)["module"].to_pylist())[:MAX_CHOICES]
    return Neighbours(
        modules=tuple(by_depth([*modules, row["module"]])),
        roles=tuple(Choice(**own) for own in roles),
        others=tuple(Choice(**own) for own in others),
        **steps,
    )
