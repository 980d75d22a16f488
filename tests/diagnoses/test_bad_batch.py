import math
import statistics

import numpy as np
import pytest
import torch
from torch import nn

from numscope import capture
from numscope.diagnoses.judge import apply_rule, from_json
from numscope.diagnoses.kinds.bad_batch import BAD_BATCH
from numscope.diagnoses.series import Series
from numscope.health import diagnoser
from tests.diagnoses.kit import DEFAULTS, LENGTH, alerted, build, train
from tests.diagnoses.planted import corrupt_samples


def counting(corrupt=None, at=(24, 1)):
    """Give batches in which each token follows from the one before, and corrupt one."""
    generator = torch.Generator().manual_seed(0)

    def plant(step, micro_batch, batch):
        first = torch.randint(32, (4, 1), generator=generator)
        tokens = (first + torch.arange(LENGTH + 1)) % 32
        if corrupt is not None and (step, micro_batch) == at:
            tokens[corrupt] = torch.randint(256, tokens[corrupt].shape, generator=generator)
        return tokens[:, :-1], tokens[:, 1:]

    return plant


def test_a_sample_of_random_tokens_is_named_under_a_loss_scale():
    model, scaler = build("gpt", depth=1), torch.amp.GradScaler("cpu")
    with alerted(model, every=100) as found:
        train(model, 26, 5e-3, micro_batches=2, scaler=scaler, plant=counting(2))
    assert [(each.kind, each.step) for each in found] == [("bad_batch", 24)]
    assert "sample 2 of micro-batch 1 on rank 0" in found[0].evidence


def test_random_bytes_among_real_text_are_named_and_a_row_of_one_rare_byte_is_not():
    model, sink = build("llama", depth=1), capture.MemorySink()
    corrupt = corrupt_samples({(44, 0): ("a sample of random bytes", 6)})

    def plant(step, micro_batch, batch):
        if step == 40:
            batch[0][1] = batch[1][1] = ord("~")
        return corrupt(step, micro_batch, batch)

    with capture.attach(model, sink, **DEFAULTS | {"every": 100}):
        train(model, 45, 5e-3, warm_up=10, plant=plant)
    worst, excess = (
        {signal.step: signal.value for signal in sink.signals if signal.name == name}
        for name in ("worst_loss", "excess_loss")
    )
    # The loss alone would blame both.
    assert min(worst[40], worst[44]) > math.log(256) + 2
    assert excess[40] == pytest.approx(worst[40] - math.log(256))
    [found] = [from_json(event.diagnosis) for event in sink.events if event.diagnosis]
    assert (found.kind, found.step) == ("bad_batch", 44)
    assert "sample 6 of micro-batch 0 on rank 0, worse than a blind guess" in found.evidence


@pytest.mark.parametrize(
    "architecture", ["vit", pytest.param("resnet", marks=pytest.mark.thorough)]
)
def test_an_image_in_the_wrong_unit_is_named_though_a_norm_hides_it(architecture):
    model, plant = build(architecture), corrupt_samples({(11, 1): ("an image times 1,000", 3)})
    with alerted(model, every=100, roles=["param"]) as found:
        losses = train(model, 12, micro_batches=2, plant=plant)
    assert losses[11] < 1.2 * max(losses[:11])
    assert (found[0].kind, found[0].step) == ("bad_batch", 11)
    assert "sample 3 of micro-batch 1 on rank 0 may be in the wrong unit" in found[0].evidence


def test_a_whole_batch_of_random_tokens_is_named():
    model = build("llama", depth=1)
    with alerted(model, every=100) as found:
        train(model, 28, 5e-3, clip=1, plant=counting(slice(None), (24, 0)))
    assert [(each.kind, each.step) for each in found] == [("bad_batch", 24)]


def test_a_spike_from_one_step_at_a_high_rate_is_not_blamed_on_the_data():
    model, batches = build("gpt", depth=1), counting()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def plant(step, *others):
        optimizer.param_groups[0]["lr"] = 0.5 if step == 23 else 5e-3
        return batches(step, *others)

    with alerted(model, every=100) as found:
        losses = train(model, 28, optimizer=optimizer, plant=plant)
    assert losses[24] > 2 * losses[23]
    assert "bad_batch" not in [each.kind for each in found]


