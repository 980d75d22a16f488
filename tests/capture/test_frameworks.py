"""Real frameworks, the examples, and `numscope run`."""

import collections
from pathlib import Path

import pytest
import torch
from torch import nn

import numscope
from numscope import capture
from tests.capture.loops import (
    ATTENTION_ROLES,
    LINEAR_ROLES,
    assert_counts,
    captured,
    captured_identically,
    every_table,
    expected_counts,
    inputs,
    mlp,
    tiny,
    tokens,
)
from tests.capture.test_values import assert_is_a_linear_layer
from tests.marks import thorough
from tests.processes import ROOT, torchrun, warm_python
from tests.ranks import on_ranks
from tests.records import rows


def trainer_for(model, folder, **options):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in tokens(0, 16)]
    arguments = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments |= {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1, "save_steps": 2}
    arguments |= {"report_to": [], "use_cpu": True, "disable_tqdm": True, "eval_on_start": True}
    arguments = TrainingArguments(folder, **arguments | options)
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2])


def test_hugging_face_trainer_with_plain_attach(tmp_path):
    sink = captured_identically(lambda: tiny("llama"), lambda m: trainer_for(m, tmp_path).train())
    assert_counts(sink.tensors, expected_counts(tiny("llama")))


def test_the_trainer_callback_resumes_at_the_trainers_step(tmp_path):
    trainer_for(tiny("llama"), tmp_path).train()
    trainer, sink = trainer_for(tiny("llama"), tmp_path, max_steps=4), capture.MemorySink()
    trainer.add_callback(capture.TrainerCallback(store=sink, every=1))
    trainer.train(resume_from_checkpoint=True)
    assert {record.site.step for record in sink.tensors} == {2, 3}
    logged = [
        (entry["step"] - 1, entry["loss"]) for entry in trainer.state.log_history if "loss" in entry
    ]
    assert [(s.step, s.value) for s in sink.scalars if s.name == "loss"] == logged[2:]


@pytest.mark.parametrize("watch", [False, True])
def test_the_trainers_loss_raises_alerts_though_the_model_returns_none(tmp_path, watch):
    model, sink = tiny("llama"), capture.MemorySink()
    options = {"max_steps": 14, "eval_strategy": "no", "eval_on_start": False, "save_steps": 99}
    trainer = trainer_for(model, tmp_path, label_smoothing_factor=0.1, **options)
    model.lm_head.register_forward_hook(
        lambda *call: call[2] * (1 + 40 * (trainer.state.global_step == 12))
    )
    quiet = {"amax_jump": 0, "gradient_blowup": 0}
    trainer.add_callback(capture.TrainerCallback(store=sink, every=99, watch=watch, alerts=quiet))
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert [scalar.value for scalar in sink.scalars if scalar.name == "loss"] == logged
    assert [(event.kind, event.step) for event in sink.events if event.alert] == [
        ("loss_spike", 12)
    ]


def test_lightning_gives_the_tables_of_the_same_loop_written_out(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def validation_step(self, batch):
            self.net(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = [inputs(seed).detach() for seed in range(6)]

    def fit(task):
        # Every other validation comes in the middle of a step.
        loop = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "val_check_interval": 3}
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **loop, **quiet
        )
        trainer.fit(task, *(torch.utils.data.DataLoader(data, None) for _ in "tv"))

    def written_out(task):
        optimizer = task.configure_optimizers()
        for pair in zip(data[::2], data[1::2], strict=True):
            optimizer.zero_grad()
            for batch in pair:
                (task.training_step(batch) / 2).backward()
            nn.utils.clip_grad_norm_(task.parameters(), 0.01)
            optimizer.step()

    def tables(train):
        with captured(task := Task(), watch=True, sensitivity=True, recipes=["fp8"]) as sink:
            train(task)
        return every_table(sink)

    assert tables(fit) == tables(written_out)


