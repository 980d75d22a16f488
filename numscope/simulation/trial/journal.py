"""What a run has done to files. It is on disk, so that ranks share it and it outlives a crash."""

import contextlib
import getpass
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

# A file that changed so long after a run's last sign of life is someone else's by now.
_GRACE_SECONDS = 5


class Journal:
    """A path is *made* if the run created it. Any other is the user's, and is never changed: the
    run writes to a *copy* of it, and what the run deletes is only *hidden* from the run.
    """

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "files"
        self._made, self._cached, self._temporary, self._copies, self._hidden = (
            self._folder / name for name in ("made", "cached", "temporary", "copies", "hidden")
        )

    def is_made(self, path: str) -> bool:
        return os.path.lexists(_entry(self._made, path))

    def note_made(self, path: str) -> None:
        """Call it before the path is created."""
        if not self.is_made(path):
            # Asked now, as the script may have moved its caches.
            if any(Path(path).is_relative_to(c) or c.is_relative_to(path) for c in cache_folders()):
                _note(self._cached, path)
            _note(self._made, path)

    def is_temporary(self, path: str) -> bool:
        """Return whether it is in a temporary folder, where all is the run's, whoever wrote it."""
        return any(os.path.lexists(_entry(self._temporary, str(p))) for p in Path(path).parents)

    def note_temporary(self, folder: str) -> None:
        if not os.path.lexists(folder):
            _note(self._temporary, folder)

    @property
    def has_changes(self) -> bool:
        """Whether the run sees any of the user's files differently."""
        return self._copies.exists()

    def place_of_copy(self, path: str) -> Path:
        self._copies.mkdir(parents=True, exist_ok=True)
        return _entry(self._copies, path)

    def find_copy(self, path: str) -> Path | None:
        return copy if os.path.lexists(copy := _entry(self._copies, path)) else None

    def is_hidden(self, path: str) -> bool:
        return _entry(self._hidden, path).exists()

    def hide(self, path: str) -> None:
        self.place_of_copy(path).unlink(missing_ok=True)
        self._hidden.mkdir(exist_ok=True)
        _entry(self._hidden, path).touch()

    def unhide(self, path: str) -> None:
        _entry(self._hidden, path).unlink(missing_ok=True)

    def note_alive(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "alive").touch()

    def sweep(self) -> list[str]:
        """Remove what the run made, but for caches. Return the paths that had to stay."""
        left, made, last_alive = [], [], 0.0
        # Another rank may be sweeping too.
        with contextlib.suppress(FileNotFoundError):
            last_alive = (self._folder / "alive").stat().st_mtime
            for entry in list(self._made.iterdir()):
                with contextlib.suppress(FileNotFoundError):
                    made.append((entry.readlink(), entry))
        # Files come before their folder.
        for path, entry in sorted(made, reverse=True):
            if os.path.lexists(self._cached / entry.name):
                continue
            try:
                if os.path.lexists(self._temporary / entry.name):
                    shutil.rmtree(path)
                elif path.is_dir() and not path.is_symlink():
                    path.rmdir()
                elif path.lstat().st_ctime <= last_alive + _GRACE_SECONDS:
                    path.unlink()
                else:
                    left.append(str(path))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:
                left.append(str(path))
            # Whatever appears there from now on is the user's.
            if not os.path.lexists(path):
                entry.unlink(missing_ok=True)
        return left

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def cache_folders() -> list[Path]:
    """Return the folders whose new files outlive a run: downloads and compiled kernels."""
    folders = [os.environ.get("XDG_CACHE_HOME") or "~/.cache", "~/.triton", "~/.nv"]
    with contextlib.suppress(KeyError, OSError):
        folders.append(f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    for name in ("HF_HUB", "HF_DATASETS", "NUMSCOPE"):
        folders.append(os.environ.get(f"{name}_CACHE", ""))
    for name in ("TRITON_CACHE", "NUMBA_CACHE", "TORCHINDUCTOR_CACHE", "TORCH_EXTENSIONS"):
        folders.append(os.environ.get(f"{name}_DIR", ""))
    for name in ("HF_HOME", "TORCH_HOME"):
        if home := os.environ.get(name):
            folders += [f"{home}/{own}" for own in ("hub", "datasets", "modules", "xet")]
    found = [Path(os.path.realpath(os.path.expanduser(f))) for f in folders if f]  # noqa: PTH111
    # Else a run's checkpoints would stay, and the next would resume from them.
    return [folder for folder in found if not Path.cwd().is_relative_to(folder)]


def _note(folder: Path, path: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A link is written at once, so no crash leaves half of a path.
    with contextlib.suppress(FileExistsError):
        _entry(folder, path).symlink_to(path)


def _entry(folder: Path, path: str) -> Path:
    return folder / hashlib.blake2s(os.fsencode(path), digest_size=16).hexdigest()
