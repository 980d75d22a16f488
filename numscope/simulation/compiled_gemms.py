"""Takes the place of the compiled GEMMs that no torch mode sees: TransformerEngine's and Apex's.

Their layers keep their own norms, collectives and buffers. Only the product and what its kernel
does besides (a bias, a GELU, adding to `main_grad`) are done here.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from numscope.config.plan import Product
from numscope.formats import Gemm
from numscope.kernels.gemm import multiply_in_float32
from numscope.simulation.calls import CallKey, SimulatedCall
from numscope.simulation.checks import refusal
from numscope.simulation.gemms import ProductGemms, as_given
from numscope.simulation.mode import Issue
from numscope.simulation.replacements import as_stored
from numscope.simulation.replays import SimulatorThread
from numscope.tracing.runtime import SharedPatch, patched
from numscope.tracing.stack import Frame, ModuleStack
from numscope.tracing.te import gemms
from numscope.tracing.te.gemms import TeGemm
from numscope.tracing.te.notes import is_quantized
from numscope.tracing.te.weights import expert_matrices


def round_te_gemms(stack: ModuleStack, frame: Frame, issue: Issue) -> None:
    """Round the GEMMs of a module that is being entered, forward and backward."""
    calls: dict[int, SimulatedCall] = {}

    def handle(gemm: TeGemm, proceed: Callable[[TeGemm], Any]) -> Any:
        if gemm.position not in calls:
            layer, name, _, expert = gemm.weights[0]
            key = CallKey(layer.name, Product.LINEAR, name if expert is None else "weight")
            x: Any = gemm.b[0] if isinstance(gemm.b, list | tuple) else gemm.b
            x = x.rowwise_data if hasattr(x, "num_tensors") else x
            dtype = torch.float32 if _is_quantized(gemm.b) else x.dtype
            calls[gemm.position] = issue(layer, key, dtype)
            calls[gemm.position].by_te = frame.multiplied = True
        call = calls[gemm.position]
        if not _changes(call, gemm.kind):
            return proceed(gemm)
        check_te_gemm(gemm)
        with as_given(gemm.weights[0].parameter.device), torch.no_grad():
            return _REPLACEMENTS[gemm.function](call, gemm)

    gemms.follow(stack, frame, handle)


def check_te_gemm(gemm: TeGemm) -> None:
    """Refuse a GEMM that cannot be rounded."""
    name = gemm.weights[0].layer.name
    if _is_quantized([gemm.a, gemm.b]):
        fix = "Turn that off (te.autocast; Megatron's --fp8-format or --fp4-format)"
        raise refusal(name, "TransformerEngine quantizes it already", fix)
    if gemm.options.get("ub") is not None:
        why = "userbuffers communicate inside its GEMM"
        raise refusal(name, why, "Turn them off (Megatron's --tp-comm-overlap)")


def _changes(call: SimulatedCall, gemm: Gemm) -> bool:
    return gemm in call.recipes or (call.stored is not None and gemm is not Gemm.WGRAD)


def _is_quantized(operand: Any) -> bool:
    if isinstance(operand, list | tuple):
        return any(map(_is_quantized, operand))
    if hasattr(operand, "num_tensors"):
        return operand.quantizer is not None
    return is_quantized(operand)


def _multiply(
    call: SimulatedCall, gemm: Gemm, a: Tensor, b: Tensor, expert: int | None = None
) -> Tensor:
    """Return the product in float32, as the hardware's accumulator holds it. See `TeGemm`."""
    a = a.flatten(0, -2) if gemm is Gemm.WGRAD else as_stored(call, a, transposed=False)
    b = b.flatten(0, -2)
    if not b.numel():
        # An expert without tokens adds no maximum to a history.
        rows = b.shape[1] if gemm is Gemm.WGRAD else 0
        return b.new_zeros(rows, a.shape[gemm is not Gemm.FPROP], dtype=torch.float32)
    return multiply_in_float32(*ProductGemms(call, expert).factors(gemm, b, a))


def _write(out: Tensor, result: Tensor, options: dict[str, Any]) -> None:
    result = result.view(out.shape)
    if options.get("accumulate"):
        result.add_(out, alpha=1 if options.get("beta") is None else options["beta"])
    out.copy_(result)


def _bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.flatten(0, -2).sum(0, dtype=torch.float32).to(dtype)


