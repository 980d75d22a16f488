"""Real training loops: checkpoints, autocast, compilation, capture, resuming and removal."""

import copy
import functools
import gc
import io
import threading

import pytest
import torch
import torch.nn.functional as functional
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import numscope
from numscope import capture
from numscope.simulation.replays import CallLink
from tests.capture.loops import (
    ARCHITECTURES,
    assert_counts,
    expected_counts,
    inputs,
    language_loss,
    mlp,
    mlp_loss,
    tiny,
    train,
    train_mlp,
    value,
)
from tests.marks import thorough
from tests.simulation.oracles import (
    assert_equal,
    assert_same_but_for_order,
    heavy,
    mxfp4,
    mxfp8,
    written_out_linears,
)

# Both have state that a second pass must not move on.
NOISY = "mxfp8:rounding=stochastic"
DELAYED = "fp8_delayed:history=2:rounding=stochastic"


def trained(model, plan, run=train, **keys):
    torch.manual_seed(1)
    if plan is None:
        run(model)
    else:
        with numscope.simulate(model, plan, **keys):
            run(model)
    return [*model.state_dict().values(), torch.get_rng_state()]


def differ(one, other):
    return not all(map(torch.equal, one, other))


NOTHING = {"layers": {"*": {"fprop": "none", "dgrad": "none", "wgrad": "none"}}, "products": "both"}
# This one installs every hook, and never gets to round.
NOT_YET = {"default": "mxfp4", "products": "both", "steps": "100-", "weights": {"*": "int4"}}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_with_none_everywhere_training_is_bit_identical(architecture, autocast):
    run = functools.partial(train, autocast=autocast)
    plain = trained(tiny(architecture), None, run)
    for plan in ("none", NOTHING, NOT_YET):
        assert_equal(trained(tiny(architecture), plan, run), plain)
    assert differ(trained(tiny(architecture), "mxfp8", run, products="both"), plain)


def test_a_whole_model_has_the_gradients_of_one_written_out_with_torchao():
    model, twin = tiny("llama"), written_out_linears(tiny("llama"), mxfp8)
    with numscope.simulate(model, "mxfp8"):
        language_loss(model, 0).backward()
    language_loss(twin, 0).backward()
    assert_same_but_for_order(*([p.grad for p in m.parameters()] for m in (model, twin)))


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": selective},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [("llama", NOISY), thorough("mixtral", DELAYED), ("gpt2", "te_nvfp4")],
)
def test_checkpointing_changes_no_bit(kind, architecture, recipe):
    model = tiny(architecture)
    model.gradient_checkpointing_enable(CHECKPOINTS[kind])
    expected = trained(tiny(architecture), recipe, products="both")
    assert_equal(trained(model, recipe, products="both"), expected)


class Shared(nn.Module):
    """One layer that is called four times, and products that lie in a plain function."""

    def __init__(self, outer, inner):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.weight = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))
        self.outer, self.inner = outer, inner

    def attend(self, x):
        x = functional.linear(x, self.weight)[None]
        return functional.scaled_dot_product_attention(x, x + 1, x * 2)[0]

    def block(self, x):
        return self.layer(self.inner(self.attend, self.layer(x).tanh()))

    def forward(self, x):
        return self.outer(self.block, self.outer(self.block, x))


def call(function, x):
    return function(x)


WRAPPERS = [call, *(functools.partial(checkpoint, use_reentrant=r) for r in (True, False))]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", range(3))
@pytest.mark.parametrize("inner", range(3))
def test_nested_checkpoints_of_plain_functions_repeat_their_noise(outer, inner):
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            # Two forward passes are in flight, and run backward in the order they were made.
            for loss in [mlp_loss(model, 2 * step), mlp_loss(model, 2 * step + 1)]:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    found = trained(Shared(WRAPPERS[outer], WRAPPERS[inner]), DELAYED, run, products="both")
    expected = trained(Shared(call, call), DELAYED, run, products="both")
    # A reentrant checkpoint adds a shared weight's gradients up in another order.
    assert_same_but_for_order(found[:-1], expected[:-1])


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_backward_pass_on_another_thread_repeats_the_noise_too(reentrant):
    """As on a GPU, where autograd has a thread of its own."""
    gradients = []
    for threaded in (False, True):
        model = Shared(functools.partial(checkpoint, use_reentrant=reentrant), call)
        with numscope.simulate(model, DELAYED, products="both"):
            thread = threading.Thread(target=mlp_loss(model, 0).backward)
            (thread.start(), thread.join()) if threaded else thread.run()
        gradients.append([p.grad for p in model.parameters()])
    assert_equal(*gradients)


