"""Notices the end of a step: an optimizer's step, or a GradScaler's, which may skip it."""

import contextlib
import functools
import gc
import itertools
import operator
import threading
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
    def unscaled(self, optimizer: Optimizer) -> None: ...


class HealthListener(Protocol):
    """`owns`: the optimizer holds the model's own parameters, and not copies of them."""

    def before_update(self, optimizer: Optimizer | None, owns: bool) -> None: ...
    def after_update(self, optimizer: Optimizer, owns: bool) -> None: ...
    def loss_scaled(self, scale: torch.Tensor) -> None: ...
    def unscaled(self, optimizer: Optimizer) -> None: ...
    def scaler_stepped(self, found_inf: Sequence[torch.Tensor]) -> None: ...


def live(kind: type) -> list[Any]:
    """Every object of a class. It takes tens of milliseconds, so it is asked rarely."""
    # No other thread may run while all objects are held: a tuple that it is building would then
    # fail to grow, with a SystemError. So they are listed, tested and let go in one call of C code.
    everything, found = list[Any](), list[Any]()
    listed = itertools.chain.from_iterable(map(gc.get_objects, [None]))
    fits = map(functools.partial(type.__subclasscheck__, kind), map(type, everything))
    stages: tuple[Callable[[], None], ...] = (
        functools.partial(everything.extend, listed),
        functools.partial(found.extend, itertools.compress(everything, fits)),
        everything.clear,
    )
    list(map(operator.call, stages))
    return found


def parameters_of(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in _groups(optimizer) for parameter in group["params"]}


def own_count(optimizer: Optimizer) -> float | torch.Tensor | None:
    """The optimizer's count of its updates, which a checkpoint saves, if it keeps one."""
    # torch counts for each parameter; Apex and TransformerEngine, for each group.
    first_state = itertools.islice(getattr(optimizer, "state", {}).values(), 1)
    for holder in (*_groups(optimizer)[:1], *first_state):
        count = holder.get("step") if isinstance(holder, dict) else None
        if isinstance(count, int | float) or (torch.is_tensor(count) and count.numel() == 1):
            return count
    return None


def last_updated(optimizer: Optimizer) -> torch.Tensor | None:
    """The optimizer's last parameter that has a gradient."""
    backwards = (p for group in reversed(_groups(optimizer)) for p in reversed(group["params"]))
    return next((parameter for parameter in backwards if parameter.grad is not None), None)


def _groups(optimizer: Optimizer) -> Sequence[dict[str, Any]]:
    return getattr(optimizer, "param_groups", ())


class OptimizerWatch:
    def __init__(
        self,
        chunks: Sequence[nn.Module],
        listener: Listener,
        faults: Faults,
        health: HealthListener | None = None,
    ) -> None:
        self._chunks, self._listener, self._health = chunks, listener, health
        self._faults = faults
        self._ours = weakref.WeakKeyDictionary[Optimizer, bool]()
        # How many parameters each optimizer had when it was found to train another model.
        self._sizes = weakref.WeakKeyDictionary[Optimizer, int]()
        self._owners = weakref.WeakSet[Optimizer]()
        self._stepped = False
        # Held while the end of an update is noted, so that another thread never sees half of that.
        self.lock = threading.RLock()
        # By the name of the GradScaler's method that has returned.
        self.after_scaler = {
            "scale": faults.guarded(self._scaled),
            "unscale_": faults.guarded(self._unscaled),
            "step": faults.guarded(self._scaler_stepped),
        }
        self._before = faults.guarded(self._before_update)
        self._handles = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._pre)),
            register_optimizer_step_post_hook(torch.compiler.disable(faults.guarded(self._post))),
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

    def count_updates(self) -> int:
        """How many updates the model's optimizers have made; 0 if they keep no count."""
        optimizers = live(Optimizer)
        ours = [*filter(self._owns, optimizers)] or filter(self._is_ours, optimizers)
        counts = (own_count(optimizer) for optimizer in ours)
        return max((int(count) for count in counts if count is not None), default=0)

    def _pre(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With a closure, the passes run inside `step`, and the update begins when they return."""
        try:
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if not callable(closure):
                self._before(optimizer)
            elif self._is_ours(optimizer):
                followed = self._follow(optimizer, closure)
                if len(args) > 1:
                    return (args[0], followed, *args[2:]), kwargs
                return args, kwargs | {"closure": followed}
        except Exception as error:
            self._faults.failed(error)
        return None

    def _follow(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        first = next((p for group in _groups(optimizer) for p in group["params"]), None)
        version = None if first is None else torch_private.version_of(first)

        @torch_private.never_compiled
        def followed(*args: Any, **kwargs: Any) -> Any:
            # LBFGS and SAM also run the closure on trial weights, which are not the step's own.
            on_trial = first is not None and torch_private.version_of(first) != version
            result = closure(*args, **kwargs)
            if not on_trial:
                self._before(optimizer)
            return result

        return functools.update_wrapper(followed, closure)

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._is_ours(optimizer):
            self._listener.before_update(optimizer)
            if self._health:
                self._health.before_update(optimizer, optimizer in self._owners)

    def _post(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            with self.lock:
                self._stepped = True
                if self._health:
                    self._health.after_update(optimizer, optimizer in self._owners)
                self._listener.after_update(optimizer)

    def _scaled(self, scaler: Any, _: Any) -> None:
        self._stepped = False
        if scaler.is_enabled() and (scale := torch_private.scale_of(scaler)) is not None:
            self._listener.loss_scaled(scale)
            if self._health:
                self._health.loss_scaled(scale)

    def _unscaled(self, scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled():
            self._listener.unscaled(_innermost(optimizer))
            if self._health:
                self._health.unscaled(_innermost(optimizer))

    def _scaler_stepped(self, scaler: Any, given: Any) -> None:
        optimizer = _innermost(given)
        if isinstance(optimizer, Optimizer) and self._is_ours(optimizer):
            with self.lock:
                if not self._stepped:
                    # The scaler has skipped it.
                    self._post(optimizer)
                self._stepped = False
                if self._health and scaler.is_enabled():
                    self._health.scaler_stepped(torch_private.found_inf_of(scaler, given))

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if self._ours.get(optimizer):
            return True
        # It may have been given some of the model's parameters since.
        size = sum(len(group["params"]) for group in _groups(optimizer))
        if self._sizes.get(optimizer) != size:
            self._sizes[optimizer] = size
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
