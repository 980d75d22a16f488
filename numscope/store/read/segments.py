"""Segments: the committed parts of `tensors`, with their fingerprints and raw tensors."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from numscope.errors import InputError, NotFoundError
from numscope.schema import packed
from numscope.schema.fingerprint import Fingerprint
from numscope.store import catalog, layout, parts
from numscope.store.filesystem.checksums import checked
from numscope.store.filesystem.files import Files
from numscope.store.read import arrays

if TYPE_CHECKING:
    import torch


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
