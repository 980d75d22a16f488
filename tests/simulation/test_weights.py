"""Weight-only integer groups, against DeepSpeed's own quantizer. `-s` prints the differences."""

import copy
import functools
import json

import pytest
import torch
from torch import nn

import numscope
from numscope.errors import InputError
from tests.capture.loops import language_loss, tiny
from tests.marks import thorough
from tests.pretrained import SMOLLM2, load, token_batches
from tests.simulation.oracles import assert_equal, deepspeed_rounded, heavy, mxfp8, results

FORMATS = pytest.mark.parametrize(("bits", "dimension"), [(4, 0), (4, 1), (8, 0), (8, 1)])


def config_of(bits=4, dimension=1, size=64):
    return {"num_bits": bits, "group_size": size, "group_dim": dimension, "symmetric": False}


def post_init(**keys):
    return {"weight_quantization": {"post_init_quant": keys}}


def rounded_by_deepspeed(model, config, keys=("",)):
    twin = copy.deepcopy(model)
    for name, module in twin.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding) and any(key in name for key in keys):
            # A parameter of its own: a tied one must not be rounded twice.
            module.weight = nn.Parameter(deepspeed_rounded(module.weight, config))
    return twin


def stack(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.ModuleDict({"fc": nn.Sequential(*(nn.Linear(128, 128) for _ in range(5)))}).to(dtype)


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_five_stacked_linears(bits, dimension, dtype):
    model, config = stack(dtype), config_of(bits, dimension)
    x = torch.randn(16, 128).to(dtype)
    with numscope.simulate(model, post_init(fc=config)):
        found = model.fc(x)
    assert torch.equal(found, rounded_by_deepspeed(model, config).fc(x))
    difference = (found - model.fc(x)).abs().mean().item()
    print(f"\nstack, {dtype}, INT{bits}, group_dim {dimension}: {difference:.3g}")
    assert 0 < difference < 0.2 / 2**bits


@functools.cache
def language_model():
    model, [tokens] = load(SMOLLM2).requires_grad_(False), token_batches(SMOLLM2, 1, 1, 64)
    return model, tokens, model(tokens).logits


@pytest.mark.parametrize(
    ("bits", "dimension"), [thorough(4, 0), thorough(4, 1), thorough(8, 0), (8, 1)]
)
def test_a_real_language_model(bits, dimension):
    (model, tokens, plain), config = language_model(), config_of(bits, dimension)
    with numscope.simulate(model, {"weight_quantization": {"quantized_initialization": config}}):
        found = model(tokens).logits
    with torch.no_grad():
        assert torch.equal(found, rounded_by_deepspeed(model, config)(tokens).logits)
    difference = (found - plain).abs().mean().item()
    print(f"\nSmolLM2, INT{bits}, group_dim {dimension}: {difference:.3g}")
    assert difference > 0


def test_it_equals_a_model_that_deepspeed_converted():
    from deepspeed.inference.quantization.quantization import _init_group_wise_weight_quantization

    model, x = stack(torch.float16), torch.randn(16, 128).half()
    # Along this dimension DeepSpeed needs no CUDA kernel.
    config = post_init(**{"fc.1": config_of(4, 0, 32), "fc.3": config_of(8, 0)})
    theirs = _init_group_wise_weight_quantization(copy.deepcopy(model), config)
    with numscope.simulate(model, config):
        assert torch.equal(model.fc(x), theirs.fc(x))


def test_a_whole_deepspeed_file_selects_by_parts_of_names(tmp_path, warnings_of):
    config, keys = config_of(size=16), ["q_proj", "embed_tokens", "mlp.", "Dense"]
    rest = {"fp16": {"enabled": True}, "zero_optimization": {"stage": 3}, "train_batch_size": 8}
    text = json.dumps(rest | post_init(**dict.fromkeys(keys, config)), indent="\t")
    (tmp_path / "ds.json").write_text("// From https://example.org\n" + text)
    model = tiny("llama")
    with numscope.simulate(model, tmp_path / "ds.json"):
        found = language_loss(model, 0)
    # The head is tied to the embedding, but is not named.
    assert found == language_loss(rounded_by_deepspeed(model, config, keys), 0)
    assert "QUANTIZE NOTHING: 'Dense'." in warnings_of()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (post_init(**{"fc": config_of(), "c.1": config_of()}), "fc.1 matches both 'fc' and 'c.1'"),
        (post_init(fc=config_of(size=48)), "fc.0: DeepSpeed needs whole groups, and 48 does not"),
        (post_init(dense=config_of()), "rounds nothing"),
    ],
)
def test_what_deepspeed_would_refuse_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        numscope.simulate(stack(), config)


@pytest.mark.parametrize("bits", [2, 3, 6])
@pytest.mark.parametrize("axis", [-1, 0])
def test_other_widths_follow_the_same_formula(bits, axis):
    table = nn.Embedding(96, 64)
    groups = (table.weight.T if axis == 0 else table.weight).unflatten(1, (-1, 32))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scale = (2**bits - 1) / (high - low)
    expected = (((groups - low) * scale).round() / scale + low).flatten(1)
    with numscope.simulate(table, weights={"*": {"bits": bits, "group": 32, "axis": axis}}):
        assert torch.equal(table(torch.arange(96)), expected.T if axis == 0 else expected)


def test_gradients_see_the_stored_weight_and_pass_straight_through():
    layer, x = nn.Linear(128, 64, bias=False), heavy(8, 128)
    twin = rounded_by_deepspeed(layer, config_of())
    with numscope.simulate(layer, weights={"*": "int4"}):
        found = results(layer, x, parameters=[layer.weight])
    assert_equal(found, results(twin, x, parameters=[twin.weight]))
    with numscope.simulate(layer, "mxfp8", weights={"*": "int4"}):
        assert torch.equal(layer(x), mxfp8(x) @ mxfp8(twin.weight.detach()).T)


def test_conv1d_and_experts_are_grouped_along_their_inputs():
    from transformers.pytorch_utils import Conv1D

    layer, x = Conv1D(32, 128), heavy(8, 128)
    with numscope.simulate(layer, weights={"*": {"bits": 4}}):
        found = layer(x)
    weight = deepspeed_rounded(layer.weight.T.contiguous(), config_of())
    torch.testing.assert_close(found, x @ weight.T)

    model, twin = tiny("mixtral"), tiny("mixtral")
    for name, stacked in twin.named_parameters():
        for matrix in stacked.data if "experts" in name else ():
            matrix.copy_(deepspeed_rounded(matrix, config_of(size=16)))
    with numscope.simulate(model, weights={"*.experts": {"bits": 4, "group": 16}}):
        found = model(torch.arange(12)[None]).logits
    torch.testing.assert_close(found, twin(torch.arange(12)[None]).logits, atol=1e-6, rtol=0)
