"""Paths as people type them, and text as their editors save it."""

import json
import os
from pathlib import Path

from numscope.errors import InputError


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does. Path.expanduser would raise for `~name` with no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def decoded(data: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{name}, line {line}, is not UTF-8. Save it as UTF-8.") from None
