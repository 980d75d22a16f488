"""Drives the dashboard in a browser, and notes every error and outside request."""

import re
from urllib.parse import parse_qs, urlencode, urlparse

import pytest
from playwright.sync_api import expect

from tests.records import rows

# A first request may compile kernels, on a machine that is busy with other tests.
PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


def one(store, query, *parameters):
    [found] = rows(store, query, *parameters)
    return found


def shown(text):
    """The first number in it."""
    return float(re.search(r"-?[\d,]*\.?\d+(e[-+]?\d+)?", text)[0].replace(",", ""))


def roughly(value):
    """As three digits show it."""
    return pytest.approx(value, rel=5.1e-3)


class Dashboard:
    """One tab for all tests, as loading Plotly is most of a page's time."""

    def __init__(self, browser, url, search=""):
        page = browser.new_page(viewport={"width": 1366, "height": 768}, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE_MS)
        self.page, self.url, self.problems = page, url, []
        page.on("pageerror", self.problems.append)
        page.on("console", lambda said: said.type == "error" and self.problems.append(said.text))
        page.on("request", self._check)
        page.goto(url + search)
        self.settle()
        self.first_state = self.state

    def _check(self, request):
        if not request.url.startswith((self.url, "data:", "blob:")):
            self.problems.append(f"an outside request: {request.url}")

    def settle(self):
        self.page.wait_for_selector("main[aria-busy=false]")

    def open(self, view, run="llama", **state):
        search = "?" + urlencode({"view": view, "run": run, **state})
        visit = "url => { history.pushState(null, '', url); dispatchEvent(new Event('popstate')) }"
        self.page.evaluate(visit, search)
        self.settle()

    def come_back(self):
        """As when the tab is shown again, on which the page asks whether the run has changed."""
        with self.page.expect_response(lambda response: "views/status" in response.url):
            self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def click(self, name, role="link"):
        self.page.get_by_role(role, name=name, exact=True).first.click()
        self.settle()

    def control(self, key):
        return self.page.locator(f'[data-focus="{key}"]')

    def write(self, key, text):
        """Click into a field and type over its text, without Enter."""
        self.control(key).click(click_count=3)
        self.page.keyboard.type(text)

    def problem(self, key):
        """The message beside a control."""
        self.settle()
        return self.page.locator(f'label:has([data-focus="{key}"]) + .problem').inner_text()

    def choose(self, label, value):
        self.page.get_by_label(label, exact=True).select_option(value)
        self.settle()

    def type(self, selector, text):
        self.page.locator(selector).fill(text)
        self.page.locator(selector).blur()
        self.settle()

    def save(self, name):
        with self.page.expect_download() as started:
            self.page.get_by_role("button", name=name).first.click()
        return started.value.path().read_bytes()

    def traces(self, figure):
        return self.page.evaluate(f"document.getElementById('figure-{figure}').data")

    def zoom(self, figure):
        return self.page.evaluate(f"document.getElementById('figure-{figure}').layout.xaxis.range")

    def table(self, name):
        cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        return self.page.locator(f"#{name} tbody tr").evaluate_all(cells)

    def tile(self, name):
        return self.page.locator(f'[data-tile="{name}"]').first.inner_text()

    def text(self, name):
        return self.page.locator(f"#{name}").inner_text()

    def point_at(self, locator, across=0.5, down=0.5):
        """Plotly lays a sheet over its marks, and takes a click only where it has seen a hover."""
        # It drops hovers that come close together, so the pointer must cross no other mark.
        self.page.mouse.move(0, 0)
        self.page.wait_for_selector(".hovertext", state="detached")
        locator.scroll_into_view_if_needed()
        box = locator.bounding_box()
        x, y = box["x"] + across * box["width"], box["y"] + down * box["height"]
        self.page.mouse.move(x - 1, y)
        self.page.mouse.move(x, y)
        self.page.wait_for_selector(".hovertext")
        return x, y

    @property
    def state(self):
        return {key: own[0] for key, own in parse_qs(urlparse(self.page.url).query).items()}
