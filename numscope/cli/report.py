"""Verdicts on the terminal."""

from typing import TYPE_CHECKING

from rich.text import Text

from numscope.cli.printing import print_table, print_text, visible

if TYPE_CHECKING:
    from numscope.analysis.precision.verdicts import Verdict, VerdictResult

_STYLES = {"safe": "blue", "marginal": "yellow", "unsafe": "bold red", "unknown": "magenta"}
REASONS_SHOWN = 3


def print_report(result: "VerdictResult") -> None:
    from numscope.analysis.precision.verdict_table import VerdictTable, cell_text, layer_name

    def cell(verdict: "Verdict | None") -> Text:
        return Text(cell_text(verdict), _STYLES[verdict.verdict]) if verdict else Text("-")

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
    table = VerdictTable(result)
    rows = (
        [layer_name(module), *(cell(row.get(recipe)) for recipe in table.recipes)]
        for module, row in table.rows.items()
    )
    print_table(["layer", *table.recipes], rows)
    for recipe in table.recipes:
        counts = ", ".join(f"{n} {grade}" for grade, n in result.counts[recipe].items() if n)
        note = "" if all(verdict.exact for verdict in table.column(recipe)) else " (approximate)"
        print_text(Text.assemble("\n", (recipe, "bold"), f": {counts or 'not measured'}{note}"))
        troubled = table.troubled(recipe)
        for verdict in troubled[:REASONS_SHOWN]:
            print_text(visible(f"  {layer_name(verdict.module)}: {verdict.reason}"))
        if (more := len(troubled) - REASONS_SHOWN) > 0:
            print_text(f"  and {more} more; --json has every reason", "dim")
    print_text("")
    # A long table pushes the first lines out of sight.
    alarm = [result.summary] if result.non_finite else []
    for note in (*result.notes, *alarm, result.caveat):
        print_text(visible(note))
