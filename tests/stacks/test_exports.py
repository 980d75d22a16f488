"""Megatron and TransformerEngine train under each export as `simulate` does, or stop."""

import functools
import importlib.metadata
import itertools

import pytest
from torch import nn

from numscope import analysis
from numscope.analysis.planning.targets import TARGETS
from numscope.errors import InputError
from numscope.schema.naming import MEGATRON_DENSE_LINEARS
from tests.analysis.planning.scored import write_scores
from tests.stacks.under_exports import (
    Export,
    error_of,
    linear_without,
    megatron,
    on_two_ranks,
    transformer_layers,
)

GEMMS = ("fprop", "dgrad", "wgrad")
BLOCK, MX, E4M3, E5M2 = "Float8BlockwiseQ E4M3", "MXFP8 E4M3", "Float8 E4M3", "Float8 E5M2"
KINDS = {
    "te_block": [{BLOCK}] * 3,
    "te_mxfp8": [{MX}] * 3,
    "fp8": [{E4M3}] * 3,
    "te_current": [{E4M3}, {E4M3, E5M2}, {E4M3, E5M2}],
    "te_delayed": [{E4M3}, {E4M3, E5M2}, {E4M3, E5M2}],
}
MIXED = {
    "decoder.layers.0.self_attention.linear_qkv": "te_current",
    "decoder.layers.0.mlp.linear_fc2": "te_mxfp8",
    "decoder.layers.1.self_attention.linear_proj": "fp8",
    "decoder.layers.1.mlp.linear_fc1": "te_block",
}
EXPERTS = {"num_moe_experts": 2, "moe_router_topk": 1, "moe_router_pre_softmax": True}
ONE_EXPERT_LAYER = {"layers": {"decoder.layers.1.mlp.experts.*linear_fc1": "te_block"}}
IN_A_LAYER = {
    "layers.1.self_attention.layernorm_qkv": {"recipe": "te_block", "fprop": "none"},
    "layers.1.layernorm_mlp": "te_block",
}


def second_block(recipe):
    return {f"decoder.layers.1.{name}": recipe for name in MEGATRON_DENSE_LINEARS}


def planned(layers):
    return {
        f"{name} {gemm}": kinds
        for name, recipe in layers.items()
        for gemm, kinds in zip(GEMMS, KINDS[recipe], strict=True)
    }


def exported(store, plan, target, file):
    options = {"target": target, "python": file.endswith(".py"), "file": file}
    return Export(file, analysis.export_plan(store, plan=plan, **options))


@functools.cache
def plain(train, **config):
    return train(**config)


def assert_follows(trained, simulated, unrounded):
    """It is far closer to the simulation than rounding has moved it."""
    moved = (trained.update - unrounded.update).norm()
    assert moved > 0.01 * unrounded.update.norm()
    # A last bit of a scale can turn a rounding, and Adam makes much of small gradients.
    assert (trained.update - simulated.update).norm() < 0.1 * moved
    assert trained.losses[0] == pytest.approx(simulated.losses[0], rel=1e-6)


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    modules = [f"decoder.layers.{i}.{name}" for i in range(4) for name in MEGATRON_DENSE_LINEARS]
    return write_scores(tmp_path_factory.mktemp("gpt"), modules)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    names = [f"local_experts.{e}.linear_fc{n}" for e in range(2) for n in (1, 2)]
    modules = [f"decoder.layers.{i}.mlp.experts.{name}" for i in range(2) for name in names]
    return write_scores(tmp_path_factory.mktemp("moe"), modules)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    names = ("self_attention.layernorm_qkv", "self_attention.proj", "layernorm_mlp")
    modules = [f"layers.{i}.{name}" for i in range(2) for name in names]
    return write_scores(tmp_path_factory.mktemp("stack"), modules, module_type="LayerNormMLP")


@pytest.mark.parametrize(
    ("target", "file", "layers", "flags"),
    [
        ("megatron", "mixed.py", MIXED, True),
        ("megatron", "without_flags.py", MIXED, False),
        ("te", "block.yaml", second_block("te_block"), True),
        ("te", "mxfp8.py", second_block("te_mxfp8"), True),
        ("te", "delayed.py", second_block("te_delayed"), True),
    ],
)
def test_megatron_rounds_the_planned_gemms_and_follows_simulate(gpt, target, file, layers, flags):
    trained = megatron(exported(gpt, {"layers": layers}, target, file), flags=flags)
    assert trained.rounded == planned(layers)
    assert_follows(trained, megatron(plan={"layers": layers}), plain(megatron))


def test_megatrons_yaml_follows_simulate_or_stops(gpt):
    export = exported(gpt, {"layers": MIXED}, "megatron", "mixed.yaml")
    if int(importlib.metadata.version("megatron-core").split(".")[1]) < 20:
        assert "Field 'inherit_model_init_context' not valid" in error_of(megatron, export)
        # With the flags, which the key cannot enforce, the rest of the file works here too.
        export = export._replace(
            text=export.text.replace(", inherit_model_init_context: false", "")
        )
    trained = megatron(export)
    assert trained.rounded == planned(MIXED)
    assert_follows(trained, megatron(plan={"layers": MIXED}), plain(megatron))


