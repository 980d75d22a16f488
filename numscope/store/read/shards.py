"""Streams a segment's fingerprints, a few chunks at a time.

zarr decodes a whole selection into one fresh array, chunk by chunk through its event loop. An
analysis reads every fingerprint once, and is several times faster from a buffer that stays cached.
"""

import json
from collections.abc import Iterator

import google_crc32c
import numpy as np
from numcodecs import blosc

from numscope.errors import StoreError
from numscope.store.encoding import SHARD
from numscope.store.filesystem.files import Files
from numscope.store.read.arrays import fault

# Words to decode before handing them on: 2 MB.
RUN_WORDS = 2**19


def fingerprint_runs(
    files: Files, path: str, offsets: np.ndarray, lengths: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For rising offsets: some of them, words that hold those, and where in the words each starts.

    The words are overwritten by the next run.
    """
    shard = _Shard(files, path)
    ends = offsets + 2 * lengths
    if len(ends) and ends[-1] > shard.words:
        raise fault(files, path, "it is shorter than its rows say")
    size = shard.chunk
    room = RUN_WORDS + 2 * int(lengths.max(initial=0)) + 2 * size
    buffer, first, held = np.empty(room, shard.dtype), 0, (-1, 0)
    while first < len(offsets):
        base = int(offsets[first]) // size
        last = max(first + 1, int(np.searchsorted(ends, base * size + RUN_WORDS, "right")))
        spans = zip(offsets[first:last].tolist(), ends[first:last].tolist(), strict=True)
        for chunk in sorted({c for a, b in spans for c in range(a // size, -(-b // size))}):
            at = (chunk - base) * size
            # A fingerprint that straddles two runs would else have its chunk decoded twice.
            if chunk == held[0]:
                buffer[at : at + size] = buffer[held[1] : held[1] + size]
            else:
                shard.decode(chunk, buffer[at : at + size])
            held = chunk, at
        yield slice(first, last), buffer, offsets[first:last] - base * size
        first = last


class _Shard:
    """The layout that `encoding` writes."""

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
            raise fault(files, path, str(error)) from error
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"Cannot read {files.locate(path)}: {error}.") from error
        self._index = index.reshape(-1, 2).tolist()

    def decode(self, chunk: int, into: np.ndarray) -> None:
        encoded = self._checked(*self._index[chunk])
        # Blosc's header has the size that it will write.
        if int.from_bytes(encoded[4:8], "little") != into.nbytes:
            raise fault(self._files, self._path, "a chunk has the wrong size")
        blosc.decompress(encoded, into)

    def _checked(self, start: int, size: int) -> bytes:
        data, crc = (
            self._data[start : start + size - 4],
            self._data[start + size - 4 : start + size],
        )
        if start < 0 or google_crc32c.value(data).to_bytes(4, "little") != crc:
            raise fault(self._files, self._path, "it does not match its checksum")
        return data
