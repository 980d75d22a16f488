"""Refuses what cannot be simulated: before the first pass where possible, and else as it runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from numscope.config.plan import PRODUCT_NAMES, Product, WeightRule
from numscope.display.text import list_some
from numscope.errors import InputError
from numscope.formats import Gemm
from numscope.kernels.backend import check_tensor
from numscope.simulation.choices import (
    SchemeChoices,
    has_weight,
    matching_weight_rules,
)
from numscope.simulation.coverage import Coverage
from numscope.tracing.adapters import MEGATRON, AttentionAdapter, LinearAdapter
from numscope.tracing.error_log import log
from numscope.tracing.gemms import Weight, find_weight, op_name
from numscope.tracing.layers import CONTAINERS, Layer, Layers
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import local, tensors_in
from numscope.tracing.torch_private import Convolution, can_dequantize

# The last six are here as `torch.ops.aten` has them. Torch's own never come this far.
_OPS = frozenset(
    """einsum tensordot inner bilinear addbmm addbmm_ addmm_ baddbmm_ rmatmul__ linalg_multi_dot
    chain_matmul scaled_mm scaled_grouped_mm int_mm linear_cross_entropy lstm gru rnn_tanh rnn_relu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell conv1d conv2d conv3d
    linear matmul mm bmm addmm baddbmm""".split()  # noqa: SIM905
)


def refusal(name: str, why: str, fix: str = "") -> InputError:
    leave = f"leave it out with exclude=[{name!r}]."
    return InputError(
        f"Cannot simulate {name or 'the model itself'}: {why}. "
        + (f"{fix}, or {leave}" if fix else leave[0].upper() + leave[1:])
    )


def check_plan(layers: Layers, choices: SchemeChoices, is_stage: bool) -> None:
    """Check before the first pass. In a stage numbered by hand, a pattern may match nothing."""
    _check_patterns(layers, choices, is_stage)
    is_stage |= layers.is_part
    _check_deepspeed(layers, choices, is_stage)
    if choices.plan.rounds_layers:
        _check_model(layers, choices, is_stage)


def _check_model(layers: Layers, choices: SchemeChoices, is_stage: bool) -> None:
    chunks = layers.chunks
    for module in (module for chunk in chunks for module in chunk.modules()):
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise InputError(
                "Cannot simulate nn.DataParallel, which runs copies of the model. Use "
                "DistributedDataParallel."
            )
    for layer in layers:
        _check_layer(layer, choices)
    rounded = (choices.weight_rule(x) or (x.has_matrix and choices.touches(x)) for x in layers)
    if not (is_stage or choices.has_attention or any(rounded)):
        raise InputError(
            f"The plan rounds nothing in this {type(chunks[0]).__name__}: no linear layer gets a "
            "recipe. Check its layers and exclude; for attention, pass products='both'."
        )
    convolutions = [
        layer.name
        for layer in layers
        if isinstance(layer.module, Convolution)
        and layer.module.transposed
        and choices.touches(layer)
    ]
    if convolutions:
        log.warning(
            "numscope: transposed convolutions are NOT SIMULATED: %s. Exclude them to "
            "silence this.",
            list_some(convolutions),
        )
    if any(layer.holds_compiled for layer in layers):
        log.warning("numscope: compiled code runs eagerly until the simulation is removed.")


def _check_layer(layer: Layer, choices: SchemeChoices) -> None:
    name, adapter, kind = layer.name, layer.adapter, type(layer.module).__name__
    attends = choices.rounds_attention(layer)
    if isinstance(layer.module, torch.jit.ScriptModule) and (
        attends or (has_weight(layer) and choices.touches(layer))
    ):
        raise refusal(name, "TorchScript hides its products", "Pass the eager module")
    if isinstance(adapter, AttentionAdapter) and attends:
        raise refusal(name, f"{kind} is a fused kernel", "Use the library's unfused attention")
    if isinstance(adapter, LinearAdapter) and not adapter.te and choices.touches(layer):
        if not adapter.visible:
            fix = "Build the model of plain layers, or give its adapter uses_torch_matmul"
            raise refusal(name, f"{kind} is a fused kernel", fix)
        if adapter is MEGATRON:
            # Its fused wgrad is rounded, but not one that is put off until the pipeline drains.
            adapter = dataclasses.replace(adapter, fused_wgrad=("grad_output_buffer",))
        fused = adapter.find_fused_wgrad(layer.module)
        if fused and Gemm.WGRAD in choices.planned(name, Product.LINEAR):
            raise refusal(name, f"{fused} hides its wgrad", "Turn that off, set wgrad to none")


def _check_patterns(layers: Layers, choices: SchemeChoices, is_stage: bool) -> None:
    plan, linear = choices.plan, PRODUCT_NAMES["linear"]
    patterns = [("layers", r.pattern, (r.products or plan.products) != linear) for r in plan.layers]
    patterns += [("exclude", pattern, choices.has_attention) for pattern in plan.exclude]
    patterns += [("weights", r.pattern, False) for r in plan.weights if r.dialect == "glob"]
    if not is_stage:
        layers.check_matches([(key, pattern) for key, pattern, _ in patterns])
    found = layers.matching(pattern for _, pattern, _ in patterns)
    for key, pattern, may_attend in patterns:
        matched = found[pattern]
        if matched and not any(_may_be_meant(x, key, may_attend) for x in matched):
            attention = " For attention's two products, set products to both."
            raise InputError(
                f"The {key} pattern {pattern!r} matches no module with a weight to multiply by, "
                f"only {type(matched[0].module).__name__}."
                + (f" For what that holds, use '{pattern}.*'." if matched[0].children else "")
                + (attention if key == "layers" and not may_attend else "")
            )


def _may_be_meant(layer: Layer, key: str, may_attend: bool) -> bool:
    if key == "exclude" and isinstance(layer.module, Convolution):
        return True
    if may_attend and not isinstance(layer.module, (*CONTAINERS, Convolution)):
        return True
    return layer.has_matrix if key == "layers" else has_weight(layer)


def _check_deepspeed(layers: Layers, choices: SchemeChoices, is_stage: bool) -> None:
    """Refuse what DeepSpeed would refuse, as the result could not be deployed."""
    unused = {rule for rule in choices.plan.weights if rule.dialect == "post_init_quant"}
    for layer in layers:
        keyed = [
            r for r in matching_weight_rules(choices.plan, layer) if r.dialect == "post_init_quant"
        ]
        unused -= set(keyed)
        if len(keyed) > 1:
            raise InputError(
                f"{layer.name} matches both {keyed[0].pattern!r} and {keyed[1].pattern!r} of "
                "post_init_quant, which DeepSpeed refuses too. Make one of them longer."
            )
        if (rule := choices.weight_rule(layer)) and rule.dialect != "glob":
            _check_groups(layer, rule)
    if unused and not is_stage:
        log.warning(
            "numscope: these keys of post_init_quant are part of no nn.Linear's or nn.Embedding's "
            "name, so they QUANTIZE NOTHING: %s.",
            list_some(sorted(repr(rule.pattern) for rule in unused)),
        )


def _check_groups(layer: Layer, rule: WeightRule) -> None:
    assert rule.recipe is not None
    weight: Any = layer.module.weight
    size, group = getattr(weight, "ds_shape", weight.shape)[rule.axis], int(rule.recipe.block)
    if size % group:
        raise refusal(
            layer.name,
            f"DeepSpeed needs whole groups, and {group} does not divide {size}",
            "Choose another group_size or group_dim, use a plan's weights, which allow a shorter "
            "last group",
        )


@functools.lru_cache(maxsize=4096)
def multiplies(op: Any) -> bool:
    return op_name(op) in _OPS


def check_op(frame: Frame, choices: SchemeChoices, op: Any, arguments: Sequence[Any]) -> None:
    """Refuse an op that multiplies in a form that has no simulated twin, if the plan rounds it."""
    if frame.layer.is_parametrization:
        return
    operands = [x for x in tensors_in(arguments) if x.is_floating_point()]
    weights = [find_weight(frame, x, may_be_derived=False) for x in operands]
    # Among weights alone, as in LoRA's B @ A, it makes a weight.
    if all(weights):
        return
    for weight in filter(None, weights):
        if choices.touches(weight.layer):
            why = f"its weight goes into {op_name(op).strip('_')}, in a form that is not known"
            raise refusal(weight.layer.name, why, "Write it with F.linear")
    has_activations = not any(weights) and sum(x.dim() > 2 for x in operands) > 1
    if has_activations and choices.rounds_attention(frame.layer):
        why = f"it multiplies two activations with {op_name(op)}"
        raise refusal(frame.layer.name, why, "Write attention with matmul")


def check_operands(weight: Weight, x: Tensor) -> None:
    for tensor in (weight.parameter, x):
        try:
            if tensor is not None and not (tensor is weight.parameter and can_dequantize(tensor)):
                check_tensor(local(tensor))
        except InputError:
            kind = "a nested tensor" if tensor.is_nested else f"a {type(tensor).__name__}"
            where = " on the meta device" if tensor.is_meta else ""
            why = f"an operand is {kind}{where}, whose values the kernels cannot read"
            raise refusal(weight.layer.name, why) from None


def check_activations(
    frame: Frame, choices: SchemeChoices, coverage: Coverage, left: Tensor, right: Tensor
) -> None:
    name = frame.layer.name
    if right.dim() == 2 < left.dim() and right.requires_grad and choices.touches(frame.layer):
        coverage.warn(
            "computed",
            f"{name or 'the model'} multiplies by a computed matrix that is not known as any "
            "module's weight, so that product is NOT SIMULATED. F.linear would be.",
            once=name,
        )


def check_fused_attention(frame: Frame, choices: SchemeChoices, op: Any) -> None:
    if choices.rounds_attention(frame.layer):
        fix = "Use scaled_dot_product_attention on plain tensors (attn_implementation='sdpa')"
        raise refusal(frame.layer.name, f"{op_name(op)} hides its two products", fix)


def check_lone_softmax(frame: Frame, choices: SchemeChoices) -> None:
    if frame.parent and "softmax" in type(frame.layer.module).__name__.lower():
        frame = frame.parent
    if choices.rounds_attention(frame.layer):
        why = "its softmax looks like attention, but no matmul gave its scores"
        raise refusal(frame.layer.name, why, "Write attention with matmul")


def check_finished(frame: Frame, choices: SchemeChoices, coverage: Coverage, args: Any) -> None:
    """Check, as a module returns, that its products were seen and were what they seemed."""
    layer = frame.layer
    if frame.scores and choices.planned(layer.name, Product.QK):
        why = "it multiplies two activations, but no softmax follows, so that is no attention"
        raise refusal(layer.name, why)
    if frame.multiplied or coverage.has_seen(layer.name):
        return
    is_fused_experts = layer.place.component == "routed_expert" and layer.has_matrix
    has_tokens = any(x.numel() for x in tensors_in(args[:1]))
    if (
        layer.is_linear or layer.is_convolution or (is_fused_experts and has_tokens)
    ) and choices.touches(layer):
        why = f"{type(layer.module).__name__} multiplies where torch does not see it"
        raise refusal(layer.name, why)
