"""Each view in a real browser. What it shows is held to SQL on the same store.

It also gathers the tests in `browser/`. A test worker takes a whole file, so they all share one
store, server and browser.
"""

import csv
import http.server
import io
import math
import os
import shutil
import threading

import httpx
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright
from torch import nn

import numscope
from numscope import analysis, capture
from tests.analysis.planning.scored import write_scores
from tests.api.clients import served
from tests.capture.loops import mlp
from tests.records import rows
from tests.traced import FAULTY, fill_traces
from tests.web.browser.contents import *  # noqa: F403
from tests.web.browser.controls import *  # noqa: F403
from tests.web.browser.downloads import *  # noqa: F403
from tests.web.browser.layout import *  # noqa: F403
from tests.web.browser.live import *  # noqa: F403
from tests.web.browser.words import check_words
from tests.web.driver import Dashboard, one, roughly, shown
from tests.web.runs import BAD_STEP, HOSTILE, fill, fit
from tests.web.unknowns import ODD, fill_unknowns

# The first has no window to draw, and so takes a third less time.
PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser"
CHROMIUM = next(filter(None, map(shutil.which, PROGRAMS)), None)
# Without these, Chromium draws each frame on an emulated GPU.
WITHOUT_GPU = ["--disable-gpu", "--disable-software-rasterizer"]
VIEWS = [
    "Verdicts",
    "Tensor",
    "Formats",
    "Timeline",
    "Outliers",
    "Compare",
    "Health",
    "Plan",
    "SQL",
]
DOWN = "model.layers.1.mlp.down_proj"

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"),
    reason="THE BROWSER TESTS WERE SKIPPED: they need chromium on PATH",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("a store, é")


@pytest.fixture(scope="module")
def store(folder):
    names = [f"layers.{block}.mlp.{name}_proj" for block in range(2) for name in ("up", "down")]
    # Only the second step has a head, so a plan from the first step alone differs.
    write_scores(folder, lambda step: names + ["lm_head"] * step, steps=(0, 1))
    fill_unknowns(folder)
    fill_traces(folder)
    with capture.attach(model := mlp(), folder, "steady", every=1, recipes=["fp8"]) as cap:
        fit(model, cap, range(5))
    fill(folder)
    return numscope.open(folder)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=WITHOUT_GPU)


@pytest.fixture(scope="module")
def tab(browser, store, folder):
    with served(folder) as url:
        yield Dashboard(browser, url)


@pytest.fixture
def board(tab):
    yield tab
    problems, tab.problems[:] = list(tab.problems), []
    assert problems == []


def test_the_answer_comes_first_and_each_cell_leads_to_its_tensor(board, store):
    assert board.first_state == {"run": "llama"}
    board.open("verdicts")
    check_words(board)
    result = analysis.verdicts(store, "llama")
    assert board.text("summary").split() == result.summary.split()
    assert "not proof that training converges" in board.text("caveat")
    errors = [shown(row[2]) for row in board.table("recipes")]
    assert errors == pytest.approx([100 * own.gradient_error for own in result.recipes], rel=0.05)
    assert result.answer.next_steps[-1].command in board.text("next-steps")
    assert board.table("matrix")[0][0] == "model.layers.{0-1}.self_attn.q_proj"

    board.choose("Rows", "layers")
    matrix = {row[0]: row[1:] for row in board.table("matrix")}
    assert len(matrix) == 2 * 7 + 1
    assert list(matrix)[-1] == "lm_head"
    [down] = [v for v in result.verdicts if (v.module, v.recipe) == (DOWN, "fp8")]
    assert shown(matrix[DOWN][0]) == pytest.approx(100 * down.damage**0.5, rel=0.05)
    query = "select role, step, tensor_id from tensors where module = ? and tensor_id = ?"
    role, step, tensor_id = one(store, query, DOWN, down.tensor_id)

    board.page.locator(f'[data-focus="{DOWN} mxfp8"]').focus()
    board.page.keyboard.press("ArrowLeft")
    assert f"{DOWN} in fp8. an estimated gradient error of" in board.text("reason")
    board.page.keyboard.press("Enter")
    board.settle()
    assert board.text("subject") == f"{DOWN} · {role} · step {step}"
    assert board.state["tensor"] == str(tensor_id)
    board.page.go_back()
    expect(board.page.locator("#matrix")).to_be_visible()


