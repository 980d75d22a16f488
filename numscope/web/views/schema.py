"""The tables, and queries to start from."""

from dataclasses import dataclass

from numscope.config.options import RunName
from numscope.schema.tables import TABLES
from numscope.store.read.store import Store
from numscope.web.views.metrics import recipe_named

_TYPES = {int: "BIGINT", float: "DOUBLE", str: "VARCHAR", bool: "BOOLEAN"}
_TYPES |= {tuple[int, ...]: "BIGINT[]", tuple[float, ...]: "FLOAT[]"}
_EXAMPLES = {
    "The tensors that a recipe hurts most": """\
select module, role, gemm, step, sqnr_db, underflow_pct, tensor_id
from format_errors
where run = {run} and recipe = {recipe}
order by sqnr_db
limit 20""",
    "The most peaked inputs": """\
select module, max(amax / rms) as peak_over_rms, arg_max(tensor_id, amax / rms) as tensor_id
from tensors
where run = {run} and role = 'input' and rms > 0
group by module
order by peak_over_rms desc
limit 20""",
    "Each block's largest input, by step": """\
select step, layer, max(amax) as amax
from tensors
where run = {run} and role = 'input'
group by all
order by all""",
    "Tensors with a NaN or an inf": """\
select attempt, step, rank, module, role, nans, infs, tensor_id
from tensors
where run = {run} and nans + infs > 0
order by attempt, step, execution_order
limit 100""",
    "Events": """\
select attempt, step, rank, kind, alert, message
from events
where run = {run}
order by attempt, step, time""",
    "Runs": """\
select run, make_timestamp((created * 1e6)::bigint) as created_utc, world_size
from runs""",
}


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


def schema(store: Store, run: RunName = None) -> SchemaPage:
    """Every table and column, and example queries on the run."""
    found = store._run(run)
    texts = {"run": found.run, "recipe": recipe_named(found, None) or "mxfp4"}
    literals = {name: "'" + text.replace("'", "''") + "'" for name, text in texts.items()}
    tables = (
        TableEntry(
            *(table.name, table.meaning, table.key),
            tuple(ColumnEntry(c.name, _TYPES[c.type], c.meaning) for c in table.columns),
        )
        for table in TABLES.values()
    )
    examples = {title: query.format(**literals) for title, query in _EXAMPLES.items()}
    return SchemaPage(tuple(tables), examples)
