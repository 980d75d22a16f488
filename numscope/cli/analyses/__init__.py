"""`numscope analyze`, `check` and `report`.

Their options are made from the analyses' own arguments. That takes imports which `numscope --help`
should not wait for, so these three only hand their arguments on to `commands`.
"""

import typer

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def analyze(context: typer.Context) -> None:
    """Run one analysis: overflow, scaling, distribution, compare and more."""
    _hand_on(context)


def check(context: typer.Context) -> None:
    """Exit with 1 if a recipe or a layer is unsafe, for CI."""
    _hand_on(context)


def report(context: typer.Context) -> None:
    """Say which recipes are safe and what must stay high, or write a report."""
    _hand_on(context)


def _hand_on(context: typer.Context) -> None:
    from numscope.cli.analyses import commands

    commands.program()([context.info_name, *context.args], prog_name="numscope")
