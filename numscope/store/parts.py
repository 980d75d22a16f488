"""The Parquet files that hold rows. Later versions may only add nullable columns."""

import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from numscope.schema.columns import Column, columns_of
from numscope.schema.records import (
    Event,
    GradientPiece,
    Missed,
    QuantizationStats,
    Scalar,
    Sensitivity,
    Site,
    Summary,
    TensorRecord,
    Watched,
)
from numscope.schema.tables import RAW_RECIPE, RUN, SOURCE, SOURCE_KEY, STATISTIC_COLUMNS, TENSOR_ID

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
    "sensitivity": Sensitivity,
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


@dataclass(frozen=True, slots=True)
class ImportedRecord(TensorRecord):
    """Its origin is committed with its row, so an import can stop anywhere and run again."""

    source: str | None = None
    source_key: str | None = None
    source_digest: str | None = None
    source_transposed: bool | None = None


def arrow_fields(columns: Iterable[Column]) -> list[pa.Field]:
    return [pa.field(column.name, _ARROW_TYPES[column.type]) for column in columns]


_ERROR = pa.struct(arrow_fields(columns_of(QuantizationStats)))
_STATISTIC = pa.struct(arrow_fields(STATISTIC_COLUMNS))

# Errors nest in their tensor's row, so that one file commits both.
SCHEMAS = {
    "tensors": pa.schema(
        [
            *arrow_fields([TENSOR_ID, RUN, *columns_of(Site), *columns_of(Summary)]),
            *arrow_fields([RAW_RECIPE, *ORIGIN, *LOCATORS]),
            pa.field("errors", pa.list_(_ERROR)),
            pa.field("statistics", pa.list_(_STATISTIC)),
        ]
    ),
    **{
        table: pa.schema(arrow_fields([RUN, *columns_of(record)]))
        for table, record in PLAIN_TABLES.items()
    },
}

COLUMN_TAGS = {
    table: hashlib.sha256(repr([(f.name, str(f.type)) for f in schema]).encode()).hexdigest()[:6]
    for table, schema in SCHEMAS.items()
}


def tensor_columns(records: Sequence[TensorRecord]) -> dict[str, Any]:
    """Every column that comes from the records themselves."""
    errors = by_column([error for record in records for error in record.errors], QuantizationStats)
    offsets = [0]
    for record in records:
        offsets.append(offsets[-1] + len(record.errors))
    flat = pa.StructArray.from_arrays(
        [pa.array(errors[field.name], field.type) for field in _ERROR], fields=list(_ERROR)
    )
    return {
        **by_column([record.site for record in records], Site),
        **by_column([record.summary for record in records], Summary),
        "raw_recipe": [record.raw_recipe for record in records],
        **{c.name: [getattr(record, c.name, None) for record in records] for c in ORIGIN},
        "errors": pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat),
        "statistics": [record.statistics for record in records],
    }


def by_column(rows: Sequence[object], record: type) -> dict[str, list[Any]]:
    # No Python loop over rows: the writer shares the GIL with training.
    return {
        column.name: list(map(operator.attrgetter(column.name), rows))
        for column in columns_of(record)
    }


def encode(table: str, columns: Mapping[str, Any]) -> memoryview:
    buffer = pa.BufferOutputStream()
    try:
        rows = pa.Table.from_pydict(columns, SCHEMAS[table])
    except UnicodeEncodeError:
        rows = pa.Table.from_pydict({k: utf8(v) for k, v in columns.items()}, SCHEMAS[table])
    statistics = columns_with_statistics(rows.schema)
    pq.write_table(
        rows, buffer, compression="zstd", write_page_checksum=True, write_statistics=statistics
    )
    return memoryview(buffer.getvalue())


def columns_with_statistics(schema: pa.Schema) -> list[str]:
    """The columns whose minimum and maximum a Parquet file may state: none that can hold a NaN.

    Parquet's statistics leave NaN out. DuckDB and pyarrow would trust them to skip rows, to pass
    rows unfiltered and to answer `max`.
    """
    return [
        field.name
        for field in schema
        if not pa.types.is_floating(field.type) and not pa.types.is_nested(field.type)
    ]


def utf8(value: Any) -> Any:
    """A name made from a file's can hold surrogates, which UTF-8 cannot."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return type(value)(map(utf8, value)) if isinstance(value, list | tuple) else value


def read(path: str, table: str, columns: Sequence[str] | None = None) -> pa.Table:
    """With today's columns, whichever version wrote the part."""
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
