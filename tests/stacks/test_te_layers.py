"""TransformerEngine's modules give the records and scores of the same weights in plain layers."""

import contextlib
import functools
import os
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as functional
from torch import nn
from torch.utils.checkpoint import checkpoint

import numscope
from numscope import capture
from tests import te_on_cpu
from tests.capture.loops import LINEAR_ROLES, bits, captured, find, value, values_of
from tests.stacks.processes import on_stack
from tests.te_on_cpu import DEVICE

WIDTH, HIDDEN, SPLITS = 32, 64, [32, 0, 64]
SETTINGS = {"raw": True, "recipes": ["fp8"]}
CASES, SKIPPED = {}, "This GPU lacks the recipe."
gelu = functools.partial(functional.gelu, approximate="tanh")


def case(*variants):
    """Register a function of `te` to run in the child, once for each set of options."""

    def register(function):
        for options in variants or [{}]:
            label = ",".join(f"{key}={option}" for key, option in options.items())
            CASES[f"{function.__name__}[{label}]"] = functools.partial(function, **options)

    return register


@on_stack
def run_cases():
    """One process runs them all, so that kernels load once. Returns each one's failure."""
    te, failures = te_on_cpu.load(), {}
    for name, function in CASES.items():
        torch.manual_seed(0)
        try:
            with mock.patch.dict(os.environ), warnings.catch_warnings(action="ignore"):
                function(te)
        except pytest.skip.Exception:
            failures[name] = SKIPPED
        except Exception:
            failures[name] = traceback.format_exc(-6)
    return failures


def swiglu(x):
    return functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def batch(seed, dtype=torch.float32, shape=(32, 3, WIDTH)):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, dtype).requires_grad_()


def randomized(module):
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter:
            nn.init.normal_(parameter, std=0.3)
    return module


def norm_of(module):
    weight = module.layer_norm_weight.detach() + module.zero_centered_gamma
    if module.normalization == "RMSNorm":
        return lambda x: functional.rms_norm(x, [WIDTH], weight, module.eps)
    bias = module.layer_norm_bias.detach()
    return lambda x: functional.layer_norm(x, [WIDTH], weight, bias, module.eps)


def plain(weight, bias=None):
    has_bias = bias is not None and bool(bias.numel())
    layer = nn.Linear(*weight.shape[::-1], has_bias, DEVICE, weight.dtype)
    layer.weight.data.copy_(weight.detach())
    layer.weight.requires_grad = weight.requires_grad
    if has_bias:
        layer.bias.data.copy_(bias.detach())
    return layer


