"""Seeded samples of a matrix's lines, and random signs to project them on."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numscope.kernels.backend import LineSums
from numscope.kernels.reference.sampling import piece_size as piece_size
from numscope.kernels.selection import backend_for

# A sample has this many lines.
LINES = 64
# The projections in a gradient's sketch, and in that of a recipe's error.
SKETCH, ERROR_SKETCH = 64, 32


class Sample(NamedTuple):
    # None stands for all of them.
    lines: Tensor | None
    # How many lines each one stands for.
    weights: Tensor
    # The lines that it was drawn from.
    total: int

    def of(self, x: Tensor) -> Tensor:
        """Select the sample along the first dimension."""
        if self.lines is None:
            return x
        if x.is_cpu and x.dim() == 2 and x.stride(0) == 1:
            return x.mT.index_select(1, self.lines).mT.contiguous()
        return x.index_select(0, self.lines)

    def pick(self, x: Tensor) -> Tensor:
        """Select the sample along the last dimension. Both may be stacks."""
        if self.lines is None:
            return x
        lines = self.lines if self.lines.dim() == x.dim() else self.lines.unsqueeze(-2)
        return x.gather(-1, lines.expand(*x.shape[:-1], -1))

    def signs(self, seed: int) -> Tensor:
        """Give each line a row of random signs, which it has in any other sample too."""
        own = signs(self.total, seed, self.weights.device)[:ERROR_SKETCH].mT
        return own if self.lines is None else own[self.lines]


def draw(
    sizes: Tensor,
    seed: int,
    count: int = LINES,
    factors: Tensor | None = None,
    matrices: Sequence[Tensor] = (),
) -> tuple[Sample, list[Tensor]]:
    """Draw lines, each with a chance that follows its size. Large ones are always taken.

    This is priority sampling. It needs no wait for the device, and from like sizes and one seed it
    draws nearly the same lines. For `factors` and `matrices`, see `Backend.draw`.
    """
    total = len(sizes)
    if total <= count:
        return Sample(None, torch.ones_like(sizes), total), [*matrices]
    # Experts have many numbers of tokens, which share a few vectors.
    luck = _luck(1 << total.bit_length(), seed, sizes.device)[:total]
    lines, weights, *taken = backend_for(sizes.device).draw(sizes, luck, count, factors, matrices)
    return Sample(lines, weights, total), taken


@functools.lru_cache(maxsize=256)
def every_line(total: int, count: int, device: torch.device) -> Sample:
    """List all lines, and fill up to `count` with copies of the last that stand for nothing."""
    lines = torch.arange(count, device=device)
    return Sample(lines.clamp(max=total - 1), (lines < total).float(), total)


def sum_lines(
    matrix: Tensor,
    left: Tensor | None = None,
    axis: int | None = None,
    weights: Tensor | None = None,
    stretches: int = 0,
) -> LineSums:
    """See `Backend.sum_lines`. On a GPU it is one launch, which reads the matrix once."""
    left = matrix.new_empty((0, len(matrix))) if left is None else left
    return backend_for(matrix.device).sum_lines(matrix, left, axis, weights, stretches)


def project(matrix: Tensor, seed: int) -> Tensor:
    """Multiply each row of a float32 matrix by the same `SKETCH` vectors of random signs."""
    return matrix @ signs(matrix.shape[-1], seed, matrix.device).float().mT


@functools.lru_cache(maxsize=16)
def signs(length: int, seed: int, device: torch.device) -> Tensor:
    """Return `SKETCH` rows of random signs."""
    generator = torch.Generator(device).manual_seed(seed)
    bits = torch.randint(2, (SKETCH, length), generator=generator, device=device, dtype=torch.int8)
    return bits.mul_(2).sub_(1).bfloat16()


@functools.lru_cache(maxsize=16)
def _luck(length: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return 1 - torch.rand(length, generator=generator, device=device, dtype=torch.float32)
