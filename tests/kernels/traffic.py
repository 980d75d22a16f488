"""Counts what a GPU would do for a piece of work, by running it in Triton's interpreter."""

import collections
import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# These allocate, or make a tensor on the host.
_NO_KERNEL = ("empty", "new_empty", "empty_like", "lift_fresh", "detach", "_unsafe_view")
# These read only the lines of a sample, or nothing.
_NO_WHOLE_READ = ("index_select", "draw", "new_zeros")


def _is_kernel(op):
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return not (is_view or op.overloadpacket.__name__ in _NO_KERNEL)


class Hollow(TorchDispatchMode):
    """Gives the results of ops their shapes but no values, so that large layers cost no time."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if not _is_kernel(op) or all(x.numel() <= 64 for x in tensors):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])

        def moved(x, device):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        args, kwargs = tree_map_only(torch.Tensor, lambda x: moved(x, "meta"), (args, kwargs))
        kwargs.pop("device", None)
        return tree_map_only(torch.Tensor, lambda x: moved(x, "cpu"), op(*args, **kwargs))


class Traffic(TorchDispatchMode):
    """Counts Triton's launches through `self.backend`, torch's own ops, and reads of `operands`."""

    def __init__(self, backend, *operands):
        super().__init__()
        self.launches, self.torch_ops = collections.Counter(), collections.Counter()
        self._launch, self._operands, self._loaded = backend.launch, operands, [0] * len(operands)
        self.backend = dataclasses.replace(backend, launch=self._count_launch)

    @property
    def reads(self):
        return sum(self._loaded) / sum(x.nbytes for x in self._operands)

    @property
    def reads_of_each(self):
        return [size / x.nbytes for size, x in zip(self._loaded, self._operands, strict=True)]

    def __enter__(self):
        self.launches.clear()
        self._loaded = [0] * len(self._operands)
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if _is_kernel(op):
            self.torch_ops[name := op.overloadpacket.__name__] += 1
            for x in filter(torch.is_tensor, () if name in _NO_WHOLE_READ else args):
                self._note(np.array(x.data_ptr()), x.nbytes)
        return op(*args, **(kwargs or {}))

    def _note(self, addresses, size):
        for index, x in enumerate(self._operands):
            inside = (addresses >= x.data_ptr()) & (addresses < x.data_ptr() + x.nbytes)
            self._loaded[index] += int(inside.sum()) * size

    def _count_launch(self, kernel, *args, **constants):
        self.launches[name := kernel.fn.__name__] += 1
        with _disable_current_modes(), self._counting_loads(name):
            self._launch(kernel, *args, **constants)

    def _counting_loads(self, name):
        if not self._operands or name in _NO_WHOLE_READ:
            return contextlib.nullcontext()
        from triton.runtime.interpreter import InterpreterBuilder

        load = InterpreterBuilder.create_masked_load

        def counted(builder, pointers, mask, *args):
            values = load(builder, pointers, mask, *args)
            self._note(pointers.data[mask.data.astype(bool)], values.data.itemsize)
            return values

        return mock.patch.object(InterpreterBuilder, "create_masked_load", counted)
