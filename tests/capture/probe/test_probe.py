import copy
import dataclasses
import itertools
import random
import types

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

import numscope
from benchmarks.scores import Measured
from benchmarks.small_models import ARCHITECTURES as SMALL_MODELS
from benchmarks.small_models import batch_loss
from numscope import capture
from numscope.analysis.precision.scores.gemms import read_scores
from numscope.errors import InputError
from numscope.store.read.store import open_run
from tests.capture.loops import (
    ARCHITECTURES,
    bits,
    captured,
    captured_identically,
    counts_of,
    inputs,
    mlp,
    mlp_loss,
    tiny,
    train,
    train_mlp,
)

SETTINGS = {"probe": True, "recipes": ["mxfp8"], "roles": ["output"]}


def probe_scores(sink):
    return {
        (s.step, s.micro_batch, s.module, s.name, s.expert, s.gemm): s.probe_score
        for s in sink.sensitivity
        if s.gemm != "wgrad"
    }


def assert_all_probed(sink):
    assert probe_scores(sink)
    assert None not in probe_scores(sink).values()


def test_dgrads_scores_follow_the_measured_damage(tmp_path):
    architecture = SMALL_MODELS["gpt"]
    model, (tokens, labels) = architecture.model(0), next(architecture.batches(0, 1))
    batch = tokens[:2], labels[:2]
    with capture.attach(model, tmp_path, strict=True, **SETTINGS):
        batch_loss(model, batch).backward()
    gemms = [g for g in read_scores(open_run(numscope.open(tmp_path)))[0] if g.key.gemm == "dgrad"]
    measured = Measured(model, lambda: batch_loss(model, batch))
    # The first layer's input moves with no linear layer's weight.
    gemms = [gemm for gemm in gemms if gemm.key.module != "layers.0.attn.qkv"]
    truth = [measured.damage({"layers": {gemm.key.module: {"dgrad": "mxfp8"}}}) for gemm in gemms]
    predicted = [gemm.damage["mxfp8"] for gemm in gemms]
    assert spearmanr(predicted, truth).statistic > 0.85
    assert np.abs(np.log2(np.divide(predicted, truth))).max() < 1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_probe_changes_no_bit_and_does_not_depend_on_checkpoints(architecture):
    def build(reentrant=None):
        return tiny(architecture, reentrant=reentrant)

    def run(model):
        train(model, steps=1)

    sink = captured_identically(build, run, **SETTINGS)
    assert_all_probed(sink)
    for reentrant in (True, False):
        found = captured_identically(lambda r=reentrant: build(r), run, **SETTINGS)
        assert probe_scores(found) == pytest.approx(probe_scores(sink), rel=0.02)


def test_a_probe_leaves_no_record_of_its_own():
    found = []
    for probe in (False, True):
        with captured(model := mlp(), probe=probe, watch=True) as sink:
            train_mlp(model, micro_batches=2)
        found.append((counts_of(sink.tensors), sink.gradients))
    assert found[1] == found[0]


@dataclasses.dataclass
class Schedule:
    state: types.SimpleNamespace


