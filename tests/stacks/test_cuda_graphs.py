"""TransformerEngine's and Megatron's own ways to record CUDA graphs, on a stand-in for CUDA."""

from unittest import mock

import pytest
import torch

from numscope import capture
from tests import te_on_cpu
from tests.capture import fake_graphs
from tests.capture.graphed import recorded
from tests.stacks.megatron_loop import Loop
from tests.stacks.processes import on_stack

SETTINGS = {"every": 1, "watch": True, "strict": True, "recipes": ["bf16"]}


def stand_in():
    """Replays compute nothing here, as TransformerEngine frees tensors that they would read."""
    from transformer_engine.pytorch import graph

    intrusions = fake_graphs.install(pytest.MonkeyPatch())
    torch._C._CUDAGraph.replay = lambda _: None
    # Else their results would be whatever the memory held, which may be NaN.
    torch.empty, torch.empty_like = torch.zeros, torch.zeros_like
    graph.graph_pool_handle = lambda: None
    for name in ("get_rng_state", "set_rng_state", "current_stream"):
        setattr(torch.cuda, name, mock.Mock())
    return intrusions


@on_stack
def with_transformer_engines_graphs():
    import transformer_engine.pytorch as te

    intrusions, sink = [] if te_on_cpu.IS_REAL else stand_in(), capture.MemorySink()
    model = torch.nn.Sequential(te.Linear(32, 32), te.LayerNormLinear(32, 32))
    optimizer, x = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.randn(16, 32, device=te_on_cpu.DEVICE),
    )
    with capture.attach(model, sink, **SETTINGS):
        te.make_graphed_callables(model[1], (torch.zeros_like(x).requires_grad_(),))
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()
    scored = {(row.step, row.micro_batch, row.module) for row in sink.sensitivity}
    return len(intrusions), scored, sink.missed, {event.kind for event in sink.events}


def test_transformer_engines_warm_up_is_no_pass_and_its_replays_are_missed():
    intrusions, scored, missed, events = with_transformer_engines_graphs()
    assert intrusions == 0
    assert scored == {(0, 0, "0"), (1, 0, "0")}
    assert [(miss.step, miss.module) for miss in missed] == [(0, "1"), (1, "1")]
    assert events == {"graph_not_captured"}


@on_stack
def with_a_graph_of_all_passes():
    loop, sink = Loop("fp32", micro_batches=1), capture.MemorySink()
    from megatron.core.transformer.cuda_graphs import _CudaGraphRunner as Runner

    with capture.attach(loop.model, sink, **SETTINGS):
        builders = Runner.create_fwd_graph, Runner.create_bwd_graph
        loop.step()
        intrusions, schedule = stand_in(), loop._run_schedule
        replay = recorded(lambda: schedule(1.0, forward_only=False))

        def run_schedule(*_, **__):
            replay()
            for parameter in loop.chunks[0].parameters():
                parameter.main_grad.normal_()

        loop._run_schedule = run_schedule
        norms = [iteration.grad_norm for iteration in loop.train(2)]
    stored = {s.step: s.value for s in sink.scalars if s.name == "grad_norm"}
    wrapped = [hasattr(builder, "__wrapped__") for builder in builders]
    return len(intrusions), sink.sensitivity, sink.missed, norms, stored, wrapped


@pytest.mark.skipif(te_on_cpu.IS_REAL, reason="this loop reads its loss, which a real graph cannot")
def test_megatrons_steps_and_norms_go_on_under_a_graph_of_all_passes():
    intrusions, scores, missed, norms, stored, wrapped = with_a_graph_of_all_passes()
    assert intrusions == 0
    assert {row.step for row in scores} == {0}
    wanted = {(step, row.module) for step in (1, 2) for row in scores}
    assert {(miss.step, miss.module) for miss in missed} == wanted
    assert [stored[1], stored[2]] == pytest.approx(norms, rel=1e-5)
    assert wrapped == [True, True]
