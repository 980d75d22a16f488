"""A new per-tensor recipe over one Megatron iteration, beside `.pt` files measured with torch.

python -m benchmarks.analysis [speed | scale] [FOLDER]

The stores take 5 GB. With a folder they are kept there, and used again.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numscope
from benchmarks import store_write
from benchmarks.timing import peak_megabytes, report
from numscope import analysis
from numscope.schema.records import Run
from numscope.store.write.writer import RunWriter

TENSORS = store_write.RANKS * store_write.PER_RANK
# Capture measured neither this nor anything that it could be put together from.
RECIPE = "fp8:shift=-1"
PEER_SAMPLE = 200


def write_rank(folder, steps, rank):
    """No record is a result or a copy of a weight, so that each is measured."""
    roles = ("input", "grad_output")
    if (done := folder / f"steps-{steps}.rank-{rank}").exists():
        return
    writer = RunWriter(folder / f"steps-{steps}")
    writer.begin(Run("reference", time.time(), store_write.RANKS, "{}"), rank)
    records = list(store_write.records_of_rank(folder, rank, store_write.PER_RANK))
    for step in range(steps):
        placed = [
            dataclasses.replace(
                record,
                site=dataclasses.replace(record.site, step=step, role=roles[i % 2], call=i % 4),
            )
            for i, record in enumerate(records)
        ]
        for start in range(0, len(placed), store_write.FLUSH):
            writer.write(placed[start : start + store_write.FLUSH])
    done.touch()


def store_of(folder, steps):
    if not (folder / "records").exists():
        (folder / "records").write_bytes(pickle.dumps(store_write.shared_records()[0]))
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count(), store_write.RANKS)) as pool:
        pool.starmap(write_rank, [(folder, steps, rank) for rank in range(store_write.RANKS)])
    return numscope.open(folder / f"steps-{steps}")


def seconds_of(store, tensors, cached=False):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMSCOPE_CACHE"] = cache
        for _ in range(1 + cached):
            start = time.perf_counter()
            result = analysis.overflow(store, recipes=RECIPE)
        seconds = time.perf_counter() - start
    assert sum(row.tensors for row in result.rows) == tensors
    return seconds


def peer_seconds(folder, threads):
    """For one tensor of 1M elements: the counts and energies that overflow gives."""
    import torch

    def measure(path):
        x = torch.load(path, weights_only=True).float()
        scale = 224 / x.abs().max()
        scaled = x * scale
        elements = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float()
        nonzero, kept = x.count_nonzero(), elements.count_nonzero()
        overflows = (scaled.abs() > 464).count_nonzero()
        subnormals = (elements.abs() < 2**-6).count_nonzero() - (x.numel() - kept)
        error = (x - elements / scale).norm()
        return [float(v) for v in (nonzero - kept, overflows, subnormals, error, x.norm())]

    paths = [folder / f"{i}.pt" for i in range(PEER_SAMPLE)]
    for path in paths:
        if not path.exists():
            torch.save(torch.randn(1024, 1024).bfloat16(), path)
    torch.set_num_threads(threads)
    times = []
    for path in paths:
        start = time.perf_counter()
        measure(path)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextlib.contextmanager
def workers(count):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=count, **options) as cluster, Client(cluster) as client:
        yield client


def speed(folder):
    import dask

    store, cores = store_of(folder, 1), os.cpu_count()
    seconds_of(store, TENSORS)
    for threads in sorted({1, cores}):
        with dask.config.set(num_workers=threads):
            ours = statistics.median(seconds_of(store, TENSORS) for _ in range(3))
        each = peer_seconds(folder, threads)
        detail = f"{ours:.2f} s vs {each * TENSORS:.0f} s ({1000 * each:.2f} ms a file)"
        what = f"{TENSORS:,} tensors against .pt files, {threads} threads each"
        report(what, each * TENSORS / ours, at_least=100, detail=detail)
    report("The same question again", seconds_of(store, TENSORS, cached=True), "s")


def scale(folder):
    small, large, times = store_of(folder, 1), store_of(folder, 10), {}
    for count in (1, 2):
        with workers(count) as client:
            seconds_of(small, TENSORS)
            times[count] = statistics.median(seconds_of(small, TENSORS) for _ in range(3))
            if count == 2:
                memory = max(client.run(peak_megabytes).values())
                longer = seconds_of(large, 10 * TENSORS)
                more = max(client.run(peak_megabytes).values())
    detail = f"{times[1]:.2f} s vs {times[2]:.2f} s"
    report("Two worker processes against one", times[1] / times[2], detail=detail)
    report("Time of ten times the tensors", longer / times[2], at_most=11, detail=f"{longer:.1f} s")
    report(
        "A worker's peak memory for them", more / memory, detail=f"{more:.0f} vs {memory:.0f} MB"
    )


def main():
    parts = {"speed": speed, "scale": scale}
    chosen = [parts[word] for word in sys.argv[1:] if word in parts] or parts.values()
    kept = [word for word in sys.argv[1:] if word not in parts]
    with contextlib.nullcontext(kept[0]) if kept else tempfile.TemporaryDirectory() as name:
        Path(name).mkdir(exist_ok=True)
        for part in chosen:
            part(Path(name))


if __name__ == "__main__":
    main()
