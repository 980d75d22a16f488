"""The Hadamard transform of runs of 16 values."""

import triton
import triton.language as tl

from numscope.kernels.casts import HADAMARD_SIGNS
from numscope.kernels.gpu.values import bits_of, load_values, round_to_bfloat

_SIGNS = tl.constexpr(HADAMARD_SIGNS)


# fmt: off
@triton.jit
def rotate(
    source: tl.tensor, result: tl.tensor, runs: tl.tensor, stride: tl.tensor,
    DTYPE: tl.constexpr, INVERSE: tl.constexpr, RUNS: tl.constexpr,
) -> None:
    # fmt: on
    """Rotate runs of 16 values that lie `stride` apart: 1 along rows, a row along columns."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = tl.arange(0, 16)[None, :]
    offsets = (run // stride * 16 + place) * stride + run % stride
    inside = (run < runs) & (place < 16)
    signs = (1 - 2 * ((tl.full((1, 16), _SIGNS, tl.int32) >> place) & 1)).to(tl.float32)
    x, _ = load_values(source + offsets, inside, DTYPE, False)
    x = x * 0.25
    if not INVERSE:
        x = x * signs
    # Each round pairs neighbours and moves the lowest bit of their place to the top, so four
    # rounds are the butterflies of gaps 1, 2, 4 and 8, and leave everything in order.
    for _round in tl.static_range(4):
        first, second = tl.split(tl.reshape(x, (RUNS, 8, 2)))
        x = tl.reshape(tl.permute(tl.join(first + second, first - second), (0, 2, 1)), (RUNS, 16))
    if INVERSE:
        tl.store(result + offsets, x * signs, mask=inside)
    else:
        tl.store(result + offsets, (bits_of(round_to_bfloat(x)) >> 16).to(tl.int16), mask=inside)
