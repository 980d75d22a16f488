"""The groups of tensors that the rows of a result are about, and their order."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.config.options import Option
from numscope.formats.roles import ROLES
from numscope.schema.naming import describe, natural_order

Key = Literal["module", "role", "layer", "component", "expert", "step", "rank", "micro_batch"]
By = Annotated[
    Sequence[str],
    Option("Keep these apart, and pool the rest. Empty pools all", Key, 8, may_be_empty=True),
]
DEFAULT_BY = ("module", "role")
RowsBy = Annotated[str, Option("A row for each module, or each block", Literal["module", "block"])]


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


def in_order(rows: Iterable[Row]) -> tuple[Row, ...]:
    """Sort rows by layer in natural order, then by role as in a pass. Ties keep their order."""

    def key(row: Group) -> tuple[Any, ...]:
        numbers = (row.layer, row.expert, row.step, row.rank, row.micro_batch)
        role = list(ROLES).index(row.role) if row.role in ROLES else len(ROLES)
        names = natural_order(row.module or ""), row.component or "", role, row.role or ""
        return *names, row.name or "", *(-1 if number is None else number for number in numbers)

    return tuple(sorted(rows, key=key))


def label(row: Group) -> str:
    """Name a group in a sentence."""
    words = ["the model itself" if row.module == "" else row.module, row.role]
    words += [f"expert {row.expert}"] if row.expert is not None else []
    return " ".join(filter(None, words))


def by_depth(modules: Iterable[str]) -> list[str]:
    """Sort modules in natural order, with embeddings before the blocks and the head after them."""

    def key(module: str) -> tuple[int, list[str | int]]:
        place = describe(module)
        part = 1 if place.layer is not None else 0 if place.component == "embedding" else 2
        return part, natural_order(module)

    return sorted(set(modules), key=key)


def enclosing_block(module: str) -> str:
    """`model.layers.3` for any module in that block. A module outside the blocks stands alone."""
    layer, parts = describe(module).layer, module.split(".")
    return ".".join(parts[: parts.index(str(layer)) + 1]) if str(layer) in parts else module


def six_digits(value: float) -> float:
    """Round a figure of a map or a curve, so that its JSON is short."""
    return float(f"{value:.6g}")
