"""The table of layers by recipes, which the terminal, the reports and the dashboard all show."""

import collections
import math
from collections.abc import Sequence

from numscope.analysis.engine.groups import by_depth
from numscope.analysis.precision.verdicts import Verdict, VerdictResult, lowest


class VerdictTable:
    """A row for each layer, in the order of the model's depth, and a column for each recipe."""

    def __init__(self, result: VerdictResult, recipes: Sequence[str] | None = None) -> None:
        self.recipes = tuple(recipes or result.recipes)
        cells: dict[str, dict[str, Verdict]] = collections.defaultdict(dict)
        for verdict in result.verdicts:
            if verdict.recipe in self.recipes:
                cells[verdict.module][verdict.recipe] = verdict
        # A row lacks a recipe that does not apply to its layer.
        self.rows = {module: cells[module] for module in by_depth(cells)}

    def column(self, recipe: str) -> list[Verdict]:
        return [row[recipe] for row in self.rows.values() if recipe in row]

    def troubled(self, recipe: str) -> list[Verdict]:
        """A recipe's verdicts that are not safe, the worst first."""
        found = (verdict for verdict in self.column(recipe) if verdict.verdict != "safe")
        return sorted(found, key=lambda verdict: verdict.severity, reverse=True)

    def worst_layers(self) -> list[str]:
        """Sort the layers by their unsafe, unknown and marginal verdicts, the worst first."""

        def trouble(module: str) -> tuple[float, ...]:
            verdicts = self.rows[module].values()
            counts = collections.Counter(verdict.verdict for verdict in verdicts)
            worst = max(verdict.severity for verdict in verdicts)
            return counts["unsafe"], counts["unknown"], counts["marginal"], *worst

        return sorted(self.rows, key=trouble, reverse=True)

    def lowest_sqnr_db(self, recipe: str) -> float | None:
        """A recipe's lowest SQNR. None if a layer is unknown, as that one may be lower."""
        column = self.column(recipe)
        sqnr = lowest(verdict.sqnr_db for verdict in column)
        return None if math.isnan(sqnr) or any(v.verdict == "unknown" for v in column) else sqnr


def layer_name(module: str) -> str:
    return module or "(the model itself)"


def cell_text(verdict: Verdict) -> str:
    if verdict.verdict == "unknown":
        return "unknown"
    return f"{verdict.verdict} {verdict.figure}{'' if verdict.complete else ' (in part)'}"
