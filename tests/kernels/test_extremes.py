"""The kernels of `watch` against torch's aminmax."""

from unittest import mock

import numpy as np
import pytest
import torch

from numscope.kernels.extremes.keys import DTYPES
from numscope.kernels.extremes.readings import ExtremesReadings

SPECIALS = (torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0)


def tensors(dtype, sizes):
    """Of each size: any signs, one sign, subnormals, and a special value first, last or inside."""
    generator = torch.Generator().manual_seed(0)
    for turn, size in enumerate(sizes):
        x = torch.randn(size, generator=generator, dtype=torch.float64)
        special = x.to(dtype, copy=True)
        special[(0, -1, size // 2)[turn % 3]] = SPECIALS[turn % len(SPECIALS)]
        one_sign = (x.abs() + 1) * (-1) ** turn
        yield from (y.to(dtype) for y in (x, one_sign, x * torch.finfo(dtype).tiny / 8, special))


def by_torch(xs):
    return np.array([[float(end) for end in x.aminmax()] for x in xs])


@pytest.mark.quick
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_cpu_kernel_equals_aminmax(dtype, threads, monkeypatch):
    xs = [*tensors(dtype, [*range(1, 70), 127, 128, 129, 2**15, 2**16 + 1, 2**17 + 67])]
    xs += [xs[-4][3:], xs[-4][:-67].view(64, -1).t(), xs[-4][:-67].view(4, 8, -1).permute(1, 2, 0)]
    wanted = by_torch(xs)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.delattr(torch, "aminmax")
    readings = ExtremesReadings()
    singly, together = [readings.add(x) for x in xs], readings.add_all(xs)
    np.testing.assert_array_equal(readings.values()[singly], wanted)
    np.testing.assert_array_equal(readings.values()[together], wanted)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_with_gaps_or_no_memory_of_their_own_are_read_too():
    x = torch.arange(24.0).view(4, 6)
    xs = [x[:, 1:4], x[::2], x[1, 2].expand(5, 5), torch._neg_view(x), x]
    readings = ExtremesReadings()
    indices = [readings.add(x) for x in xs]
    np.testing.assert_array_equal(readings.values()[indices], by_torch(xs))

    nested = torch.nested.as_nested_tensor([x, x[:2]])
    unread = [
        x.to_sparse(),
        x.to_sparse_csr(),
        x.to("meta"),
        x[:0],
        x.long(),
        nested,
        x.to_mkldnn(),
    ]
    assert [readings.add(y) for y in unread] == [None] * len(unread)

    def inside(y):
        indices.append(readings.add(y.detach()))
        return y.sum()

    torch.func.grad(inside)(x + 1)
    assert readings.values()[indices[-1]].tolist() == [1, 24]


@pytest.mark.triton
def test_the_gpu_kernel_reads_tensors_of_all_dtypes_in_one_launch(monkeypatch):
    pytest.importorskip("triton")
    from numscope.kernels.extremes import gpu, readings

    monkeypatch.setattr(gpu, "PIECE", 2 * gpu.BLOCK)
    monkeypatch.setattr(readings, "_kernels", lambda device: gpu)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    xs = [x for dtype in DTYPES[:3] for x in tensors(dtype, [8, 24, 4096, 4104, 2 * gpu.PIECE + 8])]
    there = [x.cuda() if torch.cuda.is_available() else x for x in xs]
    # torch reads what the kernel cannot: this is not aligned.
    there, xs = [*there, there[-1][1:-7]], [*xs, xs[-1][1:-7]]
    assert all(map(readings.find_gpu_memory, there[:-1]))
    found = ExtremesReadings()
    with (
        mock.patch.object(gpu, "launch", wraps=gpu.launch) as launch,
        mock.patch.object(torch, "aminmax", wraps=torch.aminmax) as aminmax,
    ):
        indices = found.add_all(there)
    np.testing.assert_array_equal(found.values()[indices], by_torch(xs))
    assert (launch.call_count, aminmax.call_count) == (1, 1)
