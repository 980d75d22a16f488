"""The hooks of the module stack come and go, and leave the model as it was."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.capture.loops import (
    captured,
    mlp,
    mlp_loss,
    train_mlp,
)

pytestmark = pytest.mark.quick


def test_no_module_hook_runs_during_a_step_that_is_not_captured():
    model, hooks = mlp(), []
    model[2].register_forward_hook(
        lambda *_: hooks.append(len(nn.modules.module._global_forward_hooks))
    )
    with captured(model, every=2):
        train_mlp(model, 4)
    assert hooks == [1, 0, 1, 0]


def test_the_model_can_be_copied_and_saved_while_attached():
    model = mlp()
    with captured(model, roles=["input"]) as sink:
        model.handle = sink.capture
        mlp_loss(model, 0).backward()
        torch.save(model, saved := io.BytesIO())
        for twin in (
            copy.deepcopy(model),
            torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
        ):
            train_mlp(twin)
    assert len(sink.tensors) == 2


def test_closing_leaves_no_hook_behind():
    from torch._dynamo.output_graph import OutputGraph
    from torch.optim import optimizer

    def state():
        hooks = [
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_forward_pre_hooks,
        ]
        hooks += [optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks]
        hooks += [p._post_accumulate_grad_hooks or {} for p in model.parameters()]
        hooks += [vars(torch._dynamo.callback_handler)]
        hooks += [torch.overrides._get_current_function_mode_stack()]
        return [len(h) for h in hooks], torch.amp.GradScaler.step, OutputGraph.call_user_compiler

    model = mlp()
    before = state()
    with captured(model), captured(model) as sink:
        loss = mlp_loss(model, 0)
        assert state() != before
    loss.backward()
    assert state() == before
    assert {record.site.direction for record in sink.tensors} == {"forward"}


def test_ctrl_c_inside_the_model_is_survived():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = mlp()
    with captured(model, roles=["input"]) as sink:
        handle = model[1].register_forward_pre_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            mlp_loss(model, 0)
        handle.remove()
        mlp_loss(model, 0)
        assert not torch.overrides._get_current_function_mode_stack()
    assert [(r.site.micro_batch, r.site.module) for r in sink.tensors] == [
        (0, "0"),
        (1, "0"),
        (1, "2"),
    ]