def test_one_click_says_which_layers_cannot_take_mxfp4_and_why(board, store):
    board.open("verdicts", "unscored")
    assert "without scores" in board.text("summary")
    assert board.text("why").startswith("fp8, mxfp8, mxfp4. It has no scores")
    board.type('[aria-label="SQNR under: unsafe"]', "17")
    assert board.state["sqnr_db"] == "17,17"
    board.click("mxfp4")
    query = """select module from format_errors where run = 'unscored' and recipe = 'mxfp4'
        group by module having min(sqnr_db) < 17 order by min(sqnr_db)"""
    unsafe = [module for (module,) in rows(store, query)]
    assert 0 < len(unsafe) < 17
    assert board.text("answer").startswith("mxfp4 is unsafe as a whole.")
    assert f"{17 - len(unsafe)} safe, {len(unsafe)} unsafe" in board.text("answer")
    listed = board.table("matrix")[: len(unsafe)]
    assert [module for module, *_ in listed] == unsafe
    assert all("under 17" in why for *_, why in listed)


def test_the_filter_bar_narrows_a_view_and_outlives_it(board, store):
    board.open("verdicts", "unscored")
    board.page.keyboard.press("/")
    board.page.keyboard.type("1.mlp")
    expect(board.page.locator("#matrix tbody tr")).to_have_count(3)
    board.type("[name=steps]", "1")
    for name, value in {"roles": "input", "micro_batches": "1"}.items():
        board.page.locator(f"[name={name}]").select_option(value)
        board.settle()
    query = """select sqnr_db from format_errors where run = 'unscored' and module = ? and step = 1
        and role = 'input' and micro_batch = 1 and recipe = 'fp8'"""
    assert board.table("matrix")[-1][1] == f"? {one(store, query, DOWN)[0]:.1f} dB@1"
    board.click("Timeline")
    assert board.traces("timeline")[0]["y"][-1] == DOWN
    board.click("Clear")
    assert len(board.traces("timeline")[0]["y"]) == 17
    assert board.page.locator("[name=modules]").input_value() == ""


def test_the_tensor_view_counts_values_and_finds_the_scale(board, store):
    query = """select tensor_id, numel, zeros, amax from tensors where run = 'llama' and step = 1
        and module = 'model.layers.0.self_attn' and role = 'probs' and micro_batch = 0"""
    tensor_id, numel, zeros, amax = one(store, query)
    board.open("tensor", tensor=tensor_id, recipe="fp8")
    check_words(board)
    bars, *bands = board.traces("histogram")
    assert sum(bars["y"]) == numel - zeros
    assert shown(board.tile("Zeros")) == zeros
    assert board.tile("NaNs") == "0"
    assert board.tile("Infs") == "0"
    assert shown(board.tile("Largest magnitude")) == roughly(amax)
    starts = {band["name"]: band["base"][band["y"].index("fp8")] for band in bands}
    assert starts["overflow"] == pytest.approx(math.log2(amax), abs=1e-6)
    # That edge lies left of all the values and off the figure, so only its label has it.
    [label] = (b["customdata"][b["y"].index("fp8")] for b in bands if b["name"] == "normal")
    assert shown(label.split()[1]) == roughly(amax / 448 * 2**-6)
    data = board.page.request.get(f"{board.url}api/views/tensor?run=llama&tensor={tensor_id}")
    [edge] = (own["normal_from"] for own in data.json()["view"]["ranges"] if own["recipe"] == "fp8")
    assert math.log2(edge) == pytest.approx(math.log2(amax / 448 * 2**-6))
    assert len(board.traces("history")[0]["z"][0]) == 3
    query = "select sqnr_db from format_errors where tensor_id = ? and recipe = 'fp8'"
    assert board.table("errors")[0][:3] == [
        "fp8",
        "any",
        f"{one(store, query, tensor_id)[0]:.1f} dB",
    ]

    [sweep] = analysis.scaling(store, where=analysis.Filter(tensor_ids=tensor_id)).rows
    power = str(sweep.best.exponent).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    assert board.text("best-scale").startswith(f"In e4m3, divide it by 2{power} ")
    board.page.get_by_label("Exponent of the scale").press("Home")
    clipped = sweep.points[0]
    assert board.state["scale"] == str(clipped.exponent)
    assert shown(board.tile("Overflow")) == pytest.approx(clipped.overflow_pct, abs=0.051)
    assert board.traces("histogram")[-1]["base"][0] == pytest.approx(
        math.log2(448) + clipped.exponent
    )

    board.click("value")
    board.click("Later ›")  # noqa: RUF001
    board.choose("Module", "model.layers.1.self_attn")
    assert board.text("subject") == "model.layers.1.self_attn · value · step 2"
    board.type("[name=steps]", "0")
    assert board.text("subject") == "model.layers.1.self_attn · value · step 0"


