"""Gain, and the newer parts of recipes, against published figures and direct calculations."""

import dataclasses

import pytest
import scipy.linalg
import torch

import numscope
from numscope.errors import InputError
from numscope.formats import OperandCast, parse_recipe
from numscope.kernels.casts import HADAMARD_SIGNS
from numscope.kernels.heads import reduce_heads
from numscope.schema.merging import merge_errors
from tests.kernels.engines import assert_same_bits, heavy_tailed, with_specials

UNCLIPPED = "nvfp4:rounding=stochastic:clip=false"
UNCLIPPED_MX = "mxfp4:rule=floor:rounding=stochastic:clip=false"


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("recipe", "published"),
    [("nvfp4", 9.0), ("nvfp4:square=true", 12.4), ("nvfp4:search=4over6", 7.6), (UNCLIPPED, 23.5)],
)
def test_relative_error_on_normal_data_is_that_of_the_quartet_ii_paper(recipe, published):
    error = numscope.measure(normal(1024, 1024), recipe)[recipe]
    assert 1000 * error.error_energy / error.signal_energy == pytest.approx(published, rel=0.02)


@pytest.mark.parametrize("recipe", [UNCLIPPED, UNCLIPPED_MX])
@pytest.mark.parametrize("outlier", [1, 3e5], ids=["normal", "subnormal block scales"])
def test_stochastic_rounding_is_unbiased_only_if_it_cannot_clip(recipe, outlier):
    x = normal(64, 512)
    # This value sets the tensor's scale, but its own noise is left out of the test.
    x[0, 0] *= outlier

    def bias_in_standard_errors(recipe):
        errors = torch.stack([numscope.quantize(x, f"{recipe}:seed={n}") - x for n in range(64)])
        along_x = (errors.double() * x)[:, 1:].sum((1, 2))
        return along_x.mean() / along_x.std() * 64**0.5

    assert abs(bias_in_standard_errors(recipe)) < 3
    assert bias_in_standard_errors(recipe.removesuffix(":clip=false")) < -10


@pytest.mark.parametrize("part", ["", ":outer=row", ":square=true", ":block=5"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_no_block_clips_or_loses_its_scale_without_clipping(part, size):
    x = heavy_tailed(256, 256, torch.float32) * 2.0 ** -(torch.arange(256) // 16 * 2) * size
    error = numscope.measure(x, [UNCLIPPED + part])[UNCLIPPED + part]
    assert (error.overflows, error.poisoned) == (0, 0)
    assert error.scale_min > 0


def test_mx_without_clipping_rounds_three_quarters_of_each_value():
    x = normal(8, 32).clamp(-3, 3).bfloat16().float()
    # So every block's scale is 1, with or without the factor.
    x[:, 0] = 7.5
    wanted = numscope.quantize(0.75 * x, UNCLIPPED_MX.removesuffix(":clip=false")) / 0.75
    torch.testing.assert_close(numscope.quantize(x, UNCLIPPED_MX), wanted, rtol=2e-7, atol=0)


@pytest.mark.parametrize("recipe", ["fp8", "e4m3", "mxfp4", "int4", "nvfp4:search=4over6"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gain_is_the_slope_of_rounded_values_on_true_ones(recipe, dtype):
    x = with_specials(heavy_tailed(64, 96, dtype))
    # A value that comes back as NaN counts as lost.
    q, true = (own.double().nan_to_num(0, 0, 0) for own in (numscope.quantize(x, recipe), x))
    wanted = ((q * true).sum() / (true * true).sum()).item()
    assert numscope.measure(x, [recipe])[recipe].gain == pytest.approx(wanted, abs=1e-12)


def test_gain_beside_one_keeps_its_digits(engine):
    error = engine.measure(torch.full((16, 64), 1 + 2.0**-20), "mxfp8")
    assert 1 - error.gain == pytest.approx(1 / (2**20 + 1), rel=1e-9)


def test_gain_of_two_tensors_is_that_of_both_and_zeros_have_none():
    x = heavy_tailed(64, 64)
    first, second, both, zeros = (
        numscope.measure(own, ["mxfp4"])["mxfp4"] for own in (x[:10], x[10:], x, 0 * x)
    )
    assert merge_errors(first, second).gain == pytest.approx(both.gain, abs=1e-12)
    assert zeros.gain is None


@pytest.mark.parametrize("axis", [-1, 0])
def test_a_row_scale_rounds_each_line_as_a_tensor_of_its_own(axis):
    x = with_specials(heavy_tailed(40, 50) * 2.0 ** -torch.arange(40.0)[:, None])
    wanted = torch.stack([numscope.quantize(line, "nvfp4") for line in x])
    got = numscope.quantize(x if axis else x.T.contiguous(), "nvfp4:outer=row", axis)
    assert_same_bits(got if axis else got.T, wanted)


@pytest.mark.parametrize("name", ["nvfp4:outer=row", "mxfp4:hadamard=64"])
def test_no_row_scale_or_rotation_crosses_from_one_head_to_the_next(name):
    heads = heavy_tailed(96, 24).reshape(3, 32, 24)
    [error] = reduce_heads(heads, (OperandCast(name, parse_recipe(name), 0),), {}).result()[1]
    wanted = sum(numscope.measure(head, [name], 0)[name].error_energy for head in heads)
    assert error.error_energy == pytest.approx(wanted, rel=1e-12)


@pytest.mark.parametrize(("size", "axis"), [(32, -1), (64, 0), (128, -1), (128, 0)])
def test_a_larger_hadamard_transform_is_the_signed_matrix_product(engine, size, axis):
    signs = torch.tensor([(-1.0) ** (HADAMARD_SIGNS >> place & 1) for place in range(size)])
    matrix = signs[:, None].double() * torch.tensor(scipy.linalg.hadamard(size)) / size**0.5
    x = normal(5, 256)
    given = (x if axis else x.T.contiguous()).to(engine.device)
    for inverse, precision in ((False, 2**-8), (True, 1e-6)):
        got = engine.backend.hadamard(given, axis, inverse, size).cpu().double()
        wanted = (x.double().reshape(-1, size) @ (matrix.T if inverse else matrix)).reshape(x.shape)
        torch.testing.assert_close(got if axis else got.T, wanted, rtol=precision, atol=2e-6)


def test_a_stored_recipe_whose_hadamard_is_a_bool_has_the_size_16():
    assert dataclasses.replace(parse_recipe("mxfp4"), hadamard=True).hadamard == 16


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("nvfp4:hadamard=48", "true, false, 16, 32, 64, 128"),
        ("nvfp4:search_error=absolute", "search_error has no effect without search=4over6"),
        ("nvfp4:e4m3_max=256", "e4m3_max has no effect without search=4over6"),
        ("nvfp4:search=4over6:rounding=stochastic", "errors of rounding to nearest"),
        ("nvfp4:search=4over6:block=32", "blocks of 16. Drop block"),
        ("nvfp4:outer=row:variant=torchao", "Drop variant"),
        ("nvfp4:outer=row:square=true", "16 rows share one scale"),
        ("nvfp4:clip=false", "Add rounding=stochastic"),
        (UNCLIPPED + ":variant=torchao", "no headroom"),
        (UNCLIPPED_MX + ":shift=1", "sets the headroom itself"),
        ("mxfp4:rounding=stochastic:clip=false", "rule=rceil already cannot clip"),
        ("mxfp4:search=4over6", "no option 'search'"),
    ],
)
def test_parts_that_cannot_go_together_are_refused_with_the_reason(typed, reason):
    with pytest.raises(InputError, match=reason):
        parse_recipe(typed)
