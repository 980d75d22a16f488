"""A cache of tables on this user's disk, keyed by a digest of all that they were made from.

It only saves time: a file that is damaged, lost or cannot be written is worked out again.
"""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from numscope.config.user_files import expanded
from numscope.source import code_digest
from numscope.store.answer_memo import once_per_answer
from numscope.store.filesystem.checksums import checksum
from numscope.store.filesystem.files import cache_folder

MAX_BYTES = 2 * 2**30
# The folder is trimmed about once for so many bytes written, by whichever process writes them.
TRIM_EVERY = 2**26

_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


def digest(*inputs: object) -> str:
    """Hash inputs that are bytes, or whose `repr` says everything about them."""
    hashed = hashlib.blake2b(digest_size=20)
    for value in inputs:
        data = value if isinstance(value, bytes) else ascii(value).encode()
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as stream:
        # One batch is quicker to read, but making it copies the table.
        stream.write_table(table if table.nbytes > 2**25 else table.combine_chunks())
    return sink.getvalue().to_pybytes()


def decode(data: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


class Cache:
    """Keeps tables on disk. It serves only those that the same version of the code made."""

    def __init__(self) -> None:
        self._folder = expanded(cache_folder()) / "analyses"
        self._code = _current_code()

    def __contains__(self, key: str) -> bool:
        return os.access(self._path(key), os.R_OK)

    def load(self, key: str) -> pa.Table | None:
        try:
            stored = memoryview(self._path(key).read_bytes())
        except OSError:
            return None
        if stored[-4:] != _checksum_bytes(stored[:-4]):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))
        return decode(stored[:-4])

    def load_or_make(self, key: str, make: Callable[[], pa.Table]) -> pa.Table:
        if (table := self.load(key)) is None:
            self.save(key, encode(table := make()))
        return table

    def save(self, key: str, data: bytes) -> None:
        if code_digest() != self._code:  # A module of a later version may have been loaded.
            return
        draft = self._folder / f".{secrets.token_hex(8)}"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.writelines([data, _checksum_bytes(data)])
            draft.replace(self._path(key))
            if secrets.randbelow(TRIM_EVERY) < max(len(data), 4096):
                self._trim()
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._code}-{key}"

    def _trim(self) -> None:
        """Delete the least recently used files until the folder is within its limit."""
        found = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                found.append((stat.st_mtime_ns, max(stat.st_size, 4096), path))
        room = MAX_BYTES
        for _, size, path in sorted(found, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


@once_per_answer
def _current_code() -> str:
    return code_digest(again=True)


def _checksum_bytes(data: bytes | memoryview) -> bytes:
    return checksum(data).to_bytes(4, "little")
