"""Errors of a tensor that is given as its distinct values and their counts, under one scale."""

from collections.abc import Callable, Iterator

from numscope.kernels import totals
from numscope.kernels.cpu.compiler.jit import vector_kernel
from numscope.kernels.cpu.compiler.vectors import (
    BOOL,
    I32,
    LANES,
    Buffer,
    Value,
    loop,
    scalar,
    splat,
)
from numscope.kernels.cpu.elements import Factors, Rounded, Tally, round_values
from numscope.kernels.cpu.lowering import read_cast
from numscope.kernels.cpu.scales import find_scales, tensor_extremes


def no_positions() -> Value:
    """Distinct values have no places, so stochastic rounding cannot be measured on them."""
    return splat(0, I32)


def each_rounding(
    values: Buffer, all_casts: Buffer, extent: Buffer, errors: Buffer
) -> Iterator[tuple[Tally, Callable[[Buffer], Value], Rounded]]:
    """Round each vector by each cast. The function reads that vector's part of any buffer."""
    for index in loop(all_casts.size):
        cast = read_cast(all_casts, index)
        tally, whole = Tally(cast, weighted=True), tensor_extremes(extent, cast)
        factors = Factors(whole.low, *find_scales(whole, whole.amax, cast))
        tally.add_tiles(whole.amax, factors.down, splat(1, BOOL), is_whole=scalar(1, BOOL))
        for at in loop(0, values.size, LANES):

            def read(buffer: Buffer, at: Value = at) -> Value:
                return buffer.vector(at, values.size - at)

            yield tally, read, round_values(read(values), factors, cast, no_positions)
        tally.add_to(errors.after(index * totals.ERROR_SLOTS))


@vector_kernel
def tally_distinct(
    values: Buffer, counts: Buffer, all_casts: Buffer, extent: Buffer, errors: Buffer
) -> None:
    for tally, read, rounded in each_rounding(values, all_casts, extent, errors):
        tally.add(read(values), rounded, read(counts))
