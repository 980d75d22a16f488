"""Captured tensors are the ones that the GEMMs saw."""

import math

import pytest
import torch
import torch.nn.functional as functional
from torch import nn
from torch.utils.checkpoint import checkpoint

import numscope
from numscope.capture.taps import probabilities
from tests.capture.loops import (
    ATTENTION_ROLES,
    EXPERTS,
    LINEAR_ROLES,
    captured,
    captured_identically,
    counts_of,
    find,
    inputs,
    language_loss,
    mlp,
    tiny,
    tokens,
    train,
    value,
    values_of,
)
from tests.kernels.engines import assert_same_record
from tests.marks import thorough
from tests.tensor_statistics import assert_statistics_of

close = torch.testing.assert_close


def assert_is_a_linear_layer(roles, bias=0):
    x, w, y, dy, dx, dw = (roles[role].float() for role in LINEAR_ROLES)
    close(y, x @ w.T + bias)
    close(dx, dy @ w)
    close(dw, dy.flatten(0, -2).T @ x.flatten(0, -2))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8), "strided"])
def test_six_roles_of_a_linear_layer(shape, bias):
    layer = nn.Linear(8, 3, bias=bias)
    x = inputs(0, (5, 2, 8)).transpose(0, 1) if shape == "strided" else inputs(0, shape)
    x.retain_grad()
    with captured(layer, raw=True) as sink:
        y = layer(x)
        y.backward(dy := inputs(1, y.shape).detach())
    wanted = dict(
        zip(LINEAR_ROLES, (x, layer.weight, y, dy, x.grad, layer.weight.grad), strict=True)
    )
    assert [record.site.role for record in sink.tensors] == list(LINEAR_ROLES)
    for record in sink.tensors:
        assert torch.equal(values_of(record), wanted[record.site.role])
        assert_statistics_of(wanted[record.site.role], record.summary)
    assert [(r.site.direction, r.site.phase, r.site.execution_order) for r in sink.tensors] == [
        ("forward", "pre", 0), ("forward", "pre", 1), ("forward", "post", 2),
        ("backward", "pre", 3), ("backward", "post", 4), ("backward", "post", 5),
    ]  # fmt: skip


def test_conv1d_weights_are_output_by_input():
    model = tiny("gpt2")
    layer = model.transformer.h[0].mlp.c_fc
    with captured(model, raw=True, include="*.0.mlp.c_fc", recipes=["mxfp4"]) as sink:
        language_loss(model, 0).backward()
    roles = {record.site.role: values_of(record) for record in sink.tensors}
    assert_is_a_linear_layer(roles, layer.bias)
    assert torch.equal(roles["grad_weight"], layer.weight.grad.T)
    fprop, dgrad = find(sink, "transformer.h.0.mlp.c_fc", "weight")[0].errors
    assert (fprop.gemm, dgrad.gemm) == ("fprop", "dgrad")
    by_input_features = numscope.measure(layer.weight, "mxfp4", axis=0)["mxfp4"]
    assert fprop.error_energy == pytest.approx(by_input_features.error_energy, rel=1e-12)


def test_in_place_relu_spoils_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
    nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
    with captured(model, raw=True, include=["0", "1"]) as sink:
        model(torch.tensor([[[2.0, -3.0]]])).sum().backward()
    assert find(sink, "0", "output")[0].summary.min == -3
    assert value(sink, "0", "grad_output").flatten().tolist() == [1, 0]
    assert value(sink, "1", "input").flatten().tolist() == [2, -3]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_forward_is_recorded_once(reentrant):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x):
            def pair(x):
                return self.layer(checkpoint(self.layer, x, use_reentrant=reentrant))

            x = checkpoint(self.layer, x, use_reentrant=reentrant)
            return checkpoint(pair, x, use_reentrant=reentrant)

    model = Twice()
    with captured(model, raw=True) as sink:
        model(inputs(0)).square().sum().backward()
    assert len(sink.tensors) == 18
    for call in range(3):
        roles = {role: value(sink, "layer", role, call=call) for role in LINEAR_ROLES}
        assert_is_a_linear_layer(roles, model.layer.bias)


def test_a_checkpoint_around_the_whole_model_is_no_evaluation():
    model = mlp()
    with captured(model) as sink:
        checkpoint(model, inputs(0), use_reentrant=True).sum().backward()
    assert len(counts_of(sink.tensors)) == len(sink.tensors) == 12


def test_a_tied_heads_gradient_is_its_own_and_the_parameters_is_the_sum():
    model = tiny("llama")
    with captured(model, raw=True, include=["lm_head", "*embed_tokens"]) as sink:
        language_loss(model, 0).backward()
        gradient = model.lm_head.weight.grad.clone()
        torch.optim.SGD(model.parameters()).step()
    assert_is_a_linear_layer({role: value(sink, "lm_head", role) for role in LINEAR_ROLES})
    assert torch.equal(value(sink, "model.embed_tokens", "param_grad"), gradient)
    assert not torch.allclose(value(sink, "lm_head", "grad_weight"), gradient)
    assert torch.equal(value(sink, "model.embed_tokens", "input"), tokens(0))


