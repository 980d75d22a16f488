"""TRANSITIONAL: to be deleted once tests/store/test_versions.py uses `RunReader.version`."""

from collections.abc import Collection

from numscope.store.catalog import RunFolder
from numscope.store.filesystem.files import Files
from numscope.store.read.run import RunReader


def run_version(files: Files, run: RunFolder, ignored: Collection[str] = ()) -> str:
    return RunReader.open(files, run.name).version(ignored)
