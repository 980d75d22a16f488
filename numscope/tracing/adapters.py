"""Describes layers of other libraries that hide their GEMMs inside an autograd.Function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn
from torch.autograd import Function

from numscope.errors import InputError
from numscope.tracing import torch_private


@dataclass(frozen=True)
class LinearAdapter:
    # How the names of its autograd nodes begin. With none, gradients are taken at its boundary.
    nodes: tuple[str, ...] = ()
    # Which of the node's tensor inputs is the GEMM's input.
    input_index: int = 0
    # Whether it multiplies through torch, where a function mode sees the operands.
    visible: bool = False
    # While one of these attributes is set, the node returns a dummy for the weight's gradient.
    fused_wgrad: tuple[str, ...] = ()
    # Whether TransformerEngine runs its GEMMs, which `te.gemms` can then follow.
    te: bool = False
    # The weight of each GEMM, in order. A `grouped` layer has one for each expert instead.
    weights: tuple[str, ...] = ("weight",)
    grouped: bool = False
    # Whether it is one of `te.ops`, which a sequence around it runs without calling it.
    op: bool = False

    def find_fused_wgrad(self, module: nn.Module) -> str | None:
        """Return the attribute that hides this module's wgrad now, if any does."""
        values = ((name, getattr(module, name, None)) for name in self.fused_wgrad)
        return next((name for name, v in values if v is not None and v is not False), None)


@dataclass(frozen=True)
class AttentionAdapter:
    """The module takes query, key and value first, laid out as its `qkv_format` says."""


@dataclass(frozen=True)
class FuserAdapter:
    """The module runs the GEMMs of its children through TransformerEngine, without calling them."""

    # If true it runs those that are ops, and calls the others.
    only_ops: bool = True

    def find_fused(self, module: nn.Module) -> list[nn.Module]:
        children = torch_private.own_children(module).values()
        return [child for child in children if not self.only_ops or hasattr(child, "is_fused_op")]


Adapter = LinearAdapter | AttentionAdapter | FuserAdapter

MEGATRON = LinearAdapter(
    ("LinearWithGradAccumulation", "LinearWithFrozenWeight"),
    visible=True,
    fused_wgrad=("gradient_accumulation_fusion", "grad_output_buffer"),
)
# These stand in for `F.linear` under any module: DeepSpeed's ZeRO-3, and QLoRA in torchao and in
# bitsandbytes.
ZERO3 = LinearAdapter(("LinearFunctionForZeroStage3", "LinearNF4", "MatMul4Bit"), visible=True)
_TE, _TE_OPS = "transformer_engine", "transformer_engine.pytorch.ops"
_TE_MODULE = LinearAdapter(te=True, fused_wgrad=("fuse_wgrad_accumulation",))
_TE_OP = LinearAdapter(te=True, op=True)

# By package and class name, so that no library has to be imported.
_BUILT_IN: dict[tuple[str, str], Adapter] = {
    ("megatron", "ColumnParallelLinear"): MEGATRON,
    ("megatron", "RowParallelLinear"): MEGATRON,
    # In float64, or without TransformerEngine, it multiplies through torch.
    ("megatron", "Router"): LinearAdapter(("RouterGatingLinearFunction",), visible=True, te=True),
    ("megatron", "TEFusedMLP"): FuserAdapter(only_ops=False),
    ("torchao", "Float8Linear"): LinearAdapter(),
    ("torchao", "Float8BlockwiseLinear"): LinearAdapter(),
    ("torchao", "Int8MixedPrecisionTrainingLinear"): LinearAdapter(),
    ("torchao", "MXFP8Linear"): LinearAdapter(),
    ("torchao", "MXLinear"): LinearAdapter(),
    ("torchao", "NVFP4Linear"): LinearAdapter(),
    (_TE, "Linear"): _TE_MODULE,
    (_TE, "LayerNormLinear"): _TE_MODULE,
    (_TE, "LayerNormMLP"): replace(_TE_MODULE, weights=("fc1_weight", "fc2_weight")),
    (_TE, "GroupedLinear"): replace(_TE_MODULE, grouped=True),
    (_TE_OPS, "Linear"): _TE_OP,
    (_TE_OPS, "BasicLinear"): _TE_OP,
    (_TE_OPS, "GroupedLinear"): replace(_TE_OP, grouped=True),
    (_TE_OPS, "Sequential"): FuserAdapter(),
    (_TE, "DotProductAttention"): AttentionAdapter(),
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
        is_op = kind.__module__.startswith(_TE_OPS)
        package = _TE_OPS if is_op else kind.__module__.partition(".")[0]
        if adapter := _registered.get(kind) or _BUILT_IN.get((package, kind.__name__)):
            return adapter
    return None
