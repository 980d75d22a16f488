"""The probe on Megatron's loop and TransformerEngine's layers."""

import re

import pytest
import torch

from numscope import capture
from tests import te_on_cpu
from tests.simulation.oracles import assert_equal, heavy
from tests.stacks.megatron_loop import Loop
from tests.stacks.plain_layers import with_plain_layers
from tests.stacks.processes import on_stack

SETTINGS = {"probe": True, "recipes": ["mxfp8"], "roles": ["output"], "every": 1, "strict": True}
# As in pretrain_gpt.py. Megatron then begins the backward pass without `torch.autograd.backward`.
PRETRAIN = {"fused_wgrad": True, "deallocate_pipeline_outputs": True}
PRETRAIN |= {"gpt": {"share_embeddings_and_output_weights": True}}
EXPERTS = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_ffn_hidden_size": 64}
EXPERTS |= {"moe_aux_loss_coeff": 0.01}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
COUNTERS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
DELAYED = {"fp8": "hybrid", "fp8_recipe": "delayed", "fp8_amax_history_len": 4}


def scores(sink):
    """By GEMM. An expert's plain layer is named as its part of a fused layer would be."""
    return {
        (
            s.step,
            s.micro_batch,
            re.sub(r"(fc\d)\.(\d)\.weight", r"\1.weight\2", s.name),
            s.gemm,
        ): s.probe_score
        for s in sink.sensitivity
        if s.gemm != "wgrad"
    }


def skips(sink):
    return [event.message for event in sink.events if event.kind == "probe_skipped"]


def probed(loop, steps=1, **settings):
    with capture.attach(loop.model, sink := capture.MemorySink(), **SETTINGS | settings):
        loop.train(steps)
    return sink


def assert_all_probed(sink):
    assert not skips(sink), skips(sink)
    assert scores(sink)
    assert None not in scores(sink).values(), scores(sink)


def final_state(run, **config):
    """Train with `run`, and return all that Megatron and TransformerEngine then hold."""
    from megatron.core import tensor_parallel
    from megatron.core.transformer.moe import moe_utils
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    FP8GlobalStateManager.reset()
    (losses := moe_utils.get_moe_layer_wise_logging_tracker()).clear()
    tracker, state = tensor_parallel.get_cuda_rng_tracker(), torch.Generator().get_state()
    if not te_on_cpu.IS_REAL:
        tracker.set_states({f"{kind}-parallel-rng": state for kind in ("model", "expert", "data")})
    loop = Loop(**PRETRAIN, **config)
    run(loop)
    [model] = loop.chunks
    scaling = [
        state
        for module in model.modules()
        for name, state in getattr(module, "fp8_meta", {}).items()
        if name.startswith("scaling_") and hasattr(state, "amax_history")
    ]
    return [
        *(x for p in model.parameters() for x in (p.detach(), p.main_grad)),
        *model.buffers(),
        *(x for state in scaling for x in (state.scale, state.amax_history)),
        *(each["values"] for each in losses.values()),
        *tracker.get_states().values(),
        torch.get_rng_state(),
    ]


@on_stack
def assert_changes_nothing(**config):
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    # Attention's dropout then draws from the tracker's state, as on a GPU.
    fork = CudaRNGStatesTracker.fork
    te_on_cpu.start_megatron()
    CudaRNGStatesTracker.fork = fork
    config |= {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    expected = final_state(lambda loop: loop.train(2), **config)
    assert_equal(final_state(lambda loop: assert_all_probed(probed(loop, 2)), **config), expected)


@pytest.mark.parametrize(
    "config",
    [
        {**EXPERTS, **COUNTERS, **RECOMPUTE, **DELAYED, "num_layers": 1},
        pytest.param({**EXPERTS, **COUNTERS}, marks=pytest.mark.thorough),
        pytest.param({**RECOMPUTE, **DELAYED}, marks=pytest.mark.thorough),
        pytest.param({"precision": "fp16", **EXPERTS, **RECOMPUTE}, marks=pytest.mark.thorough),
        pytest.param({"fp8": "e4m3", "fp8_recipe": "mxfp8", **EXPERTS}, marks=pytest.mark.thorough),
    ],
    ids=["all at once", "experts", "delayed fp8", "fp16", "mxfp8"],
)
def test_a_probe_changes_no_bit(config):
    assert_changes_nothing(**config)


@pytest.mark.thorough
@on_stack(ranks=2)
def test_a_probe_leaves_overlapped_buckets_alone():
    ddp = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4096}
    assert_changes_nothing(distributed=True, ddp=ddp, num_layers=1)


