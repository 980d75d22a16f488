import pytest
import torch
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

import numscope
from numscope.analysis.precision.scores.gemms import read_scores
from numscope.capture.scores import sampling
from numscope.capture.scores.errors import Operand
from numscope.formats import parse_recipe
from numscope.kernels.reduction import find_extent
from numscope.store.read.store import open_run
from tests.analysis.planning.scored import scored
from tests.capture.loops import (
    ARCHITECTURES,
    captured,
    captured_identically,
    inputs,
    language_loss,
    tiny,
    train,
    value,
)

SETTINGS = {"sensitivity": True, "recipes": ["mxfp4"], "roles": ["output"]}


def mxfp4(x):
    """torchao's, along the last axis."""
    kind = torch.float4_e2m1fn_x2
    scale, data = to_mx(x.contiguous(), kind, 32, ScaleCalculationMode.RCEIL)
    return to_dtype(data, scale, kind, 32, torch.float32).double()


def expected_scores(x, weight, gradient):
    """The manual's sums, over whole operands that torchao has rounded. dgrad's lacks its bias."""
    x, w, g = (tensor.double() for tensor in (x, weight, gradient))

    def squared_error(values):
        return (mxfp4(values.float()) - values).square()

    x_rows, w_rows = x.square().mean(1), w.square().mean(1)
    by_token = g.square().T @ x.square()
    together = (g.T @ x).square().sum(1) @ w_rows / (by_token.sum(1) @ w_rows)
    wgrad = mxfp4(gradient.T) @ mxfp4(x.float().T).T - g.T @ x
    scores = {
        "fprop": (squared_error(x) * (g @ w).square()).sum() + (squared_error(w) * by_token).sum(),
        "dgrad": x_rows @ squared_error(g) @ w.square().sum(1)
        + together * squared_error(w.T).sum(0) @ by_token.mean(1),
        "wgrad": wgrad.square().sum(1) @ w_rows,
    }
    return {gemm: score.item() for gemm, score in scores.items()}


def without_bias(row):
    return row.score * (1 - row.bias_share * (row.gemm == "dgrad"))


def by_place(sink):
    return {
        (s.step, s.micro_batch, s.module, s.name, s.expert, s.product, s.gemm): s.score
        for s in sink.sensitivity
    }


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_scores_are_those_of_torchaos_operands(scale):
    torch.manual_seed(0)
    model, x, gradient = nn.Linear(64, 32), inputs(0, (2, 16, 64)), inputs(1, (32, 32)).detach()
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    with captured(model, **SETTINGS) as sink:
        scaler.scale((model(x).flatten(0, 1) * gradient).sum()).backward()
    expected = expected_scores(x.detach().flatten(0, 1), model.weight.detach(), gradient)
    assert {s.gemm: s.score for s in sink.sensitivity} == pytest.approx(expected, rel=1e-5)
    assert {(s.tokens, s.in_features, s.out_features) for s in sink.sensitivity} == {(32, 64, 32)}


@pytest.mark.parametrize("fused", [False, True])
def test_attentions_scores(fused):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Parameter(inputs(0, (3, 1, 2, 64, 32)).detach())

        def forward(self):
            query, key, value = self.qkv * 0.5
            if fused:
                return nn.functional.scaled_dot_product_attention(query, key, value)
            return (query @ key.mT * 32**-0.5).softmax(-1) @ value

    with captured(model := Attend(), sensitivity="both", recipes=["mxfp4"], raw=True) as sink:
        model().square().sum().backward()
    roles = ("query", "key", "grad_scores", "probs", "value", "grad_output")
    q, k, of_scores, p, v, of_output = (value(sink, "", role)[0] for role in roles)
    for product, stacks in {"qk": (q, k, of_scores), "pv": (p, v.mT, of_output)}.items():
        heads = [expected_scores(*head) for head in zip(*stacks, strict=True)]
        found = {s.gemm: without_bias(s) for s in sink.sensitivity if s.product == product}
        assert found == pytest.approx({g: heads[0][g] + heads[1][g] for g in heads[0]}, rel=1e-3)


