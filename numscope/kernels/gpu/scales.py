"""From the extremes of tiles to their scales, and from there to rounded values."""

import math

import triton
import triton.language as tl

from numscope.kernels import casts, totals
from numscope.kernels.casts import DEEPSEEK_MIN_AMAX, TORCHAO_MIN_AMAX
from numscope.kernels.gpu.values import (
    INF,
    INF_BITS,
    bits_of,
    clamp,
    divide,
    filled,
    from_bits,
    nan_unless,
    reciprocal,
    round_step,
    round_to_e4m3,
    round_to_grid,
)

FIXED, TE, TORCHAO, DEEPSEEK, MX, NVFP4_TE, NVFP4_TORCHAO, SYMMETRIC, AFFINE = (
    tl.constexpr(formula) for formula in range(casts.AFFINE + 1)
)
_NANS, _INFS = tl.constexpr(totals.NANS), tl.constexpr(totals.INFS)
_MAX, _NEG_MIN = tl.constexpr(totals.MAX), tl.constexpr(totals.NEG_MIN)
_FLOAT32_MAX = tl.constexpr(casts.FLOAT32_MAX)
_TORCHAO_MIN_AMAX = tl.constexpr(TORCHAO_MIN_AMAX)
_DEEPSEEK_MIN_AMAX = tl.constexpr(DEEPSEEK_MIN_AMAX)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def tensor_extremes(
    extent: tl.tensor, CAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest magnitude as the cast sees it, and the smallest and largest finite values."""
    slots = extent + tl.zeros((1, 1), tl.int32)
    high, negated_low = tl.load(slots + _MAX), tl.load(slots + _NEG_MIN)
    amax = tl.abs(tl.maximum(tl.maximum(high, negated_low), 0.0).to(tl.float32))
    amax = tl.where(tl.load(slots + _INFS) > 0, filled(amax, INF), amax)
    if not CAST.skips_nan:
        amax = nan_unless(tl.load(slots + _NANS) == 0, amax)
    return amax, negated_low.to(tl.float32) * -1.0, high.to(tl.float32)


@triton.jit
def tile_scales(
    amax: tl.tensor, low: tl.tensor, high: tl.tensor, whole_amax: tl.tensor, CAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factors from value to element, and from element to value."""
    target, finite = filled(amax, CAST.target), amax < INF
    if CAST.formula == FIXED:
        up = target
        down = reciprocal(up)
    elif CAST.formula == TE:
        up = divide(target, amax)
        up = tl.where(up == INF, filled(up, CAST.huge_scale), up)
        if CAST.pow2:
            up = from_bits(bits_of(up) & INF_BITS)
        up = tl.where((amax > 0) & finite, up, filled(up, 1.0))
        down = reciprocal(up)
    elif CAST.formula == MX:
        # A subnormal maximum is lifted first, so that its bits read like any other's.
        tiny = bits_of(amax) < 1 << 23
        bits = bits_of(tl.where(tiny, amax * 4294967296.0, amax))
        bump = ((bits & 0x7FFFFF) >= CAST.bump_at).to(tl.int32)
        k = (bits >> 23) - tl.where(tiny, 159, 127) + bump - CAST.target_exponent
        k = tl.where(finite, tl.minimum(tl.maximum(k, -127), 127), 127)
        up = from_bits(tl.maximum((127 - k) << 23, 1 << 22))
        down = from_bits(tl.maximum((127 + k) << 23, 1 << 22))
        if not CAST.skips_nan:
            down = nan_unless(finite, down)
    elif CAST.formula == NVFP4_TE:
        whole = clamp(divide(filled(whole_amax, 2688.0), whole_amax), 0.0, _FLOAT32_MAX)
        whole = tl.where((whole_amax > 0) & (whole_amax < INF), whole, filled(whole, 1.0))
        down = round_to_e4m3(amax * (whole * filled(whole, 1 / 6))) * reciprocal(whole)
        up = clamp(reciprocal(down), 0.0, _FLOAT32_MAX)
    elif CAST.formula == NVFP4_TORCHAO:
        whole = divide(whole_amax, filled(whole_amax, 2688.0))
        block = round_to_e4m3(clamp(divide(divide(amax, filled(amax, 6.0)), whole), 1 / 64, 448.0))
        up = divide(reciprocal(whole), block)
        down = whole * block
    elif CAST.formula == TORCHAO:
        up = nan_unless(finite, _torchao_scale(amax, target, CAST.pow2))
        down = reciprocal(up)
    elif CAST.formula == AFFINE:
        span = tl.abs(round_step(high - low, CAST))
        up = nan_unless(finite, round_step(round_step(reciprocal(span), CAST) * target, CAST))
        down = reciprocal(up)
    else:
        if CAST.formula == SYMMETRIC:
            down = round_step(divide(amax, target), CAST)
            down = tl.where(down > 0, down, filled(down, 1.0))
        else:
            down = divide(clamp(amax, _DEEPSEEK_MIN_AMAX, INF), target)
            if CAST.pow2:
                down = from_bits((bits_of(down) + 0x7FFFFF) & INF_BITS)
        down = nan_unless(finite, down)
        up = down
    return up, down


@triton.jit
def _torchao_scale(amax: tl.tensor, target: tl.tensor, POW2: tl.constexpr) -> tl.tensor:
    floor = tl.full(amax.shape, _TORCHAO_MIN_AMAX, tl.float64)
    scale = (target.to(tl.float64) / tl.maximum(amax.to(tl.float64), floor)).to(tl.float32)
    if POW2:
        # torchao takes the logarithm in float32, which lifts a scale just under a power of two.
        # So near to one, the logarithm is linear.
        bits = bits_of(scale)
        above = ((bits >> 23) - 126).to(tl.float64)
        shortfall = ((1 << 23) - (bits & 0x7FFFFF)).to(tl.float64) * (1 / 2**24)
        lifted = (above - shortfall * _LOG2_E).to(tl.float32) == above.to(tl.float32)
        scale = from_bits((bits & INF_BITS) + tl.where(lifted, 1 << 23, 0))
    return scale


@triton.jit
def fake_quantize(
    x: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    low: tl.tensor,
    position: tl.tensor,
    CAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The elements before saturation, and the values that come back."""
    if CAST.formula == AFFINE:
        scaled = round_step(round_step(x - low, CAST) * up, CAST)
        scaled = tl.where(scaled > 0, scaled, filled(scaled, 0.0))
    elif CAST.formula == DEEPSEEK or CAST.formula == SYMMETRIC:
        scaled = round_step(divide(x, down), CAST)
    else:
        scaled = x * up
    elements = round_to_grid(scaled, position, CAST)
    saturated = clamp(elements, CAST.min_value, CAST.max_value)
    if CAST.formula == AFFINE:
        y = round_step(round_step(divide(saturated, up), CAST) + low, CAST)
    elif CAST.formula == TORCHAO:
        y = divide(saturated, up)
    else:
        y = round_step(saturated * down, CAST)
    return elements, y