class Twin(nn.Module):
    """Plain layers by name, and a function of them and the input."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def two_passes(model, call, dtype=torch.float32, after=lambda: None):
    """Returns the bits of every result."""
    # With an optimizer, both passes belong to one step.
    results, optimizer = [], torch.optim.SGD(model.parameters())
    optimizer.zero_grad()
    for parameter in model.parameters():
        if hasattr(parameter, "main_grad"):
            parameter.main_grad.zero_()
    for seed in range(2):
        y = call(x := batch(seed, dtype))
        y.backward(batch(seed + 7, y.dtype, y.shape).detach())
        after()
        results += [y, x.grad]
    results += [getattr(p, "main_grad", p.grad) for p in model.parameters()]
    return [bits(result).clone() for result in results if type(result) is torch.Tensor]


def capture_identically(model, call=None, **options):
    expected = two_passes(model, call or model, **options)
    with captured(model, **SETTINGS) as sink:
        found = two_passes(model, call or model, **options)
    assert len(found) == len(expected)
    assert all(map(torch.equal, found, expected)), "capture changed a result"
    assert sink.missed == [], sink.missed
    return sink


def assert_like_twin(model, twin, places, call=None, **options):
    """`places` gives the module, weight and expert that each layer of the twin stands for."""
    sink = capture_identically(model, call, **options)
    dtype = options.get("dtype", torch.float32)
    with captured(twin, **SETTINGS) as wanted:
        two_passes(twin, twin, dtype)
    tolerance = 2e-3 if dtype is torch.float32 else 5e-2
    for name, (module, weight, expert) in places.items():
        full_name = f"{module}.{weight}".lstrip(".")
        for role in LINEAR_ROLES:
            found = find(sink, module, role, expert=expert)
            found = [record for record in found if record.site.name in (None, full_name)]
            expected = find(wanted, name, role)
            assert len(found) == len(expected), (name, role, len(found))
            assert expected or (
                role == "grad_weight" and not getattr(twin, name).weight.requires_grad
            )
            for ours, theirs in zip(found, expected, strict=True):
                assert ours.site.tokens == theirs.site.tokens, (name, role)
                if theirs.summary.numel:
                    assert_close(values_of(ours), values_of(theirs), tolerance / 20, (name, role))
        scores = [
            {(row.micro_batch, row.gemm): row.score for row in rows}
            for rows in (
                (row for row in sink.sensitivity if (row.name, row.expert) == (full_name, expert)),
                (row for row in wanted.sensitivity if row.module == name),
            )
        ]
        assert scores[1] or not expected[0].site.tokens, name
        assert scores[0] == pytest.approx(scores[1], rel=tolerance), (name, scores)
    assert all(weight.captured for weight in sink.capture.coverage()), sink.capture.coverage()
    return sink


def assert_close(found, expected, tolerance, what):
    assert found.numel() == expected.numel(), (what, found.shape, expected.shape)
    error = (found.flatten().float() - expected.flatten().float()).norm()
    assert error <= tolerance * expected.float().norm(), (what, error)


def with_main_grads(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and "bias" not in name:
            parameter.main_grad = torch.zeros(parameter.shape, device=DEVICE)
    return model


FUSED, DELAYED = {"fuse_wgrad_accumulation": True}, {"delay_wgrad_compute": True}
ONE = {"only": ("", "weight", None)}


def build(kind, *sizes, **options):
    """Returns the module, and the options of `two_passes` that it needs."""
    model = randomized(kind(*sizes, **options))
    if options.get("fuse_wgrad_accumulation"):
        with_main_grads(model)
    return model, {"after": model.backward_dw} if options.get("delay_wgrad_compute") else {}


@case({}, FUSED, DELAYED, FUSED | DELAYED, {"parameters_split": ("query", "key")})
def linear(te, **options):
    model, needs = build(te.Linear, WIDTH, HIDDEN, **options)
    parts = [[getattr(model, n) for n in names] for names in (model.weight_names, model.bias_names)]
    twin = Twin(lambda self, x: self.only(x), only=plain(*map(torch.cat, parts)))
    sink = assert_like_twin(model, twin, ONE, **needs)
    assert [weight.name for weight in sink.capture.coverage()] == model.weight_names


@case({"zero_centered_gamma": True}, {"normalization": "RMSNorm", **FUSED})
def norm_and_linear(te, **options):
    model, needs = build(te.LayerNormLinear, WIDTH, HIDDEN, **options)
    norm = norm_of(model)
    twin = Twin(lambda self, x: self.only(norm(x)), only=plain(model.weight, model.bias))
    assert_like_twin(model, twin, ONE, **needs)


def mlp_twin(model):
    norm, activation = norm_of(model), {"gelu": gelu, "swiglu": swiglu}[model.activation]
    return Twin(
        lambda self, x: self.fc2(activation(self.fc1(norm(x)))),
        fc1=plain(model.fc1_weight, model.fc1_bias),
        fc2=plain(model.fc2_weight, model.fc2_bias),
    )


TWO = {name: ("", f"{name}_weight", None) for name in ("fc1", "fc2")}


@case(
    {"activation": "swiglu", **FUSED, **DELAYED},
    {"activation": "swiglu", "checkpoint": True},
    {"gelu_in_gemm": False},
    {"gelu_in_gemm": True},
    {"activation": "swiglu", "frozen": "fc2_weight"},
)
def mlp(te, gelu_in_gemm=False, frozen=None, **options):
    os.environ["NVTE_BIAS_GELU_NVFUSION"] = str(int(not gelu_in_gemm))
    # With GELU its two weights have one shape, so only their order tells them apart.
    model, needs = build(te.LayerNormMLP, WIDTH, WIDTH, **options)
    if frozen:
        getattr(model, frozen).requires_grad = False
    assert_like_twin(model, mlp_twin(model), TWO, **needs)


@case({"by": "te"}, {"by": "reentrant"}, {"by": "torch"})
def recomputed(te, by):
    model, _ = build(te.LayerNormMLP, WIDTH, HIDDEN, activation="swiglu")
    run = {"te": te.checkpoint}.get(by) or functools.partial(
        checkpoint, use_reentrant=by != "torch"
    )
    outer = Twin(lambda self, x: run(self.mlp, x), mlp=model)
    places = {name: ("mlp", weight, None) for name, (_, weight, _) in TWO.items()}
    assert_like_twin(outer, mlp_twin(model), places)


@contextlib.contextmanager
def sizes_on_the_device():
    """Choose the GEMM that reads the experts' sizes on the device. A GPU needs cuBLAS 13.4."""
    os.environ["NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM"] = "1"
    extension = sys.modules["transformer_engine_torch"]
    version = extension.get_cublasLt_version if te_on_cpu.IS_REAL else lambda: 130500
    with mock.patch.object(extension, "get_cublasLt_version", version):
        yield


