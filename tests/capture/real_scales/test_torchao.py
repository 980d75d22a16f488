"""torchao's training layers, against the tensors that torchao itself multiplies."""

import dataclasses

import pytest
import torch
from torch import nn

from tests.capture.loops import LINEAR_ROLES, captured, captured_identically, inputs, train, value

FLOAT8 = {
    "tensorwise": ["fp8:variant=torchao", "fp8_e5m2:variant=torchao"],
    "rowwise": ["fp8_rowwise"],
    "rowwise_with_gw_hp": ["fp8:pow2=true:variant=torchao", "fp8_rowwise"],
}
KINDS = FLOAT8 | {"mx": ["mxfp8"], "mx_floor": ["mxfp8:rule=floor"], "wrapped": ["fp8_rowwise"]}


def build(kind, bias=False):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.moe_training import config, mxfp8_linear
    from torchao.quantization import quantize_

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32, bias=bias)).bfloat16()
    if kind in FLOAT8:
        settings = dataclasses.replace(Float8LinearConfig.from_recipe_name(kind), emulate=True)
        return convert_to_float8_training(model, config=settings)
    mx = config.MXFP8TrainingOpConfig.from_recipe(config.MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL)
    if kind == "mx_floor":
        floor = type(mx.scale_calculation_mode).FLOOR
        options = {"kernel_preference": mx.kernel_preference, "scale_calculation_mode": floor}
        return nn.Sequential(mxfp8_linear.MXFP8Linear(64, 32, bias=bias, **options).bfloat16())
    # As our export does.
    quantize_(model, mx if kind == "mx" else config.Float8TrainingOpConfig())
    return model


def loss_of(model, seed):
    return model((inputs(seed, (96, 64)) ** 5).bfloat16()).float().square().mean()


def rounded_values(operand):
    if hasattr(operand, "qdata"):
        return operand.dequantize(torch.float32)
    return operand._data.float() / operand._scale if hasattr(operand, "_scale") else None


@pytest.mark.parametrize("kind", KINDS)
def test_each_operands_error_is_that_of_the_tensor_that_torchao_multiplies(kind, monkeypatch):
    model, products, mm = build(kind), [], torch.mm

    def spy(left, right):
        # torchao emulates a product of its own tensors by one of plain float32 tensors.
        if hasattr(left, "_scale") or left.dtype is not torch.float32:
            products.append((left, right))
        return mm(left, right)

    monkeypatch.setattr(torch, "mm", spy)
    with captured(model, recipes=["fp8"], raw=True) as sink:
        loss_of(model, 0).backward()
    monkeypatch.undo()
    (x, weight_t), (gradient, weight), (gradient_t, x_again) = products
    operands = {
        ("fprop", "input"): (x, False),
        ("fprop", "weight"): (weight_t, True),
        ("dgrad", "grad_output"): (gradient, False),
        ("dgrad", "weight"): (weight, False),
        ("wgrad", "grad_output"): (gradient_t, True),
        ("wgrad", "input"): (x_again, False),
    }
    rows = {(row.gemm, row.role): row for row in sink.real_scales}
    assert sorted({row.recipe for row in rows.values()}) == KINDS[kind]
    assert {record.site.role for record in sink.tensors} >= set(LINEAR_ROLES)
    assert {score.gemm for score in sink.sensitivity} == {"fprop", "dgrad", "wgrad"}
    first = {}
    for (gemm, role), (operand, transposed) in operands.items():
        if (held := rounded_values(operand)) is None:
            assert (gemm, role) not in rows
            continue
        held, original = held.T if transposed else held, value(sink, "0", role).double()
        # Under one scale, the second GEMM reads the values of the first.
        row = rows[gemm, role] if kind != "tensorwise" else first.setdefault(role, rows[gemm, role])
        assert row.error_energy == pytest.approx((held - original).square().sum().item(), 1e-6)
        assert row.underflows == ((held == 0) & (original != 0)).sum()
        if row.scale is not None:
            assert row.scale == pytest.approx(1 / operand._scale.item(), 1e-6)
    assert any(row.overflows for row in rows.values()) == (kind == "mx_floor")


@pytest.mark.parametrize("kind", ["tensorwise", "rowwise", "mx"])
def test_training_is_bit_identical(kind):
    def run(model):
        train(model, 2, 1, loss_of, optimizer=torch.optim.SGD(model.parameters(), 1e-3))

    assert len(captured_identically(lambda: build(kind), run).real_scales) == 2 * 6


class Block(nn.Module):
    """Dynamo does not trace torch's own containers when they are outermost."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).relu()


@pytest.mark.parametrize("kind", ["tensorwise", "mx", "mx_floor", "bare mx"])
def test_a_compiled_layer_gives_the_records_of_an_eager_one(kind):
    found = []
    for compiled in (False, True):
        # Of a bare container, only the weight's own `__torch_function__` is compiled.
        model = build("mx") if kind == "bare mx" else Block(build(kind, bias=True))
        if compiled:
            torch.compiler.reset()
            model.compile(backend="eager", fullgraph=kind != "bare mx")
        with captured(model, recipes=["fp8"]) as sink:
            loss_of(model, 0).backward()
        tensors = {r.site.role: (r.summary.shape, r.summary.l2) for r in sink.tensors}
        errors = [(row.gemm, row.role, row.error_energy) for row in sink.real_scales]
        found.append((tensors, errors, sink.sensitivity, sink.missed))
    assert found[0] == found[1]
    assert found[1][0].keys() >= set(LINEAR_ROLES)


def test_a_weight_that_comes_rounded_is_recorded_and_scored_but_its_scale_is_not_measured():
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import GemmInputRole

    model = build("tensorwise")
    # What FSDP swaps in after an all-gather in FP8.
    cast = model[0].weight.detach(), torch.float8_e4m3fn, model[0].linear_mm_config
    gathered = hp_tensor_to_float8_dynamic(*cast, gemm_input_role=GemmInputRole.WEIGHT)
    model[0].weight = nn.Parameter(gathered)
    with captured(model, recipes=["fp8"], raw=True, roles=LINEAR_ROLES) as sink:
        loss_of(model, 0).backward()
    assert torch.equal(value(sink, "0", "weight"), rounded_values(gathered).bfloat16())
    assert len(sink.sensitivity) == 3
    weights = [row for row in sink.real_scales if row.role == "weight"]
    assert [(row.prerounded, row.error_energy) for row in weights] == [(True, None)] * 2
