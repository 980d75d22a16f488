"""Quantized checkpoints give their weights with the scales applied, or are refused by name.

The oracles are transformers, torchao and ml_dtypes, or values that the test packs by itself.
"""

import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from numscope.exchange.tensors import export_tensors
from tests.exchange.reading import scanned, tensors_in
from tests.records import rows

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def fp8(*shape):
    return torch.randn(shape).mul(100).clamp(-448, 448).to(E4M3)


def scales(*shape):
    return torch.rand(shape) / 100 + 0.001


def ints(*shape, dtype=torch.uint8, high=100):
    return torch.randint(high, shape).to(dtype)


def tiled(codes, scale, height, width):
    """Each tile times its scale, one at a time."""
    values = codes.float()
    for i, j in np.ndindex(*scale.shape):
        values[i * height : (i + 1) * height, j * width : (j + 1) * width] *= scale[i, j]
    return values


def words(values, bits):
    """Each row's integers in int32 words, the first in the lowest bits."""
    size = -(-values.shape[1] * bits // 32) * 4
    numbers = (sum(v << i * bits for i, v in enumerate(row)) for row in values.tolist())
    return torch.tensor(
        np.array([np.frombuffer(n.to_bytes(size, "little"), "<i4") for n in numbers])
    )


def e2m1(packed):
    nibbles = np.stack([packed.numpy() & 15, packed.numpy() >> 4], -1)
    return torch.tensor(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)).flatten(-2)


def save(folder, tensors, file="model.safetensors", prefix="fc.", **config):
    save_file({prefix + key: x.contiguous() for key, x in tensors.items()}, folder / file)
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def decoded(folder, tensors, **config):
    save(folder, tensors, **config)
    [(name, values)] = tensors_in(folder).items()
    assert name == "fc.weight"
    return values.float()


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


@pytest.mark.parametrize("config", [{}, {"quant_method": "fp8", "weight_block_size": [128, 128]}])
def test_ragged_fp8_tiles_give_one_scaled_weight(source, imported, tmp_path, config):
    codes, scale = fp8(192, 256), scales(2, 2)
    save(source, {"weight": codes, "weight_scale_inv": scale}, **config)
    result, store = imported(recipes=["mxfp4"])
    wanted = tiled(codes, scale, 128, 128)
    assert rows(store, "select name, role, amax from tensors") == [
        ("fc.weight", "weight", wanted.abs().max().item())
    ]
    assert result.dequantized == {"FP8": 1}
    export_tensors(store, store.sql("from tensors"), tmp_path / "out.safetensors")
    assert torch.equal(load_file(tmp_path / "out.safetensors")["fc.weight"], wanted)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
@pytest.mark.parametrize("name", ["fc.weight", "experts.gate_up_proj"])
def test_transformers_own_fp8_is_decoded_as_it_decodes_it(source, name, scale_format):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(32, 64), scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)
    original = torch.randn((96, 128) if name == "fc.weight" else (3, 96, 128))
    tensors = Fp8Quantize(quantizer).convert({name: original})
    save(source, tensors, prefix="", **config.to_dict())
    wanted = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    assert torch.equal(tensors_in(source)[name], wanted)


@pytest.mark.parametrize(
    ("shape", "tile", "config"),
    [
        ((2, 2), (96, 128), {"quant_method": "fp8", "weight_block_size": [96, 128]}),
        ((2, 3), (100, 100), compressed(block_structure=[100, 100])),
        ((3, 4), (64, 64), {}),
        ((192, 2), (1, 128), {}),
        ((192, 1), (1, 256), {"quant_method": "fbgemm_fp8"}),
    ],
)
def test_the_tile_comes_from_the_config_or_else_from_the_shapes(source, shape, tile, config):
    codes, scale = fp8(192, 256), scales(*shape)
    found = decoded(source, {"weight": codes, "weight_scale": scale}, **config)
    assert torch.equal(found, tiled(codes, scale, *tile))


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize("shape", [(), (1,), (6,), (6, 1)])
def test_a_scale_for_the_tensor_or_each_row_multiplies(source, dtype, shape):
    codes, scale = ints(6, 6, dtype=dtype), scales(*shape)
    found = decoded(source, {"weight": codes, "weight_scale": scale, "input_scale": scales()})
    assert torch.equal(found, codes.float() * scale.reshape(-1, 1))


