"""What training hands over, in the form in which it is recorded."""

import inspect
from typing import Any

import torch

from numscope.capture import placement, torch_private
from numscope.capture.visits import Visit
from numscope.errors import InputError
from numscope.kernels.matrix import check_tensor

WEIGHT_ROLES = ("weight", "grad_weight", "param", "param_grad", "param_state")


def scalar_copy(value: Any, what: str) -> torch.Tensor:
    """A number as a tensor of its own, left on its device."""
    if isinstance(value, torch.Tensor):
        value = placement.local(value)
        if value.numel() == 1 and not value.is_complex():
            return value.detach().reshape(()).clone()
        raise InputError(f"{what} must be one number, not shape {tuple(value.shape)}. Reduce it.")
    try:
        if not isinstance(value, str | bytes):
            return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    except (TypeError, ValueError):
        pass
    raise InputError(f"{what} must be a number, not {type(value).__name__}.")


def as_seen(
    tensor: torch.Tensor, dtype: torch.dtype | None, transposed: bool, shape: tuple[int, ...] | None
) -> torch.Tensor:
    x = check_tensor(placement.values(tensor))
    if transposed:
        x = x.transpose(-2, -1)
    # Autograd hands a product's gradients over flattened.
    if shape is not None and x.shape != shape and x.numel() == torch.Size(shape).numel():
        x = x.reshape(shape)
    # Autocast casts inside the op, after the taps have seen its arguments.
    return x if dtype in (None, x.dtype) else x.to(dtype)


def padding_mask(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.Tensor | None:
    """True for real tokens, from the arguments of a call of the model."""
    names = inspect.signature(model.forward).parameters
    mask = (dict(zip(names, args, strict=False)) | kwargs).get("attention_mask")
    # An encoder's mask says nothing about its decoder's tokens, even if they are as many.
    if "decoder_attention_mask" in names or not isinstance(mask, torch.Tensor) or mask.dim() != 2:
        return None
    with torch_private.Isolated():
        # Real tokens are 1 among 0s, or in an additive mask 0 among negative numbers.
        return mask == mask.max()


def real_tokens(visit: Visit, role: str, x: torch.Tensor) -> torch.Tensor | None:
    """The padding mask, shaped to broadcast over `x`, if its rows are the batch's tokens."""
    mask = visit.batch.mask
    routed = visit.expert is not None or visit.layer.place.expert is not None
    if mask is None or routed or role in WEIGHT_ROLES or not x.is_floating_point():
        return None
    if visit.kind == "attention":
        fits = x.dim() == 4 and (x.shape[0], x.shape[2]) == mask.shape
        return mask[:, None, :, None] if fits else None
    if x.shape[:-1] == mask.shape:
        return mask[..., None]
    if x.shape[:-1] == mask.shape[::-1]:
        return mask.t()[..., None]
    return mask.reshape(-1, 1) if x.shape[:-1] == (mask.numel(),) else None
