"""Reads torch's old non-zip format, which newer versions of torch load only by running its code.

Such a file is five pickles (a magic number, a version, notes on the system, the content, and the
keys of its storages), and then each storage's count of elements and its little-endian bytes.
"""

import functools
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from numscope.errors import InputError

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}


def _tensor(
    storage: torch.Tensor,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: object = None,
    hooks: object = None,
    flags: dict[str, bool] | None = None,
) -> torch.Tensor:
    if flags and flags.get("neg"):
        raise InputError("it holds a negated view. Save tensor.resolve_neg()")
    # as_strided refuses to reach past the storage.
    return storage.as_strided(shape, strides, offset)


def _tensor_of_dtype(
    storage: torch.Tensor,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: object,
    hooks: object,
    dtype: torch.dtype,
    flags: dict[str, bool] | None = None,
) -> torch.Tensor:
    return _tensor(storage.view(dtype), offset, shape, strides, flags=flags)


def _tensor_with_attributes(
    rebuild: Callable[..., Any], kind: object, arguments: tuple[Any, ...], attributes: object
) -> Any:
    # `kind` is a stand-in if the tensor is of a subclass, whose data need not be its values.
    return kind() if isinstance(kind, type) else rebuild(*arguments)


def _ignored(*arguments: object) -> None:
    return None


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_dtype,
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.Size": tuple,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    # The subclass is named next, and `stand_in` replaces or refuses it.
    "torch._utils._rebuild_wrapper_subclass": lambda kind, *rest: kind(),
    **dict.fromkeys(("torch.Tensor", "torch.device", "_codecs.encode"), _ignored),
    **{
        f"{module}.{name}": _ignored
        for module in ("builtins", "__builtin__")
        for name in ("set", "bytearray", "complex")
    },
}


class _Unpickler(pickle.Unpickler):
    """Imports nothing: a name gives one of the builders above, or what `stand_in` gives."""

    def __init__(self, file: BinaryIO, stand_in: Callable[[str], Any]) -> None:
        super().__init__(file, encoding="utf-8")
        self._stand_in = stand_in
        self._unclaimed_bytes = os.fstat(file.fileno()).st_size
        self.storages: dict[str, torch.Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # Old files name a GPU tensor's storage `torch.cuda.FloatStorage`.
        path = f"{'torch' if module == 'torch.cuda' else module}.{name}"
        if path in _STORAGES:
            return _STORAGES[path]
        if path in _BUILDERS:
            # A wrapper of its own, as a pickle can set the attributes of what it is given.
            return functools.partial(_BUILDERS[path])
        return self._stand_in(f"{module}.{name}")

    def persistent_load(self, saved: Any) -> torch.Tensor:
        kind, *about = saved
        if kind != "storage":
            raise InputError("it holds a whole module. Save model.state_dict(), or safetensors")
        dtype, key, _device, count, view = about
        if key not in self.storages:
            self._unclaimed_bytes -= count * dtype.itemsize
            if count < 0 or self._unclaimed_bytes < 0:
                raise InputError("it is cut short: its tensors are larger than the file")
            self.storages[key] = torch.empty(count, dtype=dtype)
        if view is not None:
            raise InputError("it was saved by a torch older than 0.4.1. Save it again")
        return self.storages[key]


def load_unzipped(path: Path, stand_in: Callable[[str], Any]) -> Any:
    """The file's content. `stand_in` replaces, or refuses, each name that is not a tensor's."""
    with path.open("rb") as file:

        def next_pickle() -> Any:
            return _Unpickler(file, stand_in).load()

        if (next_pickle(), next_pickle()) != (_MAGIC, _VERSION):
            raise pickle.UnpicklingError("torch.save did not write it")
        next_pickle()
        unpickler = _Unpickler(file, stand_in)
        content = unpickler.load()
        keys = next_pickle()
        if sorted(keys) != sorted(unpickler.storages):
            raise InputError("it is damaged: the values of a tensor are missing")
        for key in keys:
            storage = unpickler.storages[key]
            count = int.from_bytes(file.read(8), "little")
            buffer = storage.view(torch.uint8).numpy().data
            if count != storage.numel() or file.readinto(buffer) != storage.nbytes:
                raise InputError("it is cut short or damaged")
    return content
