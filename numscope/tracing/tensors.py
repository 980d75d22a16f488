"""Reads the values of the tensors that training hands over, whatever wraps them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from numscope.errors import InputError
from numscope.kernels.backend import check_tensor
from numscope.kernels.heads import Pieces
from numscope.tracing import torch_private


class OperandView(NamedTuple):
    """How a tensor, as a hook gets it, differs from the tensor that its GEMM saw."""

    # Autocast casts inside the op, after a mode has seen the op's arguments.
    dtype: torch.dtype | None = None
    transposed: bool = False
    # Autograd hands a product's gradients over flattened.
    shape: tuple[int, ...] | None = None
    # The factor that a parameter's gradient still holds.
    loss_scale: torch.Tensor | None = None
    # Whether the product's node keeps this weight, so that its score need not.
    is_saved: bool = False
    # Whether it was dequantized for this product, so that keeping it would take new memory.
    is_dequantized: bool = False
    # Makes the GEMM's matrix of an einsum's or a convolution's tensor, or its rows in a `span`.
    arrange: Callable[..., torch.Tensor] | None = None
    # The rows to arrange at a time, if all would take far more memory than the tensor does.
    spans: tuple[range, ...] = ()


AS_GIVEN = OperandView()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor."""
    if hasattr(tensor, "device_mesh"):
        tensor = torch_private.local_tensor(tensor)
    # The result of a collective that may still be running. This waits on the stream, not the host.
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether the tensor keeps its values in other tensors, as a quantized weight does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def dense_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's values as a plain tensor. A sparse or quantized one is expanded."""
    tensor = local(tensor)
    if tensor.layout is not torch.strided and not tensor.is_nested:
        return tensor.detach().to_dense()
    if hasattr(tensor, "to_original_precision"):
        # torchao's FP8 tensors, such as a weight that FSDP has gathered in FP8.
        tensor = tensor.to_original_precision()
    elif is_wrapper(tensor):
        tensor = torch_private.unwrapped(tensor)
    return tensor.detach()


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """Yield the tensors in a module's arguments or output, however they are nested."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)


def as_gemm_operand(
    tensor: torch.Tensor, view: OperandView, span: range | None = None
) -> torch.Tensor:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    x, shape = check_tensor(tensor if is_dense else dense_values(tensor)), view.shape
    if view.transposed:
        x = x.transpose(-2, -1)
    if shape is not None and x.shape != shape and x.numel() == torch.Size(shape).numel():
        x = x.reshape(shape)
    x = x if view.dtype in (None, x.dtype) else x.to(view.dtype)
    return view.arrange(x, span) if view.arrange else x


def as_pieces(tensor: torch.Tensor, view: OperandView) -> Pieces:
    def make() -> Iterator[torch.Tensor]:
        return (as_gemm_operand(tensor, view, span) for span in view.spans)

    shape = view.spans[-1].stop, as_gemm_operand(tensor, view, range(1)).shape[-1]
    return Pieces(make, len(view.spans), shape, tensor.device)


def as_matrix_operand(
    tensor: torch.Tensor, view: OperandView, span: range | None = None
) -> torch.Tensor:
    """Return the operand with all but its last dimension flattened."""
    x = as_gemm_operand(tensor, view, span)
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def scalar_copy(value: Any, what: str) -> torch.Tensor:
    """Copy a number into a tensor of its own, on the same device."""
    if isinstance(value, torch.Tensor):
        value = local(value)
        if value.numel() == 1 and not value.is_complex():
            return value.detach().reshape(()).clone()
        raise InputError(f"{what} must be one number, not shape {tuple(value.shape)}. Reduce it.")
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, str | bytes):
            return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    raise InputError(f"{what} must be a number, not {type(value).__name__}.")
