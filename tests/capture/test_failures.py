"""Whatever goes wrong in capture, training goes on, and the user is told."""

import threading

import pytest
import torch

import numscope
from numscope import capture
from numscope.capture import recorder
from numscope.capture.output import writer
from numscope.errors import StoreError
from numscope.tracing import clock
from tests.capture.loops import mlp, mlp_loss, train_mlp


def kinds(sink):
    return [event.kind for event in sink.events]


@pytest.mark.quick
def test_a_failing_kernel_is_logged_once_and_recorded(monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise MemoryError("no room")

    monkeypatch.setattr(recorder.Reduction, "__init__", fail)
    model, plain, sink = mlp(), mlp(), capture.MemorySink()
    with capture.attach(model, sink):
        train_mlp(model, 3)
    train_mlp(plain, 3)
    assert torch.equal(model[0].weight, plain[0].weight)
    assert kinds(sink) == ["capture_error", "no_records"]
    assert (sink.events[0].module, sink.events[0].role) == ("0", "input")
    assert caplog.text.count("MemoryError: no room") == 1
    with capture.attach(model, sink, strict=True), pytest.raises(MemoryError):
        train_mlp(model)


class Unreliable(capture.MemorySink):
    def __init__(self):
        super().__init__()
        self.full, self.moving = False, threading.Event()
        self.moving.set()

    def write(self, records):
        assert self.moving.wait(60)
        if self.full:
            raise OSError(28, "No space left on device")
        super().write(records)


def test_a_failed_write_is_retried_and_flush_does_not_lie():
    model, sink = mlp(), Unreliable()
    with capture.attach(model, sink) as cap:
        sink.full = True
        train_mlp(model)
        with pytest.raises(StoreError, match="No space left"):
            cap.flush()
        sink.full = False
    assert (len(sink.tensors), kinds(sink)) == (40, ["write_error"])


def test_a_store_that_keeps_failing_loses_records_loudly_and_not_memory(monkeypatch, caplog):
    monkeypatch.setattr(writer, "MAX_RECORDS", 16)
    model, sink = mlp(), Unreliable()
    sink.full = True
    with capture.attach(model, sink, every=1) as cap:
        train_mlp(model, 20)
        assert len(cap._session._queue._writer._batch) <= 16
    assert "DROPPED" in caplog.text
    assert "closed with records that are not stored" in caplog.text
    with pytest.raises(StoreError), capture.attach(model, sink, strict=True):
        train_mlp(model)


def test_a_slow_store_holds_training_back_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(writer, "MAX_RECORDS", 16)
    model, sink = mlp(), Unreliable()
    sink.moving.clear()
    with capture.attach(model, sink, every=1):
        training = threading.Thread(target=train_mlp, args=(model, 10))
        training.start()
        training.join(2)
        assert training.is_alive()
        sink.moving.set()
        training.join()
    assert (len(sink.tensors), sink.events) == (200, [])


def test_a_slow_store_can_drop_whole_steps_instead(monkeypatch):
    monkeypatch.setattr(writer, "MAX_RECORDS", 64)
    model, sink = mlp(), Unreliable()
    sink.moving.clear()
    with capture.attach(model, sink, every=1, when_full="drop"):
        train_mlp(model, 30)
        sink.moving.set()
    dropped = [event.step for event in sink.events if event.kind == "step_dropped"]
    stored = [record.site.step for record in sink.tensors]
    assert dropped
    assert stored == [step for step in range(30) if step not in dropped for _ in range(20)]


def test_a_step_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr(clock, "MAX_MICRO_BATCHES", 3)
    model, sink = mlp(), capture.MemorySink()
    with capture.attach(model, sink):
        for seed in range(6):
            mlp_loss(model, seed)
    assert {record.site.micro_batch for record in sink.tensors} == {0, 1, 2}
    assert kinds(sink) == ["no_step_end"]


def test_products_that_capture_cannot_see_are_reported(caplog):
    class Einsum(torch.nn.Linear):
        def forward(self, x):
            return torch.einsum("ti,oi,ti->to", x, self.weight, x)

    model, sink = Einsum(8, 2), capture.MemorySink()
    with capture.attach(model, sink) as cap:
        train_mlp(model)
    assert "GAVE NO RECORDS" in caplog.text
    [weight] = cap.coverage()
    assert not weight.captured
    assert "an op that capture does not know" in weight.reason


def test_a_model_that_is_trained_but_never_called_is_reported(caplog):
    model = mlp()
    with capture.attach(model, capture.MemorySink()):
        torch.optim.SGD(model.parameters()).step()
    assert "NOTHING IS CAPTURED" in caplog.text


def test_readers_are_never_locked_out(tmp_path):
    model, counts = mlp(), []
    with capture.attach(model, tmp_path, every=1, include="0", roles=["input"]) as cap:

        def train():
            optimizer = torch.optim.SGD(model.parameters())
            for step in range(200):
                train_mlp(model, 1, optimizer=optimizer)
                if step % 5 == 4:
                    cap.flush()

        store, training = numscope.open(tmp_path), threading.Thread(target=train)
        training.start()
        while not counts or training.is_alive():
            counts.append(store.sql("select count(*) from tensors")[0][0].as_py())
            training.join(0.1)
    counts.append(store.sql("select count(*) from tensors")[0][0].as_py())
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == 200


def test_closing_with_nothing_captured_is_reported(caplog):
    model = mlp()
    model.optimizer = torch.optim.SGD(model.parameters())
    with capture.attach(model, capture.MemorySink()), torch.no_grad():
        mlp_loss(model, 0)
    assert "pass evaluation=True" in caplog.text


def test_a_model_that_is_captured_twice_is_told_so(caplog):
    model, sink = mlp(), capture.MemorySink
    capture.attach(model, sink(), "closed").close()
    with capture.attach(model, sink(), "first"), capture.attach(mlp(), sink(), "another"):
        assert "twice" not in caplog.text
        capture.attach(model, sink(), "second").close()
    assert "captured twice, as first and as second" in caplog.text
