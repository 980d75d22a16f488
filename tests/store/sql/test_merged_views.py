"""Merged rows, in SQL and at capture, against the statistics of the tensors joined."""

import dataclasses
import math

import pytest
import torch

import numscope
from numscope.store.attempts import next_attempt
from numscope.store.filesystem import open_files
from numscope.store.write.micro_batches import MicroBatchMerger
from tests.kernels.engines import heavy_tailed
from tests.records import record_of, rows, writer_for

pytestmark = pytest.mark.quick

NAN = math.nan
PIECES = {
    "unequal": [heavy_tailed(32, 64), heavy_tailed(64, 64) * 3 + 1, heavy_tailed(32, 64) / 99],
    "far from zero": [torch.tensor([[1e6, 1e6 + 1]]), torch.tensor([[1e6 + 2, 1e6 + 7]])],
    "constant": [torch.full((3, 1), 0.1), torch.full((4, 1), 0.1)],
    "specials": [
        torch.tensor([[NAN, NAN]]),
        torch.tensor([[0.0, math.inf]]),
        torch.empty(0, 2),
        torch.tensor([[2.0, -5.0]]),
    ],
    "no finite value": [torch.tensor([[NAN]]), torch.tensor([[math.inf]])],
}


def store_of(tmp_path, *records):
    writer_for(tmp_path).write(records)
    return numscope.open(tmp_path)


def merged_at_capture(records):
    merger = MicroBatchMerger()
    return [done for record in records for done in merger.add(record)] + merger.drain()


def close_to(values):
    return {k: pytest.approx(v, rel=1e-9) if type(v) is float else v for k, v in values.items()}


def fields(record, *left_out):
    names = [f.name for f in dataclasses.fields(record) if f.name not in left_out]
    return {name: getattr(record, name) for name in names}


@pytest.mark.parametrize("pieces", PIECES.values(), ids=PIECES)
def test_merged_statistics_are_those_of_the_joined_tensor(tmp_path, pieces):
    records = [record_of(x, micro_batch=i) for i, x in enumerate(pieces)]
    whole = numscope.summarize(torch.cat(pieces))
    wanted = fields(whole, "shape", "fingerprint")
    [row] = store_of(tmp_path, *records).sql("from merged_tensors").to_pylist()
    [record] = merged_at_capture(records)
    for found in (row, fields(record.summary)):
        assert {name: found[name] for name in wanted} == close_to(wanted)
    assert record.summary.shape == whole.shape
    assert record.summary.fingerprint == whole.fingerprint
    assert record.site.micro_batch is None
    assert row["pieces"] == len(pieces)


def test_merged_errors_are_those_of_the_joined_tensor(tmp_path):
    # Whole blocks along both axes, so that joining changes no block.
    pieces, recipes = PIECES["unequal"], ["mxfp4", "e4m3"]
    records = [record_of(x, recipes, micro_batch=i) for i, x in enumerate(pieces)]
    store = store_of(tmp_path, *records)
    [record] = merged_at_capture(records)
    for merged, whole in zip(
        record.errors, record_of(torch.cat(pieces), recipes).errors, strict=True
    ):
        assert fields(merged) == close_to(fields(whole))
        query = "from merged_format_errors where recipe = ? and axis is not distinct from ?"
        [row] = store.sql(query, [whole.recipe, whole.axis]).to_pylist()
        wanted = fields(whole) | {"sqnr_db": whole.sqnr_db, "underflow_pct": whole.underflow_pct}
        assert {name: row[name] for name in wanted} == close_to(wanted)


def shard(values, rank, number, placement="shard(0)", **site):
    site = {"role": "param", "micro_batch": None, **site}
    x = torch.tensor(values, dtype=torch.float32)
    return record_of(x, ["fp8"], rank=rank, shard=number, placement=placement, **site)


def test_variances_merge(tmp_path):
    store = store_of(tmp_path, shard([-6, -4], 0, 0), shard([4, 6], 1, 1))
    assert rows(store, "select std * std from merged_tensors") == [(pytest.approx(26),)]


def test_shards_add_up_and_their_copies_count_once(tmp_path):
    halves = [[1, 2, 3, 4], [5, 6, 7, 8]]
    records = [shard(halves[r % 2], r, r % 2, "replicate,shard(0)", role="x") for r in range(4)]
    store = store_of(tmp_path, *records)
    [row] = rows(store, "select numel, mean, round(l2, 3), rank from merged_tensors")
    assert row == (8, 4.5, 14.283, None)
    assert rows(store, "select numel from merged_format_errors") == [(8,)]


@pytest.mark.parametrize(
    ("records", "wanted"),
    [
        ([([1], 0, 0, "replicate"), ([2], 1, 0, "replicate")], [(None, 2)]),
        ([([1], 0, 0), ([1], 1, 1)], [(None, 2)]),
        ([([1], 0, None, "local"), ([1], 1, None, "local")], [(None, 2)]),
        ([([1], 0, 0, "partial,shard(0)"), ([1], 1, 0, "partial,shard(0)")], [(0, 1), (1, 1)]),
    ],
    ids=["diverged copies", "equal shards", "equal activations", "terms of a sum"],
)
def test_rows_that_only_look_like_copies_all_count(tmp_path, records, wanted):
    store = store_of(tmp_path, *(shard(*arguments, role="x") for arguments in records))
    for view in ("merged_tensors", "merged_format_errors"):
        assert rows(store, f"select rank, numel from {view} order by 1") == wanted


def test_a_weight_counts_once_a_step_but_an_equal_input_counts_again(tmp_path):
    records = [
        record_of(torch.ones(2, 3), role=role, micro_batch=i, tokens=5)
        for i in range(4)
        for role in ("input", "weight")
    ]
    query = "select role, numel from merged_tensors order by 1"
    merged = merged_at_capture(records)
    for folder, stored in [("apart", records), ("merged", merged)]:
        assert rows(store_of(tmp_path / folder, *stored), query) == [("input", 24), ("weight", 6)]
    assert [record.site.tokens for record in merged] == [20, 20]


def test_evaluation_calls_and_experts_stay_apart(tmp_path):
    sites = [{}, {"training": False}, {"call": 1}, {"expert": 1}, {"name": "bias"}]
    records = [record_of(torch.ones(2), micro_batch=i, **s) for s in sites for i in range(2)]
    assert [record.summary.numel for record in merged_at_capture(records)] == [4] * 5
    assert rows(store_of(tmp_path, *records), "select numel from merged_tensors") == [(4,)] * 5


def test_a_repeated_step_counts_once_by_its_latest_attempt(tmp_path):
    writer = writer_for(tmp_path)
    writer.write([record_of(torch.ones(1), ["fp8"], step=step) for step in range(3)])
    writer.write([record_of(torch.ones(1), ["fp8"], step=1, module="only in the first")])
    attempt = next_attempt(open_files(tmp_path), "run", 1)
    writer.write([record_of(torch.ones(5), ["fp8"], step=1, attempt=attempt)])
    store = numscope.open(tmp_path)
    assert rows(store, "select count(*) from tensors") == [(5,)]
    for view in ("distinct_tensors", "merged_tensors", "merged_format_errors"):
        found = rows(store, f"select step, attempt, numel from {view} order by step")
        assert found == [(0, 0, 1), (1, 1, 5), (2, 0, 1)]
