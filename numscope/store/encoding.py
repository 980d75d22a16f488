"""Writes a 1-D Zarr v3 array as one shard.

zarr's own writer never syncs, fails at interpreter exit, and holds the GIL long enough to slow
training. Reading goes through zarr.
"""

import json

import google_crc32c
import numpy as np
from numcodecs import Blosc

from numscope.schema.fingerprint import Fingerprint
from numscope.store.filesystem.checksums import checksum
from numscope.store.filesystem.files import Files

SHARD = "c.0"
# Measured on real tensors: Blosc's default blocks compress raw bf16 1.26×, these 1.42×.
BLOCK_BYTES = 2**18
_SHUFFLES = {"shuffle": Blosc.SHUFFLE, "bitshuffle": Blosc.BITSHUFFLE}
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def write_fingerprints(files: Files, path: str, fingerprints: list[Fingerprint]) -> None:
    """Each is its gaps between patterns, then its counts. Small gaps compress to nearly nothing."""
    pieces: list[np.ndarray] = []
    for fingerprint in fingerprints:
        gaps = fingerprint.patterns.copy()
        gaps[1:] -= fingerprint.patterns[:-1]
        pieces += [gaps, fingerprint.counts]
    words = np.concatenate(pieces)
    dtype = np.uint32 if words.max(initial=0) < 2**32 else np.uint64
    _write_array(files, path, words.astype(dtype), chunk=2**17, shuffle="bitshuffle")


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
        piece = words[start : start + chunk]
        if len(piece) < chunk:
            piece = np.pad(piece, (0, chunk - len(piece)))
        encoded.append(_with_checksum(bytes(codec.encode(piece))))
    sizes = np.array([len(piece) for piece in encoded], "<u8")
    index = np.stack([sizes.cumsum() - sizes, sizes], 1)
    blosc = {
        "cname": "zstd",
        "clevel": 1,
        "shuffle": shuffle,
        "typesize": words.itemsize,
        "blocksize": BLOCK_BYTES,
    }
    sharding = {
        "chunk_shape": [chunk],
        "codecs": [_BYTES, {"name": "blosc", "configuration": blosc}, {"name": "crc32c"}],
        "index_codecs": [_BYTES, {"name": "crc32c"}],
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
