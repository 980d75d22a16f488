"""format_1/ was written by the first version. Never write it again: add a folder beside it."""

import dataclasses
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import numscope
from numscope.store import layout
from numscope.store.filesystem.checksums import file_checksum
from numscope.store.maintenance.compaction import compact
from numscope.store.maintenance.verification import verify
from numscope.store.sql.sandbox import Limits, run_untrusted
from numscope.store.write.jobs import next_attempt
from tests.records import record_of, rows, writer_for

X = torch.tensor([[448, 1, 1, 1], [0, -0.0, 2**-14, -(2**-14)]]).bfloat16()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "store")


@pytest.mark.parametrize("packed", [False, True])
def test_a_store_of_the_first_version_opens_and_can_be_added_to(folder, packed):
    store = numscope.open(folder)
    writer = writer_for(folder, "First run")
    assert next_attempt(writer._files, "First run", 0) == 1
    writer.write([record_of(torch.ones(1), step=1)])
    if packed:
        assert compact(store)[0].packs == 1
    assert verify(store)[0].faults == ()
    assert rows(store, "select run, created, world_size from runs") == [("First run", 1.7e9, 1)]
    query = "select tensor_id, module, role, shape, has_raw from tensors order by step, role"
    first, second, _ = rows(store, query)
    assert first[1:] == ("layers.0.fc", "input", [2, 4], True)
    assert torch.equal(store.tensor(first[0]).view(torch.int16), X.view(torch.int16))
    assert sorted(store.fingerprint(second[0]).values) == [-6, -4, 4, 6]
    assert rows(store, "select recipe, nonzero, underflows from format_errors") == [("e4m3", 6, 2)]
    variance = "select round(std * std, 9) from merged_tensors where role = 'output'"
    assert rows(store, variance) == [(26,)]
    assert rows(store, "select name, value from statistics") == [("mine", 0.5)]
    assert rows(store, "select name, value from scalars") == [("loss", 2.5)]
    assert rows(store, "select kind, message from events") == [("note", "kept")]


def test_columns_that_an_older_part_lacks_are_null(folder):
    [path] = folder.glob("runs/*/tensors/*")
    table = pq.read_table(path).drop_columns("kurtosis")
    index = table.schema.get_field_index("errors")
    older = pa.struct([f for f in table["errors"].type.value_type if f.name != "poisoned"])
    pq.write_table(table.set_column(index, "errors", table["errors"].cast(pa.list_(older))), path)
    name = layout.PartName.parse(path.name)
    path.rename(
        path.with_name(
            str(dataclasses.replace(name, columns="older0", checksum=file_checksum(path)))
        )
    )
    shutil.rmtree(path.parent.parent / "receipts")
    writer_for(folder, "First run").write([record_of(torch.tensor([1.0, -1]), ["fp8"], step=1)])
    store = numscope.open(folder)
    query = "select kurtosis, poisoned from tensors join format_errors using (tensor_id) order by 1"
    assert rows(store, query) == [(1, 0), (None, None)]
    assert b'{"kurtosis": null, "poisoned": null}' in run_untrusted(store, query, Limits())
    assert compact(store)[0].packs == 1
    assert rows(store, query) == [(1, 0), (None, None)]
