"""Stands in for `transformer_engine_torch`, TransformerEngine's compiled part, with torch ops.

It has the GEMMs, the norms, a few activations, per-tensor FP8 and MXFP8. Any other kernel raises
when it is called. See `te_on_cpu`.
"""

import enum
import functools

import torch
from torch.nn import functional


class DType(enum.IntEnum):
    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


_TORCH_DTYPES = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}
_MX_BLOCK = 32

FP8FwdTensors = enum.IntEnum(
    "FP8FwdTensors",
    [f"GEMM{gemm}_{role}" for gemm in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")],
    start=0,
)
FP8BwdTensors = enum.IntEnum(
    "FP8BwdTensors",
    [f"GRAD_{role}{gemm}" for gemm in (1, 2, 3) for role in ("OUTPUT", "INPUT")],
    start=0,
)
NVTERoutingMapFormat = enum.IntEnum("NVTERoutingMapFormat", ["BYTEMAP", "BITMAP_U8"], start=0)


class _Missing(type):
    """A class or kernel that is not emulated. It can be named and derived from, but not called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return __getattr__(f"{cls.__name__}.{name}")

    def __call__(cls, *args, **options):
        raise NotImplementedError(f"tests/te_extension.py does not emulate {cls.__name__}.")


@functools.cache
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Missing(name, (), {})


def get_cudnn_version():
    return 91000


def get_cublasLt_version():
    return 130000


def get_num_cublas_streams():
    return 1


def _kernel(function):
    """Like a compiled kernel, it is seen neither by autograd nor by torch function modes."""

    @functools.wraps(function)
    def hidden(*args, **options):
        with torch._C.DisableTorchFunction(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*args, **options)

    return hidden


# Quantization


def _is_mx(quantizer):
    kind = type(quantizer).__name__
    if kind not in ("MXFP8Quantizer", "Float8Quantizer", "Float8CurrentScalingQuantizer"):
        raise NotImplementedError(f"tests/te_extension.py does not emulate {kind}.")
    return kind == "MXFP8Quantizer"


def _to_fp8(scaled, dtype):
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype).view(torch.uint8)


def _to_mxfp8(values, dtype, axis):
    """The bytes and the E8M0 scales, for blocks along an axis of the values as a matrix."""
    blocks = values.flatten(0, -2).unflatten(axis, (-1, _MX_BLOCK))
    amax = blocks.abs().amax(axis + 1, keepdim=True)
    exponents = (amax / torch.finfo(dtype).max).log2().ceil().clamp(-127, 127)
    data = _to_fp8(blocks / exponents.exp2(), dtype).reshape(values.shape)
    return data, (exponents + 127).squeeze(axis + 1).to(torch.uint8)


def _values(tensor, columnwise=False):
    """Any tensor in float32. An MXFP8 one has a copy for each axis that a GEMM may sum over."""
    if not hasattr(tensor, "_fp8_dtype"):
        return tensor.float()
    dtype = _TORCH_DTYPES[int(tensor._fp8_dtype)]
    if hasattr(tensor, "_scale_inv"):
        return tensor._data.view(dtype).float() * tensor._scale_inv
    if columnwise:
        data, scales, axis = tensor._columnwise_data, tensor._columnwise_scale_inv, 0
    else:
        data, scales, axis = tensor._rowwise_data, tensor._rowwise_scale_inv, 1
    matrix = data.view(dtype).float().flatten(0, -2)
    scales = (scales.float() - 127).exp2().repeat_interleave(_MX_BLOCK, axis)
    return (matrix * scales[: matrix.shape[0], : matrix.shape[1]]).reshape(data.shape)


@_kernel
def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    from transformer_engine.pytorch import Float8Tensor, MXFP8Tensor

    def zeros(shape):
        return torch.zeros(shape, dtype=torch.uint8)

    common = {"shape": shape, "dtype": dtype, "device": device, "requires_grad": False}
    common |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if not _is_mx(quantizer):
        return Float8Tensor(data=zeros(shape), fp8_scale_inv=torch.ones(1), **common)
    for usage in ("rowwise", "columnwise"):
        used = getattr(quantizer, f"{usage}_usage")
        scale_shape = quantizer.get_scale_shape(shape, columnwise=usage == "columnwise")
        common[f"{usage}_data"] = zeros(shape) if used else None
        common[f"{usage}_scale_inv"] = zeros(scale_shape) if used else None
    return MXFP8Tensor(with_gemm_swizzled_scales=False, **common)


@_kernel
def quantize(source, quantizer, out=None, noop=None):
    if quantizer is None:
        return source
    if out is None:
        shape = list(source.shape)
        out = create_empty_quantized_tensor(quantizer, shape, source.dtype, source.device, False)
    values, dtype = _values(source), _TORCH_DTYPES[int(quantizer.dtype)]
    if _is_mx(quantizer):
        for axis, usage in enumerate(("columnwise", "rowwise")):
            if getattr(out, f"_{usage}_data") is not None:
                data, scales = _to_mxfp8(values, dtype, axis)
                getattr(out, f"_{usage}_data").copy_(data)
                getattr(out, f"_{usage}_scale_inv")[: len(scales), : scales.shape[1]] = scales
        return out
    amax = values.abs().max() if values.numel() else torch.zeros(())
    if type(quantizer).__name__ == "Float8Quantizer":
        scale = quantizer.scale
        quantizer.amax.clamp_(min=amax)
    else:
        scale = torch.finfo(dtype).max / amax if amax else torch.ones(())
    out._data.copy_(_to_fp8(values * scale, dtype))
    out._scale_inv.copy_(1 / scale)
    return out


@_kernel
def dequantize(tensor, dtype):
    columnwise = getattr(tensor, "_rowwise_data", ...) is None
    return _values(tensor, columnwise).to(_TORCH_DTYPES[int(dtype)])


@_kernel
def split_quantize(tensor, splits, quantizers, *_, **__):
    return list(map(quantize, tensor.split(list(splits)), quantizers))


@_kernel
def bgrad_quantize(grad, quantizer):
    return grad.flatten(0, -2).sum(0), quantize(grad, quantizer)


@_kernel
def fused_amax_and_scale_update_after_reduction(amaxes, histories, scales, algo, dtype, margin):
    largest = torch.finfo(_TORCH_DTYPES[int(dtype)]).max
    sizes = [history.shape[1] for history in histories]
    for latest, history, scale in zip(amaxes.split(sizes), histories, scales, strict=True):
        history[0] = latest
        amax = history.amax(0) if algo == "max" else latest
        scale.copy_(torch.where(amax > 0, largest / amax / 2**margin, scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0


# GEMMs


@_kernel
def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, *rest, **more):
    """cuBLAS is column-major, so this is `b @ a` in torch's terms."""
    _bias_dtype, gelu, gelu_input, is_grad, _workspace, _workspace_size, accumulate = rest[:7]
    right = _values(a, columnwise=not transpose_a).flatten(0, -2)
    left = _values(b, columnwise=transpose_b)
    result = (left.flatten(0, -2).T if transpose_b else left) @ (right.T if transpose_a else right)
    result, bias_grad = result * more.get("alpha", 1), None
    if bias is not None and bias.numel():
        if is_grad:
            bias_grad = left.flatten(0, -2).sum(0).to(bias.dtype)
        else:
            result += bias
    if out is None:
        result = result.to(a.dtype if dtype is None else _TORCH_DTYPES[int(dtype)])
        if gelu and is_grad:
            result = dgelu(result, gelu_input.reshape(result.shape), None)
        elif gelu:
            result, gelu_input = _gelu(result), result
        return quantize(result.clone(), quantizer), bias_grad, gelu_input, None
    out.copy_(result.reshape(out.shape) + (out if accumulate else 0))
    return out, bias_grad, None, None


@_kernel
def te_general_grouped_gemm(a, transpose_a, b, transpose_b, out, dtype, splits, biases, *rest):
    bias_dtype, single_output, _gelu_input, is_grad, _workspaces, _size, accumulate = rest[:7]
    outs = out[0].split(list(splits)) if single_output else out
    options = (bias_dtype, False, None, is_grad, None, 0, accumulate)
    for one_a, one_b, one_out, bias in zip(a, b, outs, biases, strict=True):
        operands = (one_a, transpose_a, one_b, transpose_b)
        bias_grad = generic_gemm(*operands, one_out, None, dtype, bias, *options)[1]
        if bias_grad is not None:
            bias.copy_(bias_grad)
    return biases


def splits_to_offsets(sizes, width):
    return functional.pad(sizes.cumsum(0), (1, 0)) * width


def get_grouped_gemm_setup_workspace_size(count):
    return 1


@_kernel
def te_general_grouped_gemm_for_grouped_tensor(a, transpose_a, b, transpose_b, out, bias, *rest):
    """The GEMM whose sizes stay on the device. It is emulated for 16-bit operands without bias."""
    assert bias is None, "Its bias is not emulated."
    a, b, out = (
        x if isinstance(x, list) else x.copy().split_into_quantized_tensors() for x in (a, b, out)
    )
    options = (None, False, None, False, None, 0, bool(rest[2][0]))
    for one_a, one_b, one_out in zip(a, b, out, strict=True):
        generic_gemm(one_a, transpose_a, one_b, transpose_b, one_out, None, None, None, *options)


te_general_grouped_gemm_for_discrete_in = te_general_grouped_gemm_for_grouped_tensor
te_general_grouped_gemm_for_discrete_out = te_general_grouped_gemm_for_grouped_tensor


# Norms


@_kernel
def layernorm_fwd(x, weight, bias, eps, _out, quantizer, dtype, _sm_margin, zero_centered):
    mean = x.float().mean(-1)
    rsigma = (x.float().var(-1, correction=0) + eps).rsqrt()
    y = (x - mean[..., None]) * rsigma[..., None] * (weight.float() + zero_centered) + bias
    return quantize(y.to(_TORCH_DTYPES[int(dtype)]), quantizer), mean, rsigma


@_kernel
def rmsnorm_fwd(x, weight, eps, _out, quantizer, dtype, _sm_margin, zero_centered):
    rsigma = (x.float().square().mean(-1) + eps).rsqrt()
    y = x * rsigma[..., None] * (weight.float() + zero_centered)
    return quantize(y.to(_TORCH_DTYPES[int(dtype)]), quantizer), None, rsigma


def _norm_gradients(grad, centered, rsigma, weight, zero_centered):
    """The gradients of the centred input and of the weight."""
    grad, rsigma = grad.reshape(centered.shape).float(), rsigma[..., None]
    normed, scaled = centered * rsigma, grad * (weight.float() + zero_centered)
    grad_centered = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rsigma
    return grad_centered, (grad * normed).flatten(0, -2).sum(0).to(weight.dtype)


@_kernel
def layernorm_bwd(grad, x, mean, rsigma, weight, _sm_margin, zero_centered):
    grad_x, grad_weight = _norm_gradients(grad, x - mean[..., None], rsigma, weight, zero_centered)
    grad_bias = grad.flatten(0, -2).sum(0).to(weight.dtype)
    return (grad_x - grad_x.mean(-1, keepdim=True)).to(x.dtype), grad_weight, grad_bias


@_kernel
def rmsnorm_bwd(grad, x, rsigma, weight, _sm_margin, zero_centered):
    grad_x, grad_weight = _norm_gradients(grad, x, rsigma, weight, zero_centered)
    return grad_x.to(x.dtype), grad_weight


# Activations


def _activation(function):
    """Its forward and its backward kernel."""

    def forward(x, quantizer):
        return quantize(function(x), quantizer)

    def backward(grad, x, quantizer):
        with torch.enable_grad():
            y = function(x := x.detach().requires_grad_())
        return quantize(torch.autograd.grad(y, x, grad.reshape(y.shape))[0], quantizer)

    return _kernel(forward), _kernel(backward)


relu, drelu = _activation(functional.relu)
_gelu = functools.partial(functional.gelu, approximate="tanh")
gelu, dgelu = _activation(_gelu)
swiglu, dswiglu = _activation(lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1])


@_kernel
def dbias_dgelu(grad, x, quantizer):
    return bgrad_quantize(dgelu(grad, x, None), quantizer)


# Softmax


@_kernel
def scaled_masked_softmax_forward(scores, mask, scale):
    return (scores.float() * scale).masked_fill(mask, -torch.inf).softmax(-1).to(scores.dtype)


@_kernel
def scaled_masked_softmax_backward(grad, probs, scale):
    weighted = grad.float() * probs
    return (scale * (weighted - probs * weighted.sum(-1, keepdim=True))).to(grad.dtype)


# Packed sequences


@_kernel
def convert_thd_to_bshd(packed, edges, count, length):
    padded = packed.new_zeros(count, length, *packed.shape[1:])
    for row, sequence in zip(padded, packed.split(edges.diff().tolist()), strict=True):
        row[: len(sequence)] = sequence
    return padded


@_kernel
def convert_bshd_to_thd(padded, edges, tokens):
    return torch.cat([row[:size] for row, size in zip(padded, edges.diff(), strict=True)])