@pytest.mark.parametrize("climb", [0.0, 0.02])
def test_a_sample_is_not_blamed_once_the_weights_have_got_worse(climb):
    steps, place = np.arange(61), {key: [0] * 61 for key in ("rank", "micro_batch", "index")}
    losses = 3 + climb * np.maximum(steps - 30, 0) + np.random.default_rng(0).normal(0, 0.05, 61)
    figures = {"batch": losses, "other": losses - 0.2, "worst": losses + 1}
    figures["excess"] = np.where(steps == 60, 40.0, 0)
    measured = {key: [] for key in BAD_BATCH.measures}
    measured |= {f"{key}_loss": [Series("", steps, x, kept=place)] for key, x in figures.items()}
    findings, unchecked = apply_rule(BAD_BATCH, measured)
    assert [each.step for each in findings] == ([] if climb else [60])
    assert ["already rising" in each.reason for each in unchecked] == ([True] if climb else [])


@pytest.mark.thorough
def test_hard_examples_of_a_classifier_that_has_converged_are_healthy():
    torch.manual_seed(12)
    centres = torch.randn(10, 32)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), fused=True), []
    with alerted(model, every=10**6) as found:
        for _ in range(120):
            labels = torch.randint(10, (32,))
            loss = nn.functional.cross_entropy(model(centres[labels] + torch.randn(32, 32)), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert max(losses[60:]) > 20 * statistics.median(losses[60:])
    assert found == []


def regression():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


@pytest.mark.parametrize("factor", [100, torch.nan])
def test_a_sample_in_the_wrong_unit_is_named_under_a_loss_of_the_loop(factor):
    model, optimizer = regression()
    with alerted(model, every=100) as found:
        for step in range(16):
            inputs = torch.randn(16, 8)
            inputs[5] *= factor if step == 14 else 1
            targets = inputs.sum(1, keepdim=True)
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (found[0].kind, found[0].step) == ("bad_batch", 14)
    assert "sample 5 of micro-batch 0" in found[0].evidence


@pytest.mark.parametrize(
    ("micro_batches", "spoiled", "named"),
    [
        (1, 5, "sample 5 of micro-batch 0"),
        (2, 5, "sample 5 of micro-batch 1"),
        (2, slice(None), "micro-batch 1"),
    ],
)
def test_a_nan_that_a_batch_norm_spreads_is_traced_to_its_sample(micro_batches, spoiled, named):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    with alerted(model, every=100) as found:
        for step in range(4):
            for micro_batch in range(micro_batches):
                inputs = torch.randn(8, 8)
                if (step, micro_batch) == (2, micro_batches - 1):
                    inputs[spoiled, 3] = torch.nan
                nn.functional.cross_entropy(model(inputs), torch.randint(4, (8,))).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [each.evidence for each in found] == [
        f"On step 2, {named} on rank 0 brought a NaN or inf into the model."
    ]


def test_a_nan_that_the_model_masks_is_not_blamed():
    class Imputer(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    model, sink = Imputer(8, 4), capture.MemorySink()
    optimizer, inputs = torch.optim.SGD(model.parameters(), 1e-2), torch.ones(8, 8)
    inputs[5, 3] = torch.nan
    with capture.attach(model, sink, **DEFAULTS | {"every": 100}):
        for _ in range(3):
            nn.functional.cross_entropy(model(inputs), torch.arange(8) % 4).backward()
            optimizer.step()
            optimizer.zero_grad()
    names = {signal.name for signal in sink.signals}
    assert "batch_loss" in names
    assert "nonfinite_samples" not in names


def test_a_target_in_the_wrong_unit_is_named_by_its_gradient():
    model, optimizer = regression()
    with alerted(model, every=100) as found:
        for step in range(23):
            inputs = torch.randn(16, 8)
            targets = inputs.sum(1, keepdim=True)
            targets[5] *= 100 if step == 22 else 1
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (found[0].kind, found[0].step) == ("bad_batch", 22)
    assert "sample 5 of micro-batch 0" in found[0].evidence


def test_a_bad_batch_is_raised_before_it_is_forgotten_if_rules_have_no_time(monkeypatch):
    monkeypatch.setattr(diagnoser, "SAVED_SECONDS", 0)
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with alerted(model, every=1000) as found:
        for step in range(210):
            model(torch.randn(4, 8) * (1000 if step == 40 else 1)).mean().backward()
            optimizer.step()
    assert [(each.kind, each.step) for each in found] == [("bad_batch", 40)]
