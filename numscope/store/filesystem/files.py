"""A store's files, by paths relative to its root. Each is written once, whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from numscope.config.user_files import expanded

Bytes = bytes | memoryview


@dataclass(frozen=True)
class FileInfo:
    size: int
    modified: float


class Files(ABC):
    """The operations that a store needs. It can be pickled, and every failure is an OSError."""

    @abstractmethod
    def locate(self, path: str = "") -> str:
        """Return the full path or URL."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """List a folder in sorted order, without files that are still being written."""

    @abstractmethod
    def walk(self, folder: str) -> dict[str, FileInfo]:
        """List every file below a folder, half-written ones too, by its path from that folder."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def create(self, path: str, *chunks: Bytes) -> bool:
        """Write a file durably. If the file exists, leave it alone and return False."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all in it. A missing path is no error."""

    @abstractmethod
    def local(self, paths: Sequence[str], fresh: bool = False) -> list[str]:
        """Return paths that open the files on this machine. A missing file is missing there too."""

    def make_root(self) -> None:  # noqa: B027
        """Make what must exist before the first file, which is the bucket on S3."""

    @abstractmethod
    def draft(self, path: str, sync: bool = True) -> contextlib.AbstractContextManager[Path]:
        """Give a local path to write a large file to. Leaving the block publishes the file.

        Without `sync`, the file outlives its process, but perhaps not a loss of power.
        """


def cache_folder() -> str:
    """Return this user's folder for what can be fetched or computed again."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.environ.get("NUMSCOPE_CACHE") or f"{caches}/numscope"


class LocalFiles(Files):
    def __init__(self, location: str) -> None:
        # Absolute, as a training script may change its directory after attaching.
        self.root = expanded(location).absolute()

    def locate(self, path: str = "") -> str:
        return str(self.root / path)

    def exists(self, path: str) -> bool:
        return (self.root / path).exists()

    def names(self, folder: str) -> list[str]:
        try:
            # Several times faster than Path.iterdir, and every query lists every part.
            return sorted(n for n in os.listdir(self.root / folder) if n[0] != ".")  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, folder: str) -> dict[str, FileInfo]:
        top, found = self.root / folder, {}
        for parent, _, names in os.walk(top):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    stat = path.stat()
                    found[path.relative_to(top).as_posix()] = FileInfo(stat.st_size, stat.st_mtime)
        return found

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def create(self, path: str, *chunks: Bytes) -> bool:
        try:
            with self.draft(path) as draft, draft.open("xb") as file:
                file.writelines(chunks)
        except _AlreadyPublished:
            return False
        return True

    def remove(self, path: str) -> None:
        target = self.root / path
        if target.is_symlink() or not target.is_dir():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                target.unlink()
        else:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(target)

    def local(self, paths: Sequence[str], fresh: bool = False) -> list[str]:
        return [f"{self.root}/{path}" for path in paths]

    @contextlib.contextmanager
    def draft(self, path: str, sync: bool = True) -> Iterator[Path]:
        target = self.root / path
        _make_folder(target.parent)
        draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
        try:
            yield draft
            if sync:
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            _publish(draft, target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        if sync:
            sync_folder(target.parent)


class _AlreadyPublished(FileExistsError):
    """The file itself exists, as opposed to a file in the place of its folder."""


def _publish(draft: Path, target: Path) -> None:
    try:
        # Unlike a rename, a link never replaces another writer's file.
        target.hardlink_to(draft)
    except OSError:  # Some network and FUSE file systems have no links.
        if target.exists():
            raise _AlreadyPublished(target) from None
        draft.rename(target)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    if os.name == "nt":
        return
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(handle)
