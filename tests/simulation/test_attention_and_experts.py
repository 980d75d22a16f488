import math

import pytest
import torch
import torch.nn.functional as functional
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import numscope
from numscope.simulation import replacements
from tests.capture.loops import ARCHITECTURES, language_loss, tiny
from tests.simulation.oracles import (
    assert_equal,
    assert_same_but_for_order,
    heavy,
    mxfp4,
    ours,
    product,
    results,
)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def eager(query, key, value):
    return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1) @ value


def written_out(first, second, bias=0.0):
    def attend(query, key, value):
        scores = product(query, key, first) / math.sqrt(query.shape[-1]) + bias
        return product(scores.softmax(-1), value.mT, second)

    return attend


def heads(count=3, queries=40, keys=72, width=64):
    sizes = (queries, keys, keys)
    return [heavy(2, count, rows, width, seed=seed) / 4 for seed, rows in enumerate(sizes)]


def simulated(function, inputs, recipe="mxfp4", products="attention"):
    model = Wrapped(function)
    with numscope.simulate(model, recipe, products=products):
        return results(model, *inputs)


@pytest.mark.parametrize("function", [eager, functional.scaled_dot_product_attention])
@pytest.mark.parametrize("products", ["attention", "qk", "pv"])
def test_both_products_are_those_of_torchaos_operands(function, products):
    roundings = [mxfp4 if products in ("attention", own) else torch.clone for own in ("qk", "pv")]
    expected = results(written_out(*roundings), *heads())
    assert_same_but_for_order(simulated(function, heads(), products=products), expected)


@settings(max_examples=25)
@given(
    st.sampled_from(["mxfp4", "fp8_rowwise", "fp8_block2d:block=16", "int8:group=16", "hif8"]),
    st.integers(1, 48),
    st.integers(2, 48),
    st.sampled_from([4, 16, 64]),
)
def test_no_block_crosses_from_one_head_to_the_next(recipe, queries, keys, width):
    """The heads' sizes differ by far, so a block that joined two would wipe one out."""
    sizes = torch.tensor([1.0, 2.0**-12, 2.0**-6]).view(3, 1, 1)
    inputs = [x * sizes for x in heads(3, queries, keys, width)]
    together = simulated(eager, inputs, recipe)
    expected = results(written_out(ours(recipe), ours(recipe)), *inputs)
    for head in range(3):
        assert_same_but_for_order([x[:, head] for x in together], [x[:, head] for x in expected])


def test_one_scale_of_the_tensor_covers_all_heads():
    def whole(x):
        return numscope.quantize(x, "fp8")

    expected = results(written_out(whole, whole), *heads())
    assert_same_but_for_order(simulated(eager, heads(), "fp8"), expected)


SHOWN = heavy(2, 1, 40, 72) > -0.5
SHOWN[0, 0, 3] = False
OPTIONS = {
    "causal": {"is_causal": True},
    "a row masked entirely": {"attn_mask": SHOWN},
    "added mask": {"attn_mask": heavy(40, 72), "scale": 0.3},
    "grouped queries": {"enable_gqa": True},
    "dropout": {"dropout_p": 0.5},
}


@pytest.mark.parametrize("case", OPTIONS)
def test_with_a_recipe_that_keeps_every_value_it_is_torchs_attention(case):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(*inputs):
        torch.manual_seed(0)
        return functional.scaled_dot_product_attention(*inputs, **OPTIONS[case])

    query, key, value = heads(4)
    inputs = (query, key[:, :2], value[:, :2]) if "grouped" in case else (query, key, value)
    wide = numscope.define_recipe("e8m22", exponent_bits=8, mantissa_bits=22, specials="ieee")
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(attend, *inputs)
    for found, wanted in zip(simulated(attend, inputs, wide), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(simulated(attend, inputs)[0], expected[0], atol=1e-2)


def test_large_attention_keeps_no_probabilities_and_gives_the_same_bits(monkeypatch):
    def attend(*inputs):
        torch.manual_seed(0)
        return functional.scaled_dot_product_attention(*inputs, dropout_p=0.1, is_causal=True)

    def run():
        shapes = []

        def pack(x):
            shapes.append(x.shape[-2:])
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            return simulated(attend, heads(), "te_nvfp4"), (40, 72) in shapes

    kept, saved_before = run()
    monkeypatch.setattr(replacements, "MAX_KEPT", 1000)
    again, saved_after = run()
    assert (saved_before, saved_after) == (True, False)
    assert_equal(again, kept)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_is_opened_up(need_weights):
    torch.manual_seed(0)
    layer, x = nn.MultiheadAttention(64, 1, bias=False), heavy(40, 64)

    def attend(x, packed, out):
        inputs = (part[None] for part in product(x, packed, mxfp4).chunk(3, -1))
        return product(written_out(mxfp4, mxfp4)(*inputs)[0], out, mxfp4)

    def call(x):
        x = x[:, None]
        return layer(x, x, x, need_weights=need_weights)[0][:, 0]

    with numscope.simulate(layer, "mxfp4", products="both"):
        found = results(call, x, parameters=layer.parameters())
    assert_same_but_for_order(found, results(attend, x, *layer.parameters()))


def test_an_encoder_in_evaluation_does_not_escape_into_its_fused_kernel():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), heavy(2, 8, 32)
    with numscope.simulate(layer, "mxfp4", products="both"):
        training = layer(x)
        with torch.no_grad():
            torch.testing.assert_close(layer.eval()(x), training)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kind", ["sdpa", "eager"])
