"""Probed scores where a sum of independent errors is far from the measured damage."""

import pytest
import torch
from torch import nn

import numscope
from benchmarks.scores import Measured
from numscope import capture, define_scheme
from numscope.analysis.precision.scores.gemms import read_scores
from numscope.store.read.store import open_run
from tests.capture.loops import captured, inputs

LABELS = torch.arange(512) % 16


def over_measured(model, x, folder, module, gemm, scheme, steps=1):
    def loss():
        return nn.functional.cross_entropy(model(x), LABELS)

    settings = {"recipes": [scheme], "roles": ["weight"], "every": 1, "strict": True}
    with capture.attach(model, folder, probe=True, **settings) as cap:
        for _ in range(steps):
            loss().backward()
            cap.step()
    gemms = {g.key[::2]: g for g in read_scores(open_run(numscope.open(folder)))[0]}
    [damage] = (own for name, own in gemms[module, gemm].damage.items() if name != "none")
    return damage / Measured(model, loss).damage({"layers": {module: scheme}})


@pytest.mark.parametrize(("gemm", "other"), [("fprop", "input"), ("dgrad", "grad_output")])
def test_an_error_common_to_all_logits_does_no_damage(tmp_path, gemm, other):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 128, bias=False))
    # Every weight rounds to 1, which is an error of 0.15 in common, and of 0.02 apart from that.
    nn.init.normal_(model[1].weight, 1.15, 0.02)
    plain = dict.fromkeys(("fprop", "dgrad", "wgrad"), "none")
    scheme = define_scheme(f"{gemm}_weight", **plain | {gemm: {other: "none", "weight": "mxfp4"}})
    x = inputs(0, (512, 64)).detach()
    assert 1 / 2 < over_measured(model, x, tmp_path, "1", gemm, scheme) < 2


def test_an_error_that_only_shrinks_the_result_adds_up_over_all_values(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 16, bias=False))
    # Every weight rounds from 1.15 to 1 in size, so the result is exact but for its scale.
    model[0].weight.data.sign_().mul_(1.15)
    weight_only = {"input": "none", "weight": "mxfp4"}
    scheme = define_scheme("fprop_weight", fprop=weight_only, dgrad="none", wgrad="none")
    # As after training, each token lines up with its label's row.
    x = (model[0].weight.detach()[LABELS] + inputs(0, (512, 256)).detach()) / 100
    assert 1 / 2 < over_measured(model, x, tmp_path, "0", "fprop", scheme, steps=16) < 2


def softmax(logits):
    return (logits - logits.max(-1, keepdim=True).values.detach()).softmax(-1).topk(2)


def grouped_sigmoid(logits):
    """As in DeepSeek-V3."""
    scores = (logits + 1).sigmoid()
    groups = scores.view(-1, 4, 2).topk(1).values.sum(-1).topk(3).indices
    allowed = torch.zeros(len(logits), 4).scatter(1, groups, 1).repeat_interleave(2, 1)
    chosen = (scores * allowed).topk(2, sorted=False).indices
    return scores.gather(1, chosen), chosen


def top_one(logits):
    return logits.softmax(-1).max(-1, keepdim=True)


class Mixture(nn.Module):
    def __init__(self, choose):
        super().__init__()
        torch.manual_seed(0)
        self.choose, self.router = choose, nn.Linear(64, 8, bias=False)
        self.experts, self.head = nn.Linear(64, 8 * 32), nn.Linear(32, 16)

    def forward(self, x):
        gates, chosen = self.choose(self.router(x))
        outputs = self.experts(x).view(-1, 8, 32)[torch.arange(len(x))[:, None], chosen]
        return self.head((gates[..., None] * outputs).sum(1))


@pytest.mark.parametrize("choose", [softmax, grouped_sigmoid, top_one])
def test_a_routers_score_counts_the_tokens_that_switch_experts(tmp_path, choose):
    scheme = define_scheme("only_fprop", fprop="mxfp4", dgrad="none", wgrad="none")
    x = inputs(0, (512, 64)).detach()
    assert 1 / 2 < over_measured(Mixture(choose), x, tmp_path, "router", "fprop", scheme) < 2


def test_a_head_is_no_router_though_its_best_classes_are_taken():
    def scores(hook):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 16), nn.Identity())
        model[1].register_forward_hook(hook)
        with captured(model, probe=True, roles=["weight"]) as sink:
            nn.functional.cross_entropy(model(inputs(0, (512, 64))), LABELS).backward()
        return [row.probe_score for row in sink.sensitivity]

    assert scores(lambda _, __, y: (y.topk(5), None)[1]) == scores(lambda *_: None)
