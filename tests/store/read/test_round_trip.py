import dataclasses
import math
import pickle
import shutil

import numpy as np
import pytest
import torch

import numscope
from numscope.errors import InputError, NotFoundError
from numscope.schema.fingerprint import Encoding, Fingerprint
from numscope.schema.records import Event, Scalar
from numscope.store.read.store import open_run
from tests.kernels.engines import heavy_tailed, with_specials
from tests.records import record_of, rows, writer_for

TENSORS = [
    with_specials(heavy_tailed(700, 900)),
    heavy_tailed(5, 7, torch.float32),
    heavy_tailed(5, 7, torch.float16).t(),
    torch.tensor(2.5, dtype=torch.float64),
    torch.tensor([True, False]),
    torch.empty(0, 3),
    torch.full((2,), math.nan),
]


def as_bytes(x):
    return x.contiguous().reshape(-1).view(torch.uint8)


def test_records_come_back_as_they_were_written(place):
    records = [record_of(x, ["fp8", "mxfp4"], raw=True, step=i) for i, x in enumerate(TENSORS)]
    writer = writer_for(place.url)
    writer.write(records[:2])
    writer.write([*records[2:], Scalar(0, 1, 0, "loss", math.inf), Event(0, 1, 0, 5.0, "k", "m")])
    store = numscope.open(place.url)
    stored = store.sql("select * from tensors order by step").to_pylist()
    for row, record, x in zip(stored, records, TENSORS, strict=True):
        summary = dataclasses.asdict(record.summary) | {"shape": list(x.shape)}
        del summary["fingerprint"]
        assert row.items() >= (dataclasses.asdict(record.site) | summary).items()
        assert store.fingerprint(row["tensor_id"]) == record.summary.fingerprint
        raw = store.tensor(row["tensor_id"])
        assert raw.dtype == x.dtype
        assert raw.shape == x.shape
        assert row["has_raw"]
        assert torch.equal(as_bytes(raw), as_bytes(x))
        query = "select * from format_errors where tensor_id = ? order by recipe, axis"
        found = store.sql(query, [row["tensor_id"]]).to_pylist()
        for got, error in zip(found, record.errors, strict=True):
            assert got.items() >= dataclasses.asdict(error).items()
            for ratio in ("underflow_pct", "overflow_pct", "sqnr_db"):
                wanted = getattr(error, ratio)
                assert got[ratio] == (wanted and pytest.approx(wanted, rel=1e-12))
    assert rows(store, "select * from scalars") == [("run", 0, 1, 0, "loss", math.inf)]
    assert rows(store, "select kind, message from events") == [("k", "m")]


def test_counts_past_32_bits_are_kept(place):
    record = record_of(torch.ones(1))
    huge = Fingerprint(Encoding.BF16, np.array([7], np.uint16), np.array([2**33]))
    summary = dataclasses.replace(record.summary, numel=2**33, fingerprint=huge)
    writer_for(place.url).write([dataclasses.replace(record, summary=summary)])
    store = numscope.open(place.url)
    assert store.fingerprint(store.sql("select tensor_id from tensors")[0][0]) == huge


@pytest.mark.parametrize("run", ["../../out", "A", 'it\'s "é"', "x=1/[y]*"])
@pytest.mark.quick
def test_any_name_is_kept_and_a_store_can_be_moved(tmp_path, run):
    writer_for(tmp_path / "first", run).write([record_of(torch.ones(2), raw=True, module=run)])
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
    moved = shutil.move(tmp_path / "first", tmp_path / "step=3 [it's] *")
    store = numscope.open(moved)
    [(tensor_id, *names)] = rows(store, "select tensor_id, run, module, step from tensors")
    assert names == [run, run, 0]
    assert store.tensor(tensor_id).tolist() == [1, 1]


def test_bad_requests_name_the_cause(place):
    with pytest.raises(NotFoundError, match="no store at"):
        numscope.open(place.url)
    writer_for(place.url).write([record_of(torch.ones(1))])
    store = numscope.open(place.url)
    [(tensor_id,)] = rows(store, "select tensor_id from tensors where not has_raw")
    with pytest.raises(NotFoundError, match="raw=True"):
        store.tensor(tensor_id)
    with pytest.raises(NotFoundError, match="no tensor"):
        store.tensor(tensor_id + 1)
    with pytest.raises(InputError, match="amx"):
        store.sql("select amx from tensors")


def test_a_segment_can_be_sent_to_a_worker(place):
    record = record_of(heavy_tailed(4, 4))
    writer_for(place.url).write([record])
    store = numscope.open(place.url)
    [segment] = pickle.loads(pickle.dumps(open_run(store).segments()))
    assert segment.fingerprints(segment.rows().to_pylist()) == [record.summary.fingerprint]
