"""The kernels of `Float8BlockScaling`. Other quantizers go on to those of `te_extension`."""

import torch as _torch

from tests import te_extension as _tex

_BLOCK = 128
_create, _quantize, _other_values = _tex.create_empty_quantized_tensor, _tex.quantize, _tex._values


def _is_block(quantizer):
    return type(quantizer).__name__ == "Float8BlockQuantizer"


def _spread(scales, shape, square):
    """Each value's scale. The stored ones are padded, and those of vectors are transposed."""
    by_row = scales.repeat_interleave(_BLOCK, 0) if square else scales.T
    return by_row.repeat_interleave(_BLOCK, 1)[: shape[0], : shape[1]]


def _scales(matrix, dtype, quantizer, source_dtype):
    """The factors from value to element for blocks along the rows, laid out as they are stored."""
    height = _BLOCK if quantizer.block_scaling_dim == 2 else 1
    padding = (0, -matrix.shape[1] % _BLOCK, 0, -len(matrix) % height)
    tiles = _torch.nn.functional.pad(matrix.abs().nan_to_num(0, _torch.inf), padding)
    amax = tiles.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, height)).amax((1, 3))
    amax = amax.clamp(min=quantizer.amax_epsilon)
    scales = _torch.full_like(amax, _torch.finfo(dtype).max) / amax
    scales = scales.where(scales.isfinite(), _torch.finfo(source_dtype).max)
    if quantizer.force_pow_2_scales:
        scales = (scales.view(_torch.int32) >> 23 << 23).view(_torch.float32)
    scales = scales.where((amax > 0) & amax.isfinite(), 1.0)
    return scales if height > 1 else scales.T


def _values(tensor, columnwise=False):
    if not hasattr(tensor, "_is_2D_scaled"):
        return _other_values(tensor, columnwise)
    usage = "columnwise" if columnwise else "rowwise"
    data, scales = (getattr(tensor, f"_{usage}_{part}") for part in ("data", "scale_inv"))
    elements = data.view(_tex._TORCH_DTYPES[int(tensor._fp8_dtype)]).float()
    # The columnwise copy is stored transposed.
    matrix = elements.flatten(1) if columnwise else elements.flatten(0, -2)
    values = (matrix * _spread(scales, matrix.shape, tensor._is_2D_scaled)).reshape(data.shape)
    return values.movedim(0, -1) if columnwise else values


_tex._values = _values


@_tex._kernel
def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    if not _is_block(quantizer):
        return _create(quantizer, shape, dtype, device, pin_memory)
    from transformer_engine.pytorch import Float8BlockwiseQTensor

    fields = {"shape": shape, "dtype": dtype, "device": device, "requires_grad": False}
    fields |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    for usage, size in (("rowwise", shape), ("columnwise", quantizer.get_columnwise_shape(shape))):
        used = getattr(quantizer, f"{usage}_usage")
        scale_shape = quantizer.get_scale_shape(shape, columnwise=usage == "columnwise")
        fields[f"{usage}_data"] = _torch.zeros(size, dtype=_torch.uint8) if used else None
        fields[f"{usage}_scale_inv"] = _torch.zeros(scale_shape) if used else None
    return Float8BlockwiseQTensor(is_2D_scaled=quantizer.block_scaling_dim == 2, **fields)


@_tex._kernel
def quantize(source, quantizer, out=None, noop=None):
    if not _is_block(quantizer):
        return _quantize(source, quantizer, out, noop)
    if out is None:
        shape = list(source.shape)
        out = create_empty_quantized_tensor(quantizer, shape, source.dtype, source.device, False)
    values, dtype = _values(source).flatten(0, -2), _tex._TORCH_DTYPES[int(quantizer.dtype)]
    for usage, matrix in (("rowwise", values), ("columnwise", values.T)):
        if (data := getattr(out, f"_{usage}_data")) is not None and data.numel():
            scales = _scales(matrix, dtype, quantizer, source.dtype)
            scaled = matrix * _spread(scales, matrix.shape, out._is_2D_scaled)
            data.copy_(_tex._to_fp8(scaled, dtype).reshape(data.shape))
            getattr(out, f"_{usage}_scale_inv")[: len(scales), : scales.shape[1]] = 1 / scales
    return out
