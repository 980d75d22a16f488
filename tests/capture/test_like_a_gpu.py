"""What happens only on a GPU, brought about or stood in for on a CPU."""

import functools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from numscope.kernels import transfer
from tests.capture.loops import captured, inputs, mlp, mlp_loss


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.second = mlp(), nn.Linear(4, 4)
        self.wrap = functools.partial(checkpoint, use_reentrant=reentrant)

    def forward(self, x):
        return self.wrap(lambda x: self.second(self.wrap(self.first, x)), x)


@pytest.mark.parametrize("reentrant", [True, False])
def test_records_do_not_depend_on_the_thread_that_runs_backward(reentrant):
    """Each GPU has an autograd thread, with thread-local state and node numbers of its own."""

    def records(run):
        model = Checkpointed(reentrant)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with captured(model, watch=True, sensitivity=True, recipes=["fp8"]) as sink:
            for step in range(3):
                for loss in [mlp_loss(model, 2 * step + turn) for turn in range(2)]:
                    run(loss.backward)
                optimizer.step()
                optimizer.zero_grad()
        return [(r.site, r.summary.l2) for r in sink.tensors], sink.sensitivity, sink.gradients

    # Both are new threads, so that both count nodes from 0, as in a process that has just begun.
    with ThreadPoolExecutor(1) as training, ThreadPoolExecutor(1) as autograd:
        found = training.submit(records, lambda work: autograd.submit(work).result()).result()
    assert found == records(lambda work: work())
    assert all(found)


def test_fetching_from_another_gpu_makes_no_context_on_the_first(monkeypatch):
    """torch's own context managers, over the rules of CUDA 12 for a thread's current device."""
    thread, contexts = threading.local(), set()

    def switch(index, eagerly):
        before, thread.device = getattr(thread, "device", 0), index
        contexts.update([index] if eagerly else [])
        return before

    def stream_of(device=None):
        index = getattr(thread, "device", 0) if device is None else device.index
        return mock.Mock(device=torch.device("cuda", index))

    for name, function in {
        "_exchange_device": functools.partial(switch, eagerly=True),
        "_maybe_exchange_device": functools.partial(switch, eagerly=False),
        "_get_device_index": lambda device, *_, **__: stream_of(device).device.index,
        "set_stream": lambda stream: switch(stream.device.index, eagerly=True),
        "current_stream": stream_of,
        "Event": mock.Mock(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(transfer, "_side_stream", stream_of)
    with ThreadPoolExecutor(1) as writer:
        writer.submit(transfer.Transfer(torch.device("cuda", 3)).fetch).result()
    assert contexts == {3}


def in_megatrons_ddp(model, ranks, monkeypatch):
    class DistributedDataParallel(nn.Module):
        ddp_config = types.SimpleNamespace(use_distributed_optimizer=True)
        dp_cp_group = types.SimpleNamespace(size=lambda: ranks)

    wrapper = DistributedDataParallel()
    wrapper.module = model
    module = types.SimpleNamespace(DistributedDataParallel=DistributedDataParallel)
    monkeypatch.setitem(sys.modules, "megatron.core.distributed", module)
    return wrapper


@pytest.mark.parametrize("ranks", [1, 2])
def test_megatrons_distributed_optimizer_gives_whole_gradients_or_none(ranks, monkeypatch):
    model = nn.Linear(8, 4, bias=False)
    weight, x = model.weight, inputs(0)
    weight.main_param = weight.detach().flatten()[: weight.numel() // ranks].clone()
    optimizer = torch.optim.SGD([weight.main_param], 0.5)
    wrapper = in_megatrons_ddp(model, ranks, monkeypatch)
    with captured(model, watch=True) as sink:
        wrapper.module(x).sum().backward()
        weight.main_grad, weight.grad = weight.grad, None
        weight.main_param.grad = weight.main_grad.flatten()[: len(weight.main_param)]
        optimizer.step()
    norms = [record.summary.l2 for record in sink.tensors if record.site.role == "param_grad"]
    updates = [piece.update_norm for piece in sink.gradients if piece.level == "model"]
    norm = weight.main_grad.norm().item()
    assert norms + updates == pytest.approx([norm, norm / 2] if ranks == 1 else [])


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_only_a_copy_to_the_host_waits(device):
    """A layer on the CPU would else read a GPU's loss scale or mask before it had arrived."""
    tensor, device = mock.Mock(), torch.device(device)
    transfer.sent_to(tensor, device)
    tensor.to.assert_called_once_with(device, non_blocking=device.type == "cuda")
