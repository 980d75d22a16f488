"""Loading values, and the float32 arithmetic that must match the CPU's bit for bit."""

import triton
import triton.language as tl

from numscope.kernels import casts
from numscope.kernels.casts import NOISE_MIX

# How values are stored. The host passes 16-bit floats as int16.
BF16, FP16, FP32 = (tl.constexpr(code) for code in range(3))

INF = tl.constexpr(float("inf"))
INF_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
_EVEN, _AWAY = tl.constexpr(casts.EVEN), tl.constexpr(casts.AWAY)
_NO_TAPER = tl.constexpr(casts.NO_TAPER)
_MIX1, _MIX2 = (tl.constexpr(factor) for factor in NOISE_MIX)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_values(
    pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, PACKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Values as float32 (zero where masked), and how many each stands for."""
    stored = tl.load(pointers, mask=mask, other=0)
    if PACKED:
        counts = stored >> 16
        stored = stored.to(tl.int16)
    else:
        counts = mask.to(tl.int32)
    if DTYPE == BF16:
        x = from_bits(stored.to(tl.int32) << 16)
    elif DTYPE == FP16:
        x = stored.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = stored
    return x, counts


@triton.jit
def filled(like: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    return tl.full(like.shape, VALUE, tl.float32)


@triton.jit
def divide(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """Divide exactly, which Triton's `/` does not."""
    top, bottom = tl.broadcast(top, bottom)
    return tl.math.div_rn(top, bottom)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return divide(filled(x, 1.0), x)


@triton.jit
def clamp(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Clamp values, and leave NaN as it is."""
    x = tl.where(x > filled(x, HIGH), filled(x, HIGH), x)
    return tl.where(x < filled(x, LOW), filled(x, LOW), x)


@triton.jit
def nan_unless(valid: tl.tensor, x: tl.tensor) -> tl.tensor:
    return from_bits(tl.where(valid, bits_of(x), NAN_BITS))


@triton.jit
def _copy_sign(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    return from_bits(bits_of(magnitude) | ((bits_of(x) >> 31) << 31))


@triton.jit
def _round_by_adding(
    x: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr
) -> tl.tensor:
    """Ties to even, by the hardware. Values past 2^102 stay there, which is all they need to."""
    exponent = tl.maximum(bits_of(x) & INF_BITS, (MIN_EXPONENT + 127) << 23)
    big = from_bits(tl.minimum(exponent, (102 + 127) << 23) + ((23 - MANTISSA_BITS) << 23))
    return _copy_sign((tl.abs(x) + big) - big, x)


@triton.jit
def round_on_bits(
    x: tl.tensor,
    mantissa_bits: tl.tensor,
    MIN_EXPONENT: tl.constexpr,
    ROUNDING: tl.constexpr,
    noise: tl.tensor,
) -> tl.tensor:
    magnitude = bits_of(x) & MAGNITUDE_BITS
    exponent = tl.maximum(magnitude >> 23, 1) - 127
    dropped = 23 - mantissa_bits + tl.maximum(MIN_EXPONENT - exponent, 0)
    shift = tl.minimum(dropped, 23)
    ones = tl.full(x.shape, 1, tl.int32)
    mask = (ones << shift) - 1
    step = from_bits(tl.maximum(ones * (MIN_EXPONENT + 127) - mantissa_bits, 1) << 23)
    if ROUNDING == _EVEN:
        significand = magnitude | tl.where(magnitude >= 1 << 23, 1 << 23, 0)
        nudge = (mask >> 1) + ((significand >> shift) & 1)
        reaches_step = tl.abs(x) + tl.abs(x) > step
    elif ROUNDING == _AWAY:
        nudge = (mask >> 1) + 1
        reaches_step = tl.abs(x) + tl.abs(x) >= step
    else:
        nudge = noise >> (24 - shift)
        reaches_step = tl.abs(x) >= step * (((1 << 24) - noise).to(tl.float32) * (1 / 2**24))
    below_step = tl.where(reaches_step & (magnitude > 0), bits_of(step), 0)
    rounded = tl.where(dropped > 23, below_step, (magnitude + nudge) & ~mask)
    return _copy_sign(from_bits(tl.where(magnitude >= INF_BITS, magnitude, rounded)), x)


@triton.jit
def round_to_grid(x: tl.tensor, position: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    """Round as if the format had no maximum."""
    if (CAST.rounding == _EVEN and CAST.taper1 == _NO_TAPER) and CAST.max_value < 2.0**100:
        rounded = _round_by_adding(x, CAST.mantissa_bits, CAST.min_exponent)
    else:
        distance = tl.abs(tl.maximum(((bits_of(x) >> 23) & 255) - 127, CAST.min_exponent))
        lost = (distance > CAST.taper1).to(tl.int32) + (distance > CAST.taper2).to(tl.int32)
        kept = CAST.mantissa_bits - lost - (distance > CAST.taper3).to(tl.int32)
        rounded = round_on_bits(x, kept, CAST.min_exponent, CAST.rounding, _noise(position))
    return rounded


@triton.jit
def _noise(position: tl.tensor) -> tl.tensor:
    state = position.to(tl.uint32)
    state = (state ^ (state >> 16)) * tl.full(state.shape, _MIX1, tl.uint32)
    state = (state ^ (state >> 13)) * tl.full(state.shape, _MIX2, tl.uint32)
    return ((state ^ (state >> 16)) >> 8).to(tl.int32)


@triton.jit
def round_to_bfloat(x: tl.tensor) -> tl.tensor:
    return round_on_bits(x, 7, -126, _EVEN, 0)


@triton.jit
def round_step(x: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    """Round an intermediate of an integer recipe to the dtype that it computes in."""
    if CAST.step_mantissa_bits == 7:
        x = round_to_bfloat(x)
    elif CAST.step_mantissa_bits == 10:
        x = x.to(tl.float16).to(tl.float32)
    return x


@triton.jit
def round_to_e4m3(x: tl.tensor) -> tl.tensor:
    return clamp(_round_by_adding(x, 3, -6), 0.0, 448.0)
