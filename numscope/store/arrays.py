"""The Zarr v3 arrays of fingerprints and raw tensors: each is one-dimensional, and one shard.

They are written here, because zarr's writer never syncs, fails at interpreter exit, and holds the
GIL long enough to slow training. Analyses also stream fingerprints here, several times faster than
through zarr's event loop. Every other read goes through zarr, in `read.segments`.
"""

import json
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import Blosc, blosc

from numscope.schema.fingerprint import Fingerprint
from numscope.store import layout
from numscope.store.filesystem.checksums import (
    DamageError,
    checksum,
    damaged,
    missing,
    raise_unreadable,
)
from numscope.store.filesystem.files import Files

SHARD = "c.0"
# Measured on real tensors: Blosc's default blocks compress raw bf16 1.26×, these 1.42×.
BLOCK_BYTES = 2**18
# Words of fingerprints to decode at a time: 2 MB, which stay in the cache.
BATCH_WORDS = 2**19
_SHUFFLES = {"shuffle": Blosc.SHUFFLE, "bitshuffle": Blosc.BITSHUFFLE}
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


def write_fingerprints(files: Files, path: str, fingerprints: list[Fingerprint]) -> None:
    """Write each fingerprint as the gaps between its patterns, which compress well, then counts."""
    # A NumPy call for each would hand the GIL back and forth between the writer and training.
    patterns = _joined([own.patterns for own in fingerprints], np.uint16)
    counts = _joined([own.counts for own in fingerprints], np.int64)
    lengths = np.array([len(own.patterns) for own in fingerprints])
    gaps, firsts = patterns.copy(), (lengths.cumsum() - lengths)[lengths > 0]
    gaps[1:] -= patterns[:-1]
    gaps[firsts] = patterns[firsts]
    is_count = np.tile([False, True], len(lengths)).repeat(lengths.repeat(2))
    words = np.empty(len(is_count), np.uint32 if counts.max(initial=0) < 2**32 else np.uint64)
    words[~is_count], words[is_count] = gaps, counts
    _write_array(files, path, words, chunk=2**17, shuffle="bitshuffle")


def _joined(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    contiguous: list[Any] = [np.ascontiguousarray(own, dtype) for own in arrays]
    return np.frombuffer(b"".join(contiguous), dtype)


def write_raw(files: Files, path: str, tensors: list[np.ndarray]) -> None:
    words = tensors[0] if len(tensors) == 1 else np.concatenate(tensors)
    _write_array(files, path, words, chunk=2**19, shuffle="shuffle")


def raw_checksum(words: np.ndarray) -> int:
    return checksum(np.ascontiguousarray(words).view(np.uint8).data)


def _write_array(files: Files, path: str, words: np.ndarray, chunk: int, shuffle: str) -> None:
    chunk = max(1, min(chunk, len(words)))
    codec = Blosc("zstd", 1, _SHUFFLES[shuffle], BLOCK_BYTES)
    encoded = []
    for start in range(0, max(1, len(words)), chunk):
        values = words[start : start + chunk]
        if len(values) < chunk:
            values = np.pad(values, (0, chunk - len(values)))
        encoded.append(_with_checksum(bytes(codec.encode(values))))
    sizes = np.array(list(map(len, encoded)), "<u8")
    index = np.stack([sizes.cumsum() - sizes, sizes], 1)
    compression = {
        "cname": "zstd",
        "clevel": 1,
        "shuffle": shuffle,
        "typesize": words.itemsize,
        "blocksize": BLOCK_BYTES,
    }
    sharding = {
        "chunk_shape": [chunk],
        "codecs": [_BYTES, {"name": "blosc", "configuration": compression}, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "end",
    }
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [len(words)],
        "data_type": words.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk * len(encoded)]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    files.create(f"{path}/{SHARD}", *encoded, _with_checksum(index.tobytes()))
    files.create(f"{path}/zarr.json", json.dumps(metadata).encode())


def _with_checksum(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(4, "little")


def stream_fingerprints(
    files: Files, path: str, offsets: np.ndarray, lengths: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Decode the fingerprints at rising offsets, a batch at a time, into one reused buffer.

    Each batch is a slice of `offsets`, the buffer, and where each fingerprint starts in it.
    """
    shard = _Shard(files, path)
    ends = offsets + 2 * lengths
    if len(ends) and ends[-1] > shard.words:
        raise array_error(files, path, "it is shorter than its rows say")
    size = shard.chunk
    room = BATCH_WORDS + 2 * int(lengths.max(initial=0)) + 2 * size
    buffer, first, held = np.empty(room, shard.dtype), 0, (-1, 0)
    while first < len(offsets):
        base = int(offsets[first]) // size
        last = max(first + 1, int(np.searchsorted(ends, base * size + BATCH_WORDS, "right")))
        spans = zip(offsets[first:last].tolist(), ends[first:last].tolist(), strict=True)
        for chunk in sorted({c for a, b in spans for c in range(a // size, -(-b // size))}):
            at = (chunk - base) * size
            # A fingerprint that straddles two batches would else have its chunk decoded twice.
            if chunk == held[0]:
                buffer[at : at + size] = buffer[held[1] : held[1] + size]
            else:
                shard.decode(chunk, buffer[at : at + size])
            held = chunk, at
        yield slice(first, last), buffer, offsets[first:last] - base * size
        first = last


class _Shard:
    """Reads the chunks of an array that `_write_array` wrote."""

    def __init__(self, files: Files, path: str) -> None:
        self._files, self._path = files, path
        try:
            about = json.loads(files.read(f"{path}/zarr.json"))
            self._data = files.read(f"{path}/{SHARD}")
            [self.words], self.dtype = about["shape"], np.dtype(about["data_type"])
            [self.chunk] = about["codecs"][0]["configuration"]["chunk_shape"]
            size = 16 * max(1, -(-self.words // self.chunk)) + 4
            index = np.frombuffer(self._checked(len(self._data) - size, size), "<u8")
        except (FileNotFoundError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise array_error(files, path, str(error)) from error
        except OSError as error:
            raise_unreadable(files, path, error)
        self._index = index.reshape(-1, 2).tolist()

    def decode(self, chunk: int, into: np.ndarray) -> None:
        encoded = self._checked(*self._index[chunk])
        # Blosc's header has the size that it will write.
        if int.from_bytes(encoded[4:8], "little") != into.nbytes:
            raise array_error(self._files, self._path, "a chunk has the wrong size")
        blosc.decompress(encoded, into)

    def _checked(self, start: int, size: int) -> bytes:
        end = start + size
        data, crc = self._data[start : end - 4], self._data[end - 4 : end]
        if start < 0 or google_crc32c.value(data).to_bytes(4, "little") != crc:
            raise array_error(self._files, self._path, "it does not match its checksum")
        return data


def array_error(files: Files, path: str, reason: str) -> DamageError:
    """Make the error for an array that cannot be used: it is pruned, missing or damaged."""
    run_folder, kind, name = path.rsplit("/", 2)
    if files.exists(layout.pruned_file(run_folder, f"{kind}/{name}")):
        return DamageError(f"{files.locate(path)} was pruned or discarded. Choose other steps.")
    for name in (SHARD, "zarr.json"):
        if not files.exists(f"{path}/{name}"):
            return missing(files, f"{path}/{name}")
    return damaged(files, path, reason)
