"""Lets a script write, rename and delete as it likes, while the user's files stay as they are.

Python's file functions, and the libraries' that write from C++ or Rust, are replaced for the rest
of the process. They show the script the files as the `Journal` has them. An audit hook refuses any
write from Python that gets past them.
"""

# It replaces the functions of `os`, and passes paths on as the text that they take.
# ruff: noqa: PTH102, PTH105, PTH106, PTH107, PTH112, PTH114, PTH115, PTH116, PTH118, PTH120
# ruff: noqa: PTH208, PTH211

import contextlib
import errno
import functools
import importlib.util
import os
import pkgutil
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from numscope.simulation.trial.dependencies import Dependencies
from numscope.simulation.trial.journal import Journal

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Each function, with the position and the keyword of its path.
_READERS = {
    "os:stat": (0, "path"),
    "os:lstat": (0, "path"),
    "os:readlink": (0, "path"),
    "torch:load": (0, "f"),
    "safetensors:safe_open": (0, "filename"),
}
_OVERWRITERS = {
    "torch:save": (1, "f"),
    "torch.jit:ScriptModule.save": (1, "f"),
    "torch.jit:RecursiveScriptModule.save": (1, "f"),
    "torch.export:save": (1, "f"),
    "torch.distributed:FileStore.__init__": (1, "file_name"),
    "safetensors:serialize_file": (1, "filename"),
    "tokenizers:Tokenizer.save": (1, "path"),
}
_EDITORS = {
    f"os:{name}": (0, "path")
    for name in ("truncate", "chmod", "chown", "utime", "setxattr")
    if hasattr(os, name)
}
# For each audit event, its paths' positions, each with that of its folder's descriptor.
_AUDITED: dict[str, dict[int, int | None]] = {
    "open": {0: None},
    "os.truncate": {0: None},
    "os.mkdir": {0: 2},
    "os.remove": {0: 1},
    "os.rmdir": {0: 1},
    "os.rename": {0: 2, 1: 3},
}


class _Thread(threading.local):
    # While it is set, every function does what it did before.
    unguarded = False


