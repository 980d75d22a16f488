"""The Hadamard transform of runs of 16 values."""

from numscope.kernels.casts import EVEN, HADAMARD_SIGNS
from numscope.kernels.cpu.jit import Array, bits_of, f32, helper, i32, kernel
from numscope.kernels.cpu.rounding import round_on_bits
from numscope.kernels.cpu.strips import decode

# Runs that are rotated side by side, one in each lane.
RUNS = 64


@kernel
def rotate(
    words: Array,
    dtype: int,
    rows: int,
    cols: int,
    along_rows: bool,
    shard: int,
    shards: int,
    strips: Array,
    panel: Array,
    rotated: Array,
    restored: Array,
) -> None:
    """Rotate into `rotated` (bfloat16 words), or, given `restored`, back into that."""
    inverse = len(restored) > 0
    across = -(-cols // RUNS)
    panels = -(-rows * cols // (16 * RUNS)) if along_rows else rows // 16 * across
    for index in range(panels * shard // shards, panels * (shard + 1) // shards):
        if along_rows:
            start, run_stride, stride = index * 16 * RUNS, 16, 1
            runs = min(RUNS, (rows * cols - start) // 16)
            values = decode(words, dtype, start, 16 * runs, strips)
            for run in range(runs):
                for i in range(16):
                    panel[i, run] = values[16 * run + i]
        else:
            left = index % across * RUNS
            start, run_stride, stride = index // across * 16 * cols + left, 1, cols
            runs = min(RUNS, cols - left)
            for i in range(16):
                values = decode(words, dtype, start + i * cols, runs, strips)
                for run in range(runs):
                    panel[i, run] = values[run]
        _butterflies(panel, inverse)
        for i in range(16):
            line, at = panel[i], start + i * stride
            if inverse:
                for run in range(runs):
                    restored[at + run * run_stride] = line[run]
                continue
            for run in range(RUNS):
                line[run] = round_on_bits(line[run], i32(7), i32(-126), EVEN, i32(0))
            for run in range(runs):
                rotated[at + run * run_stride] = bits_of(line[run]) >> 16


@helper
def _butterflies(panel: Array, inverse: bool) -> None:
    _multiply(panel, f32(0.25), 0 if inverse else HADAMARD_SIGNS)
    for gap in (1, 2, 4, 8):
        for i in range(16):
            if not i & gap:
                first, second = panel[i], panel[i + gap]
                for run in range(RUNS):
                    first[run], second[run] = first[run] + second[run], first[run] - second[run]
    if inverse:
        _multiply(panel, f32(1), HADAMARD_SIGNS)


@helper
def _multiply(panel: Array, factor: float, signs: int) -> None:
    for i in range(16):
        line, signed = panel[i], -factor if (signs >> i) & 1 else factor
        for run in range(RUNS):
            line[run] *= signed
