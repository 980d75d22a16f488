"""CUDA graphs on a CPU: torch's own Python, over a stand-in for its compiled class.

A recording notes every op and leaves no trace of having run them. A replay runs them again on the
same tensors, where no hook sees it.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from numscope.tracing import torch_private


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.before = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            self.before += [(x, x.clone()) for x in tree_leaves(args[0])]
        result = func(*args, **kwargs or {})
        if "empty" in func.__name__:
            # Else the end of the recording would put back whatever the memory held.
            result.zero_()
        self.ops.append((func, args, kwargs or {}, result))
        return result


def _begin(graph, **_):
    graph.recording = _Recording().__enter__()
    _begin.active = True


def _end(graph):
    graph.recording.__exit__(None, None, None)
    _begin.active = False
    for tensor, values in reversed(graph.recording.before):
        tensor.data.copy_(values)


def _replay(graph):
    with torch_private.Isolated():
        for func, args, kwargs, result in graph.recording.ops:
            if func.is_view or func.namespace != "aten":
                continue
            again = func(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor):
                    old.data.copy_(new)


def install(monkeypatch):
    """Return a list that gets an entry whenever capture works on tensors during a recording."""
    methods = {"capture_begin": _begin, "capture_end": _end, "replay": _replay}
    methods |= {"__init__": lambda *_: None}
    methods |= {"__new__": staticmethod(lambda kind, *_: object.__new__(kind))}
    for name, method in methods.items():
        monkeypatch.setattr(torch._C._CUDAGraph, name, method, raising=False)
    for name in ("synchronize", "empty_cache", "Stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    # All of capture's work is isolated, which would hide it from the recording.
    intrusions, enter, _begin.active = [], torch_private.Isolated.__enter__, False

    def noting(isolated):
        intrusions.extend([isolated] * _begin.active)
        enter(isolated)

    monkeypatch.setattr(torch_private.Isolated, "__enter__", noting)
    return intrusions
