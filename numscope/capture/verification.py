"""Lets users check, on their own model, that capture changes nothing."""

import contextlib
import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from numscope.capture.agent import attach
from numscope.capture.output.sinks import MemorySink
from numscope.errors import InputError
from numscope.tracing.tensors import dense_values


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is true if training with capture was bit-identical."""

    # Names of parameters, gradients, buffers and RNG states.
    differences: tuple[str, ...]
    records: int

    def __bool__(self) -> bool:
        return not self.differences


def verify(
    model: nn.Module | Callable[[], nn.Module],
    train: Callable[[nn.Module], object],
    **settings: Any,
) -> Verification:
    """Train copies of the model with and without capture, from one RNG state, and compare them.

    `train(model)` makes its own optimizer and runs a few steps. Pass a function that builds the
    model if it cannot be copied. `settings` are those of `attach`; nothing is stored.
    """
    sink = MemorySink()
    own = {"every": 1, **settings, "store": sink, "log_to": False, "strict": True}

    def outcome(captured: bool) -> dict[str, torch.Tensor]:
        host_states = random.getstate(), np.random.get_state()
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        try:
            with torch.random.fork_rng(gpus):
                fresh = copy.deepcopy(model) if isinstance(model, nn.Module) else model()
                with attach(fresh, **own) if captured else contextlib.nullcontext():
                    train(fresh)
                return _training_state(fresh, gpus)
        finally:
            random.setstate(host_states[0])
            np.random.set_state(host_states[1])

    plain = outcome(False)
    differences = _differences(plain, outcome(True))
    if differences and (unstable := _differences(plain, outcome(False))):
        raise InputError(
            f"Training is not repeatable even without capture ({unstable[0]} differs), so nothing "
            "can be verified. Use the same batches each time, and "
            "torch.use_deterministic_algorithms(True)."
        )
    if not sink.tensors:
        raise InputError(
            "Nothing was captured, so nothing was verified. Does train() run the model?"
        )
    return Verification(differences, len(sink.tensors))


def _training_state(model: nn.Module, gpus: list[int]) -> dict[str, torch.Tensor]:
    state: dict[str, Any] = dict(model.named_buffers())
    for name, parameter in model.named_parameters():
        state[name], state[f"{name}.grad"] = parameter, parameter.grad
    state["RNG of the CPU"] = torch.get_rng_state()
    state |= {f"RNG of GPU {gpu}": torch.cuda.get_rng_state(gpu) for gpu in gpus}
    # As bytes, so that NaN equals NaN and -0 differs from 0.
    return {
        name: dense_values(tensor).cpu().contiguous().reshape(-1).view(torch.uint8)
        for name, tensor in state.items()
        if tensor is not None
    }


def _differences(left: dict[str, torch.Tensor], right: dict[str, torch.Tensor]) -> tuple[str, ...]:
    return tuple(
        name
        for name in left | right
        if name not in left or name not in right or not torch.equal(left[name], right[name])
    )
