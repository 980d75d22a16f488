"""On a GPU, `watch` lets tensors wait for a shared launch. Without one, the CPU's go that way."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.launches import watching_as_on_a_gpu
from numscope.health.watch import waiting
from tests.health.watching import of_kind, place_of, watched

pytestmark = pytest.mark.triton
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    """`between` gets the first layer's output, once the second has been computed from it."""

    def __init__(self, between=lambda y: None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.last = nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4)
        self.between = between
        self.to(DEVICE)

    def forward(self, x):
        y = self.first(x)
        z = self.second(y + 1)
        self.between(y)
        return self.last(z)


@contextlib.contextmanager
def on_a_gpu(model, room=2**20):
    pytest.importorskip("triton")
    with watching_as_on_a_gpu(room) as counts, watched(model, start_step=1) as sink:
        sink.counts = counts
        yield sink


def train(model, steps=1, x=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        given = torch.arange(8.0, device=DEVICE).view(2, 4) if x is None else x.to(DEVICE)
        model(given).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        if DEVICE == "cuda":
            # A trial ends when its checksums have reached the host.
            torch.cuda.synchronize()


def overflow(model):
    """Make the first layer's output inf, from finite inputs and weights."""
    with torch.no_grad():
        model.first.weight.fill_(1e30)
    train(model, x=torch.full((2, 4), 1e30))


def first_nonfinite(sink):
    return [*map(place_of, of_kind(sink, "first_nonfinite"))]


def test_a_pass_takes_one_launch_each_way_and_reads_what_single_launches_do():
    def run(room):
        with on_a_gpu(model := Net(), room) as sink:
            train(model)
            sink.counts.clear()
            train(model)
            counts, weights = dict(sink.counts), [p.tolist() for p in model.parameters()]
            overflow(model)
        assert first_nonfinite(sink) == [(3, 0, "first", "output")]
        return counts, weights, [row for row in sink.watched if row.step < 3]

    (alone, *wanted), (shared, *got) = run(0), run(2**20)
    # The weights have one launch in either case.
    assert (alone["shared"], shared["shared"]) == (1, 3)
    assert (alone["aminmax"], shared.get("aminmax", 0)) == (10, 0)
    assert got == wanted


CHANGES = {
    "in place": lambda y: y.detach().zero_(),
    "unknown to torch": lambda y: y.data.zero_(),
    # The extremes stay as they were.
    "one inner value": lambda y: y.data.nan_to_num_().view(-1)[5].add_(1e-3),
    "freed": lambda y: y.untyped_storage().resize_(0),
    "given other data": lambda y: setattr(y, "data", y.new_empty(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_is_overwritten_on_every_step_is_still_read_as_it_was(change):
    with on_a_gpu(model := Net(CHANGES[change])) as sink:
        train(model)
        overflow(model)
    assert first_nonfinite(sink) == [(2, 0, "first", "output")]
    assert of_kind(sink, "watch_skipped") == []


@pytest.mark.parametrize("change", ["in place", "freed"])
def test_a_tensor_that_changes_without_warning_is_missed_and_not_healthy(change):
    with on_a_gpu(model := Net()) as sink:
        train(model)
        model.between = CHANGES[change]
        overflow(model)
    assert [(e.module, e.role) for e in of_kind(sink, "watch_skipped")] == [("first", "output")]
    rows = [row.step for row in sink.watched if (row.module, row.role) == ("first", "output")]
    assert rows == [1]
    [event] = of_kind(sink, "first_nonfinite")
    assert "may have begun there" in event.message


def test_a_tensor_waits_no_longer_than_it_did_on_trial():
    """With larger tensors, the room was full before the change came."""
    with on_a_gpu(model := Net(CHANGES["unknown to torch"]), room=2 * 64 * 16) as sink:
        train(model, x=torch.ones(64, 4))
        overflow(model)
    assert first_nonfinite(sink) == [(2, 0, "first", "output")]


def test_a_tensor_is_not_read_from_another_stream():
    with on_a_gpu(model := Net()) as sink:
        train(model)
        with contextlib.ExitStack() as stack:
            other = mock.patch.object(waiting, "_stream")
            other = torch.cuda.stream(torch.cuda.Stream()) if DEVICE == "cuda" else other
            model.between = lambda _: stack.enter_context(other)
            model(torch.ones(2, 4, device=DEVICE))
    assert {event.module for event in of_kind(sink, "watch_skipped")} == {"", "first", "second"}


def test_what_a_checkpoint_means_to_free_is_held_within_the_room_and_the_pass():
    model, storages, held = nn.Sequential(*(nn.Tanh() for _ in range(9))), [], []

    def note(module, args, y):
        storages.append(weakref.ref(y.untyped_storage()))
        held.append(sum(own() is not None for own in storages))

    for layer in model:
        layer.register_forward_hook(note)
    x = torch.ones(8, device=DEVICE, requires_grad=True)
    with on_a_gpu(model, room=3 * x.nbytes):
        y = checkpoint(model, x, use_reentrant=False)
        assert [own() for own in storages if own()] == [y.untyped_storage()]
    assert max(held) == 3
