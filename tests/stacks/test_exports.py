"""Megatron and TransformerEngine train under each export as `simulate` does, or stop."""

import importlib.metadata
import itertools

import pytest
from torch import nn

from numscope import analysis
from numscope.analysis.planning.instructions import te_source
from numscope.analysis.planning.targets import TARGETS
from numscope.errors import InputError
from numscope.formats import parse_scheme
from numscope.schema.naming import MEGATRON_DENSE_LINEARS
from tests.analysis.planning.scored import write_scores
from tests.marks import thorough
from tests.stacks.under_exports import (
    Export,
    errors_of,
    linear_without,
    megatron,
    on_two_ranks,
    three_ways,
    transformer_layers,
    with_op_fuser,
)

BEFORE_0_20 = int(importlib.metadata.version("megatron-core").split(".")[1]) < 20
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


def assert_trains_as_planned(rounded, train, export, plan, **options):
    """It rounds these GEMMs, and is far closer to the simulation than rounding has moved it."""
    trained, simulated, unrounded = three_ways(train, export, plan, **options)
    assert trained.rounded == rounded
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
        ("megatron", "mixed.py", MIXED, False),
        ("te", "delayed.py", second_block("te_delayed"), True),
        thorough("megatron", "mixed.py", MIXED, True),
        thorough("te", "block.yaml", second_block("te_block"), True),
        thorough("te", "mxfp8.py", second_block("te_mxfp8"), True),
    ],
)
def test_megatron_rounds_the_planned_gemms_and_follows_simulate(gpt, target, file, layers, flags):
    export = exported(gpt, plan := {"layers": layers}, target, file)
    assert_trains_as_planned(planned(layers), megatron, export, plan, flags=flags)


def test_megatrons_yaml_follows_simulate(gpt):
    export = exported(gpt, plan := {"layers": MIXED}, "megatron", "mixed.yaml")
    if BEFORE_0_20:
        # This key keeps the version out. With the flags, the rest of the file works in it too.
        text = export.text.replace(", inherit_model_init_context: false", "")
        export = export._replace(text=text)
    assert_trains_as_planned(planned(MIXED), megatron, export, plan)


@pytest.mark.parametrize(
    ("target", "file", "grouped"),
    [
        ("megatron", "a.py", True),
        thorough("megatron", "a.py", False),
        thorough("te", "a.yaml", True),
        thorough("te", "a.yaml", False),
    ],
)
def test_experts_are_rounded_whether_grouped_or_not(moe, target, file, grouped):
    config = EXPERTS | {"moe_grouped_gemm": grouped}
    export = exported(moe, ONE_EXPERT_LAYER, target, file)
    names = [""] if grouped else ["local_experts.0.", "local_experts.1."]
    layers = {f"decoder.layers.1.mlp.experts.{name}linear_fc1": "te_block" for name in names}
    assert_trains_as_planned(planned(layers), megatron, export, ONE_EXPERT_LAYER, **config)


@pytest.mark.parametrize(("target", "file"), [("megatron", "a.py"), thorough("te", "a.yaml")])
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
        thorough("a.py", {"numbers": (None, None)}),
        thorough("a.py", {"container": nn.Sequential}),
    ],
)
def test_a_plan_for_transformer_layer_1_hits_layer_1(stack, file, options):
    export = exported(stack, plan := {"layers": IN_A_LAYER}, "te", file)
    rounded = planned(dict.fromkeys(IN_A_LAYER, "te_block"))
    del rounded["layers.1.self_attention.layernorm_qkv fprop"]
    assert_trains_as_planned(rounded, transformer_layers, export, plan, **options)


@pytest.fixture(scope="module")
def errors(gpt, moe, stack):
    def of_gpt(target, file, recipe="fp8"):
        return megatron, exported(gpt, {"layers": second_block(recipe)}, target, file)

    experts = megatron, exported(moe, ONE_EXPERT_LAYER, "megatron", "a.py")
    layers = transformer_layers, exported(stack, {"layers": IN_A_LAYER}, "te", "a.yaml")
    cases = {
        "another model": (*of_gpt("megatron", "a.py"), {"num_layers": 1}),
        "stored in fp8": (*of_gpt("megatron", "a.py"), {"fp8_param": True}),
        "megatron's yaml": (*of_gpt("megatron", "a.yaml"), {}),
        "op fuser": (with_op_fuser, of_gpt("megatron", "a.py")[1], {}),
        "unpadded experts": (*experts, {"flags": False, **EXPERTS}),
        "no names": (*of_gpt("te", "a.yaml"), {"skip": "After"}),
        "no autocast": (*of_gpt("te", "a.py"), {"flags": False}),
        "a short history": (*of_gpt("te", "a.py", "te_delayed"), {"fp8_amax_history_len": 1}),
        "unnumbered": (*layers, {"numbers": (None, None)}),
        "sequential": (*layers, {"container": nn.Sequential}),
    }
    return errors_of(cases)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("another model", "which this model lacks"),
        ("stored in fp8", "Turn off --fp8-param-gather"),
        ("megatron's yaml", "'inherit_model_init_context' not valid" if BEFORE_0_20 else "trained"),
        ("op fuser", "turn off the op fuser"),
        ("unpadded experts", "Train with --fp8-format e4m3 --fp8-recipe blockwise"),
        ("no names", "cannot tell which layer this is"),
        ("no autocast", "runs under no autocast"),
        ("a short history", "--fp8-amax-history-len 1024 --fp8-amax-compute-algo max"),
        ("unnumbered", "cannot tell which layer this is"),
        ("sequential", "cannot tell which layer this is"),
    ],
)
def test_training_that_would_differ_from_the_plan_stops(errors, case, words):
    assert words in errors[case]


@pytest.mark.parametrize("recipe", ["te_block", "te_current", thorough("mxfp8")])
def test_a_mix_of_gemms_is_exported_exactly_if_te_can_train_it(gpt, recipe):
    mixes = [*itertools.combinations(GEMMS, 1), *itertools.combinations(GEMMS, 2)]
    source = te_source(TARGETS["te"].setting_for(parse_scheme(recipe)))
    for off, found in zip(mixes, linear_without(source, mixes), strict=True):
        plan = {"default": {"recipe": recipe, **dict.fromkeys(off, "none")}}
        if isinstance(found, str) and off == ("dgrad", "wgrad"):
            text = analysis.export_plan(gpt, plan=plan, target="te", python=True)
            assert "backward_override='high_precision'" in text
        elif isinstance(found, str):
            with pytest.raises(InputError, match="out of a block recipe"):
                analysis.export_plan(gpt, plan=plan, target="te")
        else:
            assert analysis.export_plan(gpt, plan=plan, target="te")
            assert found == set(GEMMS) - set(off)


def test_a_plan_for_te_keeps_to_mixes_that_it_can_train(gpt):
    with pytest.raises(InputError, match="Leave out gemms"):
        analysis.plan(gpt, recipes="none,mxfp8", low_share=0.5, gemms="dgrad", target="te")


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
