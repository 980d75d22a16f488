"""Taps the six roles of each GEMM that TransformerEngine runs, as it runs it.

The library's GEMMs get the operands that its modules hide: a norm's result, an activation, a
gathered sequence. A quantized operand is recorded as it was before it was rounded.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from numscope.capture.recorder import Recorder
from numscope.capture.taps.tap import Tap, tap_weight
from numscope.formats import Gemm
from numscope.tracing import torch_private
from numscope.tracing.gemms import Weight
from numscope.tracing.sharding import find_split
from numscope.tracing.stack import Frame, ModuleStack
from numscope.tracing.te import gemms
from numscope.tracing.te.gemms import TeGemm
from numscope.tracing.te.notes import Notes
from numscope.tracing.te.weights import weight_matrix
from numscope.tracing.tensors import dense_values

_OPERANDS = {
    Gemm.FPROP: ("weight", "input"),
    Gemm.DGRAD: ("weight", "grad_output"),
    Gemm.WGRAD: ("input", "grad_output"),
}
_RESULTS = {Gemm.FPROP: "output", Gemm.DGRAD: "grad_input"}


@dataclass
class _Product:
    """One GEMM of the module and its two gradients, with a tap for each expert."""

    taps: list[Tap] = field(default_factory=list)
    # Each expert's number of tokens, if the layer has experts.
    sizes: list[int] | None = None
    # The GEMMs that a backward pass must run, and those that this one has.
    needed: set[Gemm] = field(default_factory=set)
    seen: set[Gemm] = field(default_factory=set)


def tap_te(recorder: Recorder, stack: ModuleStack, frame: Frame, x: Tensor) -> None:
    """Tap a module that is being entered with the input `x`."""
    if not any(layer.selected for layer in (frame.layer, *frame.layer.children)):
        return
    call = _ModuleCall(recorder, frame, x)
    gemms.follow(stack, frame, call.handle, call.hook_node, call.notes)
    frame.at_exit.append(lambda _: call.record_sums())


class _ModuleCall:
    def __init__(self, recorder: Recorder, frame: Frame, x: Tensor) -> None:
        self._recorder, self._frame, self.notes = recorder, frame, Notes()
        with torch_private.Isolated():
            # GEMMs get most tensors flattened. Sequence parallelism changes the first dimension.
            is_dense = frame.layer.is_linear and not getattr(frame.layer.adapter, "grouped", False)
            self._middle = tuple(x.shape[1:-1]) if is_dense else ()
        self._products: dict[int, _Product] = {}
        # Results that are terms of a sum over ranks, which the module may yet reduce.
        self._partial: list[tuple[Tap, str, Tensor]] = []

    def handle(self, gemm: TeGemm, proceed: Callable[[TeGemm], Any]) -> Any:
        # With userbuffers, an operand is whole only after the GEMM that gathers it.
        result = proceed(gemm)
        try:
            with torch_private.Isolated():
                if gemm.kind is Gemm.FPROP and not gemm.repeated:
                    self._see_forward(gemm, result)
                elif not gemm.repeated and gemm.position in self._products:
                    self._see_backward(gemm, result)
        except Exception as error:
            self._recorder.errors.failed(error, gemm.weights[0].layer.name)
        finally:
            self.notes.forget_operands()
        return result

    def hook_node(self, node: Node, positions: list[int]) -> None:
        products = [self._products[p] for p in positions if p in self._products]

        def after_backward(*_: Any) -> None:
            self.record_sums()
            for product in products:
                for kind in product.needed - product.seen:
                    why = "A fused kernel computes its gradient."
                    product.taps[0].miss(why, _RESULTS.get(kind, "grad_weight"))

        node.register_hook(self._recorder.errors.guarded(after_backward, self._frame.layer.name))

    def record_sums(self) -> None:
        while self._partial:
            tap, role, partial = self._partial.pop()
            total, placement = self.notes.reduced(partial)
            with torch_private.Isolated():
                tap.replace(placement=placement).record(role, self._shaped(total))

    def _see_forward(self, gemm: TeGemm, result: Any) -> None:
        if not (product := self._open_taps(gemm)):
            return
        self._products[gemm.position] = product
        inputs, matrices = self._unrounded(gemm.b, product), []
        for weight, given in itertools.zip_longest(gemm.weights, _listed(gemm.a)):
            # A weight that was rounded on an earlier call is read from the module.
            matrix = self.notes.unrounded(given)
            matrices.append(weight_matrix(weight) if matrix is None else matrix)
        for tap, x, matrix in zip(product.taps, inputs, matrices, strict=True):
            self._record_operand(tap, "input", x)
            tap.record("weight", _as_tensor(matrix))
        self._see_scales(gemm, product, matrices, inputs)
        self._record_result(gemm, product, result)

    def _open_taps(self, gemm: TeGemm) -> _Product | None:
        product, first = _Product(sizes=_expert_sizes(gemm)), gemm.weights[0]
        module, piece = first.layer.module, None
        has_dgrad = self._frame.input_needs_grad or _follows_trained(self._frame, first)
        store = getattr(module, "wgrad_store", None)
        # A module with one weight for all its experts multiplies by views, which may not train.
        held = (
            first.parameter if first.layer.is_te_op or not product.sizes else weight_matrix(first)
        )
        has_wgrad = held.requires_grad and not (store and store.delay_wgrad_compute())
        product.needed = set(itertools.compress((Gemm.DGRAD, Gemm.WGRAD), (has_dgrad, has_wgrad)))
        # TransformerEngine saves neither an input that it has rounded, nor a gathered one.
        x = next(iter(_listed(gemm.b)), gemm.b)
        frees = getattr(module, "checkpoint", False) or self.notes.unrounded(x) is not x
        if split := find_split(first.parameter):
            piece = split.ranks.index(self._recorder.identity.rank), len(split.ranks)
            frees = frees or (split.dim == 0 and getattr(module, "sequence_parallel", False))
        # No gradient comes for a checkpoint's first pass, so its input need not be kept.
        frees = frees and self._frame.grad_enabled
        tokens = product.sizes or [torch.Size(gemm.b.size()[:-1]).numel()]
        for weight, count in zip(gemm.weights, tokens, strict=True):
            if not (tap := tap_weight(self._recorder, self._frame, weight, count)):
                return None
            product.taps.append(tap.replace(has_dgrad=has_dgrad, frees_input=frees, piece=piece))
        return product

    def _see_backward(self, gemm: TeGemm, result: Any) -> None:
        product = self._products[gemm.position]
        if gemm.kind in product.seen:
            # Another backward pass has begun.
            product.seen.clear()
        gradients = []
        if not product.seen:
            gradients = self._unrounded(gemm.b, product)
            for tap, gradient in zip(product.taps, gradients, strict=True):
                self._record_operand(tap, "grad_output", gradient)
        product.seen.add(gemm.kind)
        self._see_scales(gemm, product, [], gradients)
        if gemm.kind is Gemm.DGRAD:
            self._record_result(gemm, product, result)
        elif product.taps[0].call.wants("grad_weight"):
            # With fused accumulation, `main_grad` holds the earlier micro-batches too.
            is_sum = bool(gemm.options.get("accumulate"))
            found = gemms.run_alone(gemm) if is_sum else gemms.results(gemm, result)
            for tap, gradient in zip(product.taps, found, strict=True):
                tap.replace(recomputed=is_sum).record("grad_weight", _as_tensor(gradient))

    def _unrounded(self, operand: Any, product: _Product) -> list[Tensor | None]:
        """Return each expert's part of an activation or its gradient."""
        if product.sizes is None or isinstance(operand, list | tuple):
            return [self.notes.unrounded(part) for part in _listed(operand)]
        return _cut(self.notes.unrounded(operand), product.sizes)

    def _record_operand(self, tap: Tap, role: str, x: Any) -> None:
        if x is None:
            tap.miss("It was rounded before it reached the layer, or by an unknown kernel.", role)
            return
        if x.shape[:-1].numel() != tap.call.tokens:
            # Of a gathered sequence, a rank has only its own tokens before rounding.
            tap = tap.replace(placement="local")
        tap.record(role, self._shaped(x))

    def _record_result(self, gemm: TeGemm, product: _Product, result: Any) -> None:
        role, options = _RESULTS[gemm.kind], gemm.options
        if not product.taps[0].call.wants(role):
            return
        (found, recomputed), placement = _as_unfused(gemm, result), None
        split, layer = find_split(gemm.weights[0].parameter), self._frame.layer
        if split and split.dim == (1 if gemm.kind is Gemm.FPROP else 0):
            placement = "partial"
            if (overlap := options.get("ub")) is not None and not options.get("bulk_overlap"):
                # The GEMM has scattered the sum itself.
                in_place = hasattr(overlap, "with_cublasmp") and overlap.with_cublasmp()
                found, placement = [result[0 if in_place else 3]], "local"
            elif options.get("out") is None and layer.is_linear and not layer.is_te_op:
                self._partial.append((product.taps[0], role, found[0]))
                return
        if product.sizes is not None:
            found = _cut(found[0], product.sizes)
        for tap, y in zip(product.taps, found, strict=True):
            tap.replace(recomputed=recomputed, placement=placement).record(role, self._shaped(y))

    def _see_scales(self, gemm: TeGemm, product: _Product, *originals: list[Any]) -> None:
        roles = _OPERANDS[gemm.kind]
        for role, operand, own in zip(roles, (gemm.a, gemm.b), originals, strict=True):
            for tap, part, original in itertools.zip_longest(product.taps, _listed(operand), own):
                self._recorder.real_scales.see_te(tap.call, gemm.kind, role, part, original)

    def _shaped(self, tensor: Any) -> Tensor:
        """Return an alias with the dimensions of the module's input."""
        x = dense_values(_as_tensor(tensor))
        each = torch.Size(self._middle).numel()
        fits = x.numel() and each and x.shape[:-1].numel() % each == 0
        return x.reshape(-1, *self._middle, x.shape[-1]) if fits else x


