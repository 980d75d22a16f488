"""The first read of a tensor: its fingerprint and its moments."""

import functools

import numpy as np

from numscope.kernels import totals
from numscope.kernels.cpu.compiler.jit import Array, vector_kernel
from numscope.kernels.cpu.compiler.vectors import (
    F32,
    I32,
    I64,
    LANES,
    Buffer,
    Value,
    Variable,
    branch,
    loop,
    minimum,
    repeat_while,
    scalar,
    splat,
    when,
    where,
)
from numscope.kernels.cpu.moments import add_floats, add_weighted, merge_into_first
from numscope.kernels.cpu.strips import DTYPE_CODES, FP32, STRIP, float_of_word, own_scratch
from numscope.kernels.cpu.threads import run_shards, shard_count
from numscope.schema.fingerprint import PATTERNS, Encoding

# Below this, scanning a second table costs more than it saves.
TWO_TABLES_FROM = 2**16
_NO_MOMENTS = np.array(totals.NO_MOMENTS)


def read_stats(words: Array, encoding: Encoding, threads: int) -> tuple[Array, Array]:
    """The moments, and the fingerprint's packed entries."""
    dtype = DTYPE_CODES[encoding]
    size = len(words) // 2 if dtype == FP32 else len(words)
    shards = shard_count(size)
    found = [words] * shards
    moments = np.empty((shards, totals.MOMENT_SLOTS))
    moments[:] = _NO_MOMENTS

    def count(shard: int) -> None:
        scratch = own_scratch()
        distinct = _count_shard(
            words, dtype, size * shard // shards, size * (shard + 1) // shards,
            scratch.counts, scratch.entries, scratch.strips, moments[shard],
        )  # fmt: skip
        found[shard] = scratch.entries[:distinct].copy()

    run_shards(count, shards, threads)
    entries = functools.reduce(_merged_entries, found)
    if dtype != FP32:
        return weighted_moments(*distinct_values(entries, encoding)), entries
    if shards > 1:
        merge_into_first(moments)
    return moments[0], entries


def distinct_values(entries: Array, encoding: Encoding) -> tuple[Array, Array]:
    """A fingerprint's values as float32, and their counts as float64."""
    values, counts = np.empty(len(entries), np.float32), np.empty(len(entries))
    _unpack(entries, DTYPE_CODES[encoding], values, counts)
    return values, counts


def weighted_moments(values: Array, counts: Array) -> Array:
    moments = _NO_MOMENTS.copy()
    add_weighted(values, counts, moments)
    return moments


def _merged_entries(left: Array, right: Array) -> Array:
    merged = np.empty(len(left) + len(right), np.int64)
    return merged[: _merge_entries(left, right, merged)]


@vector_kernel
def _merge_entries(left: Buffer, right: Buffer, merged: Buffer) -> Value:
    i, j, length = (Variable(scalar(0)) for _ in range(3))

    def next_of(side: Buffer, at: Value) -> Value:
        return branch(at < side.size, lambda: side[at], lambda: scalar(0xFFFF))

    with repeat_while(lambda: (i.value < left.size) | (j.value < right.size)):
        entries = next_of(left, i.value), next_of(right, j.value)
        pattern = entry = minimum(entries[0] & 0xFFFF, entries[1] & 0xFFFF)
        for at, own in zip((i, j), entries, strict=True):
            taken = (own & 0xFFFF) == pattern
            entry, at.value = entry + where(taken, own - pattern, 0), at.value + taken
        merged[length.value] = entry
        length.value += 1
    return length.value


@vector_kernel
def _count_shard(
    words: Buffer,
    dtype: Value,
    start: Value,
    stop: Value,
    counts: Buffer,
    entries: Buffer,
    strips: Buffer,
    moments: Buffer,
) -> Value:
    # Alternating between two tables halves the time on ReLU outputs, where every other
    # increment would wait for the last one of the same counter.
    has_two = stop - start >= TWO_TABLES_FROM
    tables = counts, counts.after(where(has_two, counts.size // 2, 0))

    def count_vector(patterns: Buffer) -> None:
        for lane in range(LANES):
            tables[lane % 2][patterns[lane].to(I64, signed=False)] += 1

    def count_floats(x: Value) -> None:
        bits, patterns = x.view(I32), strips.view(I32)
        patterns[0] = bits.shift_unsigned(16) | ((bits & 0xFFFF) != 0).to(I32)
        count_vector(patterns)

    def of_floats() -> None:
        for at in loop(start, stop, 2 * STRIP):
            size = minimum(stop - at, 2 * STRIP)
            add_floats(words.view(F32).after(at), size, moments, count_floats)
        # The last vector was filled with zeros.
        counts[0] -= (start - stop) & (LANES - 1)

    def of_words() -> None:
        last = stop - (stop - start) % LANES
        for at in loop(start, last, LANES):
            count_vector(words.after(at))
        for at in loop(last, stop):
            counts[words[at].to(I64, signed=False)] += 1

    branch(dtype == FP32, of_floats, of_words)
    return _drain(tables, has_two, entries)


def _drain(tables: tuple[Buffer, Buffer], has_two: Value, entries: Buffer) -> Value:
    """Pack the patterns that occurred, and leave the tables zero for the next tensor."""
    (first, second), distinct = tables, Variable(scalar(0))
    for start in loop(0, PATTERNS, LANES):
        seconds = second.vector(start)
        with when(((first.vector(start) | seconds) != 0).any(), rare=True):
            first[start] = first.vector(start) + where(has_two, seconds, 0)
            for pattern in loop(start, start + LANES):
                count = first[pattern].to(I64, signed=False)
                entries[distinct.value] = (count << 16) + pattern
                distinct.value += count > 0
            first[start] = second[start] = splat(0, I32)
    return distinct.value


@vector_kernel
def _unpack(entries: Buffer, dtype: Value, values: Buffer, counts: Buffer) -> None:
    for at in loop(entries.size):
        values[at], counts[at] = float_of_word(entries[at] & 0xFFFF, dtype), entries[at] >> 16
