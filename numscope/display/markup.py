"""HTML of a bounded size, with no script and no link. All text that goes in stays text."""

import heapq
import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

from numscope.display.frames import Columns
from numscope.display.text import visible

MAX_ROWS, MAX_COLUMNS, MAX_BARS, MAX_LINES, MAX_POINTS = 20, 32, 12, 6, 100
MAX_CELL, MAX_SENTENCES = 300, 1500

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _LINE = 720, 18
# A line's name, and its x and y values.
Line = tuple[str, Sequence[float], Sequence[float | None]]


def text(value: Any, most: int = MAX_CELL) -> str:
    if isinstance(value, tuple | list):
        is_short = len(value) <= 4 and all(isinstance(x, str | int | float) for x in value)
        value = ", ".join(map(number, value)) if is_short else f"{len(value):,} items"
    shown = number(value)
    return html.escape(visible(shown if len(shown) <= most else f"{shown[: most - 1]}…"))


def number(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def paragraph(words: str, style: str = "") -> str:
    return f'<p style="max-width:{_WIDTH}px;{style}">{text(words, MAX_SENTENCES)}</p>'


def page(parts: Iterable[str]) -> str:
    # Without these classes, a notebook takes text between two dollar signs for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def table(title: str, found: Columns, rows: int) -> str:
    """Show the first rows of a table that has `rows` in all."""
    names = list(found)[:MAX_COLUMNS]
    if rows > MAX_ROWS:
        title += f": the first {MAX_ROWS} of {rows:,} rows"
    if len(found) > MAX_COLUMNS:
        title += f" ({MAX_COLUMNS} of {len(found):,} columns)"

    def cell(value: Any) -> str:
        is_long = isinstance(value, str) and len(value) > 60
        return f"<td{' style=min-width:32em;text-align:left' * is_long}>{text(value)}</td>"

    head = "".join(f"<th>{text(name)}</th>" for name in names)
    body = "".join(
        f"<tr>{''.join(map(cell, row))}</tr>"
        for row in zip(*(found[name][:MAX_ROWS] for name in names), strict=True)
    )
    return (
        f'{_heading(title)}<div style="overflow-x:auto"><table style="table-layout:auto">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def bars(title: str, items: Iterable[tuple[str, float | None]], lowest: bool = False) -> str:
    """Plot the largest values, or the lowest. NaN counts as the most extreme."""
    known = [(name, value) for name, value in items if value is not None]
    sign = 1 if lowest else -1
    shown = heapq.nsmallest(
        MAX_BARS, known, lambda item: -math.inf if math.isnan(item[1]) else sign * item[1]
    )
    if len(known) > len(shown):
        title += f": the {'lowest' if lowest else 'largest'} {len(shown)} of {len(known):,}"
    top, marks = max((x for _, x in shown if 0 < x < math.inf), default=1.0), []
    for row, (name, value) in enumerate(shown):
        y, length = row * _LINE, 320 * (1 if math.isnan(value) else min(1, max(0, value / top)))
        marks += [
            _label(324, y + 13, _tail(name), "end"),
            f'<rect x="330" y="{y + 2}" width="{length:.1f}" height="14" fill="{COLOURS[0]}"/>',
            _label(336 + length, y + 13, value),
        ]
    return _svg(title, len(shown) * _LINE, marks) if shown else ""


def lines(title: str, x_name: str, found: Sequence[Line], limit: float | None = None) -> str:
    """Plot the first lines. Values that are not finite are left out, and the title says so."""
    if len(found) > MAX_LINES:
        title += f": the first {MAX_LINES} of {len(found):,}"
    curves = {}
    for index, (name, xs, ys) in enumerate(found[:MAX_LINES]):
        points = [(x, y) for x, y in zip(xs, ys, strict=False) if y is not None]
        if finite := [point for point in points if all(map(math.isfinite, point))]:
            curves[COLOURS[index], name] = _thinned(finite)
        if len(finite) < len(points) and "NaN" not in title:
            title += " (NaN and inf are not drawn)"
    if not curves:
        return ""
    all_x, all_y = zip(*(point for points in curves.values() for point in points), strict=True)
    all_y += (limit,) if limit is not None and math.isfinite(limit) else ()
    (left, right), (low, high) = ((min(own), max(own)) for own in (all_x, all_y))

    def place(x: float, y: float) -> str:
        across, up = (x - left) / (right - left or 1), (y - low) / (high - low or 1)
        return f"{70 + 340 * across:.1f},{150 - 140 * up:.1f}"

    marks = ['<path d="M70,10V150H410" fill="none" stroke="#999"/>']
    marks += [_label(64, 14, high, "end"), _label(64, 154, low, "end"), _label(70, 166, left)]
    marks += [_label(240, 166, x_name, "middle"), _label(410, 166, right, "end")]
    if limit is not None and math.isfinite(limit):
        ends = f"{place(left, limit)}H410"
        marks.append(f'<path d="M{ends}" stroke="#999" stroke-dasharray="4"/>')
    for row, ((colour, name), points) in enumerate(curves.items()):
        # A line begins with a dot, so that one point shows too.
        path = " ".join(place(*point) for point in (points[0], *points))
        style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"'
        marks.append(f'<polyline points="{path}" {style}/>')
        marks.append(_label(420, 14 + row * _LINE, _tail(name), fill=colour))
    return _svg(title, 172, marks)


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keep the lowest and the highest of each stretch, so that no spike is lost."""
    size, kept = -(-len(points) // MAX_POINTS), {0, len(points) - 1}
    for start in range(0, len(points), size):
        stretch = range(start, min(start + size, len(points)))
        kept |= {pick(stretch, key=lambda at: points[at][1]) for pick in (min, max)}
    return [points[at] for at in sorted(kept)]


def _tail(name: str) -> str:
    return name if len(name) <= 48 else f"…{name[-47:]}"


def _label(
    x: float, y: float, value: Any, anchor: str = "start", fill: str = "currentColor"
) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{fill}">{text(value)}</text>'


def _heading(title: str) -> str:
    return paragraph(title, "font-weight:bold;margin:1em 0 0.3em")


def _svg(title: str, height: int, marks: list[str]) -> str:
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    about = f'role="img" aria-label="{text(title)}" font-size="11" style="max-width:100%"'
    return f"{_heading(title)}<svg {size} {about}>{''.join(marks)}</svg>"
