"""Megatron's optimizers: plain, mixed-precision, distributed and chained."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from numscope.tracing.runtime import find_instances
from numscope.tracing.trainers.trainer import Slice, Trainer

# Megatron's packages that are handed all of a rank's pipeline chunks, and what they call them.
_HOLDERS = {"megatron.core.optimizer": "model_chunks", "megatron.core.pipeline_parallel": "model"}
_scattered = WeakIdKeyDictionary()


class Megatron(Trainer):
    def __init__(self, optimizer: Any) -> None:
        self._parts = [part for part in _unchained(optimizer) if not part.is_stub_optimizer]
        self._last_updated: int | None = None
        super().__init__(optimizer, "step", (p for part in self._parts for p in _trained_by(part)))
        for part in self._parts:
            self.slices |= _list_slices(part) if hasattr(part, "gbuf_ranges") else {}

    @classmethod
    def find_all(cls) -> list[Trainer]:
        module = sys.modules.get("megatron.core.optimizer.optimizer")
        found = find_instances(module.MegatronOptimizer) if module else []
        inner = {id(part) for each in found for part in getattr(each, "chained_optimizers", ())}
        # One that is still being built has no such attribute.
        built = (each for each in found if hasattr(each, "is_stub_optimizer"))
        return [cls(each) for each in built if id(each) not in inner]

    @staticmethod
    def may_count() -> bool:
        return _arguments() is not None

    @property
    def iteration(self) -> int | None:
        arguments = _arguments()
        number = getattr(arguments, "curr_iteration", getattr(arguments, "iteration", None))
        # A loop of the user's own may load a checkpoint with Megatron, and then never count on.
        return number if isinstance(number, int) and number != self._last_updated else None

    @property
    def loss_scale(self) -> torch.Tensor | None:
        is_scaled = any(getattr(part, "grad_scaler", None) for part in self._parts)
        return self.owner.get_loss_scale().reshape(()) if is_scaled else None

    @property
    def optimizers(self) -> list[Optimizer]:
        return [part.optimizer for part in self._parts]

    def outcome(self, result: Any) -> tuple[bool, Any]:
        if (number := self.iteration) is not None:
            self._last_updated = number
        return not result[0], result[1]

    def list_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        parameter: Any
        for key, parameter in self.parameters.items():
            if (own := self.slices.get(key)) is None:
                yield parameter, whole_gradient(parameter)
            elif own.parts == 1:
                yield parameter, parameter.main_grad
            else:
                yield parameter, parameter.main_grad.view(-1)[own.start : own.start + own.numel]


def whole_gradient(parameter: Any) -> torch.Tensor | None:
    """Return a parameter's gradient, unless only a slice of Megatron's buffer is reduced here."""
    if not hasattr(parameter, "main_grad"):
        return parameter.grad
    if parameter not in _scattered:
        _scattered[parameter] = False
        megatron = sys.modules.get("megatron.core.distributed")
        for wrapper in find_instances(megatron.DistributedDataParallel) if megatron else ():
            sliced = wrapper.ddp_config.use_distributed_optimizer and wrapper.dp_cp_group.size() > 1
            for held in wrapper.parameters():
                _scattered[held] = sliced
    return None if _scattered[parameter] else parameter.main_grad


def mean_token_loss(output: Any, kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """Return the loss of a model that, given `labels`, returns one for each token."""
    labels, mask = kwargs.get("labels"), kwargs.get("loss_mask")
    if not (torch.is_tensor(output) and torch.is_tensor(labels) and output.shape == labels.shape):
        return None
    losses = output.detach().float()
    if mask is None:
        return losses.mean()
    return (losses * mask.reshape(losses.shape)).sum() / mask.sum().clamp(min=1)


def chunks_in_call() -> list[nn.Module]:
    """Return the pipeline chunks, if Megatron is now building their optimizer or running them."""
    frame, chunks = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        package = ".".join(frame.f_globals.get("__name__", "").split(".")[:3])
        # An inner call may have been given only some of them.
        if package in _HOLDERS and isinstance(given := frame.f_locals.get(_HOLDERS[package]), list):
            chunks = given
    return list(chunks)


def _arguments() -> Any:
    """Return Megatron-LM's, which hold its iteration. A loop on megatron-core alone has none."""
    if module := sys.modules.get("megatron.training.global_vars"):
        with contextlib.suppress(AssertionError):
            return module.get_args()
    return None


def _unchained(optimizer: Any) -> list[Any]:
    parts = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if parts is None else [each for part in parts for each in _unchained(part)]


def _trained_by(optimizer: Any) -> Iterator[torch.Tensor]:
    """Yield the model's parameters, where the inner optimizer has copies or slices of them."""
    if hasattr(optimizer, "model_chunks"):
        return (parameter for chunk in optimizer.model_chunks for parameter in chunk.parameters())
    if hasattr(optimizer, "float16_groups"):
        return itertools.chain(*optimizer.float16_groups, *optimizer.fp32_from_fp32_groups)
    return iter(optimizer.get_parameters())


def _list_slices(optimizer: Any) -> dict[int, Slice]:
    """Return this rank's slice of each parameter of a distributed optimizer, by its id."""
    place = optimizer.data_parallel_group.rank(), optimizer.data_parallel_group.size()
    slices = {id(p): Slice(*place) for buffer in optimizer.buffers for p in buffer.params}
    # Each of the inner optimizer's groups has the slices of float32 parameters first.
    groups = optimizer.model_fp32_groups, optimizer.model_float16_groups
    for wide, narrow, inner in zip(*groups, optimizer.optimizer.param_groups, strict=True):
        for parameter, master in zip([*wide, *narrow], inner["params"], strict=True):
            buffer, dtypes, bucket = optimizer.model_param_gbuf_map[parameter]
            span = optimizer.gbuf_ranges[buffer][dtypes][bucket]["param_map"][parameter]["param"]
            slices[id(parameter)] = Slice(*place, span.start, span.size, master)
    return slices
