"""Scores of schemes that give each operand its own recipe, and of the newer parts of recipes."""

import pytest
import torch
from torch import nn

import numscope
from benchmarks.scheme_scores import SCHEMES
from benchmarks.scores import Measured
from numscope import analysis, capture
from numscope.analysis.precision.scores.gemms import read_scores
from numscope.capture.scores import energies, layers, sampling
from numscope.capture.scores.errors import Operand
from numscope.formats import Gemm, parse_recipe, parse_scheme
from numscope.kernels.reduction import find_extent
from numscope.store.read.store import open_run
from tests.capture.scores.steps import classifier, step
from tests.capture.scores.test_scores import heavy_tailed

PARTS = [
    "nvfp4:search=4over6",
    "nvfp4:search=4over6:square=true",
    "nvfp4:outer=row",
    "nvfp4:rounding=stochastic:clip=false",
    "nvfp4:hadamard=32",
    "mxfp4:hadamard=64:rule=floor:rounding=stochastic:clip=false",
    "nvfp4:hadamard=128:square=true",
]


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "nvfp4:search=4over6",
        "nvfp4:outer=row",
        "mxfp4:hadamard=128",
        "mxfp4:hadamard=64:square=true",
    ],
)
def test_sampled_lines_are_rounded_as_in_the_whole_along_either_axis(name, across, monkeypatch):
    monkeypatch.setattr("numscope.kernels.reference.sampling.CPU_PIECE", 2**12)
    x, recipe = heavy_tailed(200, 300, 0), parse_recipe(name)
    sample, _ = sampling.draw(x.square().sum(1), 0)
    roundings = [(None, False), (recipe, across)]
    lines = Operand(x, find_extent(x), None).lines(sample, False, roundings)
    kept, found = lines.rounded(roundings)
    assert torch.equal(kept, sample.of(x))
    assert torch.equal(found, sample.of(numscope.quantize(x, recipe, axis=0 if across else -1)))


def test_a_sample_scores_the_newer_parts_like_the_whole_operands(monkeypatch):
    shapes = {"input": (200, 160), "weight": (176, 160), "grad_output": (200, 176)}
    operands = {role: heavy_tailed(*shape, n) for n, (role, shape) in enumerate(shapes.items())}
    recipes = layers.Recipes([*map(parse_scheme, PARTS), SCHEMES[2]], list(Gemm), True)

    def scores(seed):
        sampler = layers.LayerSampler(operands, seed, False)
        return energies.weigh(sampler.sample(recipes, lambda *_: None))["sums"][..., 0]

    sampled = torch.stack([scores(3 * seed) for seed in range(8)])
    monkeypatch.setattr(layers, "LINES", 256)
    assert sampled.std(0).min() > 0
    assert (sampled.mean(0) / scores(0)).flatten().tolist() == pytest.approx([1] * 24, abs=0.2)


def test_a_probe_predicts_what_simulating_each_scheme_gives(tmp_path):
    model, generator = classifier(), torch.Generator().manual_seed(1)
    x = torch.randn(256, 64, generator=generator)
    labels = torch.randint(32, (256,), generator=generator)

    def loss():
        return nn.functional.cross_entropy(model(x), labels)

    with capture.attach(
        model, tmp_path, recipes=SCHEMES, probe=True, roles=["weight"], strict=True
    ):
        loss().backward()
    found = analysis.verdicts(numscope.open(tmp_path)).recipes
    measured = Measured(model, loss)
    simulated = {scheme.name: measured.damage(scheme) ** 0.5 for scheme in SCHEMES}
    assert {own.recipe: own.gradient_error for own in found} == pytest.approx(simulated, rel=0.15)


def test_an_estimate_of_dgrad_has_a_wider_margin_if_only_the_gradient_is_rounded(tmp_path):
    schemes = [
        numscope.define_scheme(name, fprop="none", dgrad=dgrad, wgrad="none")
        for name, dgrad in {"both": "mxfp8", "one": {"recipe": "mxfp8", "weight": "none"}}.items()
    ]
    with capture.attach(model := classifier(), tmp_path, recipes=schemes, roles=["weight"]):
        step(model)
    *_, dgrad, _ = read_scores(open_run(numscope.open(tmp_path), None))[0]
    margins = {name: own.most / own.weighed for name, own in dgrad.effects.items()}
    assert margins == pytest.approx({"both": 8, "one": 32})
