"""Checksums of whole files. DuckDB ignores Parquet's own, and would read a flipped bit as data."""

from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import google_crc32c

from numscope.errors import StoreError
from numscope.store.filesystem.files import Bytes, Files

# A file's size and time of change. While they stay, the file is taken to be the same.
SizeAndTime = tuple[int, int]

_CHUNK_BYTES = 2**20
_MAX_REMEMBERED = 200_000
_passed: dict[str, SizeAndTime] = {}


def checksum(data: Bytes) -> int:
    # The library takes only bytes, so large data is copied a little at a time.
    crc, view = 0, memoryview(data)
    for start in range(0, len(view), _CHUNK_BYTES):
        crc = google_crc32c.extend(crc, view[start : start + _CHUNK_BYTES].tobytes())
    return crc


def file_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc = google_crc32c.extend(crc, chunk)
    return crc


def size_and_time(path: str | Path) -> SizeAndTime:
    stat = Path(path).stat()
    return stat.st_size, stat.st_mtime_ns


def checked_paths(
    files: Files, crcs: Mapping[str, int], trusted: SizeAndTime | None = None, again: bool = False
) -> list[str]:
    """Check files against their checksums, and return their local paths.

    A process reads each file once, unless the file changes or `again` is set.
    """
    local = files.local(list(crcs), fresh=again)
    for copy, (path, crc) in zip(local, crcs.items(), strict=True):
        try:
            state = size_and_time(copy)
            if not again and state in (trusted, _passed.get(copy)):
                continue
            _passed.pop(copy, None)
            # A mirror's copy may be the damaged one, or the store's may have been restored.
            matches = file_checksum(Path(copy)) == crc or (
                file_checksum(Path(files.local([path], fresh=True)[0])) == crc
            )
        except FileNotFoundError:
            raise missing(files, path) from None
        except OSError as error:
            raise_unreadable(files, path, error)
        if not matches:
            raise damaged(files, path, "it does not match its checksum")
        if len(_passed) >= _MAX_REMEMBERED:
            _passed.clear()
        _passed[copy] = state
    return local


def raise_unreadable(files: Files, path: str, error: Exception) -> NoReturn:
    """Report a failure of the disk or the network, which says nothing of the file's content."""
    if isinstance(error, StoreError):
        raise error
    raise StoreError(f"Cannot read {files.locate(path)}: {error}.") from error


_REMEDY = "Restore it from a copy, or give it up with `numscope runs verify --discard`."


class DamageError(StoreError):
    """A file that is lost or changed, as opposed to a store that cannot be reached just now."""

    @property
    def cause(self) -> str:
        """The message without its advice, which holds only if every machine finds the same."""
        return str(self).removesuffix(f" {_REMEDY}")


def damaged(files: Files, path: str, reason: str) -> DamageError:
    return DamageError(f"{files.locate(path)} is damaged: {reason}. {_REMEDY}")


def missing(files: Files, path: str) -> DamageError:
    return DamageError(f"{files.locate(path)} is missing. {_REMEDY}")