class FileGuard:
    def __init__(self, run_folder: Path, dependencies: Dependencies) -> None:
        self._journal, self._dependencies = Journal(run_folder), dependencies
        self._own = (f"{run_folder.resolve()}/", "/proc/", "/sys/")
        self._thread = _Thread()

    def install(self) -> None:
        handlers: dict[str, Callable[..., Any]] = {
            "builtins:open": self._open,
            "os:open": self._open_descriptor,
            "os:listdir": self._listdir,
            "os:scandir": self._scandir,
        }
        changes: dict[str, Callable[..., Any]] = {
            "mkdir": self._mkdir,
            "rmdir": self._rmdir,
            "remove": self._remove,
            "unlink": self._remove,
            "rename": self._rename,
            "replace": self._rename,
            "link": self._link,
            "symlink": self._symlink,
        }
        handlers |= {f"os:{name}": self._in_place_of(own) for name, own in changes.items()}
        for table, locate in (
            (_READERS, self._to_read),
            (_OVERWRITERS, functools.partial(self._to_write, keeps=False)),
            (_EDITORS, self._to_edit),
        ):
            for name, where in table.items():
                if importlib.util.find_spec(name.partition(":")[0]):
                    follows = name not in ("os:lstat", "os:readlink")
                    handlers[name] = functools.partial(self._redirect, locate, *where, follows)
        _replace_everywhere(handlers, self._thread)
        sys.addaudithook(self._audit)

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        before, self._thread.unguarded = self._thread.unguarded, True
        try:
            yield
        finally:
            self._thread.unguarded = before

    def protects(self, path: Path) -> bool:
        """Return whether this is a file or a folder of the user's, or a link to one."""
        with self.unguarded():
            whole = _whole(path)
            return not whole.startswith("/dev/std") and (
                self._is_users(whole) or self._is_users(os.path.realpath(whole))
            )

    # Where a path leads. These take whole paths, and return None for the path itself.

    def _is_free(self, path: str) -> bool:
        return path.startswith(self._own) or "/__pycache__/" in f"{path}/"

    def _is_users(self, path: str) -> bool:
        try:
            mode = os.lstat(path).st_mode
        except (OSError, ValueError):
            return False
        is_stored = stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)
        is_made = self._journal.is_made(path) or self._journal.is_temporary(path)
        return is_stored and not (self._is_free(path) or is_made)

    def _follow(self, path: str) -> str:
        """Return where a link points for the script, which may have replaced or removed it."""
        for _ in range(40):
            copy = self._journal.find_copy(path)
            if not os.path.islink(copy or path) or self._journal.is_hidden(path):
                break
            path = _whole(os.path.join(os.path.dirname(path), os.readlink(copy or path)))
        return path

    def _to_read(self, path: str) -> str | None:
        if not (self._dependencies.is_full or self._is_free(path) or self._journal.is_made(path)):
            self._dependencies.note_path(path)
        if not self._journal.has_changes:
            return None
        if self._journal.is_hidden(path):
            raise _error(errno.ENOENT, path)
        return str(copy) if (copy := self._journal.find_copy(path)) else None

    def _to_write(self, path: str, keeps: bool) -> str | None:
        """`keeps` says that the file's bytes are still needed."""
        if self._journal.is_hidden(os.path.dirname(path)):
            raise _error(errno.ENOENT, path)
        if not self._is_users(path):
            self._note_if_new(path)
            return None
        was_hidden = self._journal.is_hidden(path)
        if _is_folder(path) and not was_hidden:
            return None
        copy = self._journal.place_of_copy(path)
        if not (was_hidden or os.path.lexists(copy)):
            draft = f"{copy}.{os.getpid()}.{threading.get_ident()}"
            shutil.copyfile(path, draft) if keeps else Path(draft).touch()
            os.replace(draft, copy)
        self._journal.unhide(path)
        return str(copy)

    def _to_edit(self, path: str) -> str | None:
        self._to_read(path)
        return self._to_write(path, keeps=True) if os.path.lexists(path) else None

    def _note_if_new(self, path: str) -> None:
        if not (os.path.lexists(path) or self._is_free(path)):
            self._journal.note_made(path)

    def _locate(
        self, locate: Callable[[str], str | None], given: Any, folder: int | None, follows: bool
    ) -> Any:
        """Return what to pass on in place of an argument, which may be an open file."""
        if not isinstance(given, str | bytes | os.PathLike) or not os.fspath(given):
            return given
        with self.unguarded():
            path = _whole(given, folder)
            target = self._follow(path) if follows else path
            if found := locate(target):
                return found
            is_relinked = target != path and self._journal.find_copy(path)
            return target if folder is not None or is_relinked else given

    # The replacements. Each gets the function that it replaces first.

    def _redirect(
        self,
        locate: Callable[[str], str | None],
        position: int,
        keyword: str,
        follows: bool,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        how = kwargs.get("dir_fd"), follows and kwargs.get("follow_symlinks", True)
        if len(args) > position:
            path = self._locate(locate, args[position], *how)
            args = (*args[:position], path, *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = self._locate(locate, kwargs[keyword], *how)
        return function(*args, **kwargs)

    def _open(
        self, function: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        locate: Callable[[str], str | None] = self._to_edit if "+" in mode else self._to_read
        if "r" not in mode:
            locate = functools.partial(self._to_write, keeps="a" in mode)
        return function(self._locate(locate, file, None, True), mode, *args, **kwargs)

    def _open_descriptor(
        self, function: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        locate: Callable[[str], str | None] = self._to_edit if flags & _WRITES else self._to_read
        if flags & os.O_CREAT:
            locate = functools.partial(self._to_write, keeps=not flags & os.O_TRUNC)
        path = self._locate(locate, path, kwargs.get("dir_fd"), not flags & os.O_NOFOLLOW)
        return function(path, flags, *args, **kwargs)

    def _listdir(self, function: Callable[..., Any], path: Any = None) -> Any:
        hidden = self._hidden_in(path)
        return [name for name in function(path) if os.fsdecode(name) not in hidden]

    def _scandir(self, function: Callable[..., Any], path: Any = None) -> Any:
        if not (hidden := self._hidden_in(path)):
            return function(path)
        with function(path) as entries:
            return _Entries([entry for entry in entries if os.fsdecode(entry.name) not in hidden])

    def _hidden_in(self, given: Any) -> set[str]:
        with self.unguarded():
            path = _named(given) if isinstance(given, int) else os.path.realpath(given or ".")
            path = os.fsdecode(path)
            self._to_read(path)
            if not (self._is_free(path) or self._journal.is_made(path)):
                self._dependencies.note_listing(path, self._journal.is_made)
            names = os.listdir(path) if self._journal.has_changes else ()
            return {name for name in names if self._journal.is_hidden(os.path.join(path, name))}

    def _in_place_of(self, change: Callable[..., None]) -> Callable[..., None]:
        """Make a replacement that calls `change` with the paths made whole."""

        def replacement(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            has_two = change in (self._rename, self._link, self._symlink)
            names = ("src", "dst") if has_two else ("path", "mode")
            given = dict(zip(names, args, strict=False)) | kwargs
            with self.unguarded():
                if not has_two:
                    mode = [given["mode"]] if "mode" in given else []
                    change(_whole(given["path"], given.get("dir_fd")), *mode)
                elif change == self._symlink:
                    change(given["src"], _whole(given["dst"], given.get("dir_fd")))
                else:
                    change(*(_whole(given[n], given.get(f"{n}_dir_fd")) for n in names))

        return replacement

    def _exists(self, path: str) -> bool:
        return os.path.lexists(path) and not self._journal.is_hidden(path)

    def _visible_in(self, folder: str) -> list[str]:
        return [name for name in os.listdir(folder) if self._exists(os.path.join(folder, name))]

    def _mkdir(self, path: str, mode: int = 0o777) -> None:
        if self._journal.is_hidden(path) and _is_folder(path):
            self._journal.unhide(path)
        else:
            self._to_read(os.path.dirname(path))
            self._note_if_new(path)
            os.mkdir(path, mode)

    def _rmdir(self, path: str) -> None:
        self._to_read(path)
        if os.path.islink(path):
            raise _error(errno.ENOTDIR, path)
        if self._visible_in(path):
            raise _error(errno.ENOTEMPTY, path)
        if self._is_users(path) or os.listdir(path):
            self._journal.hide(path)
        else:
            os.rmdir(path)

    def _remove(self, path: str) -> None:
        if not self._is_users(path):
            os.remove(path)
        elif _is_folder(self._to_read(path) or path):
            raise _error(errno.EISDIR, path)
        else:
            self._journal.hide(path)

    def _rename(self, source: str, target: str) -> None:
        place = self._to_read(source) or source
        os.lstat(place)
        if source == target:
            return
        if _is_folder(place):
            self._rename_folder(source, target)
            return
        if _is_folder(target) and self._exists(target):
            raise _error(errno.EISDIR, target)
        new_place = self._to_write(target, keeps=False) or target
        if place == source and self._is_users(source):
            Path(new_place).unlink(missing_ok=True)
            shutil.copy2(source, new_place, follow_symlinks=False)
        elif (place, new_place) == (source, target):
            os.replace(source, target)
        else:
            # The copies may be on another disk.
            Path(new_place).unlink(missing_ok=True)
            shutil.move(place, new_place)
        if self._is_users(source):
            self._journal.hide(source)

    def _rename_folder(self, source: str, target: str) -> None:
        if target.startswith(f"{source}/"):
            raise _error(errno.EINVAL, target)
        if not self._exists(target):
            self._mkdir(target)
        elif not _is_folder(target):
            raise _error(errno.ENOTDIR, target)
        elif self._visible_in(target):
            raise _error(errno.ENOTEMPTY, target)
        for name in self._visible_in(source):
            self._rename(os.path.join(source, name), os.path.join(target, name))
        self._rmdir(source)

    def _link(self, source: str, target: str) -> None:
        # A write through a hard link would reach the user's file, so this makes a copy.
        place = self._to_read(source) or source
        os.stat(place)
        shutil.copy2(place, self._to_create(target))

    def _symlink(self, text: Any, target: str) -> None:
        os.symlink(text, self._to_create(target))

    def _to_create(self, path: str) -> str:
        if self._exists(path):
            raise _error(errno.EEXIST, path)
        return self._to_write(path, keeps=False) or path

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "tempfile.mkdtemp":
            with self.unguarded():
                self._journal.note_temporary(_whole(args[0]))
        if event not in _AUDITED or self._thread.unguarded:
            return
        if event == "open" and not args[2] & _WRITES:
            return
        for position, folder in _AUDITED[event].items():
            if isinstance(args[position], int):
                continue
            with self.unguarded():
                path = _whole(args[position], None if folder is None else args[folder])
                path = os.path.realpath(path) if folder is None else path
                is_harmless = event in ("open", "os.mkdir") and os.path.isdir(path)
                if self._is_users(path) and not is_harmless:
                    raise PermissionError(
                        errno.EACCES,
                        "A trial changes none of your files, and cannot redirect this call. Use "
                        "open(), or give the script an empty folder to write to",
                        path,
                    )
                self._note_if_new(path)


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` returns, over a list."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        pass

    close = __exit__


class _Replacement:
    """Stands for a function. Like a built-in one, it does not become a method of a class."""

    def __init__(self, function: Any, handler: Callable[..., Any], thread: _Thread) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._handler, self._thread = function, handler, thread

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.unguarded:
            return self._function(*args, **kwargs)
        return self._handler(self._function, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._function.__module__}:{self._function.__name__}",)


def _replace_everywhere(handlers: dict[str, Callable[..., Any]], thread: _Thread) -> None:
    """Replace each function, also in the modules that have imported it by name."""
    replacements = {}
    for name, handler in handlers.items():
        function = pkgutil.resolve_name(name)
        replacement = replacements[id(function)] = _Replacement(function, handler, thread)
        if "." in name.partition(":")[2]:
            owner, _, method = name.rpartition(".")
            setattr(pkgutil.resolve_name(owner), method, _as_method(replacement))
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if id(function) in map(id, able):
                able.add(replacement)
    for name, module in list(sys.modules.items()):
        # Imports go through these two, and must stay quick.
        if name not in ("posix", "_io") and isinstance(module, ModuleType):
            names = object.__getattribute__(module, "__dict__")
            names.update(
                {k: replacements[id(v)] for k, v in names.items() if id(v) in replacements}
            )


def _as_method(replacement: _Replacement) -> Callable[..., Any]:
    return lambda *args, **kwargs: replacement(*args, **kwargs)


def _whole(given: Any, folder: int | None = None) -> str:
    """Return an absolute path in which only the last part can be a link."""
    path = os.fsdecode(given)
    if folder is not None and folder >= 0:
        path = os.path.join(_named(folder), path)
    head, name = os.path.split(path.rstrip("/") or "/")
    if name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(head), name)


def _named(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