class Stateful(nn.Module):
    """It draws from every generator, and changes state of every kind."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
        self.rest = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 4))
        self.generator, self.calls, self.means = torch.Generator().manual_seed(0), 0, []
        self.running, self.schedule = torch.zeros(8), Schedule(types.SimpleNamespace(step=0))

    def forward(self, x):
        self.calls += 1
        self.means.append(x.mean().item())
        self.running += x.detach().mean(0)
        self.schedule.state.step += 1
        x.mul_(self.schedule.state.step)
        noise = torch.rand(8, generator=self.generator) + random.random() + np.random.rand()
        return self.rest(self.first(x * noise + self.running + self.calls + len(self.means)))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_state_of_every_kind_is_as_without_a_probe(autocast):
    def loss_of(model, seed):
        return model(inputs(seed, (16, 8)).detach()).tanh().square().mean()

    def run(model):
        random.seed(0)
        np.random.seed(0)
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, loss_of=loss_of, autocast=autocast, optimizer=optimizer)
        moments = [bits(x).tolist() for own in optimizer.state.values() for x in own.values()]
        drawn = random.random(), np.random.rand(), torch.rand(1, generator=model.generator).item()
        ends.append((model.calls, model.means, model.running.tolist(), drawn, moments))

    ends = []
    assert_all_probed(captured_identically(Stateful, run, **SETTINGS))
    assert ends[1] == ends[0]


def test_an_optimizer_that_steps_inside_backward_steps_once():
    def run(model):
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], 0.1)
            parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
        mlp_loss(model, 0).backward()

    assert_all_probed(captured_identically(mlp, run, **SETTINGS))


def test_a_loss_outside_the_model_scores_like_one_inside():
    class WithLoss(nn.Sequential):
        def forward(self, x):
            return nn.functional.cross_entropy(20 * super().forward(x), labels)

    labels, model = torch.arange(5) % 4, mlp()
    model[2].weight.data *= 0.1
    with captured(inside := WithLoss(*copy.deepcopy(model)), **SETTINGS) as expected:
        inside(inputs(0)).backward()
    with captured(model, **SETTINGS) as sink:
        nn.functional.cross_entropy(20 * model(inputs(0)), labels).backward()
    assert probe_scores(sink) == pytest.approx(probe_scores(expected), rel=0.05)


def test_a_network_that_is_called_inside_a_lightning_module_is_probed():
    def build():
        return nn.ModuleDict({"network": mlp(), "loss": nn.MSELoss()})

    def run(model):
        model["loss"](model["network"](inputs(0)), torch.ones(5, 4)).backward()

    assert_all_probed(captured_identically(build, run, **SETTINGS))


def test_two_passes_under_one_loss_are_probed_together():
    def run(model):
        (model(inputs(0)) - model(inputs(1))).square().mean().backward()

    sink = captured_identically(mlp, run, **SETTINGS)
    assert {key[1] for key in probe_scores(sink)} == {0, 1}
    assert_all_probed(sink)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.factor = torch.ones(())
        return x.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        # As fused losses do, it changes what it saved, and so is right only once.
        return ctx.factor.mul_(2).expand(5, 4)


class Unusual(nn.Sequential):
    def __init__(self, change):
        super().__init__(*mlp())
        self.change = change

    def forward(self, x):
        self.hidden = self[0](self.change(x))
        return self[2](self.hidden)


def outside_generator():
    generator = torch.Generator().manual_seed(0)
    return Unusual(lambda x: x * torch.randn(8, generator=generator))


def outside_parameter():
    scale = nn.Parameter(torch.ones(8))
    model = Unusual(lambda x: x * scale)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(scale=scale.grad))
    return model


def short_of_memory():
    sizes = iter([1, 2**60])
    return Unusual(lambda x: (torch.empty(next(sizes)), x)[1])


def counting():
    model = Unusual(lambda x: x * next(model.count))
    model.count = itertools.count(1)
    return model


def plain(model):
    mlp_loss(model, 0).backward()


def simulated(model):
    with numscope.simulate(model, "mxfp4"):
        plain(model)


def by_grad(model):
    for parameter, gradient in zip(
        model.parameters(),
        torch.autograd.grad(mlp_loss(model, 0), [*model.parameters()]),
        strict=True,
    ):
        parameter.grad = gradient


CANNOT = {
    "computed by DoublingBackward": (mlp, lambda m: Doubling.apply(m(inputs(0))).backward()),
    "middle of the model": (
        lambda: Unusual(torch.tanh),
        lambda m: (m(inputs(0)).sum() + m.hidden.square().sum()).backward(),
    ),
    "one by one from outside": (mlp, lambda m: m[2](m[0](inputs(0))).sum().backward()),
    "gradients from elsewhere": (mlp, lambda m: m(inputs(0)).backward(torch.ones(5, 4))),
    "differs too much": (outside_generator, plain),
    "none of its modules holds": (outside_parameter, plain),
    "memory ran out": (short_of_memory, plain),
    "simulated": (mlp, simulated),
    "compiled": (lambda: torch.compile(mlp(), backend="eager"), plain),
    "Probe a few steps without torch.compile": (
        lambda: Unusual(torch.tanh),
        lambda m: plain(torch.compile(m, backend="aot_eager")),
    ),
    "holds an iterator": (counting, plain),
    "call of `backward`": (mlp, by_grad),
}


@pytest.mark.parametrize("why", CANNOT)
def test_where_a_probe_cannot_be_done_it_says_so_and_changes_nothing(why):
    (build, run), backward = CANNOT[why], torch.autograd.backward
    run(untouched := build())
    with capture.attach(model := build(), sink := capture.MemorySink(), strict=True, **SETTINGS):
        run(model)
    [message] = [event.message for event in sink.events if event.kind == "probe_skipped"]
    assert why in message
    assert set(probe_scores(sink).values()) == {None}
    assert torch.autograd.backward is backward
    for own, expected in zip(model.parameters(), untouched.parameters(), strict=True):
        assert torch.equal(own.grad, expected.grad)
    for own, expected in zip(*(m.state_dict().values() for m in (model, untouched)), strict=True):
        assert torch.equal(own, expected)


def test_a_probe_without_scores_is_refused():
    with pytest.raises(InputError, match="Leave sensitivity on"):
        capture.attach(mlp(), capture.MemorySink(), probe=True, sensitivity=False)
