"""Counts the tokens and FLOPs of a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from numscope.tracing import gemms
from numscope.tracing.layers import is_codes
from numscope.tracing.tensors import local


@dataclass
class StepWork:
    tokens: int = 0
    # Pairs of tokens in one sequence, which attention's work grows with.
    pairs: int = 0
    weight_flops: int = 0
    attention_flops: int = 0

    def add_inputs(self, arguments: Sequence[Any]) -> None:
        """Count tokens from ids, or else from batch × features or batch × tokens × features."""
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        floats = (x.shape[:-1] for x in tensors[:1] if x.is_floating_point() and 1 < x.dim() <= 3)
        ids = (x.shape for x in tensors if x.dim() == 2 and x.dtype in (torch.int64, torch.int32))
        shape = next(floats, None) or next(ids, None)
        if shape:
            self.tokens += shape.numel()
            self.pairs += shape.numel() * (shape[-1] if len(shape) > 1 else 1)

    def add_product(self, found: gemms.Found, result: Any, training: bool) -> None:
        """Count a product. Its backward pass adds two more, or one beside a frozen weight."""
        output = result if isinstance(result, torch.Tensor) else result[0]
        size, passes = local(output).numel(), 3 if training else 1
        match found:
            case gemms.Linear(weight, x) | gemms.Grouped(weight, x) | gemms.Rearranged(weight, x):
                frozen = isinstance(weight.parameter, torch.nn.Parameter) or is_codes(
                    weight.parameter
                )
                frozen = frozen and not weight.parameter.requires_grad
                layout = getattr(found, "layout", None)
                depth = layout.input.columns if layout else local(x).shape[-1]
                self.weight_flops += 2 * size * depth * (passes - (frozen and training))
            case gemms.Gathered(_, x):
                self.weight_flops += 2 * size * x.shape[1:].numel() * passes
            case gemms.Activations(left):
                self.attention_flops += (
                    2 * size * found.as_matmul(1, local(left)).shape[-1] * passes
                )
            # Packed sequences attend only within themselves, and their lengths are on the device.
            case gemms.AttentionKernel((query, key, value), layout) if layout != "thd":
                keys = local(key).shape[layout.index("s") if layout else -2]
                rows = local(query).shape[:-1].numel()
                widths = query.shape[-1] + value.shape[-1]
                self.attention_flops += 2 * rows * keys * widths * passes

    def estimate_flops(self, other: "StepWork") -> float | None:
        """Estimate the FLOPs of a step whose products were not seen, from those of this step."""
        if other is self:
            return self.weight_flops + self.attention_flops or None
        if not (self.tokens and other.tokens):
            return None
        by_weights = self.weight_flops * other.tokens / self.tokens
        return by_weights + self.attention_flops * other.pairs / self.pairs or None
