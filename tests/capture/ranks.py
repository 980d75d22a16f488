"""What each of two ranks runs for test_distributed.py. Every case writes a run of its own."""

import contextlib
import copy
import functools
import sys

import torch
import torch.distributed as distributed
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from numscope import capture
from numscope.formats import DEFAULT_RECIPES
from tests.capture.loops import (
    ARCHITECTURES,
    EVERY_STEP,
    bits,
    inputs,
    language_loss,
    mlp,
    tiny,
    train,
)
from tests.ranks import collectives

mesh = distributed.init_device_mesh("cpu", (2,))
rank = distributed.get_rank()


def compare(name, build, wrap, run, attach_first=False, **settings):
    """The same bits and the same collectives, with and without capture."""
    outcomes = []
    for attached in (False, True):
        with contextlib.ExitStack() as stack:
            attach = functools.partial(capture.attach, run=name, **EVERY_STEP | settings)
            model = build()
            if attached and attach_first:
                stack.enter_context(attach(model))
            model = wrap(model)
            if attached and not attach_first:
                stack.enter_context(attach(model))
            torch.manual_seed(1)
            with collectives() as seen:
                run(model)
        outcomes.append(([bits(p).tolist() for p in model.parameters()], seen))
    assert outcomes[0] == outcomes[1], name
    assert outcomes[0][1], "the profiler saw no collective"


def blocks_of(model):
    return list(model.transformer.h if hasattr(model, "transformer") else model.model.layers)


def fsdp2(model):
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp1(model):
    policy = ModuleWrapPolicy({type(blocks_of(model)[0])})
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=True
    )


def tensor_parallel(model):
    columns = ["mlp.up_proj", "mlp.gate_proj", "mlp.c_fc", "mlp.shared_experts.up_proj"]
    columns += ["mlp.shared_experts.gate_proj"]
    rows = ["mlp.down_proj", "mlp.shared_experts.down_proj"]
    if model.config.model_type in ("llama", "mixtral"):
        columns += [f"self_attn.{name}_proj" for name in "qkv"]
        rows += ["self_attn.o_proj"]
    for block in blocks_of(model):
        names = {name for name, module in block.named_modules() if isinstance(module, nn.Linear)}
        plan = {name: ColwiseParallel() for name in columns if name in names}
        plan |= {name: RowwiseParallel() for name in rows if name in names}
        if plan:
            parallelize_module(block, mesh, plan)
    head = ColwiseParallel(output_layouts=distributed.tensor.Replicate())
    if model.config.model_type == "gpt2":
        # Conv1D has no parallel style, so the head is all that can be split.
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        parallelize_module(model, mesh, {"lm_head": head})
    return model


def train_on_own_data(model):
    train(model, loss_of=lambda model, seed: language_loss(model, 10 * rank + seed))


def train_on_the_same_data(model):
    train(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1, foreach=False))


KINDS = (
    ("ddp", nn.parallel.DistributedDataParallel, train_on_own_data),
    ("fsdp1", fsdp1, train_on_own_data),
    ("fsdp2", fsdp2, train_on_own_data),
    ("tp", tensor_parallel, train_on_the_same_data),
)
for turn, architecture in enumerate(ARCHITECTURES):
    for place, (kind, wrap, run) in enumerate(KINDS):
        # Scores are slow, so each kind has them with one architecture.
        options = {"attach_first": turn % 2 and kind != "tp", "sensitivity": place == turn}
        if architecture == "llama" or place == turn or "every-pair" in sys.argv:
            build = functools.partial(tiny, architecture)
            compare(f"{kind}-{architecture}", build, wrap, run, **options)

compare(
    "rank-1",
    functools.partial(tiny, "llama"),
    fsdp2,
    train_on_own_data,
    ranks=[1],
    recipes=DEFAULT_RECIPES,
)


class Unusual(nn.Module):
    """Square weights, which FSDP1 makes views of one flat parameter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.right, self.left = (nn.Parameter(torch.randn(8, 8)) for _ in range(2))
        self.conv, self.lender = nn.Conv1d(8, 8, 3, padding=1), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        x = torch.einsum("ti,io->to", x, self.right) + self.left.double().float() @ x
        return self.lender.weight @ self.conv(x)


for kind, wrap in (
    ("ddp", nn.parallel.DistributedDataParallel),
    ("fsdp1", functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"))),
    ("fsdp2", functools.partial(fully_shard, mesh=mesh)),
):
    run = functools.partial(train, loss_of=lambda model, seed: model(inputs(seed, (8, 8))).std())
    compare(f"unusual-{kind}", Unusual, wrap, run, sensitivity=True)


def compiled_fsdp2(model):
    for block in blocks_of(model):
        block.compile(backend="aot_eager")
    return fsdp2(model)


compare("compiled-llama", functools.partial(tiny, "llama"), compiled_fsdp2, train_on_own_data)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(rank)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, x):
        return self.layers(x)


def run_pipeline(model):
    example = inputs(0, (2, 8))
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), example, example)
    schedule = Schedule1F1B(stage, 3, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        batch = inputs(step, (6, 8))
        schedule.step(batch) if rank == 0 else schedule.step(target=batch.detach())
        optimizer.step()
        optimizer.zero_grad()


compare("pipeline", Stage, lambda model: model, run_pipeline, first_layer=2 * rank)

# No name is given, and the ranks record different things.
model = nn.ModuleDict({"experts": nn.ModuleList([mlp()[0], copy.deepcopy(mlp()[0])])})
with capture.attach(model, roles=["input"]) as cap:
    model["experts"][rank](torch.ones(3, 8))
    cap.record("sharded", distribute_tensor(torch.arange(1.0, 9), mesh, [Shard(0)]))
distributed.destroy_process_group()
