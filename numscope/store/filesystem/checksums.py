"""Checksums of whole files. DuckDB ignores Parquet's own, and would read a flipped bit as data."""

from collections.abc import Mapping
from pathlib import Path

import google_crc32c

from numscope.errors import StoreError
from numscope.store.filesystem.files import Bytes, Files

# A file's size and time of change. While they stay, the file is taken to be the same.
Stamp = tuple[int, int]

_PIECE = 2**20
_MAX_REMEMBERED = 200_000
_passed: dict[str, Stamp] = {}


def checksum(data: Bytes) -> int:
    # The library takes only bytes, so large data is copied a little at a time.
    crc, view = 0, memoryview(data)
    for start in range(0, len(view), _PIECE):
        crc = google_crc32c.extend(crc, view[start : start + _PIECE].tobytes())
    return crc


def file_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while piece := file.read(_PIECE):
            crc = google_crc32c.extend(crc, piece)
    return crc


def stamp_of(path: str | Path) -> Stamp:
    stat = Path(path).stat()
    return stat.st_size, stat.st_mtime_ns


def checked(
    files: Files, checksums: Mapping[str, int], trusted: Stamp | None = None, again: bool = False
) -> list[str]:
    """Local paths of files that match their checksums. A process reads each once, or `again`."""
    local = files.local(list(checksums), fresh=again)
    for copy, (path, crc) in zip(local, checksums.items(), strict=True):
        try:
            stamp = stamp_of(copy)
            if not again and stamp in (trusted, _passed.get(copy)):
                continue
            _passed.pop(copy, None)
            # A mirror's copy may be the damaged one, or the store's may have been restored.
            if file_checksum(Path(copy)) != crc and (
                file_checksum(Path(files.local([path], fresh=True)[0])) != crc
            ):
                raise damaged(files, path, "it does not match its checksum")
        except FileNotFoundError:
            raise missing(files, path) from None
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"Cannot read {files.locate(path)}: {error}.") from error
        if len(_passed) >= _MAX_REMEMBERED:
            _passed.clear()
        _passed[copy] = stamp
    return local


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
