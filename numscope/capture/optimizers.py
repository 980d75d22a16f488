"""Notices the end of a step: an optimizer's step, or a GradScaler's, which may skip it."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from numscope.capture import torch_private
from numscope.capture.faults import Faults
from numscope.capture.patches import SharedPatch


class Listener(Protocol):
    def before_update(self, optimizer: Optimizer | None) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def loss_scaled(self, scale: torch.Tensor) -> None: ...


class HealthListener(Protocol):
    """`owns`: the optimizer holds the model's own parameters, and not copies of them."""

    def before_update(self, optimizer: Optimizer | None, owns: bool) -> None: ...
    def after_update(self, optimizer: Optimizer, owns: bool) -> None: ...
    def loss_scaled(self, scale: torch.Tensor) -> None: ...
    def unscaled(self, optimizer: Optimizer) -> None: ...
    def scaler_stepped(self, found_inf: Sequence[torch.Tensor]) -> None: ...


def live(kind: type) -> list[Any]:
    """Every object of a class. It takes tens of milliseconds, so it is asked rarely."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def parameters_of(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


class OptimizerWatch:
    def __init__(
        self,
        chunks: Sequence[nn.Module],
        listener: Listener,
        faults: Faults,
        health: HealthListener | None = None,
    ) -> None:
        self._chunks, self._listener, self._health = chunks, listener, health
        self._ours: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._owners = weakref.WeakSet[Optimizer]()
        self._stepped = False
        # By the name of the GradScaler's method that has returned.
        self.after_scaler = {
            "scale": faults.guarded(self._scaled),
            "unscale_": faults.guarded(self._unscaled),
            "step": faults.guarded(self._scaler_stepped),
        }
        before, after = (torch.compiler.disable(faults.guarded(f)) for f in (self._pre, self._post))
        self._handles = [
            register_optimizer_step_pre_hook(before),
            register_optimizer_step_post_hook(after),
        ]
        _SCALERS.join(self)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        _SCALERS.leave(self)

    def any_trains_the_model(self) -> bool:
        if any(self._ours.values()):
            return True
        optimizers = live(Optimizer)
        return any(map(self._owns, optimizers)) or any(map(self._holds_copies, optimizers))

    def _pre(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self._listener.before_update(optimizer)
            if self._health:
                self._health.before_update(optimizer, optimizer in self._owners)

    def _post(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self._stepped = True
            self._listener.after_update(optimizer)
            if self._health:
                self._health.after_update(optimizer, optimizer in self._owners)

    def _scaled(self, scaler: Any, _: Any) -> None:
        self._stepped = False
        if scaler.is_enabled() and (scale := torch_private.scale_of(scaler)) is not None:
            self._listener.loss_scaled(scale)
            if self._health:
                self._health.loss_scaled(scale)

    def _unscaled(self, scaler: Any, optimizer: Any) -> None:
        if self._health and scaler.is_enabled():
            self._health.unscaled(_innermost(optimizer))

    def _scaler_stepped(self, scaler: Any, given: Any) -> None:
        optimizer = _innermost(given)
        if isinstance(optimizer, Optimizer) and self._is_ours(optimizer):
            if not self._stepped:
                # The scaler has skipped it.
                self._post(optimizer)
            self._stepped = False
            if self._health and scaler.is_enabled():
                self._health.scaler_stepped(torch_private.found_inf_of(scaler, given))

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._ours:
            owns = self._owns(optimizer)
            self._ours[optimizer] = owns or (
                self._holds_copies(optimizer) and not any(map(self._owns, live(Optimizer)))
            )
            held = parameters_of(optimizer)
            if owns and any(id(p) in held for chunk in self._chunks for p in chunk.parameters()):
                self._owners.add(optimizer)
        return self._ours[optimizer]

    def _owns(self, optimizer: Optimizer) -> bool:
        updated = parameters_of(optimizer)
        # Megatron gives each parameter a `main_param`, its float32 master copy.
        return any(
            id(parameter) in updated or id(getattr(parameter, "main_param", None)) in updated
            for chunk in self._chunks
            for parameter in chunk.parameters()
        )

    def _holds_copies(self, optimizer: Optimizer) -> bool:
        """Tensors that belong to no module: master weights, or ZeRO's flat partitions, which at
        stage 3 the optimizer holds only while it steps.
        """
        updated = parameters_of(optimizer)
        return not any(
            id(parameter) in updated
            for module in filter(torch_private.is_built, live(nn.Module))
            for parameter in torch_private.own_parameters(module).values()
        )


def _innermost(optimizer: Any) -> Any:
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


@contextlib.contextmanager
def _patch_scalers() -> Iterator[None]:
    """A GradScaler has no hooks. Its methods are wrapped, and put back at the end."""

    def wrap(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(scaler, *args, **kwargs)
            for watch in () if torch.compiler.is_compiling() else _SCALERS.members:
                watch.after_scaler[name](scaler, args[0] if args else kwargs.get("optimizer"))
            return result

        return call

    kinds = [torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()]
    names = ("scale", "unscale_", "step")
    found = [
        (kind, name, vars(kind)[name]) for kind in kinds for name in names if name in vars(kind)
    ]
    for kind, name, method in found:
        setattr(kind, name, wrap(name, method))
    try:
        yield
    finally:
        for kind, name, method in found:
            setattr(kind, name, method)


_SCALERS = SharedPatch[OptimizerWatch](_patch_scalers)
