"""Simulation of TransformerEngine's layers and of Megatron, against the same in plain layers."""

import functools
import itertools
import zlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as functional
from torch import nn

import numscope
from numscope import capture
from numscope.errors import InputError
from tests import te_on_cpu
from tests.simulation import oracles
from tests.simulation.oracles import (
    assert_equal,
    assert_forward_is_reused,
    assert_same_but_for_order,
    dequantized_backward,
    heavy,
    results,
)
from tests.stacks.megatron_loop import Loop
from tests.stacks.plain_layers import PlainExperts, linear, rms_norm, with_plain_layers
from tests.stacks.pretrain import megatron_chunks
from tests.stacks.processes import on_stack

# Each GEMM has another recipe, so that none can stand in for another.
MIXED = {"default": {"fprop": "mxfp4", "dgrad": "fp8_e5m2", "wgrad": "nvfp4:hadamard=true"}}
EXPERTS = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_ffn_hidden_size": 64}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
SPLITS = [24, 0, 40]


class Around(nn.Module):
    """Holds modules, and calls `function` with them and its input."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(*self.parts, x)


def mlp(te, activation, function, **options):
    fused = te.LayerNormMLP(32, 32, normalization="RMSNorm", activation=activation, **options)
    fused.bias_gelu_nvfusion = False
    parts = linear(fused.fc1_weight, fused.fc1_bias), linear(fused.fc2_weight, fused.fc2_bias)
    norm = fused.layer_norm_weight
    return fused, Around(lambda a, b, x: b(function(a(rms_norm(x, norm)))), *parts)


def layer_cases(te):
    """Yield each of TransformerEngine's layers, with its twin of nn.Linear layers."""
    fused = te.Linear(32, 48)
    yield "Linear", fused, linear(fused.weight, fused.bias)
    plain = linear(fused.weight, fused.bias)
    again = Around(functools.partial(te.checkpoint, use_reentrant=False), fused)
    yield "checkpoint", again, plain
    fused = te.LayerNormLinear(32, 48, normalization="RMSNorm")
    norm, plain = fused.layer_norm_weight, linear(fused.weight, fused.bias)
    yield "LayerNormLinear", fused, Around(lambda a, x: a(rms_norm(x, norm)), plain)
    gelu = functools.partial(functional.gelu, approximate="tanh")
    yield "fused GELU", *mlp(te, "gelu", gelu)
    yield "checkpoint of its own", *mlp(te, "relu", functional.relu, checkpoint=True)
    fused, plain = mlp(te, "relu", functional.relu)
    plain.parts[1].requires_grad_(False)
    yield "frozen fc2", fused, plain
    fused = te.GroupedLinear(3, 32, 48)
    plain = PlainExperts(nn.Module())
    plain.extend(linear(*(getattr(fused, f"{x}{e}") for x in ("weight", "bias"))) for e in range(3))
    plain = Around(lambda experts, x: experts(x.flatten(0, 1), SPLITS)[0], plain)
    yield "GroupedLinear", Around(lambda a, x: a(x.flatten(0, 1), SPLITS), fused), plain
    a, b = te.ops.Linear(32, 32), te.ops.BasicLinear(32, 32)
    plain = nn.Sequential(linear(a.weight, a.bias), nn.ReLU(), linear(b.weight))
    yield "ops", te.ops.Sequential(a, te.ops.ReLU(), b), plain
    a, b = te.ops.Linear(32, 32, bias=False), te.ops.ConstantScale(0.5)
    plain = Around(lambda a, x: a(x) * 0.5 + x, linear(a.weight))
    fused = te.ops.Sequential(a, b, te.ops.AddExtraInput(in_place=True))
    yield "scaled and added", Around(lambda a, x: a(x, x.clone()), fused), plain


def simulated(model, plan, parameters, dtype=torch.float32):
    with numscope.simulate(model, plan):
        return results(model, heavy(32, 2, 32).to(dtype), parameters=parameters)


@on_stack
def test_each_layer_equals_plain_layers():
    torch.manual_seed(0)
    for name, fused, plain in layer_cases(te_on_cpu.load()):
        print(name)
        trained = [p for p in fused.parameters() if p.requires_grad]
        for parameter in trained:
            parameter.data += 0.1 * torch.randn_like(parameter)
        for plan in (MIXED, {"weights": {"*": "int4"}}):
            found = simulated(fused, plan, trained)
            assert_same_but_for_order(found, simulated(plain, plan, trained))
        unrounded = results(fused, heavy(32, 2, 32), parameters=trained)
        assert not torch.allclose(found[0], unrounded[0])
        assert_equal(simulated(fused, {"default": "mxfp4", "steps": "5-"}, trained), unrounded)


