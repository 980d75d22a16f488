"""Copies of all that a forward pass reads or changes, so that a second pass leaves no trace."""

import argparse
import collections
import contextlib
import copy
import enum
import functools
import io
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numscope.capture.probe.libraries import PACKAGES, global_state, overrides
from numscope.tracing import torch_private
from numscope.tracing.runtime import patched

_CONTAINERS = (list, dict, set, collections.deque)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},)


class CannotProbeError(Exception):
    """Says why, in words that follow "because"."""


class RandomState:
    def __init__(self, gpus: Sequence[int]) -> None:
        self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def restore(self) -> None:
        random.setstate(self._host[0])
        np.random.set_state(self._host[1])
        torch.set_rng_state(self._host[2])
        for gpu, state in self._gpus.items():
            torch.cuda.set_rng_state(state, gpu)


class Snapshot:
    """A call of a model as it begins: its arguments, attributes, buffers, RNG and autocast."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, modules = model, list(model.modules())
        parameters = list(model.parameters())
        self._gpus = sorted({p.device.index for p in parameters if p.device.type == "cuda"})
        self._random = RandomState(self._gpus)
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")[: 1 + bool(self._gpus)]
        }
        # Copies by the id of their original. Parameters are replaced later, and only once.
        self._copies: dict[int, Any] = {id(own): own for own in (*modules, *parameters)}
        # Each place in the copied containers that holds a parameter, with that parameter.
        self._places: list[tuple[Any, Any, nn.Parameter]] = []
        # The modules, and the objects with state that they hold. The list grows as it is read.
        self._owners: list[Any] = modules
        self._globals = [(*where, self._copy(getattr(*where))) for where in global_state()]
        self._attributes = [self._copy(vars(owner)) for owner in self._owners]
        for owner, attributes in zip(self._owners, self._attributes, strict=True):
            attributes |= overrides(owner)
        for leaf in torch_private.tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                self._copy(leaf)
        try:
            self._arguments = copy.deepcopy((args, kwargs), self._copies)
        except (TypeError, RuntimeError) as error:
            raise CannotProbeError(f"an argument of the model cannot be copied ({error})") from None

    def twin(self) -> "Snapshot":
        """Return a snapshot of the same call, as one is used up by its pass."""
        with self.installed({}), self._casting():
            return Snapshot(self._model, *self._arguments)

    def leaves(self) -> list[Tensor]:
        """The copied tensors that may get a gradient."""
        copies = (x for x in self._copies.values() if isinstance(x, Tensor))
        return [x for x in copies if not isinstance(x, nn.Parameter)]

    @contextlib.contextmanager
    def installed(self, parameters: Mapping[int, nn.Parameter]) -> Iterator[None]:
        """Give the modules their copied state and these parameters, by the ids of their own."""
        present, random_state = (
            [dict(vars(owner)) for owner in self._owners],
            RandomState(self._gpus),
        )
        for container, key, parameter in self._places:
            container[key] = parameters.get(id(parameter), parameter)
        try:
            for owner, attributes in zip(self._owners, self._attributes, strict=True):
                _set_attributes(owner, attributes)
            self._random.restore()
            with contextlib.ExitStack() as undo:
                for where in self._globals:
                    undo.enter_context(patched(*where))
                yield
        finally:
            for owner, attributes in zip(self._owners, present, strict=True):
                _set_attributes(owner, attributes)
            random_state.restore()

    def call(self) -> Any:
        with self._casting():
            return self._model(*self._arguments[0], **self._arguments[1])

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            for kind, (dtype, enabled) in self._autocast.items():
                modes.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def _copy(self, value: Any) -> Any:
        """Copy tensors, generators and what holds them. Most libraries' objects stay shared."""
        if type(value) in (int, float, bool, str, type(None)):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value).__module__.startswith("transformer_engine.pytorch.tensor"):
            # A quantized weight that is cached, or a quantizer. The probe uses neither.
            return value
        if isinstance(value, Tensor):
            found: Any = value.detach().clone().requires_grad_(value.requires_grad)
        elif isinstance(value, torch.Generator):
            found = value.clone_state()
        elif isinstance(value, random.Random | np.random.Generator | np.ndarray):
            found = copy.deepcopy(value)
        elif isinstance(value, _CONTAINERS):
            found = self._copies[id(value)] = copy.copy(value)
            if value and not isinstance(value, set):
                for key in list(value) if isinstance(value, dict) else range(len(value)):
                    found[key] = self._copy(value[key])
                    if isinstance(found[key], nn.Parameter):
                        self._places.append((found, key, found[key]))
        elif type(value) is tuple:
            found = tuple(map(self._copy, value))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise CannotProbeError("the model holds an iterator, which a second pass would advance")
        elif isinstance(value, _NAMESPACES) or _may_hold_state(value.__class__):
            found = value if hasattr(value, "__dict__") else copy.copy(value)
            self._owners += [value] * (found is value)
        else:
            return value
        self._copies[id(value)] = found
        return found


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    # In place, as a namespace's dictionary cannot be replaced.
    own = vars(owner)
    own.update(attributes)
    for name in own.keys() - attributes.keys():
        del own[name]


@functools.lru_cache(maxsize=1024)
def _may_hold_state(kind: type) -> bool:
    """Return whether a class comes from the user's code, or from a trainer that keeps state."""
    if issubclass(kind, type | enum.Enum):
        return False
    if (package := kind.__module__.partition(".")[0]) in ("numscope", *PACKAGES):
        return package != "numscope"
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (path is not None and not path.startswith(_LIBRARIES))
