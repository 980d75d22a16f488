import time

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.flop_counter import FlopCounterMode

import numscope
from numscope import capture
from numscope.health import gradients
from tests.capture.loops import find, inputs, language_loss, mlp, tiny, tokens, train_mlp, values_of
from tests.health.watching import run, series, watched
from tests.records import rows


def close_to(value, rel=1e-6):
    return pytest.approx(value, rel=rel)


def norm(*tensors):
    return torch.cat([t.detach().double().flatten() for t in tensors]).norm().item()


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_the_models_norm_is_what_clipping_returns_on_every_step(scale):
    model = tiny("llama")
    with watched(model) as sink:
        norms = run(model, 4, scaler=scale and torch.amp.GradScaler("cpu", scale))
    assert min(norms) > 0.2, "clipping to 0.1 must matter"
    assert series(sink, "grad_norm") == close_to([n.item() for n in norms])


@pytest.mark.parametrize("clip", [None, clip_grad_norm_, clip_grad_value_])
@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_is_taken_out_whoever_would_unscale(clip, fused):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 256.0)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with watched(model) as sink:
        scaler.scale(model(inputs(0)).square().mean()).backward()
        expected = norm(*(p.grad for p in model.parameters())) / 256
        if clip:
            clip(model.parameters(), 1e-3)
        scaler.step(optimizer)
    assert series(sink, "grad_norm") == close_to([expected])


def test_parameters_layers_rows_and_updates_in_sql(tmp_path):
    model = tiny("gpt2")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with capture.attach(model, tmp_path, watch=True, recipes=[], strict=True):
        language_loss(model, 0).backward()
        grads = {name: p.grad.clone() for name, p in model.named_parameters()}
        before = {name: p.detach().clone() for name, p in model.named_parameters()}
        clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    changes = {name: p.detach() - before[name] for name, p in model.named_parameters()}

    def expected(names):
        zeros = sum(int((grads[n] == 0).sum()) for n in names)
        ratio = norm(*map(changes.get, names)) / (norm(*map(before.get, names)) or float("nan"))
        found = sum(grads[n].numel() for n in names), zeros, norm(*map(grads.get, names))
        return (*found[:2], close_to(found[2]), None if ratio != ratio else close_to(ratio))

    store = numscope.open(tmp_path)
    query = "select level, name, layer, numel, zeros, grad_norm, update_ratio from merged_gradients"
    found = {
        (level, name or layer): tuple(rest) for level, name, layer, *rest in rows(store, query)
    }
    assert found == {
        **{("parameter", name): expected([name]) for name in grads},
        **{("layer", i): expected([n for n in grads if f".h.{i}." in n]) for i in (0, 1)},
        ("model", None): expected(list(grads)),
    }
    assert found["model", None][1] > 1000
    query = """select name, list(grad_norm order by token), max(token)
               from vocabulary_gradients group by 1"""
    assert {name: (norms, last) for name, norms, last in rows(store, query)} == {
        name: (close_to(grads[name].norm(dim=1).tolist()), len(grads[name]) - 1)
        for name in ("transformer.wte.weight", "transformer.wpe.weight", "lm_head.weight")
    }


def test_a_large_weights_update_is_sampled_and_says_so():
    torch.manual_seed(0)
    model = nn.Linear(1024, 2048)
    before = model.weight.detach().clone()
    with watched(model) as sink:
        model(torch.randn(8, 1024) * torch.randn(1024).exp()).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    weight, bias, _ = sink.gradients
    assert before.numel() > gradients.SAMPLE
    assert (weight.sampled, bias.sampled) == (True, False)
    assert weight.update_norm == close_to(norm(model.weight - before), 0.02)
    assert weight.weight_norm == close_to(norm(before), 0.01)
    assert weight.grad_norm == close_to(norm(model.weight.grad))


def test_sparse_frozen_and_unused_parameters():
    model = nn.ModuleDict({"table": nn.Embedding(10, 4, sparse=True), "unused": nn.Linear(2, 2)})
    model["frozen"] = nn.Linear(4, 4).requires_grad_(False)
    with watched(model, roles=["input"]) as sink:
        model["frozen"](model["table"](torch.tensor([1, 1, 7]))).sum().backward()
        dense = model["table"].weight.grad.to_dense()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    table, whole = sink.gradients
    assert table.row_norms == close_to(dense.norm(dim=1).tolist())
    assert (whole.grad_norm, whole.zeros) == (close_to(norm(dense)), 32)


def test_master_weights_and_two_optimizers():
    model = mlp()
    first, second = (
        torch.optim.SGD(model[i].parameters(), lr=lr) for i, lr in ((0, 0.5), (2, 2.0))
    )
    with watched(model) as sink:
        model(inputs(0)).sum().backward()
        expected = norm(*(p.grad for p in model.parameters()))
        for optimizer in (first, second):
            optimizer.step()
            optimizer.zero_grad()
    assert series(sink, "grad_norm") == close_to([expected])
    assert (series(sink, "lr"), series(sink, "lr_1")) == ([0.5], [2.0])
    del first, second, optimizer

    masters = [p.detach().clone() for p in model.parameters()]
    with watched(model) as sink:
        model(inputs(0)).sum().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad
        torch.optim.SGD(masters, lr=0.5).step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
    assert sink.gradients[-1].update_norm == close_to(0.5 * sink.gradients[-1].grad_norm)


