"""An einsum, a convolution or a weight on the left is rounded as the linear layers that it is."""

import pytest
import torch
from torch import nn

import numscope
from numscope.simulation import replacements
from tests.capture.loops import value
from tests.products import FORMS, as_linear_layers, random, stacked

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("plan", [{"default": "mxfp4"}, {"weights": {"*": "mxfp4"}}], ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_all_three_gemms_equal_those_of_linear_layers(name, plan):
    form = FORMS[name]
    with numscope.simulate(model := form.build(), **plan):
        x, output, _ = form.run(model)
    wanted = []
    for layer, rows, gradient in as_linear_layers(form):
        with numscope.simulate(layer, **plan):
            (y := layer(rows)).backward(gradient)
        assert not torch.allclose(y, layer(rows), atol=1e-3)
        wanted.append((y, layer.weight.grad, rows.grad))
    outputs, of_weights, of_rows = map(torch.stack, zip(*wanted, strict=True))
    torch.testing.assert_close(stacked(form.of_output, output), outputs)
    torch.testing.assert_close(stacked(form.of_weight, model.weight.grad), of_weights)
    torch.testing.assert_close(
        x.grad, torch.autograd.grad(stacked(form.of_input, x), x, of_rows)[0]
    )


def test_large_patches_are_unfolded_again_for_backward_with_the_same_noise(monkeypatch):
    def run():
        torch.manual_seed(0)
        layer, saved = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect", groups=2), []
        x = random(0, 2, 8, 6, 6).requires_grad_()
        with (
            numscope.simulate(layer, "mxfp8:rounding=stochastic"),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        ):
            (output := layer(x)).relu_().square().sum().backward()
        assert (output - layer(x).relu()).norm() < 0.1 * output.norm()
        return max(map(torch.numel, saved)), [x.grad, layer.weight.grad, layer.bias.grad]

    patches, wanted = run()
    monkeypatch.setattr(replacements, "MAX_KEPT", 0)
    padded_input, found = run()
    assert (patches, padded_input) == (2 * 36 * 8 * 9, 2 * 8 * 64)
    assert all(map(torch.equal, found, wanted))


def test_capture_sees_a_simulated_convolution_under_autocast():
    layer, x = nn.Conv1d(8, 4, 4, stride=4), random(0, 2, 8, 16).requires_grad_()
    with (
        numscope.simulate(layer, "mxfp4"),
        numscope.capture.attach(
            layer, sink := numscope.capture.MemorySink(), raw=True, strict=True, recipes=["fp8"]
        ),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(x)
        output.square().sum().backward()
    assert output.dtype == torch.bfloat16
    assert torch.equal(value(sink, "", "output"), output.mT)
    assert torch.equal(value(sink, "", "grad_weight").float(), layer.weight.grad.flatten(1))
    assert len(sink.sensitivity) == 3


def test_a_depthwise_convolution_is_left_alone(warnings_of):
    model, x = nn.Sequential(nn.Conv1d(4, 8, 3, groups=4), nn.Linear(6, 6)), random(0, 2, 4, 8)
    with numscope.simulate(model[1], "mxfp4"):
        wanted = model(x)
    with numscope.simulate(model, "mxfp4"):
        assert torch.equal(model(x), wanted)
    assert warnings_of() == ""
