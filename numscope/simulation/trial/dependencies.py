"""The files and variables that a script has read. A finished run holds while none has changed."""

import hashlib
import inspect
import os
import site
import stat
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numscope.simulation.trial.journal import cache_folders

MISSING = "missing"
# A data set may have millions of files. Modules are noted beyond this.
_MAX_PATHS = 2000
# A larger file is known by its size and time.
_MAX_HASHED_BYTES = 2**20
# These differ from one launch to the next.
_LAUNCH_VARIABLES = ("MASTER_", "TORCHELASTIC_", "SLURM_", "RANK", "LOCAL_RANK", "GROUP_RANK")


class Dependencies:
    """Each is a kind and a name, such as `path:/data/train.txt`, with a digest of its state."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.states: dict[str, str] = {}
        self._variables, self._searched = dict(variables), {str(Path.cwd())}
        installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
        installed += [*site.getsitepackages(), site.getusersitepackages()]
        installed.append(str(Path(__file__).parents[2]))
        self._libraries = tuple(f"{f}/" for p in installed for f in (p, os.path.realpath(p)))
        self._ignored = (*self._libraries, *(f"{p}/" for p in cache_folders()), "/dev/", "/run/")

    @property
    def is_full(self) -> bool:
        return len(self.states) >= _MAX_PATHS

    def note_path(self, path: str) -> None:
        if (key := f"path:{path}") not in self.states and not f"{path}/".startswith(self._ignored):
            self.states[key] = _state_of_path(path)

    def note_listing(self, folder: str, is_made: Callable[[str], bool]) -> None:
        # Libraries list the folders that they import from, where logs come and go.
        is_searched = folder in self._searched or folder in sys.path
        if not (is_searched or self.is_full or f"{folder}/".startswith(self._ignored)):
            key = f"listing:{folder}"
            self.states[key] = self.states.get(key) or _state_of_listing(folder, is_made)

    def note_modules(self) -> None:
        for module in list(sys.modules.values()):
            # A lazy module would load if it were asked.
            path = inspect.getattr_static(module, "__file__", None)
            if (
                isinstance(path, str)
                and path.startswith("/")
                and not path.startswith(self._ignored)
            ):
                self.note_path(os.path.realpath(path))

    def watch_variables(self) -> None:
        """Note the variables that the user's own code reads, from now on."""
        kind: Any = type(os.environ)
        read = kind.__getitem__

        def read_and_note(environment: Any, name: Any) -> Any:
            frame: Any = sys._getframe(1)  # noqa: SLF001  (it is documented)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            is_users = not frame.f_code.co_filename.startswith((*self._libraries, "<frozen"))
            if is_users and isinstance(name, str) and not name.startswith(_LAUNCH_VARIABLES):
                self.states[f"variable:{name}"] = _digest(repr(self._variables.get(name)))
            return read(environment, name)

        kind.__getitem__ = read_and_note


def first_change(states: Mapping[str, str]) -> str | None:
    """Return the name of a file or a variable that is no longer as it was."""
    for key, state in states.items():
        kind, _, name = key.partition(":")
        if kind == "variable":
            now = _digest(repr(os.environ.get(name)))
        else:
            now = _state_of_path(name) if kind == "path" else _state_of_listing(name)
        if now != state:
            return name
    return None


def _state_of_path(path: str) -> str:
    try:
        found = Path(path).stat()
        if not stat.S_ISREG(found.st_mode):
            return "exists"
        if found.st_size > _MAX_HASHED_BYTES:
            return f"{found.st_size} {found.st_mtime_ns}"
        return _digest(Path(path).read_bytes())
    except (OSError, ValueError):
        return MISSING


def _state_of_listing(folder: str, is_made: Callable[[str], bool] = lambda path: False) -> str:
    try:
        paths = [path for path in Path(folder).iterdir() if path.name != "__pycache__"]
    except (OSError, ValueError):
        return MISSING
    return _digest(repr(sorted(path.name for path in paths if not is_made(str(path)))))


def _digest(content: str | bytes) -> str:
    return hashlib.blake2s(os.fsencode(content), digest_size=8).hexdigest()
