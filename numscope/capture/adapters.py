"""Layers of other libraries whose work hides inside an autograd.Function, as data."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class FusedLinear:
    # The start of the names of its autograd nodes. With none, gradients are taken at its boundary.
    nodes: tuple[str, ...]
    # Which of the node's tensor inputs is the GEMM's; None if a norm comes between.
    input_index: int | None
    # Whether it multiplies through torch, where the taps see the operands themselves.
    visible: bool
    # When this attribute is set, the node returns a dummy for the weight's gradient.
    fused_wgrad: tuple[str, ...]
    grouped: bool = False


@dataclass(frozen=True)
class FusedAttention:
    """It takes query, key and value first, laid out as its `qkv_format` says."""

    keywords: tuple[str, str, str]


MEGATRON = FusedLinear(
    ("LinearWithGradAccumulation", "LinearWithFrozenWeight"),
    input_index=0,
    visible=True,
    fused_wgrad=("gradient_accumulation_fusion", "grad_output_buffer"),
)
# DeepSpeed's ZeRO-3 puts this in place of `F.linear`, under any module.
ZERO3 = FusedLinear(("LinearFunctionForZeroStage3",), input_index=0, visible=True, fused_wgrad=())
# A plain linear layer in all but how it multiplies.
OPAQUE = FusedLinear((), input_index=0, visible=False, fused_wgrad=())
_TE_FUSED = ("fuse_wgrad_accumulation",)

_ADAPTERS: dict[tuple[str, str], FusedLinear | FusedAttention] = {
    ("megatron", "ColumnParallelLinear"): MEGATRON,
    ("megatron", "RowParallelLinear"): MEGATRON,
    ("torchao", "Float8Linear"): OPAQUE,
    ("torchao", "Float8BlockwiseLinear"): OPAQUE,
    ("torchao", "Int8MixedPrecisionTrainingLinear"): OPAQUE,
    ("torchao", "MXFP8Linear"): OPAQUE,
    ("torchao", "MXLinear"): OPAQUE,
    ("torchao", "NVFP4Linear"): OPAQUE,
    ("transformer_engine", "Linear"): FusedLinear(("_Linear",), 1, False, _TE_FUSED),
    ("transformer_engine", "LayerNormLinear"): FusedLinear(
        ("_LayerNormLinear",), None, False, _TE_FUSED
    ),
    ("transformer_engine", "GroupedLinear"): FusedLinear(
        ("_GroupedLinear",), 0, False, _TE_FUSED, grouped=True
    ),
    ("transformer_engine", "DotProductAttention"): FusedAttention(
        ("query_layer", "key_layer", "value_layer")
    ),
}


def adapter_for(module: nn.Module) -> FusedLinear | FusedAttention | None:
    keys = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(module).__mro__)
    return next((_ADAPTERS[key] for key in keys if key in _ADAPTERS), None)
