"""The Numba kernels behind the back-end interface. They use as many threads as torch does."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numscope.kernels import totals
from numscope.kernels.backend import ENCODINGS, Reduced, TensorStats, Work
from numscope.kernels.casts import Cast, Casts
from numscope.kernels.cpu import hadamard
from numscope.kernels.cpu.compiler.jit import Array
from numscope.kernels.cpu.matrices import Shape, measure_errors, rounded_values
from numscope.kernels.cpu.strips import DTYPE_CODES
from numscope.kernels.cpu.tensor_stats import read_stats
from numscope.kernels.cpu.threads import own_team, shard_count
from numscope.kernels.reference import sampling
from numscope.kernels.rotation import is_one_piece, quantize_separately, reduce_separately
from numscope.schema.fingerprint import Encoding

_WORD = np.dtype(np.uint16)
_Memory: Any = ctypes.c_char * sys.maxsize
_NO_EXTENT = np.array(totals.NO_MOMENTS)


class NumbaBackend:
    name = "numba"
    quantize_stack = quantize_separately
    draw, sum_lines = staticmethod(sampling.draw), staticmethod(sampling.sum_lines)

    def reduce(
        self, matrices: Sequence[Tensor], work: Work, extent: Tensor | None
    ) -> list[Reduced]:
        if work.rotated and not all(
            is_one_piece(x, *own) for x in matrices for own in work.rotated
        ):
            return reduce_separately(self, matrices, work, extent)
        whole = None if extent is None else extent.numpy()
        return [_reduce(*_arguments(matrix), work, whole) for matrix in matrices]

    def read_stats(self, matrix: Tensor) -> TensorStats:
        words, encoding, _ = _arguments(matrix)
        return TensorStats(*read_stats(words, encoding, torch.get_num_threads())).as_tensors()

    def errors(self, matrix: Tensor, stats: TensorStats, casts: Casts, extent: Tensor) -> Tensor:
        entries, threads = stats.entries.numpy(), torch.get_num_threads()
        errors = measure_errors(*_arguments(matrix), entries, casts, extent.numpy(), threads)
        return torch.from_numpy(errors)

    def quantize(self, matrix: Tensor, cast: Cast, extent: Tensor | None) -> Tensor:
        moments, threads = _NO_EXTENT if extent is None else extent.numpy(), torch.get_num_threads()
        values = rounded_values(*_arguments(matrix), (cast,), moments, threads)
        return torch.from_numpy(values[0])

    def quantize_each(self, matrix: Tensor, casts: Casts, extent: Tensor) -> Tensor:
        moments, threads = extent.numpy(), torch.get_num_threads()
        return torch.from_numpy(rounded_values(*_arguments(matrix), casts, moments, threads))

    def hadamard(self, matrix: Tensor, axis: int, inverse: bool, size: int) -> Tensor:
        found = torch.from_numpy(_rotate(*_arguments(matrix), axis, inverse, size))
        return (found if inverse else found.view(torch.bfloat16)).view(matrix.shape)


def _reduce(
    words: Array, encoding: Encoding, shape: Shape, work: Work, extent: Array | None
) -> Reduced:
    threads = torch.get_num_threads()
    moments, entries = read_stats(words, encoding, threads)
    whole = moments if extent is None else extent
    errors = measure_errors(words, encoding, shape, entries, work.casts, whole, threads)
    rows, rotated_moments = [], []
    for cast, axis in work.rotated:
        rotated = _rotate(words, encoding, shape, axis, False, cast.hadamard)
        stats, own, _ = _reduce(rotated, Encoding.BF16, shape, Work((cast,)), None)
        rows.append(own)
        rotated_moments.append(stats.moments)
    errors = np.concatenate([*rows, errors]) if rows else errors
    return Reduced(TensorStats(moments, entries), errors, rotated_moments)


def _rotate(
    words: Array, encoding: Encoding, shape: Shape, axis: int, inverse: bool, size: int
) -> Array:
    rotated = np.empty(0 if inverse else shape[0] * shape[1], np.uint16)
    restored = np.empty(shape[0] * shape[1] if inverse else 0, np.float32)
    team, shards = own_team(torch.get_num_threads()), shard_count(shape[0] * shape[1])
    hadamard.rotate(
        team.array, shards, words, DTYPE_CODES[encoding], *shape, axis, hadamard.factors(size),
        rotated, restored,
    )  # fmt: skip
    return restored if inverse else rotated


def _arguments(matrix: Tensor) -> tuple[Array, Encoding, Shape]:
    """The matrix as kernels take it: its 16-bit words, their encoding, and its shape.

    `.numpy()` would forbid resizing the storage for good, which is how FSDP frees weights. The
    words do not keep the matrix alive.
    """
    rows, cols = matrix.shape
    words = np.frombuffer(_Memory.from_address(matrix.data_ptr()), _WORD, matrix.nbytes // 2)
    return words, ENCODINGS[matrix.dtype], (rows, cols)
