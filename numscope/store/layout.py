"""Where things lie in a store, and its format version."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from numscope.errors import InputError, StoreError
from numscope.store.answer_memo import once_per_answer
from numscope.store.filesystem.files import Files

FORMAT_VERSION = 1
MARKER = "numscope.json"
RUN_FILE = "run.json"
# In a run's folder: the recipes and schemes that later jobs defined, and `run.json` lacks.
DEFINITIONS = "definitions"
# In a run's folder while it is being deleted, which takes many requests on S3.
DELETING = "deleting"
# In the folder of a run that is a trace, in the place of tables.
TRACE = "trace"
MAX_RUN_NAME = 200

# A row's id is its writer's number, then nine digits that the writer counts up. Fifteen digits
# survive JSON and spreadsheets.
WRITERS = 10**6
IDS_PER_WRITER = 10**9

# The first and the last of some steps, and a number that is beyond every step.
Span = tuple[int, int]
NO_STEP = 2**62


def mark(files: Files) -> None:
    """Write the file that makes a folder a store, unless it is there."""
    if not files.exists(MARKER):
        files.create(MARKER, json.dumps({"format_version": FORMAT_VERSION}).encode())


def check_version(files: Files) -> None:
    try:
        version = json.loads(files.read(MARKER))["format_version"]
        newer = version > FORMAT_VERSION
    except StoreError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StoreError(
            f"Cannot read {files.locate(MARKER)}: {error}. Restore it from a copy of the store."
        ) from error
    if newer:
        raise StoreError(
            f"{files.locate()} has store format {version}, but this numscope reads up to "
            f"{FORMAT_VERSION}. Upgrade numscope."
        )


def open_to_write(files: Files, run: str) -> None:
    """Make the store if need be, and check that this run may be written to."""
    folder = run_folder(run)
    mark(files)
    check_version(files)
    if files.exists(f"{folder}/{DELETING}"):
        raise StoreError(
            f"Run {run!r} is being deleted. Choose another name, or finish that with "
            "`numscope runs delete`."
        )


def run_folder(run: str) -> str:
    """Return a run's folder, which has the run's own name if that name is plain."""
    if not isinstance(run, str) or not 0 < len(run) <= MAX_RUN_NAME or not run.isprintable():
        raise InputError(
            f"A run's name is 1 to {MAX_RUN_NAME} printable characters, not {str(run)[:80]!r}."
        )
    if re.fullmatch(r"[a-z0-9]([a-z0-9_.-]*[a-z0-9])?", run):
        return f"runs/{run}"
    # The digest also keeps "A" and "a" apart on a disk that ignores case.
    slug = re.sub(r"[^a-z0-9]+", "-", run.lower()).strip("-")[:40] or "run"
    return f"runs/{slug}~{hashlib.sha256(run.encode()).hexdigest()[:12]}"


def writer_file(writer: int) -> str:
    return f"writers/{writer:06d}.json"


def receipt_file(folder: str, table: str, part: str) -> str:
    """Return the path of the empty file that follows a part, so that its loss is noticed."""
    return f"{folder}/receipts/{table}/{part}.done"


def pruned_file(folder: str, array: str) -> str:
    """Return the path of the empty file that tells a pruned array from a lost one."""
    return f"{folder}/pruned/{array.removeprefix('raw/')}"


def raw_arrays(files: Files, folder: str) -> list[str]:
    """List a run's arrays of raw tensors that have not been pruned."""
    names = set(files.names(f"{folder}/raw"))
    pruned = files.names(f"{folder}/pruned") if names else []
    return [f"raw/{name}" for name in names.difference(pruned)]


def raw_arrays_by_segment(arrays: Iterable[str]) -> dict[int, tuple[str, ...]]:
    """Group arrays of raw tensors by the `first_id` of their part."""
    found: dict[int, tuple[str, ...]] = {}
    for array in sorted(arrays):
        if (first_id := array.removeprefix("raw/").partition("-")[0]).isdecimal():
            found[int(first_id)] = (*found.get(int(first_id), ()), array)
    return found


_PART = re.compile(r"(\d{15})-n(\d+)-a(\d+)-s(-?\d+)-(-?\d+)-(\w{6})-([0-9a-f]{8})\.parquet")


@dataclass(frozen=True)
class PartName:
    """A part's name says enough to find a row and to resume, without opening any file."""

    first_id: int
    rows: int
    attempt: int
    first_step: int
    last_step: int
    # Parts with the same tag have the same columns, and can be scanned as one.
    columns: str
    checksum: int

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        return (
            f"{self.first_id:015d}-n{self.rows}-a{self.attempt}-s{self.first_step}-"
            f"{self.last_step}-{self.columns}-{self.checksum:08x}.parquet"
        )

    @property
    def writer(self) -> int:
        return self.first_id // IDS_PER_WRITER

    # Every query lists every part.
    @classmethod
    @functools.lru_cache(2**16)
    def parse(cls, name: str) -> "PartName | None":
        if not (match := _PART.fullmatch(name)):
            return None
        first_id, rows, attempt, first_step, last_step = map(int, match.groups()[:5])
        return cls(first_id, rows, attempt, first_step, last_step, match[6], int(match[7], 16))


@once_per_answer
def committed(files: Files, folder: str, table: str) -> frozenset[str]:
    """List the names of a table's parts. Lost parts are listed too, and reading one fails."""
    receipts = [name.removesuffix(".done") for name in files.names(f"{folder}/receipts/{table}")]
    return frozenset(receipts + files.names(f"{folder}/{table}"))


def parse_parts(names: Iterable[str]) -> list[PartName]:
    return [part for part in map(PartName.parse, sorted(names)) if part]


@once_per_answer
def list_parts(files: Files, folder: str, table: str) -> list[PartName]:
    return parse_parts(committed(files, folder, table))


def remove_part(files: Files, folder: str, table: str, part: PartName) -> None:
    # The receipt goes first, so that a stop in between leaves no part that seems lost.
    files.remove(receipt_file(folder, table, str(part)))
    files.remove(f"{folder}/{table}/{part}")
