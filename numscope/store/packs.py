"""Packs: the rows of many parts in a few flat Parquet files. They are a cache, never the truth."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import pyarrow as pa

from numscope.errors import StoreError
from numscope.schema.tables import PLACE
from numscope.store import layout, parts
from numscope.store.filesystem.checksums import SizeAndTime, checked_paths, checksum
from numscope.store.filesystem.files import Files

# The tables that nest in a row of tensors, and the column of each.
NESTED = {"format_errors": "errors", "statistics": "statistics"}
NESTED_PLACE = ("tensor_id", "run", *PLACE)


def flat_schemas(table: str) -> dict[str, pa.Schema]:
    """Return the name and the schema of each file in a pack of this table."""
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
    """The content of `<path>.json`, which is written after the pack's Parquet files."""

    path: str
    parts: frozenset[str]
    rows: int
    checksums: dict[str, int]
    # Packs are too large to check on every query. A file with this size and time is trusted.
    sizes_and_times: dict[str, SizeAndTime]

    @functools.cached_property
    def steps(self) -> layout.Span:
        names = layout.parse_parts(self.parts)
        return min(own.first_step for own in names), max(own.last_step for own in names)

    def file(self, flat: str) -> str:
        return f"{self.path}.{flat}.parquet"

    def check(self, files: Files, flat: str, again: bool = False) -> None:
        crcs = {self.file(flat): self.checksums[flat]}
        checked_paths(files, crcs, self.sizes_and_times[flat], again)

    def to_json(self) -> bytes:
        about = {
            "parts": sorted(self.parts),
            "rows": self.rows,
            "checksums": self.checksums,
            "stamps": self.sizes_and_times,
        }
        return json.dumps({"pack": about, "crc32c": _json_checksum(about)}).encode()


def list_packs(files: Files, folder: str, table: str) -> list[Pack]:
    """List the packs that have today's columns and a readable description."""
    found = []
    for name in files.names(f"{folder}/packs/{table}"):
        if name.startswith(parts.COLUMN_TAGS[table]) and name.endswith(".json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                path = f"{folder}/packs/{table}/{name}"
                found.append(_parse(path.removesuffix(".json"), files.read(path)))
    return found


def choose(
    files: Files, packs: Iterable[Pack], committed: Collection[str], flats: Collection[str]
) -> tuple[list[Pack], list[layout.PartName]]:
    """Choose sound packs that share no part, and return them with the parts that they leave.

    No row then counts twice, whoever else is compacting.
    """
    chosen, loose = [], set(committed)
    for pack in sorted(packs, key=lambda pack: (-pack.rows, pack.path)):
        if pack.parts <= loose:
            with contextlib.suppress(StoreError):
                for flat in flats:
                    pack.check(files, flat)
                chosen.append(pack)
                loose -= pack.parts
    return chosen, layout.parse_parts(loose)


@functools.lru_cache(maxsize=256)
def _parse(path: str, text: bytes) -> Pack:
    whole = json.loads(text)
    about = whole["pack"]
    if _json_checksum(about) != whole["crc32c"]:
        raise ValueError("checksum")
    trusted = {flat: (size, time) for flat, (size, time) in about["stamps"].items()}
    return Pack(path, frozenset(about["parts"]), about["rows"], about["checksums"], trusted)


def _json_checksum(about: object) -> int:
    return checksum(json.dumps(about).encode())
