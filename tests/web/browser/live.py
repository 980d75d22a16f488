"""A run that is still training, and one that is killed."""

import pytest
from playwright.sync_api import expect

from numscope import capture
from tests.alerts.receiver import wait_for
from tests.capture.loops import mlp
from tests.ranks import fork_script
from tests.web.runs import fit

TRAINING = """
import pathlib, sys, time
from numscope import capture
from tests.capture.loops import mlp
from tests.web.runs import fit

cap = capture.attach(model := mlp(), sys.argv[1], "killed", recipes=["fp8"])
fit(model, cap, range(13))
cap.flush()
pathlib.Path("trained").touch()
time.sleep(600)
"""


def test_a_killed_run_has_a_banner_on_every_view_with_its_last_step_and_a_running_age(
    board, folder, tmp_path
):
    (script := tmp_path / "train.py").write_text(TRAINING)
    job = fork_script(script, folder, cwd=tmp_path, output=tmp_path / "output")
    try:
        wait_for((tmp_path / "trained").exists, 120)
        board.open("health", "killed")
        assert "Live" in board.text("live")
        assert board.text("stopped") == ""
    finally:
        job.kill()
        job.join()
    banner = board.page.locator("#stopped")
    expect(banner).to_contain_text("This run has stopped. Rank 0 ended without closing capture")
    assert "The last known step is 12," in banner.inner_text()
    assert board.text("live") == ""
    expect(board.page.locator("#heartbeats .badge")).to_have_text("✕ stopped")
    for age in board.page.locator("[data-since]").all():
        expect(age).not_to_have_text(age.inner_text())
    for tab in board.page.locator("#tabs a").all():
        tab.click()
        assert "This run has stopped" in banner.inner_text()
    board.open("health", "steady")
    assert board.text("stopped") == ""


def test_a_live_timeline_says_when_it_is_paused_and_goes_on(board, folder):
    page, paused = board.page, board.page.locator("#paused")

    def train(step):
        fit(model, cap, [step])
        cap.flush()

    def wait_for_columns(count):
        board.come_back()
        cells = "document.getElementById('figure-timeline').data[0].z[0]"
        wait_for(lambda: page.wait_for_timeout(50) or len(page.evaluate(cells)) == count, 120)
        board.settle()

    with capture.attach(model := mlp(), folder, "live", every=1, recipes=["fp8"]) as cap:
        fit(model, cap, range(3))
        train(3)
        board.open("timeline", "live")
        assert "Live" in board.text("live")
        page.get_by_role("heading", name="Where did the run go wrong?").dblclick(
            position={"x": 9, "y": 9}
        )
        expect(paused).to_contain_text("Paused. New steps are not drawn while text is selected.")
        train(4)
        for _ in range(2):
            board.come_back()
        assert page.evaluate("String(getSelection())").strip() == "Where"
        board.click("Go on", "button")
        assert len(board.traces("timeline")[0]["z"][0]) == 5
        expect(paused).to_be_hidden()

        x, y = board.point_at(page.locator("#figure-timeline .hm image"), 0.25)
        page.mouse.down()
        page.mouse.move(x + 250, y, steps=4)
        page.mouse.up()
        expect(paused).to_contain_text("The zoom leaves out new steps.")
        zoom = board.zoom("timeline")
        train(5)
        wait_for_columns(6)
        assert board.zoom("timeline") == pytest.approx(zoom)
        board.click("Filter to steps 1–2", "button")  # noqa: RUF001
        expect(paused).to_contain_text("The Step filter leaves out new steps.")
        board.click("Go on", "button")
        assert board.zoom("timeline") == [0, 6]
        expect(paused).to_be_hidden()
