"""Opens each kind of file of tensors, so that one tensor at a time is in memory."""

import io
import math
import re
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from numscope.errors import InputError
from numscope.exchange.readers.pickles import Inert, RecordUnpickler, load_weights
from numscope.exchange.readers.training_state import training_state

# Where training scripts put the model in a checkpoint that also holds an optimizer.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module")
_MAX_DEPTH = 32
_TENSOR_CLASS = re.compile(r"^transformer_engine.*[Tt]ensor|ShardedTensor|^numpy.*_reconstruct$")
# safetensors' name for each of torch's dtypes.
SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
_TORCH_DTYPES = {saved: getattr(torch, name) for name, saved in SAFETENSORS_DTYPES.items()} | {
    "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64,
}
# The file that describes a distributed checkpoint.
METADATA = ".metadata"


@dataclass(frozen=True, slots=True)
class Header:
    """What is known of a tensor without reading its values."""

    dims: int
    dtype: torch.dtype

    @property
    def is_matrix(self) -> bool:
        return self.dims == 2 and self.dtype.is_floating_point


class TensorFile(ABC):
    # A file of one bare tensor has the one key "".
    keys: list[str]
    # What it holds beside the model.
    left_out: Sequence[str] = ()
    # Other files that its tensors lie in.
    shards: Sequence[Path] = ()
    # Stand-ins, each with the name of the class that it replaced, and optimizers' settings.
    objects: Mapping[str, str] = {}
    # The keys of the file's own dict that hold further dicts or lists.
    outer: Sequence[str] = ()

    @abstractmethod
    def load(self, key: str) -> torch.Tensor: ...

    def header(self, key: str) -> Header:
        tensor = self.load(key)
        return Header(tensor.dim(), tensor.dtype)


class SafetensorsFile(TensorFile):
    def __init__(self, path: Path) -> None:
        from safetensors import safe_open

        self._file = safe_open(path, framework="pt")
        self.keys = self._file.keys()
        notes = self._file.metadata() or {}
        if "_quantization_metadata" in notes:
            raise InputError(
                "it is quantized for ComfyUI (_quantization_metadata), whose scales numscope "
                "cannot apply. Import the model before it was quantized"
            )
        if "DCP_SHARDING_INFO" in notes and path.name.startswith("shard-"):
            raise InputError(
                "it holds one rank's pieces of tensors. Join them with torch's "
                "consolidate_safetensors_files, and import the result"
            )

    def load(self, key: str) -> torch.Tensor:
        return self._file.get_tensor(key)

    def header(self, key: str) -> Header:
        about = self._file.get_slice(key)
        if about.get_dtype() not in _TORCH_DTYPES:
            raise InputError(f"{key[:200]!r} is {about.get_dtype()}, which torch cannot hold")
        return Header(len(about.get_shape()), _TORCH_DTYPES[about.get_dtype()])


class NumpyFile(TensorFile):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise InputError("it is not a NumPy file")
        self._file = np.load(path, mmap_mode="c", allow_pickle=False)
        self._reading = threading.Lock()
        self.keys = [""] if isinstance(self._file, np.ndarray) else list(self._file)

    def load(self, key: str) -> torch.Tensor:
        with self._reading:
            array = np.asarray(self._file[key] if key else self._file)
        if array.dtype.kind not in "fiub":
            raise InputError(
                f"it holds {array.dtype}, not real numbers. NumPy forgets bfloat16 and FP8: save "
                "those as safetensors"
            )
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


class TorchFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self.content = model = load_weights(path)
        if isinstance(model, Mapping):
            for key in _MODEL_KEYS:
                if isinstance(model.get(key), Mapping) and _holds_tensors(model[key]):
                    others = (k for k in model if k != key and _holds_tensors(model[k]))
                    self.left_out, model = list(map(str, others)), model[key]
                    break
        if isinstance(model, Mapping):
            self.outer = [str(k) for k, v in model.items() if isinstance(v, Mapping | list | tuple)]
        self._tensors: dict[str, torch.Tensor] = {}
        self.objects = {}
        for key, value in _leaves(model, "", set()):
            if isinstance(value, Inert):
                self.objects[key] = str(value.origin)
            elif not isinstance(value, torch.Tensor):
                if "param_groups" in key:
                    self.objects[key] = ""
            elif self._tensors.setdefault(key, value) is not value:
                raise InputError(f"two of its tensors are both named {key[:200]!r}")
        self.keys = list(self._tensors)

    def header(self, key: str) -> Header:
        return Header(self._tensors[key].dim(), self._tensors[key].dtype)

    def load(self, key: str) -> torch.Tensor:
        tensor = self._tensors[key]
        # With strides of zero, a file of a few bytes can stand for terabytes.
        if (
            tensor.layout is torch.strided
            and tensor.nbytes > 2**30 + tensor.untyped_storage().nbytes()
        ):
            raise InputError(f"it is a view that expands to {tensor.nbytes:,} bytes")
        return tensor.detach()


