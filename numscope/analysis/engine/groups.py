"""The groups of tensors that the rows of a result are about, and their order."""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine.tasks.summaries import step_summary
from numscope.analysis.engine.versions import memoized
from numscope.config.options import Option
from numscope.formats.roles import ROLES, RoleKind, is_backward_sql, role_names
from numscope.schema.naming import describe, enclosing_block, usual_order
from numscope.store.read.run import RunReader

Key = Literal["module", "role", "layer", "component", "expert", "step", "rank", "micro_batch"]
By = Annotated[
    Sequence[str],
    Option("Keep these apart, and pool the rest. Empty pools all", Key, 8, may_be_empty=True),
]
DEFAULT_BY = ("module", "role")
RowsBy = Annotated[str, Option("A row for each module, or each block", Literal["module", "block"])]

_EXPERT = re.compile(r"(expert[^.]*\.)([0-9]{1,9})\b", re.IGNORECASE)
# The modules of each pass in the order of the forward one. An import's order is that of its files.
_PASSES = f"""
    SELECT step, rank, micro_batch, is_backward, list(module ORDER BY place, module) AS modules
    FROM (
        SELECT attempt, step, rank, micro_batch, is_backward, min(place) AS place,
            regexp_replace(name, '{_EXPERT.pattern}', '\\1*', 'i') AS module
        FROM (
            SELECT attempt, step, rank, coalesce(micro_batch, 0) AS micro_batch, module AS name,
                {is_backward_sql()} AS is_backward,
                min(if(is_backward, -execution_order, execution_order)) AS place
            FROM tensors WHERE role NOT IN {role_names(RoleKind.PARAMETER)} AND source IS NULL
            GROUP BY ALL
        )
        GROUP BY ALL
    )
    GROUP BY attempt, step, rank, micro_batch, is_backward ORDER BY attempt
"""


@dataclass(frozen=True, kw_only=True)
class Group:
    """The tensors that a row is about. A field is None if they lack it or were pooled over it."""

    module: str | None = None
    role: str | None = None
    name: str | None = None
    layer: int | None = None
    component: str | None = None
    expert: int | None = None
    step: int | None = None
    # Also set for partial sums, such as each rank's `grad_weight`, which are never pooled.
    rank: int | None = None
    micro_batch: int | None = None


FIELDS = tuple(field.name for field in dataclasses.fields(Group))
Row = TypeVar("Row", bound=Group)


def group_keys(by: Iterable[str]) -> tuple[str, ...]:
    """The columns that tell groups apart. `name` parts a module's products and parameters."""
    wanted = {*by, "rank"}
    if "module" in wanted:
        wanted |= {"layer", "component", *(["name"] if "role" in wanted else [])}
    return tuple(name for name in (*FIELDS, "call") if name in wanted)


def key_columns(rows: pa.Table, by: Sequence[str]) -> dict[str, Any]:
    """Select the key columns. `rows` need `placement` and those of `group_keys(by)`."""
    columns = {name: rows[name] for name in group_keys(by)}
    if "rank" not in by:
        columns["rank"] = pc.if_else(is_partial_sum(rows), rows["rank"], None)
    return columns


def is_partial_sum(rows: pa.Table) -> np.ndarray:
    return pc.match_substring(rows["placement"], "partial").fill_null(False).to_numpy()


def non_finite(rows: pa.Table) -> np.ndarray:
    return rows["nans"].to_numpy() + rows["infs"].to_numpy()


def non_finite_notes(counts: Iterable[float]) -> list[str]:
    """A note on NaN and inf, without which a diverged run would show no error and no outlier."""
    note = "Some tensors hold or give NaN or inf. Figures are of their finite values alone."
    return [note] if any(count > 0 for count in counts) else []


def is_padded(rows: pa.Table) -> np.ndarray:
    """Which tensors' statistics count fewer values than their shape, as under `skip_padding`."""
    sizes = np.array([math.prod(shape) for shape in rows["shape"].to_pylist()], np.int64)
    return sizes != rows["numel"].to_numpy()


def group_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in FIELDS if name in row}