def test_formats_give_sqnr_against_bits_the_parts_of_the_error_and_gain(board, store):
    board.open("formats")
    check_words(board)
    query = """select -10 * log10(avg(noise)), 100 * avg(lost) / avg(noise), avg(change) from (
        select sum(error_energy) / sum(signal_energy) as noise,
            sum(underflow_energy) / sum(signal_energy) as lost,
            sum(bias_energy) / sum(signal_energy) as change
        from merged_format_errors where run = 'llama' and recipe = 'mxfp4' and gemm = ?
        group by module, role)"""
    for gemm in ("fprop", "dgrad", "wgrad"):
        sqnr, underflow, change = one(store, query, gemm)
        points = board.traces(f"quality-{gemm}")[1]
        assert (points["x"], points["y"][2]) == ([8, 8.25, 4.25], pytest.approx(sqnr))
        parts = {trace["name"]: trace["x"][2] for trace in board.traces(f"split-{gemm}")}
        assert (parts["underflow"], sum(parts.values())) == pytest.approx((underflow, 100))
        [row] = (own for own in board.table("standings") if own[:2] == [gemm, "mxfp4"])
        assert row[2:4] == ["4.25", f"{sqnr:.1f} dB"]
        [bars] = board.traces(f"gain-{gemm}")
        assert (bars["y"][2], bars["x"][2]) == ("mxfp4", pytest.approx(100 * change, rel=1e-4))
        assert row[-1].startswith(f"{1 + change:.4f}: shrinks values by")


def test_the_timeline_shows_the_worst_of_a_metric_and_a_cell_opens_its_tensor(board, store):
    board.open("timeline")
    board.choose("Metric", "sqnr_db")
    cells, loss, *_ = board.traces("timeline")
    query = """select min(sqnr_db), arg_min(tensor_id, sqnr_db) from format_errors
        where run = 'llama' and recipe = 'mxfp4' and module = ? group by step order by step"""
    worst = rows(store, query, DOWN)
    at = cells["y"].index(DOWN)
    assert cells["z"][at] == pytest.approx([value for value, _ in worst], rel=1e-5)
    query = "select value from scalars where run = 'llama' and name = 'loss' order by step"
    assert (loss["x"], loss["y"]) == ([0.5, 1.5, 2.5], [value for (value,) in rows(store, query)])
    picture = board.page.locator("#figure-timeline .hm image")
    board.page.mouse.click(*board.point_at(picture, 0.5, (at + 0.5) / 17))
    expect(board.page.locator("#subject")).to_contain_text(DOWN)
    assert board.state["tensor"] == str(worst[1][1])


def test_the_first_page_says_where_the_first_nan_arose_and_its_alert_opens_it(board, store):
    query = "select message, step, module, role from first_nonfinite where run = 'diverged'"
    message, *place = one(store, query)
    assert place == [BAD_STEP, "2", "weight"]
    board.open("verdicts", "diverged")
    assert message in board.text("origin")
    board.click("Timeline")
    alert = board.page.locator("#figure-timeline .subplot.xy3 .point").first
    board.page.mouse.click(*board.point_at(alert))
    # That step was not captured, and the page must not pass another off as it.
    expect(board.page.locator("#subject")).to_have_text(f"2 · weight · step {BAD_STEP + 1}")
    assert f"not captured on step {BAD_STEP}" in board.text("alert")
    [nans] = one(store, "select nans from tensors where tensor_id = ?", int(board.state["tensor"]))
    assert shown(board.tile("NaNs")) == nans > 0
    assert board.traces("lead-up")[0]["x"] == [0, 1, 2, 3]

    board.open("verdicts", "unwatched")
    assert "watch=True" in board.text("origin")
    board.click("Open the tensor")
    assert board.text("subject") == f"2.weight · param · step {BAD_STEP}"
    assert shown(board.tile("Infs")) == 1


