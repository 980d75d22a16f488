"""What the manual's code gives is what the text says that it gives."""

import pytest
import torch

import numscope
from numscope.analysis.registry import Analysis
from numscope.formats import RECIPES
from numscope.store.maintenance.compaction import compact
from tests.docs.pages import blocks_of
from tests.kernels.engines import heavy_tailed
from tests.records import record_of, rows, writer_for

X = heavy_tailed(32, 32)


def names_from(page):
    names = {"__name__": __name__}
    for block in blocks_of(page, "python"):
        exec(block.code, names)
    return names


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = writer_for("numscope-data", "baseline")
    writer.write([record_of(X * 2, module="first"), record_of(X, ["mxfp4"], raw=True)])
    writer.write([record_of(torch.tensor([0, 0, 0, 1, torch.inf]), ["mxfp4"], module="last")])
    compact(numscope.open())
    return numscope.open()


def test_plain_duckdb_and_plain_zarr_read_a_store(store):
    assert not any("import numscope" in block.code for block in blocks_of("store.md"))
    found = names_from("store.md")
    assert found["largest"] == rows(
        store, "select module, max(amax) from tensors group by 1 order by 1"
    )
    query = "select recipe, sum(underflows) from format_errors group by 1"
    assert found["underflows"] == rows(store, query)
    assert torch.equal(torch.from_numpy(found["tensor"]), X.float())
    assert sorted(found["values"].repeat(found["counts"])) == sorted(X.flatten().tolist())


def test_the_added_format_rounds_to_four_mantissa_bits(monkeypatch):
    monkeypatch.setitem(RECIPES, "mxe3m4", names_from("architecture.md")["MXE3M4"])
    x = torch.tensor([[1 + 1 / 16, 1 + 1 / 64]]) * 2.0**-40
    assert (numscope.quantize(x, "mxe3m4") * 2.0**40).tolist() == [[1 + 1 / 16, 1]]


def test_the_added_analysis_takes_its_options(store):
    added = Analysis("sparsity", names_from("architecture.md")["sparsity"])
    result = added.function(store, **added.arguments({"modules": "l*", "by": "module"}))
    assert [(row.module, row.zero_pct) for row in result.rows] == [("last", 60)]
