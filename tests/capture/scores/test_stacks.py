"""On a GPU, like layers are weighed in stacks. Here the CPU's tensors go that way."""

import dataclasses

import pytest
import torch
from torch import nn

from benchmarks.launches import EXPERT, as_on_a_gpu, sampling_traffic, score_launches
from benchmarks.scheme_scores import SCHEMES
from numscope import capture
from numscope.capture.scores import stacks
from tests.capture.loops import captured, inputs
from tests.capture.scores.test_memory import peak_bytes
from tests.kernels.engines import engine_named

# Two experts have fewer tokens than a sample.
TOKENS = 130, 100, 61, 58


class Experts(nn.Module):
    def __init__(self, tokens=TOKENS):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.experts = tokens, nn.ModuleList(nn.Linear(80, 96) for _ in tokens)
        self.head = nn.Linear(96, 8)

    def forward(self, x):
        parts = zip(self.experts, x.split(self.tokens), strict=True)
        return self.head(torch.cat([expert(part) for expert, part in parts]).tanh())


def scores(dtype=None, tokens=TOKENS, **settings):
    model = Experts(tokens)
    with captured(model, roles=["output"], **settings) as sink:
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            loss = model(inputs(0, (sum(model.tokens), 80)) + 0.5).float().square().mean()
        loss.backward()
    return [dataclasses.asdict(row) for row in sink.sensitivity]


def assert_same_scores(got, wanted):
    for row, expected in zip(got, wanted, strict=True):
        for name, value in expected.items():
            size = max(map(abs, value)) if isinstance(value, tuple) else name.endswith("share")
            if isinstance(value, float | tuple):
                value = pytest.approx(value, rel=2e-4, abs=2e-4 * size)
            assert row[name] == value, name


@pytest.fixture
def stack_sizes(monkeypatch):
    sizes, real = [], stacks.weigh

    def weigh(layer):
        sizes.append(layer.input_energy.numel())
        return real(layer)

    monkeypatch.setattr(stacks, "weigh", weigh)
    return sizes


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"dtype": torch.bfloat16}, [1, 4]),
        ({"recipes": [*SCHEMES, "fp8_delayed", "fp8_rowwise"], "probe": True}, [1, 4]),
        # Padding would change the offsets of its groups.
        ({"recipes": ["int4", "te_nvfp4"]}, [1] * 5),
    ],
)
def test_a_stack_gives_each_layer_the_scores_that_it_has_alone(settings, sizes, stack_sizes):
    alone = scores(**settings)
    with as_on_a_gpu(engine_named("numba").backend):
        assert_same_scores(scores(**settings), alone)
    assert stack_sizes == sizes


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
def test_tritons_kernels_give_those_scores_too():
    settings = {"dtype": torch.bfloat16, "tokens": (67, 61), "recipes": ["te_nvfp4"]}
    alone = scores(**settings)
    with as_on_a_gpu(engine_named("triton").backend):
        assert_same_scores(scores(**settings), alone)


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
def test_scores_read_the_input_twice_and_the_other_operands_once():
    assert sampling_traffic(["mxfp8"]).reads_of_each == [2, 1, 1]


@pytest.mark.triton
def test_the_launches_of_an_experts_scores():
    """Only eight layers share a stack here. The benchmark has more, and so counts fewer."""
    pytest.importorskip("triton")
    counts = score_launches([(64 + 37 * n, *EXPERT[1]) for n in range(8)])
    assert sum(counts.values()) <= 60


def test_waiting_samples_and_their_stacks_take_a_twentieth_of_the_memory(stack_sizes):
    model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(24))), inputs(0, (64, 64))
    reserved = 2**28
    with as_on_a_gpu(engine_named("numba").backend, reserved):
        added = peak_bytes(model, x) - peak_bytes(model, x, sensitivity=False)
    assert 1 < max(stack_sizes) < 23
    assert added <= 0.05 * reserved


def test_a_stack_that_fails_is_missed_and_training_goes_on(monkeypatch):
    def run_out(layer):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(stacks, "weigh", run_out)
    model, sink = Experts(), capture.MemorySink()
    with as_on_a_gpu(engine_named("numba").backend), capture.attach(model, sink, recipes=["fp8"]):
        model(inputs(0, (sum(model.tokens), 80))).sum().backward()
    assert sink.sensitivity == []
    assert any("no room" in miss.message for miss in sink.missed)
    assert {record.site.role for record in sink.tensors} >= {"input", "grad_weight"}
