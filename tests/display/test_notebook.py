"""DataFrames of results, and what IPython's own formatters make of them."""

import dataclasses
import math
import os
import sys
from html.parser import HTMLParser
from unittest import mock

import pyarrow as pa
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from traitlets.config import Config

import numscope
from numscope import analysis, capture
from numscope.analysis.registry import ANALYSES
from numscope.display import markup
from numscope.errors import InputError, NumscopeError
from tests.analysis.cost.configs import LLAMA_1B
from tests.capture.loops import inputs, train_mlp

NAME = '<img src=x onerror="alert(1)">&$a$'
TAGS = {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
TAGS |= {"svg", "text", "rect", "path", "polyline"}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """Gives what a notebook saves of a value."""
    config, main = Config({"HistoryManager": {"enabled": False}}), sys.modules["__main__"]
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path_factory.mktemp("i")))
    sys.modules["__main__"] = main
    yield lambda value: shell.display_formatter.format(value)[0]
    InteractiveShell.clear_instance()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
    model.add_module(NAME, nn.Linear(32, 32))
    model.add_module("head", nn.Linear(32, 4))
    with capture.attach(model, folder, NAME, recipes=["mxfp8", "mxfp4"], every=6, raw=True):
        train_mlp(model, 13)
    for rank in "01":
        with (
            mock.patch.dict(os.environ, RANK=rank, WORLD_SIZE="2"),
            capture.attach(model, folder, "ranks", recipes=[]),
        ):
            train_mlp(model, 1)
    for run in ("one", "other"):
        with capture.trace(model, store=folder, run=run):
            model(inputs(0))
        model[0].weight.data *= 2
    return numscope.open(folder)


OTHERS = {
    "check": lambda store: analysis.check(store, NAME),
    "health": lambda store: analysis.health(store, NAME),
    "plan": lambda store: analysis.plan(store, NAME, recipes=["mxfp8", "mxfp4"], low_share=0.5),
    "diff": lambda store: analysis.diff(store, "one", "other"),
    "odd-rank": lambda store: analysis.odd_rank(store, "ranks"),
    "cost": lambda _: analysis.estimate_cost(LLAMA_1B, gpus=1),
    "layouts": lambda _: analysis.search_layouts(LLAMA_1B, gpus=1, global_batch=1),
    "compare": lambda store: analysis.compare(
        store, NAME, other_step=6, where=analysis.Filter(steps=0)
    ),
}
WITHOUT_PLOTS = {"health", "layouts", "outliers", "odd-rank", "real-scales", "optimizer"}


@pytest.mark.parametrize("name", sorted({*ANALYSES, *OTHERS}))
def test_every_result_is_a_frame_and_shows_as_plain_html(name, store, shown):
    result = OTHERS[name](store) if name in OTHERS else ANALYSES[name].function(store, NAME)
    assert len(result.to_pandas().columns) >= 4
    saved = shown(result)
    assert saved["text/html"] == result._repr_html_()
    page = Page(saved["text/html"])
    assert set(page.tags) <= TAGS
    assert not page.values("src") + page.values("href") + page.values("onerror")
    assert name in WITHOUT_PLOTS or "svg" in page.tags


def test_a_frame_holds_the_results_own_values(store):
    result = analysis.verdicts(store, NAME)
    frame = result.to_pandas()
    assert frame[["module", "recipe", "damage"]].to_numpy().tolist() == [
        [own.module, own.recipe, own.damage] for own in result.verdicts
    ]
    errors = result.to_pandas("recipes").set_index("recipe")["gradient_error"].to_dict()
    assert errors == {whole.recipe: whole.gradient_error for whole in result.recipes}
    with pytest.raises(InputError, match=r"no list 'rows' here\. The lists: recipes, "):
        result.to_pandas("rows")
    scaling = analysis.scaling(store, NAME)
    assert scaling.to_pandas()["best.sqnr_db"].tolist() == [r.best.sqnr_db for r in scaling.rows]
    empty = dataclasses.replace(scaling, rows=())
    assert list(empty.to_pandas().columns) == list(scaling.to_pandas().columns)


def test_ids_beside_gaps_stay_whole_numbers(store):
    result = analysis.verdicts(store, NAME)
    rows = tuple(dataclasses.replace(result.verdicts[0], tensor_id=n) for n in (2**53 + 1, None))
    ids = dataclasses.replace(result, verdicts=rows).to_pandas()["tensor_id"]
    assert ids[0] == 2**53 + 1
    assert ids.isna().tolist() == [False, True]


def test_verdicts_open_with_the_answer_and_plot_each_recipes_error(store, shown):
    result = analysis.verdicts(store, NAME)
    page = Page(shown(result)["text/html"])
    assert page.texts[0] == result.summary
    assert NAME in page.texts
    low, high = (whole.gradient_error for whole in result.recipes)
    longer, shorter = map(float, page.values("width")[1:3])
    assert shorter / longer == pytest.approx(low / high, abs=0.001)


def test_a_diagnosis_is_shown_with_its_remedy_and_its_plot(tmp_path, shown):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    nn.init.constant_(model[0].bias, -100)
    with capture.attach(model, tmp_path, recipes=[], every=2):
        train_mlp(model, 13)
    health = analysis.health(numscope.open(tmp_path))
    page = Page(shown(health)["text/html"])
    assert health.to_pandas()["kind"][0] == health.diagnoses[0].kind == "dead_layer"
    assert analysis.to_pandas(health.diagnoses).equals(health.to_pandas())
    assert health.diagnoses[0].remedy[:200] in " ".join(page.texts[1:])
    assert page.tags.count("polyline") == len(health.diagnoses)


def test_a_huge_result_saves_little_and_says_what_is_left_out(store, shown):
    result = analysis.overflow(store, NAME)
    row = dataclasses.replace(result.rows[0], module="x" * 1000)
    saved = shown(dataclasses.replace(result, rows=(row,) * 5000, notes=("y" * 10_000,) * 100))
    assert sum(map(len, saved.values())) < 50_000
    assert "Rows: the first 20 of 5,000 rows" in saved["text/html"]


def test_a_long_curve_keeps_its_spike_and_names_what_is_not_drawn():
    values = [1.0] * 10_000
    values[7777], values[5] = 9.0, math.nan
    page = Page(markup.lines("Loss", "step", [("a", range(10_000), values)]))
    heights = [float(point.split(",")[1]) for point in page.values("points")[0].split()]
    assert len(heights) < 250
    assert heights.count(min(heights)) == 1
    assert page.texts[0] == "Loss (NaN and inf are not drawn)"


def test_rows_of_sql_are_a_frame_and_a_table(shown, store):
    rows = store.sql("select module, module, step from tensors where run = ? order by all", [NAME])
    assert analysis.to_pandas(rows)["step"].tolist() == rows["step"].to_pylist()
    page = Page(shown(rows)["text/html"])
    assert (page.tags.count("th"), page.tags.count("td")) == (3, 60)
    assert NAME in Page(shown(store.sql("select ? as name", [NAME]))["text/html"]).texts
    assert "text/html" not in shown(pa.table({"theirs": [1]}))


def test_without_pandas_the_error_says_what_to_install(store, shown, monkeypatch):
    result, rows = analysis.health(store, NAME), store.sql("select 1")
    monkeypatch.setitem(sys.modules, "pandas", None)
    for convert in (result.to_pandas, lambda: analysis.to_pandas(rows)):
        with pytest.raises(NumscopeError, match="pip install pandas"):
            convert()
    assert "text/html" in shown(result)
