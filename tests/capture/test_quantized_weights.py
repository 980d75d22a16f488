"""A weight that is already quantized is captured and simulated as the values that it stands for."""

import weakref

import pytest
import torch
import torch.nn.functional as functional
from torch import nn
from torch.utils.checkpoint import checkpoint

import numscope
from numscope import capture
from tests.capture.loops import LINEAR_ROLES, captured, value
from tests.products import random

SIZE = 64


class Dequantizing(nn.Module):
    def __init__(self, multiply, buffers=(), **tensors):
        super().__init__()
        self.multiply = multiply
        for name, tensor in tensors.items():
            if name in buffers:
                self.register_buffer(name, tensor)
            else:
                setattr(self, name, nn.Parameter(tensor, requires_grad=False))

    def forward(self, x):
        return self.multiply(self, x)


def fp8_checkpoint():
    def multiply(own, x):
        scales = own.weight_scale_inv.repeat_interleave(32, 0).repeat_interleave(32, 1)
        return functional.linear(x, own.weight.to(x).mul_(scales))

    codes = (100 * random(1, SIZE, SIZE)).to(torch.float8_e4m3fn)
    return Dequantizing(multiply, weight=codes, weight_scale_inv=random(2, 2, 2).abs() / 100)


def integers(*shape, dtype):
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype, generator=generator)


def like_gptq():
    def multiply(own, x):
        codes = own.qweight[:, None] >> torch.arange(0, 32, 4)[:, None] & 15
        return x @ ((codes.view(2, 32, SIZE) - 8) * own.scales[:, None]).view(SIZE, SIZE)

    tensors = {"qweight": integers(8, SIZE, dtype=torch.int32), "scales": random(2, 2, SIZE)}
    return Dequantizing(multiply, tensors, **tensors)


TABLE = random(3, 16)


