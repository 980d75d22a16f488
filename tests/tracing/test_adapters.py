"""Layers that multiply inside an autograd.Function: those of known libraries, and a user's own."""

import pytest
import torch
from torch import nn

import numscope
from numscope import capture
from numscope.errors import InputError
from tests.capture.loops import LINEAR_ROLES, captured, find, inputs, value
from tests.capture.test_values import assert_is_a_linear_layer
from tests.health.watching import of_kind, watched
from tests.simulation.oracles import assert_same_but_for_order, heavy, results


class Kernel(torch.autograd.Function):
    """It takes the weight first, and multiplies where no torch function mode can see."""

    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(weight, x)
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)

    @staticmethod
    def backward(ctx, gradient):
        weight, x = ctx.saved_tensors
        return gradient.T @ x, gradient @ weight


class Matmul(Kernel):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(weight, x)
        return x @ weight.T


class Unusual(Matmul):
    @staticmethod
    def backward(ctx, gradient):
        weight, x = ctx.saved_tensors
        return (x.T @ gradient).T, gradient @ weight


def new_layer(function, shape=(3, 8)):
    """Each is of a class of its own, so that no test sees another's adapter."""

    class FastLinear(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(inputs(1, shape))

        def forward(self, x):
            return function.apply(self.weight, x)

    return FastLinear()


def registered(function, shape=(3, 8), **options):
    layer = new_layer(function, shape)
    options |= {"input_index": 1, "uses_torch_matmul": function is not Kernel}
    capture.register_adapter(type(layer), function, **options)
    return layer


def with_index_7(function):
    layer = new_layer(function)
    capture.register_adapter(type(layer), function, input_index=7, uses_torch_matmul=True)
    return layer


def by_its_boundary(function):
    capture.register_adapter(type(layer := new_layer(function)))
    return layer


@pytest.mark.parametrize("function", [Kernel, Matmul])
def test_without_an_adapter_the_layer_is_missed(function):
    with capture.attach(layer := new_layer(function), sink := capture.MemorySink()):
        layer(inputs(0)).sum().backward()
    assert "" in {miss.module for miss in sink.missed}


@pytest.mark.quick
@pytest.mark.parametrize("function", [Kernel, Matmul])
@pytest.mark.parametrize("build", [registered, by_its_boundary])
def test_a_registered_layer_gives_its_six_tensors(build, function):
    layer, x = build(function), inputs(0)
    with captured(layer, raw=True) as sink:
        (y := layer(x)).square().sum().backward()
    expected = x, layer.weight, y, 2 * y, x.grad, layer.weight.grad
    for role, tensor in zip(LINEAR_ROLES, expected, strict=True):
        assert torch.equal(value(sink, "", role), tensor), role
    assert sink.missed == []


def with_forward(layer, forward):
    type(layer).forward = forward
    return layer


def in_two_chunks(function):
    def forward(self, x):
        return torch.cat([function.apply(self.weight, chunk) for chunk in x.split([2, 3])])

    return with_forward(registered(function), forward)


def missed_roles(sink):
    return {miss.role for miss in sink.missed}


def test_each_call_of_a_function_has_its_own_gradients():
    with captured(layer := in_two_chunks(Matmul), raw=True) as sink:
        layer(inputs(0)).square().sum().backward()
    for call in (0, 1):
        assert_is_a_linear_layer({role: value(sink, "", role, call=call) for role in LINEAR_ROLES})


def test_gradients_of_several_hidden_calls_are_missed():
    with capture.attach(layer := in_two_chunks(Kernel), sink := capture.MemorySink(), strict=True):
        layer(inputs(0)).sum().backward()
    assert missed_roles(sink) == set(LINEAR_ROLES[3:])
    assert not find(sink, "", "grad_output")


def test_a_second_product_in_one_call_does_not_get_the_calls_gradients():
    class Chunked(Matmul):
        @staticmethod
        def forward(ctx, weight, x):
            ctx.save_for_backward(weight, x)
            return torch.cat([chunk @ weight.T for chunk in x.split([2, 3])])

    with capture.attach(layer := registered(Chunked), sink := capture.MemorySink(), strict=True):
        layer(inputs(0)).sum().backward()
    assert missed_roles(sink) == set(LINEAR_ROLES[3:])
    assert not find(sink, "", "grad_output", call=1)


def test_a_product_outside_the_function_has_its_own_gradients():
    def forward(self, x):
        return Matmul.apply(self.weight, x) + 3 * (x @ self.extra.T)

    layer = with_forward(registered(Matmul), forward)
    layer.extra = nn.Parameter(inputs(2, (3, 8)))
    with captured(layer, raw=True) as sink:
        layer(inputs(0)).square().sum().backward()
    for name, parameter in layer.named_parameters():
        assert torch.allclose(value(sink, "", "grad_weight", name=name), parameter.grad), name


class TakesTranspose(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(weight, x)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        weight, x = ctx.saved_tensors
        return x.T @ gradient, gradient @ weight.T


@pytest.mark.parametrize(
    ("function", "forward"),
    [
        (Matmul, lambda self, x: Matmul.apply(self.weight.bfloat16(), x.bfloat16())),
        (TakesTranspose, lambda self, x: TakesTranspose.apply(self.weight.t(), x)),
    ],
)
def test_a_weight_that_is_cast_or_transposed_first_keeps_its_gradient(function, forward):
    with captured(layer := with_forward(registered(function), forward), raw=True) as sink:
        layer(inputs(0)).square().sum().backward()
    assert torch.equal(value(sink, "", "grad_weight").float(), layer.weight.grad)


def test_a_weight_stored_as_input_by_output_has_its_gradient_turned_too():
    with captured(layer := registered(TakesTranspose, (8, 3)), raw=True) as sink:
        layer(inputs(0)).square().sum().backward()
    assert torch.equal(value(sink, "", "grad_weight"), layer.weight.grad.T)


def test_a_hidden_product_with_a_weight_stored_as_input_by_output_is_missed():
    capture.register_adapter(type(layer := new_layer(TakesTranspose, (8, 3))))
    with capture.attach(layer, sink := capture.MemorySink(), strict=True):
        layer(inputs(0)).sum().backward()
    assert missed_roles(sink) == {"weight"}
    assert not find(sink, "", "weight")


def test_the_gradient_of_a_weight_that_is_changed_first_is_missed():
    layer = with_forward(registered(Kernel), lambda self, x: Kernel.apply(2 * self.weight, x))
    with capture.attach(layer, sink := capture.MemorySink(), strict=True):
        layer(inputs(0)).sum().backward()
    assert missed_roles(sink) == {"grad_weight"}


@pytest.mark.parametrize("index", [0, 7])
def test_a_wrong_input_index_is_named_and_records_nothing_false(index):
    capture.register_adapter(type(layer := new_layer(Kernel)), Kernel, input_index=index)
    with capture.attach(layer, sink := capture.MemorySink(), strict=True):
        layer(inputs(0)).sum().backward()
    [miss] = sink.missed
    assert "input_index" in miss.message
    assert not find(sink, "", "grad_input")


def test_a_subclass_has_its_bases_adapter():
    class Child(type(registered(Kernel))):
        pass

    with captured(layer := Child()) as sink:
        layer(inputs(0)).sum().backward()
    assert {record.site.role for record in sink.tensors} >= set(LINEAR_ROLES)


def test_a_dummy_gradient_is_not_recorded():
    layer = registered(Kernel, fused_wgrad=["accumulates"])
    layer.accumulates = True
    with captured(layer) as sink:
        layer(inputs(0)).sum().backward()
    assert find(sink, "", "grad_input")
    assert not find(sink, "", "grad_weight")


def test_watch_takes_a_registered_layer_as_one_product():
    layer = registered(Kernel)
    # With a child, it would otherwise be a container, whose own gradients are not watched.
    layer.quantizer = nn.Identity()
    with watched(layer, start_step=1) as sink:
        (layer(inputs(0) * 1e30)).backward(torch.full((5, 3), 1e30))
    [event] = of_kind(sink, "first_nonfinite")
    assert (event.module, event.role) == ("", "grad_weight")


@pytest.mark.parametrize("shape", [(64, 32), (32, 32)])
@pytest.mark.parametrize("plan", ["mxfp4", {"default": {"wgrad": "te_current"}}])
def test_a_registered_layer_is_simulated_like_a_linear_layer(plan, shape):
    layer, twin, x = registered(Matmul, shape), nn.Linear(32, shape[0], bias=False), heavy(32, 32)
    twin.weight.data.copy_(layer.weight)
    found = []
    for each in (layer, twin):
        with numscope.simulate(each, plan):
            found.append(results(each, x, parameters=[each.weight]))
    assert_same_but_for_order(*found)


@pytest.mark.parametrize(
    ("build", "function", "message"),
    [
        (new_layer, Matmul, "whose backward pass is its own"),
        (registered, Kernel, "FastLinear is a fused kernel"),
        (registered, Unusual, "Unusual has a product that is not known"),
        (with_index_7, Matmul, "Correct `input_index`"),
    ],
)
def test_what_cannot_be_rounded_is_refused(build, function, message):
    layer = build(function)
    with pytest.raises(InputError, match=message), numscope.simulate(layer, "fp8"):
        layer(inputs(0)).sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": nn.Linear(2, 2)}, "subclass of nn.Module, not Linear"),
        ({"layer": nn.Module}, "your subclass of nn.Module"),
        ({"function": Kernel.apply}, "subclass of autograd.Function"),
        ({"input_index": -1}, "counts tensor arguments from 0"),
        ({"input_index": "x"}, "counts tensor arguments from 0"),
        ({"uses_torch_matmul": "yes"}, "True or False"),
        ({"fused_wgrad": "accumulates"}, "a list of the layer's attributes"),
        ({"function": None, "uses_torch_matmul": True}, "Pass it as `function`"),
    ],
)
def test_a_bad_adapter_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        capture.register_adapter(
            **{"layer": type(new_layer(Kernel)), "function": Kernel} | arguments
        )


def test_deepspeeds_zero_3_linear(monkeypatch):
    zero = pytest.importorskip("deepspeed.runtime.zero.linear")
    monkeypatch.setattr(nn.functional, "linear", zero.zero3_linear_wrap)
    model = nn.Linear(8, 3)
    with captured(model, raw=True) as sink:
        model(inputs(0)).square().sum().backward()
    assert_is_a_linear_layer({role: value(sink, "", role) for role in LINEAR_ROLES}, model.bias)
