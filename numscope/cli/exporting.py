"""`numscope export`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from numscope.cli.options import JsonOption, StoreOption
from numscope.cli.printing import print_json, print_text
from numscope.errors import InputError


def export(
    target: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .safetensors, .parquet, .csv or .xlsx file.")
    ],
    table: Annotated[str | None, typer.Option(metavar="NAME", help="Default: tensors.")] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Default: every run.")] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="A filter on rows.")] = None,
    sql: Annotated[
        str | None,
        typer.Option("--sql", metavar="SQL", help="A whole query, in place of a filter."),
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Write raw tensors as safetensors, or rows as Parquet, CSV or xlsx.

    \b
    Example: numscope export grads.safetensors --where "role = 'grad_output' and step = 100"
    """
    from numscope.exchange.selection import select
    from numscope.exchange.tables import WRITERS, export_table
    from numscope.store.read.store import open_store

    suffix = target.suffix.lower()
    if suffix != ".safetensors" and suffix not in WRITERS:
        raise InputError(f"Cannot write {target}. End it in .safetensors, {', '.join(WRITERS)}.")
    opened = open_store(store)
    if suffix in WRITERS:
        rows = export_table(select(opened, table, run, where, sql), target)
        report, text = {"rows": rows}, f"{rows:,} rows"
    else:
        from numscope.cli.progress import reporting
        from numscope.exchange.tensors import export_tensors

        chosen = select(opened, table, run, where, sql, "tensor_id")
        with reporting() as progress:
            result = export_tensors(opened, chosen, target, progress)
        report, text = dataclasses.asdict(result), f"{result.tensors:,} tensors"
        if result.without_raw:
            text += f"; {result.without_raw:,} more matched, but have no raw values"
    if json:
        print_json({"file": str(target), **report})
    else:
        print_text(f"{target}: {text}.")
