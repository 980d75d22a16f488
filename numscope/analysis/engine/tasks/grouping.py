"""Reductions over the groups of a table's rows. Each adds in the rows' order, on one thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_LAST = np.iinfo(np.int64).max


class Grouping:
    """The rows of a table, grouped by key columns."""

    def __init__(self, rows: pa.Table, keys: Sequence[str]) -> None:
        self._rows = rows
        # Without keys all rows are one group, and no rows are none.
        numbered = pa.table(
            {
                **{name: rows[name] for name in keys},
                "_all": np.zeros(len(rows), np.int8),
                "_row": np.arange(len(rows)),
            }
        )
        groups = numbered.group_by([*keys, "_all"], use_threads=False).aggregate([("_row", "list")])
        members = groups["_row_list"].combine_chunks()
        self.keys = {name: groups[name] for name in keys}
        # Group i is the rows order[edges[i] : edges[i + 1]].
        self.order = members.flatten().to_numpy()
        self.edges = members.offsets.to_numpy().astype(np.int64) if len(rows) else np.zeros(1, int)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def members(self, group: int) -> np.ndarray:
        return self.order[self.edges[group] : self.edges[group + 1]]

    def column(self, name: str) -> np.ndarray:
        """Return a column with its rows in the order of the groups."""
        return self._rows[name].to_numpy()[self.order]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Repeat each group's value for each of its rows."""
        return np.repeat(values, np.diff(self.edges))

    def over(self, how: np.ufunc, values: np.ndarray) -> np.ndarray:
        return how.reduceat(values, self.edges[:-1]) if len(self) else values

    def reduce(self, how: np.ufunc, *names: str) -> dict[str, Any]:
        return {name: self.over(how, self.column(name)) for name in names}

    def largest(self, name: str) -> dict[str, Any]:
        """Find each group's largest value, and its earliest `<name>_step` and `<name>_id`."""
        values = self.column(name)
        found = {name: self.over(np.maximum, values)}
        tied = values == self.spread(found[name])
        for column in (f"{name}_step", f"{name}_id"):
            values = np.where(tied, self.column(column), _LAST)
            found[column] = self.over(np.minimum, values)
            tied &= values == self.spread(found[column])
        return found


def traced(name: str, values: np.ndarray, steps: Any, ids: Any) -> dict[str, Any]:
    """Make the columns that `Grouping.largest` reads."""
    return {name: values, f"{name}_step": steps, f"{name}_id": ids}
