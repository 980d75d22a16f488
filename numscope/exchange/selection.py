"""The rows that an export's options choose."""

import pyarrow as pa

from numscope.errors import InputError, did_you_mean
from numscope.schema.tables import TABLES
from numscope.store.read.store import Store


def select(
    store: Store,
    table: str | None,
    run: str | None,
    where: str | None,
    sql: str | None,
    columns: str = "*",
) -> pa.Table:
    runs = None if run is None else [store._run(run)]
    if sql is None:
        table = table or "tensors"
        if table not in TABLES:
            raise InputError(
                f"There is no table {table[:200]!r}.{did_you_mean(table, TABLES)} "
                f"The tables: {', '.join(TABLES)}."
            )
        sql = f"SELECT {columns} FROM {table} WHERE {where or 'true'}"
    elif table or where:
        raise InputError("--sql is a whole query. Leave out --table and --where.")
    return store.sql(sql) if runs is None else store._sql(sql, None, runs)
