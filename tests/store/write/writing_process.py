"""A writer in a process of its own: `python -m tests.store.write.writing_process MODE STORE ...`.

It needs no torch, so it starts quickly. Every tensor's values follow from its step and rank.
"""

import atexit
import itertools
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from numscope.errors import StoreError
from numscope.schema.fingerprint import Encoding, Fingerprint
from numscope.schema.records import Run, Scalar, Site, Summary, TensorRecord
from numscope.store.without_pandas import do_without_pandas
from numscope.store.write.writer import RunWriter

BATCH = 3


def words_of(step, rank, order, size):
    return np.random.default_rng([step, rank, order]).integers(0, 0x7F00, size, np.uint16)


def batch_of(step, rank, size=5000):
    records = []
    for order in range(BATCH):
        words = words_of(step, rank, order, size)
        fingerprint = Fingerprint(Encoding.BF16, *np.unique(words, return_counts=True))
        summary = Summary("bfloat16", (size,), size, 0, 0, 0, *[1.0] * 11, fingerprint=fingerprint)
        site = Site(0, step, 0, rank, f"m{order}", "input", order)
        records.append(TensorRecord(site, summary, raw=words))
    return [*records, Scalar(0, step, rank, "loss", 1.0)]


def begin(store, rank):
    writer = RunWriter(store)
    writer.begin(Run("run", time.time(), 1, "{}"), rank)
    return writer


def steps(store, rank, count=None):
    """Prints each step once it is flushed. With a count, the last waits for stdin to close."""
    writer = begin(store, int(rank))
    for step in itertools.count() if count is None else range(int(count)):
        if count and step == int(count) - 1:
            sys.stdin.read()
        writer.write(batch_of(step, int(rank)))
        print(step, flush=True)


def at_exit(store):
    def write():
        # Large enough for aiohttp to want a thread for the body.
        writer.write(batch_of(0, 0, size=2**20))
        print(*(name for name in ("zarr", "duckdb", "dask", "torch") if name in sys.modules))

    atexit.register(write)
    writer = begin(store, 0)


def full_disk(disk, copy):
    """Fills a small disk at a different point of each step's write, frees it, and tries again."""
    writer, filler = begin(f"{disk}/store", 0), Path(disk, "filler")
    for step in range(32):
        disk_now = os.statvfs(disk)
        filler.write_bytes(bytes((disk_now.f_bavail - step) * disk_now.f_frsize))
        records = batch_of(step, 0)
        try:
            writer.write(records)
            filler.unlink()
        except StoreError as error:
            print(error)
            filler.unlink()
            writer.write(records)
    shutil.copytree(f"{disk}/store", copy)


if __name__ == "__main__":
    # It only takes time, except at exit, where importing it fails.
    if sys.argv[1] != "at_exit":
        do_without_pandas()
    {"steps": steps, "at_exit": at_exit, "full_disk": full_disk}[sys.argv[1]](*sys.argv[2:])
