"""Seeded samples of a matrix's lines, and products that copy no more than a piece of a matrix."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor

# A sample has this many lines. Recipes with square blocks take twice as many, in whole runs.
LINES, MIN_RUNS = 64, 2
# A piece has this many values, or this share of its matrix.
PIECE, PIECES = 2**17, 32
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
        if x.dim() == 2 and x.stride(0) == 1:
            return x.mT.index_select(1, self.lines).mT.contiguous()
        return x.index_select(0, self.lines)

    def signs(self, seed: int) -> Tensor:
        """Give each line `ERROR_SKETCH` random signs, which it has in any other sample too."""
        signs = _signs(self.total, seed, self.weights.device)[:ERROR_SKETCH]
        return (signs if self.lines is None else signs[:, self.lines]).float()


def draw(sizes: Tensor, run: int, generator: torch.Generator, lines: int = LINES) -> Sample:
    """Draw runs of lines, each with a chance that follows its size. Large ones are always taken.

    This is priority sampling. It needs no wait for the device, and from like sizes and one seed it
    draws nearly the same lines.
    """
    count = lines if run == 1 else max(MIN_RUNS, 2 * lines // run)
    total = len(sizes)
    if total <= count * run:
        return Sample(None, torch.ones_like(sizes), total)
    by_run = sizes if run == 1 else functional.pad(sizes, (0, -total % run)).view(-1, run).sum(1)
    # A small line may still have a large error, so each keeps some chance.
    shares = (by_run / by_run.sum()).nan_to_num_(0, 0) + 0.1 / len(by_run)
    luck = 1 - torch.empty_like(shares).uniform_(generator=generator)
    priorities, chosen = (shares / luck).topk(count + 1)
    chosen, threshold = chosen[:-1], priorities[-1]
    own = shares[chosen]
    certain = own >= threshold
    # The others stand equally for what the certain ones leave, which is less noisy than threshold.
    each = (shares.sum() - (own * certain).sum()) / (~certain).sum()
    weights = torch.where(certain, 1, each / own)
    if run == 1:
        return Sample(chosen, weights, total)
    taken = chosen[:, None] * run + torch.arange(run, device=chosen.device)
    # A short last run is filled with copies that count for nothing, and change no block's scale.
    return Sample(
        taken.clamp(max=total - 1).flatten(), (weights[:, None] * (taken < total)).flatten(), total
    )


def _pieces(matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    rows = max(1, max(PIECE, matrix.numel() // PIECES) // matrix.shape[1])
    for start in range(0, len(matrix), rows):
        yield slice(start, start + rows), matrix[start : start + rows].float()


def times(left: Tensor, matrix: Tensor) -> Tensor:
    """Return left · matrix, in float32."""
    if matrix.dtype == torch.float32:
        return left @ matrix
    if matrix.stride(0) == 1:
        return torch.cat([left @ piece.mT for _, piece in _pieces(matrix.mT)], -1)
    return functools.reduce(Tensor.add_, (left[..., at] @ piece for at, piece in _pieces(matrix)))


def times_squares(left: Tensor, matrix: Tensor) -> Tensor:
    """Return left · matrix², where each value is squared."""
    terms = (left[..., at] @ piece.square() for at, piece in _pieces(matrix))
    return functools.reduce(Tensor.add_, terms)


def row_energies(matrix: Tensor) -> Tensor:
    pieces = [matrix] if matrix.dtype == torch.float32 else (p for _, p in _pieces(matrix))
    return torch.cat([torch.linalg.vector_norm(piece, dim=1) for piece in pieces]).square_()


def project(matrix: Tensor, seed: int, scales: Tensor | None = None) -> Tensor:
    """Multiply each row by the same `SKETCH` vectors of random signs, and by `scales`."""
    signs = _signs(matrix.shape[1], seed, matrix.device)
    return times(signs.float() if scales is None else signs * scales, matrix.mT)


@functools.lru_cache(maxsize=16)
def _signs(length: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    bits = torch.randint(2, (SKETCH, length), generator=generator, device=device, dtype=torch.int8)
    return bits.mul_(2).sub_(1)
