"""What the rows of a result are of, and what every result has."""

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
from numscope.schema.naming import natural_order

Key = Literal["module", "role", "layer", "component", "expert", "step", "rank", "micro_batch"]
By = Annotated[
    Sequence[str],
    Option("Keep these apart, and pool the rest. Empty pools all", Key, 8, may_be_empty=True),
]
DEFAULT_BY = ("module", "role")


@dataclass(frozen=True, kw_only=True)
class Group:
    """The tensors that a row is of. A field is None if they were pooled over it, or lack it."""

    module: str | None = None
    role: str | None = None
    name: str | None = None
    layer: int | None = None
    component: str | None = None
    expert: int | None = None
    step: int | None = None
    # Also set for the terms of a sum, such as each rank's `grad_weight`, which are never pooled.
    rank: int | None = None
    micro_batch: int | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    run: str
    # The captured steps that are covered.
    steps: tuple[int, ...]
    # What was left out or is approximate, and what to capture to have it.
    notes: tuple[str, ...]


FIELDS = tuple(field.name for field in dataclasses.fields(Group))
Row = TypeVar("Row", bound=Group)


def keys_of(by: Iterable[str]) -> tuple[str, ...]:
    """`name` tells a module's products and parameters apart."""
    wanted = {*by, "rank"}
    if "module" in wanted:
        wanted |= {"layer", "component", *(["name"] if "role" in wanted else [])}
    return tuple(name for name in (*FIELDS, "call") if name in wanted)


def key_columns(rows: pa.Table, by: Sequence[str]) -> dict[str, Any]:
    """`rows` need `placement` and the columns of `keys_of(by)`."""
    columns = {name: rows[name] for name in keys_of(by)}
    if "rank" not in by:
        columns["rank"] = pc.if_else(is_term(rows), rows["rank"], None)
    return columns


def is_term(rows: pa.Table) -> np.ndarray:
    return pc.match_substring(rows["placement"], "partial").fill_null(False).to_numpy()


def non_finite(rows: pa.Table) -> np.ndarray:
    return rows["nans"].to_numpy() + rows["infs"].to_numpy()


def non_finite_notes(counts: Iterable[float]) -> list[str]:
    """Without it, a run that has diverged would show no error and no outlier."""
    note = "Some tensors hold or give NaN or inf. Figures are of their finite values alone."
    return [note] if any(count > 0 for count in counts) else []


def is_padded(rows: pa.Table) -> np.ndarray:
    """Under `skip_padding`, statistics count fewer values than the shape holds."""
    sizes = np.array([math.prod(shape) for shape in rows["shape"].to_pylist()], np.int64)
    return sizes != rows["numel"].to_numpy()


def group_of(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in FIELDS if name in row}


def in_order(rows: Iterable[Row]) -> tuple[Row, ...]:
    """Layers in their natural order, and roles in that of a pass. Ties keep their order."""

    def key(row: Group) -> tuple[Any, ...]:
        numbers = (row.layer, row.expert, row.step, row.rank, row.micro_batch)
        role = list(ROLES).index(row.role) if row.role in ROLES else len(ROLES)
        names = natural_order(row.module or ""), row.component or "", role, row.role or ""
        return *names, row.name or "", *(-1 if number is None else number for number in numbers)

    return tuple(sorted(rows, key=key))


def label(row: Group) -> str:
    """For sentences."""
    words = ["the model itself" if row.module == "" else row.module, row.role]
    words += [f"expert {row.expert}"] if row.expert is not None else []
    return " ".join(filter(None, words))
