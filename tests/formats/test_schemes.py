"""Schemes, and the casts that they give a tensor of each role."""

import pytest
import torch
from torch import nn

import numscope
from numscope import analysis, capture
from numscope.errors import InputError
from numscope.formats import PRESETS, Gemm, Scheme, casts_for_role, parse_recipe, parse_scheme
from numscope.formats.roles import ROLES, RoleKind, role_named

pytestmark = pytest.mark.quick

FP8, E5M2 = parse_scheme("fp8"), parse_scheme("fp8_e5m2")
MIXED = Scheme.from_gemms({Gemm.FPROP: FP8, Gemm.DGRAD: FP8, Gemm.WGRAD: E5M2})


def described(role, scheme):
    return [(cast.recipe.name, cast.axis, cast.gemm) for cast in casts_for_role(role, (scheme,))]


def test_a_rule_with_one_scheme_for_every_gemm_is_that_scheme():
    assert Scheme.from_gemms(dict.fromkeys(Gemm, PRESETS["te_nvfp4"])) is PRESETS["te_nvfp4"]


def test_a_gemm_keeps_the_operands_of_the_preset_that_it_came_from():
    scheme = Scheme.from_gemms({Gemm.FPROP: FP8, Gemm.DGRAD: PRESETS["te_nvfp4"]})
    in_linear, in_attention = (scheme.of(Gemm.DGRAD).operands(has) for has in (True, False))
    assert [r.name for r in in_linear] == ["nvfp4:rounding=stochastic", "nvfp4:square=true"]
    assert [r.name for r in in_attention] == ["nvfp4:rounding=stochastic", "nvfp4"]
    assert scheme.get(Gemm.WGRAD) is None


def test_a_cast_names_its_gemm_unless_every_gemm_rounds_alike():
    assert described("weight", MIXED) == [("fp8", None, None)]
    assert described("input", MIXED) == [("fp8", -1, "fprop"), ("fp8_e5m2", 0, "wgrad")]
    assert described("input", Scheme.from_gemms({Gemm.FPROP: FP8})) == [("fp8", -1, "fprop")]


def test_two_per_tensor_recipes_for_one_input_are_never_added_together(tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 8), torch.randn(16, 32)
    with capture.attach(layer, tmp_path, recipes=[MIXED], roles=["input"]):
        layer(x).sum().backward()
    expected = {
        "fprop": numscope.measure(x, "fp8")["fp8"].sqnr_db,
        "wgrad": numscope.measure(x, "fp8_e5m2")["fp8_e5m2"].sqnr_db,
    }
    store = numscope.open(tmp_path)
    merged = store.sql("SELECT gemm, sqnr_db FROM merged_format_errors").to_pylist()
    assert {row["gemm"]: row["sqnr_db"] for row in merged} == pytest.approx(expected)
    rows = analysis.overflow(store).rows
    assert {row.gemm: row.sqnr_db for row in rows} == pytest.approx(expected)


def test_a_hadamard_transform_on_one_operand_is_refused():
    def choose(gemm, role):
        return parse_recipe("nvfp4:hadamard=true" if role == "weight" else "nvfp4")

    with pytest.raises(InputError, match="rotates only one operand of fprop"):
        Scheme.from_operands("lopsided", choose)


@pytest.mark.parametrize("gemm", Gemm)
def test_both_operands_of_a_gemm_declare_its_axis(gemm):
    assert all(gemm in ROLES[role].axes for role in gemm.operands)


@pytest.mark.parametrize(
    ("name", "kind", "direction"),
    [
        ("grad_output", RoleKind.OPERAND, "backward"),
        ("output", RoleKind.RESULT, "forward"),
        ("param_grad", RoleKind.PARAMETER, None),
        ("custom", RoleKind.OPERAND, None),
        ("grad_unscaled_scores", RoleKind.OPERAND, "backward"),
    ],
)
def test_a_role_has_a_kind_and_a_pass(name, kind, direction):
    assert role_named(name).kind is kind
    assert role_named(name).direction == direction
