"""What each of two ranks runs for test_ranks.py. Every case writes a run of its own."""

import json
import math
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard

from numscope import capture
from tests.capture.loops import inputs, language_loss, tiny
from tests.health.watching import run, set_value, with_backward_fault
from tests.ranks import collectives

mesh = distributed.init_device_mesh("cpu", (2,))
rank, expected = distributed.get_rank(), {}


def attach(model, name, **settings):
    settings = {"watch": True, "every": 2, "recipes": [], "roles": ["input"], **settings}
    return capture.attach(model, run=name, strict=True, **settings)


def fsdp2(model, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp1(model, **options):
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True, **options)


def by_columns(parameter):
    return Shard(parameter.dim() - 1)


# The truth of step 0, from one process that has both ranks' data.
reference = tiny("llama")
for seed in (0, 1, 100, 101):
    (language_loss(reference, seed) / 2).backward()
expected["parameters"] = {n: p.grad.norm().item() for n, p in reference.named_parameters()}
expected["rows"] = reference.lm_head.weight.grad.norm(dim=1).tolist()

for name, wrap in {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp2": fsdp2,
    "fsdp2-columns": lambda model: fsdp2(model, shard_placement_fn=by_columns),
}.items():
    model = wrap(tiny("llama"))
    scaler = torch.amp.GradScaler("cpu", 512.0) if name == "ddp" else None
    with attach(model, name):
        norms = run(model, 3, seed=100 * rank, scaler=scaler)
    expected[name] = [float(n.full_tensor() if hasattr(n, "full_tensor") else n) for n in norms]

for name, strategy in {"fsdp1": "FULL_SHARD", "fsdp1-unsharded": "NO_SHARD"}.items():
    model = fsdp1(tiny("llama"), sharding_strategy=ShardingStrategy[strategy])
    with attach(model, name):
        for seed in (100 * rank, 100 * rank + 1):
            language_loss(model, seed).backward()
        expected[name] = [model.clip_grad_norm_(0.1).item()]
        torch.optim.SGD(model.parameters(), lr=0.1).step()

with attach(model := fsdp2(tiny("llama")), "half-of-the-shards", ranks=[1]):
    run(model, 1)
with attach(model := tiny("llama"), "never-reduced"):
    run(model, 1, seed=100 * rank)


def collectives_with(watch):
    model = fsdp2(tiny("llama"))
    with attach(model, f"quiet-{watch}", watch=watch), collectives() as seen:
        run(model, 1)
    return seen


assert collectives_with(True) == collectives_with(False) != []

model = tiny("llama")
fault = with_backward_fault(model, layer=0)
with attach(model := nn.parallel.DistributedDataParallel(model), "bad-rank", webhooks=sys.argv[1]):
    run(model, 4, fault.arm, (2, 0) if rank else None)
    distributed.barrier()

model = fsdp2(tiny("llama"))
with attach(model, "bad-shard"):
    plant = set_value(model.model.layers[1].mlp.up_proj.weight, math.nan)
    run(model, 3, plant, (1, 0) if rank else None)

torch.manual_seed(rank)
model, example = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), inputs(0, (2, 8))
stage = PipelineStage(model, rank, 2, torch.device("cpu"), example, example)
schedule = Schedule1F1B(stage, 3, loss_fn=nn.functional.mse_loss)
with attach(model, "pipeline", first_layer=3 * rank):
    for step in range(2):
        if (step, rank) == (1, 0):
            model[2].bias.data[0] = math.inf
        batch = inputs(step, (6, 8))
        schedule.step(batch) if rank == 0 else schedule.step(target=batch.detach())
        squares = sum(p.grad.square().sum() for p in model.parameters())
        distributed.all_reduce(squares)
        expected.setdefault("pipeline", [squares.sqrt().item()])
        torch.optim.SGD(model.parameters(), lr=0.1).step()

if rank == 0:
    Path("expected.json").write_text(json.dumps(expected))
distributed.destroy_process_group()
