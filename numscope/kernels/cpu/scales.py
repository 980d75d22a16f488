"""From the extremes of tiles to their scales, in float32 and in each library's order."""

import math

import numpy as np

from numscope.kernels import casts, totals
from numscope.kernels.casts import DEEPSEEK_MIN_AMAX, TORCHAO_MIN_AMAX
from numscope.kernels.cpu.jit import Array, bits_of, f32, f64, from_bits, helper, i32, inlined
from numscope.kernels.cpu.rounding import (
    FLOAT32_MAX,
    INF,
    NAN,
    CastRow,
    clamp,
    round_step,
    round_to_e4m3,
    step_format,
)
from numscope.kernels.cpu.strips import AMAX, HIGH, INF_BITS, LOW, TILE_DOWN, TILE_UP


@helper
def tensor_amax(extent: Array, cast: CastRow) -> float:
    if extent[totals.NANS] > 0 and not cast.skips_nan:
        return NAN
    if extent[totals.INFS] > 0:
        return INF
    return f32(max(0.0, extent[totals.MAX], extent[totals.NEG_MIN]))


@helper
def scale_whole_tensor(extent: Array, cast: CastRow, strips: Array) -> None:
    strips[AMAX, 0] = tensor_amax(extent, cast)
    strips[HIGH, 0], strips[LOW, 0] = extent[totals.MAX], -extent[totals.NEG_MIN]
    scale_tiles(1, cast, strips[AMAX, 0], strips)


@helper
def scale_tiles(tiles: int, cast: CastRow, whole_amax: float, strips: Array) -> None:
    """Fill TILE_UP (value to element) and TILE_DOWN (element to value) from AMAX, HIGH and LOW."""
    amax, up, down = strips[AMAX], strips[TILE_UP], strips[TILE_DOWN]
    target, pow2, steps, one = cast.target, cast.pow2, step_format(cast), f32(1)
    if cast.formula == casts.FIXED:
        up[0], down[0] = target, one / target
    elif cast.formula == casts.MX:
        target_exponent, bump_at, skips_nan = cast.target_exponent, cast.bump_at, cast.skips_nan
        for i in range(tiles):
            k = mx_exponent(amax[i], target_exponent, bump_at)
            up[i] = _power_of_two(i32(-k))
            down[i] = _power_of_two(k) if skips_nan or amax[i] < INF else NAN
    elif cast.formula == casts.TE:
        huge, kept_bits = cast.huge_scale, i32(INF_BITS if pow2 else -1)
        for i in range(tiles):
            scale = target / amax[i]
            scale = from_bits(i32(bits_of(huge if scale == INF else scale) & kept_bits))
            up[i] = scale if f32(0) < amax[i] < INF else one
            down[i] = one / up[i]
    elif cast.formula == casts.NVFP4_TE:
        whole = min(f32(448 * 6) / whole_amax, FLOAT32_MAX) if 0 < whole_amax < INF else one
        into_block, out_of_block = whole * f32(1 / 6), one / whole
        for i in range(tiles):
            down[i] = round_to_e4m3(amax[i] * into_block) * out_of_block
            up[i] = clamp(one / down[i], f32(0), FLOAT32_MAX)
    elif cast.formula == casts.NVFP4_TORCHAO:
        whole = whole_amax / f32(448 * 6)
        for i in range(tiles):
            block = round_to_e4m3(clamp(amax[i] / f32(6) / whole, f32(2.0**-6), f32(448)))
            up[i], down[i] = one / whole / block, whole * block
    else:
        for i in range(tiles):
            if not amax[i] < INF:
                up[i] = down[i] = NAN
            elif cast.formula == casts.TORCHAO:
                up[i] = _torchao_scale(amax[i], target, pow2)
                down[i] = one / up[i]
            elif cast.formula == casts.AFFINE:
                span = round_step(strips[HIGH, i] - strips[LOW, i], steps)
                up[i] = round_step(round_step(one / abs(span), steps) * target, steps)
                down[i] = one / up[i]
            elif cast.formula == casts.SYMMETRIC:
                scale = round_step(amax[i] / target, steps)
                down[i] = scale if scale > 0 else one
            else:
                bits = bits_of(max(amax[i], f32(DEEPSEEK_MIN_AMAX)) / target)
                down[i] = from_bits(i32((bits + 0x7FFFFF) & INF_BITS) if pow2 else bits)


@inlined
def mx_exponent(amax: float, target_exponent: int, bump_at: int) -> int:
    # A subnormal maximum is lifted first, so that its bits read like any other's.
    tiny = amax < f32(2.0**-126)
    bits = bits_of(amax * f32(2.0**32) if tiny else amax)
    exponent = i32((bits >> 23) - (159 if tiny else 127) + i32(i32(bits & 0x7FFFFF) >= bump_at))
    k = min(max(i32(exponent - target_exponent), i32(-127)), i32(127))
    # Any scale keeps an all-zero block zero, and a subnormal one is slow on some processors.
    return i32(0) if bits == 0 else i32(127) if bits >= INF_BITS else k


@inlined
def _power_of_two(exponent: int) -> float:
    return from_bits(max(i32((exponent + 127) << 23), i32(1 << 22)))


@helper
def _torchao_scale(amax: float, target: float, pow2: bool) -> float:
    scale = f32(f64(target) / max(f64(amax), TORCHAO_MIN_AMAX))
    if pow2:
        # torchao takes the logarithm in float32, which lifts a scale just under a power of two.
        return f32(math.pow(2.0, f64(np.floor(f32(np.log2(f64(scale)))))))
    return scale
