"""Loops and layers of the kinds that users of other tools have reported wrong results for."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from numscope import capture
from tests.capture.loops import (
    LINEAR_ROLES,
    captured,
    captured_identically,
    every_table,
    find,
    inputs,
    language_loss,
    mlp,
    mlp_loss,
    tiny,
    train_mlp,
    value,
    values_of,
)
from tests.health.watching import alerts, of_kind, series, watched


@pytest.mark.parametrize("keyword", [False, True])
@pytest.mark.quick
def test_a_closure_gives_what_the_same_loop_gives_without_one(keyword):
    def records(with_closure):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())

        def closure():
            optimizer.zero_grad()
            mlp_loss(model, 0).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            return "the closure's result"

        everything = {"watch": True, "sensitivity": True, "optimizer_state": True}
        with captured(model, recipes=["fp8"], **everything) as sink:
            for _ in range(3):
                if with_closure:
                    result = optimizer.step(closure=closure) if keyword else optimizer.step(closure)
                    assert result == "the closure's result"
                else:
                    closure(), optimizer.step()
        return every_table(sink)

    assert all(records(False).values())
    assert records(True) == records(False)


def test_lbfgs_is_recorded_at_the_weights_that_its_step_began_with():
    model = mlp()
    optimizer, before = torch.optim.LBFGS(model.parameters(), max_iter=3), mlp()
    mlp_loss(before, 0).backward()

    def closure():
        optimizer.zero_grad()
        (loss := mlp_loss(model, 0)).backward()
        return loss

    with captured(model, raw=True, watch=True) as sink:
        optimizer.step(closure)
    assert torch.equal(value(sink, "0", "param", name="0.weight"), before[0].weight)
    assert torch.equal(value(sink, "0", "param_grad", name="0.weight"), before[0].weight.grad)
    whole = nn.utils.get_total_norm([p.grad for p in before.parameters()])
    assert series(sink, "grad_norm") == [pytest.approx(whole.item())]


def test_optimizers_that_step_inside_backward_give_every_gradient():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    optimizers = {p: torch.optim.AdamW([p]) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    with captured(model) as sink:
        for seed in range(3):
            mlp_loss(model, seed).backward()
    assert sum(record.site.role == "param_grad" for record in sink.tensors) == 18


def test_a_parameter_that_no_optimizer_holds_is_recorded_too():
    model = mlp()
    with captured(model, roles=["param"]) as sink:
        train_mlp(model, 2, optimizer=torch.optim.SGD(model[2].parameters()))
    assert [r.site.step for r in find(sink, "0", "param", name="0.weight")] == [0, 1]


def test_an_optimizer_that_is_given_the_models_parameters_later_ends_steps():
    model, other = mlp(), mlp()
    optimizer = torch.optim.SGD(other.parameters())
    with captured(model, roles=["input"], include="0") as sink:
        optimizer.step()
        optimizer.add_param_group({"params": list(model.parameters())})
        train_mlp(model, 3, optimizer=optimizer)
    assert [record.site.step for record in sink.tensors] == [0, 1, 2]


class GroupedExperts(nn.Module):
    """32 rows go to two experts. The 16 after them hold NaN, as a padded buffer's may."""

    def __init__(self, slices):
        super().__init__()
        self.weight, self.slices = nn.Parameter(torch.randn(2, 16, 16) / 4), slices

    def forward(self, x):
        ends = torch.tensor([16, 32], dtype=torch.int32)
        y = nn.functional.grouped_mm(x.bfloat16(), self.weight.bfloat16().mT, offs=ends).float()
        return y[:32] if self.slices else torch.cat([y[:32], y.new_full((16, 16), math.nan)])


class PaddedMixture(nn.Module):
    def __init__(self, slices):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)
        self.experts = GroupedExperts(slices)

    def forward(self, x):
        padded = torch.cat([self.first(x), x.new_full((16, 16), math.nan)])
        return self.last(self.experts(padded)[:32])


def train_on(model, x, steps=3, before=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        before(step)
        model(x)[:32].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("alone", [False, True])
def test_nan_in_the_spare_rows_of_experts_is_no_fault(slices, alone):
    model, x = PaddedMixture(slices), inputs(0, (32, 16))
    if alone:
        model, x = model.experts, torch.cat([x.detach(), torch.full((16, 16), math.nan)])
    with watched(model) as sink:
        train_on(model, x)
    assert sink.events == []
    assert not any(record.summary.nans for record in sink.tensors)


@pytest.mark.parametrize("culprit", ["first", "experts", "last"])
def test_a_real_nan_is_located_beside_spare_rows(culprit):
    model = PaddedMixture(slices=False)

    def plant(step):
        if step == 2:
            getattr(model, culprit).weight.data.view(-1)[0] = math.nan

    with watched(model) as sink:
        train_on(model, inputs(0, (32, 16)), before=plant)
    assert [(e.step, e.module, e.role) for e in sink.events if e.alert] == [(2, culprit, "weight")]


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class MasksNan(nn.Module):
    def __init__(self, trains_through):
        super().__init__()
        self.first, self.root, self.last = nn.Linear(8, 8), Root(), nn.Linear(8, 8)
        self.trains_through = trains_through

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.root(x if self.trains_through else x.detach()).nan_to_num())


def test_a_masked_nan_is_stored_once_and_raises_no_alert():
    with watched(model := MasksNan(trains_through=False)) as sink:
        train_mlp(model, 3)
    assert alerts(sink) == []
    assert [(e.step, e.module) for e in of_kind(sink, "contained_nonfinite")] == [(0, "root")]