def experts_twin(weights):
    def forward(self, x):
        parts = x.flatten(0, -2).split(SPLITS)
        return torch.cat(
            [expert(part) for expert, part in zip(self.children(), parts, strict=True)]
        )

    return Twin(forward, **{f"e{i}": plain(weight) for i, weight in enumerate(weights)})


@case(
    {},
    FUSED | DELAYED,
    {"single_grouped_weight": True, **FUSED},
    {"on_device": True, **FUSED},
)
def grouped(te, on_device=False, **options):
    os.environ["NVTE_GROUPED_LINEAR_SINGLE_PARAM"] = "1"
    dtype = torch.bfloat16 if on_device else torch.float32
    options |= {"bias": False, "params_dtype": dtype}
    model, needs = build(te.GroupedLinear, 3, WIDTH, HIDDEN, **options)
    single, splits = options.get("single_grouped_weight"), torch.tensor(SPLITS, device=DEVICE)
    names = ["weight" if single else f"weight{i}" for i in range(3)]
    weights = model.weight.quantized_tensors if single else list(model.parameters())
    for i, weight in enumerate(weights if single else ()):
        weight.requires_grad_().main_grad = model.weight.main_grad[i]
    places = {f"e{i}": ("", name, i) for i, name in enumerate(names)}

    def call(x):
        return model(m_splits=splits, inp=x.flatten(0, -2))

    with sizes_on_the_device() if on_device else contextlib.nullcontext():
        assert_like_twin(model, experts_twin(weights), places, call, dtype=dtype, **needs)


@case({"on_device": False}, {"on_device": True})
def capture_reads_the_sizes_once_at_most(te, on_device):
    model = te.GroupedLinear(3, WIDTH, HIDDEN, bias=False, params_dtype=torch.bfloat16)
    splits, x, reads = torch.tensor(SPLITS, device=DEVICE), batch(0, torch.bfloat16), []

    def is_ours(module):
        # The mode passes on the library's own calls.
        return module.startswith("numscope") and not module.endswith(".mode")

    def counting(method):
        def read(tensor):
            if tensor.dtype is torch.int64 and is_ours(sys._getframe(1).f_globals["__name__"]):
                reads.append(tensor)
            return method(tensor)

        return read

    names = ("tolist", "item", "__int__")
    with (
        sizes_on_the_device() if on_device else contextlib.nullcontext(),
        mock.patch.multiple(torch.Tensor, **{n: counting(getattr(torch.Tensor, n)) for n in names}),
        captured(model, recipes=[]) as sink,
    ):
        model(x.flatten(0, -2), splits).sum().backward()
    assert [record.site.tokens for record in find(sink, "", "grad_input")] == SPLITS
    assert len(reads) <= on_device, reads


