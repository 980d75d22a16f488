"""Products that cannot be simulated. If the plan asks for one, it is refused as it runs."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from numscope.capture import placement
from numscope.capture.frames import Frame
from numscope.capture.taps.products import name_of
from numscope.capture.taps.weights import Weight, weight_of
from numscope.config.plan import Product
from numscope.errors import InputError
from numscope.kernels.matrix import check_tensor
from numscope.simulation.checks import refusal
from numscope.simulation.choices import Choices, is_parametrization
from numscope.simulation.coverage import Coverage

# The last six are here as `torch.ops.aten` has them. Torch's own never come this far.
_OPS = frozenset(
    """einsum tensordot inner bilinear addbmm addbmm_ addmm_ baddbmm_ rmatmul__ linalg_multi_dot
    chain_matmul scaled_mm scaled_grouped_mm int_mm linear_cross_entropy lstm gru rnn_tanh rnn_relu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell linear matmul mm bmm addmm baddbmm""".split()  # noqa: SIM905
)


@functools.lru_cache(maxsize=4096)
def multiplies(op: Any) -> bool:
    return name_of(op) in _OPS


def check_op(frame: Frame, choices: Choices, op: Any, arguments: Sequence[Any]) -> None:
    """An op that multiplies, in a form that has no simulated twin."""
    if is_parametrization(frame.layer):
        return
    operands = [x for x in _tensors(arguments) if x.is_floating_point()]
    weights = [weight_of(frame, x, may_be_derived=False) for x in operands]
    # Among weights alone, as in LoRA's B @ A, it makes a weight.
    if all(weights):
        return
    for weight in filter(None, weights):
        if choices.touches(weight.layer):
            why = f"its weight goes into {name_of(op).strip('_')}, in a form that is not known"
            raise refusal(weight.layer.name, why, "Write it with F.linear")
    if not any(weights) and sum(x.dim() > 2 for x in operands) > 1 and _attends(frame, choices):
        why = f"it multiplies two activations with {name_of(op)}"
        raise refusal(frame.layer.name, why, "Write attention with matmul")


def check_operands(weight: Weight, x: Tensor) -> None:
    for tensor in (weight.parameter, x):
        try:
            if tensor is not None:
                check_tensor(placement.local(tensor))
        except InputError:
            kind = "a nested tensor" if tensor.is_nested else f"a {type(tensor).__name__}"
            where = " on the meta device" if tensor.is_meta else ""
            why = f"an operand is {kind}{where}, whose values the kernels cannot read"
            raise refusal(weight.layer.name, why) from None


def check_activations(
    frame: Frame, choices: Choices, coverage: Coverage, left: Tensor, right: Tensor
) -> None:
    name = frame.layer.name
    if right.dim() == 2 < left.dim() and right.requires_grad and choices.touches(frame.layer):
        coverage.warn(
            ("computed", name),
            f"{name or 'the model'} multiplies by a computed matrix that is not known as any "
            "module's weight, so that product is NOT SIMULATED. F.linear would be.",
        )


def check_fused_attention(frame: Frame, choices: Choices, op: Any) -> None:
    if _attends(frame, choices):
        fix = "Use scaled_dot_product_attention on plain tensors (attn_implementation='sdpa')"
        raise refusal(frame.layer.name, f"{name_of(op)} hides its two products", fix)


def check_lone_softmax(frame: Frame, choices: Choices) -> None:
    if frame.parent and "softmax" in type(frame.layer.module).__name__.lower():
        frame = frame.parent
    if _attends(frame, choices):
        why = "its softmax looks like attention, but no matmul gave its scores"
        raise refusal(frame.layer.name, why, "Write attention with matmul")


def check_finished(frame: Frame, choices: Choices, coverage: Coverage, args: Any) -> None:
    """As a module returns."""
    layer = frame.layer
    if frame.scores and choices.planned(layer.name, Product.QK):
        why = "it multiplies two activations, but no softmax follows, so that is no attention"
        raise refusal(layer.name, why)
    if frame.multiplied or coverage.has_seen(layer.name):
        return
    is_fused_experts = layer.place.component == "routed_expert" and layer.has_matrix
    has_tokens = any(x.numel() for x in _tensors(args[:1]))
    if (layer.is_linear or (is_fused_experts and has_tokens)) and choices.touches(layer):
        why = f"{type(layer.module).__name__} multiplies where torch does not see it"
        raise refusal(layer.name, why)


def _attends(frame: Frame, choices: Choices) -> bool:
    return bool(choices.planned(frame.layer.name, Product.QK, Product.PV))


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
