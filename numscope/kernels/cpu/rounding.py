"""Rounding one float32 to an element format, as if the format had no maximum."""

from typing import Any

import numpy as np

from numscope.kernels import casts
from numscope.kernels.casts import NOISE_MIX
from numscope.kernels.cpu.jit import bits_of, f32, from_bits, i32, inlined, u32
from numscope.kernels.cpu.strips import INF_BITS, MAGNITUDE_BITS

# One row of `lowering.as_array`: a Cast's fields, as attributes.
CastRow = Any
INF = f32(np.inf)
NAN = f32(np.nan)
FLOAT32_MAX = f32(casts.FLOAT32_MAX)


@inlined
def copy_sign(magnitude: float, value: float) -> float:
    return from_bits(i32(bits_of(magnitude) | (bits_of(value) & ~MAGNITUDE_BITS)))


@inlined
def clamp(value: float, low: float, high: float) -> float:
    """Clamp a value, and leave NaN as it is."""
    value = high if value > high else value
    return low if value < low else value


@inlined
def adder_for(mantissa_bits: int, min_exponent: int, max_value: float) -> tuple[int, int, int]:
    """The constants of `round_by_adding`."""
    top = i32((bits_of(max_value) & INF_BITS) + (2 << 23))
    bottom = i32((min_exponent + 127) << 23)
    return bottom, max(top, bottom), i32((23 - mantissa_bits) << 23)


@inlined
def round_magnitude_by_adding(magnitude: float, adder: tuple[int, int, int]) -> float:
    """Ties to even, by the hardware: add and take away a number whose last bit is one step."""
    bottom, top, gap = adder
    big = from_bits(i32(min(max(i32(bits_of(magnitude) & INF_BITS), bottom), top) + gap))
    return (magnitude + big) - big


@inlined
def round_by_adding(value: float, adder: tuple[int, int, int]) -> float:
    return copy_sign(round_magnitude_by_adding(abs(value), adder), value)


@inlined
def round_on_bits(
    value: float, mantissa_bits: int, min_exponent: int, rounding: int, noise: int
) -> float:
    """Round in any mode and range, at about twice the cost of adding. `noise` has 24 bits."""
    magnitude = i32(bits_of(value) & MAGNITUDE_BITS)
    exponent = i32(max(i32(magnitude >> 23), i32(1)) - 127)
    dropped = i32(23 - mantissa_bits + max(i32(min_exponent - exponent), i32(0)))
    shift = u32(min(dropped, i32(23)) & 31)
    mask = i32((u32(1) << shift) - 1)
    step = from_bits(i32(max(i32(min_exponent - mantissa_bits + 127), i32(1)) << 23))
    if rounding == casts.EVEN:
        significand = u32(magnitude | (i32(1 << 23) if magnitude >= 1 << 23 else i32(0)))
        nudge = i32((mask >> 1) + (u32(significand >> shift) & 1))
        reaches_step = abs(value) + abs(value) > step
    elif rounding == casts.AWAY:
        nudge = i32((mask >> 1) + 1)
        reaches_step = abs(value) + abs(value) >= step
    else:
        nudge = i32(u32(noise) >> u32((24 - shift) & 31))
        reaches_step = abs(value) >= step * (f32(i32((1 << 24) - noise)) * f32(2.0**-24))
    rounded = from_bits(i32((magnitude + nudge) & ~mask))
    if dropped > 23:
        rounded = step if reaches_step and magnitude > 0 else f32(0)
    return value if magnitude >= INF_BITS else copy_sign(rounded, value)


@inlined
def tapered_bits(
    value: float, mantissa_bits: int, min_exponent: int, edges: tuple[int, int, int]
) -> int:
    exponent = max(i32(((bits_of(value) >> 23) & 255) - 127), min_exponent)
    distance = max(exponent, i32(-exponent))
    lost = i32(distance > edges[0]) + i32(distance > edges[1]) + i32(distance > edges[2])
    return i32(mantissa_bits - lost)


@inlined
def noise_at(position: int) -> int:
    state = u32(position)
    state = u32(u32(state ^ u32(state >> u32(16))) * u32(NOISE_MIX[0]))
    state = u32(u32(state ^ u32(state >> u32(13))) * u32(NOISE_MIX[1]))
    return i32(u32(state ^ u32(state >> u32(16))) >> u32(8))


@inlined
def step_format(cast: CastRow) -> tuple[int, int, float]:
    return cast.step_mantissa_bits, cast.step_min_exponent, cast.step_max


@inlined
def round_step(value: float, steps: tuple[int, int, float]) -> float:
    """Round an intermediate of an integer recipe to the dtype that it computes in."""
    mantissa_bits, min_exponent, largest = steps
    if mantissa_bits == 23:
        return value
    rounded = round_on_bits(value, mantissa_bits, min_exponent, casts.EVEN, 0)
    return copy_sign(INF, value) if abs(rounded) > largest else rounded


@inlined
def round_to_e4m3(value: float) -> float:
    return clamp(round_by_adding(value, adder_for(3, -6, f32(448))), f32(0), f32(448))
