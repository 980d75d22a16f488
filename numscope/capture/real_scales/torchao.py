"""Reads the formats of torchao's training layers from their settings."""

import functools
from collections.abc import Callable
from typing import Any

from numscope.capture.real_scales.rounding import Rounding, find_recipe, fp8_recipe
from numscope.formats import PRESETS, Gemm
from numscope.tracing.calls import LayerCall
from numscope.tracing.tensors import local

LIBRARY = "torchao"
# The rounding of a role in a GEMM, or None if that GEMM is left in high precision.
Reader = Callable[[Gemm, str], Rounding | None]

_ELEMENTS = {"e4m3fn": "e4m3"}
# The end of a cast's name in `Float8LinearConfig`, where it is the operand's second GEMM.
_SECOND_CASTS = {
    (Gemm.DGRAD, "weight"): "_for_grad_input",
    (Gemm.WGRAD, "input"): "_for_grad_weight",
    (Gemm.WGRAD, "grad_output"): "_for_grad_weight",
}


def find_reader(call: LayerCall) -> Reader | None:
    """Recognize a layer that torchao has replaced, or one whose weight it has wrapped."""
    module: Any = call.layer.module
    weight: Any = None if call.parameter is None else local(call.parameter)
    kinds = (*type(module).__mro__, type(weight))
    for name in (kind.__name__ for kind in kinds if kind.__module__.startswith("torchao.")):
        match name:
            case "Float8Linear":
                return functools.partial(_float8, module.config)
            case "Float8TrainingWeightWrapperTensor" if call.expert is None:
                config = weight.config._float8_linear_config  # noqa: SLF001
                return functools.partial(_float8, config)
            case "MXFP8Linear":
                return functools.partial(_mxfp8, module)
            case "MXFP8TrainingWeightWrapperTensor":
                return functools.partial(_mxfp8, weight.config)
            case "NVFP4Linear":
                return _nvfp4
            case "Float8TrainingWeightWrapperTensor" | "Float8BlockwiseLinear" | "MXLinear":
                return lambda gemm, role: Rounding(LIBRARY, None)
    return None


def is_quantized(tensor: Any) -> bool:
    """FSDP's all-gather in FP8, and torchao's tensor parallelism, round before the layer does."""
    return type(local(tensor)).__name__ == "Float8TrainingTensor"


def _float8(config: Any, gemm: Gemm, role: str) -> Rounding | None:
    cast = getattr(config, f"cast_config_{role}{_SECOND_CASTS.get((gemm, role), '')}")
    if cast.scaling_type.name == "DISABLED":
        return None
    element = str(cast.target_dtype).removeprefix("torch.float8_")
    element, pow2 = _ELEMENTS.get(element, element), config.round_scales_to_power_of_2
    if cast.scaling_granularity.name == "AXISWISE":
        return Rounding(LIBRARY, find_recipe("fp8_rowwise", element=element, pow2=pow2))
    return Rounding(LIBRARY, fp8_recipe(element, variant="torchao", pow2=pow2))


def _mxfp8(config: Any, gemm: Gemm, role: str) -> Rounding | None:
    if gemm is Gemm.WGRAD and config.wgrad_with_hp:
        return None
    return Rounding(LIBRARY, find_recipe("mxfp8", rule=config.scale_calculation_mode.name))


def _nvfp4(gemm: Gemm, role: str) -> Rounding:
    # It follows TransformerEngine's recipe, with signs of its own for the Hadamard transform.
    return Rounding(LIBRARY, PRESETS["te_nvfp4"].of(gemm).recipe_for(role), exact=False)
