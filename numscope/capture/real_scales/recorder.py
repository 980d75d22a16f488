"""Measures a library's own rounding on the operand before it, and queues the row."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from numscope.capture.output.record_queue import RecordQueue
from numscope.capture.real_scales import te, torchao
from numscope.capture.real_scales.rounding import Rounding
from numscope.formats import Gemm, OperandCast, parse_recipe
from numscope.formats.elements import FLOAT_FORMATS
from numscope.formats.roles import role_named
from numscope.formats.schemes import FORWARD
from numscope.kernels.delayed import GivenScale
from numscope.kernels.reduction import Reduction
from numscope.kernels.transfer import Transfer, sent_to
from numscope.schema.jobs import Identity
from numscope.schema.records import RealScale, Record
from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall
from numscope.tracing.te.notes import is_quantized
from numscope.tracing.te.state import fp8_manager
from numscope.tracing.tensors import AS_GIVEN, OperandView, as_gemm_operand

# Values of a cached weight that are compared at once, to bound the copies.
_PIECE = 2**22


class RealScales:
    def __init__(
        self, identity: Identity, queue: RecordQueue, loss_scale: Callable[[], torch.Tensor | None]
    ) -> None:
        self._identity, self._queue, self._loss_scale = identity, queue, loss_scale
        self.open = True
        # By layer: TransformerEngine's recipe at its last fprop.
        self._te_recipes: dict[str, Any] = {}
        # By layer and role: whether the backward pass dequantizes what that fprop rounded.
        self._is_dequantized: dict[tuple[str, str], bool] = {}

    def see_te(
        self,
        call: LayerCall,
        gemm: Gemm,
        role: str,
        operand: Any,
        original: Any = None,
        view: OperandView = AS_GIVEN,
    ) -> None:
        """Record an operand that TransformerEngine is about to multiply, if it is quantized.

        `original` is the operand before rounding, in the GEMM that has it at hand.
        """
        axis, name = role_named(role).axes[gemm], call.layer.name
        with self._guarded(call, role):
            quantized = te.quantized_part(operand, axis)
            if not self.open or (gemm is Gemm.FPROP and not call.forward):
                return
            if call.tokens == 0 and role != "weight":
                # An expert with no tokens has rounded nothing, and its scale is not even set.
                return
            if gemm is Gemm.FPROP:
                # A backward pass runs outside the autocast.
                settings = None
                if quantized is not None:
                    settings = self._te_recipes[name] = fp8_manager().get_fp8_recipe()
                override = getattr(settings, "backward_override", None)
                self._is_dequantized[name, role] = override == "dequantized"
            if quantized is None:
                if self._is_dequantized.get((name, role)):
                    reused = Rounding(te.LIBRARY, None, reuses_forward=True)
                    self._record(call, gemm, role, reused, None, False)
                return
            rounding = te.read_rounding(quantized, axis, self._te_recipes.get(name))
            if te.may_be_fused(call.layer.module, role):
                rounding = replace(rounding, exact=False)
            prerounded = is_quantized(original)
            x = None if prerounded else _operand(call, role, original, view)
            cached = None
            if role == "weight" and x is not None:
                cached = te.cached_values(call.layer.module, quantized)
            self._record(call, gemm, role, rounding, x, prerounded, cached)

    def see_torchao(self, call: LayerCall, role: str, tensor: Any, view: OperandView) -> None:
        """Record an operand in both of its GEMMs, if its layer is one of torchao's."""
        if "torchao" not in sys.modules or call.kind != "linear":
            return
        if not (axes := role_named(role).axes):
            return
        with self._guarded(call, role):
            if not (reader := torchao.find_reader(call)):
                return
            prerounded = torchao.is_quantized(tensor)
            x, last = None if prerounded else _operand(call, role, tensor, view), None
            for gemm in axes:
                if rounding := reader(gemm, role):
                    is_new = rounding != last or (last.recipe and last.recipe.depends_on_axis)
                    self._record(call, gemm, role, rounding, x if is_new else None, prerounded)
                last = rounding

    @contextlib.contextmanager
    def _guarded(self, call: LayerCall, role: str) -> Iterator[None]:
        try:
            with torch_private.Isolated():
                yield
        except Exception as error:
            # The tensor's own record is whole. The analysis counts an operand with no figures.
            self._queue.errors.failed(error, call.layer.name, role, missed=False)

    def _record(
        self,
        call: LayerCall,
        gemm: Gemm,
        role: str,
        rounding: Rounding,
        x: torch.Tensor | None,
        prerounded: bool,
        cached: torch.Tensor | None = None,
    ) -> None:
        numbers = {"scale": rounding.scale}
        reduction = None if x is None else _measure(x, rounding, role_named(role).axes[gemm])
        if x is not None and cached is not None and cached.shape == x.shape:
            pairs = zip(cached.reshape(-1).split(_PIECE), x.reshape(-1).split(_PIECE), strict=True)
            energies = [(a - b).square_().sum(dtype=torch.float64) for a, b in pairs]
            numbers["cached_error_energy"] = torch.stack(energies).sum()
        device = next((t.device for t in (x, rounding.scale) if t is not None), None)
        if device and role_named(role).is_backward:
            numbers["loss_scale"] = self._loss_scale()
        sent = {k: sent_to(v, device) for k, v in numbers.items() if device and v is not None}
        transfer = Transfer(device) if device and sent else None
        recipe, element, place = rounding.recipe, rounding.element, call.layer.place
        fields: dict[str, Any] = {
            "attempt": self._identity.attempt,
            "step": call.batch.step,
            "micro_batch": call.batch.number,
            "rank": self._identity.rank,
            "module": call.layer.name,
            "name": call.parameter_name,
            "call": call.number,
            "expert": call.any_expert,
            "layer": place.layer,
            "component": place.component,
            "training": call.batch.training,
            "gemm": gemm.value,
            "role": role,
            "library": rounding.library,
            "recipe": FORWARD if rounding.reuses_forward else recipe and recipe.name,
            "prerounded": prerounded,
        }
        is_random = recipe is not None and recipe.rounding == "stochastic"
        exact = rounding.exact and not is_random and not call.recomputed

        def finish() -> list[Record]:
            if transfer:
                values = transfer.fetch(*sent.values())
                fields.update(zip(sent, (value.item() for value in values), strict=True))
            if reduction:
                fields.update(_figures(reduction, exact, fields.get("scale"), element))
            return [RealScale(**fields)]

        self._queue.put_tensor(finish, reduction.device_bytes if reduction else 0)


