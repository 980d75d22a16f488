"""The step clock finds the ends of steps, and tells its listeners."""

import pytest
import torch

from numscope.config.settings import Settings
from numscope.tracing.clock import StepClock, StepListener
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layers
from tests.capture.loops import (
    LINEAR_ROLES,
    captured,
    inputs,
    mlp,
    mlp_loss,
    steps_of,
    train_mlp,
)

pytestmark = pytest.mark.quick


class Diary(StepListener):
    def __init__(self, clock):
        self.clock, self.entries = clock, []

    def step_started(self):
        self.entries.append(f"started {self.clock.step.number}")

    def step_ended(self):
        self.entries.append(f"ended {self.clock.step.number}")

    def step_numbered(self):
        self.entries.append(f"numbered {self.clock.step.number}")


class Failing(StepListener):
    def step_started(self):
        raise RuntimeError("planted")


@pytest.mark.parametrize("optimizer_only", [False, True])
def test_listeners_hear_of_each_step_though_another_fails(optimizer_only):
    model = mlp()
    [root] = Layers([model], Settings()).roots
    clock = StepClock([model], ErrorLog(strict=False), optimizer_only=optimizer_only)
    clock.listeners += [Failing(), diary := Diary(clock)]
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        clock.begin_pass(root, is_root=True, training=True, arguments=[])
        optimizer.step()
    clock.close()
    expected = ["started 0", "ended 0", "numbered 1", "started 1", "ended 1"]
    assert diary.entries == expected + ["numbered 2"] * optimizer_only


def test_another_models_optimizer_ends_no_step():
    model, other = mlp(), mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with captured(model, roles=["input"], include="0") as sink:
        for seed in range(4):
            mlp_loss(model, seed).backward()
            train_mlp(other, 1)
            if seed % 2:
                optimizer.step()
    assert [(r.site.step, r.site.micro_batch) for r in sink.tensors] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]


def test_an_optimizer_of_master_weights_ends_steps():
    model = mlp()
    masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    with captured(model) as sink:
        train_mlp(model, 3, optimizer=torch.optim.SGD(masters))
    assert steps_of(sink.tensors) == [0, 1, 2]


def test_steps_can_be_counted_by_hand():
    model = mlp()
    with captured(model, roles=["input"], include="0") as sink:
        mlp_loss(model, 0).backward(), mlp_loss(model, 1).backward()
        sink.capture.step()
        # From here on, an optimizer ends no step.
        train_mlp(model, 2)
    assert [(r.site.step, r.site.micro_batch) for r in sink.tensors] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]


def test_a_model_that_only_infers_has_a_step_for_each_pass():
    model = mlp().eval()
    with captured(model, every=2) as sink, torch.inference_mode():
        for _ in range(5):
            model(torch.ones(1, 8))
    assert steps_of(sink.tensors) == [0, 2, 4]
    assert {(r.site.role, r.site.training) for r in sink.tensors} == {
        (role, False) for role in LINEAR_ROLES[:3]
    }


@pytest.mark.parametrize("evaluation", [False, True])
def test_evaluation_is_recorded_only_if_asked_for(evaluation):
    model = mlp()
    with captured(model, evaluation=evaluation, roles=["output"], include="2") as sink:
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            train_mlp(model, 1, optimizer=optimizer)
            with torch.no_grad():
                model(inputs(0))
    found = [(r.site.step, r.site.training) for r in sink.tensors]
    assert found == [(step, kind) for step in (0, 1) for kind in (True, False)[: 1 + evaluation]]


def test_an_evaluation_before_the_optimizer_exists_leaves_nothing():
    model = mlp()
    with captured(model) as sink:
        with torch.no_grad():
            model(inputs(0)), model(inputs(1))
        train_mlp(model)
    assert steps_of(sink.tensors) == [0, 1]
    assert all(record.site.training for record in sink.tensors)
