"""Loads pickles, such as torch's files, without running any code that they name."""

import functools
import os
import pickle
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from numscope.errors import InputError

# Objects that real dumps keep beside their tensors: quantized copies, arguments, random state.
_TOLERATED = re.compile(
    r"(transformer_engine\w*|megatron|deepspeed|numpy)\.[\w.]+|argparse\.Namespace|_io\.BytesIO"
)
_GETATTR = ("builtins.getattr", "__builtin__.getattr", "getattr")
_QUANTIZERS = re.compile(r"(torchao|bitsandbytes|optimum\.quanto|quanto|hqq|modelopt)\.")
_NOT_TENSORS = "it is not plain tensors saved by torch.save with its default protocol"
_MAX_KINDS = 64
# torch keeps one list of allowed names for the whole process.
_allowing = threading.Lock()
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


class Inert:
    """Stands in for a pickled object whose own class is never imported or called."""

    # The full name of that class.
    origin = ""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> Any:
    """Return a harmless replacement for a class or function that a file names, or refuse it."""
    if name in _GETATTR:
        # Pickle names a class's method through getattr. The class's stand-in serves for that too.
        return lambda owner, *args: type(owner) if isinstance(owner, Inert) else owner
    if _TOLERATED.fullmatch(name):
        return type("Inert", (Inert,), {"origin": name})
    if library := _QUANTIZERS.match(name):
        raise InputError(
            f"it holds quantized tensors of {library[1]} ({name[:200]}), which only that library's "
            "code can load. Dequantize them, and save plain tensors"
        )
    raise InputError(
        f"loading it would run code ({name[:200]}). Save plain tensors, such as "
        "model.state_dict(), or safetensors"
    )


def load_weights(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    try:
        return _load_zipped(path) if zipped else _load_unzipped(path)
    except pickle.UnpicklingError:
        if not zipped:
            raise InputError(f"{_NOT_TENSORS}, or it is cut short") from None
    with _allowing:
        return _load_with_stand_ins(path)


def _load_with_stand_ins(path: Path) -> Any:
    stand_ins: dict[str, Any] = {}
    while True:
        try:
            with torch.serialization.safe_globals([(v, name) for name, v in stand_ins.items()]):
                return _load_zipped(path)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            name = named and (_GETATTR[0] if named[1] in _GETATTR else named[1])
            if not name or name in stand_ins or len(stand_ins) > _MAX_KINDS:
                raise InputError(_NOT_TENSORS) from None
            stand_ins[name] = _stand_in(name)


def _load_zipped(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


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


def _tensor_with_dtype(storage: torch.Tensor, *arguments: Any) -> torch.Tensor:
    # These are the arguments of `_tensor`, with a dtype before the flags.
    return _tensor(storage.view(arguments[5]), *arguments[:5], *arguments[6:])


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
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.Size": tuple,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    # The subclass is named next, and `_stand_in` replaces or refuses it.
    "torch._utils._rebuild_wrapper_subclass": lambda kind, *rest: kind(),
    **dict.fromkeys(("torch.Tensor", "torch.device", "_codecs.encode"), _ignored),
    **{
        f"{module}.{name}": _ignored
        for module in ("builtins", "__builtin__")
        for name in ("set", "bytearray", "complex")
    },
}


class _Unpickler(pickle.Unpickler):
    """Loads the old format. It imports nothing: a name gives a builder or a stand-in."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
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
        return _stand_in(f"{module}.{name}")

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


def _load_unzipped(path: Path) -> Any:
    """Read torch's old non-zip format, which newer versions of torch load only by running its code.

    Such a file is five pickles (a magic number, a version, notes on the system, the content, and
    the keys of its storages), then each storage's count of elements and its little-endian bytes.
    """
    with path.open("rb") as file:
        if (_Unpickler(file).load(), _Unpickler(file).load()) != (_MAGIC, _VERSION):
            raise pickle.UnpicklingError("torch.save did not write it")
        _Unpickler(file).load()
        unpickler = _Unpickler(file)
        content, keys = unpickler.load(), _Unpickler(file).load()
        if sorted(keys) != sorted(unpickler.storages):
            raise InputError("it is damaged: the values of a tensor are missing")
        for key in keys:
            storage = unpickler.storages[key]
            count = int.from_bytes(file.read(8), "little")
            buffer = storage.view(torch.uint8).numpy().data
            if count != storage.numel() or file.readinto(buffer) != storage.nbytes:
                raise InputError("it is cut short or damaged")
    return content


class _Record(Inert):
    """Stands in for any object, and keeps its fields."""

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getitem__(self, key: Any) -> Any:
        return self.state[key]


class RecordUnpickler(pickle.Unpickler):
    """Loads every object as a record of its fields, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        plain = {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}
        # A class of its own, as a pickle can also set the attributes of a class.
        return plain.get((module, name)) or type("Record", (_Record,), {})
