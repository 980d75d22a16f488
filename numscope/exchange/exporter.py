"""Runs an export: chooses the rows, and writes them or their tensors to a file."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from numscope.errors import InputError
from numscope.exchange.tables import WRITERS, export_table
from numscope.schema.tables import TABLES
from numscope.store.filesystem import Location
from numscope.store.read.store import Store, open_run, open_store
from numscope.store.sql.mistakes import unknown_table


@dataclass(frozen=True)
class RowChoice:
    """A filter on one table or else a whole query, on one run or else on all."""

    table: str | None
    run: str | None
    where: str | None
    sql: str | None


def export_file(store: Location, choice: RowChoice, target: Path) -> dict[str, int]:
    """Write the format that the file's suffix names, and return the counts of what was written."""
    suffix = target.suffix.lower()
    if suffix in WRITERS:
        return {"rows": export_table(_select(open_store(store), choice, "*"), target)}
    if suffix != ".safetensors":
        raise InputError(f"Cannot write {target}. End it in .safetensors, {', '.join(WRITERS)}.")
    from numscope.exchange.tensors import export_tensors  # Only tensors need torch.

    opened = open_store(store)
    return vars(export_tensors(opened, _select(opened, choice, "tensor_id"), target))


def _select(store: Store, choice: RowChoice, columns: str) -> pa.Table:
    source = store if choice.run is None else open_run(store, choice.run)
    if choice.sql is not None:
        if choice.table or choice.where:
            raise InputError("--sql is a whole query. Leave out --table and --where.")
        return source.sql(choice.sql)
    if (table := choice.table or "tensors") not in TABLES:
        raise InputError(unknown_table(table))
    return source.sql(f"SELECT {columns} FROM {table} WHERE {choice.where or 'true'}")
