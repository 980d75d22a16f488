"""Packs: the rows of many parts in a few flat Parquet files. They are a cache, never the truth."""

import contextlib
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from numscope.errors import StoreError
from numscope.schema.tables import PLACE
from numscope.store import parts
from numscope.store.filesystem.checksums import Stamp, checked, checksum
from numscope.store.filesystem.files import Files

# The tables that nest in a row of tensors, and the column of each.
NESTED = {"format_errors": "errors", "statistics": "statistics"}
NESTED_PLACE = ("tensor_id", "run", *PLACE)


def flat_schemas(table: str) -> dict[str, pa.Schema]:
    """The files of a pack of this table's parts."""
    schema = parts.SCHEMAS[table]
    if table != "tensors":
        return {table: schema}
    place = [schema.field(name) for name in NESTED_PLACE]
    return {
        table: pa.schema([field for field in schema if field.name not in NESTED.values()]),
        **{
            name: pa.schema([*place, *schema.field(column).type.value_type])
            for name, column in NESTED.items()
        },
    }


@dataclass(frozen=True)
class Pack:
    """Described by `<path>.json`, which is written last."""

    path: str
    parts: frozenset[str]
    rows: int
    checksums: dict[str, int]
    # Packs are too large to read through on every query, so one that is as it was written is not.
    stamps: dict[str, Stamp]

    def file(self, flat: str) -> str:
        return f"{self.path}.{flat}.parquet"

    def local(self, files: Files, flat: str, again: bool = False) -> str:
        wanted = {self.file(flat): self.checksums[flat]}
        return checked(files, wanted, self.stamps[flat], again)[0]

    def describe(self) -> bytes:
        about = {
            "parts": sorted(self.parts),
            "rows": self.rows,
            "checksums": self.checksums,
            "stamps": self.stamps,
        }
        return json.dumps({"pack": about, "crc32c": _checksum_of(about)}).encode()


def packs_of(files: Files, folder: str, table: str) -> list[Pack]:
    """Those whose description can be read, and that have today's columns."""
    found = []
    for name in files.names(f"{folder}/packs/{table}"):
        if name.startswith(parts.COLUMN_TAGS[table]) and name.endswith(".json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                path = f"{folder}/packs/{table}/{name}"
                found.append(_parse(path.removesuffix(".json"), files.read(path)))
    return found


def choose(
    files: Files, packs: Iterable[Pack], committed: set[str], flats: list[str]
) -> list[Pack]:
    """Sound packs that share no part, so that no row counts twice whoever else is compacting."""
    chosen, free = [], set(committed)
    for pack in sorted(packs, key=lambda pack: (-pack.rows, pack.path)):
        if pack.parts <= free:
            with contextlib.suppress(StoreError):
                for flat in flats:
                    pack.local(files, flat)
                chosen.append(pack)
                free -= pack.parts
    return chosen


@functools.lru_cache(maxsize=256)
def _parse(path: str, text: bytes) -> Pack:
    whole = json.loads(text)
    about = whole["pack"]
    if _checksum_of(about) != whole["crc32c"]:
        raise ValueError("checksum")
    stamps = {flat: (size, time) for flat, (size, time) in about["stamps"].items()}
    return Pack(path, frozenset(about["parts"]), about["rows"], about["checksums"], stamps)


def _checksum_of(about: object) -> int:
    return checksum(json.dumps(about).encode())
