"""What can be told of a plan and a model before the first pass."""

import logging
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from numscope.capture.adapters import FusedAttention, FusedLinear
from numscope.capture.layers import Layer, Layers, no_match
from numscope.config.plan import PRODUCT_NAMES, Product, WeightRule
from numscope.errors import InputError
from numscope.formats import Gemm
from numscope.simulation.choices import Choices, has_weight, weight_rules_of

log = logging.getLogger("numscope")

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)  # type: ignore[assignment]


def refusal(name: str, why: str, fix: str = "") -> InputError:
    leave = f"leave it out with exclude=[{name!r}]."
    return InputError(
        f"Cannot simulate {name or 'the model itself'}: {why}. "
        + (f"{fix}, or {leave}" if fix else leave[0].upper() + leave[1:])
    )


def some_of(names: Iterable[str]) -> str:
    found = [name or "the model itself" for name in names]
    return ", ".join(found[:5]) + (f" and {len(found) - 5:,} more" if len(found) > 5 else "")


def check_model(
    chunks: Sequence[nn.Module], layers: Layers, choices: Choices, is_stage: bool
) -> None:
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
        if isinstance(layer.module, _CONVOLUTIONS) and choices.touches(layer)
    ]
    if convolutions:
        log.warning(
            "numscope: convolutions are NOT SIMULATED: %s. Exclude them to silence this.",
            some_of(convolutions),
        )
    if any(layer.holds_compiled for layer in layers):
        log.warning("numscope: compiled code runs eagerly until the simulation is removed.")


def _check_layer(layer: Layer, choices: Choices) -> None:
    name, adapter, kind = layer.name, layer.adapter, type(layer.module).__name__
    attends = choices.planned(name, Product.QK, Product.PV)
    if isinstance(layer.module, torch.jit.ScriptModule) and (
        attends or (has_weight(layer) and choices.touches(layer))
    ):
        raise refusal(name, "TorchScript hides its products", "Pass the eager module")
    if isinstance(adapter, FusedAttention) and attends:
        raise refusal(name, f"{kind} is a fused kernel", "Use the library's unfused attention")
    if isinstance(adapter, FusedLinear) and choices.touches(layer):
        if not adapter.visible:
            raise refusal(name, f"{kind} is a fused kernel", "Build the model of plain layers")
        fused = [key for key in adapter.fused_wgrad if _is_set(getattr(layer.module, key, None))]
        if fused and Gemm.WGRAD in choices.planned(name, Product.LINEAR):
            raise refusal(name, f"{fused[0]} hides its wgrad", "Turn that off, set wgrad to none")


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def check_patterns(layers: Layers, choices: Choices, is_stage: bool) -> None:
    """`is_stage`: other ranks have the rest of the model, so a pattern may match nothing here."""
    plan, linear = choices.plan, PRODUCT_NAMES["linear"]
    patterns = [("layers", r.pattern, (r.products or plan.products) != linear) for r in plan.layers]
    patterns += [("exclude", pattern, choices.has_attention) for pattern in plan.exclude]
    patterns += [("weights", r.pattern, False) for r in plan.weights if r.dialect == "glob"]
    for key, pattern, may_attend in patterns:
        matched = [layer for layer in layers if fnmatchcase(layer.name, pattern)]
        if not matched and not is_stage:
            raise InputError(no_match(key, pattern, [layer.name for layer in layers]))
        if matched and not any(_may_be_meant(x, key, may_attend) for x in matched):
            attention = " For attention's two products, set products to both."
            raise InputError(
                f"The {key} pattern {pattern!r} matches no module with a weight to multiply by, "
                f"only {type(matched[0].module).__name__}."
                + (f" For what that holds, use '{pattern}.*'." if matched[0].children else "")
                + (attention if key == "layers" and not may_attend else "")
            )
    _check_deepspeed(layers, choices, is_stage)


def _may_be_meant(layer: Layer, key: str, may_attend: bool) -> bool:
    if key == "exclude" and isinstance(layer.module, _CONVOLUTIONS):
        return True
    if may_attend and not isinstance(layer.module, _CONTAINERS + _CONVOLUTIONS):
        return True
    return layer.has_matrix if key == "layers" else has_weight(layer)


def _check_deepspeed(layers: Layers, choices: Choices, is_stage: bool) -> None:
    """What DeepSpeed would refuse is refused, as its result could not be deployed."""
    unused = {rule for rule in choices.plan.weights if rule.dialect == "post_init_quant"}
    for layer in layers:
        keyed = [r for r in weight_rules_of(choices.plan, layer) if r.dialect == "post_init_quant"]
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
            some_of(sorted(repr(rule.pattern) for rule in unused)),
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
