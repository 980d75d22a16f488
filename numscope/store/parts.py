"""The Parquet files that hold rows. Later versions may only add nullable columns."""

import hashlib
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from numscope.schema.columns import Column, declared_columns
from numscope.schema.records import (
    ERROR_FIGURES,
    ERROR_NAMES,
    Event,
    GradientPiece,
    Missed,
    PackedErrors,
    QuantizationStats,
    RealScale,
    Scalar,
    Sensitivity,
    Signal,
    Site,
    Summary,
    TensorRecord,
    Watched,
)
from numscope.schema.tables import RAW_RECIPE, RUN, SOURCE, SOURCE_KEY, STATISTIC_COLUMNS, TENSOR_ID
from numscope.store import layout
from numscope.store.filesystem.checksums import checked_paths
from numscope.store.filesystem.files import Files

_ARROW_TYPES = {
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bool: pa.bool_(),
    tuple[int, ...]: pa.list_(pa.int64()),
    tuple[float, ...]: pa.list_(pa.float32()),
}

# The tables whose rows are records as they stand.
PLAIN_TABLES: dict[str, type] = {
    "events": Event,
    "scalars": Scalar,
    "gradients": GradientPiece,
    "watched": Watched,
    "signals": Signal,
    "sensitivity": Sensitivity,
    "real_scales": RealScale,
    "missed": Missed,
}

# Where a tensor's arrays lie. Array names are relative to the run's folder.
LOCATORS = (
    Column("fingerprint_encoding", str, "`bf16`, `fp16` or `fp32_top16`"),
    Column("fingerprint_array", str, "The Zarr array that holds the fingerprint"),
    Column("fingerprint_offset", int, "Where it starts"),
    Column("fingerprint_length", int, "Its distinct patterns; it takes twice as many words"),
    Column("raw_array", str, "The Zarr array that holds the raw tensor, if it was kept"),
    Column("raw_offset", int, "Where it starts"),
    Column("raw_length", int, "Its words"),
    Column("raw_crc32c", int, "The checksum of its bytes"),
)

ORIGIN = (
    SOURCE,
    SOURCE_KEY,
    Column("source_digest", str, "The start of the SHA-256 of that file"),
    Column("source_transposed", bool, "Whether the file has the last two dimensions swapped"),
)


@dataclass(slots=True)
class ImportedRecord(TensorRecord):
    """A tensor and the file that it came from, so that an import can stop and run again."""

    source: str | None = None
    source_key: str | None = None
    source_digest: str | None = None
    source_transposed: bool | None = None


def arrow_fields(columns: Iterable[Column]) -> list[pa.Field]:
    return [pa.field(column.name, _ARROW_TYPES[column.type]) for column in columns]


_ERROR = pa.struct(arrow_fields(declared_columns(QuantizationStats)))
_STATISTIC = pa.struct(arrow_fields(STATISTIC_COLUMNS))

# Errors nest in their tensor's row, so that one file commits both.
SCHEMAS = {
    "tensors": pa.schema(
        [
            *arrow_fields([TENSOR_ID, RUN, *declared_columns(Site), *declared_columns(Summary)]),
            *arrow_fields([RAW_RECIPE, *ORIGIN, *LOCATORS]),
            pa.field("errors", pa.list_(_ERROR)),
            pa.field("statistics", pa.list_(_STATISTIC)),
        ]
    ),
    **{
        table: pa.schema(arrow_fields([RUN, *declared_columns(record)]))
        for table, record in PLAIN_TABLES.items()
    },
}


def column_tag(schema: pa.Schema) -> str:
    """Return a digest of the columns, nested ones included, for the names of parts and packs."""
    return hashlib.sha256(repr([(f.name, str(f.type)) for f in schema]).encode()).hexdigest()[:6]


COLUMN_TAGS = {table: column_tag(schema) for table, schema in SCHEMAS.items()}