@pytest.mark.thorough
@on_stack
def test_each_op_of_a_sequence_has_its_own_rule_under_autocast():
    te = te_on_cpu.load()
    fused = te.ops.Sequential(*(te.ops.Linear(32, 32, bias=False) for _ in range(3)))
    plain = nn.Sequential(*(linear(op.weight) for op in fused))
    plan, trained = {"layers": {"0": "mxfp4", "2": {"wgrad": "mxfp6"}}}, list(fused.parameters())
    # The tests' TransformerEngine asks torch about the GPU's autocast.
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    with torch.autocast("cpu"):
        found, expected = (simulated(model, plan, trained) for model in (fused, plain))
    assert found[0].dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-6)


@pytest.mark.thorough
@on_stack
def test_experts_whose_sizes_are_on_the_device():
    te = te_on_cpu.load()
    fused = te.ops.GroupedLinear(3, 32, 48, bias=False, dtype=torch.bfloat16)
    plain, trained = PlainExperts(fused), list(fused.parameters())
    plain = Around(lambda a, x: a(x.flatten(0, 1), SPLITS)[0], plain)
    fused = Around(lambda a, x: a(x.flatten(0, 1), torch.tensor(SPLITS)), fused)
    found, expected = (simulated(x, MIXED, trained, torch.bfloat16) for x in (fused, plain))
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-6)


@on_stack
def test_a_delayed_wgrad_is_rounded():
    te, found = te_on_cpu.load(), []
    for is_delayed in (False, True):
        torch.manual_seed(0)
        layer = te.LayerNormMLP(32, 32, activation="relu", delay_wgrad_compute=is_delayed)
        with numscope.simulate(layer, "te_nvfp4"):
            layer(heavy(32, 32)).square().sum().backward()
            layer.backward_dw()
        found.append([layer.fc1_weight.grad, layer.fc2_weight.grad])
    assert_equal(*found)


@on_stack
def test_a_transformer_layer_follows_its_own_mxfp8():
    te = te_on_cpu.load()
    from transformer_engine.common.recipe import MXFP8BlockScaling

    layer = te.TransformerLayer(32, 64, 2, hidden_dropout=0, attention_dropout=0, bias=False)
    x, trained = heavy(32, 2, 32), list(layer.parameters())
    with numscope.simulate(layer, "mxfp8") as simulation:
        found = results(layer, x, parameters=trained)
    assert [(row.module, row.wgrad) for row in simulation.coverage()] == [
        (name, "mxfp8")
        for name in ("self_attention.layernorm_qkv", "self_attention.proj", "layernorm_mlp")
    ]
    with pytest.raises(InputError, match="core_attention: DotProductAttention is a fused kernel"):
        numscope.simulate(layer, "mxfp8", products="both")
    quantized = te.autocast(recipe=MXFP8BlockScaling())
    with quantized:
        assert_same_but_for_order(found, results(layer, x, parameters=trained))
    with (
        numscope.simulate(layer, layers={"*.proj": "mxfp4"}),
        quantized,
        pytest.raises(InputError, match="proj: TransformerEngine quantizes it already"),
    ):
        layer(x)


@on_stack
def test_the_dequantized_backward_equals_transformer_engines():
    te = te_on_cpu.load()
    from transformer_engine.common import recipe as recipes

    kinds = {
        "te_mxfp8": recipes.MXFP8BlockScaling,
        "te_current": recipes.Float8CurrentScaling,
        "te_block": recipes.Float8BlockScaling,
    }
    for (preset, kind), dtype in itertools.product(kinds.items(), (torch.float32, torch.bfloat16)):
        print(preset, dtype)
        torch.manual_seed(0)
        layer = te.Linear(256, 128, bias=False, params_dtype=dtype)
        x, plain = heavy(128, 256).to(dtype), linear(layer.weight)
        with te.autocast(recipe=kind(backward_override="dequantized")):
            expected = results(layer, x, parameters=[layer.weight])
        with te.autocast(recipe=kind()):
            assert not torch.allclose(results(layer, x)[1], expected[1], rtol=0.01)
        with numscope.simulate(layer, default=dequantized_backward(preset)):
            assert_equal(results(layer, x, parameters=[layer.weight]), expected)
        with numscope.simulate(plain, default=dequantized_backward(preset)):
            # torch adds a bfloat16 GEMM's terms in another order.
            torch.testing.assert_close(results(plain, x, parameters=[layer.weight]), expected)
    experts = te.GroupedLinear(3, 32, 48, bias=False)
    experts = Around(lambda a, x: a(x, SPLITS), experts)
    for model, recipe in itertools.product(
        (te.Linear(32, 48, bias=False), experts), oracles.FICKLE
    ):
        assert_forward_is_reused(model, model, heavy(64, 32), list(model.parameters()), recipe)