def test_a_nan_that_a_resume_has_left_behind_is_shown_only_with_its_attempt(board, store):
    board.open("verdicts", "resumed")
    assert board.text("origin").startswith("Attempt 0 met a NaN or inf, and was superseded.")
    assert "NaN" not in board.text("matrix")
    board.click("Show that attempt")
    assert board.text("origin").startswith(f"▲ First NaN or inf. Step {BAD_STEP}:")
    assert "NaN" in board.text("matrix")
    board.page.locator("[name=attempt]").select_option("1")
    board.settle()
    expect(board.page.locator("#origin")).to_have_count(0)


def test_outliers_by_channel_token_block_and_head(board, store):
    board.open("outliers", part="outliers")
    check_words(board)
    x = store.tensor(int(board.state["tensor"]))
    x = x.reshape(-1, x.shape[-1]).abs()
    for name, amax in {"channels": x.amax(0), "tokens": x.amax(1)}.items():
        index, largest, *_ = board.table(f"largest-{name}")[0]
        assert int(index) == amax.argmax()
        assert shown(largest) == roughly(amax.max().item())
    cells = board.traces("magnitudes")[0]["z"]
    assert max(map(max, cells)) == pytest.approx(x.max().log10().item(), abs=1e-5)
    query = (
        "select sqnr_db from format_errors where tensor_id = ? and recipe = 'mxfp4' and axis = -1"
    )
    [sqnr] = one(store, query, int(board.state["tensor"]))
    expect(board.page.locator("figure:has(#figure-blocks-0)")).to_contain_text(f"{sqnr:.1f} dB")

    board.click("Attention by head")
    check_words(board)
    query = """select tensor_id from tensors where run = 'llama' and role = 'query' and step = 2
        and micro_batch = 0 order by module"""
    for (tensor_id,), drawn in zip(rows(store, query), board.traces("heads")[0]["z"], strict=True):
        assert drawn == pytest.approx(
            store.tensor(tensor_id).abs().amax((0, 2, 3)).log10().tolist()
        )
    written = board.page.locator("#figure-heads .heatmap-label text").all_text_contents()
    cells = [10**value for row in board.traces("heads")[0]["z"] for value in row]
    assert sorted(map(shown, written)) == roughly(sorted(cells))


def test_experts_stand_side_by_side(board, store):
    board.open("outliers", "moe")
    assert "raw=" in board.text("view")
    board.click("Experts")
    name = "model.layers.1.mlp.experts.down_proj"
    board.choose("Layer in detail", name)
    query = """select sum(tokens)::bigint, max(amax) from tensors where run = 'moe'
        and role = 'input' and name = ? group by expert order by expert"""
    tokens, amax = zip(*rows(store, query, name), strict=True)
    assert board.traces("token-bars")[0]["y"] == list(tokens)
    assert board.traces("expert-bars")[0]["y"] == pytest.approx(amax, rel=1e-5)


def test_compare_overlays_a_micro_batch_or_a_run_and_gives_the_gaps_in_loss(board, store):
    board.open("compare")
    board.choose("Compare with", "micro_batch:1")
    assert "They first part at step 0, in the input of model.layers.0" in board.text("outcome")
    board.page.mouse.click(*board.point_at(board.page.locator("#figure-history .nsewdrag"), 0.9))
    expect(board.page.get_by_role("link", name="Open that step")).to_be_visible()
    board.settle()
    largest, rms, other_largest, *_ = board.traces("range-input")
    at, own = largest["x"].index(DOWN), "where run = 'llama' and step = 2 and module = ?"
    merged = one(store, f"select amax, rms from merged_tensors {own} and role = 'input'", DOWN)
    assert (largest["y"][at], rms["y"][at]) == pytest.approx(merged)
    query = f"select amax from tensors {own} and role = 'input' and micro_batch = 1"
    assert other_largest["y"][at] == one(store, query, DOWN)[0]

    board.open("compare", "none", other="run:mxfp4")
    assert board.traces("range-weight")[2]["name"] == "mxfp4, step 0"
    board.click("Loss curves")
    query = """select a.value - b.value from scalars a join scalars b using (step, name)
        where name = 'loss' and a.run = 'mxfp4' and b.run = 'none' order by step"""
    gaps = [gap for (gap,) in rows(store, query)]
    assert board.traces("gap")[0]["y"] == gaps
    run, plan, *_, final, _ = board.table("losses")[1]
    assert run == "mxfp4"
    assert plan == "mxfp4 in linear"
    assert shown(final) == roughly(gaps[-1])
    board.open("compare", "none", part="losses", curves="")
    check_words(board)


