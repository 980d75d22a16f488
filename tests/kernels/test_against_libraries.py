"""Scaled recipes against torchao, gfloat and DeepSpeed, on real and heavy-tailed tensors."""

import itertools

import numpy as np
import pytest
import torch

from tests import pretrained
from tests.kernels.engines import assert_same_bits, heavy_tailed

pytest.importorskip("torchao")

TENSORS = ["weight", "gradient", "activation", "heavy-tailed"]


@pytest.fixture(params=TENSORS)
def x(request, engine):
    if request.param == "heavy-tailed":
        x = heavy_tailed(128, 256, torch.float32)
    else:
        x = pretrained.real_tensors()[request.param]
    # The interpreter is slow.
    return x[:, :128].contiguous() if engine.backend.name == "triton" else x


def along(axis, oracle, x):
    return oracle(x) if axis == -1 else oracle(x.t().contiguous()).t()


def both_ways(x):
    return [(x.bfloat16(), -1), (x, 0)]


@pytest.mark.parametrize(
    ("name", "element"),
    [
        ("mxfp8", torch.float8_e4m3fn),
        ("mxfp8_e5m2", torch.float8_e5m2),
        ("mxfp6", "fp6_e2m3"),
        ("mxfp6_e3m2", "fp6_e3m2"),
        ("mxfp4", torch.float4_e2m1fn_x2),
    ],
)
@pytest.mark.parametrize(
    ("engine", "x"),
    [
        *itertools.product(["torch", "numba"], TENSORS),
        *(pytest.param("triton", x, marks=pytest.mark.triton) for x in TENSORS[2:]),
        *(
            pytest.param("triton", x, marks=[pytest.mark.triton, pytest.mark.thorough])
            for x in TENSORS[:2]
        ),
    ],
    indirect=True,
)
def test_mx_equals_torchao(engine, x, name, element):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    for rule in ("floor", "ceil", "even", "rceil"):

        def oracle(values, rule=rule):
            scale, data = to_mx(values, element, 32, ScaleCalculationMode[rule.upper()])
            return to_dtype(data, scale, element, 32, torch.float32)

        for values, axis in both_ways(x):
            got = engine.quantize(values, f"{name}:rule={rule}", axis)
            assert_same_bits(got, along(axis, oracle, values))


def test_nvfp4_variant_equals_torchao(engine, x):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def oracle(values):
        scale = per_tensor_amax_to_scale(values.abs().max())
        return NVFP4Tensor.to_nvfp4(values, per_tensor_scale=scale).dequantize(torch.float32)

    for values, axis in both_ways(x):
        got = engine.quantize(values, "nvfp4:variant=torchao", axis)
        assert_same_bits(got, along(axis, oracle, values))


@pytest.mark.parametrize(
    ("recipe", "dtype", "rowwise"),
    [
        ("fp8:variant=torchao", torch.float8_e4m3fn, False),
        ("fp8_e5m2:variant=torchao", torch.float8_e5m2, False),
        ("fp8_rowwise", torch.float8_e4m3fn, True),
    ],
)
def test_fp8_variants_equal_torchao(engine, x, recipe, dtype, rowwise):
    for values, axis in both_ways(x):
        wanted = torchao_fp8(values, dtype, axis if rowwise else None)
        assert_same_bits(engine.quantize(values, recipe, axis), wanted)


def torchao_fp8(values, dtype, axis):
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    rowwise = {
        "scaling_granularity": ScalingGranularity.AXISWISE,
        "axiswise_dim": axis,
        "round_scales_to_power_of_2": True,
    }
    options = {} if axis is None else rowwise
    cast = hp_tensor_to_float8_dynamic(values, dtype, LinearMMConfig(), **options)
    return cast._data.float() / cast._scale


def test_rowwise_follows_torchao_just_under_a_power_of_two(engine):
    maxima = torch.tensor([448.0 * 2.0**power for power in range(-30, 30, 7)])
    maxima = (maxima.view(torch.int32)[:, None] + torch.arange(16, dtype=torch.int32)).reshape(
        -1, 1
    )
    # The second column is a subnormal whose last bit tells the two scales apart.
    values = maxima.view(torch.float32) * torch.tensor([1, 3 * 2.0**-9 / 448])
    wanted = torchao_fp8(values, torch.float8_e4m3fn, -1)
    assert_same_bits(engine.quantize(values, "fp8_rowwise"), wanted)


@pytest.mark.parametrize("square", [False, True])
def test_block_fp8_variant_equals_torchao(engine, x, square):
    from torchao.prototype.blockwise_fp8_training import kernels

    values, height = x.bfloat16(), 128 if square else 1
    name = "fp8_block2d" if square else "fp8_block"
    oracle = getattr(
        kernels, "torch_blockwise_scale_" + ("weight_quant" if square else "act_quant_lhs")
    )
    elements, inverse_scale = oracle(values)
    # torchao returns 1/s, from which s cannot be had to the bit; its formula gives s.
    tiles = values.reshape(-1, height, values.shape[1] // 128, 128)
    scale = (448 / tiles.abs().amax((1, 3)).double().clamp(min=1e-12)).float()
    assert torch.equal(1 / scale, inverse_scale)
    wanted = elements.float() / scale.repeat_interleave(height, 0).repeat_interleave(128, 1)
    assert_same_bits(engine.quantize(values, f"{name}:variant=torchao"), wanted)


def test_mxint8_equals_gfloat(engine, x):
    gfloat = pytest.importorskip("gfloat")
    from gfloat.formats import format_info_mxint8

    values = x[:16, :128].bfloat16()
    wanted = [
        gfloat.quantize_block(format_info_mxint8, block, gfloat.compute_scale_amax)
        for block in values.double().numpy().reshape(-1, 32)
    ]
    wanted = np.array(wanted, np.float32).reshape(values.shape)
    assert_same_bits(engine.quantize(values, "mxint8"), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("bits", "group", "axis"), [(8, 64, -1), (4, 32, 0), (4, 128, -1)])
def test_integer_groups_equal_deepspeed(engine, x, dtype, bits, group, axis):
    utils = pytest.importorskip("deepspeed.inference.quantization.utils")
    values = x.clamp(-3e4, 3e4).to(dtype)
    config = {"num_bits": bits, "group_size": group, "group_dim": axis % 2, "symmetric": False}
    packed, scale, low = utils.Quantizer(config).quantize(values)
    # Its public fp16 path needs a compiled kernel.
    decoder = utils.DeQuantizer(config, dtype)
    codes = decoder._decompress_uint4_to_uint8(packed) if bits == 4 else packed
    grouped = codes.unflatten(axis % 2, (-1, group))
    wanted = decoder._dequantize_int8(grouped, scale, low).reshape(values.shape).float()
    compute = "" if dtype is torch.float32 else ":compute=dtype"
    assert_same_bits(engine.quantize(values, f"int{bits}:group={group}{compute}", axis), wanted + 0)
