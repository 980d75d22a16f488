"""The figures of a report, drawn by Matplotlib without any display."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from numscope import analysis
from numscope.analysis.distributions.distribution import Distribution
from numscope.analysis.engine import Scope
from numscope.analysis.precision.grading.results import (
    GRADES,
    Cause,
    VerdictResult,
    layer_name,
)
from numscope.analysis.precision.layer_errors import LayerErrors
from numscope.analysis.precision.verdict_table import SIGNS, VerdictTable
from numscope.display import markup
from numscope.display.text import visible
from numscope.formats.roles import RoleKind, role_names

PNG_DPI = 300
SQNR_SHOWN = 50
# With more layers than this, an axis has their numbers, and the matrix only the worst.
NAMED_LAYERS, MATRIX_ROWS = 48, 64
VECTOR_LAYERS = 1000

STYLE: dict[Any, Any] = {
    # A name with two dollar signs is no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "numscope",
}
# With two more of Okabe and Ito's and two of Tol's, each default recipe has its own colour.
_COLOURS = (*markup.COLOURS, "#000000", "#999999", "#332288", "#882255")
_MARKERS = "osD^vP*X<>h"
_GRADE_COLOURS = {
    "safe": "#dcebfa",
    "marginal": "#fcedbd",
    "unsafe": "#f6b59a",
    "unknown": "#d9d4e3",
}


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    figure: Figure

    def encoded(self, file_format: str) -> bytes:
        data = io.BytesIO()
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            undated = {"Date": None} if file_format == "svg" else {}
            self.figure.savefig(
                data, format=str(file_format), dpi=PNG_DPI, metadata=undated, bbox_inches="tight"
            )
        return data.getvalue()


def draw_charts(
    scope: Scope,
    errors: LayerErrors,
    result: VerdictResult,
    table: VerdictTable,
    rolled: VerdictTable,
) -> list[Chart]:
    operands = scope.where.roles or [*role_names(RoleKind.OPERAND), "custom"]
    measured = (np.unique(own["operand"][own["tensors"] > 0]) for own in errors.rows.values())
    roles = {errors.operands[number].role for own in measured for number in own} & set(operands)
    with matplotlib.rc_context(STYLE):
        charts = [
            _matrix(result, rolled),
            *([_damage(table)] if np.any(result.verdicts.cells["damage"] > 0) else []),
            _by_layer(result, table, "sqnr_db", "sqnr", "Lowest SQNR, dB"),
            _by_layer(result, table, "underflow_pct", "underflow", "Most underflow, %"),
            _by_layer(result, table, "overflow_pct", "overflow", "Most overflow, %"),
        ]
        if roles:
            pooled = analysis.distribution.on(scope.filtered(roles=operands), by=["role"])
            charts.append(_magnitudes(pooled.rows))
    return charts


def _label(text: str) -> str:
    text = visible(layer_name(text))
    return text if len(text) <= 60 else f"…{text[-59:]}"


def _matrix(result: VerdictResult, table: VerdictTable) -> Chart:
    shown = dict(table.worst(MATRIX_ROWS))
    levels = np.full((len(shown), len(table.recipes)), np.nan)
    figure = Figure((0.95 * len(table.recipes), 0.19 * len(shown)))
    axes = figure.add_axes((0, 0, 1, 1))
    for y, row in enumerate(shown.values()):
        for x, recipe in enumerate(table.recipes):
            if verdict := row.get(recipe):
                levels[y, x] = GRADES.index(verdict.verdict)
                text = f"{SIGNS[verdict.verdict]} {verdict.figure}"
                axes.text(x + 0.5, y + 0.55, text, ha="center", va="center", fontsize=7)
    colours = ListedColormap([_GRADE_COLOURS[grade] for grade in GRADES])
    axes.pcolormesh(levels, cmap=colours, vmin=0, vmax=3, edgecolors="white", linewidth=0.5)
    slant: dict[str, Any] = {"rotation": 30, "ha": "left"}
    slant = slant if max(map(len, table.recipes)) > 12 else {}
    axes.xaxis.tick_top()
    axes.set_xticks(np.arange(levels.shape[1]) + 0.5, list(map(_label, table.recipes)), **slant)
    axes.set_yticks(np.arange(len(shown)) + 0.5, list(map(_label, shown)))
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    which = "the layers" if len(shown) == len(table) else f"the {len(shown)} worst rows"
    if result.non_finite:
        axes.set_xlabel(
            f"The run met NaN or inf on step {result.non_finite.step}.", color="#b84000"
        )
    legend = ", ".join(f"{sign} {grade}" for grade, sign in SIGNS.items())
    return Chart(
        "verdicts", f"Verdicts of {which}, with repeated blocks rolled up: {legend}.", figure
    )


def _by_layer(
    result: VerdictResult, table: VerdictTable, field: str, name: str, unit: str
) -> Chart:
    figure, axes = _plot()
    # A 16-bit format's SQNR would squeeze all the others into a line.
    limits = getattr(result.thresholds, field)
    top = max(SQNR_SHOWN, limits[0] + 10 if limits else 0) if name == "sqnr" else math.inf
    _mark_layers(axes, table, lambda cells: np.minimum(cells[field], top))
    for limit, style, grade in zip(limits or (), (":", "--"), GRADES[1:], strict=False):
        axes.axhline(limit, color="#777777", linewidth=0.8, linestyle=style, label=grade)
    if name != "sqnr":
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.4)
        ticks = [0, 0.01, 0.1, 1, 10, 100]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_ylim(-0.002, 150)
    _label_sides(axes, unit)
    capped = f" Any over {top:g} is drawn at {top:g}." if name == "sqnr" else ""
    broken = " NaN and inf are not shown." * (Cause.NON_FINITE in result.verdicts.cells["cause"])
    return Chart(name, f"{unit}, of any one tensor of each layer.{capped}{broken}", figure)


def _damage(table: VerdictTable) -> Chart:
    figure, axes = _plot()
    _mark_layers(
        axes,
        table,
        lambda cells: 100 * np.sqrt(np.where(cells["damage"], cells["damage"], math.nan)),
    )
    has_marks = any(np.isfinite(line.get_ydata()).any() for line in axes.lines)
    _label_sides(axes, "Gradient error, %", logarithmic=has_marks)
    estimated = table.verdicts.cells["estimated"].any()
    caption = (
        f"{'Estimated' if estimated else 'Predicted'} gradient error from rounding each layer "
        "alone. Errors of zero and inf are not shown."
    )
    return Chart("damage", caption, figure)


def _mark_layers(
    axes: Axes, table: VerdictTable, figures_of: Callable[[np.ndarray], np.ndarray]
) -> None:
    # An SVG file takes 100 bytes a mark, so many marks become a picture within it.
    style: dict[str, Any] = {
        "linestyle": "",
        "fillstyle": "none",
        "rasterized": len(table) > VECTOR_LAYERS,
    }
    style["markersize"] = 1.5 if len(table) > VECTOR_LAYERS else 4
    for index, recipe in enumerate(table.recipes):
        rows, cells = table.column(recipe)
        # The worst figure of a layer that was not seen in full is not known, so none is drawn.
        known = cells["complete"] | (cells["grade"] == GRADES.index("unsafe"))
        label = _label(recipe) + f" ({np.sum(~known)} unknown)" * (not known.all())
        axes.plot(rows[known], figures_of(cells[known]), label=label, **style | _look(index))
    if len(table) <= NAMED_LAYERS:
        axes.set_xticks(range(len(table)), list(map(_label, table.names)), rotation=90, fontsize=6)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_xlabel("Layer, counted in the order of the table")


def _magnitudes(rows: Sequence[Distribution]) -> Chart:
    figure, axes = _plot()
    rows = [row for row in rows if row.histogram.counts and row.rank is None]
    for index, row in enumerate(rows):
        counts = np.array(row.histogram.counts, float)
        shares = np.where(counts > 0, 100 * counts / counts.sum(), np.nan)
        x = np.log2(row.histogram.edges[:-1]) + 0.5
        axes.plot(
            x, shares, linewidth=1, markersize=2.5, label=_label(str(row.role)), **_look(index)
        )
    axes.set_xlabel("log2 of magnitude")
    _label_sides(axes, "Share of non-zero values, %", logarithmic=bool(rows))
    return Chart("magnitudes", "Magnitudes of each role, over all layers and steps.", figure)


def _plot() -> tuple[Figure, Axes]:
    figure = Figure((8, 3))
    axes = figure.add_subplot()
    axes.grid(axis="y", color="#e6e6e6", linewidth=0.5)
    return figure, axes


def _label_sides(axes: Axes, unit: str, logarithmic: bool = False) -> None:
    """Put the unit and the scale on the left, and any legend on the right."""
    axes.set_ylabel(unit)
    if logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _look(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
