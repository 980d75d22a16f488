"""Keeps what an import could not read in the run's `missed` table.

Without those rows, the part of a model that was imported would pass `check` for all of it.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from numscope.exchange.entries import Skipped, SourceTensor
from numscope.schema.naming import describe
from numscope.schema.records import Missed, Run
from numscope.store import layout
from numscope.store.filesystem import Location, open_files
from numscope.store.read.run import RunReader
from numscope.store.write.writer import RunWriter

UNFINISHED = "its import did not finish. Run it again"
_START = "Import could not measure all of "
# The file's name in such a message, as a Python string.
_FILE = re.compile(rf"""{_START}((['"])(?:\\.|[^\\])*?\2): """)


class MissedRows:
    """Writes the `missed` rows of one import, in place of earlier imports' for the same files."""

    def __init__(
        self,
        store: Location,
        run: Run,
        path: Path,
        names: Collection[str],
        entries: Sequence[SourceTensor],
    ) -> None:
        """Take the `names` of the files that were found at `path`, and all their tensors."""
        self._store, self._run, self._path, self._names = store, run, path, names
        self._steps = {entry.site.step for entry in entries}
        self._steps_in: dict[PurePosixPath, set[int]] = defaultdict(set)
        for entry in entries:
            self._steps_in[PurePosixPath(entry.file.name).parent].add(entry.site.step)

    def record(self, skipped: Iterable[Skipped], is_rerun: bool) -> None:
        wanted = {row for item in skipped for row in self._rows(item)}
        writer = RunWriter(self._store)
        writer.begin(self._run, 0)
        run = RunReader(open_files(self._store), self._run)
        parts = run.parts("missed")
        found = run.rows("SELECT * EXCLUDE (run) FROM missed") if parts else []
        stored = {Missed(**row) for row in found}
        wanted |= {row for row in stored if not self._is_replaced(row, is_rerun)}
        if wanted != stored:
            # New rows go first, so that a stop anywhere hides no gap.
            writer.write(sorted(wanted, key=lambda row: (row.step, row.message, str(row.module))))
            for part in parts:
                layout.remove_part(run.files, layout.run_folder(run.name), "missed", part)

    def _rows(self, skipped: Skipped) -> Iterable[Missed]:
        cause = "failed" if skipped.failed else "unsupported"
        message = f"{_START}{skipped.file!a}: {skipped.reason}."
        # A file that cannot be read does not tell its step, so it gets those of its neighbours.
        for step in self._steps_in.get(PurePosixPath(skipped.file).parent, self._steps):
            if not skipped.modules:
                yield Missed(0, step, 0, cause, message)
            for module in skipped.modules:
                place = describe(module)
                yield Missed(0, step, 0, cause, message, module, None, place.layer, place.component)

    def _is_replaced(self, row: Missed, is_rerun: bool) -> bool:
        if not (named := _FILE.match(row.message)) or row.step not in self._steps:
            return False
        name = ast.literal_eval(named[1])
        # A bad file that the user has taken out of the folder is no longer a gap.
        removed = is_rerun and self._path.is_dir() and not (self._path / name).exists()
        return name in self._names or removed
