"""The preset `te_block` rounds as TransformerEngine's `Float8BlockScaling` does."""

import pytest
import torch

import numscope
from numscope.formats import PRESETS, Gemm
from numscope.formats.roles import ROLES
from tests import te_on_cpu
from tests.stacks.processes import on_stack


@on_stack
def under_te(operands):
    """A layer's three products, and the operands as TransformerEngine's own Python reads them."""
    te = te_on_cpu.load()
    from transformer_engine.common.recipe import Float8BlockScaling

    x, layer = operands["input"].requires_grad_(), te.Linear(272, 144, bias=False)
    layer.weight.data.copy_(operands["weight"])
    with te.autocast(recipe=Float8BlockScaling()):
        y = layer(x)
    y.backward(operands["grad_output"])
    quantizers = [*layer.quantizers["scaling_fwd"][:2], layer.quantizers["scaling_bwd"][0]]
    decoded = {}
    for (role, tensor), quantizer in zip(operands.items(), quantizers, strict=True):
        for axis in (-1, 0):
            quantizer.set_usage(rowwise=axis == -1, columnwise=axis == 0)
            decoded[role, axis] = quantizer(tensor.detach()).dequantize()
    return dict(zip(Gemm, (y.detach(), x.grad, layer.weight.grad), strict=True)), decoded


@pytest.fixture(scope="module")
def operands():
    """Ragged blocks, whose magnitudes differ so much that a wrong block flushes other values."""
    torch.manual_seed(0)
    shapes = {"input": (160, 272), "weight": (144, 272), "grad_output": (160, 144)}
    return {role: torch.randn(s) * (3 * torch.randn(s)).exp() for role, s in shapes.items()}


def test_te_block_gives_each_operand_and_product_of_float8_block_scaling(operands):
    products, decoded = under_te(operands)
    for gemm in Gemm:
        pair = []
        for role in gemm.operands:
            recipe, axis = PRESETS["te_block"].of(gemm).recipe_for(role), ROLES[role].axes[gemm]
            ours = numscope.quantize(operands[role], recipe, axis=axis)
            assert torch.equal(ours, decoded[role, axis]), (gemm, role)
            pair.append(ours if axis == -1 else ours.T)
        expected = pair[0] @ pair[1].T
        assert (products[gemm] - expected).norm() < 1e-6 * expected.norm(), gemm