@pytest.mark.quick
def test_a_masked_nan_that_spoils_gradients_is_an_alert():
    with watched(model := MasksNan(trains_through=True)) as sink:
        train_mlp(model, 1)
    assert [(e.kind, e.module) for e in sink.events if e.alert] == [("first_nonfinite", "root")]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.quick
def test_two_backward_passes_are_kept_apart_and_add_up(reentrant):
    model, x = mlp(), inputs(0)
    with captured(model, raw=True, sensitivity=True, recipes=["fp8"]) as sink:
        y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        y.square().mean().backward(retain_graph=True)
        y.abs().mean().backward()
    parts = find(sink, "0", "grad_weight")
    assert [record.site.call for record in parts] == [0, 1]
    assert [record.site.call for record in find(sink, "0", "grad_output")] == [0, 1]
    torch.testing.assert_close(sum(map(values_of, parts)), model[0].weight.grad)
    assert [s.call for s in sink.sensitivity if (s.module, s.gemm) == ("0", "wgrad")] == [0, 1]


def test_a_gradient_penalty_marks_its_layers_as_not_captured():
    model, x, sink = mlp(), inputs(0), capture.MemorySink()
    with capture.attach(model, sink, strict=True) as cap:
        y = model(x)
        [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
        (y.mean() + slope.square().sum()).backward()
    assert {record.site.direction for record in sink.tensors} == {"forward"}
    assert {(miss.module, miss.role) for miss in sink.missed} == {
        (module, role) for module in "02" for role in LINEAR_ROLES[3:]
    }
    assert [weight.captured for weight in cap.coverage()] == [False, False]
    assert "gradient penalty" in cap.coverage()[0].reason


def wide_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16))


def check_operands(model, weight, trained):
    """Of the first layer, against plain hooks on its input and output."""
    x, seen = inputs(0, (16, 32)), {}
    model[0].register_forward_hook(lambda _, __, y: (y.retain_grad(), seen.update(y=y))[1])
    with captured(model, raw=True, watch=True, sensitivity=True, recipes=["fp8"]) as sink:
        model(x).square().mean().backward()
        sink.capture.step()
    wanted = {"input": x, "weight": weight, "output": seen["y"]}
    wanted |= {"grad_output": seen["y"].grad, "grad_input": x.grad}
    wanted |= {"grad_weight": model[0].weight.grad} if trained else {}
    found = {role: value(sink, "0", role) for role in LINEAR_ROLES if find(sink, "0", role)}
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert sink.missed == []
    assert all(weight.captured for weight in sink.capture.coverage())
    assert "0" in {score.module for score in sink.sensitivity}


def as_float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))


def test_torchaos_float8_layers_give_their_operands_before_rounding():
    model = as_float8(wide_mlp())
    check_operands(model, model[0].weight, trained=True)
    captured_identically(
        lambda: as_float8(wide_mlp()), lambda model: train_on(model, inputs(0, (32, 32)))
    )


def test_a_frozen_int8_layer_gives_its_dequantized_weight():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, original = wide_mlp(), wide_mlp()[0].weight
    quantize_(model, Int8WeightOnlyConfig(), filter_fn=lambda _, name: name == "0")
    weight = model[0].weight.dequantize()
    assert 0 < (weight - original).abs().max() < original.abs().max() / 127
    check_operands(model, weight, trained=False)


def test_a_sparse_gradient_has_the_dense_ones_statistics():
    def gradient_record(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(10, 4, sparse=sparse), nn.Linear(4, 2))
        with captured(model, watch=True) as sink:
            model(torch.tensor([3, 3, 3, 7, 9])).square().sum().backward()
            torch.optim.SGD(model.parameters()).step()
        [record] = find(sink, "0", "param_grad")
        [piece] = [piece for piece in sink.gradients if piece.module == "0"]
        return dataclasses.replace(record.summary, fingerprint=None), piece.zeros

    assert gradient_record(sparse=True) == gradient_record(sparse=False)
    assert gradient_record(sparse=True)[1] == 7 * 4


def test_a_head_run_in_chunks_counts_each_token_once():
    model = tiny("llama")
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.randint(64, (1, 32))
    with captured(model, watch=True, sensitivity=True, recipes=["fp8"]) as sink:
        hidden = model.model(ids).last_hidden_state
        cut = hidden.detach().requires_grad_()
        for chunk in cut.chunk(4, 1):
            model.lm_head(chunk).square().sum().backward()
        hidden.backward(cut.grad)
        optimizer.step()
    [rate], [seconds] = series(sink, "tokens_per_second"), series(sink, "step_time")
    assert rate * seconds == pytest.approx(32)
    head = [(r.site.micro_batch, r.site.call) for r in find(sink, "lm_head", "input")]
    assert head == [(0, call) for call in range(4)]
    assert {s.labelled_tokens for s in sink.sensitivity if s.module != "lm_head"} == {32}


@pytest.mark.parametrize("pattern", ["*", "model.layers.1.*"])
def test_a_pattern_selects_every_module_that_it_matches(pattern):
    model = tiny("llama")
    with captured(model, include=[pattern]) as sink:
        language_loss(model, 0).backward()
    called = {name for name, m in model.named_modules() if not isinstance(m, nn.ModuleList)}
    wanted = {name for name in called if name.startswith(pattern[:-1])}
    assert {record.site.module for record in sink.tensors} == wanted
    assert len(find(sink, "model.layers.1.self_attn", "output")) == 1