def test_any_module_can_be_included_for_its_own_gradients():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(2, 2, 3, groups=2), nn.RMSNorm(6)

        def forward(self, x):
            h = self.conv(x)
            return h + self.norm(h).relu_()

    model, x = Residual(), inputs(0, (3, 2, 8))
    with captured(model, raw=True, include=["conv", "norm"]) as sink:
        model(x).square().sum().backward()
    h = value(sink, "norm", "input").requires_grad_()
    [own] = torch.autograd.grad(model.norm(h), h, value(sink, "norm", "grad_output"))
    close(value(sink, "norm", "grad_input"), own)
    assert torch.equal(value(sink, "conv", "grad_input"), x.grad)
    assert {error.recipe for record in sink.tensors for error in record.errors} == {"bf16", "fp16"}


def padded_loss(model, mask):
    batch = tokens(0)
    return model(batch, attention_mask=mask, labels=batch.masked_fill(mask == 0, -100)).loss


MASK = torch.tensor([[1] * 12, [1] * 6 + [0] * 6])


@pytest.mark.parametrize("mask", [torch.ones(2, 12, dtype=torch.long), MASK])
def test_recomputed_attention_equals_eager_attention(mask):
    found = {}
    for attention in ("eager", "sdpa"):
        model = tiny("llama", attention)
        with captured(model, raw=True, include="*.1.self_attn") as sink:
            padded_loss(model, mask).backward()
        found[attention] = {r.site.role: r for r in sink.tensors if r.site.direction}
    hidden = {"probs", "grad_probs", "grad_scores"}
    assert {role for role, r in found["sdpa"].items() if r.site.recomputed} == hidden
    assert not any(record.site.recomputed for record in found["eager"].values())
    for role in ATTENTION_ROLES:
        eager, fused = values_of(found["eager"][role]), values_of(found["sdpa"][role])
        if eager.shape != fused.shape:
            # The kernel shares each key and value head; eager attention repeats them.
            groups = eager.unflatten(1, (2, 2))
            eager = groups.sum(2) if role.startswith("grad") else groups[:, :, 0]
        close(fused, eager, rtol=1e-4, atol=1e-5 * eager.abs().max().item())


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, **self.options)


def test_blocks_stay_within_each_head():
    model, x = Attention(is_causal=True), inputs(0, (2, 3, 20, 16)) * 10.0 ** inputs(1, (3, 1, 1))
    recipes = ["mxfp4", "int4", "fp8_rowwise", "fp8_block2d"]
    with captured(model, recipes=recipes, raw=True) as sink:
        model(x, x, x).sum().backward()
    assert set(counts_of(sink.tensors).values()) == {1}
    assert len(sink.tensors) == len(ATTENTION_ROLES)
    for error in find(sink, "", "value")[0].errors:
        heads = [
            numscope.measure(head, error.recipe, error.axis or 0 if error.axis != -1 else -1)
            for head in x.flatten(0, 1)
        ]
        assert error.gemm == {0: "fprop", -1: "dgrad", None: None}[error.axis]
        assert (error.numel, error.blocks) == (
            x.numel(),
            sum(h[error.recipe].blocks for h in heads),
        )
        assert error.error_energy == pytest.approx(sum(h[error.recipe].error_energy for h in heads))


@pytest.mark.parametrize("piece", [300 * 40 * 2, 128 * 40])
def test_probabilities_in_pieces_equal_those_made_at_once(monkeypatch, piece):
    mask = torch.rand(300, 40, generator=torch.Generator().manual_seed(0)) > 0.3
    mask[7] = False
    model, results = Attention(attn_mask=mask, enable_gqa=True, dropout_p=0.1), []
    query, key = inputs(0, (2, 4, 300, 8)).round(), inputs(1, (2, 2, 40, 8)).round()
    for size in (probabilities.PIECE, piece):
        monkeypatch.setattr(probabilities, "PIECE", size)
        with captured(model, roles=["probs"], recipes=["fp8", "nvfp4", "fp8_delayed"]) as sink:
            for _ in range(2):
                model(query, key, key)
        results.append(sink.tensors[1])
    whole, cut = results
    assert (whole.summary.nans, whole.summary.l1) == (0, pytest.approx(2 * 4 * 299))
    for left, right in zip((cut.summary, *cut.errors), (whole.summary, *whole.errors), strict=True):
        assert_same_record(left, right, sums=1e-9)


@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention(need_weights):
    def build():
        torch.manual_seed(0)
        return nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)

    def loss_of(model, seed):
        x = inputs(seed, (3, 5, 8))
        return model(x, x, x, need_weights=need_weights)[0].square().sum()

    sink = captured_identically(build, lambda model: train(model, 1, 1, loss_of))
    found = [
        (r.site.module, r.site.component, r.site.role) for r in sink.tensors if r.site.direction
    ]
    wanted = [("", "attention_core", role) for role in ATTENTION_ROLES]
    wanted += [(module, None, role) for module in ("", "out_proj") for role in LINEAR_ROLES]
    assert sorted(found, key=str) == sorted(wanted, key=str)
    assert all(weight.captured for weight in sink.capture.coverage())