def _as_unfused(gemm: TeGemm, result: Any) -> tuple[list[Any], bool]:
    """Return fprop's or dgrad's result as a plain layer has it, and whether it was recomputed."""
    options, (layer, name, _, expert) = gemm.options, gemm.weights[0][:4]
    if options.get("gelu") and gemm.kind is Gemm.FPROP:
        return [result[2]], False
    if options.get("gelu") or options.get("accumulate") or options.get("alpha", 1) != 1:
        return gemms.run_alone(gemm), True
    found = gemms.results(gemm, result)
    if gemm.kind is Gemm.FPROP and expert is None and options.get("bias") is None:
        # These layers may leave the bias to their next kernel.
        bias_name = "bias" if layer.is_te_op else "fc1_bias" if name == "fc1_weight" else ""
        if (bias := layer.parameters.get(bias_name)) is not None:
            return [found[0] + bias.to(found[0].dtype)], True
    return found, False


def _follows_trained(frame: Frame, weight: Weight) -> bool:
    """Return whether a parameter that trains, such as a norm's, comes before this weight."""
    own = weight.parameter
    earlier = itertools.takewhile(lambda other: other is not own, frame.layer.module.parameters())
    return weight.expert is None and any(p.requires_grad for p in earlier)


def _expert_sizes(gemm: TeGemm) -> list[int] | None:
    if gemm.weights[0].expert is None:
        return None
    # Sizes that are on the device cost one wait for all experts.
    sizes = gemm.options.get("m_splits")
    return gemm.b.first_dims.tolist() if sizes is None else list(sizes)


def _listed(operand: Any) -> list[Any]:
    """Return a list's parts. Those of a GroupedTensor are not at hand."""
    is_grouped = hasattr(operand, "num_tensors")
    return list(operand) if isinstance(operand, list | tuple) else [] if is_grouped else [operand]


def _cut(whole: Any, sizes: list[int]) -> list[Any]:
    return [None] * len(sizes) if whole is None else gemms.split_tokens(whole, sizes)


def _as_tensor(value: Any) -> Tensor:
    """Expand a bare storage. The recorder expands a quantized tensor when it needs to."""
    return value if isinstance(value, Tensor) else value.dequantize()
