"""What cannot be simulated is refused by name, and runs as ever once it is excluded."""

import pytest
import torch
import torch.nn.functional as functional
from torch import nn
from torch.nn.utils import parametrizations

import numscope
from numscope.errors import InputError
from tests.capture.loops import inputs, mlp
from tests.simulation.oracles import assert_same_but_for_order, mxfp4


class Odd(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.weight, self.how = nn.Parameter(torch.randn(8, 8)), how

    def forward(self, x):
        return self.how(x, self.weight)


class OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


class Opaque(nn.Linear):
    def forward(self, x):
        return (x[:, None] * self.weight).sum(-1)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class CheckpointOfItsOwn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach().requires_grad_()
        return module(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.module(ctx.x).backward(gradient)
        return None, ctx.x.grad


# Bound now, before any simulation can follow them.
early_checkpoint, early_own_backward = CheckpointOfItsOwn.apply, OwnBackward.apply


def by_hand(x, _):
    x = x[None, None]
    return ((x[..., None, :] * x[:, :, None]).sum(-1).softmax(-1) @ x)[0, 0]


CASES = {
    "einsum": (lambda: Odd(lambda x, w: torch.einsum("ti,oi,to->to", x, w, x)), "goes into einsum"),
    "aten": (lambda: Odd(torch.ops.aten.mm.default), "goes into mm"),
    "lstm": (lambda: Recurrent(8, 8), "goes into lstm"),
    "own backward": (lambda: Odd(lambda x, w: OwnBackward.apply(x, w)), "inside OwnBackward"),
    "own backward, bound early": (lambda: Odd(early_own_backward), "inside OwnBackward"),
    "opaque": (lambda: Opaque(8, 8), "where torch does not see it"),
    # torch 2.16 keeps TorchScript, but no longer as `torch.jit.script`.
    "script": (lambda: torch.jit._script.script(nn.Linear(8, 8)), "TorchScript"),
    "no softmax": (lambda: Odd(lambda x, _: x @ x.T @ x), "no softmax follows"),
    "einsum attention": (
        lambda: Odd(lambda x, _: torch.einsum("htd,hsd->ts", x[None], x[None])),
        "two activations with einsum",
    ),
    "scores by hand": (lambda: Odd(by_hand), "no matmul gave its scores"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_until_it_is_excluded(case):
    build, message = CASES[case]
    model = nn.Sequential()
    model.first, model.odd = nn.Linear(8, 8), build()

    def run(**keys):
        with numscope.simulate(model, "mxfp4", products="both", **keys):
            output = model(inputs(0))
            output.sum().backward()
        return output

    with pytest.raises(InputError, match=rf"Cannot simulate odd: .*{message}.*exclude=\['odd'\]"):
        run()
    with numscope.simulate(model.first, "mxfp4"):
        expected = model(inputs(0))
    assert torch.equal(run(exclude=["odd"]), expected)


def test_a_function_with_its_own_backward_can_have_an_fprop_recipe():
    model, x = Odd(lambda x, w: OwnBackward.apply(x, w)), inputs(0)
    with numscope.simulate(model, default={"fprop": "mxfp4"}):
        output = model(x)
        output.sum().backward()
    assert_same_but_for_order([output], [mxfp4(x.detach()) @ mxfp4(model.weight.detach()).T])
    assert torch.equal(x.grad, torch.ones(5, 8) @ model.weight)


def test_another_librarys_checkpoint_repeats_the_noise_however_it_was_bound():
    found = []
    for wrap in (lambda m, x: m(x), lambda m, x: CheckpointOfItsOwn.apply(m, x), early_checkpoint):
        model = mlp()
        with numscope.simulate(model, "mxfp4:rounding=stochastic"):
            wrap(model, inputs(0)).square().sum().backward()
        found.append(model[0].weight.grad)
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_refused_only_if_attention_is_asked_for():
    from torch.nn.attention.flex_attention import flex_attention

    def attend(x, w):
        x = functional.linear(x, w).repeat(1, 2)[None, None]
        return flex_attention(x, x, x)

    model = Odd(attend)
    with torch.no_grad(), numscope.simulate(model, "mxfp4") as simulation:
        model(inputs(0))
    assert simulation.coverage()[0].fprop == "mxfp4"
    with (
        torch.no_grad(),
        numscope.simulate(model, "mxfp4", products="both"),
        pytest.raises(InputError, match="flex_attention hides its two products"),
    ):
        model(inputs(0))


def test_a_known_fused_layer_is_refused_at_once():
    fused = type("MXLinear", (nn.Module,), {"__module__": "torchao.prototype"})()
    with pytest.raises(InputError, match="Cannot simulate 1: MXLinear is a fused kernel"):
        numscope.simulate(nn.Sequential(nn.Linear(8, 8), fused), "mxfp8")


def test_an_embedding_that_rewrites_its_weight_is_refused():
    table = nn.Embedding(4, 8, max_norm=1.0)
    with (
        numscope.simulate(table, weights={"*": "int4"}),
        pytest.raises(InputError, match="max_norm"),
    ):
        table(torch.arange(4))


def test_a_model_is_simulated_only_once():
    model = mlp()
    with numscope.simulate(model, "fp8"), pytest.raises(InputError, match="already simulated"):
        numscope.simulate(model[0], "mxfp4")


def test_convolutions_unseen_weights_and_missing_attention_are_named(warnings_of):
    model = nn.ModuleDict(
        {"body": mlp(), "stem": nn.ConvTranspose1d(1, 1, 1), "head": nn.Linear(4, 4)}
    )
    with numscope.simulate(model, "fp8", products="both"):
        functional.linear(model.body(inputs(0)), model.head.weight)
    assert "transposed convolutions are NOT SIMULATED: stem." in warnings_of()
    assert "no product with the weights of head has been seen" in warnings_of()
    assert "no attention has been seen" in warnings_of()


@pytest.mark.parametrize("kind", ["vit", "swin", "beit"])
def test_a_vision_transformers_tables_are_not_taken_for_unseen_weights(kind, warnings_of):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {
        "vit": sizes,
        "beit": sizes | {"use_relative_position_bias": True},
        "swin": {"window_size": 2, "embed_dim": 32, "depths": [1], "num_heads": [2]},
    }
    config = transformers.AutoConfig.for_model(kind, image_size=16, patch_size=4, **options[kind])
    model = transformers.AutoModelForImageClassification.from_config(config)
    with numscope.simulate(model, "fp8"):
        model(torch.ones(2, 3, 16, 16))
    assert "NOT SIMULATED" not in warnings_of()


@pytest.mark.parametrize("has_weight", [False, True])
def test_a_table_of_positions_does_not_excuse_a_weight_beside_it(has_weight, warnings_of):
    class Embed(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = nn.Parameter(torch.ones(6, 8))
            self.hidden = nn.Parameter(torch.ones(8, 8)) if has_weight else None

        def forward(self, x):
            if has_weight:
                x = torch.from_numpy(x.numpy() @ (self.hidden + 1).detach().numpy())
            return x + self.positions[:4]

    model = nn.Sequential(Embed(), nn.Linear(8, 8))
    with numscope.simulate(model, "fp8"):
        model(torch.ones(2, 4, 8))
    assert ("no product with the weights of 0 has been seen" in warnings_of()) == has_weight


@pytest.mark.parametrize("kind", ["spectral_norm", "weight_norm", "orthogonal"])
def test_a_parametrized_weight_is_rounded_once_it_is_made(kind, warnings_of):
    layer, x = getattr(parametrizations, kind)(nn.Linear(8, 8, bias=False)).eval(), inputs(0)
    with numscope.simulate(layer, "mxfp4", products="linear"):
        found = layer(x)
    assert_same_but_for_order([found], [mxfp4(x.detach()) @ mxfp4(layer.weight.detach()).T])
    assert warnings_of() == ""


def test_a_step_that_is_renumbered_as_its_pass_begins_warns_of_nothing(warnings_of):
    model = mlp()
    with numscope.simulate(model, "fp8") as simulation:
        state = {"step": 7, "histories": {}}
        model.register_forward_pre_hook(lambda *_: simulation.load_state_dict(state))
        model(inputs(0))
    assert warnings_of() == ""
