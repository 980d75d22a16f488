"""`numscope run`."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from numscope.cli.options import StoreOption
from numscope.cli.printing import print_next, print_text, visible
from numscope.errors import InputError

# Everything after the script's name is the script's.
CONTEXT = {"allow_interspersed_args": False}


def _option(meaning: str, metavar: str = "GLOB") -> typer.models.OptionInfo:
    return typer.Option(help=meaning, metavar=metavar)


def run(
    script: Annotated[str, typer.Argument(help="The training script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    store: StoreOption = None,
    run: Annotated[str | None, _option("The run's name.", "NAME")] = None,
    config: Annotated[str | None, _option("A YAML file with any key of attach.", "FILE")] = None,
    every: Annotated[int | None, _option("Capture each step that this divides.", "N")] = None,
    start_step: Annotated[
        int | None, _option("The first step, on a resume. Default: the optimizer's count.", "N")
    ] = None,
    recipes: Annotated[str | None, _option("Recipes to measure, with commas.", "LIST")] = None,
    include: Annotated[list[str] | None, _option("Modules to capture. Repeatable.")] = None,
    exclude: Annotated[list[str] | None, _option("Modules to leave out. Repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Keep the tensors' values.")] = False,
    probe: Annotated[
        bool, typer.Option("--probe", help="Run each captured batch again, for closer scores.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Check every step for NaN and spikes, for `health`.")
    ] = False,
    trace: Annotated[
        bool,
        typer.Option(
            "--trace",
            help="Record every module's values for `diff`, in place of capture. The trace is named "
            "after the script, and a training script is ended after its first step.",
        ),
    ] = False,
    log_to: Annotated[
        str | None,
        _option("Send the main figures to the script's wandb, tensorboard or mlflow.", "LIST"),
    ] = None,
    exit_after: Annotated[int | None, _option("End after so many captured steps.", "N")] = None,
    simulate: Annotated[
        str | None, _option("Train in this recipe, preset or plan file.", "PLAN")
    ] = None,
) -> None:
    """Run a training script with capture, without changing it.

    Example: numscope run --exit-after 3 train.py --batch-size 8

    \b
    Under torchrun: torchrun --nproc-per-node 8 -m -- numscope run train.py
    """
    given: dict[str, Any] = {"config": config, "every": every, "start_step": start_step}
    given |= {"recipes": recipes, "log_to": log_to, "simulate": simulate}
    given |= {"raw": raw or None, "probe": probe or None, "watch": watch or None}
    modules: dict[str, Any] = {"include": include or None, "exclude": exclude or None}
    if trace and (others := [name for name, value in given.items() if value is not None]):
        flag = others[0].replace("_", "-")
        raise InputError(f"--{flag} is for capture, and not for --trace. Leave one of them out.")
    words = [script, *(arguments or [])]
    if trace:
        _trace(words, exit_after, store, Path(script).stem if run is None else run, modules)
    else:
        _capture(words, exit_after, store, run, **given, **modules)


def _capture(
    words: list[str],
    exit_after: int | None,
    store: str | None,
    run: str | None,
    simulate: str | None,
    **settings: Any,
) -> None:
    from numscope.capture.integrations.scripts import run_script
    from numscope.cli.scripts import remember_script
    from numscope.config.specs import as_words
    from numscope.simulation.scripts import simulating
    from numscope.store.filesystem import open_files

    # The script may change its folder, and a file of settings may name another store.
    folder, expected, runs = Path.cwd(), open_files(store).locate(), []
    if settings["recipes"]:
        settings["recipes"] = [
            _with_definition(own, store) for own in as_words(settings["recipes"])
        ]

    def on_run(located: str, name: str) -> None:
        remember_script(located, folder, words, name)
        runs.append((store if located == expected else located, name))

    with simulating(simulate) as simulation:
        try:
            settings |= {"store": store, "run": run}
            run_script(words[0], words[1:], exit_after, simulation, on_run, **settings)
        except SystemExit as ending:
            if ending.code:
                raise
    if runs:
        store, run = runs[-1]
        why = (
            "See whether the run is healthy" if settings["watch"] else "See which recipes are safe"
        )
        # The script may have closed the stream, and that must not change its exit status.
        with contextlib.suppress(OSError, ValueError):
            command = "health" if settings["watch"] else "report"
            print_next(why, [command, "--run", run], store, err=True)


def _with_definition(name: str, store: str | None) -> Any:
    """Return the scheme if only an earlier run of the store gives this name a meaning."""
    from numscope.formats.custom import checked_name
    from numscope.store.catalog import latest_definition
    from numscope.store.filesystem import open_files

    # A built-in name or a path is no name that a user can define.
    with contextlib.suppress(InputError, OSError):
        own = checked_name(name)
        if found := latest_definition(open_files(store), own):
            print_text(visible(f"numscope: {own} is as run {found[0]} defines it."), err=True)
            return found[1]
    return name


def _trace(
    words: list[str], steps: int | None, store: str | None, run: str, modules: dict[str, Any]
) -> None:
    from numscope.capture.integrations.traced_scripts import trace_script
    from numscope.store import catalog
    from numscope.store.filesystem import open_files

    files, steps = open_files(store), 1 if steps is None else steps
    given = {name: globs for name, globs in modules.items() if globs}
    traces = [own.name for own in catalog.run_folders(files) if own.is_trace]
    model = trace_script(words[0], words[1:], steps, files.locate(), run, **given)
    if model is None or os.environ.get("RANK", "0") != "0":
        return
    said = f"numscope: traced {model} as {run}."
    if run in traces:
        said += " That replaced the earlier trace of this name. To keep two, name them with --run."
    print_text(visible(said), indent=2, err=True)
    if others := [name for name in traces if name != run]:
        sides = [others[-1], run]
        dashes = ["--"] * any(side.startswith("-") for side in sides)
        why = f"If {others[-1]} is the other side, find where the two traces part"
        print_next(why, ["diff", *dashes, *sides], store, err=True)
    else:
        why = "Trace the other side on the same input (change the script or its arguments)"
        print_next(why, ["run", "--trace", "--run", f"{run}-other", *words], store, err=True)
