"""Training scripts as users write them, and ways to put them on trial."""

import atexit
import contextlib
import functools
import textwrap
from pathlib import Path
from unittest import mock

from numscope.simulation.trial import runner
from numscope.simulation.trial.launcher import Launcher

# It seeds nothing, and logs nothing.
SCRIPT = """
import os, random, sys, time
import numpy as np
import torch
from torch import nn

rank = int(os.environ.get("RANK", 0))
model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
teacher = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))

def loss_of(x):
    return nn.functional.cross_entropy(model(x), (x @ teacher).argmax(1))

{setup}
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range({steps}):
{body}
"""
STEP = """
loss = loss_of(torch.randn(256, 32))
loss.backward()
optimizer.step()
optimizer.zero_grad()
"""


def write_script(folder, setup="", step=STEP, after="", steps=1000):
    """`after` runs at the end of each step."""
    body = textwrap.indent(textwrap.dedent(step) + textwrap.dedent(after), "    ")
    path = Path(folder) / "train.py"
    path.write_text(SCRIPT.format(setup=textwrap.dedent(setup), steps=steps, body=body))
    return path


@functools.cache
def _shared_launcher():
    launcher = Launcher()
    atexit.register(launcher.close)
    launcher.close = launcher.stop
    return launcher


@contextlib.contextmanager
def warm_trials(folder):
    """Work in `folder`. Trials share one launcher, which spares each the import of torch."""
    with (
        contextlib.chdir(folder),
        mock.patch.object(runner, "Launcher", _shared_launcher),
        mock.patch.object(runner, "POLL_SECONDS", 0.02),
        mock.patch.dict("os.environ", OMP_NUM_THREADS="1"),
    ):
        yield


def trial_in(folder, recipes="none", **options):
    with warm_trials(folder):
        return runner.trial("train.py", recipes, **{"steps": 4, "noise_runs": 2} | options)


def log_of(result, run="baseline", rank=0):
    return (Path(result.folder) / run / f"rank-{rank}.log").read_text()


def printed_losses(result, rank=0):
    lines = log_of(result, rank=rank).splitlines()
    return [float(line.split()[1]) for line in lines if line.startswith("loss ")]


def contents(folder):
    """Everything in a folder but the trial's own output, with each file's time and mode."""

    def state(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)

    paths = (path for path in Path(folder).rglob("*"))
    ours = {"numscope-trial", "__pycache__"}
    return {str(p.relative_to(folder)): state(p) for p in paths if not ours & set(p.parts)}
