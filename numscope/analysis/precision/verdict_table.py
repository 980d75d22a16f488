"""The table of layers by recipes, which the terminal, the reports and the dashboard all show."""

import collections
import copy
import dataclasses
import math
from collections.abc import Sequence

from numscope.analysis.engine.groups import by_depth
from numscope.analysis.precision.grading.answer import MOST_KEPT_HIGH, SPELLED_OUT
from numscope.analysis.precision.grading.layers import lowest
from numscope.analysis.precision.grading.results import (
    GRADES,
    Grade,
    RecipeVerdict,
    Verdict,
    VerdictResult,
    count_text,
    layer_name,
    percent_text,
    ratio_text,
    with_severity,
)
from numscope.analysis.precision.grading.roll_up import MAX_GROUPS, alike, group_name, roll_up_worst

SIGNS: dict[Grade, str] = {"safe": "✓", "marginal": "~", "unsafe": "✕", "unknown": "?"}
RECIPE_HEADINGS = ("verdict", "gradient error", "vs. batch noise", "bias", "must stay high")
_BRIEF_GROUPS = 2


@dataclasses.dataclass(frozen=True)
class Explanation:
    recipes: str
    reason: str
    # The rolled-up names of the layers that must stay high, if any.
    keep_high: str


class VerdictTable:
    """A row for each layer, in the order of the model's depth, and a column for each recipe."""

    def __init__(self, result: VerdictResult, recipes: Sequence[str] | None = None) -> None:
        self.recipes = tuple(recipes or (whole.recipe for whole in result.recipes))
        cells: dict[str, dict[str, Verdict]] = collections.defaultdict(dict)
        for verdict in result.verdicts:
            if verdict.recipe in self.recipes:
                cells[verdict.module][verdict.recipe] = verdict
        # A row lacks a recipe that does not apply to its layer.
        self.rows = {module: cells[module] for module in by_depth(cells)}

    def rolled_up(self) -> "VerdictTable":
        """The same table with one row for each layer of the repeated blocks and experts."""
        rolled = copy.copy(self)
        rolled.rows = {}
        for group in alike(self.rows):
            name = group_name(group) if len(group) > 1 else group[0]
            columns = ([self.rows[m][r] for m in group if r in self.rows[m]] for r in self.recipes)
            rolled.rows[name] = {own[0].recipe: _pooled(name, own) for own in columns if own}
        return rolled

    def column(self, recipe: str) -> list[Verdict]:
        return [row[recipe] for row in self.rows.values() if recipe in row]

    def ranked(self, recipe: str) -> list[Verdict]:
        """A recipe's verdicts, the worst first. Those of one grade are ranked by their damage."""
        return sorted(self.column(recipe), key=lambda verdict: verdict.severity, reverse=True)

    def troubled(self, recipe: str) -> list[Verdict]:
        """A recipe's verdicts that have something wrong or missing, the worst first."""
        return [verdict for verdict in self.ranked(recipe) if is_troubled(verdict)]

    def worst_layers(self) -> list[str]:
        """Sort the layers by their unsafe, unknown and marginal verdicts, the worst first."""

        def trouble(module: str) -> tuple[float, ...]:
            verdicts = self.rows[module].values()
            counts = collections.Counter(verdict.verdict for verdict in verdicts)
            worst = max(verdict.severity for verdict in verdicts)
            return counts["unsafe"], counts["unknown"], counts["marginal"], *worst

        return sorted(self.rows, key=trouble, reverse=True)

    def lowest_sqnr_db(self, recipe: str) -> float | None:
        """A recipe's lowest SQNR. None if a layer was not seen in full, as it may be lower."""
        column = self.column(recipe)
        sqnr = lowest(verdict.sqnr_db for verdict in column)
        return None if math.isnan(sqnr) or not all(v.complete for v in column) else sqnr


def is_troubled(verdict: Verdict) -> bool:
    """Whether it is neither safe, nor unknown only because its recipe has no scores."""
    return verdict.verdict in ("marginal", "unsafe") or not verdict.complete


