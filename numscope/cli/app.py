"""The `numscope` program: its commands and its exit status."""

import io
import sys
from typing import Annotated

import typer

import numscope
from numscope.cli import (
    analyses,
    cost,
    demo,
    doctor,
    exporting,
    formats,
    health,
    importing,
    plan,
    run,
    runs,
    serve,
    sql,
)
from numscope.errors import NumscopeError

BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command(context_settings=run.CONTEXT)(run.run)
for command in (analyses.report, analyses.analyze, analyses.check):
    app.command(context_settings=analyses.CONTEXT)(command)
app.command()(health.health)
app.command()(health.trigger)
app.command()(plan.plan)
app.command()(cost.cost)
app.command()(serve.serve)
app.command()(formats.formats)
app.command()(doctor.doctor)
app.command()(sql.sql)
app.add_typer(runs.app, name="runs")
app.command("import")(importing.import_)
app.command()(exporting.export)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(numscope.__version__)
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """See which low-precision formats each layer of a PyTorch model can train in.

    Example: numscope demo
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does: a name that the terminal's encoding lacks must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="numscope")
    except NumscopeError as error:
        print(f"numscope: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
