"""Reading fingerprints and raw tensors. zarr reads a missing shard as zeros, so all is checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numscope.errors import StoreError
from numscope.schema.fingerprint import Encoding, Fingerprint
from numscope.store import layout
from numscope.store.encoding import SHARD, raw_checksum
from numscope.store.filesystem.checksums import DamageError, damaged, missing
from numscope.store.filesystem.files import Files, LocalFiles

Row = Mapping[str, Any]


def read_fingerprints(files: Files, folder: str, rows: Sequence[Row]) -> list[Fingerprint]:
    """For rows of one part, in one read."""
    if not rows:
        return []
    path = f"{folder}/{rows[0]['fingerprint_array']}"
    spans = [(row["fingerprint_offset"], row["fingerprint_length"]) for row in rows]
    start = min(offset for offset, _ in spans)
    words = _read(files, path, start, max(offset + 2 * length for offset, length in spans))
    found = []
    for row, (offset, length) in zip(rows, spans, strict=True):
        gaps, counts = words[offset - start :][: 2 * length].reshape(2, length)
        encoding = Encoding(row["fingerprint_encoding"])
        found.append(Fingerprint(encoding, gaps.cumsum(dtype=np.uint16), counts.astype(np.int64)))
        if found[-1].numel != row["numel"]:
            raise fault(files, path, "a fingerprint does not add up to its tensor's size")
    return found


def read_raws(files: Files, folder: str, rows: Sequence[Row]) -> list[np.ndarray]:
    """For rows of one array, in one read."""
    path = f"{folder}/{rows[0]['raw_array']}"
    start = min(row["raw_offset"] for row in rows)
    words = _read(files, path, start, max(row["raw_offset"] + row["raw_length"] for row in rows))
    found = [words[row["raw_offset"] - start :][: row["raw_length"]] for row in rows]
    for row, tensor in zip(rows, found, strict=True):
        if raw_checksum(tensor) != row["raw_crc32c"]:
            raise fault(files, path, "a tensor does not match its checksum")
    return found


def _read(files: Files, path: str, start: int, stop: int) -> np.ndarray:
    import zarr

    # zarr takes any text with "::" in it for a URL.
    where = files.root / path if isinstance(files, LocalFiles) else files.locate(path)
    try:
        words = np.asarray(zarr.open_array(where, mode="r", zarr_format=3)[start:stop])
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise fault(files, path, str(error)) from error
    except MemoryError:
        raise
    # The disk, the network, a thread or Blosc's allocation failed, which says nothing of the data.
    except Exception as error:
        raise StoreError(f"Cannot read {files.locate(path)}: {error}.") from error
    if len(words) != stop - start:
        raise fault(files, path, "it is shorter than its rows say")
    return words


def fault(files: Files, path: str, reason: str) -> DamageError:
    run_folder, kind, name = path.rsplit("/", 2)
    if files.exists(layout.pruned_file(run_folder, f"{kind}/{name}")):
        return DamageError(f"{files.locate(path)} was pruned or discarded. Choose other steps.")
    for name in (SHARD, "zarr.json"):
        if not files.exists(f"{path}/{name}"):
            return missing(files, f"{path}/{name}")
    return damaged(files, path, reason)
