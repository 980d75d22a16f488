"""Priority sampling in one launch, where `reference.sampling.draw` takes 20."""

import triton
import triton.language as tl

from numscope.kernels.gpu.values import INF, bits_of, divide, filled, from_bits

# Each program reads the sizes 35 times, so torch is left the few draws that are larger than this.
MAX_TOTAL, MAX_COUNT = 2**16, tl.constexpr(256)
_BLOCK = tl.constexpr(2048)


# fmt: off
@triton.jit(
    do_not_specialize=[
        "has_factors", "total", "count", "length", "words", "down", "across",
        "other_length", "other_words", "other_down", "other_across",
    ],
    do_not_specialize_on_alignment=["sizes", "factors", "luck", "matrix", "other"],
)
def draw(
    sizes: tl.tensor, factors: tl.tensor, has_factors: tl.tensor, luck: tl.tensor,
    total: tl.tensor, count: tl.tensor, floor: tl.tensor,
    listed: tl.tensor, lines: tl.tensor, weights: tl.tensor,
    matrix: tl.tensor, taken: tl.tensor,
    length: tl.int64, words: tl.tensor, down: tl.int64, across: tl.int64,
    other: tl.tensor, other_taken: tl.tensor,
    other_length: tl.int64, other_words: tl.tensor, other_down: tl.int64, other_across: tl.int64,
) -> None:
    # fmt: on
    """Write the `count` lines of the highest priority, highest first, and their weights.

    Every program makes the same draw, with its own row of `listed`, and then copies some of those
    lines out of two matrices. A line has `length` values, each of so many 16-bit `words`.
    """
    listed += tl.program_id(0) * count
    sized = sizes, factors, has_factors, total
    sums, start = tl.zeros((_BLOCK,), tl.float32), 0
    while start < total:
        sums, start = sums + _sizes(sized, start + tl.arange(0, _BLOCK)), start + _BLOCK
    given = sized, luck, total, tl.sum(sums), floor

    # Find the highest priority that is left out, bit by bit.
    threshold, bit = 0, 1 << 30
    while bit > 0:
        threshold += tl.where(_count_above(given, threshold + bit - 1) > count, bit, 0)
        bit >>= 1

    # List the lines above it, and then any that tie with it, while there is room.
    sums, start, above, tied = tl.zeros((_BLOCK,), tl.float32), 0, 0, _count_above(given, threshold)
    while start < total:
        line = start + tl.arange(0, _BLOCK)
        shares, keys = _priorities(given, line)
        is_above, is_tied = (keys > threshold).to(tl.int32), (keys == threshold).to(tl.int32)
        place = tl.where(is_above != 0, above + tl.cumsum(is_above), tied + tl.cumsum(is_tied)) - 1
        tl.store(listed + place, line, (keys >= threshold) & (place < count))
        above, tied = above + tl.sum(is_above), tied + tl.sum(is_tied)
        sums, start = sums + shares, start + _BLOCK
    tl.debug_barrier()

    slot = tl.arange(0, MAX_COUNT)
    chosen = _listed(listed, slot, count, total)
    own, keys = _priorities(given, chosen)
    order, rank, start = (keys.to(tl.int64) << 32) - chosen, tl.zeros((MAX_COUNT,), tl.int32), 0
    while start < count:
        others = _listed(listed, start + tl.arange(0, 32), count, total)
        ahead = (_priorities(given, others)[1].to(tl.int64) << 32) - others
        rank, start = rank + tl.sum((ahead[None, :] > order[:, None]).to(tl.int32), 1), start + 32
    certain = own >= from_bits(threshold)
    left = tl.sum(sums) - tl.sum(tl.where(certain, own, 0.0))
    each = divide(left, (count - tl.sum(certain.to(tl.int32))).to(tl.float32))
    weight = divide(filled(own, each), tl.where(slot < count, own, 1.0))
    writes = (slot < count) & (tl.program_id(0) == 0)
    tl.store(lines + rank, chosen, writes)
    tl.store(weights + rank, tl.where(certain, 1.0, weight), writes)

    turn = tl.program_id(0)
    while turn < count:
        source = tl.sum(tl.where((rank == turn) & (slot < count), chosen, 0)).to(tl.int64)
        _copy(matrix + source * down * words, taken, turn, length, words, across)
        _copy(
            other + source * other_down * other_words, other_taken, turn, other_length,
            other_words, other_across,
        )  # fmt: skip
        turn += tl.num_programs(0)


# fmt: off
@triton.jit
def _copy(
    line: tl.tensor, taken: tl.tensor, place: tl.tensor, length: tl.tensor, words: tl.tensor,
    across: tl.tensor,
) -> None:
    # fmt: on
    start, size = 0, length * words
    while start < size:
        word = start + tl.arange(0, 2 * _BLOCK)
        values = tl.load(line + word // words * across * words + word % words, word < size)
        tl.store(taken + place * size + word, values, word < size)
        start += 2 * _BLOCK


@triton.jit
def _listed(listed: tl.tensor, slot: tl.tensor, count: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.load(listed + slot, slot < count, total)


@triton.jit
def _sizes(sized: tl.tuple, line: tl.tensor) -> tl.tensor:
    sizes, factors, has_factors, total = sized
    own = tl.load(sizes + line, line < total, 0)
    return own * tl.load(factors + line, (line < total) & (has_factors != 0), 1)


@triton.jit
def _priorities(given: tl.tuple, line: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lines' shares, and the bits of their priorities. Past the end they are 0 and -1."""
    sized, luck, total, whole, floor = given
    exists = line < total
    size = _sizes(sized, line)
    shares = divide(size, filled(size, whole))
    shares = tl.where(exists, tl.where(shares < INF, shares, 0.0) + floor, 0.0)
    return shares, tl.where(exists, bits_of(divide(shares, tl.load(luck + line, exists, 1))), -1)


@triton.jit
def _count_above(given: tl.tuple, key: tl.tensor) -> tl.tensor:
    counts, start = tl.zeros((_BLOCK,), tl.int32), 0
    while start < given[2]:
        keys = _priorities(given, start + tl.arange(0, _BLOCK))[1]
        counts, start = counts + (keys > key).to(tl.int32), start + _BLOCK
    return tl.sum(counts)
