"""Gathers and restores all that a rollback undoes, as plain containers of tensors and numbers.

Each rank holds its own shards, so nothing here communicates.
"""

import copy
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numscope.errors import InputError
from numscope.tracing.optimizers import optimized_parameters
from numscope.tracing.tensors import local

Tree = dict[str, Any]
# A tensor's place in a tree is a dict with this key, its device, and for a DTensor its layout.
VALUES = "numscope.values"


def mapped(tree: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Copy a tree, with `change` applied to its leaves. Nothing else is shared."""
    if is_leaf(tree):
        return change(tree)
    if isinstance(tree, dict):
        # Of the same class: a scheduler's milestones are a Counter.
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = mapped(value, is_leaf, change)
        return result
    if type(tree) in (list, tuple):
        return type(tree)(mapped(value, is_leaf, change) for value in tree)
    # A schedule written with NumPy gives NumPy learning rates, which are not safe to load.
    return tree.item() if isinstance(tree, np.generic) else copy.deepcopy(tree)


def is_held(value: Any) -> bool:
    return isinstance(value, dict) and VALUES in value


class TrainingState:
    def __init__(
        self, chunks: Sequence[nn.Module], optimizers: Sequence[Optimizer], others: Sequence[Any]
    ) -> None:
        for other in others:
            if not isinstance(other, torch.Generator) and not all(
                callable(getattr(other, name, None)) for name in ("state_dict", "load_state_dict")
            ):
                raise InputError(
                    f"A {type(other).__name__} cannot be rolled back: it has no state_dict and "
                    "load_state_dict. Wrap it in an object that has."
                )
        self._chunks, self._optimizers, self._others = chunks, optimizers, others
        self._layouts: dict[str, Any] = {}

    def gather(self) -> Tree:
        """Return the state. All that a forward pass or a scheduler may change is copied now.

        Parameters and the optimizers' state are only referred to, as they last until an optimizer
        steps.
        """
        parameters, buffers = self._tensors()
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        others = [
            other.get_state() if isinstance(other, torch.Generator) else other.state_dict()
            for other in self._others
        ]
        gpus = sorted({p.get_device() for p in parameters.values() if p.is_cuda})
        kind, words, *rest = np.random.get_state()
        later = {"parameters": parameters, "moments": [o.pop("state") for o in optimizers]}
        now: Tree = {"buffers": buffers, "optimizers": optimizers, "others": others}
        now["torch"] = [torch.get_rng_state(), {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}]
        generators = {"python": random.getstate(), "numpy": (kind, np.array(words).tolist(), *rest)}
        return self._hold(later, clone=False) | self._hold(now, clone=True) | generators

    @torch.no_grad()
    def restore(self, tree: Tree) -> None:
        parameters, buffers = self._tensors()
        self._check_fits(tree, parameters)
        for name, parameter in parameters.items():
            local(parameter).copy_(tree["parameters"][name][VALUES])
            parameter.grad = None
            self._remember_layout(parameter)
        for name, held in tree["buffers"].items():
            if name in buffers and local(buffers[name]).shape == held[VALUES].shape:
                local(buffers[name]).copy_(held[VALUES])
            else:
                # Such as a cache of positions, which has grown since.
                chunk, path = name.split("/", 1)
                owner, _, attribute = path.rpartition(".")
                setattr(self._chunks[int(chunk)].get_submodule(owner), attribute, self._live(held))
        for optimizer, rest, moments in zip(
            self._optimizers, tree["optimizers"], tree["moments"], strict=True
        ):
            _load_exactly(optimizer, self._release(rest) | {"state": self._release(moments)})
        for other, state in zip(self._others, self._release(tree["others"]), strict=True):
            (other.set_state if isinstance(other, torch.Generator) else other.load_state_dict)(
                state
            )
        on_host, on_gpus = self._release(tree["torch"])
        torch.set_rng_state(on_host)
        for gpu, state in on_gpus.items():
            torch.cuda.set_rng_state(state, gpu)
        random.setstate(tree["python"])
        np.random.set_state(tree["numpy"])

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        parameters: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        for index, chunk in enumerate(self._chunks):
            for module in chunk.modules():
                # After an evaluation, FSDP2 leaves whole copies in place of the root's shards.
                if type(module).__name__.startswith("FSDP") and hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]
            parameters |= {f"{index}/{name}": p for name, p in chunk.named_parameters()}
            buffers |= {f"{index}/{name}": b for name, b in chunk.named_buffers()}
        # Master weights belong to no module.
        known = {id(parameter) for parameter in parameters.values()}
        for index, optimizer in enumerate(self._optimizers):
            own = (p for p in optimized_parameters(optimizer) if id(p) not in known)
            parameters |= {f"optimizer {index}/{number}": p for number, p in enumerate(own)}
        return parameters, buffers

    def _check_fits(self, tree: Tree, parameters: Mapping[str, Tensor]) -> None:
        saved = {name: (x[VALUES].shape, x[VALUES].dtype) for name, x in tree["parameters"].items()}
        own = {name: (local(p).shape, p.dtype) for name, p in parameters.items()}
        if odd := [name for name in saved | own if saved.get(name) != own.get(name)]:
            raise InputError(
                f"The snapshot is of another model: its {odd[0].partition('/')[2]} is missing, new "
                "or of another shape or dtype. Use another folder."
            )
        counts = len(self._optimizers), len(self._others)
        if counts != (len(tree["optimizers"]), len(tree["others"])):
            raise InputError(
                "The snapshot was taken with other optimizers, schedulers or `also`. Pass the "
                "same ones, in the same order."
            )

    def _hold(self, tree: Any, clone: bool) -> Any:
        def hold(x: Tensor) -> Tree:
            values = local(x).detach()
            where = {"device": str(x.device), "layout": self._remember_layout(x)}
            return {VALUES: values.clone() if clone else values, **where}

        return mapped(tree, torch.is_tensor, hold)

    def _release(self, tree: Any) -> Any:
        return mapped(tree, is_held, self._live)

    def _remember_layout(self, x: Any) -> str | None:
        if not hasattr(x, "device_mesh"):
            return None
        key = f"{tuple(x.shape)} {x.placements} {x.device_mesh.mesh.tolist()}"
        self._layouts[key] = x.device_mesh, x.placements, x.shape, x.stride()
        return key

    def _live(self, held: Tree) -> Tensor:
        values = held[VALUES].to(held["device"], copy=True)
        if held["layout"] is None:
            return values
        if held["layout"] not in self._layouts:
            raise InputError(
                f"The snapshot has a distributed tensor laid out as no parameter is "
                f"({held['layout']}), so another process cannot resume from it."
            )
        from torch.distributed.tensor import DTensor

        mesh, placements, shape, stride = self._layouts[held["layout"]]
        return DTensor.from_local(values, mesh, placements, shape=shape, stride=stride)


def _load_exactly(optimizer: Optimizer, state: Tree) -> None:
    optimizer.load_state_dict(state)
    # That casts all state to its parameter's dtype, such as float32 moments to bfloat16.
    numbers = (number for group in state["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, optimized_parameters(optimizer), strict=True):
        for key, value in state["state"].get(number, {}).items():
            if torch.is_tensor(value) and optimizer.state[parameter][key].dtype != value.dtype:
                optimizer.state[parameter][key] = value