def test_modelopts_tiles_have_four_dimensions(source):
    codes, scale = fp8(256, 256), scales(2, 2)
    found = decoded(source, {"weight": codes, "weight_scale": scale[:, None, :, None]})
    assert torch.equal(found, tiled(codes, scale, 128, 128))


def test_gptqmodels_fp8_scale_divides(source):
    codes, scale = fp8(4, 8), scales(4)
    config = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    found = decoded(source, {"weight": codes, "weight_scale_inv": scale}, **config)
    assert torch.equal(found, codes.float() / scale[:, None])


def test_int8_zero_points_are_subtracted(source):
    codes, scale, zero = ints(4, 8, dtype=torch.int8), scales(4, 1), ints(4, 1, dtype=torch.int8)
    found = decoded(source, {"weight": codes, "weight_scale": scale, "weight_zero_point": zero})
    assert torch.equal(found, (codes.float() - zero) * scale)


@pytest.mark.parametrize("shape", [(3, 1, 8), (3, 4, 1), (3, 1, 1)])
def test_stacked_experts_have_scales_along_either_side(source, shape):
    codes, scale = fp8(3, 4, 8), scales(*shape)
    save(source, {"down_proj": codes, "down_proj_scale": scale})
    assert torch.equal(tensors_in(source)["fc.down_proj"], codes.float() * scale)


@pytest.mark.parametrize(
    ("element", "names", "dtype", "config"),
    [
        (E4M3, ("weight", "weight_scale"), E4M3, {}),
        (E4M3, ("weight", "weight_scale_inv"), E4M3, {"quant_method": "mxfp8"}),
        (torch.float4_e2m1fn_x2, ("weight", "weight_scale"), torch.uint8, {}),
        (torch.float4_e2m1fn_x2, ("weight_packed", "weight_scale"), torch.uint8, {}),
        (torch.float4_e2m1fn_x2, ("weight", "scale"), torch.int8, {"quant_method": "fp8"}),
    ],
)
def test_mx_is_decoded_as_torchao_decodes_it(source, element, names, dtype, config):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    mx = MXTensor.to_mx(torch.randn(6, 96) * 10 ** torch.randn(6, 1), element, 32)
    tensors = dict(zip(names, (mx.qdata.view(dtype), mx.scale.view(torch.uint8)), strict=True))
    assert torch.equal(decoded(source, tensors, **config), mx.dequantize(torch.float32))


def test_gpt_oss_experts_are_what_transformers_makes_of_them(source):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, exponents = ints(2, 6, 3, 16, high=256), 120 + ints(2, 6, 3, high=10)
    save(source, {"down_proj_blocks": blocks, "down_proj_scales": exponents}, quant_method="mxfp4")
    save(source, {"mlp2_weight.blocks": blocks, "mlp2_weight.scales": exponents}, "b.safetensors")
    found, wanted = tensors_in(source), convert_moe_packed_tensors(blocks, exponents)
    assert found.keys() == {"fc.down_proj", "fc.mlp2_weight"}
    assert torch.equal(found["fc.down_proj"], wanted)
    assert torch.equal(found["fc.mlp2_weight"], wanted.mT)


@pytest.mark.parametrize("library", ["modelopt", "compressed-tensors"])
def test_nvfp4s_second_scale_multiplies_in_one_library_and_divides_in_the_other(source, library):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    outer = torch.tensor(0.003)
    nv = NVFP4Tensor.to_nvfp4(torch.randn(6, 64), per_tensor_scale=outer)
    if library == "modelopt":
        tensors = {"weight": nv.qdata, "weight_scale_2": outer, "input_scale": scales()}
    else:
        tensors = {"weight_packed": nv.qdata, "weight_global_scale": 1 / outer[None]}
    found = decoded(source, tensors | {"weight_scale": nv.scale}, quant_method=library)
    torch.testing.assert_close(found, nv.dequantize(torch.float32), rtol=1e-6, atol=0)