class ModuleOrder:
    """A sort key that puts the names of modules, blocks and parameters in order of execution.

    Experts go by their numbers. A name that never ran goes by `usual_order` among its siblings.
    """

    def __init__(self, modules: Sequence[str] = ()) -> None:
        """`modules` are in order, with `*` for the number of an expert."""
        self._modules = modules
        self._places = {module: place for place, module in enumerate(modules)}
        # For each container: the first and the last place inside it, and its children.
        self._spans: dict[str, tuple[int, int]] = {}
        self._children: dict[str, set[str]] = collections.defaultdict(set)
        for place, module in enumerate(modules):
            # The norms of gradients know a block only by its number.
            self._places.setdefault(f"block.{describe(module).layer}", place)
            for parent, child in itertools.pairwise(_lineage(module)):
                self._spans[child] = self._spans.get(child, (place,))[0], place
                self._children[parent].add(child)
        self._place = functools.cache(self._find_place)

    def __call__(self, name: str) -> tuple[Any, ...]:
        if not (found := _EXPERT.search(name)):
            return self._place(name), usual_order(name), -1
        experts = name[: found.end(1)] + "*"
        pattern, number = experts + name[found.end() :], int(found[2])
        within = self._place(pattern), usual_order(pattern)
        return self._place(experts), usual_order(experts), number, *within

    def _find_place(self, name: str) -> float:
        if name in self._places or name in self._spans:
            return self._places[name] if name in self._places else self._spans[name][0]
        pairs = itertools.pairwise(_lineage(name))
        parent = next((parent for parent, child in pairs if child not in self._spans), "")
        earlier = (
            self._spans[own][1]
            for own in self._children.get(parent, ())
            if usual_order(self._modules[self._spans[own][0]]) < usual_order(name)
        )
        start = self._places.get(parent, self._spans.get(parent, (0,))[0] - 1)
        return max(earlier, default=start) + 0.5


def _lineage(name: str) -> list[str]:
    return ["", *itertools.accumulate(name.split("."), "{}.{}".format)]


@memoized("tensors")
def execution_order(run: RunReader) -> ModuleOrder:
    """Read the order in which the run's modules ran, from its first and last captured steps."""
    if not (parts := run.parts("tensors")):
        return ModuleOrder()
    ends = min(part.first_step for part in parts), max(part.last_step for part in parts)
    passes = step_summary(run, _PASSES, steps=[(step, step) for step in ends]).to_pylist()
    passes.sort(key=lambda own: (own["is_backward"], own["step"], own["rank"], own["micro_batch"]))
    return ModuleOrder(merge_passes([(own["rank"], own["modules"]) for own in passes]))


def merge_passes(passes: Sequence[tuple[int, Sequence[str]]]) -> list[str]:
    """Join the modules of several passes, each with its rank, into one order."""
    merged: list[str] = []
    # For pipelines: the stack of blocks that a module is in or beside, and the block's number.
    depths: dict[str, tuple[int, float]] = {}
    stacks: dict[str, int] = {}
    layers: dict[int, set[int | None]] = collections.defaultdict(set)

    def depth_of_block(module: str) -> tuple[int, float]:
        stack = enclosing_block(module).rpartition(".")[0]
        return stacks.setdefault(stack, len(stacks)), describe(module).layer or 0

    for rank, modules in dict.fromkeys((rank, tuple(own)) for rank, own in passes):
        in_blocks = [module for module in modules if describe(module).layer is not None]
        layers[rank].update(describe(module).layer for module in in_blocks)
        places = {module: place for place, module in enumerate(merged)}
        # New modules follow the one that ran before them, or else precede the next known one.
        place = next((places[module] - 1 for module in modules if module in places), len(merged))
        keys = {module: (own, 0) for module, own in places.items()}
        depth = (len(stacks), 0.0) if usual_order(modules[0])[0] else (-1, 0.0)
        depth = depth_of_block(in_blocks[0]) if in_blocks else depth
        for number, module in enumerate(modules, 1):
            place = places.get(module, place)
            keys.setdefault(module, (place, number))
            depth = depth if describe(module).layer is None else depth_of_block(module)
            depths.setdefault(module, depth)
        merged = sorted(keys, key=keys.__getitem__)
    is_pipeline = len({frozenset(own) for own in layers.values()}) > 1
    return sorted(merged, key=depths.__getitem__) if is_pipeline else merged


def by_depth(modules: Iterable[str], run: RunReader) -> list[str]:
    """Sort distinct modules in the run's order of execution."""
    return sorted(set(modules), key=execution_order(run))


def in_order(rows: Iterable[Row], run: RunReader) -> tuple[Row, ...]:
    """Sort rows by order of execution, then by role as in a pass. Ties keep their order."""
    place, roles = functools.cache(execution_order(run)), {r: n for n, r in enumerate(ROLES)}

    def key(row: Group) -> tuple[Any, ...]:
        numbers = (row.layer, row.expert, row.step, row.rank, row.micro_batch)
        role = roles.get(row.role or "", len(ROLES))
        names = place(row.module or ""), row.component or "", role, row.role or ""
        return *names, row.name or "", *(-1 if number is None else number for number in numbers)

    return tuple(sorted(rows, key=key))


def label(row: Group) -> str:
    """Name a group in a sentence."""
    words = ["the model itself" if row.module == "" else row.module, row.role]
    words += [f"expert {row.expert}"] if row.expert is not None else []
    return " ".join(filter(None, words))


def six_digits(value: float) -> float:
    """Round a figure of a map or a curve, so that its JSON is short."""
    return float(f"{value:.6g}")