@on_stack
def test_userbuffers_are_refused():
    te = te_on_cpu.load()

    class Overlapped(te.Linear):
        def forward(self, x):
            return te.module.linear.general_gemm(self.weight, x, ub=object())[0]

    layer = Overlapped(32, 32)
    with numscope.simulate(layer, "mxfp8"), pytest.raises(InputError, match="--tp-comm-overlap"):
        layer(heavy(32, 32))


def gradients(loop):
    return [p.main_grad.clone() for chunk in loop.chunks for p in chunk.parameters()]


def train(loop, plan, steps=1, **keys):
    """Return each step's loss, and then the last step's gradients."""
    with numscope.simulate(loop.model, plan, **keys):
        return [torch.tensor([each.loss or 0 for each in loop.train(steps)]), *gradients(loop)]


@on_stack
def test_megatron_equals_plain_layers():
    def build_plain(**config):
        return with_plain_layers(te_on_cpu.megatron_gpt(**config))

    for config in ({}, EXPERTS):
        config = config | {
            "precision": "fp32",
            "gpt": {"share_embeddings_and_output_weights": True},
        }
        found = train(Loop(fused_wgrad=True, **config), MIXED)
        assert_same_but_for_order(found, train(Loop(build=build_plain, **config), MIXED))


@on_stack
def test_megatron_follows_its_own_mxfp8_to_the_bit():
    found = train(Loop(fused_wgrad=True), "mxfp8", 3, exclude=["output_layer"])
    assert_equal(found, train(Loop(fused_wgrad=True, fp8="e4m3", fp8_recipe="mxfp8"), "none", 3))
    assert found[0][-1] != train(Loop(fused_wgrad=True), "none", 3)[0][-1]
    # A layer that TransformerEngine leaves alone may be simulated beside those that it quantizes.
    beside = train(Loop(fp8="e4m3", fp8_recipe="mxfp8"), {"layers": {"output_layer": "mxfp8"}})
    assert_equal(beside, train(Loop(), "mxfp8"))


@on_stack
def test_megatron_follows_its_own_dequantized_backward_to_the_bit():
    from transformer_engine.common.recipe import MXFP8BlockScaling

    plan = {"default": dequantized_backward("mxfp8"), "exclude": ["output_layer"]}
    found = train(Loop(fused_wgrad=True), plan, 2)
    # Megatron leaves this choice to a variable that TransformerEngine reads as it is imported.
    own = functools.partialmethod(MXFP8BlockScaling.__init__, backward_override="dequantized")
    with mock.patch.object(MXFP8BlockScaling, "__init__", own):
        expected = train(Loop(fused_wgrad=True, fp8="e4m3", fp8_recipe="mxfp8"), "none", 2)
    assert_equal(found, expected)


@on_stack
def test_megatron_is_unchanged_on_steps_that_round_nothing():
    found = train(Loop(fused_wgrad=True, **EXPERTS), {"default": "mxfp4", "steps": "2-"}, 2)
    assert_equal(found, train(Loop(fused_wgrad=True, **EXPERTS), "none", 2))


@pytest.mark.thorough
@on_stack
def test_step_ranges_count_the_iterations_that_megatron_skips():
    loop, found = Loop("fp16", num_layers=1), []
    with numscope.simulate(loop.model, "mxfp4", steps="2-") as simulation:
        for factor in (1, 1e30, 1):
            found.append((loop.step(factor).skipped, simulation.coverage()[-1].fprop))
    assert found == [(False, "none"), (True, "none"), (False, "mxfp4")], found


