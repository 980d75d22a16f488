"""A query's result as Python rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from numscope.errors import InputError


def unique_names(names: Sequence[str]) -> list[str]:
    """A join can give two columns one name, and an object would keep only the last."""
    found: list[str] = []
    for name in names:
        unique, number = name, 0
        while unique in found or (number and unique in names):
            number += 1
            unique = f"{name}_{number}"
        found.append(unique)
    return found


def row_tuples(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(max_chunksize=8192):
        try:
            columns = [column.to_pylist() for column in batch.columns]
        except (ValueError, OverflowError, ImportError) as error:
            raise InputError(f"A value cannot be shown ({error}). Cast it to VARCHAR.") from None
        yield from zip(*columns, strict=True)


def row_objects(table: pa.Table) -> Iterator[dict[str, Any]]:
    names = unique_names(table.column_names)
    return (dict(zip(names, row, strict=True)) for row in row_tuples(table))
