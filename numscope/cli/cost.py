"""`numscope cost`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numscope.cli.options import JsonOption, StoreOption, flags_from
from numscope.cli.printing import print_json, print_table, print_text, visible
from numscope.config.user_files import expanded
from numscope.errors import InputError
from numscope.schema import json_text

if TYPE_CHECKING:
    from numscope.analysis.cost.results import Cost, LayoutSearch

SUFFIXES = (".xlsx", ".csv", ".json")
GIB = 2**30


@flags_from("numscope.analysis:search_layouts", "numscope.analysis.cost.job:build_job")
def cost(
    config: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG]", help="A config.json, or its folder. Default: a run."),
    ] = None,
    plan: Annotated[
        str, typer.Option("--plan", metavar="PLAN", help="A plan file, recipe or preset.")
    ] = "bf16",
    search: Annotated[
        bool, typer.Option("--search", help="List the layouts that fit, fastest first.")
    ] = False,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many of them to print.")] = 10,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Also write .xlsx, .csv or .json."),
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Model the memory, memory traffic and step time of each rank, or search for a layout.

    \b
    Example: numscope cost config.json --plan fp8 --gpus 8 --zero 3 --sequence 8192
    Example: numscope cost --run baseline --plan plan.yaml --search --gpus 64 --global-batch 512
    """
    from numscope.analysis import estimate_cost, search_layouts
    from numscope.store.read.store import open_store

    if output and output.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot write {output}. End it in {', '.join(SUFFIXES)}.")
    if output and expanded(output).exists():
        inputs = [
            plan,
            options.get("card", ""),
            *([config, f"{config}/config.json"] if config else []),
        ]
        for read in map(expanded, inputs):
            if read.is_file() and read.samefile(expanded(output)):
                raise InputError(f"{output} is an input of this command. Write to another file.")
    if search and not options.keys() >= {"gpus", "global_batch"}:
        raise InputError("A search needs --gpus, and --global-batch to compare equal steps.")
    source = open_store(store) if config is None else config
    result: Any = (search_layouts if search else estimate_cost)(source, plan, **options)
    if output:
        _write(result, output)
    if json:
        print_json(result)
        return
    _print_subject(result)
    if search:
        _print_layouts(result, top)
    else:
        _print_stages(result)
    for note in result.notes:
        print_text(f"Note: {visible(note)}")


def _write(result: "Cost | LayoutSearch", target: Path) -> None:
    from numscope.analysis.cost.results import as_table
    from numscope.exchange.output import replacing
    from numscope.exchange.tables import export_table

    if target.suffix.lower() == ".json":
        with replacing(target) as draft:
            draft.write_text(json_text.dumps(result, indent=2) + "\n", encoding="utf-8")
    else:
        export_table(as_table(result), target)


def _print_subject(result: "Cost | LayoutSearch") -> None:
    plan = result.plan if len(result.plan) <= 200 else f"{result.plan[:200]} ..."
    held = ", ".join(f"{key} {str(value).lower()}" for key, value in result.assumptions.items())
    print_text("Every figure is modelled, from peak rates. None is measured.", "bold")
    for line in (
        f"{result.model}: {result.parameters:,} parameters, on {result.gpus:,} × {result.card}",
        f"Plan: {plan}",
        f"Held as: {held}",
        f"A step: {result.global_batch:,} × {result.sequence:,} tokens",
    ):
        print_text(visible(line))


def _print_stages(result: "Cost") -> None:
    stages, layout = result.stages, dataclasses.asdict(result.layout)
    print_text("Layout: " + ", ".join(f"{k} {str(v).lower()}" for k, v in layout.items()) + "\n")
    ranks = [
        f"ranks {s.first_rank}-{s.last_rank}" if s.last_rank > s.first_rank else f"rank {s.stage}"
        for s in stages
    ]
    # Units small enough for a toy model's terms to show.
    unit, size = ("GiB", GIB) if result.peak_bytes >= GIB else ("MiB", 2**20)
    for title, field, scale in (
        (f"Modelled memory a rank, {unit}", "memory_bytes", size),
        (f"Modelled KV cache, {unit} (not in training)", "kv_cache_bytes", size),
        (f"Modelled memory traffic a step, {unit}", "traffic_bytes", size),
        ("Modelled step time, ms", "seconds", 1e-3),
    ):
        terms = [getattr(stage, field) for stage in stages]
        terms = [found | {"total": sum(found.values())} for found in terms]
        shown = [name for name in terms[0] if any(found[name] for found in terms)]
        if shown:
            rows = [[name, *(_rounded(found[name] / scale) for found in terms)] for name in shown]
            print_table([title.ljust(42), *ranks], rows)
            print_text("")
    print_text(
        f"{'Fits' if result.fits else 'Does not fit'}: a modelled {_size(result.peak_bytes)} of "
        f"{_size(result.usable_bytes)} usable. A modelled step takes "
        f"{_rounded(result.step_seconds * 1e3):,g} ms, "
        f"which is {result.tokens_per_second:,.0f} tokens a second.",
        "bold",
    )


def _print_layouts(result: "LayoutSearch", top: int) -> None:
    from numscope.analysis.cost.stages import LINKS

    usable = _size(result.usable_bytes)
    print_text(f"{len(result.layouts):,} of {result.possible:,} layouts fit in {usable}.\n")
    if not result.layouts:
        least = _size(result.least_bytes)
        print_text(f"The smallest needs a modelled {least}. Add GPUs, or shorten the sequence.")
        return
    rows = [
        [
            *dataclasses.astuple(found.layout),
            *map(_rounded, (found.peak_bytes / GIB, found.step_seconds * 1e3)),
            _rounded(sum(found.seconds[name] for name in LINKS) * 1e3),
            _rounded(found.seconds["bubble"] * 1e3),
        ]
        for found in result.layouts[:top]
    ]
    headers = ["modelled GiB", "modelled step ms", "of it: links", "bubble"]
    print_table([*dataclasses.asdict(result.layouts[0].layout), *headers], rows)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _size(size: int) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB else f"{size / 2**20:,.2f} MiB"
