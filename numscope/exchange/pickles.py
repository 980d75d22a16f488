"""Loads a torch file without running any code that it names."""

import pickle
import re
import threading
from pathlib import Path
from typing import Any

import torch

from numscope.errors import InputError

# Objects that real dumps keep beside their tensors: quantized copies, arguments, random state.
_TOLERATED = re.compile(
    r"(transformer_engine\w*|megatron|deepspeed|numpy)\.[\w.]+|argparse\.Namespace|_io\.BytesIO"
)
_GETATTR = ("getattr", "builtins.getattr")
_MAX_KINDS = 64
# torch keeps one list of allowed names for the whole process.
_allowing = threading.Lock()


class Inert:
    """Stands in for such an object. Nothing of its own class is imported or called."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _inert_method(*args: object) -> type[Inert]:
    """Stands in for getattr, by which pickle names a class's method."""
    return Inert


def load_weights(path: Path) -> Any:
    try:
        return _load(path)
    except pickle.UnpicklingError:
        with _allowing:
            return _load_with_stand_ins(path)


def _load_with_stand_ins(path: Path) -> Any:
    stand_ins: dict[str, Any] = {}
    while True:
        try:
            with torch.serialization.safe_globals([(v, name) for name, v in stand_ins.items()]):
                return _load(path)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if "not in the zipfile format" in str(error):
                raise InputError(
                    f"torch {torch.__version__} cannot load its old non-zip format without running "
                    "code. Import it under torch 2.13, or have torch.save write its default format"
                ) from None
            if not named:
                raise InputError(
                    "it is not plain tensors saved by torch.save with its default protocol"
                ) from None
            name = _GETATTR[1] if named[1] in _GETATTR else named[1]
            tolerated = name in _GETATTR or _TOLERATED.fullmatch(name)
            if not tolerated or name in stand_ins or len(stand_ins) > _MAX_KINDS:
                raise InputError(
                    f"loading it would run code ({name[:200]}). Save plain tensors, such as "
                    "model.state_dict(), or safetensors"
                ) from None
            stand_ins[name] = _inert_method if name in _GETATTR else Inert


def _load(path: Path) -> Any:
    # Only the zip format can be mapped, and so read one tensor at a time.
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