def test_compare_opens_on_the_step_and_the_layer_where_two_runs_part(board):
    board.open("compare", "steady", other="run:unwatched")
    check_words(board)
    assert f"at step {BAD_STEP}, in the weight of 2, where only one" in board.text("outcome")
    heat, *_, ring = board.traces("history")
    assert ring["x"] == [BAD_STEP + 0.5]
    assert [cell.split("<br>") for cell in heat["text"][ring["y"][0]][2:4]] == [
        ["2, forward", "step 2", "difference: <b>0</b>"],
        ["2, forward", "step 3", "difference: <b>∞</b>"],
    ]
    assert board.traces("range-weight")[0]["name"] == f"steady, step {BAD_STEP}"


def test_compare_shows_the_diff_of_two_traces(board, store):
    result = analysis.diff(store, "engine", "trainer")
    board.open("verdicts", "engine")
    board.click("Compare it")
    check_words(board)
    assert board.state["other"] == "run:trainer"
    assert board.text("outcome") == f"Different. {result.answer}"
    difference, tolerance, blamed, _ = board.traces("diff-modules")
    assert difference["y"] == [row.difference or None for row in result.modules]
    assert tolerance["y"] == [row.tolerance for row in result.modules]
    assert [result.modules[i].module for i, y in enumerate(blamed["y"]) if y] == [FAULTY]
    assert board.table("findings")[0][0] == FAULTY
    drawn = [y for sequence in board.traces("diff-tokens") for y in sequence["y"]]
    assert sorted(drawn) == sorted(token.difference for token in result.tokens)
    board.open("compare", "trainer")
    board.choose("Compare with", "double")
    assert board.text("outcome").startswith("Equal.")


def test_health_has_gradients_the_vocabulary_throughput_and_heartbeats(board, store):
    board.open("health")
    check_words(board)

    def values(query):
        return [value for (value,) in rows(store, f"{query} and run = 'llama' order by step")]

    norms = "select grad_norm from merged_gradients where level = "
    assert board.traces("scalar-grad_norm")[0]["y"] == values(f"{norms} 'model'")
    cells = board.traces("norms")[0]
    drawn = [10**z for z in cells["z"][cells["y"].index("block.1")]]
    assert drawn == pytest.approx(values(f"{norms} 'layer' and layer = 1"), rel=1e-5)
    zeros = values(
        "select 100 * zeros / numel from tensors where role = 'param_grad' and name like '%embed%'"
    )
    assert board.traces("zeros")[0]["z"][0] == pytest.approx(zeros, rel=1e-5)
    query = (
        "select grad_norm from vocabulary_gradients where run = 'llama' and step = 2 order by token"
    )
    drawn = board.traces("vocabulary-0")[0]["y"]
    assert drawn == pytest.approx([norm for (norm,) in rows(store, query)], rel=1e-5)
    speed = values("select value from scalars where name = 'tokens_per_second'")[-1]
    assert shown(board.tile("Tokens/s")) == roughly(speed)
    assert board.table("heartbeats")[0][:2] == ["0", "■ finished"]


