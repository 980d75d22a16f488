"""Megatron's own optimizers and schedules: steps, loss scales, gradients and pipelines."""

import contextlib
import functools

import pytest
import torch

import numscope
from numscope import analysis, capture
from numscope.tracing.trainers.megatron import mean_token_loss
from tests import te_on_cpu
from tests.ranks import collectives
from tests.records import rows
from tests.stacks import queries
from tests.stacks.megatron_loop import Loop, stages
from tests.stacks.processes import on_stack, stack_python
from tests.stacks.queries import norms

SCALING = {"hysteresis": 1, "loss_scale_window": 2, "clip_grad": 0.1}
# The second iteration overflows, and the scale has grown again by the last.
LOSS_FACTORS = (1, 1e9, 1, 1, 1)
GRADIENTS = {"roles": ["param_grad"], "recipes": [], "sensitivity": False, "every": 100}
EXPERTS = {"num_moe_experts": 2, "moe_grouped_gemm": True, "num_layers": 1}
LOW_PRECISION_STATE = {"use_precision_aware_optimizer": True, "store_param_remainders": False}
# Each runs in float16, on two ranks.
LAYOUTS = {
    "plain": {"num_layers": 1},
    "distributed": {"num_layers": 1, "distributed": True, "fused_wgrad": True},
    "precision-aware": {
        "num_layers": 1,
        "distributed": True,
        "ddp": {"grad_reduce_in_fp32": True, "overlap_grad_reduce": True, "bucket_size": 5000},
        "optimizer": LOW_PRECISION_STATE,
    },
    "tensor": {"num_layers": 1, "tensor": 2, "distributed": True},
    "experts": {"expert": 2, "distributed": True, **EXPERTS},
    "virtual": {"num_layers": 4, "pipeline": 2, "virtual": 2, "distributed": True},
}
SLOW = ("precision-aware", "experts", "virtual")
PIPELINES = {"stages": {"pipeline": 2}, "chunks": {"pipeline": 2, "virtual": 2}}


def train(store, run, optimizer=None, **layout):
    loop = Loop("fp16", build=stages, optimizer=SCALING | (optimizer or {}), **layout)
    attached = store and capture.attach(
        loop.model, store, run, watch=True, strict=True, **GRADIENTS
    )
    with attached or contextlib.nullcontext():
        with collectives() if run == "distributed" else contextlib.nullcontext() as seen:
            told = [loop.step(LOSS_FACTORS[0])]
        loop.evaluate()
        told += [loop.step(factor) for factor in LOSS_FACTORS[1:]]
    return told, seen


def capture_all(store, run, scores, precision="fp16", num_layers=4, **layout):
    optimizer = {"loss_scale": 1024 if precision == "fp16" else None}
    loop = Loop(precision, build=stages, num_layers=num_layers, optimizer=optimizer, **layout)
    settings = {"recipes": ["fp8"] if scores else [], "sensitivity": scores}
    with capture.attach(loop.model, store, run, watch=True, strict=True, **settings):
        return loop.step()


@on_stack(ranks=2)
def on_two_ranks(store, thorough):
    chosen = (run for run in LAYOUTS if (run in SLOW) == thorough)
    results = {run: train(store, run, **LAYOUTS[run]) for run in chosen}
    results["uncaptured"] = train(None, "distributed", **LAYOUTS["distributed"])
    for run, layout in PIPELINES.items():
        results[run] = capture_all(store, run, thorough, **layout)
    return results


@on_stack
def in_one_process(store, thorough):
    results = {"whole": capture_all(store, "whole", thorough)}
    if thorough:
        return results
    for precision in ("fp16", "fp32"):
        capture_all(store, precision, True, precision, num_layers=1, micro_batches=1)
    results["late"] = build_optimizer_late(store)
    loop = Loop(num_layers=1)

    def job(run, iterations, **settings):
        loop.resume_at(0)
        with capture.attach(loop.model, store, run, roles=[], strict=True, **settings):
            loop.resume_at(iterations[0])
            for loop.iteration in iterations:
                loop.step()

    # The first has `--iterations-to-skip`, and the second loads an earlier checkpoint.
    job("resumed", [100, 101, 103]), job("resumed", [101])
    job("told", [50, 51], start_step=0)
    loop = Loop(num_layers=1)
    job("told", [0])
    first, second = (capture.attach(loop.model, capture.MemorySink(), roles=[]) for _ in range(2))
    loop.step()
    results["wrapped"] = ["step" in vars(loop.optimizer)]
    for each in (first, second):
        each.close()
        results["wrapped"].append("step" in vars(loop.optimizer))
    return results


