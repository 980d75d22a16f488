"""`numscope sql`."""

import io
import re
import sys
from typing import Annotated

import typer

from numscope.cli.options import JsonOption, StoreOption
from numscope.cli.printing import print_json, print_next, print_table, print_text
from numscope.config.user_files import decoded
from numscope.display import progress
from numscope.errors import InputError

# Laying out a table takes about a millisecond a row, and no one reads a million of them.
TABLE_ROWS = 2000


def sql(
    query: Annotated[str, typer.Argument(help="DuckDB SQL, or - to read it from stdin.")],
    store: StoreOption = None,
    json: JsonOption = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Query a store's tables. `show tables` lists them, and `describe tensors` the columns.

    Example: numscope sql "select module, max(amax) from tensors group by 1"
    """
    from numscope.exchange.tables import write_csv
    from numscope.store.read.store import open_store
    from numscope.store.sql.query import row_objects, row_tuples

    if json and csv:
        raise InputError("Choose one of --json and --csv.")
    opened = open_store(store)
    text = decoded(sys.stdin.buffer.read(), "The query") if query == "-" else query
    with progress.showing("Running the query"):
        result = opened.sql(text)
    if json:
        print_json(list(row_objects(result)))
    elif csv:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        write_csv(result, sys.stdout)
    else:
        # A program that reads a pipe expects one line a row.
        width = None if sys.stdout.isatty() else sys.maxsize
        print_table(result.column_names, row_tuples(result.slice(0, TABLE_ROWS)), width=width)
        if len(result) > TABLE_ROWS:
            note = f"The first {TABLE_ROWS:,} of {len(result):,} rows. --csv and --json print all."
            print_text(note, err=True)
        if re.match(r"\s*(from|select|with)\b", query, re.IGNORECASE) and len(result):
            print_next("Get these rows as CSV", ["sql", "--csv", query], store, err=True)
        else:
            is_list = query.lower().split()[:1] == ["show"]
            why = "List a table's columns" if is_list else "List the tables"
            print_next(
                why, ["sql", "describe tensors" if is_list else "show tables"], store, err=True
            )
