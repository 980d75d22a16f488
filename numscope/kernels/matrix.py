"""Any tensor as the contiguous matrix that back ends take."""

import math
from dataclasses import dataclass

import torch

from numscope.errors import InputError
from numscope.kernels.backend import ENCODINGS
from numscope.schema.fingerprint import Encoding

# float32 holds these dtypes only in part.
_WIDE = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)


@dataclass(frozen=True)
class Matrix:
    """A tensor as a matrix: its last dimension is the columns, and all others are the rows."""

    data: torch.Tensor
    # Whether `data` is the transpose: a column-major tensor is read where it lies.
    flipped: bool
    # False if `data` had to be rounded.
    exact: bool

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.data.dtype]


def check_tensor(tensor: object) -> torch.Tensor:
    """The tensor, detached, if kernels can read it."""
    if not isinstance(tensor, torch.Tensor):
        kind = type(tensor).__name__
        raise InputError(f"Expected a torch.Tensor, not {kind}. Convert it with torch.as_tensor.")
    if tensor.is_complex():
        raise InputError("Complex tensors are not supported. Pass torch.view_as_real(tensor).")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError("Sparse and nested tensors are not supported. Pass their values.")
    if tensor.is_quantized:
        raise InputError("Quantized tensors are not supported. Pass tensor.dequantize().")
    if tensor.is_meta:
        raise InputError("A tensor on the meta device has no values. Move it to a real device.")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InputError(
            f"{type(tensor).__name__} keeps its values in other tensors. Pass a plain tensor, "
            "such as a DTensor's to_local()."
        )
    return tensor.detach().resolve_neg()


def check_axis(axis: int, dims: int) -> int:
    if type(axis) is int and axis in (0, -1):
        return axis
    if type(axis) is int and axis == dims - 1:
        return -1
    raise InputError(
        f"axis is -1 (blocks along the last dimension) or 0 (along all others, flattened), "
        f"not {axis!r}."
    )


def as_matrix(tensor: torch.Tensor) -> Matrix:
    exact = tensor.dtype not in _WIDE
    if tensor.dtype == torch.float64:
        # What float32 cannot hold stays huge or tiny, so that it counts as over- or underflow.
        held = tensor.abs().clamp(2.0**-149, torch.finfo(torch.float32).max).copysign(tensor)
        tensor = torch.where(tensor.isfinite() & (tensor != 0), held, tensor)
    if tensor.dtype not in ENCODINGS:
        tensor = tensor.float()
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.cpu()
    if tensor.dim() != 2:
        cols = tensor.shape[-1] if tensor.dim() else 1
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), cols)
    if tensor.is_contiguous():
        return Matrix(tensor, False, exact)
    if tensor.t().is_contiguous():
        return Matrix(tensor.t(), True, exact)
    return Matrix(tensor.contiguous(), False, exact)
