"""Real ranks over gloo, real frameworks, and the command line."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import numscope
from numscope.cli.demo import comparison, training
from numscope.errors import InputError
from tests.capture.loops import mlp, tiny, tokens, train_mlp
from tests.processes import python, warm_python
from tests.ranks import MEGATRON, on_ranks
from tests.records import rows
from tests.simulation.oracles import (
    FICKLE,
    assert_equal,
    assert_forward_is_reused,
    assert_same_but_for_order,
    heavy,
    results,
)


def test_two_ranks(tmp_path):
    printed = on_ranks(Path(__file__).with_name("ranks.py"), cwd=tmp_path, imports=MEGATRON)
    assert printed.count("passed ") == 2 * 5
    assert "NOT SIMULATED" not in printed


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_zero3s_linear_function_is_rounded_like_any_other(monkeypatch, autocast, frozen):
    from deepspeed.runtime.zero.linear import zero3_linear_wrap

    layer, x, found = nn.Linear(64, 40, bias=False), heavy(2, 20, 64), []
    trained = [] if frozen else [layer.weight]
    layer.requires_grad_(not frozen)

    def call(x):
        with torch.autocast("cpu", enabled=autocast):
            return layer(x)

    with numscope.simulate(layer, "mxfp4", weights={"*": "int8"}):
        found.append(results(call, x, parameters=trained))
        monkeypatch.setattr(torch.nn.functional, "linear", zero3_linear_wrap)
        found.append(results(call, x, parameters=trained))
    assert_same_but_for_order(*found)
    if not (autocast or frozen):
        assert_forward_is_reused(layer, layer, x, trained, FICKLE[0])


def test_the_hugging_face_trainer_counts_steps(tmp_path):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in tokens(0, rows=16)]
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    arguments = TrainingArguments(tmp_path, **sizes, use_cpu=True, save_strategy="no", report_to=[])
    model = tiny("llama")
    with numscope.simulate(model, "te_delayed", steps="1-") as simulation:
        Trainer(model, arguments, train_dataset=data).train()
    state = simulation.state_dict()
    assert state["step"] == 3
    assert {len(history["maxima"]) for history in state["histories"].values()} == {2 * 2}


SCRIPT = """
import torch
from tests.capture.loops import mlp, train_mlp
train_mlp(model := mlp(), steps=3)
torch.save(model.state_dict(), "trained.pt")
"""


def test_run_simulates_a_script_with_no_change_to_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "plan.yaml").write_text("layers: {'0': {wgrad: mxfp4, steps: 1-}}")
    warm_python("-m", "numscope", "run", "--simulate", "plan.yaml", "train.py", cwd=tmp_path)
    with numscope.simulate(model := mlp(), tmp_path / "plan.yaml"):
        train_mlp(model, steps=3)
    train_mlp(plain := mlp(), steps=3)
    found = torch.load(tmp_path / "trained.pt", weights_only=True)
    assert_equal(found.values(), model.state_dict().values())
    assert not torch.equal(found["0.weight"], plain[0].weight)
    store = numscope.open(tmp_path / "numscope-data")
    assert rows(store, "select kind, message like '%wgrad mxfp4%' from events") == [
        ("simulation", True)
    ]


INFERENCE = """
import torch
from torch import nn

torch.manual_seed(0)
with torch.no_grad():
    torch.save(nn.Linear(64, 8)(torch.ones(64)), "output.pt")
"""


def test_run_simulates_inference_or_says_that_it_did_not(tmp_path, monkeypatch):
    from numscope.cli.run import run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("infer.py").write_text(INFERENCE)
    Path("plan.yaml").write_text("weights: {'*': int4}")
    run("infer.py", simulate="plan.yaml")
    found = torch.load("output.pt", weights_only=True)
    torch.manual_seed(0)
    layer = nn.Linear(64, 8)
    expected = numscope.quantize(layer.weight, "int4").sum(1) + layer.bias
    torch.testing.assert_close(found, expected)
    with pytest.raises(InputError, match="NOTHING WAS SIMULATED"):
        run("infer.py", simulate="mxfp8")
    with pytest.raises(InputError, match="Did you mean 'mxfp8'"):
        run("infer.py", simulate="mxpf8")


@pytest.mark.thorough
def test_the_demo_compares_formats_on_the_same_seed(tmp_path):
    (tmp_path / "later.yaml").write_text("{default: mxfp4, steps: 100-}")
    arguments = ["--compare", "mxfp4,later.yaml", "--steps", 2, "--run", "x", "--seeds", 1]
    done = python("-m", "numscope", "demo", *arguments, "--no-serve", "--json", cwd=tmp_path)
    plain, rounded, later = outcomes = json.loads(done.stdout)
    assert (plain["gaps"], later["gaps"], later["losses"]) == ([0], [0], plain["losses"])
    assert 0 != rounded["gaps"][0] == rounded["losses"][0] - plain["losses"][0]
    query = "select run, value from scalars where name = 'held_out_loss'"
    assert dict(rows(numscope.open(tmp_path / "numscope-data"), query)) == {
        f"x-{outcome['plan']}-seed1": outcome["losses"][0] for outcome in outcomes
    }


def test_the_comparison_prints_each_seeds_gap(capsys):
    plain = comparison.Outcome("none", [0, 1], ["a", "b"], [2.0, 3.0], [0.0, 0.0])
    rounded = comparison.Outcome("mxfp4", [0, 1], ["c", "d"], [2.25, 3.25], [0.2, 0.3])
    comparison.print_outcomes([plain, rounded])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.split() == ["mxfp4", "2.7500", "+0.2500", "+10.00%", "+0.2000", "+0.3000", "c"]


@pytest.mark.parametrize(
    ("plans", "seeds", "message"),
    [
        ("mxfp8,mxpf4", "0", "Did you mean 'mxfp4'"),
        ("none", "0", "takes recipes"),
        ("fp8", "a", "whole"),
    ],
)
def test_a_bad_comparison_is_refused_before_any_training(plans, seeds, message, tmp_path):
    with pytest.raises(InputError, match=message):
        comparison.compare(training.own_task, plans, seeds, 1, str(tmp_path), None)
    assert list(tmp_path.iterdir()) == []
