"""Norms of the gradients, read before clipping changes them, and of the updates."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.linalg import vector_norm

from numscope.capture import placement, torch_private
from numscope.capture.layers import Layer, Layers
from numscope.kernels.readings import Readings
from numscope.schema.records import GradientPiece

# Values kept of each weight to measure its update. A copy of them all could end the run.
SAMPLE = 2**18


@dataclass(eq=False)
class _Tracked:
    """One trainable parameter in one step. Its numbers are indices into the step's readings."""

    layer: Layer
    name: str
    parameter: torch.Tensor
    sharding: placement.Sharding
    fresh: bool = False
    # Its update has begun. Passes after that, such as LBFGS's, are on trial weights.
    final: bool = False
    numel: int = 0
    scaled: bool = False
    numbers: dict[str, int] = field(default_factory=dict)
    rows: torch.Tensor | None = None
    before: torch.Tensor | None = None

    @property
    def trained(self) -> torch.Tensor:
        """What the optimizer holds: in Megatron, a float32 copy, which may be flat."""
        master = getattr(self.parameter, "main_param", None)
        return (
            master
            if master is not None and master.numel() == self.parameter.numel()
            else self.parameter
        )


class Gradients:
    """Of one step. In `detail`, also zeros, rows and updates, and a record for each parameter."""

    def __init__(
        self, layers: Layers, readings: Readings, rank: int, world_size: int, detail: bool
    ) -> None:
        self._layers, self._readings, self._detail = layers, readings, detail
        self._rank, self._world_size = rank, world_size
        self._by_id: dict[int, _Tracked] = {}
        self._tracked = self._by_id.values()

    def expire(self) -> None:
        """Another forward pass has begun, so gradients will change."""
        for tracked in self._tracked:
            tracked.fresh = tracked.final

    def holders_of(self, gradients: Sequence[torch.Tensor]) -> set[int]:
        """The ids of the parameters that have these gradients."""
        given = set(map(id, gradients))
        return {
            key for key, t in self._all().items() if id(placement.gradient_of(t.parameter)) in given
        }

    def measure(self, chosen: Collection[int] | None, unscaled: Container[int]) -> None:
        """`chosen` and `unscaled` hold ids of parameters. None means all."""
        for tracked in self._among(chosen):
            parameter = tracked.parameter
            gradient = placement.gradient_of(parameter)
            if gradient is not None and not tracked.fresh:
                tracked.fresh, tracked.scaled = True, id(parameter) not in unscaled
                if hasattr(gradient, "device_mesh"):
                    # It may be a partial sum, where its parameter is not.
                    tracked.sharding = placement.sharding_of(gradient, self._rank, self._world_size)
                self._measure(tracked, placement.local(gradient))

    def before_update(self, chosen: Collection[int] | None) -> None:
        for tracked in self._among(chosen):
            tracked.final = tracked.fresh
            if self._detail and tracked.before is None:
                tracked.before = _sample(tracked.trained).to(_wide(tracked.trained), copy=True)
                tracked.numbers["weight_norm"] = self._readings.add(_norm(tracked.before))

    def after_update(self, chosen: Collection[int] | None) -> None:
        for tracked in self._among(chosen):
            if tracked.before is not None:
                after = _sample(tracked.trained)
                # ZeRO-3 empties a parameter between its uses.
                if after.shape == tracked.before.shape:
                    change = _norm(after - tracked.before)
                    tracked.numbers["update_norm"] = self._readings.add(change)

    def finish(self) -> None:
        for tracked in self._tracked:
            tracked.before = None

    def pieces(
        self, values: np.ndarray, scale: float, attempt: int, step: int, whole_model: bool
    ) -> list[GradientPiece]:
        """Each parameter's, then the model's. `scale` is the loss scale."""
        if not any("grad_norm" in tracked.numbers for tracked in self._tracked):
            return []
        shared = {"attempt": attempt, "step": step, "rank": self._rank, "whole_model": whole_model}
        found, alike = [], defaultdict(list)
        for tracked in self._tracked:
            piece = self._piece(tracked, values, scale, shared)
            alike[tracked.sharding].append(piece)
            # FSDP1 leaves a rank no gradient for a parameter of which it holds nothing.
            if "grad_norm" in tracked.numbers or not tracked.parameter.numel():
                found.append(piece)
        return found + [_summed(pieces, shared) for pieces in alike.values()]

    def _among(self, chosen: Collection[int] | None) -> list[_Tracked]:
        every = self._all()
        return [every[key] for key in (every if chosen is None else chosen) if key in every]

    def _all(self) -> dict[int, _Tracked]:
        """By the parameter's id."""
        if not self._by_id:
            for layer in self._layers:
                for name, parameter in torch_private.own_parameters(layer.module).items():
                    # Megatron marks the second pipeline stage's copy of a tied weight as shared.
                    own = parameter is not None and getattr(parameter, "shared", None) is not True
                    if own and parameter.requires_grad and id(parameter) not in self._by_id:
                        sharding = placement.sharding_of(parameter, self._rank, self._world_size)
                        tracked = _Tracked(layer, layer.full_name(name), parameter, sharding)
                        self._by_id[id(parameter)] = tracked
        return self._by_id

    def _measure(self, tracked: _Tracked, gradient: torch.Tensor) -> None:
        tracked.numel = gradient.numel()
        has_rows = self._detail and gradient.dim() == 2 and _has_vocabulary(tracked.layer)
        if gradient.is_sparse:
            sparse = gradient.coalesce()
            gradient = sparse.values()
            rows = gradient.new_zeros(len(sparse), dtype=_wide(gradient))
            rows[sparse.indices()[0]] = _row_norms(gradient)
        else:
            rows = _row_norms(gradient)
        tracked.numbers["grad_norm"] = self._readings.add(vector_norm(rows, dtype=_widest(rows)))
        if self._detail:
            tracked.numbers["nonzero"] = self._readings.add(torch.count_nonzero(gradient))
        if has_rows:
            tracked.rows = self._readings.to_host(rows)

    def _piece(
        self, tracked: _Tracked, values: np.ndarray, scale: float, shared: dict[str, Any]
    ) -> GradientPiece:
        got = {key: float(values[index]) for key, index in tracked.numbers.items()}
        scale = scale if tracked.scaled else 1.0
        more: dict[str, Any] = {}
        if self._detail:
            more["zeros"] = tracked.numel - int(got.get("nonzero", 0))
        if "update_norm" in got:
            weight = placement.local(tracked.trained)
            kept = len(range(0, weight.numel(), _stride(weight)))
            whole = math.sqrt(weight.numel() / max(1, kept))
            more |= {key: got[key] * whole for key in ("weight_norm", "update_norm")}
            more["sampled"] = kept < weight.numel()
        if tracked.rows is not None and not (shared["whole_model"] and self._rank):
            more["first_row"] = placement.first_row_of(tracked.parameter, self._rank)
            more["row_norms"] = tuple((tracked.rows.double() / scale).tolist())
        return GradientPiece(
            **shared,
            **tracked.sharding._asdict(),
            **more,
            level="parameter",
            name=tracked.name,
            module=tracked.layer.name,
            layer=tracked.layer.place.layer,
            numel=tracked.numel,
            grad_norm=got.get("grad_norm", 0.0) / scale if scale else math.nan,
        )


