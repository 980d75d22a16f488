import functools

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from numscope import capture
from tests.capture.loops import (
    LINEAR_ROLES,
    assert_counts,
    captured,
    captured_identically,
    expected_counts,
    inputs,
    language_loss,
    mlp,
    tiny,
    train,
    train_mlp,
    value,
    values_of,
)
from tests.marks import thorough


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch._dynamo.reset()


def test_attaching_after_the_first_compiled_call_captures_every_step():
    model = torch.compile(mlp(), backend="aot_eager", fullgraph=True)
    model(inputs(0)).sum().backward()
    with captured(model, roles=LINEAR_ROLES) as sink:
        train_mlp(model, steps=3)
    assert sorted((r.site.step, r.site.module, r.site.role) for r in sink.tensors) == sorted(
        (step, module, role) for step in range(3) for module in "02" for role in LINEAR_ROLES
    )
    assert all(record.site.recomputed for record in sink.tensors)


def whole(model, **options):
    return functools.partial(language_loss, torch.compile(model, **options))


def each_block(model, **options):
    for block in model.transformer.h if hasattr(model, "transformer") else model.model.layers:
        block.compile(**options)
    return functools.partial(language_loss, model)


def compiled_training(compile_model, backend, steps=2, **options):
    def run(model):
        torch._dynamo.reset()
        counter = run.counter = CompileCounterWithBackend(backend)
        loss_of = compile_model(model, backend=counter, fullgraph=True)
        train(model, steps, loss_of=lambda _, seed: loss_of(seed), **options)
        run.graphs.append(counter.frame_count)

    run.graphs = []
    return run


@pytest.mark.parametrize(
    ("architecture", "compile_model", "backend", "autocast"),
    [
        pytest.param("llama", whole, "inductor", torch.bfloat16, marks=pytest.mark.thorough),
        ("llama", whole, "eager", None),
        pytest.param("gpt2", whole, "aot_eager", None, marks=pytest.mark.thorough),
        ("gpt2", each_block, "aot_eager", torch.bfloat16),
        pytest.param("deepseek_v2", whole, "aot_eager", None, marks=pytest.mark.thorough),
        ("mixtral", each_block, "aot_eager", None),
    ],
)
def test_compiled_training_keeps_its_bits_and_never_recompiles(
    architecture, compile_model, backend, autocast
):
    run = compiled_training(compile_model, backend, steps=3, autocast=autocast)
    sink = captured_identically(lambda: tiny(architecture), run, every=2)
    assert run.graphs[0] == run.graphs[1]
    expected = expected_counts(tiny(architecture), steps=3)
    assert_counts(sink.tensors, type(expected)({k: n for k, n in expected.items() if k[0] != 1}))


def test_inductor_keeps_its_bits(monkeypatch):
    # Else each run tries every instruction set, in a new Python that imports torch.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)

    def run(model):
        torch._dynamo.reset()
        train_mlp(torch.compile(model, fullgraph=True), steps=3, autocast=torch.bfloat16)

    sink = captured_identically(mlp, run, every=2, watch=True)
    assert {(r.site.step, r.site.role) for r in sink.tensors} >= {(2, r) for r in LINEAR_ROLES}


@pytest.mark.parametrize("backend", [thorough("eager"), "aot_eager"])
def test_replayed_tensors_equal_eager_ones(backend):
    def tensors(compile_model):
        model = tiny("gpt2", "eager")
        torch.manual_seed(1)
        with captured(model, raw=True, recipes=[]) as sink:
            compile_model(model)(0).backward()
        return {(r.site.module, r.site.role): values_of(r) for r in sink.tensors}

    eager = tensors(lambda model: functools.partial(language_loss, model))
    torch.testing.assert_close(tensors(functools.partial(whole, backend=backend)), eager)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_around_compiled_blocks(reentrant):
    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            block = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()) for _ in "ab"]
            self.blocks = nn.ModuleList(torch.compile(b, backend="aot_eager") for b in block)

        def forward(self, x):
            for block in self.blocks:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
            return x

    sink = captured_identically(Blocks, lambda model: train_mlp(model, 2, 2), roles=LINEAR_ROLES)
    found = [(r.site.step, r.site.micro_batch, r.site.module, r.site.role) for r in sink.tensors]
    assert sorted(found) == sorted(
        (step, batch, f"blocks.{block}.0", role)
        for step in range(2) for batch in range(2) for block in range(2) for role in LINEAR_ROLES
    )  # fmt: skip


def test_checkpoints_inside_the_graph_and_graph_breaks():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(), nn.Linear(4, 4)

        def forward(self, x):
            x = torch.utils.checkpoint.checkpoint(self.first, x, use_reentrant=False)
            torch._dynamo.graph_break()
            return self.second(x)

    def run(model):
        train_mlp(torch.compile(model, backend="aot_eager"), 2, 2)

    assert_counts(captured_identically(Broken, run).tensors, expected_counts(Broken()))


def test_a_graph_that_cannot_be_replayed_is_reported():
    class Hooked(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            y.register_hook(lambda gradient: gradient * 2)
            return y.sin()

    model, sink, backend = (
        Hooked(8, 2),
        capture.MemorySink(),
        CompileCounterWithBackend("aot_eager"),
    )
    with capture.attach(model, sink, raw=True):
        torch.compile(model, backend=backend)(inputs(0) * 1).sum().backward()
    kinds = [event.kind for event in sink.events]
    if "autograd_function_apply" in backend.graphs[0].code:
        # torch 2.11 turns the hook into an op of the graph, which can be replayed.
        assert kinds == []
        torch.testing.assert_close(value(sink, "", "grad_weight"), model.weight.grad)
    else:
        assert kinds == ["graph_not_captured", "no_records"]


def test_a_compiled_function_that_calls_backward_and_the_optimizer():
    def run(model):
        torch._dynamo.reset()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @torch.compile(backend="aot_eager")
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for seed in range(2):
            step(inputs(seed))

    assert_counts(captured_identically(mlp, run).tensors, expected_counts(mlp(), micro_batches=1))