def _holds_tensors(value: Any) -> bool:
    return any(
        isinstance(leaf, torch.Tensor) or (isinstance(leaf, Inert) and is_tensor_class(leaf.origin))
        for _, leaf in _leaves(value, "", set())
    )


def is_tensor_class(name: str) -> bool:
    """Tell whether a stand-in for this class took the place of a tensor's values."""
    return bool(_TENSOR_CLASS.search(str(name)))


def _leaves(value: Any, key: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping | list | tuple) or not value:
        yield key, value
    elif id(value) not in seen:
        if depth > _MAX_DEPTH:
            raise InputError(f"it nests more than {_MAX_DEPTH} levels deep")
        # A pickle can hold a list that holds itself.
        seen.add(id(value))
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}" if key else str(name), seen, depth + 1)


class DistributedCheckpoint(TensorFile):
    """A checkpoint of torch.distributed.checkpoint, whose own reader unpickles anything."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            metadata = RecordUnpickler(file).load()
        self._folder = path.parent
        items = metadata["state_dict_metadata"].items()
        tensors = {key: about for key, about in items if "size" in getattr(about, "state", ())}
        # Found here, so that the files of the optimizer's state need not be present.
        state = training_state([key for key, _ in items])
        self.left_out = sorted({state[key] for key in tensors if key in state})
        self._tensors = {key: about for key, about in tensors.items() if key not in state}
        self.keys = list(self._tensors)
        self._chunks = defaultdict(list)
        for index, place in metadata["storage_data"].items():
            if index["fqn"] in self._tensors:
                if Path(place["relative_path"]).name != place["relative_path"]:
                    raise InputError(f"{place['relative_path']!r} is not in its folder")
                self._chunks[index["fqn"]].append((index["offset"], place))
        names = {place["relative_path"] for chunks in self._chunks.values() for _, place in chunks}
        self.shards = [self._folder / name for name in sorted(names)]
        if lost := [shard.name for shard in self.shards if not shard.is_file()]:
            raise InputError(f"its shard {lost[0]} is missing")

    def header(self, key: str) -> Header:
        about = self._tensors[key]
        return Header(len(about["size"]), about["properties"][0])

    def load(self, key: str) -> torch.Tensor:
        about = self._tensors[key]
        if math.prod(about["size"]) > sum(place["length"] for _, place in self._chunks[key]):
            raise InputError("its shards are smaller than it is")
        whole = torch.empty(about["size"], dtype=about["properties"][0])
        filled = torch.zeros(about["size"], dtype=torch.bool)
        for offsets, place in self._chunks[key]:
            with (self._folder / place["relative_path"]).open("rb") as file:
                file.seek(place["offset"])
                data = io.BytesIO(file.read(place["length"]))
            chunk = torch.load(data, map_location="cpu", weights_only=True)
            span = tuple(slice(at, at + n) for at, n in zip(offsets, chunk.shape, strict=True))
            whole[span], filled[span] = chunk.detach(), True
        if not filled.all():
            raise InputError("its shards do not cover all of it")
        return whole


def open_tensor_file(path: Path) -> TensorFile:
    if not path.is_file():
        raise InputError("it is not a plain file" if path.exists() else "it is missing")
    with path.open("rb") as file:
        start = file.read(40)
    if not start:
        raise InputError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer. Run `git lfs pull`")
    if path.name == METADATA:
        return DistributedCheckpoint(path)
    if path.suffix.lower() in (".npy", ".npz"):
        return NumpyFile(path)
    return SafetensorsFile(path) if path.suffix.lower() == ".safetensors" else TorchFile(path)