def _summed(pieces: Sequence[GradientPiece], shared: dict[str, Any]) -> GradientPiece:
    first, more = pieces[0], dict[str, Any]()
    if first.zeros is not None:
        more["zeros"] = sum(piece.zeros or 0 for piece in pieces)
    if updated := [piece for piece in pieces if piece.update_norm is not None]:
        for key in ("weight_norm", "update_norm"):
            more[key] = total_norm([getattr(piece, key) for piece in updated])
        more["sampled"] = any(piece.sampled for piece in updated)
    return GradientPiece(
        **shared,
        **more,
        level="model",
        name=first.name,
        module=None,
        layer=None,
        placement=first.placement,
        shard=first.shard,
        shards=first.shards,
        numel=sum(piece.numel for piece in pieces),
        grad_norm=total_norm([piece.grad_norm for piece in pieces]),
    )


def total_norm(norms: Sequence[float]) -> float:
    return math.sqrt(sum(norm * norm for norm in norms))


def _has_vocabulary(layer: Layer) -> bool:
    embeds = isinstance(layer.module, nn.Embedding) or "Embedding" in type(layer.module).__name__
    is_head = layer.place.component == "head" and layer.place.layer is None and layer.is_linear
    return embeds or is_head


def _row_norms(x: torch.Tensor) -> torch.Tensor:
    """One float32 sum of millions of squares would lose digits. Sums of rows do not."""
    if x.dim() < 2:
        whole = x.numel() > 4096 and x.numel() % 64 == 0
        x = x.reshape(-1, 64) if whole else x.reshape(-1, 1) if x.numel() else x.reshape(0, 1)
    return vector_norm(x, dim=tuple(range(1, x.dim())), dtype=_wide(x))


def _norm(x: torch.Tensor) -> torch.Tensor:
    return vector_norm(x, dtype=_widest(x))


def _wide(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _widest(x: torch.Tensor) -> torch.dtype:
    return _wide(x) if x.is_mps else torch.promote_types(x.dtype, torch.float64)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    values = placement.values(weight)
    return values.reshape(-1)[:: _stride(values)]


def _stride(weight: torch.Tensor) -> int:
    """One that shares no factor with the rows' length, so that it visits every column."""
    stride = max(1, -(-weight.numel() // SAMPLE))
    while stride > 1 and math.gcd(stride, weight.shape[-1]) > 1:
        stride += 1
    return stride
