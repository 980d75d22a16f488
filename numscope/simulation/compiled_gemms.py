"""Stands in front of the compiled GEMMs that no torch mode sees: TransformerEngine's and Apex's.

All of TransformerEngine's layers multiply through two functions of its extension. Rounding there
leaves them their own norms, collectives and buffers, and shows capture the unrounded operands.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from numscope.formats import Gemm
from numscope.simulation.calls import SimulatedCall
from numscope.simulation.checks import refusal
from numscope.simulation.gemms import ProductGemms, as_given
from numscope.simulation.kernel_calls import KernelCalls
from numscope.simulation.replacements import as_stored
from numscope.tracing.runtime import SharedPatch, patched
from numscope.tracing.tensors import is_wrapper

# cuBLAS is column-major: `a` is the weight, or in wgrad the input. By whether each is transposed.
_GEMMS = {(True, False): Gemm.FPROP, (False, False): Gemm.DGRAD, (False, True): Gemm.WGRAD}
# By the numbers of TransformerEngine's DType.
_DTYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16}
Kernel = Callable[..., Any]


def _find_call(gemm: Gemm, a: Sequence[Any], b: Sequence[Any]) -> SimulatedCall | None:
    """Return the call that changes this GEMM, if any. It has operands for each expert."""
    for member in KERNELS.members:
        call = member.find(gemm, a[0], b[0])
        if call and (gemm in call.recipes or (call.stored and gemm is not Gemm.WGRAD)):
            if not all(isinstance(x, Tensor) and not is_wrapper(x) for x in (*a, *b)):
                raise _quantized_already(call)
            return call
    return None


def _quantized_already(call: SimulatedCall) -> Exception:
    fix = "Turn its FP8 or FP4 off (te.autocast, or Megatron's --fp8-format and --fp4-format)"
    return refusal(call.key.module, "TransformerEngine quantizes it already", fix)


def _multiply(
    call: SimulatedCall, gemm: Gemm, a: Tensor, b: Tensor, expert: int | None = None
) -> Tensor:
    """Return the product in float32, as the hardware's accumulator holds it."""
    if gemm is not Gemm.WGRAD:
        a = as_stored(call, a, transposed=False)
    rows = b.flatten(0, -2), a.flatten(0, -2)
    if not b.numel():
        # An expert without tokens. It must add no maximum to a history.
        left, right = rows[0].mT if gemm is Gemm.WGRAD else rows[0], rows[1]
        return left.float() @ (right.mT if gemm is Gemm.FPROP else right).float()
    left, right = ProductGemms(call, expert).factors(gemm, *rows)
    if left.is_cuda and left.itemsize == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def _write(out: Tensor, result: Tensor, beta: float) -> Tensor:
    result = result.view(out.shape)
    # With beta 0, `out` may hold anything.
    return out.copy_(result.add_(out, alpha=float(beta)) if beta else result)


def _sum_rows(gradient: Tensor) -> Tensor:
    return gradient.flatten(0, -2).sum(0, dtype=torch.float32)


def _generic_gemm(kernel: Kernel, *args: Any, **options: Any) -> Any:
    a, turn_a, b, turn_b, out, quantizer, out_dtype, bias, _, gelu, gelu_input, is_grad = args[:12]
    gemm, accumulates = _GEMMS[turn_a, turn_b], args[14]
    if not (call := _find_call(gemm, [a], [b])):
        return kernel(*args, **options)
    if quantizer is not None:
        raise _quantized_already(call)
    if options.get("comm_overlap") is not None:
        why = "userbuffers communicate inside its GEMM"
        raise refusal(call.key.module, why, "Turn them off (Megatron's --tp-comm-overlap)")
    with as_given(a.device), torch.no_grad():
        result, bias_grad, before_gelu = _multiply(call, gemm, a, b), None, None
        if out is None:
            shape = result.shape if gemm is Gemm.WGRAD else (*b.shape[:-1], result.shape[-1])
            out = b.new_empty(
                shape, dtype=a.dtype if out_dtype is None else _DTYPES[int(out_dtype)]
            )
        if (alpha := options.get("alpha", 1)) != 1:
            result *= alpha
        if bias is not None and is_grad:
            bias_grad = _sum_rows(b).to(out.dtype)
        elif bias is not None:
            result += bias
        if gelu and is_grad:
            before = gelu_input.reshape(result.shape).float()
            result = torch.ops.aten.gelu_backward(result, before, approximate="tanh")
        elif gelu:
            before_gelu = result.view(out.shape).to(out.dtype).detach()
            result = functional.gelu(result, approximate="tanh")
        beta = options.get("beta")
        _write(out, result, accumulates if beta is None else beta)
    return out, bias_grad, before_gelu, options.get("extra_output")


def _grouped_gemm(kernel: Kernel, *args: Any) -> Any:
    a, turn_a, b, turn_b, outs, _, splits, biases, _, is_one_output, _, is_grad = args[:12]
    gemm, accumulates = _GEMMS[turn_a, turn_b], args[14]
    if not (call := _find_call(gemm, a, b)):
        return kernel(*args)
    with as_given(a[0].device), torch.no_grad():
        for expert, out in enumerate(outs[0].split(list(splits)) if is_one_output else outs):
            result, bias = _multiply(call, gemm, a[expert], b[expert], expert), biases[expert]
            if bias.numel() and is_grad:
                bias.copy_(_sum_rows(b[expert]))
            elif bias.numel():
                result += bias
            _write(out, result, accumulates)
    return biases


def _fused_wgrad(kernel: Kernel, x: Tensor, gradient: Tensor, main_grad: Tensor) -> None:
    """Apex's kernel, with which Megatron's own linear layers add their wgrad to `main_grad`."""
    if not (call := _find_call(Gemm.WGRAD, [x], [gradient])):
        kernel(x, gradient, main_grad)
        return
    with as_given(x.device), torch.no_grad():
        main_grad += _multiply(call, Gemm.WGRAD, x, gradient)


def _delay_wgrad(put: Kernel, store: Any, tensors: Any, wgrad: Kernel) -> None:
    """TransformerEngine may keep a wgrad for `backward_dw`, which runs outside autograd."""
    for member in KERNELS.members:
        wgrad = member.delayed(wgrad)
    put(store, tensors, wgrad)


@contextlib.contextmanager
def _standing_in_front() -> Iterator[None]:
    extension = sys.modules.get("transformer_engine_torch")
    megatron = sys.modules.get("megatron.core.tensor_parallel.layers")
    apex = getattr(megatron, "fused_weight_gradient_mlp_cuda", None)
    replacements: list[tuple[Any, str, Kernel]] = [
        (extension, "generic_gemm", _generic_gemm),
        (extension, "te_general_grouped_gemm", _grouped_gemm),
        (apex, "wgrad_gemm_accum_fp32", _fused_wgrad),
        (apex, "wgrad_gemm_accum_fp16", _fused_wgrad),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            if kernel := getattr(owner, name, None):
                stack.enter_context(patched(owner, name, functools.partial(replacement, kernel)))
        common = sys.modules.get("transformer_engine.pytorch.module._common")
        if store := getattr(common, "WeightGradStore", None):
            put = store.put
            stack.enter_context(patched(store, "put", lambda *args: _delay_wgrad(put, *args)))
        yield


KERNELS = SharedPatch[KernelCalls](_standing_in_front)
