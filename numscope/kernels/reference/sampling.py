"""Priority sampling of a matrix's lines, and sums of them that copy no more than a piece."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from numscope.kernels.backend import LineSums, Matrices

# A small line may still have a large error, so this much more chance is spread evenly.
EVEN_CHANCE = 0.1
# A piece has this many values, or this share of its matrix. On a CPU it should stay in the cache,
# and on a GPU be worth its launches.
CPU_PIECE, GPU_PIECE, PIECES = 2**18, 2**24, 32


def draw(
    sizes: Tensor, luck: Tensor, count: int, factors: Tensor | None, matrices: Matrices
) -> tuple[Tensor, ...]:
    """See `Backend.draw`."""
    sizes = sizes if factors is None else sizes * factors
    shares = (sizes / sizes.sum()).nan_to_num_(0, 0).add_(EVEN_CHANCE / len(sizes))
    priorities, chosen = (shares / luck).topk(count + 1)
    chosen = chosen[:-1]
    own = shares.index_select(0, chosen)
    certain = own >= priorities[-1]
    # The others stand equally for what the certain ones leave, which is less noisy than threshold.
    each = (shares.sum() - (own * certain).sum()) / (~certain).sum()
    return (
        chosen,
        (each / own).masked_fill_(certain, 1),
        *(x.index_select(0, chosen) for x in matrices),
    )


def sum_lines(
    matrix: Tensor, left: Tensor, axis: int | None, weights: Tensor | None, stretches: int
) -> LineSums:
    """See `Backend.sum_lines`."""
    if matrix.numel() <= piece_size(matrix):
        matrix = matrix.float()
    left = left.float()
    product = energies = squares = norms = left.new_empty(0)
    if axis is not None:
        pieces = _pieces(matrix if axis else matrix.mT, copies=False)
        each = [torch.linalg.vector_norm(piece, dim=1) for _, piece in pieces]
        energies = (torch.cat(each) if len(each) > 1 else each[0]).square_()
    if weights is not None:
        factors = weights[None]
        if stretches:
            factors = torch.cat([factors, left])
            factors[1:].square_()
        square = Tensor.square if matrix.dtype == torch.float32 else Tensor.square_
        terms = (factors[:, at] @ square(piece) for at, piece in _pieces(matrix))
        squares = functools.reduce(Tensor.add_, terms)
        del factors
    if stretches:
        parts = _times_by_stretch(left, matrix, stretches)
        product, norms = parts[-1], torch.linalg.vector_norm(parts, dim=-1)
    elif len(left):
        product = _times(left, matrix)
    return LineSums(product, energies, squares, norms, None)


def piece_size(matrix: Tensor) -> int:
    return max(CPU_PIECE if matrix.is_cpu else GPU_PIECE, matrix.numel() // PIECES)


def _pieces(matrix: Tensor, copies: bool = True) -> Iterator[tuple[slice, Tensor]]:
    """Cut rows into float32 pieces. One is enough if neither this nor the caller `copies` it."""
    is_small = matrix.numel() <= piece_size(matrix)
    if is_small or (matrix.dtype == torch.float32 and not copies):
        yield slice(None), matrix.float()
        return
    rows = max(1, piece_size(matrix) // matrix.shape[1])
    for start in range(0, len(matrix), rows):
        yield slice(start, start + rows), matrix[start : start + rows].float()


def _times(left: Tensor, matrix: Tensor) -> Tensor:
    if matrix.dtype == torch.float32:
        return left @ matrix
    if matrix.stride(0) == 1:
        return torch.cat([left @ piece.mT for _, piece in _pieces(matrix.mT)], -1)
    return functools.reduce(Tensor.add_, (left[..., at] @ piece for at, piece in _pieces(matrix)))


def _times_by_stretch(left: Tensor, matrix: Tensor, count: int) -> Tensor:
    """Stack left · matrix over each of `count` stretches, then over all."""
    size = -(-len(matrix) // count)
    parts = left.new_empty((-(-len(matrix) // size) + 1, len(left), matrix.shape[1]))
    room = matrix.numel() if matrix.dtype == torch.float32 else piece_size(matrix)
    # Whole stretches share a product, as many as fit in a piece.
    together = room // (size * matrix.shape[1])
    whole = len(matrix) // size if together else 0
    for start in range(0, whole, together or 1):
        stop = min(whole, start + together)
        at, shape = slice(start * size, stop * size), (stop - start, size)
        lefts, rights = left[:, at].unflatten(1, shape), matrix[at].float().unflatten(0, shape)
        torch.bmm(lefts.transpose(0, 1), rights, out=parts[start:stop])
    for index in range(whole, len(parts) - 1):
        at = slice(index * size, (index + 1) * size)
        if matrix.dtype == torch.float32:
            torch.mm(left[:, at], matrix[at], out=parts[index])
        else:
            parts[index] = _times(left[:, at], matrix[at])
    torch.sum(parts[:-1], 0, out=parts[-1])
    return parts
