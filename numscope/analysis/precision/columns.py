"""Operations on results that are kept in NumPy's structured arrays, with numbers for names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TYPES = {int: np.int64, float: np.float64, bool: np.bool_}


def empty_rows(record: type, shape: int | tuple[int, ...]) -> np.ndarray:
    """Make an array of zeros with a field for each of the record's annotations."""
    fields = record.__annotations__.items()
    return np.zeros(shape, [(name, _TYPES.get(kind, kind)) for name, kind in fields])


def numbered(
    column: pa.ChunkedArray, key: Callable[[Any], Any] | None = None
) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct values in order, with any None first, and each row's number."""
    values = pc.unique(column).to_pylist()
    values = [None] * (None in values) + sorted((v for v in values if v is not None), key=key)
    return values, positions(column, values)


def positions(column: pa.ChunkedArray, values: Sequence[Any]) -> np.ndarray:
    """Find each row's value among `values`."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return pc.index_in(column, value_set=pa.array(values, kind)).to_numpy()


def sums(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Add up the values of each of `count` groups."""
    return np.bincount(groups, values, count).astype(float)


def decibels(ratios: np.ndarray) -> np.ndarray:
    """Turn ratios of noise to signal into SQNRs."""
    with np.errstate(divide="ignore"):
        return -10 * np.log10(ratios) + 0.0


def present(groups: np.ndarray, count: int) -> np.ndarray:
    """Tell which of `count` groups occur."""
    return np.bincount(groups, minlength=count) > 0


def last_of_each(groups: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Find each group's row that comes last in `order`, which lists rows. It is -1 if none does."""
    places = np.full(count, -1)
    np.maximum.at(places, groups[order], np.arange(len(order)))
    return np.append(order, -1)[places]
