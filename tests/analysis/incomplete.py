"""Runs of plain layers, and a job that may not have stored all of its steps."""

import time

import torch

import numscope
from numscope.schema.live import Heartbeat
from numscope.schema.records import Scalar
from numscope.store import layout
from numscope.store.live_status import LiveStatus
from numscope.store.processes import Details, Process, Registration
from tests.records import record_of, writer_for

ONES = torch.ones(4, 4)
# Nearly all of it underflows in e4m3.
LOST = torch.tensor([1.0, *[1e-9] * 15]).reshape(4, 4)
# These runs have no scores, so thresholds decide them.
LIMITS = {"sqnr_db": "18,12", "underflow_pct": "25,75", "overflow_pct": "0.1,5"}
LIMIT_FLAGS = [f"--{name.replace('_', '-')}={pair}" for name, pair in LIMITS.items()]
ROLES = ("input", "weight", "grad_output")


def layers(steps=range(3), modules=("a", "b"), x=ONES, **site):
    return [
        record_of(x, ["e4m3"], module=module, role=role, step=step, **site)
        for step in steps
        for module in modules
        for role in ROLES
    ]


def job(folder, steps, reached, every=1):
    """A process that has stored these steps, and whose heartbeat has reached that one."""
    writer = writer_for(folder, config='{"recipes": ["e4m3"]}')
    writer.write([*layers(steps), Scalar(0, steps[-1] + 1, 0, "loss", 1.0)])
    store = numscope.open(folder)
    number = store.sql("select min(tensor_id) from tensors")[0][0].as_py() // layout.IDS_PER_WRITER
    details = Details("run", "Model", "digest", 1, every, None)
    entry = Registration(store.files, "run", Process(0, 0, 0, 0, number), details)
    LiveStatus(store.files, "run").beat(
        Heartbeat(0, 0, reached, time.time(), time.time(), "running")
    )
    return store, entry