def test_modelopts_stacked_nvfp4_is_packed_along_its_rows(source):
    codes, scale = ints(2, 6, 16, high=256), ints(2, 6, 2, dtype=E4M3)
    tensors = {"": codes.mT, "_weight_scale": scale.mT, "_weight_scale_2": torch.tensor(0.25)}
    save(source, tensors, prefix="experts.down_proj")
    wanted = e2m1(codes) * scale.float().repeat_interleave(16, -1) / 4
    assert torch.equal(tensors_in(source)["experts.down_proj"], wanted.mT)


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_integers_with_packed_zero_points(source, bits, reordered):
    codes, zero, scale = ints(5, 64, high=2**bits), ints(5, 4, high=2**bits), scales(5, 4)
    groups = (torch.randperm(64) if reordered else torch.arange(64)).int() // 16
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scale,
        "weight_shape": torch.tensor([5, 64]),
        "weight_zero_point": words(zero.T, bits).T,
        "weight_g_idx": groups if reordered else torch.full_like(groups, -1),
    }
    found = decoded(source, tensors, **compressed(num_bits=bits, group_size=16, symmetric=False))
    assert torch.equal(found, (codes.float() - zero[:, groups]) * scale[:, groups])


def test_symmetric_packed_integers_are_offset_by_half_their_range(source):
    packed = torch.tensor([[0x0000F810]], dtype=torch.int32)
    tensors = {"weight_packed": packed, "weight_shape": torch.tensor([1, 4])}
    found = decoded(
        source, tensors | {"weight_scale": torch.tensor([[2.0]])}, **compressed(num_bits=4)
    )
    assert found.tolist() == [[-16, -14, 0, 14]]


def gptq(bits, less=1):
    codes, zero = ints(32, 64, high=2**bits), 1 + ints(32, 4, high=2**bits - 1)
    scale, groups = scales(32, 4).half(), torch.randperm(64).int() // 16
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zero.T - less, bits)}
    wanted = (codes.float() - zero[:, groups]) * scale[:, groups]
    return tensors | {"scales": scale.T, "g_idx": groups}, wanted


