"""The torch function mode that puts a simulated product in the place of each with a recipe."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from numscope.config.plan import Product
from numscope.simulation import checks, replacements
from numscope.simulation.calls import LOOKUP, CallKey, SimulatedCall
from numscope.simulation.checks import refusal
from numscope.simulation.choices import SchemeChoices
from numscope.simulation.coverage import TABLE_OPS, Coverage
from numscope.simulation.replays import SimulatorThread
from numscope.tracing import gemms, torch_private
from numscope.tracing.gemms import Weight, find_weight
from numscope.tracing.layers import Layer
from numscope.tracing.stack import Frame

# Gives the call for a product of a layer, whose operands will have this dtype.
Issue = Callable[[Layer, CallKey, torch.dtype], SimulatedCall]


class _Op:
    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def addend(self) -> Tensor | None:
        if self.func is functional.linear:
            return self.args[2] if len(self.args) > 2 else self.kwargs.get("bias")
        if self.func not in gemms.MATMULS:
            return self.kwargs.get("bias")
        operands = gemms.tensor_operands(self.args, self.kwargs)
        return operands[0] if len(operands) == 3 else None

    @property
    def is_scaled(self) -> bool:
        return self.kwargs.get("alpha", 1) != 1 or self.kwargs.get("beta", 1) != 1

    def finish(self, product: Tensor, addend: Tensor | None) -> Tensor:
        """Do what the op does besides multiplying."""
        alpha, beta = self.kwargs.get("alpha", 1), self.kwargs.get("beta", 1)
        result = product if alpha == 1 else product * alpha
        # With beta 0 the addend is not read, and may hold anything.
        if addend is not None and beta != 0:
            result = torch.add(result, addend.to(result.dtype), alpha=beta)
        dtypes = [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, torch.dtype)]
        result = result.to(dtypes[0]) if dtypes else result
        out = self.kwargs.get("out")
        return result if out is None else out.resize_(result.shape).copy_(result)


class SwapMode(TorchFunctionMode):
    def __init__(
        self, thread: SimulatorThread, choices: SchemeChoices, coverage: Coverage, issue: Issue
    ) -> None:
        self._thread, self._choices = thread, choices
        self._coverage, self._issue = coverage, issue
        self._foreign: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        frame, replay = self._thread.frame, self._thread.replay
        if replay and replay.custom_backward:
            if func not in gemms.MATMULS:
                return func(*args, **kwargs)
            op, operands = _Op(func, args, kwargs), gemms.tensor_operands(args, kwargs)
            return op.finish(replay.custom_backward.multiply(*operands[-2:]), op.addend)
        if replay and not replay.recomputes:
            replay.recomputes = torch.is_grad_enabled()
        if frame is None or (replay and not replay.recomputes):
            return func(*args, **kwargs)
        if find := gemms.finder_for(func):
            if frame.layer.is_parametrization:
                return func(*args, **kwargs)
            return self._swap(frame, find(frame, *args, **kwargs), _Op(func, args, kwargs))
        if func is functional.multi_head_attention_forward:
            with self:
                return gemms.traceable_multi_head_attention(*args, **kwargs)
        if func is functional.embedding:
            return self._embed(frame, *args, **kwargs)
        if checks.multiplies(func):
            checks.check_op(frame, self._choices, func, [*args, *kwargs.values()])
        result = func(*args, **kwargs)
        if func in TABLE_OPS:
            self._coverage.note_table(func, args, result)
        gemms.note_constant(frame, func, args, kwargs, result)
        return result

    def _swap(self, frame: Frame, found: gemms.Found | None, op: _Op) -> Any:
        if found is None and op.func is functional.linear:
            found = self._with_distant_weight(frame, *op.args, **op.kwargs)
        match found:
            case gemms.Linear(weight, x) if x.is_floating_point():
                if call := self._call_with(frame, weight, x):
                    fused = None if op.is_scaled else op.addend
                    output = replacements.linear(call, found, fused)
                    return op.finish(output, op.addend if fused is None else None)
            case gemms.Rearranged(weight, x):
                if call := self._call_with(frame, weight, x):
                    addend = op.addend if op.func in gemms.MATMULS else None
                    return op.finish(replacements.rearranged(call, found), addend)
            case gemms.Grouped(weight, x):
                # Autocast knows `bmm`, but not `grouped_mm`.
                casts = op.func in gemms.MATMULS
                if call := self._call_with(frame, weight, x, casts):
                    return op.finish(replacements.grouped(call, found, casts), op.addend)
            case gemms.Gather():
                gemms.remember_gather(frame, found, copies := op())
                return copies
            case gemms.Gathered(gather, x):
                if call := self._call_with(frame, gather.weight, x):
                    return op.finish(replacements.gathered(call, found), op.addend)
            case gemms.Activations(left, right) if left.is_floating_point():
                checks.check_activations(frame, self._choices, self._coverage, left, right)
                if self._choices.has_attention:
                    return self._multiply_activations(frame, found, op)
            case gemms.Softmax() if self._choices.has_attention:
                return self._note_softmax(frame, op())
            case gemms.AttentionKernel(inputs, _, options) if self._choices.has_attention:
                calls = [self._call_in(frame, p, inputs[0]) for p in (Product.QK, Product.PV)]
                if options is None or inputs[0].is_nested:
                    checks.check_fused_attention(frame, self._choices, op.func)
                elif any(call.is_active for call in calls):
                    return replacements.attend(calls, inputs, **options)
            case None if op.func in gemms.MATMULS:
                operands = gemms.tensor_operands(op.args, op.kwargs)[-2:]
                checks.check_op(frame, self._choices, op.func, operands)
            case None if checks.multiplies(op.func) and op.func is not functional.linear:
                checks.check_op(frame, self._choices, op.func, [*op.args, *op.kwargs.values()])
        result = op()
        if op.func is Tensor.__getitem__:
            self._coverage.note_table(op.func, op.args, result)
            gemms.note_constant(frame, op.func, op.args, op.kwargs, result)
        return result

    def _call_with(
        self, frame: Frame, weight: Weight, x: Tensor, casts: bool = True
    ) -> SimulatedCall | None:
        frame.multiplied = True
        key = CallKey(weight.layer.name, Product.LINEAR, weight.name, weight.expert)
        call = self._issue(weight.layer, key, _operand_dtype(x) if casts else x.dtype)
        if call.is_active:
            checks.check_operands(weight, x)
        return call if call.is_active else None

    def _call_in(self, frame: Frame, product: Product, x: Tensor) -> SimulatedCall:
        return self._issue(frame.layer, CallKey(frame.layer.name, product), _operand_dtype(x))

    def _multiply_activations(self, frame: Frame, found: gemms.Activations, op: _Op) -> Tensor:
        """Take a product for attention's. `check_finished` sees to it that a softmax followed."""
        left, right = found.as_matmul(1, found.left), found.as_matmul(2, found.right)
        is_second = gemms.take_softmaxed(frame, left) is not None
        # Rotary positions are an outer product, and a constant matrix has no heads.
        if not is_second and (left.shape[-1] == 1 or right.dim() == 2 < left.dim()):
            return op()
        call = self._call_in(frame, Product.PV if is_second else Product.QK, left)
        if not call.is_active:
            output = op()
        elif found.orders:
            product = replacements.multiply(call, left, right)
            output = product.movedim(list(range(product.dim())), list(found.orders[0])).contiguous()
        else:
            output = op.finish(replacements.multiply(call, left, right), op.addend)
        if not is_second:
            gemms.note_scores(frame, gemms.ScoreProduct(left, right, found.as_matmul(0, output)))
        return output

    def _note_softmax(self, frame: Frame, probs: Tensor) -> Tensor:
        if behind := gemms.find_scores(frame, probs):
            behind[0].scores, behind[0].softmaxed = [], gemms.Softmaxed(None, probs.shape[-2])
        elif probs.dim() >= 4:
            checks.check_lone_softmax(frame, self._choices)
        return probs

    def _embed(self, frame: Frame, input: Tensor, weight: Tensor, *args: Any, **kw: Any) -> Tensor:
        if found := find_weight(frame, weight, may_be_derived=True):
            key = CallKey(found.layer.name, Product.LINEAR, LOOKUP)
            call = self._issue(found.layer, key, weight.dtype)
            if call.stored and kw.get("max_norm") is not None:
                raise refusal(key.module, "max_norm changes its weight as it is read")
            weight = replacements.as_stored(call, weight, transposed=False)
        return functional.embedding(input, weight, *args, **kw)

    def _with_distant_weight(
        self, frame: Frame, input: Tensor, weight: Tensor, *_: Any, **__: Any
    ) -> gemms.Linear | None:
        """Find the weight of an `F.linear` that is computed, or that FSDP has swapped in."""
        base = torch_private.view_base(weight)
        if weight.dim() != 2 or id(base) in self._foreign:
            return None
        found: Weight | None = Weight(frame.layer, None, weight)
        if isinstance(base, nn.Parameter):
            frame.layers.find_owners()
            found = find_weight(frame, weight, may_be_derived=True)
        if found is None:
            self._foreign.add(id(base))
            self._coverage.warn(
                "foreign",
                f"{frame.layer.name or 'the model'} multiplies by a weight that is no parameter "
                "of the model, so that product is NOT SIMULATED.",
                once=frame.layer.name,
            )
        return gemms.Linear(found, input, weight, transposed=False) if found else None


def _operand_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
