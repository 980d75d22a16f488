"""The Plan view's download is the plan that its fields show, whether or not Enter was pressed."""

import os
import shutil

import pytest
import yaml
from playwright.sync_api import sync_playwright

from tests.analysis.planning.scored import write_scores
from tests.processes import serving
from tests.web.driver import Dashboard

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DOWNLOAD = "Download the config"
FIELDS = {
    "exclude": ('[data-focus="Leave out"]', "*.up_proj"),
    "steps": ("#filters [name=steps]", "0"),
}

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"),
    reason="THE BROWSER TESTS WERE SKIPPED: they need chromium on PATH",
)


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    names = [f"layers.{block}.mlp.{name}_proj" for block in range(2) for name in ("up", "down")]
    # Only the second step has a head, so a plan from the first step alone differs.
    write_scores(folder, lambda step: names + ["lm_head"] * step, steps=(0, 1))
    with sync_playwright() as playwright, serving(folder) as url:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield Dashboard(browser, url)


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


def test_megatrons_plan_comes_as_a_module_too(board):
    board.open("plan", "run", target="megatron")
    assert b"def apply(model)" in board.save("Download as Python")