def test_flex_attention_gives_its_inputs_and_output():
    from torch.nn.attention.flex_attention import flex_attention

    class Flex(nn.Module):
        def forward(self, x):
            return flex_attention(x, 2 * x, 3 * x)

    model, x = Flex(), inputs(0, (1, 2, 16, 16)).detach()
    with captured(model, raw=True) as sink:
        output = model(x)
    assert [record.site.role for record in sink.tensors] == ["query", "key", "value", "output"]
    assert torch.equal(value(sink, "", "key"), 2 * x)
    close(value(sink, "", "output"), output)


def test_flash_attentions_op_gives_its_inputs_and_output():
    # A stand-in with the name and the layout of the flash-attn package's op, which needs a GPU.
    @torch.library.custom_op("stand_in::_flash_attn_forward", mutates_args=())
    def flash(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return q + k + v, q.sum(-1)

    class Flash(nn.Module):
        def forward(self, x):
            return torch.ops.stand_in._flash_attn_forward(x, 2 * x, 3 * x)[0]

    model, x = Flash(), inputs(0, (2, 5, 3, 8)).detach()
    with captured(model, raw=True) as sink:
        output = model(x)
    assert torch.equal(value(sink, "", "key"), 2 * x.transpose(1, 2))
    assert torch.equal(value(sink, "", "output"), output.transpose(1, 2))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_each_expert_of_a_fused_weight_has_its_own_records(implementation):
    model = tiny("mixtral", experts_implementation=implementation)
    experts, name = model.model.layers[0].mlp.experts, "model.layers.0.mlp.experts"
    with captured(model, raw=True, include=name) as sink:
        language_loss(model, 0).backward()
    for parameter in ("gate_up_proj", "down_proj"):
        total, weights = 0, getattr(experts, parameter)
        for expert in range(EXPERTS):
            site = {"expert": expert, "name": f"{name}.{parameter}"}
            roles = {role: value(sink, name, role, **site) for role in LINEAR_ROLES}
            assert_is_a_linear_layer(roles)
            assert torch.equal(roles["weight"], weights[expert])
            close(roles["grad_weight"], weights.grad[expert])
            total += find(sink, name, "grad_weight", **site)[0].site.tokens
        assert total == 2 * tokens(0).numel()


def test_an_expert_with_no_tokens_has_empty_records():
    model = tiny("mixtral")
    with captured(model, include="*.0.mlp.experts", roles=["input"]) as sink:
        model(tokens(0, 1, 1)).logits.sum().backward()
    assert sorted(record.site.tokens for record in sink.tensors) == [0] * 4 + [1] * 4


def test_components_are_told_apart():
    model = tiny("deepseek_v2")
    with captured(model, roles=["output"]) as sink:
        language_loss(model, 0)
    found = {(r.site.module.removeprefix("model.layers."), r.site.component) for r in sink.tensors}
    assert found >= {
        ("0.self_attn.kv_b_proj", "attention"),
        ("0.self_attn", "attention_core"),
        ("0.mlp.gate_proj", "mlp"),
        ("1.mlp.gate", "router"),
        ("1.mlp.experts", "routed_expert"),
        ("1.mlp.shared_experts.gate_proj", "shared_expert"),
        ("lm_head", "head"),
    }


@pytest.mark.parametrize(
    "architecture", ["gpt_neox", thorough("qwen3_moe"), "gpt_oss", "gemma2", "opt"]
)
def test_other_architectures_work_untouched(architecture):
    def build():
        return tiny(architecture, "eager")

    sink = captured_identically(build, lambda model: train(model, 1, 1))
    missed = [weight.name for weight in sink.capture.coverage() if not weight.captured]
    assert all("embed" in name or name.endswith("bias") for name in missed)
    assert sum(record.site.role == "grad_probs" for record in sink.tensors) == 2


def test_padding_is_left_out_of_statistics_but_not_of_recipes():
    model, name = tiny("llama"), "model.layers.1.mlp.up_proj"
    with captured(model, raw=True, skip_padding=True, recipes=["mxfp8"]) as sink:
        padded_loss(model, MASK).backward()
    for role in ("input", "grad_output"):
        [record] = find(sink, name, role)
        real = numscope.summarize(values_of(record)[MASK.bool()])
        assert (record.summary.numel, record.summary.zeros) == (real.numel, real.zeros)
        assert record.summary.fingerprint == real.fingerprint
        assert record.summary.kurtosis == pytest.approx(real.kurtosis, rel=1e-9)
        assert record.errors[0].numel == math.prod(record.summary.shape) == real.numel * 24 // 18
    assert find(sink, "model.layers.1.self_attn", "query")[0].summary.numel == 18 * 32


def test_a_shared_input_is_measured_again_once_it_has_changed():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8).requires_grad_(False) for _ in range(3))

        def forward(self, x):
            return self.layers[0](x) + self.layers[1](x) + self.layers[2](x.mul_(2))

    model = Shared()
    with captured(model, roles=["input"]) as sink:
        model(torch.ones(2, 8))
    assert [record.summary.max for record in sink.tensors] == [1, 1, 2]