def build_optimizer_late(store):
    with contextlib.ExitStack() as closing:

        def build(**config):
            gpt = te_on_cpu.megatron_gpt(num_layers=1, **config).half()
            closing.enter_context(capture.attach(gpt, store, "late", watch=True, **GRADIENTS))
            tokens = torch.zeros(2, 32, dtype=torch.long)
            gpt(tokens, tokens, None)
            return gpt

        return Loop("fp16", build=build).train(2)[1]


def run_jobs(folder, thorough):
    # The last rank has the loss.
    results = on_two_ranks(folder, thorough)[-1] | in_one_process(folder, thorough)
    return numscope.open(folder), results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("megatron"), thorough=False)


@pytest.fixture(scope="module")
def slow_job(tmp_path_factory):
    """The slower layouts, and pipelines with scores."""
    return run_jobs(tmp_path_factory.mktemp("megatron"), thorough=True)


@pytest.fixture(
    params=[pytest.param(run, marks=[pytest.mark.thorough] * (run in SLOW)) for run in LAYOUTS]
)
def layout(request):
    """The store, a layout's run, and what Megatron said of each iteration."""
    store, results = request.getfixturevalue("slow_job" if request.param in SLOW else "job")
    return store, request.param, results[request.param][0]


scalars = functools.partial(queries.scalars, rank=1)


def test_steps_loss_scales_skips_and_losses_are_megatrons(layout):
    store, run, told = layout
    assert [each.skipped for each in told] == [False, True, False, False, False]
    assert [each.loss_scale for each in told] == [1024, 1024, 512, 512, 1024]
    for name in ("skipped", "loss_scale", "loss"):
        expected = {step: float(getattr(each, name)) for step, each in enumerate(told)}
        assert scalars(store, run, name) == pytest.approx(expected, rel=1e-6)
    events = rows(store, "select distinct kind, step, alert from events where run = ?", run)
    assert events == [("skipped_step", 1, False)]


def test_the_ranks_norms_add_up_to_megatrons_before_clipping(layout):
    store, run, iterations = layout
    told = {step: each.grad_norm for step, each in enumerate(iterations) if not each.skipped}
    assert min(told.values()) > 0.2, "clipping to 0.1 must matter"
    found = norms(store, run)
    assert {step: found[step] for step in told} == pytest.approx(told, rel=1e-5)
    assert scalars(store, run, "grad_norm") == told
    query = """select sqrt(sum((l2 / loss_scale) ** 2)) from merged_tensors
        where run = ? and role = 'param_grad'"""
    assert rows(store, query, run) == [(pytest.approx(told[0], rel=1e-5),)]
    assert analysis.odd_rank(store, run).first is None


def test_signals_cover_attention_samples_master_weights_and_replicas(layout):
    store, run, told = layout
    query = "select name, max(value) from signals where run = ? and step = 0 group by name"
    found = dict(rows(store, query, run))
    assert found["attention_logit"] > 0
    assert found["batch_loss"] == pytest.approx(told[0].loss, rel=0.05)
    assert found["moment_over_eps"] > 1
    assert found["unread_attention"] == found["unread_weights"] == 0
    assert found.get("lost_update_share", 0) < 0.1
    query = """select parameter from signals where run = ? and name = 'weight_checksum'
        group by parameter, step, index having min(value) != max(value)"""
    assert rows(store, query, run) == []


def test_slices_merge_to_the_whole_gradients_and_updates(job):
    def figures(run):
        query = """select name, numel, grad_norm, update_ratio from merged_gradients
            where run = ? and step = 0 and level = 'parameter'"""
        by_name = {name: rest for name, *rest in rows(job[0], query, run)}
        query = """select name, list(grad_norm order by token) from vocabulary_gradients
            where run = ? group by name"""
        return by_name | {f"rows of {name}": rest for name, rest in rows(job[0], query, run)}

    whole = figures("plain")
    assert "rows of embedding.word_embeddings.weight" in whole
    # Fused wgrad rounds less often.
    assert figures("distributed") == {k: pytest.approx(v, rel=0.01) for k, v in whole.items()}


def test_capture_changes_no_bit_and_adds_no_collective(job):
    (told, collectives), plain = job[1]["distributed"], job[1]["uncaptured"]
    assert told == plain[0]
    assert collectives
    assert collectives == plain[1]


def test_health_tells_of_the_skipped_iteration_and_of_no_fault(job):
    health = analysis.health(job[0], "distributed")
    assert (health.steps, health.skipped_steps) == (5, 1)
    assert health.overflow_origin.module == "output_layer"
    assert health.summary.startswith("No NaN or inf")
    assert health.alerts == ()


def by_key(store, query, run, keys):
    return {row[:keys]: row[keys:] for row in rows(store, query, run)}