def test_calls_are_not_kept_after_their_step():
    model = Shared(WRAPPERS[2], call)
    with numscope.simulate(model, NOISY):
        train_mlp(model, steps=5)
        with torch.no_grad():
            for seed in range(5):
                mlp_loss(model, seed)
        gc.collect()
        assert sum(type(found) is CallLink for found in gc.get_objects()) <= 3


def test_a_compiled_model_is_simulated_and_compiles_again_afterwards(warnings_of):
    graphs = []
    model = torch.compile(mlp(), backend=lambda graph, _: graphs.append(graph) or graph)
    before = model(inputs(0))
    assert_equal(trained(model, "mxfp4", train_mlp), trained(mlp(), "mxfp4", train_mlp))
    assert "runs eagerly" in warnings_of()
    model.load_state_dict({f"_orig_mod.{k}": v for k, v in mlp().state_dict().items()})
    assert torch.equal(model(inputs(0)), before)
    assert len(graphs) == 1
    model(inputs(0).double().float().unsqueeze(0))
    assert len(graphs) == 2


def test_capture_of_compiled_blocks_sees_the_simulated_ops():
    model, sink = tiny("llama"), capture.MemorySink()
    for block in model.model.layers:
        block.self_attn.compile(backend="eager")
    with capture.attach(model, sink, strict=True, recipes=[]), numscope.simulate(model, "mxfp8"):
        train(model)
    assert_counts(sink.tensors, expected_counts(model))
    assert not any(r.site.recomputed for r in sink.tensors if r.site.role == "output")


