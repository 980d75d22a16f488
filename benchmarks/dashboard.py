"""Each view in Chromium, on 100,000 and on 10 million tensors: python -m benchmarks.dashboard

One step of a narrow model with SmolLM2's 211 linear layers is really captured. Its rows, with their
errors, scores and gradients, are then repeated for every 100th step, with scalars for every step.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from playwright.sync_api import sync_playwright

import numscope
from benchmarks.timing import ms, report
from numscope import capture
from numscope.store import layout, parts
from numscope.store.filesystem.checksums import checksum
from numscope.store.maintenance.compaction import compact

SIZES = (100_000, 10_000_000)
VIEWS = (
    "verdicts",
    "tensor",
    "formats",
    "timeline",
    "outliers",
    "compare",
    "health",
    "plan",
    "sql",
)
RUN, EVERY, REPEATS = "long", 100, 3
# Captured steps in one part of each table.
STEPS_A_PART = {"tensors": 1, "sensitivity": 8, "gradients": 8, "scalars": 8}


def capture_one_step(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=30, **sizes))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randint(512, (2, 32))
    settings = {"recipes": ["mxfp8", "mxfp4"], "raw": ["*.layers.0.*"]}
    with capture.attach(model, folder, RUN, watch=True, sensitivity=True, **settings):
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()


def replaced(rows, **columns):
    for name, values in columns.items():
        field = rows.field(name)
        array = pa.nulls(len(rows), field.type) if values is None else pa.array(values, field.type)
        rows = rows.set_column(rows.schema.get_field_index(name), field, array)
    return rows


def repeat(folder, size):
    """Returns the rows of `tensors`. The copies share the first step's fingerprints."""
    home, random = folder / layout.run_folder(RUN), np.random.default_rng(0)
    first = {
        table: pa.concat_tables(parts.read(str(p), table) for p in (home / table).iterdir())
        for table in STEPS_A_PART
    }
    first["tensors"] = replaced(first["tensors"], raw_array=None).combine_chunks()
    first["gradients"] = replaced(first["gradients"], row_norms=None, first_row=None)
    count, next_id = -(-size // len(first["tensors"])), layout.IDS_PER_WRITER
    for table, rows in first.items():
        for start in range(1, count, STEPS_A_PART[table]):
            stop = min(count, start + STEPS_A_PART[table])
            if table == "scalars":
                steps = np.arange((start - 1) * EVERY, (stop - 1) * EVERY) + 1
            else:
                steps = np.arange(start, stop) * EVERY
            own = rows.take(np.tile(np.arange(len(rows)), len(steps)))
            own = replaced(own, step=np.repeat(steps, len(rows)))
            for name in {"amax", "value", "grad_norm", "score"}.intersection(own.column_names):
                own = replaced(own, **{name: own[name].to_numpy() * random.uniform(1, 2, len(own))})
            if table == "tensors":
                own = replaced(own, tensor_id=next_id + np.arange(len(own)))
            data = parts.encode(table, dict(zip(own.column_names, own.columns, strict=True)))
            tag = parts.COLUMN_TAGS[table]
            name = layout.PartName(next_id, len(own), 0, steps[0], steps[-1], tag, checksum(data))
            (home / table / str(name)).write_bytes(data)
            (home / "receipts" / table / f"{name}.done").touch()
            next_id += len(own)
    compact(numscope.open(folder))
    return count * len(first["tensors"])


@contextlib.contextmanager
def serving(folder):
    command = [sys.executable, "-m", "numscope", "serve", "--store", folder, "--port", "0"]
    environment = {**os.environ, "NUMSCOPE_CACHE": f"{folder}-cache"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield server.stdout.readline().split()[4]
        finally:
            server.terminate()


class Tab:
    def __init__(self, browser):
        self.page, self.responses, self.largest = browser.new_page(), [], 0
        self.page.set_default_timeout(900_000)
        self.page.on("requestfinished", lambda request: self.responses.append(request.response()))

    def load(self, url):
        """From the start of the navigation until every figure is drawn."""
        self.page.goto("about:blank")
        self.responses.clear()
        start = time.perf_counter()
        self.page.goto(url)
        self.page.wait_for_function("() => document.querySelector('main').ariaBusy === 'false'")
        seconds = time.perf_counter() - start
        assert not self.page.locator("main .empty").count(), self.page.inner_text("main")
        for response in list(self.responses):
            # Data counts before its compression, and Plotly's script as it is sent.
            sent = response.request.sizes()["responseBodySize"]
            self.largest = max(
                self.largest, len(response.body()) if "/api/" in response.url else sent
            )
        return seconds


def main():
    with contextlib.ExitStack() as stack:
        root, urls = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        capture_one_step(root / "first")
        for size in SIZES:
            shutil.copytree(root / "first", folder := root / str(size))
            print(f"{repeat(folder, size):,} tensors", flush=True)
            urls.append(stack.enter_context(serving(folder)))
        chromium = stack.enter_context(sync_playwright()).chromium
        tab = Tab(chromium.launch(executable_path=shutil.which("chromium")))
        for view in VIEWS:
            pages = [f"{url}?view={view}" for url in urls]
            first = [tab.load(page) for page in pages]
            again = [[tab.load(page) for page in pages] for _ in range(REPEATS)]
            small, large = map(statistics.median, zip(*again, strict=True))
            filtered = [tab.load(f"{page}&modules=_proj") for page in pages]
            detail = f"{ms(large, small)}; new filter {ms(*filtered[::-1])}; first {first[1]:.1f} s"
            report(f"{view}: 100× the rows", large / small, at_most=3, detail=detail)
        report("The largest response", tab.largest / 1e6, "MB", at_most=2)


if __name__ == "__main__":
    main()
