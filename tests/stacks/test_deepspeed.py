"""DeepSpeed's real engine on two ranks: steps, loss scales and gradients under ZeRO."""

import functools
import importlib.util
import pickle

import pytest

import numscope
from numscope import analysis
from tests.processes import Printed
from tests.ranks import on_ranks
from tests.records import rows
from tests.stacks import queries
from tests.stacks.queries import norms

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")
STAGES = ["zero1", "zero2", "zero3"]
_IMPORT = "from tests.stacks import deepspeed_ranks; "


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    (folder / "train.py").write_text(_IMPORT + "deepspeed_ranks.script()")
    printed = on_ranks("-c", _IMPORT + "deepspeed_ranks.main()", cwd=folder, imports="deepspeed")
    results = pickle.loads((folder / "results0").read_bytes())
    return numscope.open(folder / "store"), results, Printed(printed)


scalars = functools.partial(queries.scalars, rank=0)


@pytest.mark.parametrize("run", [*STAGES, "offload"])
def test_steps_loss_scales_and_skips_are_the_engines(job, run):
    store, results, _ = job
    told = results[run]["captured"][0]
    assert [each["skipped"] for each in told] == [False, True, False, False, False]
    assert [each["loss_scale"] for each in told] == [256, 256, 128, 128, 128]
    for name in ("skipped", "loss_scale"):
        assert scalars(store, run, name) == {each["step"]: each[name] for each in told}
    query = """select distinct step, micro_batch, loss_scale from tensors
        where run = ? and role = 'grad_output' order by all"""
    expected = [(each["step"], n, each["loss_scale"]) for each in told for n in range(2)]
    assert rows(store, query, run) == expected
    events = rows(store, "select distinct kind, step, alert from events where run = ?", run)
    assert events == [("skipped_step", 1, False)]


@pytest.mark.parametrize("run", [*STAGES, "bf16", "fp32"])
def test_the_ranks_norms_add_up_to_the_engines_before_clipping(job, run):
    store, results, _ = job
    told = {e["step"]: e["grad_norm"] for e in results[run]["captured"][0] if not e["skipped"]}
    if run == "zero3" and results[run]["captured"][0][4]["next_scale"] == 256:
        # When the scale grows, ZeRO 3 divides by the new one, and its norm is half the true one.
        assert 4 not in scalars(store, run, "grad_norm")
        told[4] = results["zero2"]["captured"][0][4]["grad_norm"]
        assert norms(store, run)[4] == pytest.approx(told.pop(4), rel=1e-2)
    assert min(told.values()) > 1, "clipping to 0.1 must matter"
    found = norms(store, run)
    assert {step: found[step] for step in told} == pytest.approx(told, rel=1e-5)


@pytest.mark.parametrize("run", STAGES)
def test_slices_merge_to_the_gradients_that_deepspeed_gathers(job, run):
    store, results, _ = job
    gradients = {name: x.double() for name, x in results["gradients"].items()}
    query = """select name, numel, min, max, loss_scale from merged_tensors
        where run = ? and step = 0 and role = 'param_grad'"""
    # The stages add float16 numbers up in different orders.
    assert {name: figures for name, *figures in rows(store, query, run)} == {
        name: pytest.approx([x.numel(), x.min().item(), x.max().item(), 256], rel=2e-3)
        for name, x in gradients.items()
    }
    query = """select list(grad_norm order by token) from vocabulary_gradients
        where run = ? and step = 0 and name = ?"""
    for name in ("embed.weight", "lm_head.weight"):
        expected = (gradients[name].norm(dim=1) / 256).tolist()
        assert rows(store, query, run, name)[0][0] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("run", STAGES)
def test_parameters_have_no_padding(job, run):
    query = "select name, numel from merged_tensors where run = ? and step = 0 and role = 'param'"
    sizes = {name: x.numel() for name, x in job[1]["gradients"].items()}
    assert dict(rows(job[0], query, run)) == sizes


