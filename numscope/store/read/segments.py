"""Segments: the committed parts of `tensors`, with their fingerprints and raw tensors."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from numscope.errors import InputError, NotFoundError
from numscope.schema import packed
from numscope.schema.fingerprint import Encoding, Fingerprint
from numscope.store import arrays, catalog, layout, parts
from numscope.store.filesystem.checksums import raise_unreadable
from numscope.store.filesystem.files import Files, LocalFiles

if TYPE_CHECKING:
    import torch

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Segment:
    """One commit of tensors: the unit of work of an analysis. It can be sent to a worker.

    zarr reads a missing shard as zeros, so every array that it returns is checked.
    """

    files: Files
    folder: str
    name: layout.PartName

    def rows(self, columns: Sequence[str] | None = None) -> pa.Table:
        [path] = parts.local_paths(self.files, self.folder, "tensors", [self.name])
        return parts.read(path, "tensors", columns)

    def fingerprints(self, rows: Sequence[Row]) -> list[Fingerprint]:
        """Read the fingerprints of some of this segment's rows."""
        if not rows:
            return []
        path, found = f"{self.folder}/{rows[0]['fingerprint_array']}", []
        spans = [(row["fingerprint_offset"], 2 * row["fingerprint_length"]) for row in rows]
        for row, words in zip(rows, _read_spans(self.files, path, spans), strict=True):
            gaps, counts = words.reshape(2, row["fingerprint_length"])
            encoding, patterns = Encoding(row["fingerprint_encoding"]), gaps.cumsum(dtype=np.uint16)
            found.append(Fingerprint(encoding, patterns, counts.astype(np.int64)))
            if found[-1].numel != row["numel"]:
                reason = "a fingerprint does not add up to its tensor's size"
                raise arrays.array_error(self.files, path, reason)
        return found

    def raw_words(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Read the stored bits of rows that share a `raw_array`."""
        path = f"{self.folder}/{rows[0]['raw_array']}"
        found = _read_spans(self.files, path, [(r["raw_offset"], r["raw_length"]) for r in rows])
        for row, words in zip(rows, found, strict=True):
            if arrays.raw_checksum(words) != row["raw_crc32c"]:
                raise arrays.array_error(self.files, path, "a tensor does not match its checksum")
        return found

    def tensor(self, row: Row) -> "torch.Tensor":
        import torch

        which = f"Tensor {row['tensor_id']} ({row['module']}, {row['role']})"
        if row["raw_array"] is None:
            raise NotFoundError(
                f"{which} was stored without its values. Capture it with raw=True, or "
                "raw=[a pattern of module names]."
            )
        if self.files.exists(layout.pruned_file(self.folder, row["raw_array"])):
            raise NotFoundError(f"{which} has had its values pruned. Choose rows with has_raw.")
        [words] = self.raw_words([row])
        if row["raw_recipe"]:
            return torch.from_numpy(packed.unpack(words, tuple(row["shape"])))
        return torch.from_numpy(words).view(getattr(torch, row["dtype"])).reshape(row["shape"])


def find_tensor(files: Files, tensor_id: int) -> tuple[Segment, dict[str, Any]]:
    """Find a tensor's segment and its stored row."""
    try:
        value = tensor_id.as_py() if isinstance(tensor_id, pa.Scalar) else tensor_id
        number = operator.index(value)
    except TypeError:
        raise InputError(f"A tensor_id is a whole number, not {tensor_id!r}.") from None
    writer = f"{number // layout.IDS_PER_WRITER:06d}"
    for run in catalog.run_folders(files):
        names = layout.committed(files, run.folder, "tensors")
        for part in layout.parse_parts(name for name in names if name.startswith(writer)):
            if 0 <= (index := number - part.first_id) < part.rows:
                segment = Segment(files, run.folder, part)
                return segment, segment.rows().slice(index, 1).to_pylist()[0]
    raise NotFoundError(f"There is no tensor {number}. Take a tensor_id from `tensors`.")


def _read_spans(files: Files, path: str, spans: list[tuple[int, int]]) -> list[np.ndarray]:
    """Read the words at each offset and length, with one request to zarr."""
    import zarr

    start, stop = min(offset for offset, _ in spans), max(map(sum, spans))
    # zarr takes any text with "::" in it for a URL.
    where = files.root / path if isinstance(files, LocalFiles) else files.locate(path)
    try:
        words = np.asarray(zarr.open_array(where, mode="r", zarr_format=3)[start:stop])
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise arrays.array_error(files, path, str(error)) from error
    except MemoryError:
        raise
    except Exception as error:  # The disk, the network, a thread or Blosc's allocation failed.
        raise_unreadable(files, path, error)
    if len(words) != stop - start:
        raise arrays.array_error(files, path, "it is shorter than its rows say")
    return [words[offset - start :][:length] for offset, length in spans]