@pytest.mark.parametrize("products", ["linear", "attention", "both"])
def test_every_product_of_a_real_architecture_is_found(architecture, kind, products, warnings_of):
    model, expected = tiny(architecture, kind), set()
    for name, module in model.named_modules():
        of = type(module).__name__
        if products != "attention" and of.endswith(("Linear", "Conv1D", "Router", "Experts")):
            expected.add((name, "linear"))
        if products != "linear" and of.endswith("Attention"):
            expected |= {(name, "qk"), (name, "pv")}
    with numscope.simulate(model, "mxfp8", products=products) as simulation:
        language_loss(model, 0).backward()
    assert {(r.module, r.product) for r in simulation.coverage() if r.wgrad == "mxfp8"} == expected
    assert warnings_of() == ""


COUNTS = [40, 0, 7, 33]
CHOSEN = torch.repeat_interleave(torch.tensor(COUNTS))


class Experts(nn.Module):
    def __init__(self, how):
        super().__init__()
        sizes = torch.tensor([1.0, 1.0, 0.01, 50.0]).view(4, 1, 1)
        self.weight, self.how = nn.Parameter(heavy(4, 64, 96, seed=1) * sizes), how

    def forward(self, x):
        return self.how(x, self.weight)


WAYS = {
    "grouped": lambda x, w: functional.grouped_mm(
        x, w.mT, offs=torch.tensor(COUNTS).cumsum(0).int()
    ),
    "gathered": lambda x, w: torch.bmm(w[CHOSEN], x[:, :, None])[:, :, 0],
    "gathered on the right": lambda x, w: torch.bmm(x[:, None], w[CHOSEN].mT)[:, 0],
    "loop": lambda x, w: torch.cat(
        [functional.linear(part, w[e]) for e, part in enumerate(x.split(COUNTS))]
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("recipe", "rounding"), [("mxfp4", mxfp4), ("fp8", ours("fp8"))])
def test_each_expert_is_a_product_of_its_own(way, recipe, rounding):
    def one_by_one(x, w):
        parts = enumerate(x.split(COUNTS))
        return torch.cat([product(part, w[e], rounding) for e, part in parts if len(part)])

    layer, x = Experts(WAYS[way]), heavy(sum(COUNTS), 96)
    with numscope.simulate(layer, recipe):
        found = results(layer, x, parameters=[layer.weight])
    assert_same_but_for_order(found, results(one_by_one, x, layer.weight))


def test_experts_with_one_batch_each():
    layer, x = Experts(lambda x, w: x @ w.mT), heavy(4, 24, 96)
    with numscope.simulate(layer, "fp8"):
        found = results(layer, x, parameters=[layer.weight])
    expected = results(lambda x, w: product(x, w, ours("fp8")), x, layer.weight)
    assert_same_but_for_order(found, expected)


def test_transformers_three_ways_to_run_experts_agree():
    found = []
    for way in ("grouped_mm", "batched_mm", "eager"):
        model = tiny("mixtral", experts_implementation=way)
        with numscope.simulate(model, layers={"*.experts": "fp8"}):
            language_loss(model, 0).backward()
        found.append(model.model.layers[1].mlp.experts.down_proj.grad)
    plain = tiny("mixtral")
    language_loss(plain, 0).backward()
    error = (plain.model.layers[1].mlp.experts.down_proj.grad - found[0]).norm()
    assert error > 0.02 * found[0].norm()
    assert max((other - found[0]).norm() for other in found[1:]) < 0.01 * error