def test_removing_it_restores_the_model_exactly():
    model = tiny("llama")
    before = copy.deepcopy(model.state_dict())
    described = [(type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]
    plain = language_loss(model, 0)
    simulation = numscope.simulate(model, "mxfp4", products="both", weights={"*": "int4"})
    assert language_loss(model, 0) != plain
    assert list(model.state_dict()) == list(before)
    simulation.remove()
    simulation.remove()
    assert_equal(model.state_dict().values(), before.values())
    assert language_loss(model, 0) == plain
    assert described == [
        (type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    assert not torch.nn.modules.module._has_any_global_hook()


def test_copies_and_other_models_are_left_alone():
    model, x = mlp(), inputs(0)
    plain = model(x)
    with numscope.simulate(model, "mxfp4") as model.simulation:
        saved = io.BytesIO()
        torch.save(model, saved)
        other = copy.deepcopy(model)
        assert torch.equal(other(x), plain)
        with numscope.simulate(other, "mxfp8"):
            found = other(x), model(x)
    expected = [written_out_linears(mlp(), rounding)(x) for rounding in (mxfp8, mxfp4)]
    assert_same_but_for_order(found, expected)


def test_layers_added_later_are_simulated():
    model, x = nn.Sequential(mlp()[0]), inputs(0)
    with numscope.simulate(model, "mxfp4"):
        model.extend(mlp()[1:])
        assert_same_but_for_order([model(x)], [written_out_linears(mlp(), mxfp4)(x)])


def test_an_interrupted_pass_leaves_nothing_behind():
    class Interrupting(nn.Module):
        armed = True

        def forward(self, x):
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt
            return x

    model, x = mlp().append(Interrupting()), inputs(0)
    with numscope.simulate(model, "mxfp4"):
        with pytest.raises(KeyboardInterrupt):
            model(x)
        assert_same_but_for_order([model(x)], [written_out_linears(mlp(), mxfp4)(x)])
        assert torch.equal(functional.linear(x, model[0].weight), x @ model[0].weight.T)


@pytest.mark.parametrize("scaled", [False, True])
def test_step_ranges_follow_the_optimizer(scaled):
    rules = [{"recipe": "mxfp4", "steps": "2-3"}, {"dgrad": "none", "steps": 5}]
    model, seen = mlp(), []
    optimizers = [torch.optim.SGD(model[i].parameters(), 0.01) for i in (0, 2)]
    # With so large a scale, it skips every step.
    scaler = torch.amp.GradScaler("cpu", init_scale=torch.inf, enabled=scaled)
    with numscope.simulate(model, "mxfp8", layers={"2": rules}, steps="1-6") as simulation:
        for step in range(8):
            for _ in range(2):
                scaler.scale(mlp_loss(model, step)).backward()
            seen.append(" ".join(r.dgrad for r in simulation.coverage()))
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
    both, low = "mxfp8 mxfp8", "mxfp8 mxfp4"
    assert seen == ["none none", both, low, low, both, "mxfp8 none", both, "none none"]


@pytest.mark.quick
def test_a_step_by_hand_after_the_optimizers_is_counted_once():
    optimizer, steps = torch.optim.SGD((model := mlp()).parameters()), []
    with numscope.simulate(model, "mxfp8") as simulation:
        for _ in range(3):
            train_mlp(model, steps=1, optimizer=optimizer)
            simulation.step()
            steps.append(simulation.state_dict()["step"])
    assert steps == [1, 2, 3]


def test_step_ranges_with_no_optimizer_need_steps_by_hand(warnings_of):
    model = mlp()
    with numscope.simulate(model, "mxfp8", steps="8-", start_step=7) as simulation:
        for _ in range(2):
            mlp_loss(model, 0).backward()
        assert "STEPS ARE NOT COUNTED" in warnings_of()
        assert simulation.coverage()[0].fprop == "none"
        simulation.step()
        mlp_loss(model, 0)
        assert simulation.coverage()[0].fprop == "mxfp8"


def test_a_run_resumed_from_its_saved_state_goes_on_bit_for_bit(tmp_path):
    def run(model, steps, load=False):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with numscope.simulate(model, DELAYED) as simulation:
            if load:
                simulation.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
            train(model, steps, 1, lambda model, _: mlp_loss(model, 0), optimizer=optimizer)
            if not load:
                torch.save(simulation.state_dict(), tmp_path / "state.pt")
        return model

    whole, half = run(mlp(), 6), run(mlp(), 3)
    resumed = run(copy.deepcopy(half), 3, load=True)
    assert_equal(resumed.parameters(), whole.parameters())
    assert differ(run(half, 3).parameters(), whole.parameters())


MODELS = [
    ("llama", {}),
    ("gpt2", {"attention": "eager"}),
    ("mixtral", {"attention": "eager"}),
    ("mixtral", {"experts_implementation": "batched_mm"}),
]


@pytest.mark.parametrize(
    ("architecture", "options", "reentrant"),
    [
        (thorough if name == "mixtral" and kind is not None else pytest.param)(name, options, kind)
        for name, options in MODELS
        for kind in (None, True, False)
    ],
)
def test_beside_capture_every_record_is_made_and_no_bit_changes(architecture, options, reentrant):
    def build():
        return tiny(architecture, reentrant=reentrant, **options)

    def run(model):
        with capture.attach(model, sink, every=1, strict=True, recipes=[]):
            train(model)

    model, sink = build(), capture.MemorySink()
    found = trained(model, NOISY, run, products="both")
    assert_equal(found, trained(build(), NOISY, products="both"))
    assert_counts(sink.tensors, expected_counts(model))
    [event] = sink.events
    assert (event.kind, NOISY in event.message) == ("simulation", True)


@pytest.mark.parametrize("attach_first", [True, False])
def test_capture_records_the_operands_before_rounding(attach_first):
    layer, sink = nn.Linear(64, 32, bias=False), capture.MemorySink()
    x, g, w = heavy(48, 64).requires_grad_(), heavy(48, 32), layer.weight.detach()
    starts = [
        lambda: capture.attach(layer, sink, raw=True, strict=True),
        lambda: numscope.simulate(layer, "mxfp4"),
    ]
    with starts[not attach_first](), starts[attach_first]():
        y = layer(x)
        y.backward(g)
    recorded = ["input", "weight", "grad_output", "output", "grad_input", "grad_weight"]
    assert_equal(
        [value(sink, "", role) for role in recorded], [x, w, g, y, x.grad, layer.weight.grad]
    )
    assert_same_but_for_order([y], [mxfp4(x.detach()) @ mxfp4(w).T])
