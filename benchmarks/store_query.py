"""A group-by on 1 and 10 million rows, beside plain DuckDB on one Parquet file.

python -m benchmarks.store_query

The rows are synthetic, with one recipe each, in parts of 2,048 as capture writes them.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

import numscope
from benchmarks.timing import ms, peak_megabytes, report
from numscope.schema.records import Run
from numscope.store import layout, parts
from numscope.store.filesystem.checksums import checksum
from numscope.store.maintenance.compaction import compact
from numscope.store.sql.sandbox import Limits, run_untrusted
from numscope.store.write.writer import RunWriter

PART = 2048
SIZES = (1_000_000, 10_000_000)
QUERIES = {
    "tensors": "select module, role, max(amax), avg(std), sum(zeros) from {} group by all",
    "format_errors": "select module, recipe, sum(underflows) / sum(nonzero) from {} group by all",
}
ALL_STEPS = "select module, max(std) from merged_tensors group by all"
ONE_STEP = "select module, std from merged_tensors where run = 'long' and step = 3"


def fill(folder, start, stop):
    """Parts are written by column: making 10 million records would take most of the time."""
    schema, random = parts.SCHEMAS["tensors"], np.random.default_rng(start)
    index, zeros = np.arange(PART), np.zeros(PART, np.int64)
    columns = {field.name: pa.nulls(PART, field.type) for field in schema}
    columns |= {"attempt": zeros, "call": zeros, "nans": zeros, "infs": zeros}
    columns |= {"numel": zeros + 2**20, "layer": index // 4 % 32, "micro_batch": index // 128}
    columns |= {"run": ["long"] * PART, "module": [f"layers.{i // 4 % 32}.fc" for i in index]}
    columns["role"] = ["input", "weight", "output", "grad_output"] * (PART // 4)
    error_fields = list(schema.field("errors").type.value_type)
    errors = {field.name: pa.nulls(PART, field.type) for field in error_fields}
    errors |= {"recipe": pa.array(["mxfp4"] * PART), "nonzero": pa.array(zeros + 2**20)}
    (tensors := folder / "runs/long/tensors").mkdir(exist_ok=True)
    (receipts := folder / "runs/long/receipts/tensors").mkdir(parents=True, exist_ok=True)
    for number in range(start, stop):
        first, step = layout.IDS_PER_WRITER + number * PART, number // 64
        columns |= {"tensor_id": first + index, "step": zeros + step, "rank": zeros + number % 8}
        columns |= {
            name: random.lognormal(size=PART) for name in ("amax", "std", "mean", "l1", "l2")
        }
        columns["zeros"] = random.integers(0, 1000, PART)
        errors["underflows"] = pa.array(random.integers(0, 10**5, PART))
        errors["error_energy"] = pa.array(random.lognormal(size=PART))
        flat = pa.StructArray.from_arrays(list(errors.values()), fields=error_fields)
        columns["errors"] = pa.ListArray.from_arrays(np.arange(PART + 1, dtype=np.int32), flat)
        data = parts.encode("tensors", columns)
        tag = parts.COLUMN_TAGS["tensors"]
        name = layout.PartName(first, PART, 0, step, step, tag, checksum(data))
        (tensors / str(name)).write_bytes(data)
        (receipts / f"{name}.done").touch()


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(folder, table, repeats):
    def ours():
        return numscope.open(folder).sql(QUERIES[table].format(table))

    def plain():
        with duckdb.connect() as connection:
            return connection.sql(QUERIES[table].format(f"'{folder}/{table}.parquet'")).fetchall()

    assert len(ours()) == len(plain())
    times = [(timed(ours), timed(plain)) for _ in range(repeats)]
    return *map(min, zip(*times, strict=True)), peak_megabytes()


def merge_all(folder):
    return timed(lambda: numscope.open(folder).sql(ALL_STEPS)), peak_megabytes()


def pack(folder):
    return timed(lambda: compact(numscope.open(folder))), peak_megabytes()


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def queries_on(folder, size):
    """The times of the compacted tables. Only the largest size has targets."""
    store, rows, packed = numscope.open(folder), f"{size // 10**6}M rows", {}
    ratio, megabytes = (2, 2000) if size == SIZES[-1] else (None, None)
    seconds, memory = in_new_process(pack, folder)
    report(f"{rows}: compaction", seconds, "s", detail=f"{memory:,.0f} MB")
    for table in QUERIES:
        store.sql(f"copy {table} to '{folder}/{table}.parquet'")
        ours, plain, memory = in_new_process(race, folder, table, 7)
        packed[table] = ours
        what = f"{rows}: {table}"
        report(f"{what} / plain DuckDB", ours / plain, at_most=ratio, detail=ms(ours, plain))
        report(f"{what}, peak memory", memory, "MB", at_most=megabytes)
    report(f"{rows}: one step of merged_tensors", timed(lambda: store.sql(ONE_STEP)), "s")
    seconds, memory = in_new_process(merge_all, folder)
    report(f"{rows}: all of merged_tensors", seconds, "s", detail=f"{memory:,.0f} MB")
    seconds = timed(
        lambda: run_untrusted(store.files, QUERIES["tensors"].format("tensors"), Limits())
    )
    report(f"{rows}: tensors, in the sandbox of /api/sql", seconds, "s")
    store.files.remove("runs/long/packs")
    ours, plain, memory = in_new_process(race, folder, "tensors", 1)
    detail = f"{ms(ours, plain)}, {memory:,.0f} MB"
    report(f"{rows}: tensors, not compacted / plain DuckDB", ours / plain, detail=detail)
    return packed


def main():
    times = []
    with tempfile.TemporaryDirectory() as name:
        folder, done = Path(name), 0
        RunWriter(folder).begin(Run("long", time.time(), 8, "{}"), 0)
        for size in SIZES:
            fill(folder, done, done := -(-size // PART))
            print(f"{done * PART:,} rows in {done:,} parts")
            times.append(queries_on(folder, size))
    for table in QUERIES:
        report(
            f"time of ten times the rows, {table}", times[1][table] / times[0][table], at_most=10
        )


if __name__ == "__main__":
    main()