def list_all(files: Files, folder: str) -> list[layout.PartName]:
    """List a run's parts of every table."""
    return [part for table in SCHEMAS for part in layout.list_parts(files, folder, table)]


def local_paths(
    files: Files, folder: str, table: str, names: Iterable[layout.PartName], again: bool = False
) -> list[str]:
    """Check parts against the checksums in their names, and return their local paths."""
    crcs = {f"{folder}/{table}/{part}": part.checksum for part in names}
    return checked_paths(files, crcs, again=again)


def tensor_columns(records: Sequence[TensorRecord]) -> dict[str, Any]:
    """Return the columns of `tensors` that come from the records themselves."""
    return {
        **by_column([record.site for record in records], Site),
        **by_column([record.summary for record in records], Summary),
        "raw_recipe": [record.raw_recipe for record in records],
        **{c.name: [getattr(record, c.name, None) for record in records] for c in ORIGIN},
        "errors": _error_lists([PackedErrors.of(record.errors) for record in records]),
        "statistics": [record.statistics for record in records],
    }


def _error_lists(errors: list[PackedErrors]) -> pa.Array:
    names = [row for own in errors for row in own.names]
    columns = [
        pa.array(list(map(operator.itemgetter(at), names)), _ERROR[at].type)
        for at in range(len(ERROR_NAMES))
    ]
    figures = np.frombuffer(b"".join([own.figures for own in errors]))
    by_figure = figures.reshape(-1, len(ERROR_FIGURES)).T
    for values, (kind, may_lack) in zip(by_figure, ERROR_FIGURES.values(), strict=True):
        lacking = np.isnan(values) & may_lack
        columns.append(pa.array(np.where(lacking, 0, values).astype(kind), mask=lacking))
    offsets = pa.array([0, *itertools.accumulate(len(own.names) for own in errors)], pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(columns, fields=_ERROR))


def by_column(rows: Sequence[object], record: type) -> dict[str, list[Any]]:
    # No Python loop over rows: the writer shares the GIL with training.
    return {
        column.name: list(map(operator.attrgetter(column.name), rows))
        for column in declared_columns(record)
    }


def encode(table: str, columns: Mapping[str, Any]) -> memoryview:
    buffer = pa.BufferOutputStream()
    try:
        rows = pa.Table.from_pydict(columns, SCHEMAS[table])
    except UnicodeEncodeError:
        rows = pa.Table.from_pydict(
            {k: escape_surrogates(v) for k, v in columns.items()}, SCHEMAS[table]
        )
    statistics = columns_with_statistics(rows.schema)
    pq.write_table(
        rows, buffer, compression="zstd", write_page_checksum=True, write_statistics=statistics
    )
    return memoryview(buffer.getvalue())


def columns_with_statistics(schema: pa.Schema) -> list[str]:
    """Return the columns that cannot hold a NaN, whose minimum and maximum Parquet may state.

    Parquet's statistics leave NaN out. DuckDB and pyarrow would trust them to skip rows, to pass
    rows unfiltered and to answer `max`.
    """
    return [
        field.name
        for field in schema
        if not pa.types.is_floating(field.type) and not pa.types.is_nested(field.type)
    ]


def escape_surrogates(value: Any) -> Any:
    """Escape surrogates, which a file's name can hold and UTF-8 cannot."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return type(value)(map(escape_surrogates, value)) if isinstance(value, list | tuple) else value


def read(path: str, table: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Read a part with today's columns. Those that it lacks are NULL, nested ones too."""
    schema = SCHEMAS[table]
    wanted = pa.schema([schema.field(name) for name in columns]) if columns else schema
    with pq.ParquetFile(path) as file:
        stored = set(file.schema_arrow.names)
        rows = file.read([name for name in wanted.names if name in stored])
        count = file.metadata.num_rows
    arrays = [
        rows[field.name].cast(field.type) if field.name in stored else pa.nulls(count, field.type)
        for field in wanted
    ]
    return pa.Table.from_arrays(arrays, schema=wanted)
