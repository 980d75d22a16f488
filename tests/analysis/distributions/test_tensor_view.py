"""One tensor's histogram, and the ranges that recipes give it."""

import pytest
import torch

import numscope
from numscope import capture
from numscope.analysis.distributions.tensor_view import tensor_view
from tests.capture.loops import tiny, train
from tests.records import record_of, rows, writer_for


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("store"), tiny("llama")
    with capture.attach(model, folder, "run", every=1, raw=True, include="*.1.mlp.*") as cap:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(5):
            train(model, 1, optimizer=optimizer)
            cap.flush()
    return numscope.open(folder)


def test_a_histogram_counts_each_binade(store):
    [(tensor_id,)] = rows(store, "select min(tensor_id) from tensors where role = 'grad_output'")
    view, x = tensor_view(store, tensor_id), store.tensor(tensor_id)
    exponents = x[x != 0].abs().double().log2().floor()
    assert view.histogram.counts == tuple(
        int((exponents == e).sum()) for e in view.histogram.exponents
    )
    assert sum(view.histogram.counts) == len(exponents)
    [fp8] = [held for held in view.ranges if held.recipe == "fp8"]
    assert fp8.largest == pytest.approx(x.abs().max().item())
    assert fp8.zero_below == pytest.approx(fp8.largest / 448 * 2**-10)


@pytest.mark.parametrize("recipe", ["e4m3", "e5m2:shift=3", "fp8", "fp8:shift=-2", "hif8", "mxfp4"])
def test_the_bands_of_a_recipe_hold_what_it_lost(tmp_path, recipe):
    # One block, with no value at an edge.
    x = (1.25 * 2.0 ** torch.arange(-44, 20, 2)).reshape(1, 32)
    writer_for(tmp_path).write([record_of(x, [recipe])])
    store = numscope.open(tmp_path)
    found = tensor_view(store, rows(store, "select tensor_id from tensors")[0][0])
    held, error = found.ranges[0], found.errors[0]
    assert error["underflows"] == (x <= held.zero_below).sum() > 0
    assert error["subnormals"] == ((x > held.zero_below) & (x < held.normal_from)).sum()
    assert error["overflows"] == (x > held.largest * (1 + 1e-6)).sum()