def test_moving_along_the_curve_changes_the_layers_and_the_file(board, store):
    board.open("plan")
    check_words(board)
    curve = analysis.plan(store, "llama", recipes="mxfp8,mxfp4", low_share=0).curve
    line = board.traces("curve")[0]
    assert line["y"] == pytest.approx([100 * math.sqrt(point.damage) for point in curve])
    slider, counts = board.page.get_by_label("Point on the curve"), []
    for key in ("End", "Home", "ArrowRight", "PageUp"):
        slider.press(key)
        counts.append(int(shown(board.tile("GEMMs in mxfp4"))))
    assert counts[:3] == [45, 0, 1]

    plan = yaml.safe_load(board.save("Download the config"))
    low = {(m, g) for m, own in plan["layers"].items() for g, r in own.items() if r == "mxfp4"}
    marks = board.traces("layers")[-1]["text"]
    assert {tuple(text.partition(":")[0].split("<br>")) for text in marks} == low
    assert len(low) == counts[-1] > 1
    query = """select module, gemm, sum(tokens * in_features * out_features)::bigint
        from sensitivity where run = 'llama' and recipe = 'mxfp4' group by all"""
    flops = {(module, gemm): n for module, gemm, n in rows(store, query)}
    share = 100 * sum(flops[key] for key in low) / sum(flops.values())
    assert shown(board.tile("FLOPs in mxfp4")) == pytest.approx(share, abs=0.051)

    board.choose("Budget", "memory")
    assert board.tile("Modelled memory").endswith(" MB")


def test_sql_runs_its_examples_and_downloads_csv(board, store):
    board.open("sql", "diverged")
    board.choose("Examples", "Tensors with a NaN or an inf")
    expected = rows(store, board.page.locator("#editor").input_value())
    assert board.table("result") == [list(map(str, row)) for row in expected] != []
    board.page.locator("#result a").first.click()
    expect(board.page.locator("#subject")).to_contain_text(expected[0][4])
    assert board.state["run"] == "diverged"

    board.open("sql")
    board.page.locator("#editor").fill("select '=1+1' as text, 9007199254740993 as big, ")
    board.page.locator("#schema").get_by_role("button", name="kurtosis").first.click()
    board.page.keyboard.type(' is null as "#x" from tensors limit 1')
    board.page.keyboard.press("Control+Enter")
    board.settle()
    assert board.table("result") == [["=1+1", "9007199254740993", "false"]]
    saved = list(csv.reader(io.StringIO(board.save("Download CSV").decode())))
    assert saved == [["text", "big", "#x"], ["'=1+1", "9007199254740993", "false"]]


def test_figures_are_saved_in_either_theme_and_the_data_is_json(board):
    board.open("timeline", "steady")
    light = board.save("as SVG")
    board.click("Dark", "button")
    dark = board.save("as SVG")
    board.click("Light", "button")
    assert b"captured step" in light
    assert b"rgb(24, 28, 34)" in dark
    assert b"rgb(24, 28, 34)" not in light
    link = board.page.locator("#json").get_attribute("href")
    loss = board.page.request.get(board.url + link).json()["loss"]
    assert loss["values"] == board.traces("timeline")[1]["y"]


def test_names_stay_text_in_every_view(board):
    board.open("verdicts", HOSTILE)
    for view in VIEWS:
        board.click(view)
        assert board.page.title() == f"{view} · {HOSTILE} · numscope"
        assert board.page.locator("main img, main [role=alert]:not(:empty)").count() == 0
        if view == "Timeline":
            labels = board.page.locator("#figure-timeline .ytick text").all_text_contents()
            assert "…" + f"{HOSTILE}.0"[-37:] in labels
            board.point_at(board.page.locator("#figure-timeline .hm image"), 0.2, 0.2)
            assert f"{HOSTILE}.0" in board.page.locator(".hovertext").text_content()
    board.click("Run", "button")
    assert board.table("result")[0][0].startswith(HOSTILE)


def test_errors_say_what_to_do(board):
    board.open("timeline", modules="nowhere")
    assert "No tensor matches modules=*nowhere*" in board.text("view")
    board.click("Clear the filter")
    assert board.traces("timeline")
    board.open("verdicts", "lama")
    assert "Did you mean 'llama'" in board.text("view")
    board.open("plan", "unscored")
    assert "sensitivity=False" in board.text("view")
    board.open("sql", query="select * from tensor")
    assert "Did you mean 'tensors'" in board.text("view")


def test_it_works_under_a_proxys_prefix(browser, tab):
    prefix = "/tools/numscope/"

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            inside = self.path.startswith(prefix)
            found = client.get(self.path.removeprefix(prefix) if inside else "outside")
            self.send_response(found.status_code)
            self.send_header("Content-Type", found.headers["content-type"])
            self.end_headers()
            self.wfile.write(found.content)

        def log_message(self, *arguments):
            pass

    with (
        httpx.Client(base_url=tab.url, trust_env=False, timeout=120) as client,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_port}{prefix}"
        board = Dashboard(browser, url, "?view=timeline&run=steady")
        assert board.traces("timeline")
        board.click("SQL")
        assert board.page.url == f"{url}?view=sql&run=steady"
        assert board.problems == []
        board.page.close()
        proxy.shutdown()


