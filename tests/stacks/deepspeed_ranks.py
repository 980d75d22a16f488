"""What two ranks do for the DeepSpeed tests. Importing it takes seconds, so one pair does all."""

import contextlib
import gc
import os
import pickle
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_grad
from torch import nn

from numscope import capture
from numscope.capture.integrations.scripts import run_script
from tests.ranks import collectives

# Else DeepSpeed compiles a shared-memory transport for a minute, and refuses fp16 on most CPUs.
deepspeed.ops.__compatible_ops__.clear()
get_accelerator().is_fp16_supported = lambda: True
# It would import Inductor, for Muon.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

SETTINGS = {"every": 1, "watch": True, "strict": True, "recipes": [], "optimizer_state": True}
SETTINGS |= {"roles": ["grad_output", "param", "param_grad", "param_state"], "sensitivity": False}
# The second step overflows, and the scale grows again as the last one ends.
LOSS_FACTORS = (1, 1e9, 1, 1, 1)
BF16 = {"fp16": {"enabled": False}, "bf16": {"enabled": True}}
CONFIGS = {
    "unsharded": {"stage": 0},
    "zero1": {"stage": 1},
    "zero2": {"stage": 2, "round_robin_gradients": True},
    "zero3": {"stage": 3, "sub_group_size": 400},
    "bf16": {"stage": 1, "more": BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}},
    "fp32": {"stage": 0, "more": {"fp16": {"enabled": False}}},
    "offload": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


class Model(nn.Module):
    """Its sizes are odd, so that slices end inside rows, and a rank has nothing of one bias."""

    def __init__(self):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(31, 15), nn.Linear(15, 33)
        self.value, self.lm_head = nn.Linear(33, 1), nn.Linear(33, 31)

    def forward(self, tokens):
        x = self.hidden(self.embed(tokens)).relu()
        loss = nn.functional.cross_entropy(self.lm_head(x).float(), tokens)
        return loss + self.value(x).float().mean()


def build(more=None, model=None, **zero):
    torch.manual_seed(0)
    model = model or Model()
    groups = [{"params": [p for n, p in model.named_parameters() if k in n]} for k in ("we", "bi")]
    scaling = {"initial_scale_power": 8, "hysteresis": 1, "loss_scale_window": 2}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "fp16": {"enabled": True, **scaling},
        "zero_optimization": {"reduce_bucket_size": 1000, **zero},
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.AdamW(groups, 1e-2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | (more or {}))[0]


def step(engine, loss_factor=1, before_update=lambda: None):
    """Train one step, and return what the engine says of it."""
    told = {"step": engine.global_steps, "loss_scale": None}
    if engine.fp16_enabled():
        told["loss_scale"] = engine.optimizer.loss_scale
    for number in range(2):
        seed = 100 * engine.global_steps + 10 * engine.global_rank + number
        loss = engine(torch.randint(31, (8,), generator=torch.Generator().manual_seed(seed)))
        engine.backward(loss * loss_factor)
        if number:
            before_update()
        engine.step()
    told |= {"skipped": not engine.was_step_applied(), "loss": loss.item()}
    told["grad_norm"] = float(engine.get_global_grad_norm())
    return told | {"next_scale": getattr(engine.optimizer, "loss_scale", None)}


def train(name, captured):
    engine = build(**CONFIGS[name])
    attached = capture.attach(engine, "store", name, **SETTINGS) if captured else None
    with attached or contextlib.nullcontext():
        steps = [step(engine, factor) for factor in LOSS_FACTORS[:-1]]
        with collectives() as seen:
            steps.append(step(engine))
    return steps, seen


def whole_gradients():
    """The first step's, with the loss scale, as DeepSpeed gathers them."""
    engine, found = build(stage=2), {}

    def gather():
        found.update(
            {n: safe_get_full_grad(p).clone() for n, p in engine.module.named_parameters()}
        )

    step(engine, before_update=gather)
    return found


def resume():
    settings = SETTINGS | {"roles": ["grad_output"], "watch": False}
    engine = build(stage=2)
    with capture.attach(engine, "store", "rolled-back", **settings):
        step(engine, 1e9), step(engine)
        engine.save_checkpoint("checkpoint")
        step(engine), step(engine)
        engine.load_checkpoint("checkpoint")
        step(engine)
    engine = build(stage=2)
    with capture.attach(engine, "store", "resumed", **settings):
        engine.load_checkpoint("checkpoint")
        step(engine)


def script():
    """What a user's script does, with weights that are partitioned as they are made."""
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.half):
        model = Model()
    engine = build(model=model, stage=3)
    for factor in LOSS_FACTORS:
        step(engine, factor)
    sys.exit("--exit-after did not end the script.")


def main():
    deepspeed.init_distributed("gloo")
    results = {"gradients": whole_gradients()}
    for name in CONFIGS:
        results[name] = {"captured": train(name, True)}
        if name.startswith("zero"):
            results[name]["plain"] = train(name, False)
    resume()
    Path(f"results{os.environ['RANK']}").write_bytes(pickle.dumps(results))
    run_script("train.py", [], 3, store="store", run="script", config=None, **SETTINGS)


# DeepSpeed collects garbage whenever it reports memory.
gc.freeze()
