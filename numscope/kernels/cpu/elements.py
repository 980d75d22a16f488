"""The loops over a strip's values: scale, round, scale back, and add up the errors."""

from typing import Any

from numscope.kernels import casts, totals
from numscope.kernels.cpu.jit import (
    Array,
    add,
    bits_of,
    expanded,
    f32,
    f64,
    helper,
    i32,
    inlined,
    u32,
)
from numscope.kernels.cpu.rounding import (
    INF,
    CastRow,
    adder_for,
    clamp,
    noise_at,
    round_by_adding,
    round_magnitude_by_adding,
    round_on_bits,
    round_step,
    step_format,
    tapered_bits,
)
from numscope.kernels.cpu.strips import ELEMENTS, MAGNITUDE_BITS, OUTPUT


@helper
def round_strip(
    x: Array, factors: tuple[Array, Array, Array], cast: CastRow, position: int, strips: Array
) -> None:
    """Fill ELEMENTS (scaled and rounded, not saturated) and OUTPUT (the values that come back)."""
    up, down, offset = factors
    count, elements, y = len(x), strips[ELEMENTS], strips[OUTPUT]
    low, high, steps, formula = cast.min_value, cast.max_value, step_format(cast), cast.formula
    divides = formula in (casts.DEEPSEEK, casts.SYMMETRIC)
    if is_plain(cast):
        adder = adder_for(cast.mantissa_bits, cast.min_exponent, high)
        for j in range(count):
            element = round_by_adding(x[j] * up[j], adder)
            elements[j] = element
            y[j] = clamp(element, low, high) * down[j]
        return

    if formula == casts.AFFINE:
        for j in range(count):
            scaled = round_step(round_step(x[j] - offset[j], steps) * up[j], steps)
            elements[j] = scaled if scaled > 0 else f32(0)
    elif divides:
        for j in range(count):
            elements[j] = round_step(x[j] / down[j], steps)
    else:
        for j in range(count):
            elements[j] = x[j] * up[j]

    _round_in_place(elements[:count], cast, position)

    if formula == casts.AFFINE:
        for j in range(count):
            above_low = round_step(clamp(elements[j], low, high) / up[j], steps)
            y[j] = round_step(above_low + offset[j], steps)
    elif formula == casts.TORCHAO:
        for j in range(count):
            y[j] = clamp(elements[j], low, high) / up[j]
    else:
        for j in range(count):
            y[j] = round_step(clamp(elements[j], low, high) * down[j], steps)


@helper
def is_plain(cast: CastRow) -> bool:
    """Whether the cast just multiplies, rounds to even and multiplies, as most recipes do."""
    divides = cast.formula in (casts.DEEPSEEK, casts.SYMMETRIC, casts.TORCHAO, casts.AFFINE)
    return not divides and _rounds_by_adding(cast)


@helper
def _rounds_by_adding(cast: CastRow) -> bool:
    has_room = cast.max_value < 2.0**100
    return cast.rounding == casts.EVEN and cast.taper1 == casts.NO_TAPER and has_room


@helper
def _round_in_place(elements: Array, cast: CastRow, position: int) -> None:
    bits, bottom = cast.mantissa_bits, cast.min_exponent
    edges = cast.taper1, cast.taper2, cast.taper3
    if _rounds_by_adding(cast):
        adder = adder_for(bits, bottom, cast.max_value)
        for j in range(len(elements)):
            elements[j] = round_by_adding(elements[j], adder)
    elif cast.rounding == casts.EVEN:
        for j in range(len(elements)):
            elements[j] = round_on_bits(elements[j], bits, bottom, casts.EVEN, i32(0))
    elif cast.rounding == casts.AWAY:
        for j in range(len(elements)):
            kept = tapered_bits(elements[j], bits, bottom, edges)
            elements[j] = round_on_bits(elements[j], kept, bottom, casts.AWAY, i32(0))
    else:
        start, stride = u32(position), cast.noise_col
        for j in range(len(elements)):
            kept = tapered_bits(elements[j], bits, bottom, edges)
            noise = noise_at(u32(start + u32(u32(j) * stride)))
            elements[j] = round_on_bits(elements[j], kept, bottom, casts.STOCHASTIC, noise)


