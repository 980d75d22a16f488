"""A store's files, on a local disk or on S3, and their checksums."""

import os

from numscope.errors import InputError
from numscope.store.filesystem.files import Files, LocalFiles

DEFAULT_STORE = "numscope-data"

# A folder or an s3:// URL. None stands for NUMSCOPE_STORE, or else the default.
Location = str | os.PathLike[str] | None


def open_files(store: Location) -> Files:
    """Choose the file system for a store's location."""
    if store is None:
        store = os.environ.get("NUMSCOPE_STORE") or DEFAULT_STORE
    if not (location := os.fspath(store)):
        raise InputError("The store's path is empty. Name a folder.")
    if location.startswith("s3://"):
        from numscope.store.filesystem.s3 import S3Files

        return S3Files(location)
    if location.startswith("s3:/"):
        raise InputError(f"{location!r} has lost a slash. Pass s3:// URLs as text, not as a Path.")
    if "://" in location:
        raise InputError(f"A store is a folder or an s3:// URL, not {location!r}.")
    return LocalFiles(location)
