"""Parameters and their accumulated gradients, once a step, as their optimizer is about to step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from numscope.capture import placement, torch_private
from numscope.capture.layers import Layer, Layers
from numscope.capture.optimizers import parameters_of
from numscope.capture.recorder import Recorder
from numscope.capture.visits import MicroBatch, Visit


def record_parameters(
    layers: Layers, recorder: Recorder, step: int, optimizer: Optimizer | None, done: set[int]
) -> None:
    """Trainable parameters wait for their own optimizer, if it can be told which that is."""
    updated = parameters_of(optimizer) if optimizer else set()
    own = list(_parameters_in(layers))
    knows_them = any(id(parameter) in updated for _, _, parameter in own)
    # A fused optimizer takes the loss scale out itself.
    loss_scale, batch = getattr(optimizer, "grad_scale", None), MicroBatch(step, None)
    if loss_scale is None and recorder.loss_scale is not None:
        # It is out already. A 1 still tells readers that the scaler throws an overflow away.
        loss_scale = torch.ones_like(recorder.loss_scale)
    for layer, name, parameter in own:
        others = knows_them and parameter.grad is not None and id(parameter) not in updated
        visit = _visit(layer, layer.full_name(name), parameter, recorder, batch)
        if id(parameter) in done or others or visit is None:
            continue
        done.add(id(parameter))
        # ZeRO-3 leaves the parameter empty, and keeps this rank's slice beside it.
        visit.record("param", getattr(parameter, "ds_tensor", parameter))
        visit.record("param_grad", placement.gradient_of(parameter), loss_scale=loss_scale)


def record_state(
    layers: Layers, recorder: Recorder, step: int, optimizer: Optimizer, done: set[int]
) -> None:
    """After the update: each tensor of the optimizer's state that has its parameter's shape."""
    for layer, name, parameter in _parameters_in(layers):
        master = getattr(parameter, "main_param", None)
        held = parameter if master is None else master
        for key, state in optimizer.state.get(held, {}).items():
            full_name, batch = f"{layer.full_name(name)}.{key}", MicroBatch(step, None)
            fits = isinstance(state, torch.Tensor) and state.dim() and state.shape == held.shape
            visit = _visit(layer, full_name, parameter, recorder, batch)
            if fits and visit and id(state) not in done:
                done.add(id(state))
                visit.record("param_state", state)


def _parameters_in(layers: Layers) -> Iterator[tuple[Layer, str, Any]]:
    for layer in layers:
        for name, parameter in torch_private.own_parameters(layer.module).items():
            if parameter is not None:
                yield layer, name, parameter


def _visit(
    layer: Layer, name: str, parameter: Any, recorder: Recorder, batch: MicroBatch
) -> Visit | None:
    if not layer.selected or (layer.policy.steps and batch.step not in layer.policy.steps):
        return None
    return Visit(recorder, layer, batch, kind="module", parameter_name=name, parameter=parameter)
