"""Describes layers of other libraries that hide their GEMMs inside an autograd.Function."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from torch.autograd import Function

from numscope.errors import InputError


@dataclass(frozen=True)
class LinearAdapter:
    # How the names of its autograd nodes begin. With none, gradients are taken at its boundary.
    nodes: tuple[str, ...] = ()
    # Which of the node's tensor inputs is the GEMM's input; None if a norm comes between.
    input_index: int | None = 0
    # Whether it multiplies through torch, where a function mode sees the operands.
    visible: bool = False
    # While one of these attributes is set, the node returns a dummy for the weight's gradient.
    fused_wgrad: tuple[str, ...] = ()
    grouped: bool = False

    def find_fused_wgrad(self, module: nn.Module) -> str | None:
        """Return the attribute that hides this module's wgrad now, if any does."""
        values = ((name, getattr(module, name, None)) for name in self.fused_wgrad)
        return next((name for name, v in values if v is not None and v is not False), None)


@dataclass(frozen=True)
class AttentionAdapter:
    """The module takes query, key and value first, laid out as its `qkv_format` says."""

    keywords: tuple[str, str, str]


Adapter = LinearAdapter | AttentionAdapter

MEGATRON = LinearAdapter(
    ("LinearWithGradAccumulation", "LinearWithFrozenWeight"),
    visible=True,
    fused_wgrad=("gradient_accumulation_fusion", "grad_output_buffer"),
)
# DeepSpeed's ZeRO-3 puts this in place of `F.linear`, under any module.
ZERO3 = LinearAdapter(("LinearFunctionForZeroStage3",), visible=True)
_TE, _TE_FUSED = "transformer_engine", ("fuse_wgrad_accumulation",)

# By package and class name, so that no library has to be imported.
_BUILT_IN: dict[tuple[str, str], Adapter] = {
    ("megatron", "ColumnParallelLinear"): MEGATRON,
    ("megatron", "RowParallelLinear"): MEGATRON,
    ("torchao", "Float8Linear"): LinearAdapter(),
    ("torchao", "Float8BlockwiseLinear"): LinearAdapter(),
    ("torchao", "Int8MixedPrecisionTrainingLinear"): LinearAdapter(),
    ("torchao", "MXFP8Linear"): LinearAdapter(),
    ("torchao", "MXLinear"): LinearAdapter(),
    ("torchao", "NVFP4Linear"): LinearAdapter(),
    (_TE, "Linear"): LinearAdapter(("_Linear",), 1, fused_wgrad=_TE_FUSED),
    (_TE, "LayerNormLinear"): LinearAdapter(("_LayerNormLinear",), None, fused_wgrad=_TE_FUSED),
    (_TE, "GroupedLinear"): LinearAdapter(("_GroupedLinear",), fused_wgrad=_TE_FUSED, grouped=True),
    (_TE, "DotProductAttention"): AttentionAdapter(("query_layer", "key_layer", "value_layer")),
}
_registered: dict[type, Adapter] = {}


def register_adapter(
    layer: type[nn.Module],
    function: type[Function] | None = None,
    *,
    input_index: int = 0,
    uses_torch_matmul: bool = False,
    fused_wgrad: Sequence[str] = (),
) -> None:
    """Describe a class of linear layers that multiply inside the autograd.Function `function`.

    The layer must hold `weight`, and take its input first. `input_index` is the input's place among
    the Function's tensor arguments. `uses_torch_matmul` says that torch's own ops do the products.
    While an attribute in `fused_wgrad` is set, the weight's gradient is a dummy.
    """
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)) or layer is nn.Module:
        raise InputError(f"register_adapter takes your subclass of nn.Module, not {layer!r:.80}.")
    if not (function is None or (isinstance(function, type) and issubclass(function, Function))):
        raise InputError(f"function is a subclass of autograd.Function, not {function!r:.80}.")
    if type(input_index) is not int or input_index < 0:
        raise InputError(f"input_index counts tensor arguments from 0. It is not {input_index!r}.")
    if not isinstance(uses_torch_matmul, bool):
        raise InputError(f"uses_torch_matmul is True or False, not {uses_torch_matmul!r}.")
    if not isinstance(fused_wgrad, list | tuple) or set(map(type, fused_wgrad)) - {str}:
        raise InputError(f"fused_wgrad is a list of the layer's attributes, not {fused_wgrad!r}.")
    if function is None and (input_index or uses_torch_matmul or fused_wgrad):
        raise InputError("These options describe an autograd.Function. Pass it as `function`.")
    nodes = (f"{function.__name__}Backward",) if function else ()
    _registered[layer] = LinearAdapter(nodes, input_index, uses_torch_matmul, tuple(fused_wgrad))


def find_adapter(module: nn.Module) -> Adapter | None:
    for kind in type(module).__mro__:
        name = kind.__module__.partition(".")[0], kind.__name__
        if adapter := _registered.get(kind) or _BUILT_IN.get(name):
            return adapter
    return None
