"""Checkpoints of torch.distributed.checkpoint, whose own reader unpickles whatever it finds."""

import io
import math
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from numscope.errors import InputError
from numscope.exchange.containers import Container, Header
from numscope.exchange.training_state import training_state

METADATA = ".metadata"


class _Record:
    """Stands in for any object, and keeps its fields."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getitem__(self, key: Any) -> Any:
        return self.state[key]


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        plain = {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}
        # A class of its own, as a pickle can also set the attributes of a class.
        return plain.get((module, name)) or type("Record", (_Record,), {})


class Distributed(Container):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            metadata = _InertUnpickler(file).load()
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
