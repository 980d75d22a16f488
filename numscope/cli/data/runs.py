"""`numscope runs`, and its commands that look after a store."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from numscope.cli.options import JsonOption, StoreOption, WholeHelpGroup
from numscope.cli.printing import (
    print_json,
    print_next,
    print_serve,
    print_table,
    print_text,
    visible,
)
from numscope.display import progress
from numscope.errors import InputError, NumscopeError, StoreError

if TYPE_CHECKING:
    from numscope.store.maintenance.removal import RunSize
    from numscope.store.read.store import Store

app = typer.Typer(cls=WholeHelpGroup, rich_markup_mode=None)

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
OptionalRunArgument = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="Default: every run.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
_LIST = "List the runs with their sizes", ["runs"]


@app.callback(invoke_without_command=True)
def runs(context: typer.Context, store: StoreOption = None, json: JsonOption = False) -> None:
    """List runs with their sizes; or verify, compact, prune or delete them.

    Example: numscope runs --store numscope-data
    """
    from numscope.store.maintenance.removal import run_sizes

    if context.invoked_subcommand:
        # These options may come before a command's name as well as after it.
        context.default_map = {context.invoked_subcommand: {"store": store, "json": json}}
        return
    with _opened(store) as opened, progress.showing("Listing the runs"):
        sizes = run_sizes(opened)
    if json:
        print_json(sizes)
        return
    header = ["run", "created (UTC)", "ranks", "attempts", "steps", "tensors", "files", "size"]
    print_table([*header, "raw"], map(_size_row, sizes))
    for size in sizes:
        if size.fault:
            print_text(visible(size.fault), indent=2, err=True)
    if captured := [size.run for size in sizes if size.tensors and not size.is_trace]:
        print_next("See which recipes are safe", ["report", "--run", captured[-1]], store)
    else:
        print_serve(store)


@app.command()
def verify(
    run: OptionalRunArgument = None,
    discard: Annotated[
        bool, typer.Option("--discard", help="Remove what is damaged, to read the rest again.")
    ] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Check every file against its checksum. Exits with 1 if any is damaged or missing.

    Example: numscope runs verify baseline
    """
    from numscope.store.maintenance import verification

    with _opened(store) as opened, progress.showing("Verifying"):
        results = verification.verify(opened, run, discard)
    lines = []
    for result in results:
        state = f"{len(result.faults)} damaged or missing" if result.faults else "sound"
        lines += [f"{result.run}: {state}{', now discarded' if result.discarded else ''}"]
        lines += [f"  {fault}" for fault in result.faults]
        if result.leftover_bytes:
            lines += [f"  {decimal(result.leftover_bytes)} belong to no finished write."]
    damaged = [result.run for result in results if result.faults and not result.discarded]
    then = _LIST
    if damaged:
        why = "Restore the files from a copy, or else give up what is damaged"
        dashes = ["--"] * damaged[0].startswith("-")
        then = why, ["runs", "verify", "--discard", *dashes, damaged[0]]
    _report(store, json, results, lines, then, any(result.faults for result in results))


@app.command()
def compact(
    run: OptionalRunArgument = None, store: StoreOption = None, json: JsonOption = False
) -> None:
    """Build the caches that make SQL and the dashboard fast. `numscope serve` does this too.

    Example: numscope runs compact baseline
    """
    from numscope.store.maintenance import compaction
    from numscope.store.read.store import list_runs
    from numscope.web.summaries import build_summaries, is_long

    with _opened(store) as opened, progress.showing("Compacting"):
        results = compaction.compact(opened, run)
        sound = {result.run for result in results if not result.faults}
        long = {own.name: own for own in list_runs(opened) if own.name in sound and is_long(own)}
        for own in progress.counted("Summarizing long runs", long.values()):
            build_summaries(opened, own, {})
    lines = []
    for result in results:
        summarized = ", and summarized" * (result.run in long)
        lines += [f"{result.run}: {result.parts} parts into {result.packs} packs{summarized}"]
        lines += [f"  {fault}" for fault in result.faults]
    failed = any(result.faults for result in results)
    then = ("Find all that is damaged", ["runs", "verify"]) if failed else _LIST
    _report(store, json, results, lines, then, failed)


@app.command()
def prune(
    run: RunArgument,
    before_step: Annotated[
        int | None, typer.Option(metavar="STEP", help="Keep this step and later ones.")
    ] = None,
    leftovers: Annotated[
        bool, typer.Option("--leftovers", help="Only remove what killed writers left a day ago.")
    ] = False,
    yes: YesOption = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Remove a run's raw tensors. Its rows and fingerprints stay.

    Example: numscope runs prune baseline --before-step 1000
    """
    from numscope.store.maintenance import removal

    if leftovers and before_step is not None:
        raise InputError("--leftovers removes no step's tensors. Leave out --before-step.")
    with _opened(store) as opened:
        if leftovers:
            with progress.showing("Pruning"):
                freed = removal.prune_leftovers(opened, run)
        else:
            _confirm(yes, f"Remove raw tensors of {run!r}?")
            with progress.showing("Pruning"):
                freed = removal.prune_raw(opened, run, before_step)
    _report_freed(store, json, run, freed)


@app.command()
def delete(
    run: RunArgument, yes: YesOption = False, store: StoreOption = None, json: JsonOption = False
) -> None:
    """Delete a run. One that is still being written is refused.

    Example: numscope runs delete baseline
    """
    from numscope.store.maintenance.removal import delete_run

    with _opened(store) as opened:
        _confirm(yes, f"Delete {run!r}?")
        with progress.showing("Deleting"):
            freed = delete_run(opened, run)
    _report_freed(store, json, run, freed)


@contextlib.contextmanager
def _opened(store: str | None) -> Iterator["Store"]:
    from numscope.store.read.store import open_store

    try:
        yield open_store(store)
    except NumscopeError:
        raise
    except OSError as error:
        raise StoreError(f"Cannot use the store: {error}.") from error


def _confirm(yes: bool, question: str) -> None:
    """Ask before removing data, unless a script is running the command."""
    if not yes and sys.stdin.isatty():
        typer.confirm(question, abort=True, err=True)


def _report_freed(store: str | None, json: bool, run: str, freed: int) -> None:
    data = {"run": run, "freed_bytes": freed}
    _report(store, json, data, [f"{run}: freed {decimal(freed)}"])


def _report(
    store: str | None,
    json: bool,
    data: object,
    lines: list[str],
    then: tuple[str, list[str]] = _LIST,
    failed: bool = False,
) -> None:
    if json:
        print_json(data)
    else:
        print_text("\n".join(map(visible, lines)), indent=2)
        print_next(*then, store)
    if failed:
        raise typer.Exit(1)


def _size_row(size: "RunSize") -> list[object]:
    created = size.created and time.strftime("%Y-%m-%d %H:%M", time.gmtime(size.created))
    steps = "" if size.first_step is None else f"{size.first_step}-{size.last_step}"
    held = ("", "a trace", "") if size.is_trace else (size.attempts, steps, size.tensors)
    counts = size.world_size, *held, size.files
    return [size.run, created, *counts, decimal(size.bytes), decimal(size.raw_bytes)]
