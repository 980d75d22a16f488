"""`numscope plan`."""

import contextlib
import functools
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numscope.cli.options import JsonOption, RunOption, StoreOption
from numscope.cli.printing import print_json, print_table, print_text, visible
from numscope.config.user_files import expanded
from numscope.errors import InputError
from numscope.schema import json_text

if TYPE_CHECKING:
    from numscope.analysis.planning.planner import Choice, Planned

SHOWN = 10


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def plan(
    store: StoreOption = None,
    run: RunOption = None,
    recipes: Annotated[str | None, _option("LIST", "To choose from; `none` is one too.")] = None,
    low_share: Annotated[
        float | None, _option("SHARE", "Budget: the least share of FLOPs in the lowest recipe.")
    ] = None,
    memory: Annotated[
        str | None, _option("SIZE", "Budget: the GEMMs' stored operands, as in 2GB or 40%.")
    ] = None,
    step_time: Annotated[
        str | None, _option("TIME", "Budget: a step's modelled GEMM time, as in 350ms or 60%.")
    ] = None,
    card: Annotated[
        str, _option("NAME", "For --step-time: h100 (default), h200, b200 or a file.")
    ] = "h100",
    gemms: Annotated[str, _option("LIST", "Default: fprop,dgrad,wgrad.")] = "fprop,dgrad,wgrad",
    attention: Annotated[bool, typer.Option("--attention", help="Plan its products too.")] = False,
    pin: Annotated[list[str] | None, _option("GLOB=RECIPE", "May be repeated.")] = None,
    exclude: Annotated[
        list[str] | None, _option("GLOB", "Leave alone, and out of the budget. May be repeated.")
    ] = None,
    steps: Annotated[
        str | None, _option("LIST", "The steps whose scores count, as in 100-.")
    ] = None,
    target: Annotated[
        str | None, _option("TOOL", "Keep to what megatron, te or torchao can express.")
    ] = None,
    output: Annotated[
        Path | None, _option("FILE", "Write the plan file.", "--output", "-o")
    ] = None,
    export: Annotated[
        Path | None,
        _option("FILE", "Write the config of --target: YAML, or a module if it ends in .py."),
    ] = None,
    load: Annotated[
        Path | None, _option("FILE", "Export this plan, instead of making one.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Choose a recipe for each layer and GEMM, from a run captured with sensitivity=True.

    Example: numscope plan --recipes mxfp8,mxfp4 --low-share 0.5 -o plan.yaml
    """
    from numscope import analysis
    from numscope.analysis.planning.files import yaml_text
    from numscope.analysis.planning.planner import unscored_note
    from numscope.store.read.store import open_store

    plans = [expanded(path).resolve() for path in (output, load) if path]
    if export and not target:
        raise InputError("--export needs --target: megatron, te or torchao.")
    if export and expanded(export).resolve() in plans:
        raise InputError("--export would overwrite the plan. Give it a file of its own.")
    opened, python = open_store(store), export is not None and export.suffix.lower() == ".py"
    if load:
        making = (
            recipes,
            low_share,
            memory,
            step_time,
            pin,
            exclude,
            steps,
            output,
            attention or None,
        )
        if not (export and target) or any(given is not None for given in making):
            raise InputError("--load needs --target and --export, and takes no option of planning.")
        text = analysis.export_plan(opened, run, plan=load, target=target, python=python)
        _write({export: text})
        print_json({"export": str(export)}) if json else _print_written(None, export, target)
        return
    pins = [text.partition("=") for text in pin or ()]
    if not all(equals for _, equals, _ in pins):
        raise InputError("--pin takes a glob and a recipe, as in --pin 'lm_head=none'.")
    planned = analysis.plan(
        opened,
        run,
        recipes=recipes or "",
        low_share=low_share,
        memory=memory,
        step_time=step_time,
        card=card,
        gemms=gemms,
        attention=attention,
        pin={pattern: recipe for pattern, _, recipe in pins},
        exclude=exclude or (),
        steps=steps,
        target=target,
    )
    texts = {}
    if output and output.suffix.lower() == ".json":
        texts[output] = json_text.dumps(planned.plan, 2)
    elif output:
        comments = [_headline(planned), *filter(None, [unscored_note(planned)])]
        texts[output] = yaml_text(planned.plan, list(map(visible, comments)))
    if export and target:
        texts[export] = analysis.export_plan(
            opened, planned.run, plan=planned.plan, target=target, python=python
        )
    _write(texts)
    if json:
        print_json(planned)
        return
    _print(planned)
    print_text("")
    _print_written(output, export, target)
    if not target:
        _print_unexportable(planned)


def _print_written(output: Path | None, export: Path | None, target: str | None) -> None:
    written = " and ".join(str(path) for path in (output, export) if path)
    print_text(f"Wrote {written}." if written else "-o plan.yaml writes the plan.")
    if export and str(target).lower() == "megatron" and export.suffix.lower() != ".py":
        print_text(
            "It needs megatron-core 0.20 or later. Not for pipeline parallelism: Megatron counts "
            "layers from 0 on every stage. An export to a .py file has neither limit."
        )


def _write(texts: dict[Path, str]) -> None:
    """Renames the files into place once all are written, so that a plan and its export agree."""
    from numscope.exchange.output import replacing

    with contextlib.ExitStack() as stack:
        for path, text in texts.items():
            target = expanded(path)
            # A pipe or a terminal, such as /dev/stdout, cannot be replaced. A link is followed.
            if not (target.is_fifo() or target.is_char_device()):
                target = stack.enter_context(replacing(target.resolve()))
            target.write_text(text, encoding="utf-8")


def _headline(planned: "Planned") -> str:
    return (
        f"A plan for run {planned.run}, with {planned.low_share:.1%} of the FLOPs in {planned.low}."
    )


def _print(planned: "Planned") -> None:
    from numscope.analysis.planning.budgets import spell_cost
    from numscope.analysis.planning.planner import unscored_note

    spell = functools.partial(spell_cost, planned.cost_unit)
    print_text(visible(_headline(planned)), "bold")
    if planned.cost_unit != "high_share":
        print_text(f"Modelled: {spell(planned.cost)} of {spell(planned.budget)}.")
    if note := unscored_note(planned):
        print_text(f"LEFT OUT: {visible(note)}")
    print_text(
        f"Predicted: a loss gap of {planned.predicted_loss_gap:.3g}, and a gradient error of "
        f"{planned.predicted_gradient_error:.1%}."
    )
    # It may well have the high recipe, and so not stand out among those that are kept high.
    worst = max(planned.choices, key=lambda choice: choice.damage)
    if planned.damage:
        print_text(
            f"The largest part of the damage, {worst.damage / planned.damage:.1%}, is from "
            f"{visible(worst.module)}: {_gemms([worst])} in {worst.recipe}."
        )
    print_text("")
    counts = Counter((choice.recipe, choice.gemm) for choice in planned.choices)
    gemms = list(dict.fromkeys(choice.gemm for choice in planned.choices))
    recipes = sorted({recipe for recipe, _ in counts})
    print_table(["GEMMs in", *gemms], [[r, *(counts[r, gemm] for gemm in gemms)] for r in recipes])

    print_text("\nThe curve of cost against damage", "bold")
    top, bottom = planned.curve[0].cost, planned.curve[-1].cost
    marks = (top + (bottom - top) * eighth / 8 for eighth in range(9))
    points = dict.fromkeys(min(planned.curve, key=lambda p: abs(p.cost - mark)) for mark in marks)
    print_table(
        ["cost", "damage", "gradient error"],
        [(spell(p.cost), p.damage, f"{max(0, p.damage) ** 0.5:.1%}") for p in points],
    )
    _print_kept(planned)


def _print_kept(planned: "Planned") -> None:
    # The curve lowers the most fragile last.
    turns = {
        change[:3]: turn for turn, point in enumerate(planned.curve) for change in point.changes
    }
    kept = [choice for choice in planned.choices if choice.reason]
    kept.sort(key=lambda choice: -(turns[choice.module, choice.product, choice.gemm] or len(turns)))
    # A target's GEMMs go together, and would fill the table with one layer.
    rows: dict[tuple[str, str, str, str | None], list[Choice]] = {}
    for choice in kept:
        key = choice.module, choice.product, choice.recipe, choice.reason
        rows.setdefault(key, []).append(choice)
    shown = list(rows.values())[:SHOWN]
    if shown:
        print_text("\nKept high, the most fragile for their cost first", "bold")
        print_table(
            ["module", "GEMM", "recipe", "why"],
            [(own[0].module, _gemms(own), own[0].recipe, own[0].reason) for own in shown],
        )
    if more := len(kept) - sum(map(len, shown)):
        print_text(f"and {more} more GEMMs; --json has every reason, and the whole curve")


def _gemms(choices: list["Choice"]) -> str:
    """Of one product."""
    names = "all" if len(choices) == 3 else ", ".join(choice.gemm for choice in choices)
    return f"{choices[0].product} {names}".removeprefix("linear ")


def _print_unexportable(planned: "Planned") -> None:
    from numscope.analysis.planning.scores import NONE
    from numscope.analysis.planning.targets import TARGETS

    known = {NONE}.union(*(tool.recipes for tool in TARGETS.values()))
    if lacking := sorted({choice.recipe for choice in planned.choices} - known):
        print_text(
            f"No --target has {' or '.join(lacking)}, so this plan can be simulated but not "
            "exported. Their 4-bit recipe is te_nvfp4."
        )