def _single(call: SimulatedCall, gemm: TeGemm) -> Any:
    options, b = gemm.options, gemm.b
    result, out, bias = (
        _multiply(call, gemm.kind, gemm.a, b),
        options.get("out"),
        options.get("bias"),
    )
    bias_gradient = before_gelu = None
    if out is None:
        shape = result.shape if gemm.kind is Gemm.WGRAD else (*b.shape[:-1], result.shape[-1])
        out = b.new_empty(shape, dtype=options.get("out_dtype") or gemm.a.dtype)
    if (alpha := options.get("alpha")) not in (None, 1):
        result *= alpha
    if bias is not None and options.get("grad"):
        bias_gradient = _bias_gradient(b, out.dtype)
    elif bias is not None:
        result += bias
    if options.get("gelu") and options.get("grad"):
        before = options["gelu_in"].reshape(result.shape).float()
        result = torch.ops.aten.gelu_backward(result, before, approximate="tanh")
    elif options.get("gelu"):
        before_gelu = torch.empty_like(out).copy_(result.view(out.shape))
        result = functional.gelu(result, approximate="tanh")
    _write(out, result, options)
    if (quantizer := options.get("quantization_params")) is not None:
        out = quantizer(out)
    return out, bias_gradient, before_gelu, options.get("extra_output")


def _grouped(call: SimulatedCall, gemm: TeGemm) -> Any:
    options, outs = gemm.options, gemm.options["out"]
    if options.get("single_output"):
        outs = outs[0].split(list(options["m_splits"]))
    biases: list[Any] = list(options["bias"]) if options.get("use_bias") else [None] * len(outs)
    for index, (weight, a, b, out) in enumerate(
        zip(gemm.weights, gemm.a, gemm.b, outs, strict=True)
    ):
        result = _multiply(call, gemm.kind, a, b, weight.expert)
        if options.get("use_bias") and options.get("grad"):
            biases[index] = _bias_gradient(b, out.dtype)
        elif options.get("use_bias"):
            result += biases[index]
        _write(out, result, options)
    return options["out"], biases, None


def _grouped_on_device(call: SimulatedCall, gemm: TeGemm) -> Any:
    """The operands are GroupedTensors, whose sizes cost a wait for the device."""
    options, sizes = gemm.options, gemm.b.first_dims.tolist()

    def split(operand: Any, has_tokens: bool) -> list[Tensor]:
        if isinstance(operand, list) or not has_tokens:
            return operand if isinstance(operand, list) else expert_matrices(operand)
        return gemms.split_tokens(operand, sizes)

    is_wgrad, bias, scale = gemm.kind is Gemm.WGRAD, options.get("bias"), options.get("bias_scale")
    operands = split(gemm.a, is_wgrad), split(gemm.b, True), split(options["out"], not is_wgrad)
    for index, (weight, a, b, out) in enumerate(zip(gemm.weights, *operands, strict=True)):
        result = _multiply(call, gemm.kind, a, b, weight.expert)
        if bias is not None:
            own, start = bias.rowwise_data.view(len(sizes), -1)[index], sum(sizes[:index])
            result += own if scale is None else scale.view(-1, 1)[start : start + len(b)] * own
        _write(out, result, options)
    return options["out"]


_REPLACEMENTS = {
    "general_gemm": _single,
    "general_grouped_gemm": _grouped,
    "general_grouped_gemm_for_grouped_tensor": _grouped_on_device,
}


def _fused_wgrad(kernel: Callable[..., None], x: Tensor, gradient: Tensor, total: Tensor) -> None:
    """Apex's kernel, with which Megatron's own linear layers add their wgrad to `main_grad`."""
    for thread in FUSED_WGRAD.members:
        backward = thread.replay and thread.replay.custom_backward
        if backward and _changes(call := backward.take(Gemm.WGRAD), Gemm.WGRAD):
            with as_given(x.device), torch.no_grad():
                total += _multiply(call, Gemm.WGRAD, x, gradient)
            return
    kernel(x, gradient, total)


@contextlib.contextmanager
def _replacing_apex() -> Iterator[None]:
    megatron = sys.modules.get("megatron.core.tensor_parallel.layers")
    apex = getattr(megatron, "fused_weight_gradient_mlp_cuda", None)
    with contextlib.ExitStack() as undo:
        for name in ("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16") if apex else ():
            replacement = functools.partial(_fused_wgrad, getattr(apex, name))
            undo.enter_context(patched(apex, name, replacement))
        yield


FUSED_WGRAD = SharedPatch[SimulatorThread](_replacing_apex)
