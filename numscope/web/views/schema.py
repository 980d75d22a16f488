"""The SQL view: the tables and their columns, and queries to start from."""

from dataclasses import dataclass

from numscope.analysis.engine.interface import public_analysis
from numscope.analysis.engine.scope import Scope
from numscope.analysis.example_queries import example_queries
from numscope.schema.tables import TABLES

_TYPES = {int: "BIGINT", float: "DOUBLE", str: "VARCHAR", bool: "BOOLEAN"}
_TYPES |= {tuple[int, ...]: "BIGINT[]", tuple[float, ...]: "FLOAT[]"}


@dataclass(frozen=True)
class ColumnEntry:
    name: str
    type: str
    meaning: str


@dataclass(frozen=True)
class TableEntry:
    name: str
    meaning: str
    key: str
    columns: tuple[ColumnEntry, ...]


@dataclass(frozen=True)
class SchemaPage:
    tables: tuple[TableEntry, ...]
    # By title.
    examples: dict[str, str]


@public_analysis
def schema(scope: Scope) -> SchemaPage:
    """Every table and column, and example queries on the run."""
    tables = (
        TableEntry(
            *(table.name, table.meaning, table.key),
            tuple(ColumnEntry(c.name, _TYPES[c.type], c.meaning) for c in table.columns),
        )
        for table in TABLES.values()
    )
    return SchemaPage(tuple(tables), example_queries(scope.run))