def test_lightning(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = mlp(), []

        def training_step(self, batch):
            loss = self.net(batch.requires_grad_()).square().mean()
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.net(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(task, *callbacks):
        data = [inputs(seed).detach() for seed in range(4)]
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, callbacks=[*callbacks],
            default_root_dir=tmp_path, **quiet,
        )  # fmt: skip
        trainer.fit(
            task, torch.utils.data.DataLoader(data, None), torch.utils.data.DataLoader(data, None)
        )

    assert_counts(captured_identically(Task, fit).tensors, expected_counts(Task()))
    task, sink = Task(), capture.MemorySink()
    fit(task, capture.LightningCallback(store=sink))
    assert_counts(sink.tensors, expected_counts(task))
    means = torch.tensor(task.losses).reshape(2, 2).mean(1).tolist()
    assert [(s.step, s.value) for s in sink.scalars if s.name == "loss"] == [
        (i, pytest.approx(means[i])) for i in (0, 1)
    ]


@pytest.mark.thorough
def test_megatron_under_tensor_parallelism(tmp_path):
    pytest.importorskip("megatron.core")
    torchrun(Path(__file__).with_name("megatron_ranks.py"), cwd=tmp_path)
    store = numscope.open(tmp_path / "numscope-data")
    linears = (
        "self_attention.linear_qkv",
        "self_attention.linear_proj",
        "mlp.linear_fc1",
        "mlp.linear_fc2",
    )
    each = [(f"decoder.layers.{i}.{name}", LINEAR_ROLES) for i in (0, 1) for name in linears]
    each += [(f"decoder.layers.{i}.self_attention.core_attention", ATTENTION_ROLES) for i in (0, 1)]
    each += [("output_layer", LINEAR_ROLES)]
    query = "select step, rank, module, role from tensors where direction is not null"
    assert collections.Counter(rows(store, query)) == collections.Counter(
        (step, rank, module, role)
        for step in (0, 1) for rank in (0, 1) for module, roles in each for role in roles
    )  # fmt: skip
    query = """select role, placement, tensor_id from tensors where direction is not null
               and step = 0 and rank = 1 and module = 'decoder.layers.0.mlp.linear_fc2'"""
    found = rows(store, query)
    assert_is_a_linear_layer({role: store.tensor(tensor_id) for role, _, tensor_id in found})
    assert {role: placement for role, placement, _ in found}.items() >= {
        "weight": "shard(1)", "output": "partial", "grad_output": "replicate",
    }.items()  # fmt: skip


@pytest.mark.parametrize(
    ("example", "ranks", "steps"),
    [
        ("plain_loop", 1, 6),
        thorough("hf_trainer", 1, 3),
        thorough("fsdp2", 2, 3),
        thorough("megatron_gpt", 2, 2),
    ],
)
def test_the_examples_run(tmp_path, example, ranks, steps):
    (warm_python if ranks == 1 else on_ranks)(ROOT / f"examples/{example}.py", cwd=tmp_path)
    query = """select count(distinct run), count(distinct rank), count(distinct step),
               (select count(*) from events) from tensors where role = 'grad_weight'"""
    assert rows(numscope.open(tmp_path / "numscope-data"), query) == [(1, ranks, steps, 0)]


SCRIPT = """
import os, sys, torch
from neighbour import WIDTH

assert __name__ == "__main__" and sys.argv[1:3] == ["--every", "7"]
model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH))
optimizer = torch.optim.SGD(model.parameters()) if "optimizer" in sys.argv else None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
for step in range(100):
    model(torch.ones(2, WIDTH)).sum().backward()
    optimizer and optimizer.step()
    model.zero_grad()
    print("step", step, flush=True)
"""


@pytest.mark.parametrize("ranks", [1, thorough(2)])
def test_run_needs_no_change_to_the_script(tmp_path, ranks):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/neighbour.py").write_text("WIDTH = 4")
    (tmp_path / "my code/train.py").write_text(SCRIPT)
    command = [
        "numscope",
        "run",
        "--every",
        "2",
        "--exit-after",
        "3",
        "my code/train.py",
        "--every",
        "7",
    ]
    if ranks == 1:
        done = warm_python("-m", *command, cwd=tmp_path)
    else:
        done = torchrun("-m", "--", *command, "optimizer", cwd=tmp_path)
    assert done.stdout.count("step") == 5 * ranks
    query = """select count(distinct run), count(*), list_sort(list(distinct step)), min(module)
               from tensors where role = 'grad_weight'"""
    assert rows(numscope.open(tmp_path / "numscope-data"), query) == [
        (1, 3 * ranks, [0, 2, 4], "0")
    ]
