"""Strips of a row: the scratch that holds them, decoding, and the extremes of their tiles."""

import threading

import numpy as np

from numscope.kernels.cpu.jit import (
    LANES,
    Array,
    bits_of,
    f32,
    fill_lanes,
    from_bits,
    helper,
    i32,
    inlined,
    max_of_lanes,
    slicer,
)
from numscope.schema.fingerprint import PATTERNS, Encoding

STRIP = 1024

BF16, FP16, FP32 = range(3)
DTYPE_CODES = {Encoding.BF16: BF16, Encoding.FP16: FP16, Encoding.FP32_TOP16: FP32}

# Rows of the float32 scratch. The last five hold one entry a tile, the others one a value.
INPUT, ELEMENTS, OUTPUT, UP, DOWN, OFFSET, KEYS, AMAX, HIGH, LOW, TILE_UP, TILE_DOWN = range(12)

MAGNITUDE_BITS = 0x7FFFFFFF
INF_BITS = 0x7F800000
# What a tile's maximum is taken over. NaN beats everything, except in the second.
MAGNITUDE, MAGNITUDE_BUT_NAN, VALUE, NEGATED = range(4)

ONES = np.ones(STRIP)


class Scratch:
    """A thread's working memory, of about 1.1 MB."""

    def __init__(self) -> None:
        # The padding lets a fill run past its tile, and keeps rows out of each other's cache sets.
        size = 12 * (STRIP + 5 * LANES)
        room = np.zeros(size + LANES, np.float32)
        # Aligned, so that no vector straddles two cache lines.
        self.strips = room[-room.ctypes.data % 64 // 4 :][:size].reshape(12, -1)
        self.counts = np.zeros((2, PATTERNS + 512), np.uint32)
        self.entries = np.zeros(PATTERNS, np.int64)


_scratch: dict[int, Scratch] = {}


def own_scratch() -> Scratch:
    """This thread's scratch. An OpenMP thread would lose a threading.local after each call."""
    thread = threading.get_ident()
    return _scratch.get(thread) or _scratch.setdefault(thread, Scratch())


@inlined
def float_of_half(word: int) -> float:
    magnitude = i32((word & 0x7FFF) << 13)
    if magnitude >= 0x1F << 23:
        value = from_bits(i32(magnitude | INF_BITS))
    elif magnitude >= 1 << 23:
        value = from_bits(i32(magnitude + (112 << 23)))
    else:
        value = f32(i32(word & 0x3FF)) * f32(2.0**-24)
    return from_bits(i32(bits_of(value) | ((word & 0x8000) << 16)))


@inlined
def float_of_bfloat(word: int) -> float:
    return from_bits(i32(word << 16))


@slicer
def decode(words: Array, dtype: int, start: int, count: int, strips: Array) -> Array:
    """Values `start` to `start + count` as float32. For float32 that is the tensor's own memory."""
    if dtype == FP32:
        return words[2 * start : 2 * (start + count)].view(np.float32)
    source, values = words[start : start + count], strips[INPUT, :count]
    if dtype == BF16:
        for j in range(count):
            values[j] = float_of_bfloat(source[j])
    else:
        for j in range(count):
            values[j] = float_of_half(source[j])
    return values


@inlined
def ordered(bits: int) -> int:
    """Maps float bits to integers in the floats' order, and back."""
    return i32(bits ^ ((bits >> 31) & MAGNITUDE_BITS))


@inlined
def _key(value: float, over: int) -> int:
    bits = bits_of(value)
    magnitude = i32(bits & MAGNITUDE_BITS)
    if magnitude > INF_BITS:
        return i32(0) if over == MAGNITUDE_BUT_NAN else magnitude
    if over == VALUE:
        return ordered(bits)
    return i32(~ordered(bits)) if over == NEGATED else magnitude


@helper
def tile_maxima(
    words: Array,
    dtype: int,
    cols: int,
    band: tuple[int, int, int, int],
    width: int,
    over: int,
    strips: Array,
    result: Array,
) -> None:
    """The maximum of each tile in a band: one tile high, and one strip or one tile wide."""
    top, bottom, left, right = band
    keys, maxima = strips[KEYS].view(np.int32), result.view(np.int32)
    for start in range(left, right, STRIP):
        count = min(STRIP, right - start)
        columns = maxima if width == 1 else keys
        for row in range(top, bottom):
            values = decode(words, dtype, row * cols + start, count, strips)
            if over != MAGNITUDE:
                for j in range(count):
                    key = _key(values[j], over)
                    columns[j] = key if row == top else max(key, columns[j])
            elif row == top:
                for j in range(count):
                    columns[j] = bits_of(values[j]) & MAGNITUDE_BITS
            else:
                for j in range(count):
                    columns[j] = max(i32(bits_of(values[j]) & MAGNITUDE_BITS), columns[j])
        if width > 1:
            earlier = maxima[0]
            _max_of_runs(keys, count, min(width, count), maxima)
            if start > left:
                maxima[0] = max(earlier, maxima[0])
    if over in (VALUE, NEGATED):
        for tile in range(-((left - right) // width)):
            maxima[tile] = ordered(maxima[tile])


@helper
def _max_of_runs(keys: Array, count: int, width: int, maxima: Array) -> None:
    for tile in range(-(-count // width)):
        at = tile * width
        end = min(at + width, count)
        best = keys[at]
        while at + LANES <= end:
            best = max(best, max_of_lanes(keys, at))
            at += LANES
        while at < end:
            best = max(best, keys[at])
            at += 1
        maxima[tile] = best


@slicer
def spread(tiles: Array, width: int, count: int, values: Array) -> Array:
    """Give each of `count` values the entry of its tile."""
    if width == 1:
        return tiles
    for tile in range(-(-count // width)):
        entry, at = tiles[tile], tile * width
        end = min(at + width, count)
        while at < end:
            fill_lanes(values, at, entry)
            at += LANES
    return values