@on_stack
def test_scores_equal_those_of_plain_layers():
    def build_plain(**config):
        return with_plain_layers(te_on_cpu.megatron_gpt(**config))

    sink = probed(Loop("fp32", micro_batches=1, **PRETRAIN, **EXPERTS))
    assert_all_probed(sink)
    plain = probed(Loop("fp32", micro_batches=1, build=build_plain, gpt=PRETRAIN["gpt"], **EXPERTS))
    assert len(scores(sink)) == 2 * (1 + 2 * (3 + 2 * 4)), scores(sink)
    assert scores(sink) == pytest.approx(scores(plain), rel=1e-3, abs=0)


@on_stack
def test_fp8s_own_rounding_is_not_taken_for_the_weights_move():
    expected = scores(probed(Loop(micro_batches=1)))
    found = scores(probed(Loop(micro_batches=1, fp8="hybrid", fp8_recipe="tensorwise")))
    assert found == pytest.approx(expected, rel=0.25, abs=0)


@pytest.mark.thorough
@on_stack
def test_split_weights_ops_and_delayed_wgrads_are_probed():
    te, found = te_on_cpu.load(), []
    for fuse in (False, True):
        torch.manual_seed(0)
        first = te.Linear(32, 32, delay_wgrad_compute=True)
        layer = te.TransformerLayer(32, 64, 2, fuse_qkv_params=fuse)
        ops = te.ops.Sequential(te.ops.Linear(32, 32), te.ops.ReLU(), te.ops.Linear(32, 32))
        model = torch.nn.Sequential(first, layer, ops)
        with capture.attach(model, sink := capture.MemorySink(), **SETTINGS):
            for seed in range(2):
                model(heavy(32, 2, 32, seed=seed)).square().mean().backward()
                first.backward_dw()
        assert first.wgrad_store.context.empty()
        assert_all_probed(sink)
        found.append(sum(s.probe_score or 0 for s in sink.sensitivity if "qkv" in s.module))
    assert found[0] == pytest.approx(found[1], rel=0.5)


@pytest.mark.thorough
@on_stack
def test_quantized_parameters_are_probed_and_left_alone():
    from transformer_engine.common import recipe

    te, found = te_on_cpu.load(), []
    for kind in (recipe.DelayedScaling, recipe.MXFP8BlockScaling):
        for probe in (False, True):
            torch.manual_seed(0)
            with te.quantized_model_init(recipe=kind()):
                model = te.LayerNormMLP(32, 64, activation="swiglu", bias=False)
            sink = capture.MemorySink()
            with capture.attach(model, sink, **SETTINGS | {"probe": probe}):
                for seed in range(2):
                    with te.autocast(recipe=kind()):
                        loss = model(heavy(32, 32, seed=seed)).square().mean()
                    loss.backward()
            found.append([loss, *(p.grad for p in model.parameters())])
        assert_all_probed(sink)
        assert_equal(*found[-2:])


@on_stack(ranks=2)
def skipped(**config):
    sink = probed(Loop(**config))
    return skips(sink), set(scores(sink).values())


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["pipeline", "tensor"])
def test_a_model_across_ranks_says_that_it_is_not_probed(kind):
    for [message], found in skipped(**{f"{kind}_model_parallel_size": 2}):
        assert "spread over ranks" in message
        assert found == {None}


@on_stack
def test_a_setting_that_rules_the_probe_out_is_named():
    loop = Loop(num_layers=1, micro_batches=1)
    loop.config.moe_router_fusion = True
    [message] = skips(probed(loop, include=["output_layer"]))
    assert "moe_router_fusion chooses experts" in message
