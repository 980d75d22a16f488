"""`numscope plan`."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numscope.cli.options import JsonOption, StoreOption, flags_from, with_files_read
from numscope.cli.printing import (
    SCRIPT,
    print_json,
    print_next,
    print_table,
    print_terms,
    print_text,
    visible,
)
from numscope.config.user_files import expanded
from numscope.errors import InputError

if TYPE_CHECKING:
    from numscope.analysis.planning.results import GemmChoice, PlanResult, Rescue
    from numscope.store.read.run import RunReader

SHOWN = 10
_COSTS = {"high_share": "FLOPs", "bytes": "memory", "seconds": "time"}


def option_words(options: dict[str, Any]) -> list[str]:
    """Write the options that a command was given as its flags again."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif value is not None:
            for own in map(str, value if isinstance(value, list | tuple) else [value]):
                words += [f"{flag}={own}"] if own.startswith("-") else [flag, own]
    return words


def _file(text: str, *names: str) -> Any:
    return typer.Option(*names, metavar="FILE", help=text, show_default=False)


@flags_from("numscope.analysis:plan")
def plan(
    output: Annotated[Path | None, _file("Write the plan file.", "--output", "-o")] = None,
    export: Annotated[
        Path | None, _file("Write the config of --target: YAML, or a module if it ends in .py.")
    ] = None,
    load: Annotated[Path | None, _file("Export this plan, instead of making one.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Choose a recipe for each layer and GEMM, from the scores of a captured run.

    Without --recipes, it plans as much of one recipe as `numscope report` calls safe.

    Example: numscope plan --recipes mxfp8,mxfp4 --low-share 0.5 -o plan.yaml
    """
    from numscope import analysis
    from numscope.analysis.planning import results
    from numscope.analysis.planning.instructions import read_instructions
    from numscope.analysis.planning.planner import suggest_options
    from numscope.cli.analyses.running import working
    from numscope.store.read.store import open_run, open_store

    target, plans = options.get("target", ""), [expanded(p).resolve() for p in (output, load) if p]
    if export and not target:
        raise InputError("--export needs --target: megatron, te or torchao.")
    if export and expanded(export).resolve() in plans:
        raise InputError("--export would overwrite the plan. Give it a file of its own.")
    opened, python = open_store(store), export is not None and export.suffix.lower() == ".py"
    exported = functools.partial(
        analysis.export_plan, opened, target=target, python=python, file=str(export)
    )
    if load:
        if not export or output or options.keys() - {"run", "target"}:
            raise InputError("--load needs --target and --export, and takes no option of planning.")
        with working(None, "Exporting the plan"):
            _write(texts := {export: exported(options.get("run"), plan=load)})
        if json:
            print_json({"export": str(export), "instructions": read_instructions(texts[export])})
        else:
            _print_written(texts, export)
            _print_trial(load, store, open_run(opened, options.get("run")))
        return
    with working(None, "Planning"):
        suggested = {} if "recipes" in options else suggest_options(opened, **options)
        planned, texts = analysis.plan(opened, **with_files_read(options | suggested)), {}
        if output:
            texts[output] = results.plan_file_text(planned, output.suffix.lower() == ".json")
        if export:
            texts[export] = exported(planned.run, plan=planned.plan)
        _write(texts)
    if json:
        print_json(planned)
        return
    _print_answer(planned)
    if suggested:
        flags = " ".join(option_words(suggested))
        print_text(f"You gave no recipes, so the verdicts chose {visible(flags)}.")
    if not target and (note := results.unexportable_note(planned)):
        print_text(visible(note))
    _print_tables(planned)
    print_text("")
    print_terms("GEMM", "fprop", "dgrad", "wgrad", "gradient error", "loss gap", "damage")
    if texts:
        print_text("")
        _print_written(texts, export)
    if output:
        words: list[Any] = ["cost", "--run", planned.run, "--plan", output]
        card = option_words({"card": options.get("card")})
        print_next("See what the plan saves", [*words, *card], store)
        _print_trial(output, store, open_run(opened, planned.run))
    else:
        words = option_words({"run": planned.run} | suggested | options)
        print_next("Write the plan to a file", ["plan", *words, "-o", "plan.yaml"], store)


def _print_trial(file: Path, store: str | None, run: "RunReader") -> None:
    from numscope.analysis.precision.grading.next_steps import trial_steps

    words = ["trial", "--recipes", file, "--steps", trial_steps(run), SCRIPT]
    print_next("Confirm the plan by training", words, store, run=run.name)


def _print_written(texts: dict[Path, str], export: Path | None) -> None:
    from numscope.analysis.planning.instructions import read_instructions

    print_text(visible(f"Wrote {' and '.join(map(str, texts))}."))
    for line in ["", *read_instructions(texts[export])] if export else ():
        # An indented line is code to copy, which wrapping would break.
        (print if line.startswith(" ") else print_text)(line)


def _write(texts: dict[Path, str]) -> None:
    """Rename the files into place once all are written, so that a plan and its export agree."""
    from numscope.exchange.output import replacing

    with contextlib.ExitStack() as stack:
        for path, text in texts.items():
            target = expanded(path)
            # A pipe or a terminal, such as /dev/stdout, cannot be replaced. A link is followed.
            if not (target.is_fifo() or target.is_char_device()):
                target = stack.enter_context(replacing(target.resolve()))
            target.write_text(text, encoding="utf-8")


def _print_answer(planned: "PlanResult") -> None:
    from numscope.analysis.planning import results
    from numscope.analysis.planning.budgets import spell_cost
    from numscope.schema.naming import in_sentence

    # The loss gap is that of one forward pass, so a plan that rounds no fprop has none to state.
    gap = planned.predicted_loss_gap
    print_text(
        f"{visible(results.headline(planned))} It predicts a gradient error of "
        f"{planned.predicted_gradient_error:.1%}"
        + (f", and a loss gap of {gap:.3g} in one pass." if gap else "."),
        "bold",
    )
    notes = [results.rescue_note(planned), *results.fault_notes(planned)]
    if planned.cost_unit != "high_share":
        cost, budget = (spell_cost(planned.cost_unit, x) for x in (planned.cost, planned.budget))
        notes.insert(0, f"Its GEMMs take a modelled {cost}, and the budget is {budget}.")
    elif planned.curve[0].cost == planned.curve[-1].cost == 0:
        notes.append(
            f"Every recipe multiplies in {planned.low_bits} bits, so --low-share limits nothing. "
            "To weigh them against each other, give --memory or --step-time."
        )
    # The worst GEMM may have the high recipe, and so not stand out among those kept high.
    worst = max(planned.choices, key=lambda choice: choice.damage)
    if planned.damage:
        notes.append(
            f"The largest part of the damage, {_share(worst.damage / planned.damage)}, is from "
            f"{in_sentence(worst.module)}: {_gemms([worst])} in {worst.recipe}."
        )
    if note := results.unscored_note(planned):
        notes.append(f"LEFT OUT: {note}")
    for note in filter(None, notes):
        print_text(visible(note))


def _print_tables(planned: "PlanResult") -> None:
    from numscope.analysis.planning.budgets import spell_cost
    from numscope.analysis.planning.results import kept_high
    from numscope.analysis.precision.grading.results import layer_name
    from numscope.analysis.precision.scores.gemms import GEMMS

    print_text("\nHow many GEMMs have each recipe", "bold")
    counts = Counter((choice.recipe, choice.gemm) for choice in planned.choices)
    gemms = sorted({gemm for _, gemm in counts}, key=GEMMS.index)
    recipes = sorted({recipe for recipe, _ in counts})
    print_table(["recipe", *gemms], [[r, *(counts[r, gemm] for gemm in gemms)] for r in recipes])

    rescued = defaultdict(list)
    for own in planned.rescues:
        rescued[own.module, own.product, own.change, own.otherwise].append(own)
    if groups := list(rescued.values()):
        print_text(f"\nRescued: low, in another recipe than {visible(planned.low)}", "bold")
        rows = [
            (layer_name(g[0].module), _gemms(g), g[0].change, _spared(g), g[0].otherwise or "-")
            for g in groups[:SHOWN]
        ]
        print_table(["module", "GEMM", "rescued by", "change in damage", "otherwise"], rows)
        _print_more(groups)
    if kept := kept_high(planned):
        print_text("\nKept high, the most fragile for their cost first", "bold")
        print_table(
            ["module", "GEMM", "recipe", "why"],
            [(layer_name(g[0].module), _gemms(g), g[0].recipe, g[0].reason) for g in kept[:SHOWN]],
        )
        _print_more(kept)

    top, bottom = planned.curve[0].cost, planned.curve[-1].cost
    marks = (top + (bottom - top) * eighth / 8 for eighth in range(9))
    points = dict.fromkeys(min(planned.curve, key=lambda p: abs(p.cost - mark)) for mark in marks)
    print_text("\nWhat other budgets would give", "bold")
    table = {
        _COSTS[planned.cost_unit]: [spell_cost(planned.cost_unit, p.cost) for p in points],
        "gradient error": [f"{max(0, p.damage) ** 0.5:.1%}" for p in points],
    }
    if gemms == ["fprop"]:
        table["loss gap"] = [f"{max(0, p.loss_gap):.3g}" for p in points]
    print_table(list(table), list(zip(*table.values(), strict=True)))


def _print_more(groups: Sequence[Sequence[Any]]) -> None:
    if more := sum(map(len, groups[SHOWN:])):
        print_text(f"and {more:,} more GEMMs, which --json lists")


def _spared(rescues: list["Rescue"]) -> str:
    before = sum(own.plain_damage or 0.0 for own in rescues)
    return f"{sum(own.damage for own in rescues) / before - 1:+.0%}" if before else "-"


def _share(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _gemms(choices: Sequence["GemmChoice | Rescue"]) -> str:
    """Name these GEMMs, which are of one product."""
    names = "all" if len(choices) == 3 else ", ".join(choice.gemm for choice in choices)
    return f"{choices[0].product} {names}".removeprefix("linear ")