@pytest.mark.parametrize("run", STAGES)
def test_updates_are_measured_on_the_master_weights(job, run):
    query = """select update_norm from merged_gradients
        where run = ? and step = 0 and name = 'lm_head.bias'"""
    # Adam's first step moves each value by the learning rate.
    assert rows(job[0], query, run) == [(pytest.approx(1e-2 * 31**0.5, rel=1e-2),)]


@pytest.mark.parametrize("run", STAGES)
def test_signals_of_the_optimizer_come_from_the_slices_of_master_weights(job, run):
    query = """select name, count(distinct parameter), max(value) from signals
        where run = ? and step = 0 group by name"""
    found = {name: rest for name, *rest in rows(job[0], query, run)}
    assert found["lost_update_share"][0] > 1
    assert found["lost_update_share"][1] < 0.1
    assert found["moment_over_eps"][1] > 1
    assert found["unread_updates"][1] == found["unread_moments"][1] == 0


@pytest.mark.parametrize("run", STAGES)
def test_each_parameter_has_its_own_slices_of_the_optimizers_state(job, run):
    store, results, _ = job
    clipping = 0.1 / results[run]["captured"][0][0]["grad_norm"]
    query = "select name, l2 from merged_tensors where run = ? and step = 0 and name like '%_avg'"
    # Adam's mean after one step is a tenth of the clipped gradient.
    assert dict(rows(store, query, run)) == {
        f"{name}.exp_avg": pytest.approx(0.1 * clipping * x.double().norm().item() / 256, rel=2e-3)
        for name, x in results["gradients"].items()
    }


@pytest.mark.parametrize("run", STAGES)
def test_capture_changes_no_bit_and_adds_no_collective(job, run):
    results = job[1]
    (steps, collectives), plain = results[run]["captured"], results[run]["plain"]
    assert steps == plain[0]
    assert collectives
    assert collectives == plain[1]


def test_slices_are_not_taken_for_copies_that_differ(job):
    assert analysis.odd_rank(job[0], "zero2").first is None


def test_without_zero_the_scale_is_the_one_that_the_loss_really_has(job):
    query = """select max(amax / loss_scale) from tensors
        where run = ? and step = 0 and module = 'value' and role = 'grad_output'"""
    # The loss is a mean of 8 such outputs, in each of 2 micro-batches.
    assert rows(job[0], query, "unsharded") == [(1 / 16,)]
    assert norms(job[0], "unsharded")[0] == pytest.approx(norms(job[0], "zero2")[0], rel=1e-3)


def test_offloaded_gradients_are_left_out_and_the_engines_norm_stands(job):
    store, results, _ = job
    told = {
        e["step"]: e["grad_norm"] for e in results["offload"]["captured"][0] if not e["skipped"]
    }
    assert norms(store, "offload") == {}
    assert rows(store, "from tensors where run = 'offload' and role = 'param_grad'") == []
    assert scalars(store, "offload", "grad_norm") == told


def test_steps_follow_the_engines_count_when_it_loads_a_checkpoint(job):
    query = "select distinct attempt, step from tensors where run = ? order by all"
    assert rows(job[0], query, "rolled-back") == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 2)]
    # Adam has counted one update, as the first step was skipped.
    assert rows(job[0], query, "resumed") == [(0, 2)]


def test_numscope_run_finds_the_engine(job):
    store, _, stderr = job
    assert "capturing Model as script" in stderr
    assert scalars(store, "script", "skipped") == {0: 0, 1: 1, 2: 0}
    found = norms(store, "script")
    assert {step: found[step] for step in (0, 2)} == pytest.approx(
        scalars(store, "script", "grad_norm"), rel=1e-5
    )
    query = "select distinct module from tensors where run = 'script' and role = 'grad_output'"
    assert sorted(rows(store, query)) == [("hidden",), ("lm_head",), ("value",)]
