"""Finding a matrix in a batch, and loading its values.

The host passes every matrix as 16-bit words. A `dtype` may be a constant or a run-time scalar.
"""

import triton
import triton.language as tl

from numscope.kernels.gpu.values import from_bits

BF16, FP16, FP32 = (tl.constexpr(code) for code in range(3))


# fmt: off
@triton.jit
def locate(
    source: tl.tensor, shapes: tl.tensor, rows: tl.tensor, cols: tl.tensor, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # fmt: on
    """The start, rows and columns of this program's matrix.

    In a batch `rows` is 0, and `shapes` has each matrix's distance from `source` and its shape.
    The rows of an ALIGNED matrix start at multiples of 16 bytes, and hold multiples of 8 values.
    """
    own, batched = shapes + 3 * tl.program_id(1), rows == 0
    source += tl.load(own, mask=batched, other=0)
    rows += tl.load(own + 1, mask=batched, other=0)
    cols += tl.load(own + 2, mask=batched, other=0)
    if ALIGNED:
        # This changes nothing, but shows Triton that it may store vectors.
        cols = cols // 8 * 8
    return source, rows, cols


@triton.jit
def as_floats(source: tl.tensor) -> tl.tensor:
    return source.to(tl.pointer_type(tl.float32))


@triton.jit
def widen(words: tl.tensor, dtype: int) -> tl.tensor:
    """The float32 values of 16-bit patterns."""
    if dtype == FP16:
        x = words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = from_bits(words.to(tl.int32) << 16)
    return x


@triton.jit
def load_values(source: tl.tensor, offsets: tl.tensor, mask: tl.tensor, dtype: int) -> tl.tensor:
    """Load values as float32, with zeros where they are masked."""
    if dtype == FP32:
        x = tl.load(as_floats(source) + offsets, mask=mask, other=0)
    else:
        x = widen(tl.load(source + offsets, mask=mask, other=0), dtype)
    return x


@triton.jit
def load_runs(
    first: tl.tensor, gap: int, room: tl.tensor, VECTOR: tl.constexpr, WIDTH: tl.constexpr = 16
) -> tl.tensor:
    """Load a row of WIDTH values for each pointer in the column `first`, in vectors `gap` apart.

    A vector that starts `room` or more from `first` reads as zeros. Joining the vectors, in place
    of one wide load, makes Triton give each row to a single thread.
    """
    if WIDTH == VECTOR:
        pointers = first + tl.arange(0, VECTOR)[None, :]
        if VECTOR > 1:
            pointers = tl.multiple_of(pointers, (1, 16))
        x = tl.load(pointers, mask=room > 0, other=0)
    else:
        half = gap * (WIDTH // VECTOR // 2)
        left = load_runs(first, gap, room, VECTOR, WIDTH // 2)
        right = load_runs(first + half, gap, room - half, VECTOR, WIDTH // 2)
        x = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (first.shape[0], WIDTH))
    return x
