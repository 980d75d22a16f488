"""Runs under TransformerEngine's autocast, against the tensors that its GEMMs really get."""

import functools
import re
import types

import pytest
import torch

import numscope
from numscope import analysis, capture
from numscope.analysis.precision.real_scales import formats
from numscope.capture.real_scales.te import read_rounding
from numscope.formats import PRESETS, Gemm, parse_recipe
from numscope.formats.roles import role_named
from numscope.kernels.delayed import GivenScale
from tests import command_line, te_extension, te_on_cpu
from tests.capture.loops import bits, captured, value
from tests.stacks.megatron_loop import Loop
from tests.stacks.processes import on_stack

JUMP, JUMP_STEP, STEPS = 6.0, 3, 5
THOROUGH = pytest.mark.thorough
MEGATRON_DEFAULTS = {"amax_history_len": 1, "amax_compute_algo": "most_recent"}


def te_recipe(name, **options):
    from transformer_engine.common import recipe

    return getattr(recipe, name)(**options)


def build(width=32):
    te = te_on_cpu.load()
    torch.manual_seed(0)
    layers = [te.Linear(width, width, bias=False, params_dtype=torch.bfloat16) for _ in range(2)]
    return torch.nn.Sequential(*layers)


def train(model, recipe, jump=JUMP, steps=STEPS, refresh=True, recompute=False, lr=0.0):
    """Two micro-batches a step, with cached weights. One batch is `jump` times the others."""
    te, optimizer = te_on_cpu.load(), torch.optim.SGD(model.parameters(), lr)
    width = model[0].in_features
    x = torch.randn(2 * width, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    for step in range(steps):
        for micro_batch in range(2):
            y = (x * (jump if (step, micro_batch) == (JUMP_STEP, 0) else 1)).requires_grad_()
            is_first = micro_batch == 0 and (refresh or step == 0)
            with te.autocast(recipe=recipe):
                for layer in model:
                    run = functools.partial(te.checkpoint, layer) if recompute else layer
                    y = run(y, is_first_microbatch=is_first)
            y.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [bits(parameter) for parameter in model.parameters()]


@on_stack
def rows_and_operands(name, options, width, recompute):
    """Each row, with its operand before rounding and as the GEMM read it."""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    run = functools.partial(train, recompute=recompute, lr=1.0)
    plain = run(build(width), te_recipe(name, **options))
    FP8GlobalStateManager.reset()
    gemm, read = te_extension.generic_gemm, []

    def spy(a, transpose_a, b, transpose_b, *rest, **more):
        from transformer_engine.pytorch.distributed import in_fp8_activation_recompute_phase

        if not in_fp8_activation_recompute_phase():
            kind = "fprop" if transpose_a else "wgrad" if transpose_b else "dgrad"
            roles = {"fprop": ("weight", "input"), "dgrad": ("weight", "grad_output")}
            pairs = (a, not transpose_a), (b, transpose_b)
            for role, (x, down) in zip(
                roles.get(kind, ("input", "grad_output")), pairs, strict=True
            ):
                scale = x._scale_inv.item() if hasattr(x, "_scale_inv") else None
                read.append(((kind, role), held_values(x, down), scale))
        return gemm(a, transpose_a, b, transpose_b, *rest, **more)

    te_extension.generic_gemm = spy
    model = build(width)
    # A history of one step does clip, and `stale_scale` would rightly say so.
    quiet = {"diagnoses": False}
    with captured(model, recipes=[], raw=True, sensitivity=False, alerts=quiet) as sink:
        watched = run(model, te_recipe(name, **options))
    assert all(map(torch.equal, plain, watched)), "Capture changed training."
    assert len(read) == len(sink.real_scales) == STEPS * 2 * 2 * 6, len(sink.real_scales)
    found = []
    for row in sink.real_scales:
        _, held, scale = read.pop([key for key, *_ in read].index((row.gemm, row.role)))
        x = value(sink, row.module, row.role, step=row.step, micro_batch=row.micro_batch)
        found.append((row, x, held, scale))
    return found


def held_values(x, columnwise):
    if hasattr(x, "_is_2D_scaled"):
        return x.dequantize(dtype=torch.float32) if x._rowwise_data is not None else None
    return te_extension._values(x, columnwise)


@pytest.mark.parametrize(
    ("name", "options", "width", "recompute", "recipes"),
    [
        ("DelayedScaling", MEGATRON_DEFAULTS, 32, False, "algo=most_recent.*history=1$"),
        ("DelayedScaling", {"margin": 1}, 32, True, "fp8_delayed.*:margin=1$"),
        pytest.param("Float8CurrentScaling", {}, 32, False, "fp8(_e5m2)?$", marks=THOROUGH),
        ("MXFP8BlockScaling", {}, 32, False, "mxfp8:variant=te$"),
        pytest.param("Float8BlockScaling", {}, 128, False, "fp8_block(2d)?$", marks=THOROUGH),
    ],
)
def test_rows_equal_what_the_librarys_tensors_hold(name, options, width, recompute, recipes):
    found = rows_and_operands(name, options, width, recompute)
    measured = [own for own in found if own[0].error_energy is not None]
    assert len(measured) == len(found) // 2
    for row, _, _, scale in found:
        assert re.search(recipes, row.recipe)
        assert row.scale == scale
    for row, x, held, scale in measured:
        error = (held.double() - x.double()).square().sum().item()
        assert row.error_energy == pytest.approx(error, 1e-6)
        assert row.underflows == ((held == 0) & (x != 0)).sum()
        if row.role == "weight" and (row.step, row.micro_batch) != (0, 0):
            assert row.cached_error_energy == pytest.approx(error, 1e-5)
        if scale is not None:
            # A clipped value is at the top, and further from it than rounding could have moved it.
            top, half_step = (57344, 4096) if "e5m2" in row.recipe else (448, 16)
            at_top = held.abs() == torch.tensor(scale) * top
            beyond = x.double().abs() / scale - top - half_step
            assert (at_top & (beyond > 1e-4 * top)).sum() <= row.overflows
            assert row.overflows <= (at_top & (beyond > -1e-4 * top)).sum()
    assert any(row.overflows for row, *_ in measured) == (name == "DelayedScaling")


@on_stack
def stored_runs(folder):
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    delayed = functools.partial(te_recipe, "DelayedScaling", **MEGATRON_DEFAULTS)
    runs = {
        "delayed": (delayed(), {}),
        "current": (te_recipe("Float8CurrentScaling"), {}),
        "margin": (delayed(margin=3), {}),
        "drop": (delayed(), {"jump": 1e-5}),
        "frozen": (te_recipe("Float8CurrentScaling"), {"jump": 1, "refresh": False, "lr": 30.0}),
    }
    for run, (recipe, options) in runs.items():
        FP8GlobalStateManager.reset()
        model = build()
        recipes = ["fp8"] * (run in ("delayed", "current"))
        with capture.attach(model, folder, run=run, every=1, recipes=recipes, strict=True):
            train(model, recipe, **options)
    FP8GlobalStateManager.reset()
    loop = Loop(fp8="hybrid", num_layers=1, num_moe_experts=2, moe_grouped_gemm=True)
    with capture.attach(loop.model, folder, run="megatron", every=1, recipes=[], strict=True):
        loop.train(2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stored_runs(folder := tmp_path_factory.mktemp("real_scales"))
    return folder


def answer(folder, run, **where):
    return analysis.real_scales(numscope.open(folder), run, where=analysis.Filter(**where))


def test_a_jump_under_delayed_scaling_shows_with_its_step_its_size_and_the_remedy(folder):
    found = answer(folder, "delayed")
    assert [own.name for own in found.formats] == ["te_delayed (history 1, most_recent, margin 0)"]
    clipped = [row for row in found.rows if row.state == "clipped"]
    assert {(row.module, row.role) for row in clipped} == {
        (module, role) for module in "01" for role in ("input", "grad_output")
    }
    [first] = [row for row in clipped if (row.module, row.role) == ("0", "input")]
    assert first.steps == (JUMP_STEP,)
    assert first.fill == pytest.approx(JUMP, 0.01)
    assert first.worst.sqnr_db < first.worst.fresh_sqnr_db - 15
    assert (
        f"scales clipped 2 layers, on step {JUMP_STEP}, by up to {first.fill:.3g}×" in found.summary
    )
    assert "margin=3" in found.summary


@pytest.mark.parametrize("run", ["current", "margin"])
def test_either_remedy_cures_it(folder, run):
    found = answer(folder, run)
    assert found.faults == ()
    assert "No scale clipped or was stale" in found.summary


def test_a_filter_narrows_the_faults_but_not_the_format(folder):
    found = answer(folder, "delayed", steps="1-2", roles=["input"])
    assert found.faults == ()
    assert {row.role for row in found.rows} == {"input"}
    assert found.formats == answer(folder, "delayed").formats


def test_a_scale_that_is_too_large_shows(folder):
    found = answer(folder, "drop", micro_batches="0")
    [row] = [row for row in found.rows if (row.module, row.role) == ("0", "input")]
    assert (row.state, row.steps) == ("underflowed", (JUMP_STEP,))
    assert row.fill == pytest.approx(1e-5, 0.01)


def test_a_cached_weight_that_is_never_renewed_shows(folder):
    found = answer(folder, "frozen")
    assert {row.role for row in found.rows if row.state == "outdated"} == {"weight"}
    assert found.rows[0].steps == (1, 2, 3, 4)
    assert "is_first_microbatch" in found.summary


def test_the_report_begins_with_the_clipping_and_says_what_verdicts_mean(folder):
    def report(run):
        return " ".join(command_line.numscope("report", "--store", folder, "--run", run)[0].split())

    clipped, quiet = report("delayed"), report("current")
    assert clipped.startswith("The run's own scales clipped 2 layers")
    assert "numscope analyze real-scales --run delayed" in clipped
    assert "clipped" not in quiet
    assert "The run trains 2 layers in te_current under TransformerEngine." in quiet


def test_megatrons_defaults_and_the_layers_that_it_leaves_high_are_named(folder):
    found = answer(folder, "megatron")
    [own] = found.formats
    assert (own.name, len(own.modules)) == ("te_delayed (history 1, most_recent, margin 0)", 4)
    assert found.unrounded == ("decoder.layers.0.mlp.router", "output_layer")
    assert {row.expert for row in found.rows} == {None, 0, 1}
    assert len(found.rows) == (2 + 2 * 2) * 3
    assert all(row.worst for row in found.rows)


@on_stack
def rows_of_other_layers():
    from nvdlfw_inspect import api
    from transformer_engine.debug.pytorch.debug_state import TEDebugState
    from transformer_engine.pytorch.custom_recipes import quantization_ref_current_scaling as own

    te, current = te_on_cpu.load(), te_recipe("Float8CurrentScaling")

    def rows(model, recipe=current):
        with captured(model, recipes=[], sensitivity=False) as sink:
            with te.autocast(recipe=recipe):
                y = model(torch.randn(32, 32, requires_grad=True))
            y.square().sum().backward()
        return sink.real_scales

    found = {"mlp": rows(te.LayerNormMLP(32, 64))}
    found["ops"] = rows(te.ops.Sequential(te.ops.RMSNorm(32), te.ops.Linear(32, 32)))
    with te.quantized_model_init(recipe=current):
        model = te.Linear(32, 32)
    found["fp8 parameter"] = rows(model)
    high = te_recipe("Float8CurrentScaling", backward_override="high_precision")
    found["high backward"] = rows(te.Linear(32, 32), high)
    dequantized = te_recipe("Float8CurrentScaling", backward_override="dequantized")
    found["dequantized"] = rows(te.Linear(32, 32), dequantized)
    custom = te_recipe("CustomRecipe", qfactory=own.current_scaling_ref_quantizer_factory)
    found["custom"] = rows(te.Linear(32, 32, bias=False), custom)
    feature = {"DisableQuantizationGEMM": {"enabled": True, "gemms": ["dgrad"]}}
    section = {"enabled": True, "layers": {"layer_types": ["all"]}, "transformer_engine": feature}
    TEDebugState._reset()
    features = te_on_cpu.FOLDER / "transformer_engine" / "debug" / "features"
    api.initialize({"off": section}, feature_dirs=[str(features)])
    return found | {"debug": rows(te.Linear(32, 32))}


def test_other_layers_and_settings_have_rows_for_just_what_they_round():
    found = rows_of_other_layers()

    def measured(name):
        return [(row.name, row.role) for row in found[name] if row.error_energy]

    roles = ("weight", "input", "grad_output")
    assert set(measured("mlp")) == {(f"fc{i}_weight", role) for i in (1, 2) for role in roles}
    assert [row.exact for row in found["ops"] if row.error_energy] == [True, False, False]
    assert [role for _, role in measured("fp8 parameter")] == ["input", "grad_output"]
    assert found["fp8 parameter"][0].prerounded
    assert {row.gemm for row in found["high backward"]} == {"fprop"}
    casts = frozenset((row.gemm, row.role, row.recipe) for row in found["dequantized"])
    assert casts - {("fprop", role, "fp8") for role in ("input", "weight")} == {
        ("dgrad", "weight", "forward"),
        ("wgrad", "input", "forward"),
    }
    assert formats._name(casts) == "te_current with a dequantized backward pass"
    assert {row.gemm for row in found["debug"]} == {"fprop", "wgrad"}
    assert [role for _, role in measured("debug")] == ["weight", "input"]
    assert [(row.recipe, row.error_energy) for row in found["custom"]] == [(None, None)] * 6


@on_stack
def test_the_quantizers_of_nvfp4_are_read_as_te_nvfp4():
    """Its kernels are not emulated, so no GEMM runs."""
    from transformer_engine.pytorch.quantization import RecipeState

    def quantizers(mode, **options):
        recipe = te_recipe("NVFP4BlockScaling", **options)
        return RecipeState.create(recipe, mode=mode, num_quantizers=2).make_quantizers()

    roles = ("input", "weight", "grad_output")
    by_role = dict(zip(roles, quantizers("forward") + quantizers("backward"), strict=False))
    for gemm, role in [(own, role) for own in Gemm for role in own.operands]:
        operand = types.SimpleNamespace(_quantizer=by_role[role])
        found = read_rounding(operand, role_named(role).axes[gemm], None).recipe
        assert found == PRESETS["te_nvfp4"].of(gemm).recipe_for(role), (gemm, role, found)

    newer = {"disable_rht": True, "row_scaled_activation": True, "nvfp4_4over6": "all"}
    newer["nvfp4_4over6_e4m3_use_256"] = "weights"
    operands = [types.SimpleNamespace(_quantizer=own) for own in quantizers("forward", **newer)]
    assert [read_rounding(operand, -1, None).recipe.name for operand in operands] == [
        "nvfp4:e4m3_max=448:outer=row:search=4over6:search_error=absolute",
        "nvfp4:search=4over6:search_error=absolute:square=true",
    ]


def test_a_scale_is_read_and_applied_with_no_wait_for_the_device():
    """Reading any value of a meta tensor raises."""
    one = torch.empty(1, device="meta")
    quantizer = type("Float8Quantizer", (), {"scale": one})()
    dtype = te_extension.DType.kFloat8E4M3
    operand = types.SimpleNamespace(_quantizer=quantizer, _scale_inv=one, _fp8_dtype=dtype)
    multiplier = read_rounding(operand, -1, None).multiplier
    moments = torch.empty(13, dtype=torch.float64, device="meta")
    assert GivenScale(multiplier).advance(moments, parse_recipe("fp8_delayed")).is_meta
