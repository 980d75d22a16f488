"""Loads a torch file without running any code that it names."""

import pickle
import re
import threading
from pathlib import Path
from typing import Any

import torch

from numscope.errors import InputError
from numscope.exchange.unzipped import load_unzipped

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


class Inert:
    """Stands in for such an object. Nothing of its own class is imported or called."""

    # The full name of that class.
    origin = ""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> Any:
    """What a file gets in place of a class or function that it names."""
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
        return _load_zipped(path) if zipped else load_unzipped(path, _stand_in)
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
