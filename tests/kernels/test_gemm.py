"""The one emulated GEMM, and that simulation, scores and `gemm_error` all give its results."""

import pytest
import scipy.linalg
import torch
from torch import nn

import numscope
from numscope import analysis, capture
from numscope.formats import Gemm, parse_recipe
from numscope.kernels.gemm import emulated_gemm
from tests.kernels.engines import heavy_tailed

pytestmark = pytest.mark.quick

# No size is a multiple of a Hadamard transform's 16.
TOKENS, INPUTS, OUTPUTS = 19, 40, 24
X, WEIGHT, GRADIENT = (
    heavy_tailed(*shape, torch.float32, seed)
    for seed, shape in enumerate([(TOKENS, INPUTS), (OUTPUTS, INPUTS), (TOKENS, OUTPUTS)])
)
# Each GEMM's operands, and the same two with the summed dimension last.
CASES = {
    Gemm.FPROP: ((X, WEIGHT), (X, WEIGHT)),
    Gemm.DGRAD: ((GRADIENT, WEIGHT), (GRADIENT, WEIGHT.T)),
    Gemm.WGRAD: ((GRADIENT, X), (GRADIENT.T, X.T)),
}


def assert_close(found, expected):
    assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("gemm", Gemm)
def test_each_operand_is_rounded_along_the_summed_dimension(gemm):
    operands, (a, b) = CASES[gemm]
    recipes = parse_recipe("mxfp4"), parse_recipe("fp8_block")
    expected = numscope.quantize(a, "mxfp4") @ numscope.quantize(b, "fp8_block").T
    assert_close(emulated_gemm(gemm, *operands, recipes), expected)
    assert_close(emulated_gemm(gemm, *operands, recipes, transposed=True), expected.T)


@pytest.mark.parametrize("gemm", Gemm)
def test_a_hadamard_product_is_that_of_the_padded_and_rotated_operands(gemm):
    signs = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"])
    rotation = signs[:, None] * torch.tensor(scipy.linalg.hadamard(16)) / 4

    def rotated(x):
        runs = nn.functional.pad(x, (0, -x.shape[1] % 16)).unflatten(1, (-1, 16))
        return numscope.quantize((runs @ rotation).flatten(1).bfloat16(), "nvfp4")

    operands, (a, b) = CASES[gemm]
    found = emulated_gemm(gemm, *operands, (parse_recipe("nvfp4:hadamard=true"),) * 2)
    assert_close(found, rotated(a) @ rotated(b).T)


def run_layer(layer, step):
    """The results of the three GEMMs. Values grow, so that delayed scaling lags behind them."""
    x, layer.weight.grad = (X * 3**step).requires_grad_(), None
    output = layer(x)
    output.backward(GRADIENT * 2**step)
    return dict(zip(Gemm, (output.detach(), x.grad, layer.weight.grad), strict=True))


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4:hadamard=true", "te_delayed"])
def test_simulation_scores_and_gemm_error_find_the_same_error(recipe, tmp_path):
    layer = nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = WEIGHT.clone()
    settings = {"every": 1, "recipes": [recipe], "raw": True, "sensitivity": True}
    with capture.attach(layer, tmp_path, **settings) as cap:
        for step in range(3):
            exact = run_layer(layer, step)
            cap.step()
    with numscope.simulate(layer, recipe) as simulation:
        for step in range(3):
            rounded = run_layer(layer, step)
            simulation.step()
    simulated = {g.value: ((rounded[g] - exact[g]).norm() / exact[g].norm()).item() for g in Gemm}

    store = numscope.open(tmp_path)
    scores = store.sql("SELECT gemm, sqrt(error_ratio) FROM sensitivity WHERE step = 2")
    assert dict(zip(*scores.to_pydict().values(), strict=True)) == pytest.approx(simulated, 1e-4)
    rows = analysis.gemm_error(store, recipes=[recipe], where=analysis.Filter(steps="2")).rows
    assert {row.gemm: row.relative_error for row in rows} == pytest.approx(simulated, 1e-4)
