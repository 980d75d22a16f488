"""Shares losses and layers' errors between ranks, so that all decide alike."""

import math
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from numscope.errors import InputError
from numscope.simulation.calls import SimulationState
from numscope.tracing.tensors import scalar_copy

Value = TypeVar("Value")


class Ranks:
    def __init__(self, group: Any) -> None:
        self._group = group
        grouped = distributed.is_available() and distributed.is_initialized()
        if group is not None and not (grouped and isinstance(group, distributed.ProcessGroup)):
            raise InputError("group must be a process group that this rank is a member of.")
        self.count = distributed.get_world_size(group) if grouped else 1
        self.rank = distributed.get_rank() if grouped else 0

    def mean(self, loss: Any) -> float:
        """Average the loss over the ranks that have one. This waits for the device."""
        if hasattr(loss, "full_tensor"):
            loss = loss.full_tensor()
        totals = [0.0, 0.0] if loss is None else [scalar_copy(loss, "The loss").item(), 1.0]
        if self.count > 1:
            on_host = (
                "gloo" in distributed.get_backend(self._group) or not torch.cuda.is_available()
            )
            shared = torch.tensor(totals, dtype=torch.float64, device="cpu" if on_host else "cuda")
            distributed.all_reduce(shared, group=self._group)
            totals = shared.tolist()
        if not totals[1]:
            raise InputError("update needs the step's loss. Only some ranks may pass None.")
        return totals[0] / totals[1]

    def gather(self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        values = [value] * self.count
        distributed.all_gather_object(values, value, group=self._group)
        return values


class WorstLayers:
    """Orders layers by how much rounding has harmed their operands."""

    def __init__(self, state: SimulationState, ranks: Ranks, wanted: bool) -> None:
        self._state, self._ranks = state, ranks
        self._errors: dict[str, Tensor] = {}
        state.errors = {} if wanted else None

    def close(self) -> None:
        self._state.errors = None

    def end_step(self, good: bool) -> None:
        """Keep the errors of the last good step, as in one that has diverged all look bad."""
        latest = self._state.errors
        if latest is not None:
            self._errors = self._errors | latest if good else latest | self._errors
            self._state.errors = {}

    def widen(self, raised: list[str], count: int | None) -> list[str] | None:
        """Return `count` layers, or twice as many as are raised already; None once that is all."""
        if count is None:
            return None
        errors: dict[str, float] = {}
        for own in self._ranks.gather({name: x.item() for name, x in self._errors.items()}):
            for name, error in own.items():
                errors[name] = max(errors.get(name, 0), math.inf if math.isnan(error) else error)
        rest = sorted(errors.keys() - set(raised), key=lambda name: (-errors[name], name))
        more = len(raised) or count
        return [*raised, *rest[:more]] if more < len(rest) else None