def roll_up_verdicts(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Pool one recipe's verdicts on repeated blocks and experts, the worst group first."""
    by_module = {v.module: v for v in sorted(verdicts, key=lambda v: v.severity, reverse=True)}
    return [
        _pooled(group_name(group), [by_module[module] for module in group])
        for group in alike(by_module)
    ]


def _pooled(name: str, verdicts: Sequence[Verdict]) -> Verdict:
    """The worst verdict of a group, with the damage of them all."""
    worst = max(verdicts, key=lambda verdict: verdict.severity)
    if len(verdicts) == 1:
        return worst
    damages = [verdict.damage for verdict in verdicts if verdict.damage is not None]
    figure = worst.figure
    if worst.damage is not None and figure == percent_text(math.sqrt(worst.damage)):
        figure = percent_text(math.sqrt(sum(damages)))
    counts = collections.Counter(verdict.verdict for verdict in verdicts)
    tally = ", ".join(f"{counts[grade]:,} {grade}" for grade in GRADES if counts[grade])
    pooled = dataclasses.replace(
        worst,
        module=name,
        figure=figure,
        reason=f"{tally}. The worst is {layer_name(worst.module)}: {worst.reason}",
        damage=sum(damages) if damages else None,
        exact=all(verdict.exact for verdict in verdicts),
        complete=all(verdict.complete for verdict in verdicts),
        estimated=any(verdict.estimated for verdict in verdicts),
    )
    return with_severity(pooled, worst.severity)


def cell_text(verdict: Verdict, sign: bool = False) -> str:
    """The verdict, as a word or a sign, and what decided it."""
    in_part = " (in part)" * (not verdict.complete and verdict.verdict != "unknown")
    return f"{SIGNS[verdict.verdict] if sign else verdict.verdict} {verdict.figure}{in_part}"


def recipe_cells(whole: RecipeVerdict) -> tuple[str, ...]:
    """A recipe's row in the table of recipes, under `RECIPE_HEADINGS`."""
    bound, share = "" if whole.complete else "≥ ", whole.keep_high_share
    kept = count_text(len(whole.keep_high), "layer") if whole.keep_high else "-"
    if whole.keep_high and share is not None:
        kept += f", {percent_text(share)} of the FLOPs"
    return (
        whole.verdict,
        "-" if whole.gradient_error is None else bound + percent_text(whole.gradient_error),
        "-" if whole.noise_ratio is None else bound + ratio_text(whole.noise_ratio),
        "-" if whole.bias_share is None else percent_text(whole.bias_share),
        kept,
    )


def explanations(recipes: Sequence[RecipeVerdict]) -> list[Explanation]:
    """Say why recipes are not safe. Those that have the same reason share it."""
    troubled = [whole for whole in recipes if whole.verdict != "safe"]
    offered = [w for w in troubled if w.keep_high and (w.keep_high_share or 0) <= MOST_KEPT_HIGH]
    # With many lists, each is cut short. Asking for one recipe gives its whole list.
    most = MAX_GROUPS if len(offered) <= SPELLED_OUT else _BRIEF_GROUPS
    kept = {whole.recipe: ", ".join(roll_up_worst(whole.keep_high, most)) for whole in offered}
    names: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for whole in troubled:
        names[whole.reason, kept.get(whole.recipe, "")].append(whole.recipe)
    return [Explanation(", ".join(own), *words) for words, own in names.items()]


def legend(result: VerdictResult) -> str:
    """Say what the cells of the table of layers hold."""
    signs = ", ".join(f"{sign} {grade}" for grade, sign in SIGNS.items())
    scored = [whole for whole in result.recipes if whole.noise_ratio is not None]
    rounding = "the lowest SQNR, or the share of values that underflow or overflow"
    if not scored:
        return f"{signs}: the worst of a row's layers. A figure is {rounding}."
    kind = "estimated " * any(whole.estimated for whole in scored)
    return (
        f"{signs}: the worst of a row's layers. A percentage is the {kind}gradient error from "
        "rounding only that row."
    )
