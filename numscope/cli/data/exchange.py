"""`numscope import` and `numscope export`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from numscope.cli.options import JsonOption, StoreOption
from numscope.cli.printing import print_json, print_next, print_text, visible
from numscope.display import progress
from numscope.errors import InputError


def import_(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A file or a folder.")],
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the file's or folder's name.")
    ] = None,
    recipes: Annotated[
        str | None, typer.Option(metavar="A,B", help="Recipes to measure. Default: capture's.")
    ] = None,
    raw: Annotated[bool, typer.Option(help="Keep the values too.")] = True,
    step: Annotated[
        int | None,
        typer.Option(min=0, max=10**12, help="A checkpoint's step. Default: its folder's, or 0."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=256, help="Threads. Default: the cores, up to 8.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Import tensor dumps, checkpoints or arrays. Run it again, and it adds only what is new.

    Exits with 1 if a file was skipped as bad, and with 2 if nothing could be used.

    Example: numscope import checkpoints/step-100 --run baseline --step 100
    """
    from numscope.exchange.importer import import_path
    from numscope.formats import DEFAULT_RECIPES
    from numscope.store.catalog import find_run
    from numscope.store.filesystem import open_files

    names = DEFAULT_RECIPES if recipes is None else [n for n in recipes.split(",") if n.strip()]
    run = path.absolute().name if run is None else run
    with progress.showing("Importing"):
        result = import_path(path, store, run, recipes=names, raw=raw, step=step, jobs=jobs)
    if json:
        print_json(result)
    left_out = defaultdict(list)
    for skipped in result.skipped:
        if skipped.failed:
            print_text(visible(f"Skipped {skipped.file}: {skipped.reason}."), indent=2, err=True)
        else:
            left_out[skipped.reason].append(skipped.file)
    for reason, files in left_out.items():
        more = f" and {len(files) - 5:,} more (--json lists all)" if len(files) > 5 else ""
        print_text(visible(f"Left out {', '.join(files[:5])}{more}: {reason}."), indent=2, err=True)
    failed = len({skipped.file for skipped in result.skipped if skipped.failed})
    if not result.imported + result.already_there:
        raise InputError(f"Nothing in {path} could be imported.")
    if not json:
        print_text(
            f"Run {run!r}: {result.imported:,} tensors imported, {result.already_there:,} already "
            f"there, {failed:,} bad files."
        )
        if result.dequantized:
            counts = ", ".join(f"{n:,} from {name}" for name, n in result.dequantized.items())
            print_text(f"Weights that were stored quantized, and are now scaled: {counts}.")
        if find_run(open_files(store), run).is_trace:
            print_next("Find the run to give `numscope diff` with it", ["runs"], store)
        else:
            words = ["analyze", "overflow" if names else "distribution", "--run", run]
            print_next("See each tensor's figures", words, store)
    if failed:
        raise typer.Exit(1)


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
    from numscope.exchange.exporter import RowChoice, export_file

    with progress.showing("Exporting"):
        counts = export_file(store, RowChoice(table, run, where, sql), target)
    if json:
        print_json({"file": str(target), **counts})
        return
    if "rows" in counts:
        print_text(visible(f"{target}: {counts['rows']:,} rows."))
    else:
        more = counts["without_raw"]
        note = f"; {more:,} more matched, but have no raw values" if more else ""
        print_text(visible(f"{target}: {counts['tensors']:,} tensors{note}."))
    print_next("List the table's columns", ["sql", f"describe {table or 'tensors'}"], store)
