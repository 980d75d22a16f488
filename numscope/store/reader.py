"""A store, opened to read."""

import logging
import operator
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from numscope.errors import InputError, NotFoundError, StoreError
from numscope.schema import packed
from numscope.schema.fingerprint import Fingerprint
from numscope.schema.records import Run
from numscope.store import arrays, catalog, layout, parts
from numscope.store.catalog import RunFolder
from numscope.store.checksums import checked
from numscope.store.files import Files, files_at, location_of
from numscope.store.snapshot import tables_in, take_snapshot

if TYPE_CHECKING:
    import torch

log = logging.getLogger("numscope")

# Past this, DuckDB works on disk. It would otherwise take most of a training machine's memory.
SPILL_AT = "1200MB"


def open_store(store: str | os.PathLike[str] | None = None) -> "Store":
    """Open a store to read. The default is NUMSCOPE_STORE, or else `numscope-data`."""
    return Store(location_of(store))


def create_store(store: str | os.PathLike[str] | None = None) -> "Store":
    """Open a store, which is made empty first if there is none; on S3, with its bucket."""
    files = files_at(location_of(store))
    try:
        files.make_root()
        layout.mark(files)
    except OSError as error:
        raise StoreError(f"Cannot make a store at {files.locate()}: {error}") from error
    return open_store(store)


@dataclass(frozen=True)
class Segment:
    """One commit of tensors: the unit of work of an analysis. It can be sent to a worker."""

    files: Files
    folder: str
    name: layout.PartName

    def rows(self, columns: Sequence[str] | None = None) -> pa.Table:
        [path] = checked(self.files, {f"{self.folder}/tensors/{self.name}": self.name.checksum})
        return parts.read(path, "tensors", columns)

    def fingerprints(self, rows: Sequence[arrays.Row]) -> list[Fingerprint]:
        return arrays.read_fingerprints(self.files, self.folder, rows)

    def tensor(self, row: arrays.Row) -> "torch.Tensor":
        import torch

        which = f"Tensor {row['tensor_id']} ({row['module']}, {row['role']})"
        if row["raw_array"] is None:
            raise NotFoundError(
                f"{which} was stored without its values. Capture it with raw=True, or "
                "raw=[a pattern of module names]."
            )
        if self.files.exists(layout.pruned_file(self.folder, row["raw_array"])):
            raise NotFoundError(f"{which} has had its values pruned. Choose rows with has_raw.")
        [words] = arrays.read_raws(self.files, self.folder, [row])
        if row["raw_recipe"]:
            return torch.from_numpy(packed.unpack(words, tuple(row["shape"])))
        return torch.from_numpy(words).view(getattr(torch, row["dtype"])).reshape(row["shape"])


class Store:
    """Every call sees what has been committed by then."""

    def __init__(self, location: str) -> None:
        self._files = files_at(location)
        if not self._files.exists(layout.MARKER) and not self._files.names("writers"):
            raise NotFoundError(
                f"There is no store at {self._files.locate()}. Name the folder that "
                "capture.attach(model) wrote to, or make one with `numscope demo`."
            )
        layout.check_version(self._files)

    def sql(self, query: str, parameters: Sequence[Any] | None = None) -> pa.Table:
        """Run DuckDB SQL on the store's tables. `parameters` fill its `?` marks."""
        return self._query(query, parameters, catalog.run_folders(self._files))

    def tensor(self, tensor_id: int) -> "torch.Tensor":
        """A raw tensor, bit for bit; or as float32, if it was kept under a `raw_recipe`."""
        segment, row = self._find(tensor_id)
        return segment.tensor(row)

    def fingerprint(self, tensor_id: int) -> Fingerprint:
        segment, row = self._find(tensor_id)
        return segment.fingerprints([row])[0]

    # The rest serves numscope's own analyses and commands, and may change.

    def _runs(self) -> list[Run]:
        """Oldest first. A run whose description is damaged is left out, with a warning."""
        folders = catalog.run_folders(self._files)
        for folder in folders:
            if folder.fault:
                log.warning("numscope: %s", folder.fault)
        return [folder.run for folder in folders if folder.run]

    def _run(self, name: str | None) -> Run:
        """The run of that name, or the latest."""
        files = self._files
        folder = catalog.latest_run(files) if name is None else catalog.find_run(files, name)
        if folder.run is None:
            raise StoreError(folder.fault)
        return folder.run

    def _sql(self, query: str, parameters: Sequence[Any] | None, runs: list[Run]) -> pa.Table:
        """SQL that sees only these runs."""
        return self._query(query, parameters, list(map(RunFolder.of, runs)))

    def _query(
        self, query: str, parameters: Sequence[Any] | None, runs: list[RunFolder]
    ) -> pa.Table:
        import duckdb

        from numscope.store import views

        check_query(query)
        snapshot = take_snapshot(self._files, runs, tables_in(query))
        settings = {"memory_limit": SPILL_AT}
        while True:
            try:
                # DuckDB would spill into the working directory.
                with (
                    tempfile.TemporaryDirectory(prefix="numscope-") as spill,
                    views.connect(
                        snapshot, {"temp_directory": spill, **settings}, views.read_parquet
                    ) as db,
                ):
                    result = db.sql(query, params=parameters)
                    return pa.table({}) if result is None else result.to_arrow_table()
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                # Some operators cannot spill, and are given all that the machine has.
                if isinstance(error, duckdb.OutOfMemoryException) and settings:
                    settings = {}
                    continue
                if snapshot.is_whole():
                    raise views.explain(error) from None
            # Someone removed a pack or a run under the query.
            snapshot = take_snapshot(self._files, runs, snapshot.tables)

    def _segments(self, run: Run) -> list[Segment]:
        folder = layout.run_folder(run.run)
        names = layout.parts_of(self._files, folder, "tensors")
        return [Segment(self._files, folder, name) for name in names]

    def _find(self, tensor_id: int) -> tuple[Segment, dict[str, Any]]:
        """A tensor's segment, and its stored row."""
        try:
            value = tensor_id.as_py() if isinstance(tensor_id, pa.Scalar) else tensor_id
            number = operator.index(value)
        except TypeError:
            raise InputError(f"A tensor_id is a whole number, not {tensor_id!r}.") from None
        writer = f"{number // layout.IDS_PER_WRITER:06d}"
        for run in catalog.run_folders(self._files):
            names = layout.committed(self._files, run.folder, "tensors")
            for part in layout.parse_parts(name for name in names if name.startswith(writer)):
                if 0 <= (index := number - part.first_id) < part.rows:
                    segment = Segment(self._files, run.folder, part)
                    return segment, segment.rows().slice(index, 1).to_pylist()[0]
        raise NotFoundError(f"There is no tensor {number}. Take a tensor_id from `tensors`.")


def check_query(query: object) -> None:
    if not isinstance(query, str) or not query.strip():
        raise InputError("The query is empty. Try: select * from runs")
    if "\0" in query or query.encode(errors="replace").decode() != query:
        raise InputError("The query holds a NUL or a lone surrogate. Remove it.")
