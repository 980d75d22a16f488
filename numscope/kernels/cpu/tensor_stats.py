"""The first read of a tensor: its fingerprint and its moments."""

import functools

import numpy as np

from numscope.kernels import totals
from numscope.kernels.cpu.jit import Array, bits_of, helper, i32, kernel
from numscope.kernels.cpu.moments import add_strip, add_weighted, merge_into_first
from numscope.kernels.cpu.strips import (
    DTYPE_CODES,
    FP16,
    FP32,
    KEYS,
    ONES,
    STRIP,
    float_of_bfloat,
    float_of_half,
    own_scratch,
)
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
            scratch.counts, scratch.entries, scratch.strips, ONES, moments[shard],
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


@kernel
def _merge_entries(left: Array, right: Array, merged: Array) -> int:
    i = j = length = 0
    while i < len(left) or j < len(right):
        first = left[i] & 0xFFFF if i < len(left) else PATTERNS
        second = right[j] & 0xFFFF if j < len(right) else PATTERNS
        pattern, count = min(first, second), 0
        if first == pattern:
            count, i = left[i] >> 16, i + 1
        if second == pattern:
            count, j = count + (right[j] >> 16), j + 1
        merged[length] = (count << 16) + pattern
        length += 1
    return length


@kernel
def _count_shard(
    words: Array,
    dtype: int,
    start: int,
    stop: int,
    tables: Array,
    entries: Array,
    strips: Array,
    ones: Array,
    moments: Array,
) -> int:
    # Alternating between two tables halves the time on ReLU outputs, where every other
    # increment would wait for the last one of the same counter.
    first = tables[0]
    second = tables[1] if stop - start >= TWO_TABLES_FROM else first
    if dtype == FP32:
        values, patterns = words.view(np.float32), strips[KEYS].view(np.uint16)
        for at in range(start, stop, STRIP):
            x = values[at : min(at + STRIP, stop)]
            for j in range(len(x)):
                bits = bits_of(x[j])
                patterns[j] = (bits >> 16) | i32((bits & 0xFFFF) != 0)
            _count(patterns[: len(x)], first, second)
            add_strip(x, ones, moments)
    else:
        _count(words[start:stop], first, second)
    return _drain(first, second, entries)


@helper
def _count(patterns: Array, first: Array, second: Array) -> None:
    for i in range(len(patterns) // 4):
        first[patterns[4 * i]] += 1
        second[patterns[4 * i + 1]] += 1
        first[patterns[4 * i + 2]] += 1
        second[patterns[4 * i + 3]] += 1
    for i in range(len(patterns) // 4 * 4, len(patterns)):
        first[patterns[i]] += 1


@helper
def _drain(first: Array, second: Array, entries: Array) -> int:
    """Pack the patterns that occurred, and leave the tables zero for the next tensor."""
    distinct = 0
    for start in range(0, PATTERNS, 128):
        left, right, occupied = first[start : start + 128], second[start : start + 128], i32(0)
        for j in range(len(left)):
            occupied = i32(occupied | i32(left[j]) | i32(right[j]))
        if occupied:
            for j in range(128):
                count = np.int64(left[j])
                left[j] = 0
                count += right[j]
                right[j] = 0
                entries[min(distinct, PATTERNS - 1)] = (count << 16) + start + j
                distinct += count > 0
    return distinct


@kernel
def _unpack(entries: Array, dtype: int, values: Array, counts: Array) -> None:
    for j in range(len(entries)):
        word = entries[j] & 0xFFFF
        values[j] = float_of_half(word) if dtype == FP16 else float_of_bfloat(word)
        counts[j] = entries[j] >> 16
