"""Verdicts on the terminal."""

from typing import TYPE_CHECKING

from rich.text import Text

from numscope.cli.printing import print_table, print_text, visible

if TYPE_CHECKING:
    from numscope.analysis.precision.verdicts import Verdict, VerdictResult

_STYLES = {"safe": "blue", "marginal": "yellow", "unsafe": "bold red", "unknown": "magenta"}
REASONS_SHOWN = 3


def print_report(result: "VerdictResult") -> None:
    if not result.verdicts:
        print_text(
            f"Run {result.run} has no recipe errors: it has not stored a captured step yet, or "
            "it was captured with recipes=[]."
        )
        for note in (*([result.summary] if result.non_finite else []), *result.notes):
            print_text(visible(note))
        return
    steps = result.steps
    which = f", {steps[0]} to {steps[-1]}" if steps else ""
    print_text(
        f"Run {result.run}: {len(steps)} captured step{'s' * (len(steps) != 1)}{which}. Each cell "
        "has the verdict and what decided it: the lowest SQNR, or the share of values that "
        "underflow or overflow."
    )
    print_text(visible(result.summary) + "\n", "bold red" if result.non_finite else "bold")
    layers: dict[str, dict[str, Verdict]] = {}
    for verdict in result.verdicts:
        layers.setdefault(verdict.module, {})[verdict.recipe] = verdict
    print_table(
        ["layer", *result.recipes],
        (
            [_layer_name(module), *(_cell(row.get(recipe)) for recipe in result.recipes)]
            for module, row in layers.items()
        ),
    )
    for recipe in result.recipes:
        _print_recipe(recipe, [row[recipe] for row in layers.values() if recipe in row])
    print_text("")
    # A long table pushes the first lines out of sight.
    alarm = [result.summary] if result.non_finite else []
    for note in (*result.notes, *alarm, result.caveat):
        print_text(visible(note))


def _print_recipe(recipe: str, found: list["Verdict"]) -> None:
    from numscope.analysis.precision.verdicts import severity

    grades = [verdict.verdict for verdict in found]
    counts = ", ".join(f"{grades.count(grade)} {grade}" for grade in _STYLES if grade in grades)
    note = "" if all(verdict.exact for verdict in found) else " (approximate)"
    print_text(Text.assemble("\n", (recipe, "bold"), f": {counts or 'not measured'}{note}"))
    troubled = [verdict for verdict in found if verdict.verdict != "safe"]
    troubled.sort(key=severity, reverse=True)
    for verdict in troubled[:REASONS_SHOWN]:
        print_text(visible(f"  {_layer_name(verdict.module)}: {verdict.reason}"))
    if len(troubled) > REASONS_SHOWN:
        print_text(f"  and {len(troubled) - REASONS_SHOWN} more; --json has every reason", "dim")


def _cell(verdict: "Verdict | None") -> Text:
    if verdict is None:
        return Text("-")
    if verdict.verdict == "unknown":
        return Text("unknown", _STYLES["unknown"])
    partly = "" if verdict.complete else " (in part)"
    return Text(f"{verdict.verdict} {verdict.figure}{partly}", _STYLES[verdict.verdict])


def _layer_name(module: str) -> str:
    return module or "(the model itself)"
