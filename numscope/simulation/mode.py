"""The torch function mode: it puts a simulated product in the place of each that has a recipe."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from numscope.capture import torch_private
from numscope.capture.frames import Frame
from numscope.capture.layers import Layer
from numscope.capture.taps import attention as pairing
from numscope.capture.taps import products
from numscope.capture.taps.weights import Weight, weight_of
from numscope.config.plan import Product
from numscope.simulation import attention, linear, unsupported
from numscope.simulation.calls import LOOKUP, Call, Site
from numscope.simulation.checks import refusal
from numscope.simulation.choices import Choices, is_parametrization
from numscope.simulation.coverage import Coverage
from numscope.simulation.running import Running

# Gives the call for a product of a layer, whose operands will have this dtype.
Issue = Callable[[Layer, Site, torch.dtype], Call]


class _Op:
    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def addend(self) -> Tensor | None:
        if self.func is functional.linear:
            return self.args[2] if len(self.args) > 2 else self.kwargs.get("bias")
        if self.func not in products.PRODUCTS:
            return self.kwargs.get("bias")
        operands = products.operands_of(self.args, self.kwargs)
        return operands[0] if len(operands) == 3 else None

    @property
    def is_scaled(self) -> bool:
        return self.kwargs.get("alpha", 1) != 1 or self.kwargs.get("beta", 1) != 1

    def finish(self, product: Tensor, addend: Tensor | None) -> Tensor:
        """What the op does besides multiplying."""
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
        self, running: Running, choices: Choices, coverage: Coverage, issue: Issue
    ) -> None:
        self._running, self._choices = running, choices
        self._coverage, self._issue = coverage, issue
        self._foreign: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        frame, replay = self._running.frame, self._running.replay
        if replay and replay.handwritten:
            if func not in products.PRODUCTS:
                return func(*args, **kwargs)
            op, operands = _Op(func, args, kwargs), products.operands_of(args, kwargs)
            return op.finish(replay.handwritten.multiply(*operands[-2:]), op.addend)
        if replay and not replay.recomputes:
            replay.recomputes = torch.is_grad_enabled()
        if frame is None or (replay and not replay.recomputes):
            return func(*args, **kwargs)
        if find := products.finder_for(func):
            if is_parametrization(frame.layer):
                return func(*args, **kwargs)
            return self._swap(frame, find(frame, *args, **kwargs), _Op(func, args, kwargs))
        if func is functional.multi_head_attention_forward:
            with self:
                return products.attend_in_the_open(*args, **kwargs)
        if func is functional.embedding:
            return self._embed(frame, *args, **kwargs)
        if unsupported.multiplies(func):
            unsupported.check_op(frame, self._choices, func, [*args, *kwargs.values()])
        return func(*args, **kwargs)

    def _swap(self, frame: Frame, found: products.Found | None, op: _Op) -> Any:
        if found is None and op.func is functional.linear:
            found = self._with_distant_weight(frame, *op.args, **op.kwargs)
        match found:
            case products.Linear(weight, x) if x.is_floating_point():
                if call := self._call_with(frame, weight, x):
                    fused = None if op.is_scaled else op.addend
                    output = linear.linear(call, found, fused)
                    return op.finish(output, op.addend if fused is None else None)
            case products.Grouped(weight, x):
                # Autocast knows `bmm`, but not `grouped_mm`.
                casts = op.func in products.PRODUCTS
                if call := self._call_with(frame, weight, x, casts):
                    return op.finish(linear.grouped(call, found, casts), op.addend)
            case products.Gather():
                products.remember_gather(frame, found, copies := op())
                return copies
            case products.Gathered(gather, x):
                if call := self._call_with(frame, gather.weight, x):
                    return op.finish(linear.gathered(call, found), op.addend)
            case products.Activations(left, right) if left.is_floating_point():
                unsupported.check_activations(frame, self._choices, self._coverage, left, right)
                if self._choices.has_attention:
                    return self._multiply_activations(frame, left, right, op)
            case products.Softmax() if self._choices.has_attention:
                return self._note_softmax(frame, op())
            case products.Attention(inputs, _, options) if self._choices.has_attention:
                calls = [self._call_in(frame, p, inputs[0]) for p in (Product.QK, Product.PV)]
                if options is None or inputs[0].is_nested:
                    unsupported.check_fused_attention(frame, self._choices, op.func)
                elif any(call.is_active for call in calls):
                    return attention.attend(calls, inputs, **options)
            case products.WeightFirst() | None if op.func in products.PRODUCTS:
                operands = products.operands_of(op.args, op.kwargs)[-2:]
                unsupported.check_op(frame, self._choices, op.func, operands)
        return op()

    def _call_with(
        self, frame: Frame, weight: Weight, x: Tensor, casts: bool = True
    ) -> Call | None:
        frame.multiplied = True
        site = Site(weight.layer.name, Product.LINEAR, weight.name, weight.expert)
        call = self._issue(weight.layer, site, _dtype_of(x) if casts else x.dtype)
        if call.is_active:
            unsupported.check_operands(weight, x)
        return call if call.is_active else None

    def _call_in(self, frame: Frame, product: Product, x: Tensor) -> Call:
        return self._issue(frame.layer, Site(frame.layer.name, product), _dtype_of(x))

    def _multiply_activations(self, frame: Frame, left: Tensor, right: Tensor, op: _Op) -> Tensor:
        """Whether a softmax follows is known only later. `passes` checks that one did."""
        is_second = pairing.take_softmaxed(frame, left) is not None
        # Rotary positions are an outer product, and a constant matrix has no heads.
        if not is_second and (left.shape[-1] == 1 or right.dim() == 2 < left.dim()):
            return op()
        call = self._call_in(frame, Product.PV if is_second else Product.QK, left)
        if call.is_active:
            output = op.finish(attention.multiply(call, left, right), op.addend)
        else:
            output = op()
        if not is_second:
            pairing.note_scores(frame, pairing.Scores(left, right, output, 0, None))
        return output

    def _note_softmax(self, frame: Frame, probs: Tensor) -> Tensor:
        if behind := pairing.scores_behind(frame, probs):
            behind[0].scores, behind[0].softmaxed = [], pairing.Softmaxed(None, probs.shape[-2])
        elif probs.dim() >= 4:
            unsupported.check_lone_softmax(frame, self._choices)
        return probs

    def _embed(self, frame: Frame, input: Tensor, weight: Tensor, *args: Any, **kw: Any) -> Tensor:
        if found := weight_of(frame, weight, may_be_derived=True):
            site = Site(found.layer.name, Product.LINEAR, LOOKUP)
            call = self._issue(found.layer, site, weight.dtype)
            if call.stored and kw.get("max_norm") is not None:
                raise refusal(site.module, "max_norm changes its weight as it is read")
            weight = linear.as_stored(call, weight, transposed=False)
        return functional.embedding(input, weight, *args, **kw)

    def _with_distant_weight(
        self, frame: Frame, input: Tensor, weight: Tensor, *_: Any, **__: Any
    ) -> products.Linear | None:
        """`F.linear` always takes a weight: here a computed one, or one that FSDP swapped in."""
        base = torch_private.base_of(weight)
        if weight.dim() != 2 or id(base) in self._foreign:
            return None
        found: Weight | None = Weight(frame.layer, None, weight)
        if isinstance(base, nn.Parameter):
            frame.layers.find_owners()
            found = weight_of(frame, weight, may_be_derived=True)
        if found is None:
            self._foreign.add(id(base))
            self._coverage.warn(
                ("foreign", frame.layer.name),
                f"{frame.layer.name or 'the model'} multiplies by a weight that is no parameter "
                "of the model, so that product is NOT SIMULATED.",
            )
        return products.Linear(found, input, weight, transposed=False) if found else None


def _dtype_of(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
