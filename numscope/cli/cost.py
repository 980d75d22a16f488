"""`numscope cost`."""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numscope.cli.options import JsonOption, RunOption, StoreOption
from numscope.cli.printing import print_json, print_table, print_text, visible
from numscope.config.user_files import expanded
from numscope.errors import InputError

if TYPE_CHECKING:
    from numscope.analysis.cost.results import Cost, LayoutSearch

SUFFIXES = (".xlsx", ".csv", ".json")
GIB = 2**30


def _number(text: str) -> Any:
    return typer.Option(metavar="N", help=text, show_default=False)


def cost(
    config: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG]", help="A config.json, or its folder. Default: a run."),
    ] = None,
    run: RunOption = None,
    plan: Annotated[
        str,
        typer.Option("--plan", metavar="PLAN", help="A plan file, recipe or preset."),
    ] = "bf16",
    card: Annotated[
        str, typer.Option(metavar="NAME", help="h100, h200, b200, or a YAML file.")
    ] = "h100",
    gpus: Annotated[int | None, _number("Cards in all: TP × PP × DP.")] = None,
    tp: Annotated[int | None, _number("Tensor parallelism, with sequence parallelism.")] = None,
    pp: Annotated[int | None, _number("Pipeline stages.")] = None,
    ep: Annotated[int | None, _number("Expert parallelism, within DP.")] = None,
    dp: Annotated[int | None, _number("Data parallelism. Default: what --gpus leaves.")] = None,
    zero: Annotated[int | None, _number("ZeRO stage, 0 to 3. FSDP is 3. Default: 0.")] = None,
    sequence: Annotated[int | None, _number("Its tokens. Default: the run's, or 4096.")] = None,
    micro_batch: Annotated[int | None, _number("Sequences. Default: the run's, or 1.")] = None,
    global_batch: Annotated[
        int | None, _number("Sequences a step. Default: micro-batch × DP × PP.")
    ] = None,
    recompute: Annotated[
        bool | None, typer.Option(help="Checkpoint every layer.", show_default=False)
    ] = None,
    fused: Annotated[
        bool, typer.Option("--fused", help="Fused norms, activations and loss, as Megatron's.")
    ] = False,
    keep_bf16: Annotated[
        bool,
        typer.Option("--keep-bf16", help="Keep bf16 weights too, as TransformerEngine's default."),
    ] = False,
    gradients: Annotated[
        str, typer.Option(metavar="RECIPE", help="How gradients are held; also fp32.")
    ] = "bf16",
    activations: Annotated[
        str | None,
        typer.Option(
            metavar="RECIPES",
            help="How they are kept: a recipe, or PART=RECIPE,... for attention, mlp, "
            "routed_expert and shared_expert. Default: as the plan's GEMMs need them.",
        ),
    ] = None,
    kv_cache: Annotated[str, typer.Option(metavar="RECIPE", help="Its format.")] = "bf16",
    reserve: Annotated[
        float, typer.Option(metavar="SHARE", help="Memory left for CUDA, NCCL and the allocator.")
    ] = 0.1,
    step: Annotated[int | None, _number("The step, if the plan changes with it.")] = None,
    search: Annotated[
        bool, typer.Option("--search", help="List the layouts that fit, fastest first.")
    ] = False,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Layouts to print.")] = 10,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Also write .xlsx, .csv or .json."),
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Model the memory, memory traffic and step time of each rank, or search for a layout.

    \b
    Example: numscope cost config.json --plan fp8 --gpus 8 --zero 3 --sequence 8192
    Example: numscope cost --run baseline --plan plan.yaml --search --gpus 64 --global-batch 512
    """
    from numscope.analysis.cost.estimate import estimate_cost
    from numscope.analysis.cost.search import search_layouts
    from numscope.store.read.store import open_store

    if output and output.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot write {output}. End it in {', '.join(SUFFIXES)}.")
    if output and expanded(output).exists():
        inputs = [plan, card, *([config, f"{config}/config.json"] if config else [])]
        for read in map(expanded, inputs):
            if read.is_file() and read.samefile(expanded(output)):
                raise InputError(f"{output} is an input of this command. Write to another file.")
    if search and (gpus is None or global_batch is None):
        raise InputError("A search needs --gpus, and --global-batch to compare equal steps.")
    given: dict[str, Any] = {"gpus": gpus, "tp": tp, "pp": pp, "ep": ep, "dp": dp, "zero": zero}
    given |= {"micro_batch": micro_batch, "global_batch": global_batch, "recompute": recompute}
    given |= {"run": run, "card": card, "sequence": sequence, "reserve": reserve, "step": step}
    given |= {"gradients": gradients, "activations": _by_part(activations), "kv_cache": kv_cache}
    given |= {"fused": fused, "keep_bf16": keep_bf16}
    options = {key: value for key, value in given.items() if value is not None}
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


def _by_part(text: str | None) -> str | dict[str, str] | None:
    if text is None or not re.match(r"[^:]*=", text):
        return text
    found: dict[str, str] = {}
    for pair in text.split(","):
        part, equals, recipe = (word.strip().lower() for word in pair.partition("="))
        if not equals or part in found:
            raise InputError(
                f"Cannot read {pair!r} in --activations. Name each part once, as in "
                "attention=fp8,routed_expert=mxfp4."
            )
        found[part] = recipe
    return found


def _write(result: "Cost | LayoutSearch", target: Path) -> None:
    import pyarrow as pa

    from numscope.analysis.cost.rows import rows_of
    from numscope.exchange.output import replacing
    from numscope.exchange.tables import export_table
    from numscope.schema import json_text

    if target.suffix.lower() == ".json":
        with replacing(target) as draft:
            draft.write_text(json_text.dumps(result, indent=2) + "\n", encoding="utf-8")
        return
    rows = rows_of(result) or [{"basis": result.basis, "notes": "No layout fits."}]
    # A step's FLOPs can be past int64.
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for name, values in columns.items():
        if type(values[0]) is int and max(values) >= 10**15:
            columns[name] = list(map(float, values))
    export_table(pa.table(columns), target)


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
    usable = _size(result.usable_bytes)
    print_text(f"{len(result.layouts):,} of {result.possible:,} layouts fit in {usable}.\n")
    if not result.layouts:
        least = _size(result.least_bytes)
        print_text(f"The smallest needs a modelled {least}. Add GPUs, or shorten the sequence.")
        return
    links = ("tp", "ep_within_nodes", "ep_between_nodes", "pp", "dp")
    rows = [
        [
            *dataclasses.astuple(found.layout),
            *map(_rounded, (found.peak_bytes / GIB, found.step_seconds * 1e3)),
            _rounded(sum(found.seconds[name] for name in links) * 1e3),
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
