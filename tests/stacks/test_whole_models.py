"""What only the whole of a Megatron model shows: patterns across stages, and copied layers."""

import os

import pytest
import torch

import numscope
from numscope import capture
from numscope.errors import InputError
from numscope.schema.naming import describe
from tests import te_on_cpu
from tests.capture.loops import LINEAR_ROLES
from tests.stacks.megatron_loop import Loop
from tests.stacks.pretrain import megatron_chunks
from tests.stacks.processes import on_stack


def refusal_of(start, *args, **options):
    try:
        with start(*args, **options):
            return ""
    except InputError as error:
        return str(error)


def use_patterns_on_stages():
    options = {"pipeline_model_parallel_size": 2, "deallocate_pipeline_outputs": True}
    loop = Loop(build=megatron_chunks, **options)
    found = {}
    for name, pattern in {"right": "decoder.layers.1.mlp.*", "wrong": "*.layers.2.mlp.*"}.items():
        found[name] = (
            refusal_of(numscope.simulate, loop.model, layers={pattern: "mxfp4"}),
            refusal_of(capture.attach, loop.model, capture.MemorySink(), include=[pattern]),
        )
    sink, include = capture.MemorySink(), ["decoder.layers.1.mlp.linear_fc2"]
    with capture.attach(loop.model, sink, include=include, exclude=["output_layer"], recipes=[]):
        loop.step()
    modules = {record.site.module for record in sink.tensors}
    return found | {"captured": (modules, sink.missed, sink.events)}


def capture_a_copied_layer(store):
    """It is built as latent attention's two down projections are."""
    from megatron.core.extensions.transformer_engine import TELinear

    config = te_on_cpu.megatron_gpt(num_layers=1, tensor_model_parallel_size=2).config
    options = {"bias": False, "skip_bias_add": False, "skip_weight_param_allocation": False}
    torch.manual_seed(0)
    options |= {"config": config, "init_method": config.init_method}
    layer = TELinear(32, 16, parallel_mode="duplicated", **options).to(te_on_cpu.DEVICE)
    x = torch.full((8, 32), 2.0, device=te_on_cpu.DEVICE, requires_grad=True)
    with capture.attach(layer, store=store, run="copied", recipes=[]):
        layer(x)[0].sum().backward()


@on_stack(ranks=2)
def run_on_ranks(store):
    found = use_patterns_on_stages()
    capture_a_copied_layer(store)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return os.fspath(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def stages(folder):
    if te_on_cpu.IS_REAL and torch.cuda.device_count() < 2:
        pytest.skip("It needs two GPUs.")
    return run_on_ranks(folder)


def test_a_pattern_may_match_on_one_stage_alone(stages):
    assert [stage["right"] for stage in stages] == [("", "")] * 2
    assert stages[0]["captured"] == (set(), [], [])
    assert stages[1]["captured"] == ({"decoder.layers.1.mlp.linear_fc2"}, [], [])


def test_a_pattern_that_matches_on_no_stage_is_refused(stages):
    simulated, captured = map("".join, zip(*(stage["wrong"] for stage in stages), strict=True))
    assert "layers pattern '*.layers.2.mlp.*' matches no module" in simulated
    assert "include pattern '*.layers.2.mlp.*' matches no module" in captured


def test_a_layer_that_tensor_parallel_ranks_copy_counts_once(stages, folder):
    rows = numscope.open(folder).sql("SELECT role, numel, l1 FROM merged_tensors").to_pylist()
    rows = [row for row in rows if row["role"] in LINEAR_ROLES]
    assert len(rows) == len(LINEAR_ROLES)
    sums = {row["role"]: (row["numel"], row["l1"]) for row in rows}
    assert sums["input"] == (8 * 32, 2 * 8 * 32)
    assert sums["grad_output"] == (8 * 16, 8 * 16)
    assert sums["grad_weight"] == (16 * 32, 2 * 8 * 16 * 32)


def test_multi_token_prediction_is_no_part_of_layer_0():
    place = describe("mtp.layers.0.transformer_layer.mlp.experts.local_experts.3.linear_fc1")
    assert (place.layer, place.component, place.expert) == (None, "routed_expert", 3)
