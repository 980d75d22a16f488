"""Writes a small store that has every kind of data, and beside it what this version reads from it.

    PYTHONPATH=<a checkout of the version> python write_store.py <new folder>

It uses only the public API, so that any version can run it. test_compatibility.py calls the same
`read_*` functions with today's code.
"""

import dataclasses
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import numscope
from numscope import analysis, capture

WIDTH = 32
PLAN = {"recipes": ["mxfp4", "te_current"], "low_share": 0.5}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x):
        query, key, value = self.qkv(x)[:, None].chunk(3, -1)
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]


def tiny_model():
    torch.manual_seed(0)
    block = nn.Sequential()
    block.add_module("norm", nn.RMSNorm(WIDTH))
    block.add_module("attn", Attention())
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(8, WIDTH))
    model.add_module("layers", nn.Sequential(block))
    model.add_module("lm_head", nn.Linear(WIDTH, 8, bias=False))
    return model.bfloat16()


def train(store, run, steps, nan_on=None, **settings):
    model = tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with capture.attach(model, store, run, start_step=steps[0], strict=True, **settings) as cap:
        for step in steps:
            if step == nan_on:
                model.layers[0].attn.qkv.weight.data[0, 0] = torch.nan
            tokens = torch.randint(8, (1, 8))
            loss = nn.functional.cross_entropy(model(tokens)[0].float(), tokens[0])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            cap.log(loss=loss)


def write(store):
    own = numscope.define_recipe(
        "mx_e3m4", exponent_bits=3, mantissa_bits=4, block=32, rule="floor"
    )
    settings = {
        "every": 2,
        "recipes": ["mxfp4", "te_current", own],
        "include": ["*attn*", "*norm", "lm_head"],
        "statistics": {"median": torch.median},
        "sensitivity": True,
        "raw": ["lm_head"],
    }
    train(store, "resumed", range(3), **settings)
    train(store, "resumed", range(2, 4), **settings)
    run_command("runs", "compact", "resumed", "--store", store)
    packed = {"raw": ["lm_head"], "raw_recipe": "mxfp4", "recipes": ["fp8"], "trigger_steps": 0}
    train(store, "NaN run", range(3), nan_on=2, every=2, watch=True, **packed)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save_file(tiny_model().state_dict(), path)
        run_command("import", path, "--run", "imported", "--recipes", "mxfp4", "--store", store)


def run_command(*arguments):
    subprocess.run([sys.executable, "-P", "-m", "numscope", *map(str, arguments)], check=True)


def digest(data):
    return hashlib.sha256(data if isinstance(data, bytes) else repr(data).encode()).hexdigest()[:8]


def read_table(store, table, columns=None):
    """Digests of each column and of the rows. Floats keep ten digits, as SQL adds in any order."""
    found = store.sql(f"from {table}")
    cells = {
        name: [f"{x:.10g}" if isinstance(x, float) else repr(x) for x in found[name].to_pylist()]
        for name in columns or found.column_names
    }
    return {
        "count": len(found),
        "rows": digest(sorted(zip(*cells.values(), strict=True))),
        "columns": {name: digest(sorted(values)) for name, values in cells.items()},
    }


def read_fingerprints(store, run):
    ids = store.sql("select tensor_id from tensors where run = ? order by 1", [run])[0].to_pylist()
    found = map(store.fingerprint, ids)
    return digest([(one.values.tolist(), one.counts.tolist()) for one in found])


def read_raw_tensors(store):
    ids = store.sql("select tensor_id from tensors where has_raw order by 1")[0].to_pylist()
    tensors = {str(tensor_id): store.tensor(tensor_id) for tensor_id in ids}
    return {
        key: f"{x.dtype} {list(x.shape)} {digest(x.flatten().view(torch.uint8).numpy().tobytes())}"
        for key, x in tensors.items()
    }


def read_verdicts(store, run):
    return {
        f"{one.module} in {one.recipe}": f"{one.verdict}: {one.figure}, {one.role} {one.tensor_id}"
        for one in analysis.verdicts(store, run).verdicts
    }


def read_plan(store):
    planned = analysis.plan(store, "resumed", **PLAN)
    return {"plan": planned.plan, "damage": planned.damage, "low_share": planned.low_share}


def read_first_nonfinite(store):
    [event] = analysis.health(store, "NaN run").first_nonfinite
    return dataclasses.asdict(event)


def main(folder):
    write(folder / "store")
    store = numscope.open(folder / "store")
    runs = store.sql("select run from runs order by 1")[0].to_pylist()
    tables = store.sql("show tables")[0].to_pylist()
    answers = {
        "tables": {table: read_table(store, table) for table in tables},
        "fingerprints": {run: read_fingerprints(store, run) for run in runs},
        "raw_tensors": read_raw_tensors(store),
        "verdicts": {run: read_verdicts(store, run) for run in runs},
        "plan": read_plan(store),
        "first_nonfinite": read_first_nonfinite(store),
    }
    (folder / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
