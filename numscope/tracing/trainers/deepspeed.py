"""DeepSpeed's engine, with or without ZeRO."""

# ZeRO 1 and 2 have no public way to a gradient that is not a collective.
# ruff: noqa: SLF001

import sys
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
        # Offloaded gradients are still on their way, and Muon's are replaced by its updates.
        self._hides_gradients = engine.zero_use_cpu_optimizer() or any(
            getattr(parameter, "use_muon", False) for parameter in engine.parameters()
        )
        # Under ZeRO-3: each parameter's group, its index there, and its offset in the master copy.
        self._places: dict[int, tuple[int, int, int]] = {}
        for group, members in enumerate(engine.optimizer.fp16_groups if self._stage == 3 else ()):
            offset = 0
            for index, parameter in enumerate(members):
                self._places[id(parameter)] = group, index, offset
                offset += parameter.partition_numel()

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
        return torch.tensor(float(self.owner.optimizer.loss_scale), device="cpu")

    @property
    def optimizers(self) -> list[Optimizer]:
        return [self.owner.basic_optimizer]

    def outcome(self, result: Any) -> tuple[bool, Any]:
        # Elsewhere the engine's norm may still hold a loss scale.
        scaler = getattr(self.owner.optimizer, "torch_autocast_gradscaler", None)
        norm = self.owner.get_global_grad_norm() if self._stage and not scaler else None
        return not self.owner.was_step_applied(), norm

    def find_slice(self, parameter: Any) -> Slice | None:
        if self._hides_gradients:
            return None
        if place := self._places.get(id(parameter)):
            group, _, offset = place
            (part, parts), size = _rank_in(parameter.ds_process_group), parameter.partition_numel()
            # The last partitions are padded.
            numel = max(0, min(size, parameter.ds_numel - part * size))
            master = self.owner.optimizer.fp32_partitioned_groups_flat[group]
            return Slice(part * size, numel, part, parts, master[offset : offset + numel])
        if not hasattr(parameter, "_hp_mapping"):
            return None
        mapping, (part, parts) = parameter._hp_mapping, _rank_in(parameter._dp_group)
        if mapping is None:
            return Slice(0, 0, part, parts, parameter.new_empty(0))
        span = mapping.lp_fragment_address
        return Slice(span.start, span.numel, part, parts, mapping.hp_fragment)

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        if (own := self.find_slice(parameter)) is None:
            return None if self._stage else parameter.grad
        if not own.numel:
            return own.values
        if place := self._places.get(id(parameter)):
            return self.owner.optimizer.averaged_gradients[place[0]][place[1]][: own.numel]
        flat = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
        # Where bfloat16 gradients are added up in float32, every rank keeps them whole.
        return flat if len(flat) == own.numel else flat[own.start : own.start + own.numel]


def _engines() -> list[Any]:
    module = sys.modules.get("deepspeed.runtime.engine")
    return find_instances(module.DeepSpeedEngine) if module else []


def _rank_in(group: Any) -> tuple[int, int]:
    return torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
