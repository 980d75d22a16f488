"""Capture stays out of a CUDA graph's recording, and counts what replays hide as missed."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

import numscope
from numscope import analysis, capture
from numscope.errors import InputError
from numscope.kernels import transfer
from tests.capture import fake_graphs, graphed
from tests.capture.graphed import EVERY_LAYER, model_on, recorded
from tests.capture.loops import language_loss, tiny

SETTINGS = {"every": 1, "watch": True, "strict": True, "recipes": ["bf16"]}


@pytest.fixture(autouse=True)
def no_intrusions(monkeypatch):
    intrusions = fake_graphs.install(monkeypatch)
    yield
    assert intrusions == []
    assert not transfer.is_recording()


@pytest.mark.parametrize("part", graphed.HIDDEN)
def test_training_keeps_its_bits_and_steps_and_hidden_layers_are_missed(part):
    eager = graphed.train(model_on("cpu"), None)
    with capture.attach(model := model_on("cpu"), sink := capture.MemorySink(), **SETTINGS) as cap:
        assert all(map(torch.equal, graphed.train(model, part, log=cap.log), eager))
    graphed.check(sink, part)


def test_hidden_layers_are_unknown_though_an_eager_step_was_safe(tmp_path):
    # The graph is recorded on a step that is not captured.
    with capture.attach(model := model_on("cpu"), tmp_path, recipes=["bf16"], every=3):
        graphed.train(model, "body")
    store = numscope.open(tmp_path)
    verdicts = {each.module: each.verdict for each in analysis.verdicts(store).verdicts}
    assert verdicts == {"0": "safe", "1.0": "unknown", "1.2": "unknown", "2": "safe"}
    assert analysis.check(store, recipes=["bf16"]).status == 2


def test_a_graph_from_before_attach_may_hide_any_layer():
    model, sink = model_on("cpu"), capture.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    replay = recorded(lambda: model(torch.ones(4, 8)).sum().backward())
    with capture.attach(model, sink, **SETTINGS):
        for _ in range(2):
            replay()
            optimizer.step()
    assert {(m.step, m.module) for m in sink.missed} == {
        (s, n) for s in (0, 1) for n in EVERY_LAYER
    }


def test_graphs_of_evaluation_of_other_models_and_of_inductor_hide_nothing():
    model, sink, x = model_on("cpu"), capture.MemorySink(), torch.ones(4, 8)
    optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(compiled):
        x + 1
    with capture.attach(model, sink, **SETTINGS):
        other = recorded(lambda: model_on("cpu")(x))
        with torch.no_grad():
            evaluation = recorded(lambda: model(x))
        for _ in range(2):
            model(x).sum().backward()
            other()
            exec(
                "graph.replay()", {"__name__": "torch._inductor.cudagraph_trees", "graph": compiled}
            )
            optimizer.step()
            evaluation()
    assert (sink.missed, sink.events) == ([], [])
    assert {record.site.step for record in sink.tensors} == {0, 1}


@pytest.mark.parametrize("compiles", [False, True])
def test_a_module_may_record_a_graph_in_the_middle_of_a_captured_pass(compiles):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.matrix = nn.Linear(8, 8), nn.Parameter(torch.eye(8))

        def forward(self, x):
            return x + recorded(lambda: run(x @ self.matrix))().detach()

    model, sink = nn.Sequential(nn.Linear(8, 8), Lazy()), capture.MemorySink()
    torch.compiler.reset()
    run = torch.compile(lambda x: model[1].body(x), backend="eager") if compiles else model[1].body
    with capture.attach(model, sink, **SETTINGS):
        with torch.no_grad():
            run(torch.ones(4, 8))
        model(torch.ones(4, 8)).sum().backward()
    assert {row.module for row in sink.sensitivity} == {"0"}
    assert {miss.module for miss in sink.missed} == {"1", "1.body"}


def test_the_handle_queues_nothing_in_a_recording_and_closes_after_one_that_never_ends():
    with capture.attach(model := model_on("cpu"), sink := capture.MemorySink(), **SETTINGS) as cap:
        graphed.train(model, None, steps=1)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            cap.log(loss=torch.ones(()))
            cap.record("ones", torch.ones(4))
            with pytest.raises(InputError, match="outside a CUDA graph"):
                cap.flush()
        with mock.patch.object(torch._C._CUDAGraph, "capture_begin"):
            torch.cuda.CUDAGraph().capture_begin()
        assert transfer.is_recording()
    assert [event.message.split()[0] for event in sink.events] == ["cap.log", "cap.record"]
    assert "loss" not in {scalar.name for scalar in sink.scalars}


def test_the_writer_makes_no_cuda_call_while_a_graph_is_recorded(monkeypatch):
    log, copying, may_finish = [], threading.Event(), threading.Event()

    def copy(*_):
        copying.set()
        assert may_finish.wait(10)
        log.append("copy")

    monkeypatch.setattr(transfer.Transfer, "_copy", copy)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    fetch = transfer.Transfer(torch.device("cuda")).fetch
    with capture.attach(model_on("cpu"), capture.MemorySink()), ThreadPoolExecutor(1) as writer:
        writer.submit(fetch)
        assert copying.wait(10)
        threading.Timer(0.1, may_finish.set).start()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            log.append("begin")
            with pytest.raises(TimeoutError):
                writer.submit(fetch).result(0.1)
            log.append("end")
    assert log == ["copy", "begin", "end", "copy"]


def test_capture_keeps_no_autograd_node_from_one_step_to_the_next():
    """A parameter's node remembers its stream, and so would fail a recording on another."""
    model = tiny("llama")
    gc.disable()
    try:
        with capture.attach(model, capture.MemorySink(), **SETTINGS):
            loss = language_loss(model, 0)
            for parameter in model.parameters():
                get_gradient_edge(parameter).node.metadata["old"] = True
            loss.backward()
            del loss
            kept = [n for n, p in model.named_parameters() if get_gradient_edge(p).node.metadata]
    finally:
        gc.enable()
    assert kept == []


def test_a_simulation_refuses_to_be_recorded(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    model = model_on("cpu")
    with numscope.simulate(model, "fp8"), pytest.raises(InputError, match="Turn CUDA graphs off"):
        model(torch.ones(4, 8))
    monkeypatch.undo()
