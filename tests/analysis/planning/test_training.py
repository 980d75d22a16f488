"""Megatron and TransformerEngine really train under each export, or stop with an error."""

import importlib.metadata
import itertools
import json

import pytest

from numscope import analysis
from numscope.errors import InputError
from tests.analysis.planning.scored import write_scores
from tests.processes import warm_python

LINEARS = [
    "self_attention.linear_qkv",
    "self_attention.linear_proj",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
]
GEMMS = ("fprop", "dgrad", "wgrad")
SECOND_BLOCK = {"layers": {"decoder.layers.1.*": "mxfp8"}}
ITS_GEMMS = sorted(f"decoder.layers.1.{name} {gemm}" for name in LINEARS for gemm in GEMMS)
ONE_PROJECTION = {"layers": {"layers.1.self_attention.proj": {"recipe": "mxfp8", "fprop": "none"}}}
TWO_GEMMS = ["layers.1.self_attention.proj dgrad", "layers.1.self_attention.proj wgrad"]


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    modules = [f"decoder.layers.{i}.{name}" for i in range(2) for name in LINEARS]
    return write_scores(tmp_path_factory.mktemp("gpt"), modules)


@pytest.fixture(scope="module")
def outcomes(gpt, tmp_path_factory):
    modules = [f"layers.{i}.self_attention.proj" for i in range(2)]
    layers = write_scores(tmp_path_factory.mktemp("layers"), modules)
    folder = tmp_path_factory.mktemp("exports")
    for file, store, plan, target in (
        ("megatron.yaml", gpt, SECOND_BLOCK, "megatron"),
        ("megatron_plan.py", gpt, SECOND_BLOCK, "megatron"),
        ("te.yaml", gpt, SECOND_BLOCK, "te"),
        ("te.py", gpt, SECOND_BLOCK, "te"),
        ("delayed.py", gpt, {"layers": {"decoder.layers.1.*": "te_delayed"}}, "te"),
        ("layers.yaml", layers, ONE_PROJECTION, "te"),
        ("layers.py", layers, ONE_PROJECTION, "te"),
    ):
        text = analysis.export_plan(store, plan=plan, target=target, python=file.endswith(".py"))
        (folder / file).write_text(text)
    warm_python("-m", "tests.analysis.planning.under_exports", cwd=folder, CUDA_VISIBLE_DEVICES="")
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("export", ["megatron's module", "te's module"])
def test_each_step_multiplies_by_that_steps_weights(outcomes, export):
    assert outcomes["losses by hand"][-1] < outcomes["losses by hand"][0]
    assert outcomes[f"losses of {export}"] == pytest.approx(outcomes["losses by hand"], rel=1e-6)


def test_megatrons_yaml_trains_correctly_or_stops(outcomes):
    found = outcomes["losses of megatron's yaml"]
    if int(importlib.metadata.version("megatron-core").split(".")[1]) < 20:
        assert "Field 'inherit_model_init_context' not valid" in found
    else:
        assert found == pytest.approx(outcomes["losses by hand"], rel=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        "megatron's module",
        "megatron's module in an fp8 run",
        "te's yaml",
        "te's module",
        "delayed as scored",
    ],
)
def test_exactly_the_planned_gemms_are_quantized(outcomes, case):
    assert outcomes[case] == ITS_GEMMS


def test_a_pipeline_stage_gets_the_plan_of_its_global_layers(outcomes):
    local = [gemm.replace("layers.1", "layers.0") for gemm in ITS_GEMMS]
    assert outcomes["megatron's module on a stage"] == local


@pytest.mark.parametrize(
    "case",
    ["layers.yaml numbered", "layers.py numbered", "layers.py unnumbered", "layers.py sequential"],
)
def test_a_plan_for_transformer_layer_1_hits_layer_1(outcomes, case):
    assert outcomes[case] == TWO_GEMMS


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("megatron's module on another model", "which this model lacks"),
        ("te's yaml without names", "cannot tell which layer this is"),
        ("layers.yaml unnumbered", "cannot tell which layer this is"),
        ("layers.yaml sequential", "cannot tell which layer this is"),
        ("te's module without autocast", "runs under no autocast"),
        ("delayed by default", "--fp8-amax-history-len 1024 --fp8-amax-compute-algo max"),
    ],
)
def test_training_that_would_differ_from_the_plan_stops(outcomes, case, words):
    assert words in outcomes[case]


@pytest.mark.parametrize("recipe", ["mxfp8", "te_current"])
def test_a_mix_of_gemms_is_exported_exactly_if_te_can_train_it(outcomes, gpt, recipe):
    for off in [*itertools.combinations(GEMMS, 1), *itertools.combinations(GEMMS, 2)]:
        plan = {"default": {"recipe": recipe, **dict.fromkeys(off, "none")}}
        found = outcomes[f"{recipe} without {' '.join(off)}"]
        if isinstance(found, str):
            with pytest.raises(InputError, match="out of a block recipe"):
                analysis.export_plan(gpt, plan=plan, target="te")
        else:
            assert analysis.export_plan(gpt, plan=plan, target="te")
            assert {gemm.strip() for gemm in found} == set(GEMMS) - set(off)


def test_a_plan_for_te_keeps_to_mixes_that_it_can_train(gpt):
    with pytest.raises(InputError, match="Leave out gemms"):
        analysis.plan(gpt, recipes="none,mxfp8", low_share=0.5, gemms="fprop", target="te")


def test_delayed_scaling_in_megatron_has_no_yaml(gpt):
    with pytest.raises(InputError, match=r"remembers one maximum.*\.py file"):
        analysis.export_plan(gpt, plan="te_delayed", target="te")


def test_megatrons_head_is_not_transformer_engines(tmp_path):
    store = write_scores(tmp_path, ["output_layer"], module_type="ColumnParallelLinear")
    with pytest.raises(InputError, match="te cannot quantize this ColumnParallelLinear"):
        analysis.export_plan(store, plan="mxfp8", target="te")