def _operand(call: LayerCall, role: str, tensor: Any, view: OperandView) -> torch.Tensor | None:
    return as_gemm_operand(tensor, view) if tensor is not None and call.wants(role) else None


def _measure(x: torch.Tensor, rounding: Rounding, axis: int) -> Reduction | None:
    """Queue the errors of the library's rounding, and under a given scale those of a fresh one."""
    if rounding.multiplier is None:
        recipe = rounding.recipe
        return Reduction(x, (OperandCast("real", recipe, axis),)) if recipe else None
    given = OperandCast("real", parse_recipe(f"fp8_delayed:element={rounding.element}"))
    fresh = OperandCast("fresh", parse_recipe(f"fp8:element={rounding.element}"))
    return Reduction(x, (given, fresh), {given: GivenScale(rounding.multiplier)})


def _figures(
    reduction: Reduction, exact: bool, scale: float | None, element: str | None
) -> dict[str, Any]:
    summary, errors = reduction.result()
    real, fill = errors[0], None
    if scale and element and summary.amax is not None and math.isfinite(scale):
        fill = summary.amax / scale / FLOAT_FORMATS[element].max_value
    return {
        "scale": scale if scale is not None or real.blocks is not None else real.scale_max,
        "fill": fill,
        "amax": summary.amax,
        "nans": summary.nans,
        "infs": summary.infs,
        "nonzero": real.nonzero,
        "overflows": real.overflows,
        "underflows": real.underflows,
        "signal_energy": real.signal_energy,
        "error_energy": real.error_energy,
        "fresh_error_energy": errors[-1].error_energy,
        "exact": exact and real.exact,
    }