@on_stack
def test_recomputation_and_capture_change_nothing():
    plan = {"default": {"fprop": "te_delayed", "dgrad": "te_nvfp4", "wgrad": "te_nvfp4"}}
    build = functools.partial(Loop, fused_wgrad=True, optimizer={"clip_grad": 0}, **EXPERTS)
    expected = train(build(), plan, 2)
    assert_equal(train(build(**RECOMPUTE), plan, 2), expected)
    loop, sink = build(), capture.MemorySink()
    options = {"strict": True, "recipes": [], "raw": True, "every": 1}
    with capture.attach(loop.model, sink, include=["*0*proj"], **options):
        assert_equal(train(loop, plan, 2), expected)
    # Capture has the rounded wgrad of each micro-batch, though only their sum is ever stored.
    own = [x.raw for x in sink.tensors if (x.site.role, x.site.step) == ("grad_weight", 1)]
    assert len(own) == 2
    weight = loop.chunks[0].decoder.layers[0].self_attention.linear_proj.weight
    total = sum(torch.tensor(bits.view("float32")) for bits in own)
    assert_same_but_for_order([total.view(32, 32)], [weight.main_grad])


@pytest.mark.thorough
@on_stack
def test_recomputation_without_outputs_is_rounded():
    """Megatron runs such a part again in a hook, and not in its checkpoint's backward pass."""
    from megatron.core.tensor_parallel.random import CheckpointWithoutOutput

    def discarding(first, second, x):
        checkpoint = CheckpointWithoutOutput()
        y = second(checkpoint.checkpoint(first, x))
        checkpoint.discard_output_and_register_recompute(y)
        return y

    te_on_cpu.start_megatron()
    layers, found = (te_on_cpu.load().Linear(32, 32), nn.Linear(32, 32)), []
    for function in (discarding, lambda first, second, x: second(first(x))):
        model, x = Around(function, *layers), heavy(32, 32).requires_grad_()
        model.zero_grad()
        with numscope.simulate(model, MIXED):
            model(x).square().sum().backward()
        found.append([x.grad, layers[0].weight.grad])
    assert_equal(*found)


@on_stack
def by_name(**config):
    """Return the loss and this rank's gradients. Blocks of 32 lie within a rank's shard."""
    from numscope.config.settings import Settings
    from numscope.tracing.layers import Layers
    from numscope.tracing.parameters import list_parameters

    def build(**config):
        built = megatron_chunks(**config)
        for parameter in list_parameters(Layers(built, Settings())).values():
            if (own := parameter.tensor).dim() > 1:
                is_split = getattr(own, "tensor_model_parallel", False)
                parts = config.get("tensor_model_parallel_size", 1) if is_split else 1
                shape, dim = list(own.shape), own.partition_dim if parts > 1 else 0
                shape[dim] *= parts
                whole = heavy(*shape, seed=zlib.crc32(parameter.name.encode())) / 30
                own.data = whole.chunk(parts, dim)[torch.distributed.get_rank() % parts].clone()
        return built

    loop = Loop("fp32", fused_wgrad=True, build=build, hidden_size=64, num_layers=4, **config)
    plan = {"default": "mxfp4", "layers": {"decoder.layers.2.mlp.*": {"dgrad": "none"}}}
    with numscope.simulate(loop.model, plan):
        loss = loop.step().loss
    parameters = list_parameters(Layers(loop.chunks, Settings())).values()
    return loss, {p.name: p.tensor.main_grad.numpy() for p in parameters if p.tensor.dim() > 1}


@on_stack(ranks=2)
def by_name_on_two_ranks(**config):
    return by_name(**config)


@pytest.fixture(scope="module")
def one_process():
    return by_name()


@pytest.mark.parametrize(
    "config",
    [
        {"tensor_model_parallel_size": 2, "sequence_parallel": True},
        {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
        pytest.param({"tensor_model_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_two_ranks_equal_one_process(config, one_process):
    (_, first), (loss, last) = by_name_on_two_ranks(**config)
    assert loss == pytest.approx(one_process[0], rel=1e-6)
    assert first.keys() | last.keys() == one_process[1].keys()
    for name, expected in one_process[1].items():
        parts = [torch.tensor(own[name]) for own in (first, last) if name in own]
        cut = [dim for dim in range(2) if parts[0].shape[dim] < expected.shape[dim]]
        whole = torch.cat(parts, *cut) if cut else parts[0]
        assert_same_but_for_order([whole], [torch.tensor(expected)])