def test_a_parameter_that_is_empty_during_the_update_has_no_ratio():
    model, masters = nn.Linear(8, 2), [torch.zeros(3, requires_grad=True)]
    with watched(model, roles=["input"]) as sink:
        model(inputs(0)).sum().backward()
        whole, model.weight.data = model.weight.data, torch.empty(0)
        torch.optim.SGD(masters, lr=0.1).step()
        model.weight.data = whole
    assert (sink.gradients[0].name, sink.gradients[0].update_norm) == ("weight", None)


def test_optimizer_state_on_request():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with watched(model, optimizer_state=True, raw=True, include=["2"]) as sink:
        train_mlp(model, 1, optimizer=optimizer)
    found = {r.site.name: values_of(r) for r in find(sink, "2", "param_state")}
    assert len(found) == 4
    for key in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(found[f"2.weight.{key}"], optimizer.state[model[2].weight][key])


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_flops_equal_torchs_counter_also_on_steps_of_another_shape(architecture, attention):
    shapes, expected = [(2, 12), (3, 20)], []
    options = {"experts_implementation": "eager"} if architecture == "mixtral" else {}
    for shape in shapes:
        batch = tokens(0, *shape)
        with FlopCounterMode(display=False) as counter:
            tiny(architecture, "eager", **options)(batch, labels=batch).loss.backward()
        expected.append(counter.get_total_flops())
    model = tiny(architecture, attention)
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watched(model, include=["lm_head"]) as sink:
        for batch in (tokens(0, *shape) for shape in shapes):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
    seconds = torch.tensor(series(sink, "step_time"))
    assert (seconds * torch.tensor(series(sink, "tokens_per_second"))).round().tolist() == [24, 60]
    flops = seconds * torch.tensor(series(sink, "tflops")) * 1e12
    # The rotary angles are a small product without a gradient.
    assert flops.tolist() == close_to(expected, 1e-3)


def test_scalars_without_watch():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with watched(model, watch=False) as sink:
        for step in range(3):
            time.sleep(0.2 * (step == 1))
            train_mlp(model, 1, optimizer=optimizer)
            schedule.step()
    assert {scalar.name for scalar in sink.scalars} == {"lr", "step_time"}
    assert series(sink, "lr") == [1, 0.5, 0.25]
    assert series(sink, "step_time")[1] >= 0.2
    assert sink.gradients == []


def test_the_loss_is_the_models_until_one_is_logged():
    model, losses = tiny("llama"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watched(model) as sink:
        for step in range(2):
            for seed in range(2):
                losses.append(language_loss(model, seed))
                losses[-1].backward()
            optimizer.step()
            with torch.no_grad():
                language_loss(model, 9)
            if step:
                sink.capture.log(loss=7, lr=8)
    means = torch.stack(losses).detach().reshape(2, 2).mean(1).tolist()
    assert series(sink, "loss") == close_to([means[0], 7])
    assert series(sink, "model_loss") == close_to(means[1:])
    assert series(sink, "lr") == [0.1, 8]


def test_a_scalar_beside_the_predictions_is_the_loss_only_with_targets():
    class Both(nn.Linear):
        def forward(self, x, targets=None):
            y = super().forward(x)
            return y, (y if targets is None else y - targets).square().mean()

    for targets in ((), (torch.ones(5, 2),)):
        with watched(model := Both(8, 2)) as sink:
            scalar = model(inputs(0), *targets)[1]
            scalar.backward()
        assert series(sink, "loss") == [scalar.item()] * len(targets)


def test_the_trainers_filtered_loss_does_not_replace_each_steps_own(tmp_path):
    from transformers import Trainer, TrainingArguments

    model, sink = tiny("llama"), capture.MemorySink()
    model.model.norm.weight.data[0] = torch.nan
    data = [{"input_ids": row, "labels": row} for row in tokens(0, rows=32)]
    options = {"use_cpu": True, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments(tmp_path, max_steps=4, logging_steps=2, **options)
    callback = capture.TrainerCallback(store=sink, watch=True, recipes=[])
    Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    assert str(series(sink, "loss")) == "[nan, nan, nan, nan]"
    assert (len(series(sink, "grad_norm")), series(sink, "trainer_loss")) == (4, [0, 0])


def test_the_loss_is_the_trainers_where_it_counts_all_ranks_tokens(tmp_path, monkeypatch):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in tokens(0, rows=32)]
    options = {"use_cpu": True, "save_strategy": "no", "report_to": [], "logging_steps": 1}
    arguments = TrainingArguments(tmp_path, max_steps=1, gradient_accumulation_steps=2, **options)
    arguments.average_tokens_across_devices, sink = True, capture.MemorySink()
    callback = capture.TrainerCallback(store=sink, watch=True, recipes=[])
    trainer = Trainer(tiny("llama"), arguments, train_dataset=data, callbacks=[callback])
    monkeypatch.setattr(type(trainer.accelerator), "num_processes", 2)
    trainer.train()
    assert series(sink, "loss") == pytest.approx([trainer.state.log_history[0]["loss"]], 1e-4)
