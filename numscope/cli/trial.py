"""`numscope trial`."""

import inspect
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numscope.cli.exit_status import NO_ANSWER
from numscope.cli.options import JsonOption
from numscope.cli.printing import print_json, print_next, print_table, print_text, visible
from numscope.display import progress
from numscope.schema import json_text

if TYPE_CHECKING:
    from numscope.simulation.trial.results import TrialResult


def trial(
    script: Annotated[str, typer.Argument(help="The training script.")],
    recipes: Annotated[
        str, typer.Option(help="Recipes, presets or plan files, with commas.", metavar="LIST")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    steps: Annotated[int, typer.Option(help="Steps of each run.", metavar="N")] = 200,
    noise_runs: Annotated[
        int, typer.Option(help="Harmlessly perturbed runs, which give the noise.", metavar="N")
    ] = 3,
    tolerance: Annotated[
        float, typer.Option(help="The gap that is still level, in % of the loss.", metavar="PCT")
    ] = 1.0,
    seed: Annotated[int, typer.Option(help="For a script that sets none.", metavar="N")] = 0,
    nproc_per_node: Annotated[
        int | None, typer.Option(help="Start so many ranks, as torchrun would.", metavar="N")
    ] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", help="For runs, logs and the plot.", metavar="FOLDER")
    ] = "numscope-trial",
    fresh: Annotated[bool, typer.Option("--fresh", help="Do finished runs again.")] = False,
    json: JsonOption = False,
) -> None:
    """Train your script under each recipe or plan, and compare the losses with a noise floor.

    Example: numscope trial --recipes mxfp8,plan.yaml --steps 200 train.py

    \b
    Under torchrun, put this before it: torchrun --nproc-per-node 8 -m --
    """
    from numscope.simulation.trial import runner

    with progress.showing("Starting the trial"):
        result = runner.trial(
            script,
            recipes,
            arguments=arguments or [],
            steps=steps,
            noise_runs=noise_runs,
            tolerance=tolerance,
            seed=seed,
            nproc_per_node=nproc_per_node,
            output=output,
            fresh=fresh,
            progress=progress.report_and_log,
        )
    # Any other status would make torchrun end rank 0 before it has reported.
    if result.rank:
        return
    plot = _save_plot(result)
    for failure in result.failures:
        print_text(visible(f"numscope: {failure.run} failed. {failure.error}"), indent=2, err=True)
        if failure.tail:
            lines = [f"The end of {failure.log}:", *(f"  {line}" for line in failure.tail)]
            print_text("\n".join(map(visible, lines)), indent=2, err=True)
    if json:
        print_json(json_text.plain(result) | {"plot": plot})
    else:
        _print_result(result, plot)
        options: dict[str, Any] = {
            "steps": steps,
            "noise-runs": noise_runs,
            "tolerance": tolerance,
            "seed": seed,
        }
        options |= {"nproc-per-node": nproc_per_node, "output": output}
        _print_next(result, recipes, options, [script, *(arguments or [])])
    if result.failures or result.interrupted:
        raise typer.Exit(NO_ANSWER)


def _print_next(
    result: "TrialResult", recipes: str, options: dict[str, Any], script: list[str]
) -> None:
    """Suggest this trial again: to finish it, to fit a short script, or else for longer."""
    from numscope.simulation.trial.comparison import MIN_STEPS

    if result.interrupted or result.failures:
        cause = "The trial was interrupted" if result.interrupted else "A run failed"
        why = f"{cause}. The same command goes on, and keeps the finished runs"
    elif MIN_STEPS <= result.steps < options["steps"] and not _has_diverged(result):
        why, options["steps"] = "Ask for the steps that the script has", result.steps
    elif result.steps < options["steps"] and not _has_diverged(result):
        why = "Make the script train for longer, and try again"
    else:
        why, options["steps"] = "Look for harm that shows later", 2 * result.steps
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        why += " (under your launcher)"
    defaults = inspect.signature(trial).parameters
    words = ["trial", "--recipes", recipes]
    for flag, value in options.items():
        words += [f"--{flag}", value] * (value != defaults[flag.replace("-", "_")].default)
    print_next(why, [*words, *script])


def _has_diverged(result: "TrialResult") -> bool:
    last = result.baseline_losses[-1] if result.baseline_losses else None
    return last is None or not math.isfinite(last)


def _save_plot(result: "TrialResult") -> str | None:
    path = Path(result.folder) / "loss.png"
    try:
        # An earlier trial's may show other recipes.
        path.unlink(missing_ok=True)
        if result.baseline_loss is None:
            return None
        from numscope.reports.loss_curves import draw_loss_curves

        chart = draw_loss_curves(
            result.answer,
            result.baseline_losses,
            result.noise_losses,
            [(row.recipe, row.losses) for row in result.recipes if row.losses],
            result.compared_steps,
            result.limit,
        )
        path.write_bytes(chart.encoded("png"))
    except OSError as error:
        print_text(f"numscope: The plot cannot be saved: {error}", err=True)
        return None
    return str(path)


def _print_result(result: "TrialResult", plot: str | None) -> None:
    _print_wrapped(result.answer, style="bold")
    if any(row.loss is not None for row in result.recipes):
        print()
        rows = [
            (
                row.recipe,
                row.verdict.value,
                _figure(row.loss, ".5g"),
                _figure(row.loss_gap, "+.3g"),
                _figure(row.noise, ".3g"),
            )
            for row in result.recipes
        ]
        print_table(["recipe", "verdict", "loss", "gap", "noise"], rows)
    print()
    for reason in dict.fromkeys(row.reason for row in result.recipes):
        names = dict.fromkeys(row.recipe for row in result.recipes if row.reason == reason)
        _print_wrapped(f"{', '.join(names)}: {reason}", indent=2)
    print()
    if result.baseline_loss is not None:
        _print_wrapped(
            f"Losses are means of the last {result.compared_steps} of {result.steps} steps. The "
            f"baseline's is {result.baseline_loss:.5g}, and the limit on a gap is "
            f"{result.limit:.3g}. The noise is from {len(result.noise_losses)} harmlessly "
            "perturbed runs. A longer run may show harm that this one does not."
        )
    for note in result.notes:
        _print_wrapped(note)
    if result.reused_runs:
        print(f"Runs kept from an earlier trial: {result.reused_runs}. --fresh does them again.")
    print_text(
        visible(f"Plot and logs: {_nearby(plot)}" if plot else f"Logs: {_nearby(result.folder)}")
    )


def _print_wrapped(text: str, style: str = "", indent: int = 0) -> None:
    print_text(visible(" ".join(text.split())), style, indent=indent)


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _nearby(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}{os.sep}")