@pytest.mark.parametrize(("version", "less"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_in_both_conventions_for_zero_points(source, bits, version, less):
    tensors, wanted = gptq(bits, less)
    found = decoded(source, tensors, quant_method="gptq", checkpoint_format=version)
    assert torch.equal(found, wanted)


def test_awq_interleaves_its_output_features(source):
    codes, zero, scale = ints(32, 16, high=16), ints(2, 16, high=16), scales(2, 16)
    order = [start + i for start in (0, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    tensors = {"qweight": words(codes[:, order], 4), "qzeros": words(zero[:, order], 4)}
    (source / "quant_config.json").write_text('{"version": "GEMM", "q_group_size": 16}')
    groups = torch.arange(32) // 16
    wanted = (codes.float() - zero[groups]) * scale[groups]
    assert torch.equal(decoded(source, tensors | {"scales": scale}), wanted.T)


@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_4_bits_run_through_the_flattened_weight(source, nested):
    indices, table, absmax = ints(150, high=16), torch.randn(16), scales(3)
    state = {"blocksize": 64, "shape": [10, 15]}
    tensors = {"weight": (indices[::2] << 4 | indices[1::2])[:, None], "weight.absmax": absmax}
    if nested:
        codes, outer, outer_table = ints(3), scales(2), torch.randn(256)
        absmax = outer_table[codes.int()] * outer[[0, 0, 1]] + 0.5
        state |= {"nested_blocksize": 2, "nested_offset": 0.5}
        tensors |= {"weight.absmax": codes, "weight.nested_absmax": outer}
        tensors["weight.nested_quant_map"] = outer_table
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors |= {"weight.quant_map": table, "weight.quant_state.bitsandbytes__nf4": text}
    wanted = table[indices.int()] * absmax[torch.arange(150) // 64]
    assert torch.equal(decoded(source, tensors), wanted.view(10, 15))


def test_bitsandbytes_int8_has_each_rows_largest_magnitude(source):
    codes = torch.tensor([[127, 0], [-127, 127]], dtype=torch.int8)
    tensors = {"weight": codes, "SCB": torch.tensor([2.0, 3.0]), "weight_format": ints(high=1)}
    assert decoded(source, tensors, load_in_8bit=True).tolist() == [[2, 0], [-3, 3]]


def test_a_conv1d_is_turned_once_whichever_way_its_library_stores_it(source, imported):
    tensors, packed = gptq(4)
    codes, scale = fp8(4, 8), scales(4, 1)
    save(source, tensors, prefix="h.0.c_fc.")
    save(source, {"weight": codes, "weight_scale": scale}, "b.safetensors", "h.1.c_fc.")
    config = {"model_type": "gpt2", "quantization_config": {"quant_method": "gptq"}}
    (source / "config.json").write_text(json.dumps(config))
    _, store = imported(recipes=[])
    first, second = (
        store.tensor(i) for (i,) in rows(store, "select tensor_id from tensors order by layer")
    )
    assert torch.equal(first, packed)
    assert torch.equal(second, (codes.float() * scale).T)


def test_a_weight_waits_for_the_shard_that_holds_its_scale(source, imported):
    codes, scale, zero = ints(4, 8, dtype=torch.int8), scales(4, 1), ints(4, 1, dtype=torch.int8)
    shards = {"fc.weight": "a.safetensors", "fc.weight_scale": "a.safetensors"}
    shards["fc.weight_zero_point"] = "b.safetensors"
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    save(source, {"weight": codes, "weight_scale": scale}, "a.safetensors")
    result, _ = imported("a.safetensors")
    assert "weight_zero_point is in a shard that was not read" in result.skipped[0].reason
    save(source, {"weight_zero_point": zero}, "b.safetensors")
    _, store = imported(recipes=[])
    [(tensor_id,)] = rows(store, "select tensor_id from tensors")
    assert torch.equal(store.tensor(tensor_id), (codes.float() - zero) * scale)


def test_a_changed_scale_in_another_file_is_not_already_there(source, imported):
    save(source, {"weight": fp8(2, 2)}, "a.safetensors")
    save(source, {"weight_scale": scales()}, "b.safetensors")
    imported(recipes=[])
    assert imported()[0].already_there == 1
    save(source, {"weight_scale": scales()}, "b.safetensors")
    assert "--step" in imported()[0].skipped[0].reason


def test_a_scale_is_not_borrowed_from_another_model(source):
    save(source, {"weight": fp8(2, 2), "weight_scale": scales()}, "a.safetensors")
    save(source, {"weight": fp8(2, 2)}, "b.safetensors")
    assert [skipped.file for skipped in scanned(source)[1]] == ["b.safetensors"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["torch", "distributed"])
def test_torch_files_and_distributed_checkpoints_are_scaled_too(source, kind):
    codes, scale = fp8(192, 256), scales(2, 2)
    content = {"net": {"weight": codes, "weight_scale_inv": scale}}
    if kind == "torch":
        torch.save(content, source / "a.pt")
    else:
        dcp.save(content, checkpoint_id=source, no_dist=True)
    assert torch.equal(tensors_in(source)["net.weight"], tiled(codes, scale, 128, 128))


def test_scales_that_no_weight_needs_are_left_out(source):
    tensors = {"q.weight": torch.ones(2, 2), "q.weight_scale": scales(2, 1), "q.bias": scales(2)}
    tensors |= {"q.input_scale": scales(1, 1), "k_scale": scales(), "v_zero_point": ints()}
    save(source, tensors, **compressed(num_bits=8))
    entries, [skipped] = scanned(source)
    assert entries.keys() == {"fc.q.weight", "fc.q.bias"}
    assert not skipped.failed


def test_a_plain_model_keeps_parameters_with_such_names(source):
    names = "weight scale scales input_scale W_q codebooks out_proj out_proj_scale weight_g"
    tensors = {name: torch.rand(2, 2) for name in names.split()}
    tensors |= {"mask.bias": ints(1, 1, 4, 4), "ids.position_ids": ints(1, 4, dtype=torch.int64)}
    save(source, tensors)
    assert tensors_in(source).keys() == {f"fc.{name}" for name in tensors}


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
REFUSED = [
    ("has no scale", {"weight": fp8(4, 4)}, {}),
    ("has no scale", {"weight": ints(4, 4, dtype=torch.int8)}, {}),
    ("has no scale", {"down_proj": fp8(2, 4, 4)}, {}),
    ("is missing", {"weight_scale_inv": scales(2, 2)}, {}),
    ("is missing", {"scales": scales(2, 2)}, {"quant_method": "gptq"}),
    ("weight (float32)", {"weight": fp8(4, 4).float(), "weight_scale_inv": scales(1, 1)}, {}),
    ("weight_min", {"weight": fp8(4, 4), "weight_scale": scales(), "weight_min": scales()}, {}),
    ("config.json", {"weight": fp8(4, 4), "scale": scales()}, {}),
    ("config.json", {"weight": fp8(200, 200), "weight_scale_inv": scales(4, 4)}, {}),
    ("128 × 128", {"weight": fp8(256, 256), "weight_scale_inv": scales(4, 4)}, BLOCK_FP8),
    ("tile", {"down_proj": fp8(2, 4, 4), "down_proj_weight_scale": scales(2, 4)}, {}),
    ("codes of uint8", {"weight": ints(4, 8), "weight_scale": ints(4, 1, dtype=E4M3)}, {}),
    ("codes of uint8", {"weight": ints(4, 128), "weight_scale": scales(8, 1)}, {}),
    ("zero points", {"weight": fp8(4, 4), "weight_scale": scales()}, compressed(symmetric=False)),
    ("awq or gptq", {k: x for k, x in gptq(4)[0].items() if k != "g_idx"}, {}),
    ("'marlin'", gptq(4)[0], {"quant_method": "gptq", "checkpoint_format": "marlin"}),
    ("'gemv'", gptq(4)[0], {"quant_method": "awq", "version": "gemv"}),
    ("'bitnet'", {"weight": torch.ones(4, 4)}, {"quant_method": "bitnet"}),
    ("malformed", {"weight": fp8(4, 4)}, {"quant_method": "fp8", "weight_block_size": 128}),
    ("GPU", {"weight": ints(4, 4).char(), "SCB": scales(4), "weight_format": ints() + 1}, {}),
    ("AQLM", {"codes": ints(4, 4), "codebooks": scales(4, 4), "scales": scales(4, 1)}, {}),
    ("w_int8", {"w_int8": ints(4, 4).char(), "w_scale": scales(4, 1)}, {}),
    ("HQQ", {"W_q": ints(4, 4), "scale": scales(4, 1), "zero": scales(4, 1)}, {}),
    ("MLX", {"weight": ints(4, 4).int(), "scales": scales(4, 1), "biases": scales(4, 1)}, {}),
    ("Quanto", {"weight._data": ints(4, 4), "weight._scale": scales(4, 1)}, {}),
    ("torchao", {"_weight_qdata": fp8(4, 4), "_weight_scale": scales(4, 1)}, {}),
    ("bitmask", {"compressed": scales(4, 2), "bitmask": ints(4, 1), "shape": ints(2, 1)}, {}),
]  # fmt: skip


@pytest.mark.parametrize(("cause", "tensors", "config"), REFUSED, ids=[row[0] for row in REFUSED])
def test_what_cannot_be_decoded_is_refused_by_name(source, imported, cause, tensors, config):
    save(source, tensors, **config)
    result, _ = imported()
    assert result.imported == 0
    [skipped] = result.skipped
    assert skipped.failed
    assert cause in skipped.reason


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_torchao_weight_is_refused_by_name(source, imported, zipped):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False))
    quantize_(model, Int8WeightOnlyConfig())
    torch.save(model.state_dict(), source / "a.pt", _use_new_zipfile_serialization=zipped)
    result, _ = imported()
    assert result.imported == 0
    assert "Int8Tensor" in result.skipped[0].reason
