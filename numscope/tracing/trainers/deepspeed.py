"""DeepSpeed's engine, with or without ZeRO."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from numscope.tracing.runtime import find_instances
from numscope.tracing.trainers.trainer import Slice, Trainer


class DeepSpeed(Trainer):
    def __init__(self, engine: Any) -> None:
        # `step` runs after every micro-batch, and a pipeline's engine never calls it.
        super().__init__(engine, "_take_model_step", engine.module.parameters())
        self._stage = engine.zero_optimization_stage()
        self._scale: float | None = None
        # Offloaded gradients are still on their way, and Muon's are replaced by its updates.
        self._hides_gradients = engine.zero_use_cpu_optimizer() or any(
            getattr(parameter, "use_muon", False) for parameter in engine.parameters()
        )
        if self._stage == 3 and not self._hides_gradients:
            self.slices = dict(_list_partitions(engine.optimizer))
        elif hasattr(engine.optimizer, "params_in_partition") and not self._hides_gradients:
            self.slices = dict(_list_fragments(engine.optimizer))

    @classmethod
    def find_all(cls) -> list[Trainer]:
        return [cls(engine) for engine in _engines() if vars(engine).get("basic_optimizer")]

    @staticmethod
    def may_count() -> bool:
        return bool(_engines())

    @property
    def iteration(self) -> int | None:
        return self.owner.global_steps

    @property
    def loss_scale(self) -> torch.Tensor | None:
        if not self.owner.fp16_enabled():
            return None
        optimizer = self.owner.optimizer
        # An engine with `scale` multiplies the loss only for ZeRO's optimizers, though the others
        # still keep a scale and divide by it.
        is_applied = hasattr(optimizer, "scale_if_loss") or not hasattr(type(self.owner), "scale")
        self._scale = float(optimizer.loss_scale) if is_applied else 1.0
        return torch.tensor(self._scale, device="cpu")

    @property
    def optimizers(self) -> list[Optimizer]:
        return [self.owner.basic_optimizer]

    def outcome(self, result: Any) -> tuple[bool, Any]:
        engine, optimizer = self.owner, self.owner.optimizer
        # Without ZeRO, or under a GradScaler, the engine's norm may still hold the loss scale.
        is_true = self._stage and not getattr(optimizer, "torch_autocast_gradscaler", None)
        if self._stage == 3 and self._scale not in (None, optimizer.loss_scale):
            # ZeRO 3 has divided by the next step's scale.
            is_true = False
        return not engine.was_step_applied(), engine.get_global_grad_norm() if is_true else None

    def list_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        optimizer = self.owner.optimizer
        if self.slices:
            # These are the lists that its own norm reads. Its `safe_get_full_grad` is a collective,
            # and the fragments behind that are misplaced under `round_robin_gradients`.
            groups = optimizer.fp16_groups if self._stage == 3 else optimizer.params_in_partition
            for index, members in enumerate(groups):
                given = optimizer.averaged_gradients[index]
                unpadded = (each for each in given if not hasattr(each, "_zero_padding"))
                for parameter, gradient in zip(members, unpadded, strict=False):
                    yield parameter, gradient.reshape(-1)[: self.slices[id(parameter)].numel]
        elif hasattr(optimizer, "fp32_groups_gradients"):
            # Where bfloat16 gradients are added up in float32, every rank keeps them whole.
            for group in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
                for parameter, gradient in zip(*group, strict=True):
                    yield parameter, gradient.view_as(parameter)
        elif not self._stage:
            yield from ((parameter, parameter.grad) for parameter in self.parameters.values())


def _list_fragments(optimizer: Any) -> Iterator[tuple[int, Slice]]:
    """ZeRO 1 and 2 lay a group's parameters end to end, and give each rank a run of that."""
    for index, members in enumerate(optimizer.bit16_groups):
        part, parts = _rank_in(optimizer.real_dp_process_group[index])
        yield from ((id(parameter), Slice(part, parts)) for parameter in members)
        master = optimizer.single_partition_of_fp32_groups[index]
        for parameter in optimizer.params_in_partition[index]:
            key = optimizer.get_param_id(parameter)
            start = int(optimizer.grad_start_offset[index][part][key])
            offset = int(optimizer.grad_partition_insertion_offset[index][part][key])
            numel = min(parameter.numel() - start, int(optimizer.partition_size[index]) - offset)
            yield id(parameter), Slice(part, parts, start, numel, master, offset)


def _list_partitions(optimizer: Any) -> Iterator[tuple[int, Slice]]:
    """ZeRO 3 pads each parameter, and cuts it evenly."""
    groups = zip(optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat, strict=True)
    for members, master in groups:
        offset = 0
        for parameter in members:
            (part, parts), size = _rank_in(parameter.ds_process_group), parameter.partition_numel()
            numel = max(0, min(size, parameter.ds_numel - part * size))
            yield id(parameter), Slice(part, parts, part * size, numel, master, offset)
            offset += size


def _engines() -> list[Any]:
    module = sys.modules.get("deepspeed.runtime.engine")
    return find_instances(module.DeepSpeedEngine) if module else []


def _rank_in(group: Any) -> tuple[int, int]:
    return torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
