"""Recipes with a Hadamard transform: the usual kernels, on one rotated piece at a time."""

import functools
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as functional

from numscope.kernels import totals
from numscope.kernels.backend import Backend, Reduced, TensorStats, Work, merge_totals, pieces
from numscope.kernels.casts import Cast, Casts

# Values in a rotated piece: 32 MB as bfloat16.
PIECE = 2**24

Where = tuple[slice, slice]


class Rotated:
    """A matrix after the transform, with zeros added to fill its last run."""

    def __init__(self, backend: Backend, matrix: torch.Tensor, axis: int, cast: Cast) -> None:
        self._backend, self._matrix, self._axis, self._cast = backend, matrix, axis, cast
        self._kept: list[tuple[Where, torch.Tensor, TensorStats]] = []
        # Scales need the extremes of every piece first. Only a lone piece is worth keeping.
        if matrix.numel() <= PIECE:
            self._kept = [((slice(0, None),) * 2, *self._read(matrix))]
        self.moments = _merged(
            [stats.moments for _, _, stats in self._pieces()], totals.MOMENT_SUMS
        )

    def errors(self) -> torch.Tensor:
        """The totals of its errors, as a matrix of one row."""
        rows = [
            self._backend.errors(piece, stats, (self._cast_at(where),), self.moments)
            for where, piece, stats in self._pieces()
        ]
        return _merged(rows, totals.ERROR_SUMS)

    def quantize(self) -> torch.Tensor:
        """The rounded values, rotated back so that they stand in for the matrix."""
        result = torch.empty_like(self._matrix, dtype=torch.float32)
        for where, piece, _ in self._pieces():
            rounded = self._backend.quantize(piece, self._cast_at(where), self.moments)
            restored = self._rotate(rounded, inverse=True)
            rows, cols = result[where].shape
            result[where] = restored[:rows, :cols]
        return result

    def _rotate(self, piece: torch.Tensor, inverse: bool) -> torch.Tensor:
        return self._backend.hadamard(piece, self._axis, inverse, self._cast.hadamard)

    def _cast_at(self, where: Where) -> Cast:
        return self._cast.starting_at(where[0].start, where[1].start)

    def _pieces(self) -> Iterable[tuple[Where, torch.Tensor, TensorStats]]:
        shape = self._matrix.shape
        return self._kept or (
            (where, *self._read(self._matrix[where].contiguous()))
            for where in pieces(shape, self._cast.span(*shape), PIECE)
        )

    def _read(self, piece: torch.Tensor) -> tuple[torch.Tensor, TensorStats]:
        if missing := -piece.shape[self._axis] % self._cast.hadamard:
            piece = functional.pad(piece, (0, missing) if self._axis else (0, 0, 0, missing))
        rotated = self._rotate(piece, inverse=False)
        return rotated, self._backend.read_stats(rotated)


def is_one_piece(matrix: torch.Tensor, cast: Cast, axis: int) -> bool:
    """Whether the matrix can be rotated at once, and with no padding."""
    return matrix.numel() <= PIECE and not matrix.shape[axis] % cast.hadamard


def _merged(rows: list[torch.Tensor], sums: int) -> torch.Tensor:
    return rows[0] if len(rows) == 1 else merge_totals(torch.stack(rows, -2), sums)


def reduce_separately(
    backend: Backend, matrices: Sequence[torch.Tensor], work: Work, extent: torch.Tensor | None
) -> list[Reduced]:
    """`Backend.reduce` for a back end that fuses nothing: one call for each part of the work."""
    found = []
    for matrix in matrices:
        stats, rows, moments = backend.read_stats(matrix), [], []
        for cast, axis in work.rotated:
            rotated = Rotated(backend, matrix, axis, cast)
            rows.append(rotated.errors())
            moments.append(rotated.moments)
        if work.casts:
            whole = stats.moments if extent is None else extent
            rows.append(backend.errors(matrix, stats, work.casts, whole))
        errors = torch.cat(rows) if len(rows) > 1 else rows[0] if rows else _no_rows(matrix.device)
        found.append(Reduced(stats, errors, moments))
    return found


def quantize_rows(
    backend: Backend, matrix: torch.Tensor, casts: Casts, extent: torch.Tensor
) -> torch.Tensor:
    """What `Backend.quantize_stack` gives for one matrix, with a call for each transform."""
    found = backend.quantize_each(matrix, casts, extent)
    for place, cast in enumerate(casts):
        if cast.hadamard:
            found[place] = Rotated(backend, matrix, -1, cast).quantize()
    return found


def quantize_separately(
    backend: Backend, stack: torch.Tensor, casts: Casts, extents: torch.Tensor
) -> torch.Tensor:
    """`Backend.quantize_stack` for a back end that fuses nothing."""
    each = zip(stack, extents, strict=True)
    return torch.stack([quantize_rows(backend, matrix, casts, extent) for matrix, extent in each])


@functools.cache
def _no_rows(device: torch.device) -> torch.Tensor:
    return torch.empty((0, totals.ERROR_SLOTS), dtype=torch.float64, device=device)