@pytest.mark.parametrize(
    ("target", "file", "grouped"),
    [
        ("megatron", "a.py", True),
        ("megatron", "a.py", False),
        ("te", "a.yaml", True),
        ("te", "a.yaml", False),
    ],
)
def test_experts_are_rounded_whether_grouped_or_not(moe, target, file, grouped):
    config = EXPERTS | {"moe_grouped_gemm": grouped}
    trained = megatron(exported(moe, ONE_EXPERT_LAYER, target, file), **config)
    names = [""] if grouped else ["local_experts.0.", "local_experts.1."]
    layers = {f"decoder.layers.1.mlp.experts.{name}linear_fc1": "te_block" for name in names}
    assert trained.rounded == planned(layers)
    assert_follows(trained, megatron(plan=ONE_EXPERT_LAYER, **config), plain(megatron, **config))


@pytest.mark.parametrize(("target", "file"), [("megatron", "a.py"), ("te", "a.yaml")])
def test_each_chunk_of_a_virtual_pipeline_gets_the_plan_of_its_global_layers(gpt, target, file):
    layers = {f"decoder.layers.{i}.{MEGATRON_DENSE_LINEARS[i]}": "te_block" for i in (1, 2, 3)}
    config = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    export = exported(gpt, {"layers": layers}, target, file)
    first, second = on_two_ranks(export, num_layers=4, precision="bf16", **config)
    assert first.rounded == planned({name: "te_block" for name in layers if ".2." in name})
    assert second.rounded == planned({name: "te_block" for name in layers if ".2." not in name})


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("a.yaml", {}),
        ("a.py", {"numbers": (None, None)}),
        ("a.py", {"container": nn.Sequential}),
    ],
)
def test_a_plan_for_transformer_layer_1_hits_layer_1(stack, file, options):
    plan = {"layers": IN_A_LAYER}
    trained = transformer_layers(exported(stack, plan, "te", file), **options)
    expected = planned(dict.fromkeys(IN_A_LAYER, "te_block"))
    del expected["layers.1.self_attention.layernorm_qkv fprop"]
    assert trained.rounded == expected
    assert_follows(trained, transformer_layers(plan=plan), plain(transformer_layers))


@pytest.mark.parametrize(
    ("target", "file", "recipe", "options", "words"),
    [
        ("megatron", "a.py", "fp8", {"num_layers": 1}, "which this model lacks"),
        ("te", "a.yaml", "fp8", {"skip": "After"}, "cannot tell which layer this is"),
        ("te", "a.py", "fp8", {"flags": False}, "runs under no autocast"),
        ("te", "a.py", "te_delayed", {"fp8_amax_history_len": 1}, "--fp8-amax-history-len 1024"),
    ],
)
def test_training_that_would_differ_from_the_plan_stops(gpt, target, file, recipe, options, words):
    export = exported(gpt, {"layers": second_block(recipe)}, target, file)
    assert words in error_of(megatron, export, **options)


def test_experts_that_megatron_would_not_pad_stop_training(moe):
    export = exported(moe, ONE_EXPERT_LAYER, "megatron", "a.py")
    error = error_of(megatron, export, flags=False, **EXPERTS)
    assert "Train with --fp8-format e4m3 --fp8-recipe blockwise" in error


@pytest.mark.parametrize("options", [{"numbers": (None, None)}, {"container": nn.Sequential}])
def test_tes_yaml_stops_if_blocks_are_numbered_otherwise(stack, options):
    export = exported(stack, {"layers": IN_A_LAYER}, "te", "a.yaml")
    assert "cannot tell which layer this is" in error_of(transformer_layers, export, **options)


@pytest.mark.parametrize("recipe", ["mxfp8", "te_block", "te_current"])
def test_a_mix_of_gemms_is_exported_exactly_if_te_can_train_it(gpt, recipe):
    mixes = [*itertools.combinations(GEMMS, 1), *itertools.combinations(GEMMS, 2)]
    for off, found in zip(mixes, linear_without(TARGETS["te"].recipes[recipe], mixes), strict=True):
        plan = {"default": {"recipe": recipe, **dict.fromkeys(off, "none")}}
        if isinstance(found, str):
            with pytest.raises(InputError, match="out of a block recipe"):
                analysis.export_plan(gpt, plan=plan, target="te")
        else:
            assert analysis.export_plan(gpt, plan=plan, target="te")
            assert found == set(GEMMS) - set(off)


def test_a_plan_for_te_keeps_to_mixes_that_it_can_train(gpt):
    with pytest.raises(InputError, match="Leave out gemms"):
        analysis.plan(gpt, recipes="none,mxfp8", low_share=0.5, gemms="fprop", target="te")


def test_delayed_scaling_in_megatron_has_no_yaml(gpt):
    with pytest.raises(InputError, match=r"remembers one maximum.*\.py file"):
        analysis.export_plan(gpt, plan="te_delayed", target="te")


def test_a_blocks_experts_share_a_recipe(moe):
    with pytest.raises(InputError, match=r"fuses them as decoder\.layers\.0\.mlp\.experts\.linear"):
        analysis.export_plan(moe, plan={"layers": {"*_experts.1.*": "fp8"}}, target="megatron")


def test_megatrons_head_is_not_transformer_engines(tmp_path):
    store = write_scores(tmp_path, ["output_layer"], module_type="ColumnParallelLinear")
    with pytest.raises(InputError, match="te cannot quantize this ColumnParallelLinear"):
        analysis.export_plan(store, plan="mxfp8", target="te")
