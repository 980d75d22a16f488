"""Takes the extremes of many tensors on a GPU in one launch, from a table of their addresses."""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from numscope.kernels.extremes.keys import DTYPES, Memory, decode
from numscope.kernels.gpu.backend import launch

log = logging.getLogger("numscope")

# The values that one program reads, and those that it loads at a time.
PIECE, BLOCK = 2**18, 4096
# Loads are this many bytes wide, so addresses and sizes must be multiples of it.
ALIGNMENT = 16


@triton.jit
def piece_extremes(table: tl.tensor, found: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each row of `table` is an address, how many 16-byte words lie there, and a value's bytes."""
    piece = tl.program_id(0).to(tl.int64)
    address, words = tl.load(table + 3 * piece), tl.load(table + 3 * piece + 1).to(tl.int32)
    if tl.load(table + 3 * piece + 2) == 2:
        _extremes(address.to(tl.pointer_type(tl.int16)), words, found + 2 * piece, 16, BLOCK)
    else:
        _extremes(address.to(tl.pointer_type(tl.int32)), words, found + 2 * piece, 32, BLOCK)


@triton.jit
def _extremes(
    source: tl.tensor, words: tl.tensor, found: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    count = words * (128 // BITS)
    largest: tl.constexpr = 2 ** (BITS - 1) - 1
    low, high = tl.full((BLOCK,), largest, tl.int32), tl.full((BLOCK,), -largest - 1, tl.int32)
    start = tl.zeros((), tl.int32)
    while start < count:
        offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        inside = offsets < count
        bits = tl.load(tl.multiple_of(source + offsets, 16), mask=inside, other=0).to(tl.int32)
        keys = bits ^ ((bits >> 31) & largest)
        low = tl.where(inside, tl.minimum(low, keys), low)
        high = tl.where(inside, tl.maximum(high, keys), high)
        start += BLOCK
    tl.store(found, tl.min(low))
    tl.store(found + 1, tl.max(high))


def can_read(device: torch.device, memory: Memory) -> bool:
    start, size, code = memory
    is_aligned = not (start % ALIGNMENT or size % ALIGNMENT)
    return is_aligned and DTYPES[code].itemsize < 8 and _agrees_with_torch(device, code)


def read(
    device: torch.device,
    memories: Sequence[Memory],
    to_host: Callable[[torch.Tensor], torch.Tensor],
) -> Callable[[], np.ndarray]:
    """Queue the read of tensors.

    Once the copy has arrived, the result gives the smallest and the largest value of each.
    """
    addresses, sizes, codes = np.array(memories, np.int64).T
    widths = np.array([dtype.itemsize for dtype in DTYPES])[codes]
    pieces = -(-sizes // (PIECE * widths))
    first = np.cumsum(pieces) - pieces
    owner = np.repeat(np.arange(len(sizes)), pieces)
    piece = PIECE * widths[owner]
    offsets = (np.arange(len(owner)) - first[owner]) * piece
    words = np.minimum(sizes[owner] - offsets, piece) // ALIGNMENT
    table = torch.from_numpy(np.stack([addresses[owner] + offsets, words, widths[owner]], axis=1))
    if device.type == "cuda":
        # A copy from memory that is not pinned may wait for the device.
        table = table.pin_memory().to(device, non_blocking=True)
    found = table.new_empty((len(table), 2), dtype=torch.int32)
    launch(piece_extremes, (len(owner),), table, found, BLOCK=BLOCK)
    copy = to_host(found)

    def values() -> np.ndarray:
        low, high = copy.numpy().astype(np.int64).T
        keys = np.stack([np.minimum.reduceat(low, first), np.maximum.reduceat(high, first)], axis=1)
        return decode(keys, codes)

    return values


@functools.cache
def _agrees_with_torch(device: torch.device, code: int) -> bool:
    """Try the kernel before its first use. That is the one time that it waits for the device."""
    x = torch.linspace(-3, 2, 2 * BLOCK + 8, device="cpu").to(DTYPES[code])
    probes = [x, x.flip(0)[-8:] * 2, x.abs() + 1]
    probes[2][BLOCK] = torch.nan
    try:
        there = [probe.to(device) for probe in probes]
        got = read(device, [(p.data_ptr(), p.nbytes, code) for p in there], torch.Tensor.cpu)()
        np.testing.assert_array_equal(got, [[float(end) for end in p.aminmax()] for p in probes])
    except Exception as error:
        log.warning("numscope: a triton kernel failed (%s). Using torch's in its place.", error)
        return False
    return True