def ops_mlp(te, **options):
    ops = te.ops
    first, second = (
        ops.Linear(WIDTH, 2 * WIDTH, **options),
        ops.BasicLinear(WIDTH, WIDTH, **options),
    )
    return randomized(ops.Sequential(ops.RMSNorm(WIDTH), first, ops.SwiGLU(), second))


@case({}, {"accumulate_into_main_grad": True})
def sequence_of_ops(te, **options):
    model = ops_mlp(te, **options)
    if options:
        with_main_grads(model)
    gamma = model[0].weight.detach()
    twin = Twin(
        lambda self, x: self.b(swiglu(self.a(functional.rms_norm(x, [WIDTH], gamma, 1e-5)))),
        a=plain(model[1].weight, model[1].bias),
        b=plain(model[3].weight),
    )
    assert_like_twin(model, twin, {"a": ("1", "weight", None), "b": ("3", "weight", None)})


@case()
def ops_with_a_module_between_them(te):
    first, last = (te.ops.Linear(WIDTH, WIDTH) for _ in range(2))
    model = randomized(te.ops.Sequential(first, te.Linear(WIDTH, WIDTH), last))
    layers = {name: plain(m.weight, m.bias) for name, m in zip("abc", model, strict=True)}
    twin = Twin(lambda self, x: self.c(self.b(self.a(x))), **layers)
    assert_like_twin(model, twin, {name: (str(i), "weight", None) for i, name in enumerate("abc")})


@case()
def lone_op(te):
    model = randomized(te.ops.Linear(WIDTH, HIDDEN))
    twin = Twin(lambda self, x: self.only(x), only=plain(model.weight, model.bias))
    assert_like_twin(model, twin, ONE)


@case({}, {"single_grouped_weight": True}, {"single_grouped_weight": True, "on_device": True})
def grouped_op(te, on_device=False, **options):
    os.environ["NVTE_GROUPED_LINEAR_SINGLE_PARAM"] = "1"
    dtype = torch.bfloat16 if on_device else torch.float32
    model = te.ops.GroupedLinear(3, WIDTH, HIDDEN, bias=False, dtype=dtype, **options)
    places = {f"e{i}": ("", "weight" if options else f"weight{i}", i) for i in range(3)}
    splits = torch.tensor(SPLITS, device=DEVICE)
    weights = model.weight.quantized_tensors if options else model.parameters()
    twin = experts_twin([weight.detach().requires_grad_() for weight in weights])
    with sizes_on_the_device() if on_device else contextlib.nullcontext():
        assert_like_twin(
            model, twin, places, lambda x: model(x.flatten(0, -2), splits), dtype=dtype
        )