@helper
def tally_quickly(
    x: Array, factors: tuple[Array, Array, Array], cast: CastRow, strips: Array, errors: Array
) -> bool:
    """Round and add up a strip in one loop, if nothing overflows; else add nothing, return False.

    Each value then comes back within a factor of two, or as zero, so its error is exact in float32.
    """
    up, down, _ = factors
    if is_plain(cast):
        adder = adder_for(cast.mantissa_bits, cast.min_exponent, cast.max_value)
        return _tally_with(round_magnitude_by_adding, adder, x, up, down, cast, strips, errors)
    if cast.rounding == casts.AWAY and cast.formula in (casts.FIXED, casts.TE, casts.MX):
        grid = cast.mantissa_bits, cast.min_exponent, (cast.taper1, cast.taper2, cast.taper3)
        return _tally_with(_nearest_away, grid, x, up, down, cast, strips, errors)
    return False


@inlined
def _nearest_away(magnitude: float, grid: tuple[int, int, tuple[int, int, int]]) -> float:
    bits, bottom, edges = grid
    kept = tapered_bits(magnitude, bits, bottom, edges)
    return round_on_bits(magnitude, kept, bottom, casts.AWAY, i32(0))


@expanded
def _tally_with(
    rounding: Any,
    constants: Any,
    x: Array,
    up: Array,
    down: Array,
    cast: CastRow,
    strips: Array,
    errors: Array,
) -> bool:
    count, misses, losses = len(x), strips[ELEMENTS], strips[OUTPUT]
    min_normal, zero, one = cast.min_normal, f32(0), f32(1)
    underflows = subnormals = zero
    largest = i32(0)
    for j in range(count):
        magnitude = abs(x[j])
        element = rounding(magnitude * up[j], constants)
        y = element * down[j]
        largest = max(largest, i32(bits_of(element) & MAGNITUDE_BITS))
        lost = magnitude if y == zero else zero
        underflows = add(underflows, one if lost != zero else zero)
        subnormals = add(subnormals, one if (y != zero) & (element < min_normal) else zero)
        misses[j], losses[j] = magnitude - y - lost, lost
    # A NaN or an inf anywhere shows in one of these two.
    if largest > bits_of(cast.max_value):
        return False
    rounding_energy = _sum_of_squares(misses[:count])
    if not rounding_energy < INF:
        return False
    errors[totals.UNDERFLOWS] += underflows
    errors[totals.SUBNORMALS] += subnormals
    errors[totals.ROUNDING_ENERGY] += rounding_energy
    if underflows > 0:
        errors[totals.UNDERFLOW_ENERGY] += _sum_of_squares(losses[:count])
    return True


@helper
def _sum_of_squares(values: Array) -> float:
    total = 0.0
    for j in range(len(values)):
        total = add(total, f64(values[j]) * f64(values[j]))
    return total


@helper
def tally(
    x: Array, counts: Array, weights: Array, cast: CastRow, strips: Array, errors: Array
) -> None:
    """Add up any strip. A value stands for `counts` values, and its squared error for `weights`."""
    elements, y = strips[ELEMENTS], strips[OUTPUT]
    low, high, min_normal, zero = cast.min_value, cast.max_value, cast.min_normal, f32(0)
    underflows = overflows = subnormals = poisoned = 0.0
    underflow_energy = overflow_energy = rounding_energy = 0.0
    for j in range(len(x)):
        element, count = elements[j], counts[j]
        finite, survives = abs(x[j]) < INF, abs(y[j]) < INF
        lost, kept = finite & ~survives, finite & survives
        under = kept & (y[j] == zero) & (x[j] != zero)
        over = kept & ~under & ((element > high) | (element < low))
        rounded = kept & ~under & ~over
        small = rounded & (element != zero) & (abs(element) < min_normal)
        miss = f64(x[j]) - f64(y[j] if survives else zero)
        energy = miss * miss * weights[j]
        underflows = add(underflows, count if under else 0.0)
        overflows = add(overflows, count if over else 0.0)
        subnormals = add(subnormals, count if small else 0.0)
        poisoned = add(poisoned, count if lost else 0.0)
        underflow_energy = add(underflow_energy, energy if under else 0.0)
        overflow_energy = add(overflow_energy, energy if over | lost else 0.0)
        rounding_energy = add(rounding_energy, energy if rounded else 0.0)
    errors[totals.UNDERFLOWS] += underflows
    errors[totals.OVERFLOWS] += overflows
    errors[totals.SUBNORMALS] += subnormals
    errors[totals.POISONED] += poisoned
    errors[totals.UNDERFLOW_ENERGY] += underflow_energy
    errors[totals.OVERFLOW_ENERGY] += overflow_energy
    errors[totals.ROUNDING_ENERGY] += rounding_energy
