import math

import pytest
import torch

import numscope
from numscope import analysis, capture
from numscope.analysis import Filter
from numscope.errors import InputError
from tests.capture.loops import tiny, train
from tests.ranks import on_ranks
from tests.records import record_of, writer_for

PLANTED = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    for run in ("base", "same", "forward", "backward"):
        model = tiny("llama")
        layer, optimizer = model.get_submodule(PLANTED), torch.optim.AdamW(model.parameters())
        with capture.attach(model, folder, run, every=1, recipes=[]):
            train(model, 2, optimizer=optimizer)
            if run == "forward":
                layer.register_forward_pre_hook(lambda _, args: args[0] * 1.001)
            if run == "backward":
                layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,))
            train(model, 2, optimizer=optimizer)
    return numscope.open(folder)


def test_equal_runs_do_not_diverge(store):
    result = analysis.compare(store, "base", other_run="same", tolerance=0)
    assert result.first is None
    assert result.steps == (0, 1, 2, 3)
    assert len(result.rows) > 100


@pytest.mark.parametrize(
    ("run", "role", "ratio"), [("forward", "input", 1.001), ("backward", "grad_output", 2)]
)
def test_a_planted_change_is_found_where_and_when_it_began(store, run, role, ratio):
    first = analysis.compare(store, "base", other_run=run).first
    assert (first.module, first.role, first.step) == (PLANTED, role, 2)
    assert first.other_rms / first.rms == pytest.approx(ratio, rel=1e-6)


def test_micro_batches_share_their_weights_only(store):
    result = analysis.compare(store, "base", where=Filter(micro_batches=0), other_micro_batch=1)
    assert {row.role for row in result.rows if not row.diverged} == {"weight"}


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "Name what to compare with"), ({"other_step": 1}, "needs one step on this side")],
)
def test_an_unclear_comparison_is_refused(store, options, words):
    with pytest.raises(InputError, match=words):
        analysis.compare(store, **options)


def test_pipeline_stages_are_in_the_order_of_the_pass(tmp_path):
    # The last layer of the first stage is late on its rank, and the next is first on its own.
    sites = [
        {"module": "layers.1", "layer": 1, "rank": 0, "execution_order": 50},
        {"module": "layers.2", "layer": 2, "rank": 1, "execution_order": 0},
    ]
    for run, value in (("a", 1.0), ("b", math.nan)):
        records = [record_of(torch.tensor([value]), **site) for site in sites]
        writer_for(tmp_path, run).write(records)
    first = analysis.compare(numscope.open(tmp_path), "a", other_run="b").first
    assert (first.module, first.difference) == ("layers.1", math.inf)


def odd_rank_among(folder, values, **site):
    for rank, value in enumerate(values):
        own = {"placement": "local", "shard": rank} | site
        record = record_of(torch.tensor([value, 1.0]), rank=rank, **own)
        writer_for(folder, rank=rank).write([record])
    return analysis.odd_rank(numscope.open(folder))


COPIES = {"role": "weight", "placement": "replicate", "shard": 0}


@pytest.mark.parametrize(
    ("values", "site", "rank", "odd"),
    [
        ([1, 2, 3, 2], {}, None, [0, 0, 0, 0]),
        ([1, 2, 300, 2], {}, 2, [0, 0, 1, 0]),
        ([300, 2, 300], {}, 1, [0, 1, 0]),
        ([1, math.inf], {}, 1, [0, 1]),
        ([1, 300], {}, None, [1, 1]),
        ([2, 2, 2.0001], COPIES, 2, [0, 0, 1]),
        ([2, -2, 2], COPIES, 1, [0, 1, 0]),
        ([2, 2.0001], COPIES, None, [1, 1]),
        ([1, 2, 300], {"role": "weight", "placement": "shard(0)"}, None, [0, 0, 0]),
    ],
)
def test_the_odd_rank_is_blamed_only_against_a_majority(tmp_path, values, site, rank, odd):
    result = odd_rank_among(tmp_path, values, **site)
    assert result.rank == rank
    assert [row.odd for row in result.rows] == odd


TRAINING = """
import torch
from numscope import capture
from tests.capture.loops import mlp, mlp_loss

torch.distributed.init_process_group("gloo")
rank, model = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with capture.attach(model, "store", "run", every=1, recipes=[], raw=True):
    for step in range(3):
        if (rank, step) == (1, 2):
            model.module[2].weight.data[0, 0] += 0.001
        mlp_loss(model, 3 * step + rank).backward()
        optimizer.step()
        optimizer.zero_grad()
torch.distributed.destroy_process_group()
"""


def test_a_real_rank_whose_weights_fell_out_of_step_is_named(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    on_ranks("train.py", cwd=tmp_path, ranks=3)
    store = numscope.open(tmp_path / "store")
    result = analysis.odd_rank(store)
    assert (result.rank, result.first.module, result.first.step) == (1, "2", 2)
    assert [row.odd for row in result.rows] == [0, 2, 0]
    where = Filter(ranks=0, roles="weight")
    first = analysis.compare(store, where=where, other_rank=1, elementwise=True).first
    norm = store.tensor(first.tensor_id).norm().item()
    assert (first.module, first.step) == ("2", 2)
    assert first.difference == pytest.approx(0.001 / norm, rel=1e-3)
