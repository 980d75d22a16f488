"""Gathers a report's contents, and fills the templates with them."""

import base64
import collections
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

import numscope
from numscope import analysis
from numscope.analysis.engine.non_finite import first_reported
from numscope.analysis.engine.schemes import Recipes
from numscope.analysis.engine.scope import Scope
from numscope.analysis.precision.overflow import errors_by_layer
from numscope.analysis.precision.verdicts import GRADES, VerdictResult, judge, lowest, severity
from numscope.errors import InputError
from numscope.reports import charts
from numscope.store.read.store import Store

REASONS_SHOWN = 10
_TEMPLATES = {".html": "report.html.jinja", ".htm": "report.html.jinja", ".md": "report.md.jinja"}


def report_files(
    store: Store,
    documents: Sequence[Path],
    figures: Path | None,
    figure_format: str,
    thresholds: analysis.Thresholds,
    where: analysis.Filter,
    run: str | None = None,
    recipes: Recipes = None,
    exact: bool = False,
) -> tuple[VerdictResult, dict[Path, bytes]]:
    """The verdicts, and the bytes of each file to write."""
    for path in documents:
        if path.suffix.lower() not in _TEMPLATES:
            raise InputError(f"A report is .html or .md, not {path.name!r}. Rename it.")
    scope = Scope(store, run, where)
    errors, first = errors_by_layer(scope, recipes, exact), first_reported(store, scope.run, where)
    result = judge(scope.run, errors, scope.completeness, first, thresholds)
    if not result.verdicts:
        problem = (
            f"Run {result.run!r} has no recipe errors to report. Capture a step first, or name "
            "recipes with --recipes."
        )
        raise InputError(" ".join([problem, *scope.completeness.doubts]))
    drawn = charts.of_run(store, where, errors, result)
    contents = _contents(result) | {"where": str(where), "version": numscope.__version__}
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
    return result, files


def _contents(result: VerdictResult) -> dict[str, Any]:
    layers: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for verdict in result.verdicts:
        layers[verdict.module][verdict.recipe] = verdict
    recipes = []
    for name in result.recipes:
        own = [row[name] for row in layers.values() if name in row]
        troubled = [verdict for verdict in own if verdict.verdict != "safe"]
        troubled.sort(key=severity, reverse=True)
        sqnr = lowest(verdict.sqnr_db for verdict in own)
        recipes.append(
            {
                "name": name,
                "counts": [result.counts[name][grade] for grade in GRADES],
                # What was not seen may be lower.
                "lowest": None if math.isnan(sqnr) or result.counts[name]["unknown"] else sqnr,
                "worst": troubled[:REASONS_SHOWN],
                "more": max(0, len(troubled) - REASONS_SHOWN),
            }
        )
    return {"result": result, "layers": layers, "recipes": recipes, "signs": charts.SIGNS}


def _template(suffix: str) -> jinja2.Template:
    is_markdown = suffix == ".md"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=not is_markdown,
        finalize=_markdown_text if is_markdown else charts.printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["layer"] = charts.layer_name
    return environment.get_template(_TEMPLATES[suffix])


def _markdown_text(value: Any) -> Any:
    """Everything that a template fills in is text. Links are marked safe."""
    if hasattr(value, "__html__"):
        return value
    # An underscore within a word means nothing. GitHub makes links of URLs and addresses.
    markup = (
        r"[\\`*\[\]<>|&~$#@]|(?<![a-z0-9])_|_(?![a-z0-9])|:(?=//)|(?<=www)\.|^[-+]|(?<=^\d)[.)]"
    )
    return re.sub(markup, r"\\\g<0>", charts.printable(str(value)))