@pytest.mark.parametrize("run", PIPELINES)
def test_a_pipelines_merged_statistics_equal_one_processes(job, run):
    store, results = job
    assert results[run].loss == results["whole"].loss
    query = """select module, role, name, call, layer, numel, loss_scale, min, max, l2, std
        from merged_tensors where run = ?"""
    whole, found = (by_key(store, query, name, 5) for name in ("whole", run))
    assert {layer for *_, layer in whole} == {None, 0, 1, 2, 3}
    # Its two stages add their float16 terms up in another order.
    tied = "embedding.word_embeddings", "param_grad", "embedding.word_embeddings.weight", 0, None
    assert found.pop(tied) == pytest.approx(whole.pop(tied), rel=2e-3)
    assert found == {key: pytest.approx(figures) for key, figures in whole.items()}
    assert norms(store, run) == {0: pytest.approx(results[run].grad_norm, rel=1e-5)}
    assert analysis.odd_rank(store, run).first is None


@pytest.mark.thorough
@pytest.mark.parametrize("run", PIPELINES)
def test_a_pipelines_scores_and_verdict_equal_one_processes(slow_job, run):
    query = "select module, gemm, micro_batch, score, signal from sensitivity where run = ?"
    whole = by_key(slow_job[0], query, "whole", 3)
    assert len(whole) == (4 * 4 + 1) * 3 * 2
    assert by_key(slow_job[0], query, run, 3) == whole
    ours, theirs = (analysis.verdicts(slow_job[0], name).recipes[0] for name in (run, "whole"))
    assert ours.complete
    assert ours.gradient_error == pytest.approx(theirs.gradient_error)


def test_scores_are_without_the_loss_scale(job):
    query = "select module, gemm, signal, gradient_energy, token_weight from sensitivity"
    scaled, plain = (by_key(job[0], f"{query} where run = ?", run, 2) for run in ("fp16", "fp32"))
    assert len(plain) == 5 * 3
    assert scaled == {key: pytest.approx(figures, rel=0.05) for key, figures in plain.items()}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("resumed", [(0, 100), (0, 101), (0, 103), (1, 101)]),
        ("told", [(0, 0), (0, 1)]),
        # A job that begins at 0 again supersedes nothing.
        ("told-2", [(0, 0)]),
    ],
)
def test_steps_are_megatrons_iterations(job, run, expected):
    query = "select distinct attempt, step from scalars where run = ? order by all"
    assert rows(job[0], query, run) == expected


def test_an_optimizer_that_is_built_after_the_first_pass_is_followed_from_its_next_step(job):
    assert rows(job[0], "select step from scalars where run = 'late' and name = 'loss_scale'") == [
        (1,)
    ]
    assert norms(job[0], "late") == {1: pytest.approx(job[1]["late"].grad_norm, rel=1e-5)}


def test_closing_leaves_megatrons_optimizer_as_it_was(job):
    assert job[1]["wrapped"] == [True, True, False]


def test_the_loss_leaves_out_masked_tokens():
    losses, mask = torch.tensor([[1.0, 2.0], [4.0, 8.0]]), torch.tensor([1.0, 0.0, 1.0, 0.0])
    assert mean_token_loss(losses, {"labels": losses.long(), "loss_mask": mask}) == 2.5
    assert mean_token_loss(losses[..., None], {"labels": losses.long()}) is None


PRETRAIN_GPT = """
from tests.stacks.megatron_loop import Loop, stages

loop = Loop("fp16", build=stages, num_layers=4, pipeline=2, virtual=2, distributed=True)
loop.resume_at(7)
loop.evaluate()
loop.step(1e9)
loop.train(5)
raise SystemExit("--exit-after did not end the script.")
"""


def test_numscope_run_takes_every_chunk_and_ends_all_stages_together(tmp_path):
    (tmp_path / "pretrain_gpt.py").write_text(PRETRAIN_GPT)
    (tmp_path / "capture.yaml").write_text("{roles: [grad_weight], recipes: [], sensitivity: no}")
    options = "--store store --config capture.yaml --every 1 --exit-after 2"
    command = "-m", "numscope", "run", *options.split(), "pretrain_gpt.py"
    done = stack_python(*command, cwd=tmp_path, ranks=2)
    assert "capturing GPTModel in 2 chunks" in done.stderr
    store = numscope.open(tmp_path / "store")
    query = "select distinct step, layer, rank from tensors where layer is not null order by all"
    assert rows(store, query) == [(step, n, n % 2) for step in (7, 8) for n in range(4)]
    assert rows(store, "select step, value from scalars where name = 'skipped' order by all") == [
        (7, 1),
        (8, 0),
    ]
    assert rows(store, "from missed") == []
