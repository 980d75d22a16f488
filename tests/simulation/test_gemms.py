"""Each GEMM of a linear layer, against products of operands that torchao rounded."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as functional
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import numscope
from numscope.formats import RECIPES, parse_recipe
from numscope.kernels.reduction import rounded
from tests.kernels.engines import REFERENCE, engine_named
from tests.simulation.oracles import (
    TORCHAO,
    WrittenOut,
    assert_equal,
    assert_same_but_for_order,
    heavy,
    mxfp4,
    mxfp8,
    ours,
    product,
    results,
)

GEMMS = ("fprop", "dgrad", "wgrad")


def linear(inputs=96, outputs=64, bias=False):
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.weight.data = heavy(outputs, inputs, seed=1)
    return layer


def simulated(layer, x, plan=None, **keys):
    with numscope.simulate(layer, plan, **keys):
        return results(layer, x, parameters=layer.parameters())


@pytest.mark.parametrize("recipe", TORCHAO)
def test_each_gemm_is_a_product_of_torchaos_operands(recipe):
    layer, x = linear(), heavy(128, 96)
    expected = results(lambda x, w: product(x, w, TORCHAO[recipe]), x, layer.weight)
    assert_same_but_for_order(simulated(layer, x, recipe), expected)


@pytest.mark.parametrize("recipes", list(itertools.permutations(["mxfp4", "mxfp8", "none"])))
@pytest.mark.quick
def test_each_gemm_has_its_own_recipe(recipes):
    layer, x = linear(), heavy(128, 96)
    roundings = [TORCHAO[recipe] for recipe in recipes]
    expected = results(lambda x, w: WrittenOut.apply(x, w, *roundings), x, layer.weight)
    found = simulated(layer, x, default=dict(zip(GEMMS, recipes, strict=True)))
    assert_same_but_for_order(found, expected)
    # The GEMM that is left alone keeps every bit.
    plain, untouched = results(layer, x, parameters=[layer.weight]), recipes.index("none")
    assert [torch.equal(a, b) for a, b in zip(found, plain, strict=True)] == [
        index == untouched for index in range(3)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_layer_equals_torchaos_emulated_one(dtype):
    from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
    from torchao.quantization.quantize_.common.kernel_preference import KernelPreference

    layer, x = linear().to(dtype), heavy(4, 32, 96).to(dtype)
    theirs = MXFP8Linear(96, 64, bias=False, kernel_preference=KernelPreference.EMULATED)
    theirs.weight = nn.Parameter(layer.weight.detach().clone())
    assert_equal(simulated(layer, x, "mxfp8"), results(theirs, x, parameters=[theirs.weight]))


@settings(max_examples=40)
@given(
    st.sampled_from(list(RECIPES)),
    st.lists(st.integers(0, 40), min_size=0, max_size=2),
    st.integers(1, 150),
    st.integers(1, 70),
    st.booleans(),
)
def test_any_recipe_on_any_shape(recipe, batch, inputs, outputs, strided):
    layer, x = linear(inputs, outputs), heavy(*batch, inputs)
    x = x.mT.contiguous().mT if strided and batch else x

    def written_out(x, w):
        rows = product(x.reshape(x.shape[:-1].numel(), inputs), w, ours(recipe))
        return rows.reshape(*batch, outputs)

    found, expected = simulated(layer, x, recipe), results(written_out, x, layer.weight)
    if x.numel():
        assert_same_but_for_order(found, expected)
    else:
        assert_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "of_input", "of_weight", "of_gradient"),
    [
        ("te_current", "fp8", "fp8", "fp8_e5m2"),
        ("te_mxfp8", *["mxfp8:variant=te"] * 3),
        ("deepseek", *(f"fp8_block{shape}:variant=deepseek" for shape in ("", "2d", ""))),
    ],
)
def test_a_preset_gives_each_operand_its_recipe(name, of_input, of_weight, of_gradient):
    q = numscope.quantize
    layer, x, g = linear(256, 160), heavy(200, 256), heavy(200, 160, seed=99)
    w = layer.weight
    expected = [
        q(x, of_input) @ q(w, of_weight).T,
        q(g, of_gradient) @ q(w, of_weight, 0),
        q(g, of_gradient, 0).T @ q(x, of_input, 0),
    ]
    assert_same_but_for_order(simulated(layer, x, name), expected)


@pytest.mark.parametrize("tokens", [64, 41])
def test_a_hadamard_wgrad_is_the_product_of_the_rotated_operands(tokens):
    signs = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"])
    pairs = itertools.product(range(16), repeat=2)
    matrix = torch.tensor([(-1.0) ** (i & j).bit_count() for i, j in pairs]).view(16, 16)

    def rotated(x):
        runs = functional.pad(x, (0, -tokens % 16)).unflatten(-1, (-1, 16)).double()
        turned = (runs * signs) @ matrix.double() / 4
        return numscope.quantize(turned.flatten(-2).float().bfloat16(), "nvfp4")

    # Few bits, so that the sums of the rotation are exact in any order.
    layer, x = linear(), (heavy(tokens, 96) * 8).round()
    g = (heavy(tokens, 64, seed=2) * 8).round()
    with numscope.simulate(layer, default={"wgrad": "nvfp4:hadamard=true"}):
        layer(x).backward(g)
    assert_same_but_for_order([layer.weight.grad], [rotated(g.T) @ rotated(x.T).T])


def test_a_bias_and_its_gradient_are_not_rounded():
    layer, x = linear(bias=True), heavy(3, 20, 96)

    def written_out(x, w, b):
        return product(x.flatten(0, 1), w, mxfp4).view(3, 20, 64) + b

    expected = results(written_out, x, layer.weight, layer.bias)
    assert_same_but_for_order(simulated(layer, x, "mxfp4"), expected)


class Spelt(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.weight, self.how = nn.Parameter(heavy(64, 96, seed=1)), how

    def forward(self, x):
        return self.how(x, self.weight)


ONES = torch.ones(64)
SPELLINGS = {
    "keywords": lambda x, w: functional.linear(input=x, weight=w, bias=None),
    "operator": lambda x, w: x @ w.T,
    "mm": lambda x, w: x.mm(w.t()),
    "linalg": lambda x, w: torch.linalg.matmul(x, w.mT),
    "addmm": lambda x, w: torch.addmm(ONES, x, w.T) - 1,
    "scaled addmm": lambda x, w: (torch.addmm(ONES, x, w.T, beta=4, alpha=2) - 4) / 2,
    "unread addend": lambda x, w: torch.addmm(ONES * torch.nan, x, w.T, beta=0),
    "computed weight": lambda x, w: functional.linear(x, torch.cat([w, w]))[:, :64],
    "changed in place": lambda x, w: functional.linear(x[None], w).mul_(2)[0] / 2,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.quick
def test_however_the_product_is_spelt(spelling, warnings_of):
    layer, x = Spelt(SPELLINGS[spelling]), heavy(40, 96)
    expected = results(lambda x, w: product(x, w, mxfp4), x, layer.weight)
    assert_same_but_for_order(simulated(layer, x, "mxfp4"), expected)
    assert warnings_of() == ""


def test_conv1d_is_blocked_like_a_linear_layer():
    from transformers.pytorch_utils import Conv1D

    layer, x = Conv1D(64, 96), heavy(40, 96)
    expected = results(lambda x, w: product(x, w.T, mxfp4), x, layer.weight)
    assert_same_but_for_order(simulated(layer, x, "mxfp4")[:3], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_cast_operands_are_rounded(dtype):
    layer, x = linear(), heavy(64, 96)
    narrow = simulated(copy.deepcopy(layer).to(dtype), x.to(dtype), "mxfp8")
    with numscope.simulate(layer, "mxfp8"), torch.autocast("cpu", dtype):
        found = results(layer, x, parameters=[layer.weight])
    assert [one.dtype for one in found] == [dtype, torch.float32, torch.float32]
    assert_equal([one.to(dtype) for one in found], narrow)
    exact = mxfp8(x.to(dtype).float()).double() @ mxfp8(layer.weight.to(dtype).float()).double().T
    torch.testing.assert_close(found[0], exact.to(dtype))


def test_values_that_bfloat16_cannot_hold_are_not_rounded_twice():
    layer, x = linear().bfloat16(), heavy(64, 96).bfloat16()
    a, b = numscope.quantize(x, "fp8"), numscope.quantize(layer.weight, "fp8")
    assert not torch.equal(a, a.bfloat16().float())
    assert_equal(simulated(layer, x, "fp8")[:1], [(a @ b.T).bfloat16()])


def test_only_the_gradients_that_are_needed_are_computed():
    layer, x = linear(), heavy(64, 96)
    output, of_x, of_weight = simulated(layer, x, "mxfp4")
    g = heavy(*output.shape, seed=99)
    with numscope.simulate(layer, "mxfp4"):
        layer(x).backward(g)
        assert torch.equal(layer.weight.grad, of_weight)
        assert_equal(results(layer.requires_grad_(False), x), [output, of_x])


def test_a_second_derivative_is_refused():
    layer, x = linear(), heavy(8, 96).requires_grad_()
    with numscope.simulate(layer, "mxfp8"):
        (gradient,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="differentiate twice"):
            gradient.sum().backward()


def test_stochastic_rounding_is_fresh_on_each_call_and_has_no_bias():
    layer = nn.Linear(32, 32, bias=False)
    layer.weight.data = torch.eye(32)
    x, state = torch.full((64, 32), 1.03), torch.get_rng_state()
    with numscope.simulate(layer, "e4m3:rounding=stochastic") as simulation:
        outputs = [layer(x), layer(x)]
        simulation.step()
        outputs += [layer(x) for _ in range(18)]
    assert len({output.detach().numpy().tobytes() for output in outputs}) == 20
    assert set(torch.stack(outputs).unique().tolist()) == {1.0, 1.125}
    assert torch.stack(outputs).mean().item() == pytest.approx(1.03, abs=1e-3)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.quick
def test_delayed_scaling_uses_each_operands_earlier_maxima():
    layer, q = linear(), numscope.quantize
    of_x, of_w, of_g = (numscope.AmaxHistory() for _ in range(3))
    with numscope.simulate(layer, "te_delayed"):
        for step in range(4):
            x = heavy(64, 96, seed=step) * 10.0 ** (step % 3)
            a = q(x, "fp8_delayed", history=of_x)
            b = q(layer.weight, "fp8_delayed", history=of_w)
            c = q(heavy(64, 64, seed=step), "fp8_delayed:element=e5m2", history=of_g)
            with torch.no_grad():
                # An evaluation leaves the scales as they are.
                layer(x * 1000)
            found = results(layer, x, parameters=[layer.weight], seed=step)
            assert_same_but_for_order(found, [a @ b.T, c @ b, c.T @ a])


@pytest.mark.triton
@pytest.mark.parametrize("name", ["numba", "triton"])
def test_every_back_end_draws_a_calls_noise_alike(name):
    engine, x = engine_named(name), heavy(32, 48).T
    recipe = parse_recipe("nvfp4:rounding=stochastic:hadamard=true")
    found = rounded(x.to(engine.device), recipe, 0, backend=engine.backend, seed=2**32 - 5).cpu()
    assert torch.equal(found, rounded(x, recipe, 0, backend=REFERENCE.backend, seed=2**32 - 5))
    assert not torch.equal(found, REFERENCE.quantize(x, recipe, 0))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", ["mxfp8", "te_nvfp4", "te_delayed"])
def test_a_gpu_gives_the_cpus_results_and_does_not_wait(recipe):
    layer, x = linear().cuda(), heavy(128, 96)
    gradient, on_gpu = heavy(128, 64, seed=99).cuda(), x.cuda().requires_grad_()
    # The first use of a kernel checks it, and that waits.
    for waiting in ("default", "error"):
        with numscope.simulate(layer, recipe):
            torch.cuda.set_sync_debug_mode(waiting)
            try:
                output = layer(on_gpu)
                found = [output, *torch.autograd.grad(output, [on_gpu, layer.weight], gradient)]
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert_same_but_for_order([one.cpu() for one in found], simulated(linear(), x, recipe))
