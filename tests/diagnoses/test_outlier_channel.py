"""A channel that grows: from a high rate in SwiGLU, and in a norm's gain until FP8 diverges."""

import numpy as np
import pytest
import torch

import numscope
from numscope.diagnoses import Series
from numscope.diagnoses.judge import apply_rule
from numscope.diagnoses.kinds import KINDS
from tests.diagnoses.kit import WIDTH, alerted, build, fixed_text, places, train
from tests.diagnoses.planted import grow_channel, loss_jump


def test_a_high_rate_grows_a_channel_of_swiglu_and_a_lower_one_cures_it():
    def run(rate):
        """Only the MLPs have that rate. In attention it would grow the logits first."""
        model, groups = build("llama"), [{"params": []}, {"params": [], "lr": rate}]
        for name, parameter in model.named_parameters():
            groups[".mlp." in name]["params"].append(parameter)
        with alerted(model, every=100) as raised:
            optimizer = torch.optim.AdamW(groups, 0.003, fused=True)
            train(model, 33, optimizer=optimizer, plant=fixed_text)
        return raised

    [first, *_] = run(0.03)
    assert (first.kind, first.module) == ("outlier_channel", "layers.1.mlp.down_proj")
    assert run(0.003) == []


@pytest.mark.parametrize("architecture", ["gpt", pytest.param("llama", marks=pytest.mark.thorough)])
def test_it_is_raised_before_fp8_diverges_and_high_precision_there_cures_the_run(architecture):
    head, steps = "lm_head", 52

    def frozen():
        """The channel would amplify updates of its column, and make any precision diverge."""
        model = build(architecture, depth=1)
        model.lm_head.weight.register_hook(lambda grad: grad * (torch.arange(WIDTH) != 5))
        return model

    def run(model, recipe):
        plant = grow_channel(model.norm, model.lm_head, 1.5, start=6)
        with numscope.simulate(model, layers={head: recipe}):
            return train(model, steps, plant=plant)

    with alerted(model := frozen(), every=100) as raised:
        losses = run(model, "fp8")
    assert places(raised)[0] == ("outlier_channel", head)
    assert raised[0].evidence.startswith(f"Channel 5 of the input of {head} has grown")
    assert 6 <= raised[0].step <= 16
    assert raised[0].detected_step < loss_jump(losses)
    assert loss_jump(run(frozen(), "bf16")) is None


def test_a_convolutions_channel_is_found():
    model = build("resnet")
    plant = grow_channel(model.layers[1].norm1, model.layers[1].conv2, 2, start=3)
    with alerted(model, every=100) as raised:
        train(model, 20, 1e-4, plant=plant)
    assert places(raised)[0] == ("outlier_channel", "layers.1.conv2")


@pytest.mark.parametrize(
    ("ratios", "channels", "began"),
    [
        ([3, 3, 9, 40, 50, 60], [1, 2, 7, 7, 7, 7], 20),
        ([3, 3, 9, 40, 50, 60], [1, 2, 7, 7, 8, 7], None),
        ([3, 3, 3, 900, 900, 3], [7] * 6, None),
        ([2, 2, 20, 30, 30, 30], [7] * 6, None),
        ([900, 3000, 800, 4000, 5000, 4000], [7] * 6, None),
        ([900, 900, 900, 8000, 9000, 9000], [7] * 6, 30),
    ],
    ids=["grows", "changes", "passes", "stays low", "was pretrained so", "grows after that"],
)
def test_one_channel_must_grow_and_stay_large(ratios, channels, began):
    series = Series("fc", 10 * np.arange(6), np.array(ratios, float), kept={"index": channels})
    findings, unchecked = apply_rule(KINDS["outlier_channel"], {"ratio": [series]})
    assert [finding.step for finding in findings] == [began] * (began is not None)
    assert unchecked == []
