"""Reduces a tensor on its device, and queues the record that will be made of the result."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from numscope.capture import raw, repeats
from numscope.capture.coverage import WeightUses
from numscope.capture.output.record_queue import RecordQueue
from numscope.capture.real_scales.recorder import RealScales
from numscope.capture.scores.scorer import Scorer
from numscope.config.settings import Settings
from numscope.formats import OperandCast, Scaling, Scheme, casts_for_role
from numscope.formats.roles import RoleKind, role_named, role_names
from numscope.health.signals.operands import OperandSignals
from numscope.kernels.delayed import AmaxHistory
from numscope.kernels.heads import Pieces, reduce_heads, reduce_pieces
from numscope.kernels.padding import Unpadded
from numscope.kernels.reduction import Pending, Reduction, Result
from numscope.kernels.transfer import Transfer
from numscope.schema.jobs import Identity
from numscope.schema.records import Site, TensorRecord
from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall
from numscope.tracing.sharding import find_placement
from numscope.tracing.tensors import OperandView, as_gemm_operand, as_pieces, scalar_copy

Statistic = Callable[[torch.Tensor], Any]
_WEIGHT_ROLES = ("weight", "grad_weight", *role_names(RoleKind.PARAMETER))


class _Kind(NamedTuple):
    """What all tensors of one role have in common, under one choice of recipes."""

    casts: tuple[OperandCast, ...]
    delayed: list[OperandCast]
    direction: str | None
    phase: str | None
    is_operand: bool


@functools.lru_cache(maxsize=1024)
def _kind_of(role: str, schemes: tuple[Scheme, ...], multiplied: bool) -> _Kind:
    casts, declared = casts_for_role(role, schemes, multiplied), role_named(role)
    delayed = [cast for cast in casts if cast.recipe.scaling is Scaling.DELAYED]
    is_operand = declared.kind is RoleKind.OPERAND and multiplied
    return _Kind(casts, delayed, declared.direction, declared.phase, is_operand)


class _Sampled:
    """A reduction whose amax histories have missed steps, so that their errors are not exact."""

    def __init__(self, whole: Pending, kind: _Kind) -> None:
        self._whole, self._kind, self.device_bytes = whole, kind, whole.device_bytes

    def result(self) -> Result:
        summary, errors = self._whole.result()
        return summary, tuple(
            dataclasses.replace(error, exact=False) if cast in self._kind.delayed else error
            for cast, error in zip(self._kind.casts, errors, strict=True)
        )


class Recorder:
    def __init__(
        self,
        settings: Settings,
        statistics: Mapping[str, Statistic],
        identity: Identity,
        queue: RecordQueue,
    ) -> None:
        self._settings, self._statistics, self.identity = settings, statistics, identity
        self.queue, self.errors = queue, queue.errors
        self._order = itertools.count()
        self._histories: dict[Hashable, AmaxHistory] = {}
        self._reduce = functools.partial(Reduction, defer=queue.batches.add)
        self._repeats = repeats.Repeats(self._reduce)
        self._raw_bytes = {"raw_budget": 0, "trigger_budget": 0}
        # Modules whose values a trigger keeps on this step.
        self.triggered: frozenset[str] = frozenset()
        self.scorer = None
        if settings.sensitivity:
            self.scorer = Scorer(settings.sensitivity == "both", identity, queue)
        self.real_scales = RealScales(identity, queue, lambda: self.loss_scale)
        self.signals = OperandSignals(identity, queue)
        self.open = True
        self.loss_scale: torch.Tensor | None = None
        # False once a step has gone by unseen, whose maxima delayed scaling would have had.
        self.saw_every_step = True
        # Set on a captured step.
        self.uses: WeightUses | None = None
        self.step_has_records = False
        self.multiplied: set[str] = set()

    def begin_step(self) -> None:
        self._order, self.loss_scale, self.step_has_records = itertools.count(), None, False
        self.triggered = frozenset()
        self._repeats.begin_step()
        if self.uses:
            self.uses.close()
        self.uses = None

    def close(self) -> None:
        self.open = self.real_scales.open = False
        if self.uses:
            self.uses.close()

    def record(self, call: LayerCall, role: str, tensor: Any, view: OperandView) -> None:
        """Score and record a tensor, as far as the settings ask for that."""
        scorer, wanted = call.operands is not None and self.scorer, call.wants(role)
        if not (self.open and (scorer or wanted)):
            return
        try:
            with torch_private.Isolated():
                if scorer:
                    scorer.see(call, role, tensor, view, self.loss_scale)
                if wanted:
                    self._record(call, role, tensor, view)
                    self.real_scales.see_torchao(call, role, tensor, view)
        except Exception as error:
            self.errors.failed(error, call.layer.name, role)

    def _record(
        self, call: LayerCall, role: str, tensor: torch.Tensor | Pieces, view: OperandView
    ) -> None:
        kind = _kind_of(role, call.layer.policy.schemes, call.kind != "module")
        casts, delayed = kind.casts, kind.delayed
        histories = {cast: self._history(call, role, cast) for cast in delayed} if delayed else {}
        site = self._site(call, role, kind, tensor, view.transposed)
        if view.spans and isinstance(tensor, torch.Tensor):
            tensor = as_pieces(tensor, view)
        if isinstance(tensor, Pieces) and (whole := tensor.as_one()) is not None:
            tensor = whole
        # What leaves the device beside the reduction, by name.
        extras: dict[str, Any] = {}
        reduction: Pending
        if isinstance(tensor, Pieces):
            reduction, device = reduce_pieces(tensor, casts, histories), tensor.device
        else:
            x = as_gemm_operand(tensor, view)
            reduce = reduce_heads if call.kind == "attention" else self._reduce
            device = x.device
            may_repeat = not (delayed or view.arrange or tensor.is_inference())
            if role == "input" and may_repeat:
                reduction = self._repeats.input(tensor, x, casts, call)
            elif role == "weight" and may_repeat:
                reduction = self._repeats.weight(tensor, x, casts, call)
            else:
                reduction = reduce(x, casts, histories)
            if role == "input" and _shows_channels(call):
                self.signals.channels(call.layer.name, x)
            mask = call.batch.mask
            if mask is not None and (real := _real_tokens(mask, call, role, x)) is not None:
                reduction = Unpadded(reduction, x, real)
            if self._statistics or call.layer.policy.raw or self.triggered:
                extras = self._user_statistics(x, site) | self._raw(call, x)
        if call.kind == "linear" and call.parameter_name:
            self.multiplied.add(call.parameter_name)
        self.step_has_records |= site.direction is not None
        if delayed and not self.saw_every_step:
            reduction = _Sampled(reduction, kind)
        size = reduction.device_bytes
        loss_scale = self.loss_scale if site.direction == "backward" else view.loss_scale
        if loss_scale is None and not extras and repeats.answers_at_once(device):
            # That is quicker here, in a warm cache, than in a thread that must take the GIL.
            self.queue.put_tensor([TensorRecord(site, *reduction.result())], size)
            return
        # The scale may be on a GPU where the tensor is not, as when gradients are offloaded.
        scale = None if loss_scale is None else (Transfer(loss_scale.device), loss_scale)
        transfer = Transfer(device) if extras else None
        finish = functools.partial(self._finish, site, reduction, scale, transfer, extras)
        self.queue.put_tensor(finish, size + sum(extra.nbytes for extra in extras.values()))

    def _finish(
        self,
        site: Site,
        reduction: Pending,
        scale: tuple[Transfer, torch.Tensor] | None,
        transfer: Transfer | None,
        extras: dict[str, torch.Tensor],
    ) -> TensorRecord:
        """Make the record, on the writer's thread, which may wait for the device."""
        if scale:
            site.loss_scale = scale[0].fetch(scale[1])[0].item()
        found = dict(zip(extras, transfer.fetch(*extras.values()), strict=True)) if transfer else {}
        words = found.pop("raw", found.pop("packed", None))
        return TensorRecord(
            site,
            *reduction.result(),
            tuple((key.removeprefix("statistic "), v.item()) for key, v in found.items()),
            None if words is None else words.numpy(),
            self._settings.raw_recipe.name if "packed" in extras else None,
        )

    def _site(self, call: LayerCall, role: str, kind: _Kind, tensor: Any, transposed: bool) -> Site:
        identity, layer, batch = self.identity, call.layer, call.batch
        placement = shard = None
        if identity.world_size > 1:
            placement, shard = find_placement(
                tensor, role, call.parameter, transposed, identity.rank, call.placement
            )
        # A module with several products needs the name on every role, to tell them apart.
        name, is_one_product = call.parameter_name, layer.is_linear or layer.is_convolution
        if role not in _WEIGHT_ROLES and is_one_product and name == layer.full_name("weight"):
            name = None
        component = "attention_core" if call.kind == "attention" else layer.place.component
        # In the order of the fields, as keywords take three times as long.
        return Site(
            identity.attempt, batch.step, batch.number, identity.rank, layer.name, role,
            next(self._order), name, call.number, call.any_expert, layer.place.layer, component,
            kind.direction, kind.phase, placement, shard, None, call.tokens, batch.training,
            call.recomputed, kind.is_operand,
        )  # fmt: skip

    def _history(self, call: LayerCall, role: str, cast: OperandCast) -> AmaxHistory:
        key = call.layer.name, call.parameter_name, call.expert, call.batch.training, role, cast
        return self._histories.setdefault(key, AmaxHistory())

    def _user_statistics(self, x: torch.Tensor, site: Site) -> dict[str, torch.Tensor]:
        values = {}
        for name, function in self._statistics.items() if x.numel() else ():
            try:
                with torch.autocast(x.device.type, enabled=False):
                    value = function(x)
                if value is not None:
                    values[f"statistic {name}"] = scalar_copy(value, f"Statistic {name!r}")
            except Exception as error:
                self.errors.failed(error, site.module, site.role, missed=False)
        return values

    def _raw(self, call: LayerCall, x: torch.Tensor) -> dict[str, torch.Tensor]:
        settings, batch = self._settings, call.batch
        steps, micro_batches = settings.raw_steps, settings.raw_micro_batches
        asked = (
            call.layer.policy.raw
            and (not steps or batch.step in steps)
            and (not micro_batches or batch.number is None or batch.number in micro_batches)
        )
        if not asked and call.layer.name not in self.triggered:
            return {}
        packs = asked and settings.raw_recipe and x.numel() and x.is_floating_point()
        recipe = settings.raw_recipe.recipe if packs else None
        size = int(x.numel() * recipe.bits_per_value / 8) if recipe else x.nbytes
        budget = "raw_budget" if asked else "trigger_budget"
        if self._raw_bytes[budget] + size > getattr(settings, budget):
            self.errors.notice(
                "raw_budget",
                f"Raw tensors have reached {budget} ({getattr(settings, budget):,} bytes) on step "
                f"{batch.step}. Those that do not fit are stored without their values.",
                once=budget,
            )
            return {}
        self._raw_bytes[budget] += size
        return {"packed": raw.pack(x, recipe)} if recipe else {"raw": raw.copy_bits(x)}


def _shows_channels(call: LayerCall) -> bool:
    """A convolution's operand has a column for each place in its kernel, not for each channel."""
    is_first = call.batch.training and not (call.batch.number or call.number)
    return is_first and call.kind == "linear" and not call.layer.is_convolution


def _real_tokens(
    mask: torch.Tensor, call: LayerCall, role: str, x: torch.Tensor
) -> torch.Tensor | None:
    """Return the padding mask, shaped to broadcast over `x`, if its rows are the batch's tokens."""
    if call.any_expert is not None or role in _WEIGHT_ROLES or not x.is_floating_point():
        return None
    if call.kind == "attention":
        fits = x.dim() == 4 and (x.shape[0], x.shape[2]) == mask.shape
        return mask[:, None, :, None] if fits else None
    if x.shape[:-1] == mask.shape:
        return mask[..., None]
    if x.shape[:-1] == mask.shape[::-1]:
        return mask.t()[..., None]
    return mask.reshape(-1, 1) if x.shape[:-1] == (mask.numel(),) else None
