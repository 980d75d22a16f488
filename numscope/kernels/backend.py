"""What a back end provides, and how any tensor becomes the matrix that it takes.

Results stay on the matrix's device, and no method waits for it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from numscope.errors import InputError
from numscope.kernels.casts import Cast, Casts
from numscope.schema.fingerprint import Encoding

ENCODINGS = {
    torch.bfloat16: Encoding.BF16,
    torch.float16: Encoding.FP16,
    torch.float32: Encoding.FP32_TOP16,
}
# float32 holds these dtypes only in part.
_WIDE = {torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64}
Matrices = Sequence[Tensor]

# A tensor. From the CPU's `reduce` it may be a NumPy array, which takes far less time to make.
Values = Any


def as_tensor(values: Values) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


@dataclass(slots=True)
class TensorStats:
    """The moments and the fingerprint of a matrix, which its first read gives."""

    moments: Values
    # The fingerprint, as rising count * 2^16 + pattern. A device pads it with zeros to 65,536.
    entries: Values

    def as_tensors(self) -> "TensorStats":
        return TensorStats(as_tensor(self.moments), as_tensor(self.entries))


class Work(NamedTuple):
    """Casts of a matrix, and casts of its Hadamard transform, each with the transform's axis."""

    casts: Casts = ()
    rotated: tuple[tuple[Cast, int], ...] = ()


class Reduced(NamedTuple):
    stats: TensorStats
    # A row of totals for each rotated cast, then for each other.
    errors: Values
    # For each rotated cast, the moments of the values that it rounded.
    rotated_moments: list[Values]


class LineSums(NamedTuple):
    """What scores take from one read of a matrix, in float32. Use only what was asked for."""

    # left · matrix, which is empty if `left` is.
    product: Tensor
    # The sum of the squares of each row, or of each column.
    energies: Tensor
    # weights · matrix², where each value is squared. With stretches, left² · matrix² follows it.
    squares: Tensor
    # The norms of the product's rows: over each stretch of the matrix's rows, then over all.
    norms: Tensor
    # The moments that scales need. It is None where that takes another read.
    extent: Tensor | None


class Backend(Protocol):
    """The operations of a back end.

    Matrices are 2-D, contiguous, not empty, and of a dtype in ENCODINGS. An `extent` is the moments
    that scales of the whole tensor come from: the matrix's own, those of the tensor that it is a
    piece of, or those of an amax history.
    """

    @property
    def name(self) -> str: ...

    def reduce(
        self, matrices: Sequence[Tensor], work: Work, extent: Tensor | None
    ) -> list[Reduced]:
        """Read the stats and the errors of matrices that share a dtype and a device."""

    def read_stats(self, matrix: Tensor) -> TensorStats: ...

    def errors(self, matrix: Tensor, stats: TensorStats, casts: Casts, extent: Tensor) -> Tensor:
        """One row of error totals for each cast."""

    def quantize(self, matrix: Tensor, cast: Cast, extent: Tensor | None) -> Tensor:
        """The rounded values, as float32."""

    def quantize_each(self, matrix: Tensor, casts: Casts, extent: Tensor) -> Tensor:
        """A stack of the values that each cast gives."""

    def quantize_stack(self, stack: Tensor, casts: Casts, extents: Tensor) -> Tensor:
        """`quantize_each` of each matrix in a stack, with its own row of `extents`.

        For a cast with a Hadamard transform, the rows are rotated, rounded and rotated back.
        """

    def hadamard(self, matrix: Tensor, axis: int, inverse: bool, size: int) -> Tensor:
        """Rotate runs of `size` along `axis` into bfloat16, or back into float32."""

    def draw(
        self, sizes: Tensor, luck: Tensor, count: int, factors: Tensor | None, matrices: Matrices
    ) -> tuple[Tensor, ...]:
        """Choose the `count` lines whose share of `sizes`, divided by their `luck`, is highest.

        Return them, highest first, and how many lines each stands for. There are more than `count`
        sizes, and `luck` is uniform in (0, 1]. Both are contiguous float32, as are `factors`, which
        multiply the sizes. There are two `matrices` or none, and those rows of each come last.
        """

    def sum_lines(
        self, matrix: Tensor, left: Tensor, axis: int | None, weights: Tensor | None, stretches: int
    ) -> LineSums:
        """Multiply a matrix of any layout and dtype, and add up its squares along `axis`.

        `left` may have no rows. `weights` has a float32 for each of the matrix's rows. Stretches
        need it, and axis 0 does not take it.
        """


def is_aligned(matrix: Tensor) -> bool:
    """Whether a GPU can read every row in whole vectors."""
    return not (matrix.shape[1] % 16 or matrix.data_ptr() % 16)


def merge_totals(rows: Tensor, sums: int) -> Tensor:
    """Merge vectors of totals along the second-last axis."""
    return torch.cat([rows[..., :sums].sum(-2), rows[..., sums:].amax(-2)], -1)


def pieces(
    shape: tuple[int, ...], tile: tuple[int, int], budget: int
) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix between tiles, into pieces of at most `budget` values or one tile."""
    (rows, cols), (tile_rows, tile_cols) = shape, tile
    width = max(1, budget // min(tile_rows, rows) // tile_cols) * tile_cols
    height = max(1, budget // min(width, cols) // tile_rows) * tile_rows
    for row in range(0, rows, height):
        for col in range(0, cols, width):
            yield slice(row, min(row + height, rows)), slice(col, min(col + width, cols))


@dataclass(slots=True)
class Matrix:
    """A tensor as a matrix: its last dimension is the columns, and all others are the rows."""

    data: Tensor
    # Whether `data` is the transpose: a column-major tensor is read where it lies.
    flipped: bool
    # False if `data` had to be rounded.
    exact: bool

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.data.dtype]


def check_tensor(tensor: object) -> Tensor:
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
    return tensor.detach().resolve_neg() if tensor.is_neg() else tensor.detach()


def check_axis(axis: int, dims: int) -> int:
    if type(axis) is int and axis in (0, -1):
        return axis
    if type(axis) is int and axis == dims - 1:
        return -1
    raise InputError(
        f"axis is -1 (blocks along the last dimension) or 0 (along all others, flattened), "
        f"not {axis!r}."
    )


def as_matrix(tensor: Tensor) -> Matrix:
    dtype = tensor.dtype
    exact = dtype not in _WIDE
    if dtype is torch.float64:
        # What float32 cannot hold stays huge or tiny, so that it counts as over- or underflow.
        held = tensor.abs().clamp(2.0**-149, torch.finfo(torch.float32).max).copysign(tensor)
        tensor = torch.where(tensor.isfinite() & (tensor != 0), held, tensor)
    if dtype not in ENCODINGS:
        tensor = tensor.float()
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.cpu()
    if tensor.dim() != 2:
        cols = tensor.shape[-1] if tensor.dim() else 1
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), cols)
    if tensor.is_contiguous():
        return Matrix(tensor, False, exact)
    if (flipped := tensor.t()).is_contiguous():
        return Matrix(flipped, True, exact)
    return Matrix(tensor.contiguous(), False, exact)
