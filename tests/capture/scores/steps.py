"""One step on one batch, split in several ways. As a script, it is a rank of two."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import numscope
from numscope import capture
from numscope.analysis.precision.scores.effect import Effect
from numscope.analysis.precision.scores.gemms import read_scores
from numscope.store.read.store import open_run
from tests.capture.loops import bits

RECIPE = "mxfp8"
# Each step has sketches of its own, whose errors average out.
STEPS = 4
SETTINGS = {"recipes": [RECIPE], "roles": ["output"], "strict": True}


def classifier():
    torch.manual_seed(0)
    layers = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 32)
    return nn.Sequential(*layers)


def step(model, rows=slice(None), parts=1, scaler=None, factor=1):
    """The labels lean to a few classes, so about half of the gradient is more than noise."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(512, 64, generator=generator) + 0.2
    labels = (32 * torch.rand(512, generator=generator) ** 1.5).long()
    for inputs, targets in zip(x[rows].chunk(parts), labels[rows].chunk(parts), strict=True):
        loss = nn.functional.cross_entropy(model(inputs), targets) * factor / parts
        (scaler.scale(loss) if scaler else loss).backward()


def effects(folder, run=None):
    """For each GEMM, the effect over all layers."""
    gemms = read_scores(open_run(numscope.open(folder), run))[0]
    return {
        kind: sum((gemm.effects[RECIPE] for gemm in gemms if gemm.key.gemm == kind), Effect())
        for kind in ("fprop", "dgrad", "wgrad")
    }


class Talkative(nn.Sequential):
    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return super().forward(x)


def on_this_rank():
    dist.init_process_group("gloo")
    mesh, half = dist.init_device_mesh("cpu", (2,)), slice(256 * dist.get_rank(), None)
    half = slice(half.start, half.start + 256)
    split = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ddp = nn.parallel.DistributedDataParallel
    kinds = {
        "ddp": (ddp, half),
        "unused": (lambda model: ddp(model, find_unused_parameters=True), half),
        "fsdp": (lambda model: fully_shard(model, mesh=mesh), half),
        "tp": (lambda model: parallelize_module(model, mesh, split), slice(None)),
        "talkative": (lambda model: Talkative(*model), half),
    }
    for kind, (wrap, rows) in kinds.items():
        gradients = []
        for run, probe in ((None, False), (kind, False), (f"{kind}-probed", True)):
            model = wrap(classifier())
            # With one rank left out, any collective of a probe's would hang the job.
            ranks = [0] if kind == "talkative" else None
            settings = SETTINGS | {"run": run, "probe": probe, "ranks": ranks, "every": 1}
            with capture.attach(model, **settings) if run else contextlib.nullcontext() as cap:
                for _ in range(STEPS):
                    step(model, rows, parts=2)
                    if cap:
                        cap.step()
            gradients.append(torch.cat([bits(p.grad) for p in model.parameters()]))
        assert all(torch.equal(own, gradients[0]) for own in gradients), kind
    model = parallelize_module(classifier(), mesh, {"4": ColwiseParallel(use_local_output=False)})
    with capture.attach(model, **SETTINGS, run="cut-head"), loss_parallel():
        step(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    on_this_rank()
