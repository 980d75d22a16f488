"""Writes raw tensors as a safetensors file.

The library's writer needs every tensor in memory at once, so the simple format is written here.
"""

import bisect
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from numscope.display import progress
from numscope.errors import InputError
from numscope.exchange.output import replacing
from numscope.exchange.readers.tensor_files import SAFETENSORS_DTYPES
from numscope.store import catalog, layout
from numscope.store.read.segments import Segment
from numscope.store.read.store import Store

# The most that the library will read.
MAX_HEADER_BYTES = 100_000_000

_COLUMNS = (
    *("tensor_id", "step", "module", "role", "dtype", "shape", "source_key", "source_transposed"),
    *("raw_recipe", "raw_array", "raw_offset", "raw_length", "raw_crc32c"),
)


@dataclass(frozen=True)
class Exported:
    tensors: int
    # Chosen, but stored without their values.
    without_raw: int


@dataclass
class _StoredTensor:
    segment: Segment
    row: dict[str, Any]

    @property
    def dtype(self) -> str:
        return "float32" if self.row["raw_recipe"] else self.row["dtype"]

    @property
    def itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize


def export_tensors(store: Store, rows: pa.Table, target: Path) -> Exported:
    """Write the tensors that the `tensor_id` column of `rows` names."""
    if rows.column_names.count("tensor_id") != 1:
        raise InputError("To export tensors, the query must select one tensor_id column.")
    if not (ids := set(rows["tensor_id"].drop_null().to_pylist())):
        raise InputError("No tensor matches. Try the filter with `numscope sql`.")
    if not (chosen := _with_values(store, sorted(i for i in ids if isinstance(i, int)))):
        raise InputError(
            f"None of the {len(ids):,} matching tensors has its values in the store. Capture them "
            "with raw=True, or import them into a new --run without --no-raw."
        )
    # Widest first, so that every tensor is aligned.
    chosen.sort(key=lambda tensor: -tensor.itemsize)
    keys = {tensor.row["source_key"] for tensor in chosen} - {None, "__metadata__"}
    as_imported = len(keys) == len(chosen)
    header = _header(chosen, as_imported)
    with replacing(target) as draft, draft.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in progress.counted("Writing tensors", chosen):
            x = tensor.segment.tensor(tensor.row)
            x = x.mT if as_imported and tensor.row["source_transposed"] else x
            file.write(x.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return Exported(len(chosen), len(ids) - len(chosen))


def _with_values(store: Store, ids: list[int]) -> list[_StoredTensor]:
    files, chosen = store.files, []
    for run in catalog.run_folders(files):
        kept = set(layout.raw_arrays(files, run.folder))
        for part in layout.list_parts(files, run.folder, "tensors"):
            start, stop = (bisect.bisect_left(ids, part.first_id + n) for n in (0, part.rows))
            if start < stop:
                segment = Segment(files, run.folder, part)
                rows = segment.rows(_COLUMNS).take([i - part.first_id for i in ids[start:stop]])
                chosen += [
                    _StoredTensor(segment, r) for r in rows.to_pylist() if r["raw_array"] in kept
                ]
    return chosen


def _header(chosen: list[_StoredTensor], as_imported: bool) -> bytes:
    # transformers loads only files that name their framework.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in chosen:
        row, shape = tensor.row, list(tensor.row["shape"])
        name = f"{row['module']}/{row['role']}/step{row['step']}/{row['tensor_id']}"
        if as_imported:
            name = row["source_key"]
            if row["source_transposed"]:
                shape[-2:] = shape[-1], shape[-2]
        if tensor.dtype not in SAFETENSORS_DTYPES:
            raise InputError(f"safetensors has no {tensor.dtype}, which {name} is. Filter it out.")
        end = offset + math.prod(shape) * tensor.itemsize
        header[name] = {
            "dtype": SAFETENSORS_DTYPES[tensor.dtype],
            "shape": shape,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) > MAX_HEADER_BYTES - 8:
        raise InputError(f"{len(chosen):,} tensors are too many for one file. Narrow the filter.")
    return text + b" " * (-len(text) % 8)
