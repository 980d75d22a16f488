"""`lost_updates`, `stuck_moment` and `eps_dominates`."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from tests.diagnoses.kit import alerted, build, places, train, watched

LAYERS = {"gpt": "layers.0.mlp.fc1", "vit": "layers.0.mlp.fc2"}
in_two_architectures = pytest.mark.parametrize("architecture", LAYERS)


def keep_in_bfloat16(layer):
    layer.bfloat16()
    layer.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    layer.register_forward_hook(lambda _, args, output: output.float())


def with_own_settings(model, layer, rate=1e-3, **settings):
    own = list(layer.parameters())
    others = [p for p in model.parameters() if not any(p is x for x in own)]
    return AdamW([{"params": others}, {"params": own, **settings}], rate)


def distance_moved(layer, run):
    before = layer.weight.detach().double()
    run()
    return (layer.weight.detach() - before).abs().median()


@in_two_architectures
def test_a_bfloat16_layer_loses_its_updates_and_float32_under_autocast_cures_it(architecture):
    found, moved = {}, {}
    for autocast in (None, torch.bfloat16):
        model = build(architecture, depth=1)
        layer = model.get_submodule(LAYERS[architecture])
        autocast or keep_in_bfloat16(layer)
        with alerted(model, every=None) as found[autocast]:
            moved[autocast] = distance_moved(
                layer,
                lambda model=model, autocast=autocast: train(model, 5, 1e-5, autocast=autocast),
            )
    assert places(found[None])[0] == ("lost_updates", LAYERS[architecture])
    assert moved[None] == 0
    assert found[torch.bfloat16] == []
    assert moved[torch.bfloat16] > 1e-5


@pytest.mark.thorough
def test_master_weights_cure_lost_updates():
    model = build("gpt", depth=1).bfloat16()
    pairs = [(p, p.detach().float()) for p in model.parameters()]
    optimizer = AdamW([master for _, master in pairs], 1e-5)

    def take_gradients(*_):
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad.float(), None

    step = optimizer.step
    optimizer.step = lambda: (take_gradients(), step(), [p.data.copy_(m) for p, m in pairs])
    with watched(model, every=1, watch=False, roles=["param"]) as run:
        train(model, 6, optimizer=optimizer)
    assert run.found == []
    assert {"lost_updates", "stuck_moment", "eps_dominates"} <= set(run.health.checked)


@pytest.mark.thorough
def test_stochastic_rounding_loses_no_updates():
    optimizers = pytest.importorskip("torchao.optim")
    found = {}
    for stochastic in (False, True):
        model = build("llama", depth=1).bfloat16()
        optimizer = optimizers._AdamW(model.parameters(), 1e-5, bf16_stochastic_round=stochastic)
        with (
            alerted(model, every=None) as found[stochastic],
            torch.compiler.set_stance("force_eager"),
        ):
            train(model, 3, optimizer=optimizer)
    assert found[False][0].kind == "lost_updates"
    assert "lost_updates" not in dict(places(found[True]))


def test_a_quantized_optimizer_is_not_checked():
    optimizers = pytest.importorskip("torchao.optim")
    model = build("llama", depth=1)
    with watched(model, every=1, roles=["param"]) as run, torch.compiler.set_stance("force_eager"):
        train(model, 3, optimizer=optimizers.AdamW8bit(model.parameters()))
    reasons = {(gap.kind, "quantized" in gap.reason) for gap in run.health.unchecked}
    assert {("stuck_moment", True), ("eps_dominates", True)} <= reasons


@in_two_architectures
def test_a_bfloat16_moment_is_stuck_and_a_lower_beta_cures_it(architecture):
    found = {}
    for beta in (0.999, 0.95):
        model = build(architecture, depth=1)
        keep_in_bfloat16(layer := model.get_submodule(LAYERS[architecture]))
        with alerted(model, every=None) as found[beta]:
            train(model, 21, optimizer=with_own_settings(model, layer, 5e-3, betas=(0.9, beta)))
    assert places(found[0.999]) == [("stuck_moment", LAYERS[architecture])]
    assert found[0.95] == []


def test_a_moment_that_the_loop_rounds_is_stuck_too():
    model = build("gpt", depth=1)
    optimizer = AdamW(model.parameters(), 1e-3)

    def round_moment(step, micro_batch, batch):
        if moment := optimizer.state[model.embed.weight]:
            moment["exp_avg_sq"].copy_(moment["exp_avg_sq"].bfloat16())

    with alerted(model, every=None) as found:
        train(model, 9, optimizer=optimizer, plant=round_moment)
    assert places(found) == [("stuck_moment", "embed")]


@in_two_architectures
def test_a_large_eps_is_named_and_a_small_one_cures_it(architecture):
    found, moved = {}, {}
    for eps in (0.1, 1e-15):
        model = build(architecture, depth=1)
        layer = model.get_submodule(LAYERS[architecture])
        optimizer = with_own_settings(model, layer, eps=eps)
        with alerted(model, every=None) as found[eps]:
            moved[eps] = distance_moved(
                layer,
                lambda model=model, optimizer=optimizer: train(model, 11, optimizer=optimizer),
            )
    assert places(found[0.1]) == [("eps_dominates", LAYERS[architecture])]
    assert found[1e-15] == []
    assert moved[1e-15] > 5 * moved[0.1]


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_the_zero_start_of_lora_is_healthy():
    model = build("llama", depth=1).requires_grad_(False)
    for block in model.layers:
        block.attn.qkv = Lora(block.attn.qkv)
    with alerted(model, every=None) as found:
        # At this rate, √v of the first matrix stays below ε throughout.
        train(model, 21, 1e-8)
    assert found == []


def test_a_warm_up_and_a_decay_to_nothing_are_healthy_in_bfloat16():
    model = build("llama", depth=1).bfloat16()
    optimizer = AdamW(model.parameters(), betas=(0.9, 0.95))
    rates = [1e-7, 1e-6, 1e-5, 2e-5, 5e-3, 5e-3, 5e-3, 1e-5, 1e-6, 1e-6, 0]

    def schedule(step, micro_batch, batch):
        optimizer.param_groups[0]["lr"] = rates[step]

    with alerted(model, every=1, roles=["param"]) as found:
        train(model, len(rates), optimizer=optimizer, plant=schedule)
    assert found == []


@pytest.mark.thorough
def test_a_few_layers_with_tiny_updates_in_float32_are_healthy():
    model = build("llama", depth=1)
    with alerted(model, every=None) as found:
        train(model, 5, optimizer=SGD(model.parameters(), 1e-5))
    assert found == []


def test_frozen_gains_of_norms_are_lost_updates():
    model = build("llama", depth=1).bfloat16()
    with alerted(model, every=None) as found:
        train(model, 3, optimizer=AdamW(model.parameters(), 1e-3, (0.9, 0.95)))
    assert places(found) == [("lost_updates", "layers.0.attn_norm")]