def test_a_gemm_that_never_runs_has_no_score():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False))
    with captured(model, **SETTINGS) as sink:
        model(torch.ones(4, 8)).sum().backward()
    assert sorted((s.module, s.gemm) for s in sink.sensitivity) == [
        ("0", "fprop"), ("0", "wgrad"), ("1", "dgrad"), ("1", "fprop"),
    ]  # fmt: skip


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scoring_changes_no_bit_and_does_not_depend_on_checkpoints(architecture):
    def build(reentrant=None):
        return tiny(architecture, reentrant=reentrant)

    def run(model):
        torch.manual_seed(1)
        train(model, steps=1)

    settings = SETTINGS | {"sensitivity": "both"}
    sink = captured_identically(build, run, **settings)
    plain = by_place(sink)
    assert len(plain) == len(sink.sensitivity)
    assert {key[5] for key in plain} == {"linear", "qk", "pv"}
    for reentrant in (True, False):
        with captured(model := build(reentrant), **settings) as sink:
            run(model)
        assert by_place(sink) == pytest.approx(plain, rel=1e-3)


def test_a_compiled_model_has_the_scores_of_an_eager_one():
    found = []
    for backend in (None, "aot_eager"):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
        model = torch.compile(model, backend=backend) if backend else model
        with captured(model, **SETTINGS) as sink:
            model(inputs(0)).square().mean().backward()
        found.append(by_place(sink))
    assert len(found[0]) == 6
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_damage_does_not_depend_on_how_a_layer_is_scaled(tmp_path):
    def damages(factor):
        model = tiny("llama")
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight.data *= factor
        mlp.down_proj.weight.data /= factor
        store = scored(model, tmp_path / str(factor), loss_of=language_loss, stop_after=1)
        return {gemm.key: gemm.damage["mxfp4"] for gemm in read_scores(open_run(store))[0]}

    assert damages(64) == pytest.approx(damages(1), rel=1e-5)


def layer_scores(x, weight, gradient, recipes, step=0):
    model = nn.Linear(*weight.shape[::-1], bias=False)
    model.weight.data = weight
    with captured(model, recipes=recipes, roles=["output"], start_step=step) as sink:
        model(x.requires_grad_()).backward(gradient)
    return {(s.recipe, s.gemm): s for s in sink.sensitivity}


def heavy_tailed(rows, columns, seed):
    """Its rows differ widely in size, and so do its columns."""
    generator = torch.Generator().manual_seed(seed)
    x, by_row, by_column = (
        torch.randn(shape, generator=generator) for shape in ((rows, columns), (rows, 1), columns)
    )
    return x * (by_row + by_column / 2).exp()


def test_a_sample_of_lines_scores_like_the_whole_operands():
    x, weight, gradient = (
        heavy_tailed(512, 384, 0),
        heavy_tailed(640, 384, 1),
        heavy_tailed(512, 640, 2),
    )
    whole = expected_scores(x, weight, gradient)
    samples = [layer_scores(x, weight, gradient, ["mxfp4"], step) for step in range(12)]
    for gemm, score in whole.items():
        ratios = torch.tensor([found["mxfp4", gemm].score / score for found in samples])
        assert 0 < ratios.std() < 0.15
        assert ratios.mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    "recipe", ["fp8", "fp8_rowwise", "fp8_block2d", "nvfp4:square=true", "int4"]
)
def test_sampled_lines_are_rounded_as_in_the_whole(recipe):
    x, recipe = heavy_tailed(700, 1000, 0), parse_recipe(recipe)
    sample, _ = sampling.draw(x.square().sum(1), 0)
    roundings = [(recipe, False)]
    [found] = Operand(x, find_extent(x), None).lines(sample, False, roundings).rounded(roundings)
    assert torch.equal(found, sample.of(numscope.quantize(x, recipe)))


def test_a_line_that_outweighs_the_rest_is_always_in_the_sample():
    sizes = torch.ones(10_000).index_fill(0, torch.tensor(1234), 1000)
    for seed in range(20):
        sample, _ = sampling.draw(sizes, seed)
        assert sample.weights[sample.lines == 1234].tolist() == [1]
        assert sample.weights @ sizes[sample.lines] == pytest.approx(sizes.sum().item(), rel=1e-3)


def test_flushing_a_softmaxs_small_gradients_is_a_bias_and_rounding_them_is_not():
    x, weight = inputs(0, (256, 64)).detach() + 1, inputs(1, (128, 64)).detach() + 0.5
    labels = nn.functional.one_hot(torch.arange(256) % 128)
    gradient = (0.2 * inputs(2, (256, 128)).detach()).softmax(-1) - labels
    found = layer_scores(x, weight, gradient, ["mxfp4", "mxfp4:rounding=stochastic"])
    for gemm in ("dgrad", "wgrad"):
        assert found["mxfp4", gemm].bias_share > 0.5
        assert found["mxfp4:rounding=stochastic", gemm].bias_share == 0