def test_a_missed_layer_is_unknown_until_it_is_excepted(board):
    board.open("verdicts", "missed", sqnr_db=12, rows="layers")
    assert "fp8 is unknown: 1 of 13 layers" in board.text("summary")
    assert ["layers.3.conv", "? not captured"] in board.table("matrix")
    board.click("fp8")
    assert "12 safe, 1 unknown" in board.text("answer")
    board.type("#filters [name=except]", "conv")
    assert len(board.table("matrix")) == 12


def test_a_nan_loss_heads_the_verdicts(board):
    board.open("verdicts", "NaN loss")
    assert "Step 7, rank 0: the loss is nan" in board.text("summary")


def test_a_layer_of_zeros_differs_the_most(board):
    board.open("compare", "whole", other="run:zeros")
    assert board.text("outcome").startswith("Different.")
    assert board.table("differences")[0][0] == ODD


def test_a_layer_with_a_nan_is_the_worst(board):
    board.open("timeline", "one NaN")
    assert board.table("worst")[0] == [ODD, "0", "NaN or inf"]


# The Plan view's download is the plan that its fields show, whether or not Enter was pressed.
DOWNLOAD = "Download the config"
FIELDS = {
    "exclude": ('[data-focus="Leave out"]', "*.up_proj"),
    "steps": ("#filters [name=steps]", "0"),
}


@pytest.mark.parametrize("key", FIELDS)
def test_a_field_counts_without_enter(board, key):
    selector, text = FIELDS[key]
    board.open("plan", "run", **{key: text})
    wanted = board.save(DOWNLOAD)
    board.open("plan", "run")
    assert board.save(DOWNLOAD) != wanted
    board.page.locator(selector).press_sequentially(text)
    assert board.save(DOWNLOAD) == wanted


def test_a_slow_click_is_not_lost_to_the_redraw(board):
    board.open("plan", "run")
    board.page.locator(FIELDS["exclude"][0]).press_sequentially("lm_head")
    board.page.get_by_role("button", name=DOWNLOAD).hover()
    board.page.mouse.down()
    board.settle()
    with board.page.expect_download() as started:
        board.page.mouse.up()
    assert "lm_head" not in yaml.safe_load(started.value.path().read_text())["layers"]


def test_a_choice_counts_before_its_plan_has_loaded(board):
    board.open("plan", "run")
    with board.page.expect_download() as started:
        board.page.evaluate("""() => {
            const target = document.querySelector("[data-focus=For]");
            target.value = "torchao";
            target.dispatchEvent(new Event("change"));
            document.querySelector("button.primary").click();
        }""")
    assert started.value.suggested_filename == "precision.py"


def test_health_opens_with_the_diagnosis_and_plots_its_evidence(board, store, folder):
    model = nn.Sequential()
    model.add_module(HOSTILE, mlp())

    def cut(step):
        if step == 4:
            model[0][1].register_forward_hook(lambda module, given, made: made * 0)

    with capture.attach(model, folder, "dead", every=2, recipes=[]) as cap:
        fit(model, cap, range(16), cut)
    found = analysis.health(store, "dead")
    [diagnosis] = found.diagnoses
    assert (diagnosis.kind, diagnosis.module, diagnosis.step) == ("dead_layer", f"{HOSTILE}.0", 4)
    board.open("health", "dead")
    assert board.text("summary") == f"{diagnosis.evidence} {diagnosis.remedy}"
    assert board.text("remedy-dead_layer") == f"Remedy. {diagnosis.remedy}"
    query = """select step, max(amax) from tensors
        where run = 'dead' and role = 'param_grad' and module = ? group by 1 order by 1"""
    line = board.traces("diagnosis-dead_layer")[0]
    assert list(zip(line["x"], line["y"], strict=True)) == rows(store, query, diagnosis.module)
    assert board.table("unchecked") == [[each.kind, each.reason] for each in found.unchecked]
    board.open("health")
    assert board.text("summary") in analysis.health(store, "llama").summary
