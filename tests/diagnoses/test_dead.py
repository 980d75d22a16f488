"""Layers without a gradient or an update, and experts without tokens."""

from pathlib import Path

import pytest
import torch
from torch import nn

import numscope
from numscope import analysis
from numscope.diagnoses.judge import from_json
from tests.capture.loops import tiny
from tests.capture.loops import train as train_hugging_face
from tests.diagnoses.healthy import balance
from tests.diagnoses.kit import (
    Classifier,
    Experts,
    alerted,
    build,
    fixed_text,
    places,
    train,
    watched,
)
from tests.ranks import on_ranks
from tests.records import rows


class Plain(Classifier):
    """ReLUs without a norm, whose inputs are all positive: a few large updates switch them off."""

    def __init__(self, convolves):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(3, 8, 4, 4) if convolves else nn.Linear(768, 32)
        self.second = nn.Conv2d(8, 8, 4) if convolves else nn.Linear(32, 8)
        self.head, self.convolves = nn.Linear(8, 32), convolves

    def logits(self, images):
        x = self.first(images if self.convolves else images.flatten(1)).abs()
        self.hidden = self.second(x).relu()
        return self.head(self.hidden.flatten(1))


@pytest.mark.parametrize("convolves", [False, True], ids=["mlp", "convolutions"])
def test_a_high_rate_kills_relus_and_a_lower_one_cures_it(convolves):
    with alerted(model := Plain(convolves), every=5) as raised:
        train(model, 31, 0.3)
    assert not model.hidden.any()
    assert places(raised)[0] == ("dead_layer", "second")
    with alerted(model := Plain(convolves), every=5) as raised:
        train(model, 31, 1e-3)
    assert raised == []


def test_a_detached_branch_is_one_diagnosis_of_the_layer_next_to_it_without_watch():
    model = build("gpt", depth=1)
    model.layers[0].mlp.act.register_forward_hook(lambda module, given, made: made.detach())
    with alerted(model, every=5, watch=False) as raised:
        train(model, 11)
    assert places(raised) == [("dead_layer", "layers.0.mlp.fc1")]
    assert raised[0].modules == ("layers.0.mlp.fc1", "layers.0.mlp_norm")


def test_an_optimizer_of_another_model_leaves_every_layer_dead():
    with alerted(model := Plain(False), every=5) as raised:
        train(model, 11, optimizer=torch.optim.SGD(Plain(False).parameters(), 0.1))
    assert [(own.kind, set(own.modules)) for own in raised] == [
        ("dead_layer", {"first", "second", "head"})
    ]
    assert raised[0].remedy.startswith("Make the optimizer from this model's parameters")


def test_a_rate_of_zero_is_no_diagnosis_and_rules_out_no_dead_layer():
    with watched(model := Plain(False), every=5, watch=False) as run:
        train(model, 11, optimizer=torch.optim.SGD(model.parameters(), 0.0))
    assert run.found == []
    # SGD has no moments, so those kinds were not looked for.
    assert not {"eps_dominates", "stuck_moment"} & {*run.health.checked}
    assert ("dead_layer", True) in [(u.kind, "rate 0?" in u.reason) for u in run.health.unchecked]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_that_the_optimizer_lacks_is_dead_unless_it_is_frozen(frozen):
    model = build("vit", depth=1)
    left_out = model.layers[0].attn.proj.weight.requires_grad_(not frozen)
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own is not left_out])
    with alerted(model, every=5, watch=False) as raised:
        train(model, 11, optimizer=optimizer)
    assert places(raised) == [("dead_layer", "layers.0.attn.proj")] * (not frozen)
    assert all("Give its parameters to the optimizer" in each.remedy for each in raised)


def test_a_router_without_balancing_starves_an_expert_and_a_balancing_loss_cures_it():
    def run(**options):
        model = build("moe", seed=1, mlp=lambda: Experts(top=1), depth=1)
        tokens = dict.fromkeys(model.layers[0].mlp.experts, 0)
        for expert in tokens:
            expert.register_forward_hook(lambda e, _, y: tokens.update({e: tokens[e] + len(y)}))
        with alerted(model, watch=False, roles=["input", "param"]) as raised:
            train(model, 31, 0.02, plant=fixed_text, **options)
        return list(tokens.values()), raised

    tokens, raised = run()
    starved = tokens.index(min(tokens))
    assert tokens[starved] < 0.02 * sum(tokens)
    assert places(raised)[0] == ("dead_expert", f"layers.0.mlp.experts.{starved}")
    assert run(extra_loss=lambda model: 10 * balance(model))[1] == []


def test_a_fused_expert_that_its_router_shuns_is_named_from_the_store():
    model = tiny("mixtral")
    with torch.no_grad():
        # Every token has a large first feature, which the router counts against expert 2.
        model.model.embed_tokens.weight[:, 0] = 0.1
        model.model.layers[1].mlp.gate.weight[2, 0] = -1
    with watched(model, watch=False, roles=["input"], include=["*.1.mlp.*"], every=2) as run:
        train_hugging_face(model, 21, 1, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
    assert run.found == [("dead_expert", "model.layers.1.mlp.experts")]
    assert run.health.summary.startswith(
        "Expert 2 of model.layers.1.mlp.experts has had 0 tokens on the captured steps since step "
        "0, where an even share is 132."
    )
    assert run.alerts == {"dead_expert": 20}


@pytest.mark.thorough
def test_under_fsdp_a_shard_without_a_gradient_is_no_dead_layer(tmp_path):
    on_ranks(Path(__file__).with_name("ranks.py"), cwd=tmp_path)
    store, dead = numscope.open(tmp_path / "store"), "layers.0.mlp.fc1"
    query = "select max(amax) from tensors where rank = 1 and (module, role) = (?, 'param_grad')"
    assert rows(store, query, "embed") == [(0,)]
    assert places(analysis.health(store).diagnoses) == [("dead_layer", dead)]
    query = "select diagnosis from events where diagnosis is not null"
    assert [from_json(text).modules for (text,) in rows(store, query)] == [(dead,)] * 2