@case()
def one_weight_for_all_experts_is_one_parameter(te):
    os.environ["NVTE_GROUPED_LINEAR_SINGLE_PARAM"] = "1"
    model = te.GroupedLinear(3, WIDTH, HIDDEN, bias=False, single_grouped_weight=True)
    expected = torch.stack(model.weight.quantized_tensors).cpu()
    with captured(model, watch=True, **SETTINGS) as sink:
        model(batch(0).flatten(0, -2), torch.tensor(SPLITS)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert torch.equal(value(sink, "", "param"), expected)
    assert sink.missed == [], sink.missed


def transformer_layer(te, **options):
    return te.TransformerLayer(WIDTH, HIDDEN, 4, hidden_dropout=0, attention_dropout=0, **options)


@case()
def every_weight_of_a_transformer_layer(te):
    model = transformer_layer(te)
    sink = capture_identically(model)
    matrices = {name for name, parameter in model.named_parameters() if parameter.dim() > 1}
    assert {weight.name for weight in sink.capture.coverage() if weight.captured} == matrices
    gemms = {"self_attention.layernorm_qkv.weight", "self_attention.proj.weight"}
    gemms |= {"layernorm_mlp.fc1_weight", "layernorm_mlp.fc2_weight"}
    assert {(row.name, row.gemm) for row in sink.sensitivity} == {
        (name, gemm) for name in gemms for gemm in ("fprop", "dgrad", "wgrad")
    }
    of_linears = [r.site for r in sink.tensors if r.site.tokens and r.site.micro_batch == 0]
    assert sorted(site.role for site in of_linears) == sorted(4 * LINEAR_ROLES)


@case()
def a_layer_that_is_left_out_has_no_records(te):
    model = ops_mlp(te)
    with captured(model, exclude=["1"], **SETTINGS) as sink:
        two_passes(model, model)
    assert {record.site.module for record in sink.tensors if record.site.direction} == {"3"}
    covered = {weight.name: weight.captured for weight in sink.capture.coverage()}
    assert covered == {"1.weight": False, "3.weight": True}


@case()
def the_library_is_left_as_it_was(te):
    def members():
        names = [name for name in sys.modules if name.startswith("transformer_engine")]
        owners = [*(sys.modules[name] for name in names), te.Quantizer]
        return {(id(o), k): v for o in owners for k, v in vars(o).items() if callable(v)}

    model = te.Linear(WIDTH, WIDTH)
    two_passes(model, model)
    before = members()
    with captured(model, recipes=[]):
        two_passes(model, model)
        assert members() != before
    assert members() == before


def recipe_named(name):
    from transformer_engine.common import recipe

    return getattr(recipe, name)()


def require(te, recipe):
    checks = {
        "MXFP8BlockScaling": te.is_mxfp8_available,
        "Float8BlockScaling": te.is_fp8_block_scaling_available,
    }
    if not checks.get(recipe, te.is_fp8_available)():
        pytest.skip(SKIPPED)


RECIPES = ("DelayedScaling", "Float8CurrentScaling", "MXFP8BlockScaling", "Float8BlockScaling")


@case(*({"recipe": name} for name in RECIPES))
def operands_are_recorded_before_rounding(te, recipe):
    require(te, recipe)
    bits_of = []
    for attached in (False, True):
        # Delayed scaling's state moves on with each pass, so each run has a model of its own.
        torch.manual_seed(0)
        model, _ = build(te.LayerNormMLP, WIDTH, HIDDEN, **FUSED)
        settings = recipe_named(recipe)

        def call(x, model=model, settings=settings):
            with te.autocast(recipe=settings):
                return model(x)

        with captured(model, **SETTINGS) if attached else contextlib.nullcontext() as sink:
            bits_of.append(two_passes(model, call))
    assert all(map(torch.equal, *bits_of)), "capture changed a result"
    assert sink.missed == [], sink.missed

    def seen(weight, role, micro_batch=1):
        return value(sink, "", role, name=f"{weight}_weight", micro_batch=micro_batch).to(DEVICE)

    before = seen("fc1", "output").requires_grad_()
    (after := gelu(before)).backward(seen("fc2", "grad_input"))
    expected = {
        ("fc1", "input"): norm_of(model)(batch(1)),
        ("fc1", "weight"): model.fc1_weight,
        ("fc1", "grad_output"): before.grad,
        ("fc2", "input"): after,
        ("fc2", "grad_output"): batch(8),
        # Of this micro-batch alone, from the rounded operands.
        ("fc2", "grad_weight"): model.fc2_weight.main_grad - seen("fc2", "grad_weight", 0),
    }
    for place, tensor in expected.items():
        assert_close(seen(*place), tensor, 1e-5, place)
    assert len(sink.sensitivity) == 2 * 2 * 3


@case({"kind": "ops"}, {"kind": "grouped"})
def other_modules_are_recorded_before_rounding(te, kind):
    splits, settings = torch.tensor(SPLITS, device=DEVICE), recipe_named("Float8CurrentScaling")
    model = ops_mlp(te) if kind == "ops" else te.GroupedLinear(3, WIDTH, WIDTH)

    def call(x):
        with te.autocast(recipe=settings):
            return model(x) if kind == "ops" else model(x.flatten(0, -2), splits)

    sink = capture_identically(model, call)

    def seen(module, role):
        records = find(sink, module, role, micro_batch=0)
        return torch.cat([values_of(r) for r in records if r.summary.numel]).to(DEVICE)

    last, x = ("3", swiglu(seen("1", "output"))) if kind == "ops" else ("", batch(0))
    assert_close(seen(last, "input"), x, 1e-5, "input")
    assert_close(seen(last, "grad_output"), batch(7), 0, "grad_output")


@case(*({"recipe": name} for name in RECIPES))
def quantized_parameters(te, recipe):
    require(te, recipe)
    settings, gradients = recipe_named(recipe), []
    for attached in (False, True):
        torch.manual_seed(0)
        with te.quantized_model_init(recipe=settings):
            model = te.LayerNormMLP(WIDTH, HIDDEN, activation="swiglu")
        capturing = captured(model, watch=True, **SETTINGS)
        with capturing if attached else contextlib.nullcontext() as sink:
            with te.autocast(recipe=settings):
                y = model(x := batch(0))
            y.square().sum().backward()
            if attached:
                sink.capture.step()
        gradients.append(x.grad)
    assert torch.equal(*gradients), "capture changed a result"
    assert sink.missed == [], sink.missed
    for name in ("fc1_weight", "fc2_weight"):
        weight = getattr(model, name)
        assert torch.equal(value(sink, "", "weight", name=name), weight.dequantize().cpu())
        assert torch.equal(value(sink, "", "grad_weight", name=name), weight.grad.cpu())
        assert all(find(sink, "", role, name=name) for role in LINEAR_ROLES)
        assert len([row for row in sink.sensitivity if row.name == name]) == 3
    assert [weight.captured for weight in sink.capture.coverage()] == [True, True]


@case()
def a_recipe_of_ones_own_in_nvfp4(te):
    from transformer_engine.common.recipe import CustomRecipe
    from transformer_engine.pytorch.custom_recipes import quantization_ref_nvfp4 as reference

    settings = CustomRecipe(qfactory=reference.nvfp4_ref_rht_2d_quantizer_factory)
    model, _ = build(te.LayerNormLinear, WIDTH, HIDDEN, bias=False, params_dtype=torch.bfloat16)
    with captured(model, **SETTINGS) as sink:
        with te.autocast(recipe=settings):
            y = model(x := batch(0, torch.bfloat16))
        y.backward(gradient := batch(1, y.dtype, y.shape).detach())
    assert_close(value(sink, "", "input"), norm_of(model)(x).cpu(), 0.01, "input")
    assert torch.equal(value(sink, "", "weight"), model.weight.cpu())
    assert torch.equal(value(sink, "", "grad_output"), gradient.cpu())
    assert len(sink.sensitivity) == 3


@case()
def under_the_librarys_debug_tools(te):
    from nvdlfw_inspect import api
    from transformer_engine.debug import features
    from transformer_engine.debug.pytorch.debug_state import TEDebugState

    feature = {"DisableQuantizationGEMM": {"enabled": True, "gemms": ["dgrad"]}}
    section = {"enabled": True, "layers": {"layer_types": ["all"]}, "transformer_engine": feature}
    TEDebugState._reset()
    api.initialize({"off": section}, feature_dirs=list(features.__path__))
    try:
        model, _ = build(te.LayerNormLinear, WIDTH, HIDDEN, **FUSED)

        def call(x):
            with te.autocast(recipe=recipe_named("Float8CurrentScaling")):
                return model(x)

        sink = capture_identically(model, call)
    finally:
        api.end_debug()
        TEDebugState._reset()
    x = value(sink, "", "input", micro_batch=0)
    assert_close(x, norm_of(model)(batch(0)).cpu(), 1e-5, "input")
    terms = map(values_of, find(sink, "", "grad_weight"))
    assert_close(sum(terms), model.weight.main_grad.cpu(), 1e-6, "grad_weight")


@case()
def an_input_that_arrives_rounded_is_missed(te):
    model = Twin(
        lambda self, x: self.b(self.a(x, fp8_output=True)),
        a=te.Linear(WIDTH, WIDTH),
        b=te.Linear(WIDTH, WIDTH),
    )
    with capture.attach(model, sink := capture.MemorySink(), strict=True, **SETTINGS) as session:
        with te.autocast(recipe=recipe_named("DelayedScaling")):
            y = model(batch(0))
        y.sum().backward()
    assert [(miss.module, miss.role) for miss in sink.missed] == [("b", "input")]
    assert {row.module for row in sink.sensitivity} == {"a"}
    assert [weight.captured for weight in session.coverage()] == [True, False]


@case()
def capture_does_not_change_a_simulation(te):
    model, _ = build(te.LayerNormMLP, WIDTH, WIDTH, activation="swiglu", **FUSED)
    with numscope.simulate(model, "te_current"):
        expected = two_passes(model, model)
        with capture.attach(model, sink := capture.MemorySink(), strict=True, **SETTINGS):
            found = two_passes(model, model)
    assert all(map(torch.equal, found, expected))
    terms = map(values_of, find(sink, "", "grad_weight", name="fc1_weight"))
    assert_close(sum(terms), model.fc1_weight.main_grad.cpu(), 1e-6, "the rounded wgrad")


def attention_inputs(dtype, shape=(32, 2, 4, 16)):
    return [batch(seed, dtype, shape) for seed in range(3)]


def assert_attention_once(sink, inputs, output, heads_first):
    """Compare by sorted values, as back ends lay their heads out in their own ways."""
    assert sink.missed == [], sink.missed
    expected = dict(zip(("query", "key", "value"), inputs, strict=True)) | {"output": output}
    expected |= {"grad_query": inputs[0].grad, "grad_value": inputs[2].grad}
    assert {record.site.module for record in sink.tensors} == {""}
    for role, tensor in expected.items():
        found = value(sink, "", role)
        assert torch.equal(found.flatten().sort()[0], tensor.flatten().sort()[0].cpu()), role
        assert found.shape[-2:] == heads_first, (role, found.shape)


@case({"dtype": torch.float32}, {"dtype": torch.bfloat16}, {"return_max_logit": True})
def attention(te, dtype=torch.bfloat16, **options):
    """In float32 its softmax is torch's. In bfloat16 it is a kernel, which hides it."""
    model, inputs = te.DotProductAttention(4, 16, **options), attention_inputs(dtype)
    with captured(model, **SETTINGS) as sink:
        result = model(value_layer=inputs[2], key_layer=inputs[1], query_layer=inputs[0])
        (y := result[0] if options else result).square().sum().backward()
    assert_attention_once(sink, inputs, y, (32, 16))
    assert te_on_cpu.IS_REAL or bool(find(sink, "", "probs")) == (dtype is torch.float32)


@pytest.fixture(scope="module")
def failures():
    return run_cases()


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    if te_on_cpu.IS_REAL and failures.get(name) == SKIPPED:
        pytest.skip(SKIPPED)
    assert name not in failures, failures[name]
