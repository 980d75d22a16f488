"""The Numba kernels behind the back-end interface. They use as many threads as torch does."""

import numpy as np
import torch

from numscope.kernels import totals
from numscope.kernels.backend import ENCODINGS, TensorStats
from numscope.kernels.casts import Cast
from numscope.kernels.cpu import hadamard, matrices
from numscope.kernels.cpu.strips import DTYPE_CODES, own_scratch
from numscope.kernels.cpu.survey import survey
from numscope.kernels.cpu.threads import borrow_openmp_of, run_shards, shard_count

borrow_openmp_of(torch._C.__file__)

_WORD = np.dtype(np.uint16).str
_NO_EXTENT = np.array(totals.NO_MOMENTS)


class NumbaBackend:
    name = "numba"

    def survey(self, matrix: torch.Tensor) -> TensorStats:
        moments, entries = survey(_words(matrix), ENCODINGS[matrix.dtype], torch.get_num_threads())
        return TensorStats(torch.from_numpy(moments), torch.from_numpy(entries))

    def errors(
        self,
        matrix: torch.Tensor,
        survey: TensorStats,
        casts: tuple[Cast, ...],
        extent: torch.Tensor,
    ) -> torch.Tensor:
        rows, cols = matrix.shape
        errors = matrices.errors_of(
            _words(matrix),
            ENCODINGS[matrix.dtype],
            (rows, cols),
            survey.entries.numpy(),
            casts,
            extent.numpy(),
            torch.get_num_threads(),
        )
        return torch.from_numpy(errors)

    def quantize(
        self, matrix: torch.Tensor, cast: Cast, extent: torch.Tensor | None
    ) -> torch.Tensor:
        rows, cols = matrix.shape
        values = matrices.rounded_values(
            _words(matrix),
            ENCODINGS[matrix.dtype],
            (rows, cols),
            cast,
            _NO_EXTENT if extent is None else extent.numpy(),
            torch.get_num_threads(),
        )
        return torch.from_numpy(values)

    def hadamard(self, matrix: torch.Tensor, axis: int, inverse: bool) -> torch.Tensor:
        words, dtype, (rows, cols) = _words(matrix), ENCODINGS[matrix.dtype], matrix.shape
        rotated = np.empty(0 if inverse else rows * cols, np.uint16)
        restored = np.empty(rows * cols if inverse else 0, np.float32)
        shards = shard_count(rows * cols)

        def run(shard: int) -> None:
            panel = np.zeros((16, hadamard.RUNS), np.float32)
            hadamard.rotate(
                words, DTYPE_CODES[dtype], rows, cols, axis != 0, shard, shards,
                own_scratch().strips, panel, rotated, restored,
            )  # fmt: skip

        run_shards(run, shards, torch.get_num_threads())
        if inverse:
            return torch.from_numpy(restored).view(rows, cols)
        return torch.from_numpy(rotated).view(torch.bfloat16).view(rows, cols)


class _Memory:
    """`.numpy()` would forbid resizing the storage for good, which is how FSDP frees weights."""

    def __init__(self, matrix: torch.Tensor) -> None:
        self._owner = matrix
        self.__array_interface__ = {
            "version": 3,
            "typestr": _WORD,
            "shape": (matrix.nbytes // 2,),
            "data": (matrix.data_ptr(), False),
        }


def _words(matrix: torch.Tensor) -> np.ndarray:
    return np.asarray(_Memory(matrix))
