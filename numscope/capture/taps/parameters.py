"""Parameters and their accumulated gradients, once a step, as their optimizer is about to step."""

from typing import Any

import torch
from torch.optim import Optimizer

from numscope.capture import placement, torch_private
from numscope.capture.layers import Layer, Layers
from numscope.capture.optimizers import parameters_of
from numscope.capture.recorder import Recorder
from numscope.capture.visits import MicroBatch, Visit


class Parameters:
    """The parameters of one captured step. Each waits for its own optimizer, if it has one."""

    def __init__(self, layers: Layers, recorder: Recorder, step: int) -> None:
        self._recorder, self._batch = recorder, MicroBatch(step, None)
        # A tied parameter goes by the first selected module that holds it.
        self._all: dict[int, tuple[int, Layer, str, Any]] = {}
        self._ids: set[int] = set()
        for layer in layers:
            wanted = layer.selected and (not layer.policy.steps or step in layer.policy.steps)
            for name, parameter in torch_private.own_parameters(layer.module).items():
                self._ids.add(id(parameter))
                if wanted and parameter is not None and id(parameter) not in self._all:
                    entry = len(self._all), layer, layer.full_name(name), parameter
                    self._all[id(parameter)] = entry
        self._waiting = set(self._all)
        self._frozen = {key for key, entry in self._all.items() if not entry[3].requires_grad}
        self._states: set[int] = set()

    def record(self, optimizer: Optimizer | None, loss_scale: torch.Tensor | None) -> None:
        """Record those that the optimizer updates; without one, all that still wait.

        `loss_scale` is the factor that their gradients still hold.
        """
        due = self._waiting
        # An optimizer of master weights holds none of the model's own, and so stands for all.
        if optimizer and (updated := parameters_of(optimizer) & self._ids):
            due = (updated | self._frozen) & self._waiting
        self._waiting, self._frozen = self._waiting - due, set()
        for _, layer, name, parameter in sorted(map(self._all.__getitem__, due)):
            visit = self._visit(layer, name, parameter)
            # ZeRO-3 leaves the parameter empty, and keeps this rank's slice beside it.
            visit.record("param", getattr(parameter, "ds_tensor", parameter))
            visit.record("param_grad", placement.gradient_of(parameter), loss_scale=loss_scale)

    def record_state(self, optimizer: Optimizer) -> None:
        """After the update: each tensor of the optimizer's state that has its parameter's shape."""
        for _, layer, name, parameter in self._all.values():
            master = getattr(parameter, "main_param", None)
            held = parameter if master is None else master
            for key, state in optimizer.state.get(held, {}).items():
                fits = isinstance(state, torch.Tensor) and state.dim() and state.shape == held.shape
                if fits and id(state) not in self._states:
                    self._states.add(id(state))
                    self._visit(layer, f"{name}.{key}", parameter).record("param_state", state)

    def _visit(self, layer: Layer, name: str, parameter: Any) -> Visit:
        about = {"kind": "module", "parameter_name": name, "parameter": parameter}
        return Visit(self._recorder, layer, self._batch, **about)
