"""Eight processes store one Megatron iteration, beside one Zarr array for each tensor.

python -m benchmarks.store_write
"""

import dataclasses
import multiprocessing
import os
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import FOLDER_VARIABLE, report
from numscope.schema.records import Run
from numscope.store.write.writer import RunWriter

RANKS, MICRO_BATCHES, LAYERS = 8, 128, 32
ROLES = ("input", "weight", "output", "grad_output")
PER_RANK = MICRO_BATCHES * LAYERS * len(ROLES)
FLUSH = 2048
# The peer would take a quarter of an hour, so its rate is taken on this many for each rank.
PEER_SAMPLE = 256


def real_records():
    """At least a flush of SmolLM2's tensors, as bf16; and three of 16M elements."""
    import torch

    from numscope.formats import DEFAULT_RECIPES
    from tests.pretrained import SMOLLM2, load, token_batches
    from tests.records import record_of

    model, records = load(SMOLLM2), []

    def keep(x, role):
        assert x.numel() <= 2**20
        records.append(record_of(x.detach().bfloat16(), DEFAULT_RECIPES, role=role))

    def hook(module, args, output):
        for role, x in zip(ROLES, (args[0], module.weight, output), strict=False):
            keep(x, role)
        output.register_hook(lambda gradient: keep(gradient, "grad_output"))

    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(hook)
    model.requires_grad_(False).enable_input_require_grads()
    for tokens in token_batches(SMOLLM2, 3, 1, 640):
        result = model(tokens, labels=tokens)
        result.logits.retain_grad()
        result.loss.backward()
    large = {
        "weight": model.lm_head.weight,
        "output": result.logits,
        "grad_output": result.logits.grad,
    }
    return records, {
        role: record_of(x.detach().flatten()[: 2**24].view(4096, -1).bfloat16(), DEFAULT_RECIPES)
        for role, x in large.items()
    }


def shared_records():
    """Measured once for all the benchmarks of a run."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return real_records()
    if not (kept := Path(folder, "real-records")).exists():
        kept.write_bytes(pickle.dumps(real_records()))
    return pickle.loads(kept.read_bytes())


def records_of_rank(folder, rank, count):
    pool = pickle.loads((folder / "records").read_bytes())
    for i in range(count):
        record = pool[(i + 317 * rank) % len(pool)]
        micro_batch, layer = divmod(i // len(ROLES), LAYERS)
        place = {"micro_batch": micro_batch, "layer": layer, "module": f"layers.{layer}.fc"}
        site = dataclasses.replace(record.site, rank=rank, execution_order=i, **place)
        yield dataclasses.replace(record, site=site)


def write_store(folder, rank, barrier):
    records = list(records_of_rank(folder, rank, PER_RANK))
    barrier.wait()
    writer = RunWriter(folder / "store")
    writer.begin(Run("reference", time.time(), RANKS, "{}"), rank)
    for start in range(0, PER_RANK, FLUSH):
        writer.write(records[start : start + FLUSH])
    barrier.wait()


def write_peer(folder, rank, barrier):
    import zarr

    records = list(records_of_rank(folder, rank, PEER_SAMPLE))
    barrier.wait()
    for i, record in enumerate(records):
        fingerprint = record.summary.fingerprint
        data = np.stack([fingerprint.patterns, fingerprint.counts]).astype(np.uint32)
        about = dataclasses.asdict(record.site)
        zarr.create_array(folder / f"peer/{rank}/{i}", data=data, attributes=about)
    barrier.wait()


def time_writes(work, folder):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(RANKS + 1, timeout=600)
    ranks = [context.Process(target=work, args=(folder, r, barrier)) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    barrier.wait()
    start = time.perf_counter()
    barrier.wait()
    seconds = time.perf_counter() - start
    for rank in ranks:
        rank.join()
    return seconds


def sizes_in(folder):
    return [path.stat().st_size for path in folder.rglob("*") if path.is_file()]


def main():
    import numscope

    records, large = shared_records()
    total = RANKS * PER_RANK
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "records").write_bytes(pickle.dumps(records))
        ours = total / time_writes(write_store, folder)
        peer = RANKS * PEER_SAMPLE / time_writes(write_peer, folder)
        stored = numscope.open(folder / "store").sql(
            "select count(distinct tensor_id) from tensors"
        )
        assert stored[0][0].as_py() == total
        sizes = sizes_in(folder / "store")
        row = sum(sizes_in(folder / "store/runs/reference/tensors")) / total
        print(f"{total:,} tensors from {RANKS} processes, drawn from {len(records):,} real ones")
        report("files", len(sizes), "", at_most=1000)
        report("a tensor", sum(sizes) / total, "B", at_most=6000, detail=f"its row: {row:,.0f} B")
        detail = f"{ours:,.0f} vs {peer:,.0f} tensors a second"
        report("our rate / one Zarr array a tensor", ours / peer, at_least=20, detail=detail)
        for role, record in large.items():
            writer = RunWriter(folder / role)
            writer.begin(Run("large", time.time(), 1, "{}"), 0)
            writer.write([record])
            [shard] = (folder / role).glob("runs/large/fingerprints/*/c.0")
            report(f"a 16M-element {role}, with a row", shard.stat().st_size + row, "B")


if __name__ == "__main__":
    main()
