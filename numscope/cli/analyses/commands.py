"""The commands that run analyses."""

import enum
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from numscope import analysis as analyses
from numscope.analysis.precision.check import CheckResult
from numscope.analysis.registry import ANALYSES, Analysis
from numscope.cli.analyses.running import working
from numscope.cli.analyses.tables import print_result
from numscope.cli.options import (
    JsonOption,
    SchedulerOption,
    StoreOption,
    WholeHelpGroup,
    add_flags,
    explained,
    with_files_read,
)
from numscope.cli.printing import print_json, print_text, visible
from numscope.cli.report import (
    print_answer,
    print_check,
    print_gemms,
    print_next_steps,
    print_report,
)
from numscope.exchange.output import replacing
from numscope.store.read.store import open_store

_VERDICT, _CHECK = ANALYSES["verdict"], Analysis("check", analyses.check)
_PLAIN: dict[str, Any] = {"cls": WholeHelpGroup, "no_args_is_help": True, "rich_markup_mode": None}


class FigureFormat(enum.StrEnum):
    svg = enum.auto()
    png = enum.auto()


@functools.cache
def program() -> typer.Typer:
    analyze = typer.Typer(
        help="Run one analysis.\n\nExample: numscope analyze overflow --recipes fp8,mxfp4", **_PLAIN
    )
    for name, analysis in ANALYSES.items():
        # The \b keeps the example on one line.
        example = f"\b\nExample: numscope analyze {name} {analysis.example}"
        about = f"{explained(analysis.summary)}\n\n{example}"
        analyze.command(name, help=about)(add_flags(_command(analysis), analysis.options))
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, **_PLAIN)
    app.add_typer(analyze, name="analyze")
    with_limit = add_flags(check, {"fail_on": _CHECK.options["fail_on"]}, typed=True)
    app.command("check")(add_flags(with_limit, _VERDICT.options))
    app.command("report")(add_flags(report, _VERDICT.options))
    return app


def _command(analysis: Analysis) -> Callable[..., None]:
    def command(
        store: StoreOption = None,
        scheduler: SchedulerOption = None,
        json: JsonOption = False,
        **options: Any,
    ) -> None:
        result = _run(analysis, store, scheduler, options)
        if json:
            print_json(result)
        elif analysis is _VERDICT:
            print_gemms(result, store)
        else:
            print_result(analysis.name, result, store)

    return command


def check(
    store: StoreOption = None,
    scheduler: SchedulerOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Exit with 1 if a recipe or a layer is unsafe or a NaN arose, and 2 if any is unknown.

    Example: numscope check --recipes mxfp8
    """
    result: CheckResult = _run(_CHECK, store, scheduler, _for_json(options, json))
    if json:
        print_json(result)
    else:
        print_check(result, store)
    raise typer.Exit(result.status)


def report(
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write a report: one self-contained .html file, or .md with its figures in a "
            "folder beside it. It may be repeated.",
        ),
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write the figures here.")
    ] = None,
    figure_format: Annotated[
        FigureFormat, typer.Option(help="For files of figures. PNG has 300 DPI.")
    ] = FigureFormat.svg,
    all_layers: Annotated[
        bool, typer.Option("--all-layers", help="Print every layer, not blocks rolled up.")
    ] = False,
    store: StoreOption = None,
    scheduler: SchedulerOption = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Say which recipes are safe and what must stay high, or write a report with figures.

    Example: numscope report --run baseline -o report.html
    """
    options = _for_json(options, json)
    if output or figures:
        from numscope.reports import report_files

        wanted = {"documents": output or [], "figures": figures, "figure_format": figure_format}
        result, files = _run(
            replace(_VERDICT, function=report_files), store, scheduler, options, **wanted
        )
    else:
        result, files = _run(_VERDICT, store, scheduler, options), {}
    for path, data in files.items():
        with replacing(path) as draft:
            draft.write_bytes(data)
    if json:
        print_json(result)
    elif files:
        print_answer(result)
        for path in files:
            print_text(visible(f"Wrote {path}"))
        print_next_steps(result, store)
    else:
        print_report(result, store, all_layers)


def _for_json(options: dict[str, Any], json: bool) -> dict[str, Any]:
    """Drop `rolled_up` where text is printed, which rolls layers up by itself."""
    return {name: value for name, value in options.items() if json or name != "rolled_up"}


def _run(
    analysis: Analysis,
    store: str | None,
    scheduler: str | None,
    options: dict[str, Any],
    **more: Any,
) -> Any:
    arguments, opened = analysis.arguments(with_files_read(options)), open_store(store)
    with working(scheduler):
        return analysis.function(opened, **arguments, **more)
