"""From a tensor in training to a record in the writer's queue."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from numscope.capture import placement, raw, torch_private
from numscope.capture.faults import Faults
from numscope.capture.identity import Identity
from numscope.capture.sensitivity import Scorer
from numscope.capture.views import WEIGHT_ROLES, as_seen, real_tokens, scalar_copy
from numscope.capture.visits import Visit
from numscope.capture.weight_uses import WeightUses
from numscope.config.settings import Settings
from numscope.formats import OperandCast, Scaling, casts_for_role
from numscope.formats.roles import RoleKind, role_named
from numscope.kernels.delayed import AmaxHistory
from numscope.kernels.heads import Pieces, reduce_heads, reduce_pieces
from numscope.kernels.padding import Unpadded
from numscope.kernels.reduction import Pending, Reduction
from numscope.kernels.transfer import Transfer
from numscope.schema.records import Record, Site, TensorRecord

Statistic = Callable[[torch.Tensor], Any]
Put = Callable[[Callable[[], Record | list[Record]], int], None]


class Recorder:
    def __init__(
        self,
        settings: Settings,
        statistics: Mapping[str, Statistic],
        identity: Identity,
        put: Put,
        faults: Faults,
    ) -> None:
        self._settings, self._statistics, self.identity = settings, statistics, identity
        self._put, self.faults = put, faults
        self._order = itertools.count()
        self._histories: dict[Hashable, AmaxHistory] = {}
        self._last_input: tuple[weakref.ref[torch.Tensor], object, Pending] | None = None
        self._raw_bytes = {"raw_budget": 0, "trigger_budget": 0}
        # Modules whose values a trigger keeps on this step.
        self.triggered: frozenset[str] = frozenset()
        self.scorer = None
        if settings.sensitivity:
            self.scorer = Scorer(settings.sensitivity == "both", identity, put)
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
        if self.uses:
            self.uses.close()
        self.uses = None

    def record(self, visit: Visit, role: str, tensor: Any, **view: Any) -> None:
        """`view` may hold a `dtype` to cast to, `transposed`, and a `shape` to give it back."""
        if not self.open:
            return
        try:
            with torch_private.Isolated():
                self._record(visit, role, tensor, **view)
        except Exception as error:
            self.faults.failed(error, visit.layer.name, role)

    def score(self, visit: Visit, role: str, tensor: Any, view: Mapping[str, Any]) -> None:
        try:
            if self.open and self.scorer:
                with torch_private.Isolated():
                    self.scorer.see(visit, role, tensor, view, self.loss_scale)
        except Exception as error:
            self.faults.failed(error, visit.layer.name, role)

    def _record(
        self,
        visit: Visit,
        role: str,
        tensor: torch.Tensor | Pieces,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        shape: tuple[int, ...] | None = None,
        loss_scale: torch.Tensor | None = None,
    ) -> None:
        uses = casts_for_role(role, visit.layer.policy.schemes, visit.kind != "module")
        delayed = [use for use in uses if use.recipe.scaling is Scaling.DELAYED]
        histories = {use: self._history(visit, role, use) for use in delayed}
        site = self._site(visit, role, tensor, transposed)
        if isinstance(tensor, Pieces) and (whole := tensor.as_one()) is not None:
            tensor = whole
        # What leaves the device beside the reduction, by name.
        extras: dict[str, Any] = {}
        reduction: Pending
        if isinstance(tensor, Pieces):
            reduction, device = reduce_pieces(tensor, uses, histories), tensor.device
        else:
            x = as_seen(tensor, dtype, transposed, shape)
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("tensors inside a CUDA graph cannot be captured")
            reduce = reduce_heads if visit.kind == "attention" else Reduction
            device = x.device
            if role == "input" and not delayed and not tensor.is_inference():
                reduction = self._reduce_input(tensor, x, uses, visit)
            else:
                reduction = reduce(x, uses, histories)
            if (real := real_tokens(visit, role, x)) is not None:
                reduction = Unpadded(reduction, x, real)
            extras = self._user_statistics(x, site) | self._raw(visit, x)
        if role_named(role).is_backward:
            loss_scale = self.loss_scale
        if loss_scale is not None:
            extras["loss_scale"] = loss_scale.to(device, non_blocking=True)

        if visit.kind == "linear" and visit.parameter_name:
            self.multiplied.add(visit.parameter_name)
        self.step_has_records |= site.direction is not None
        sampled = bool(delayed) and not self.saw_every_step
        transfer = Transfer(device) if extras else None
        raw_recipe = self._settings.raw_recipe.name if "packed" in extras else None

        def finish() -> TensorRecord:
            summary, errors = reduction.result()
            if sampled:
                errors = tuple(
                    dataclasses.replace(error, exact=False) if use in delayed else error
                    for use, error in zip(uses, errors, strict=True)
                )
            if transfer is None:
                return TensorRecord(site, summary, errors)
            found = dict(zip(extras, transfer.fetch(*extras.values()), strict=True))
            scale, words = (
                found.pop("loss_scale", None),
                found.pop("raw", found.pop("packed", None)),
            )
            return TensorRecord(
                site if scale is None else dataclasses.replace(site, loss_scale=scale.item()),
                summary,
                errors,
                tuple((key.removeprefix("statistic "), v.item()) for key, v in found.items()),
                None if words is None else words.numpy(),
                raw_recipe,
            )

        self._put(finish, reduction.device_bytes + sum(extra.nbytes for extra in extras.values()))

    def _reduce_input(
        self, given: torch.Tensor, x: torch.Tensor, uses: tuple[OperandCast, ...], visit: Visit
    ) -> Pending:
        """Query, key and value projections share their input, and so do a gated MLP's two."""
        state = torch_private.version_of(given), x.dtype, uses, visit.batch
        last = self._last_input
        if last is None or last[0]() is not given or last[1] != state:
            last = self._last_input = weakref.ref(given), state, Reduction(x, uses)
        return last[2]

    def _site(self, visit: Visit, role: str, tensor: Any, transposed: bool) -> Site:
        identity, place = self.identity, visit.layer.place
        layout: placement.Placement = (None, None)
        if identity.world_size > 1:
            by_sequence = getattr(visit.layer.module, "sequence_parallel", False) is True
            exchanges = visit.layer.hides_product or by_sequence
            layout = placement.placement_of(
                tensor, role, visit.parameter, transposed, identity.rank, exchanges
            )
        declared = role_named(role)
        # A module with several products needs the name on every role, to tell them apart.
        only_weight = visit.layer.is_linear and visit.parameter_name == visit.layer.full_name(
            "weight"
        )
        return Site(
            attempt=identity.attempt,
            step=visit.batch.step,
            micro_batch=visit.batch.number,
            rank=identity.rank,
            module=visit.layer.name,
            role=role,
            execution_order=next(self._order),
            name=visit.parameter_name if role in WEIGHT_ROLES or not only_weight else None,
            call=visit.call,
            expert=place.expert if visit.expert is None else visit.expert,
            layer=place.layer,
            component="attention_core" if visit.kind == "attention" else place.component,
            direction=declared.direction,
            phase=declared.phase,
            placement=layout[0],
            shard=layout[1],
            tokens=visit.tokens,
            training=visit.batch.training,
            recomputed=visit.recomputed,
            is_operand=declared.kind is RoleKind.OPERAND and visit.kind != "module",
        )

    def _history(self, visit: Visit, role: str, use: OperandCast) -> AmaxHistory:
        key = visit.layer.name, visit.parameter_name, visit.expert, visit.batch.training, role, use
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
                self.faults.failed(error, site.module, site.role, missed=False)
        return values

    def _raw(self, visit: Visit, x: torch.Tensor) -> dict[str, torch.Tensor]:
        settings, batch = self._settings, visit.batch
        steps, micro_batches = settings.raw_steps, settings.raw_micro_batches
        asked = (
            visit.layer.policy.raw
            and (not steps or batch.step in steps)
            and (not micro_batches or batch.number is None or batch.number in micro_batches)
        )
        if not asked and visit.layer.name not in self.triggered:
            return {}
        packs = asked and settings.raw_recipe and x.numel() and x.is_floating_point()
        recipe = settings.raw_recipe.recipe if packs else None
        size = int(x.numel() * recipe.bits_per_value / 8) if recipe else x.nbytes
        budget = "raw_budget" if asked else "trigger_budget"
        if self._raw_bytes[budget] + size > getattr(settings, budget):
            self.faults.notice(
                "raw_budget",
                f"Raw tensors have reached {budget} ({getattr(settings, budget):,} bytes) on step "
                f"{batch.step}. Those that do not fit are stored without their values.",
                once=budget,
            )
            return {}
        self._raw_bytes[budget] += size
        return {"packed": raw.packed_copy_of(x, recipe)} if recipe else {"raw": raw.copy_of(x)}