def looked_up_on_the_left():
    def multiply(own, x):
        halves = torch.stack([own.codes >> 4, own.codes & 15], -1)
        return (TABLE[halves.long()].view(SIZE, SIZE) @ x.mT).mT

    return Dequantizing(multiply, ["codes"], codes=integers(SIZE, SIZE // 2, dtype=torch.uint8))


def linear():
    torch.manual_seed(0)
    return nn.Linear(SIZE, SIZE, bias=False)


def torchao(config):
    from torchao import quantization

    quantization.quantize_(layer := linear(), getattr(quantization, config)())
    return layer


def torchao_nf4(in_function):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    multiply = linear_nf4 if in_function else functional.linear
    weight = to_nf4(linear().weight.data, 32, 16)
    return Dequantizing(lambda own, x: multiply(x, own.weight), weight=weight)


def bitsandbytes():
    library = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    return library.nn.Linear4bit(SIZE, SIZE, bias=False, quant_type="nf4").to("cpu")


LAYERS = {
    "FP8 checkpoint": fp8_checkpoint,
    "like GPTQ": like_gptq,
    "looked up, on the left": looked_up_on_the_left,
    "torchao int8": lambda: torchao("Int8WeightOnlyConfig"),
    "torchao float8": lambda: torchao("Float8WeightOnlyConfig"),
    "torchao NF4": lambda: torchao_nf4(in_function=False),
    "torchao's linear_nf4": lambda: torchao_nf4(in_function=True),
    "bitsandbytes": bitsandbytes,
}


def run(layer):
    x = random(0, 2, 20, SIZE).requires_grad_()
    (output := layer(x)).backward(random(4, *output.shape))
    return output, x.grad


def plain_twin(layer):
    """The identity's product with a weight is that weight, whatever holds it."""
    twin = linear().requires_grad_(False)
    twin.weight.copy_(layer(torch.eye(SIZE).requires_grad_()).detach().T)
    return twin


@pytest.mark.parametrize("name", LAYERS)
def test_it_equals_a_frozen_linear_layer_of_its_values(name):
    layer = LAYERS[name]()
    twin, plain = plain_twin(layer), run(layer)
    with captured(layer, raw=True, recipes=["mxfp4"], watch=True) as sink:
        assert all(map(torch.equal, run(layer), plain))
    with captured(twin, raw=True, recipes=["mxfp4"]) as wanted:
        run(twin)
    assert sink.missed == []
    assert [weight.name for weight in sink.capture.coverage() if weight.captured] in (
        ["weight"],
        [],
    )
    for role in LINEAR_ROLES[:-1]:
        torch.testing.assert_close(value(sink, "", role), value(wanted, "", role))
    scores = [{row.gemm: row.score for row in each.sensitivity} for each in (sink, wanted)]
    assert list(scores[0]) == ["fprop", "dgrad"]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    with numscope.simulate(layer, "mxfp4"), numscope.simulate(twin, "mxfp4"):
        torch.testing.assert_close(rounded := run(layer), run(twin))
    assert not any(map(torch.allclose, rounded, plain))


def test_quantized_experts_are_told_apart():
    def multiply(own, x):
        return sum(x @ (own.codes[e].float() * own.scales[e]).T for e in (2, 0))

    codes, scales = integers(3, SIZE, SIZE, dtype=torch.int8), random(2, 3, SIZE, 1)
    layer = Dequantizing(multiply, codes=codes, scales=scales)
    with captured(layer, raw=True, recipes=[]) as sink:
        run(layer)
    for expert in (0, 2):
        weight = value(sink, "", "weight", expert=expert, name="codes")
        assert torch.equal(weight, codes[expert] * scales[expert])


def test_codes_that_are_copied_for_each_token_are_missed():
    def multiply(own, x):
        return torch.bmm(x, own.codes[torch.tensor([1, 1])].float())

    layer = Dequantizing(multiply, codes=integers(2, SIZE, SIZE, dtype=torch.int8))
    with numscope.capture.attach(layer, sink := numscope.capture.MemorySink(), recipes=[]):
        run(layer)
    assert [record for record in sink.tensors if record.site.role == "weight"] == []
    assert [miss.module for miss in sink.missed] == [""]


def test_scores_let_a_checkpoint_free_the_dequantized_weight():
    made = []

    def multiply(own, x):
        made.append(weakref.ref(weight := own.weight.float()))
        return functional.linear(x, weight)

    layer = Dequantizing(multiply, weight=integers(SIZE, SIZE, dtype=torch.int8))
    with captured(layer, recipes=["mxfp4"]) as sink:
        output = checkpoint(layer, random(0, 8, SIZE).requires_grad_(), use_reentrant=False)
        assert made[0]() is None
        output.square().sum().backward()
    assert [row.gemm for row in sink.sensitivity if row.score] == ["fprop", "dgrad"]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x, factor):
        ctx.save_for_backward(weight, x)
        ctx.factor, y = factor, x @ weight.T
        return y if factor == 1 else y * factor

    @staticmethod
    def backward(ctx, gradient):
        (weight, x), gradient = ctx.saved_tensors, gradient * ctx.factor
        return gradient.T @ x, gradient @ weight, None


class InFunction(nn.Linear):
    factor = 1

    def forward(self, x):
        return Product.apply(self.weight, x, self.factor)


def run_compiled(layer):
    torch.compiler.reset()
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with capture.attach(layer, sink := capture.MemorySink(), raw=True, recipes=["fp8"]):
        (y := layer(x)).backward(y.detach())
    return sink, x, y


@pytest.mark.parametrize("build", [lambda: torchao_nf4(True), lambda: InFunction(64, 32)])
def test_a_compiled_function_has_its_gradients(build):
    sink, x, y = run_compiled(layer := build())
    assert not sink.missed
    assert torch.equal(value(sink, "", "grad_output"), y)
    assert torch.equal(value(sink, "", "grad_input"), x.grad)
    assert {score.gemm for score in sink.sensitivity} >= {"fprop", "dgrad"}
    if layer.weight.requires_grad:
        assert torch.equal(value(sink, "", "grad_weight"), layer.weight.grad)


def test_a_compiled_function_that_changes_its_product_is_missed():
    layer = InFunction(64, 32)
    layer.factor = 2
    missed = {miss.role for miss in run_compiled(layer)[0].missed}
    assert missed == {"grad_output", "grad_input", "grad_weight"}
