"""Gathers a report's contents, and fills the templates with them."""

import base64
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

import numscope
from numscope import analysis
from numscope.analysis.engine import Scope, public_analysis
from numscope.analysis.engine.schemes import Recipes
from numscope.analysis.precision import verdict_table
from numscope.analysis.precision.grading.results import VerdictResult, gain_text, layer_name
from numscope.analysis.precision.overflow import Exact
from numscope.analysis.precision.verdicts import RolledUp, judge, measure, roll_up_result
from numscope.display.glossary import meaning
from numscope.display.text import visible
from numscope.errors import InputError
from numscope.reports import charts

REASONS_SHOWN = 10
# The most rows of a table of layers. No browser or reader copes with a row for each expert.
MAX_ROWS = 1000
_TEMPLATES = {".html": "report.html.jinja", ".htm": "report.html.jinja", ".md": "report.md.jinja"}


@public_analysis
def report_files(
    scope: Scope,
    *,
    documents: Sequence[Path],
    figures: Path | None,
    figure_format: str,
    thresholds: analysis.Thresholds,
    recipes: Recipes = None,
    exact: Exact = False,
    rolled_up: RolledUp = False,
) -> tuple[VerdictResult, dict[Path, bytes]]:
    """Work out the verdicts, and the bytes of each file to write."""
    for path in documents:
        if path.suffix.lower() not in _TEMPLATES:
            raise InputError(f"A report is .html or .md, not {path.name!r}. Rename it.")
    errors = measure(scope, recipes, exact)
    result = judge(scope, errors, thresholds)
    if not result.verdicts:
        problem = (
            f"Run {result.run!r} has no recipe errors to report. Capture a step first, or name "
            "recipes with --recipes."
        )
        raise InputError(" ".join([problem, *scope.completeness.doubts]))
    table = verdict_table.VerdictTable.of(result)
    rolled = table.rolled_up()
    drawn = charts.draw_charts(scope, errors, result, table, rolled)
    contents: dict[str, Any] = {"result": result, "table": table}
    contents |= {"layer_tables": _layer_tables(table, rolled)}
    contents |= {"where": str(scope.where), "legend": verdict_table.legend(result)}
    contents |= {
        "headings": verdict_table.RECIPE_HEADINGS,
        "why": verdict_table.explanations(result.recipes),
    }
    contents |= {"reasons_shown": REASONS_SHOWN, "version": numscope.__version__}
    contents |= {"meanings": {term: meaning(term) for term in ("SQNR", "gain")}}
    files: dict[Path, bytes] = {}

    def saved(folder: Path) -> list[Path]:
        paths = [folder / f"{chart.name}.{figure_format}" for chart in drawn]
        for chart, path in zip(drawn, paths, strict=True):
            files[path] = files.get(path) or chart.encoded(figure_format)
        return paths

    if figures:
        saved(figures)
    for path in documents:
        if path.suffix.lower() == ".md":
            paths = saved(figures or path.with_name(f"{path.stem}-figures"))
            links = [quote(Path(os.path.relpath(own, path.parent)).as_posix()) for own in paths]
        else:
            # As images, which can run no script and share no id.
            encoded = (base64.b64encode(chart.encoded("svg")).decode() for chart in drawn)
            links = [f"data:image/svg+xml;base64,{data}" for data in encoded]
        page = _template(path.suffix.lower())
        files[path] = page.render(contents, charts=zip(drawn, links, strict=True)).encode()
    return roll_up_result(result) if rolled_up else result, files


@dataclass(frozen=True)
class LayerTable:
    title: str
    rows: list[verdict_table.Row]
    # What is left out, if anything.
    note: str


def _layer_tables(
    table: verdict_table.VerdictTable, rolled: verdict_table.VerdictTable
) -> list[LayerTable]:
    """The table with blocks rolled up, and then finer ones, each with at most its worst rows."""
    tables = {"Layers": rolled}
    if len(table) > MAX_ROWS and len(rolled) < len(blocks := table.rolled_up(True)) < len(table):
        tables["Each block, with its experts rolled up"] = blocks
    if len(rolled) < len(table):
        tables["Every layer" if len(table) <= MAX_ROWS else "The worst layers"] = table
    found = []
    for title, own in tables.items():
        most = MAX_ROWS // 10 if title == "The worst layers" else MAX_ROWS
        note = f"These are the worst {most:,} of {len(own):,} rows. " * (len(own) > most)
        note += "The dashboard and numscope report --all-layers have them all." * bool(note)
        found.append(LayerTable(title, own.worst(most), note))
    return found


def _template(suffix: str) -> jinja2.Template:
    is_markdown = suffix == ".md"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=not is_markdown,
        finalize=_markdown_text if is_markdown else _visible_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "layer": layer_name,
        "gain": gain_text,
        "cell": verdict_table.cell_text,
        "cells": verdict_table.recipe_cells,
        "troubled": verdict_table.troubled_groups,
        "printable": _visible_text,
    }
    return environment.get_template(_TEMPLATES[suffix])


def _visible_text(value: Any) -> Any:
    return visible(value) if type(value) is str else value


def _markdown_text(value: Any) -> Any:
    """Escape whatever a template fills in, unless it is marked safe, as links are."""
    if hasattr(value, "__html__"):
        return value
    # An underscore within a word means nothing. GitHub makes links of URLs and addresses.
    markup = (
        r"[\\`*\[\]<>|&~$#@]|(?<![a-z0-9])_|_(?![a-z0-9])|:(?=//)|(?<=www)\.|^[-+]|"
        r"(?<=^\d)[.)](?!\d)"
    )
    return re.sub(markup, r"\\\g<0>", visible(str(value)))
