"""Sites for the tensors of a checkpoint, whose files are read together.

A quantized weight and its scales can lie in different files, so a whole folder is placed at once.
"""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numscope.errors import InputError
from numscope.exchange.entries import (
    QuantizedParts,
    Skipped,
    SourceFile,
    SourceTensor,
    make_site,
    name_some,
    skip_reason,
)
from numscope.exchange.quantized.config import Quantization, read_json, read_quantization
from numscope.exchange.quantized.matching import QuantizedWeight, match_weights
from numscope.exchange.readers.tensor_files import Header
from numscope.schema import naming


@dataclass(frozen=True)
class CheckpointFile:
    file: SourceFile
    headers: Mapping[str, Header]
    step: int
    rank: int
    # `prefix` goes before each name, and `columns` into each site.
    prefix: str
    columns: Mapping[str, Any]


def place_checkpoint(files: Sequence[CheckpointFile]) -> Iterator[SourceTensor | Skipped]:
    """Give a site to each tensor in the files of one folder."""
    folder = files[0].file.path.parent
    try:
        config = read_quantization(folder)
        conv1d = read_json(folder / "config.json").get("model_type") in naming.CONV1D_MODELS
    except InputError as error:
        yield from (Skipped(one.file.name, skip_reason(error)) for one in files)
        return
    for shards, listed in _models(folder, files):
        yield from _place_model(shards, listed, config, conv1d)


def _models(
    folder: Path, files: Sequence[CheckpointFile]
) -> Iterator[tuple[list[CheckpointFile], Iterable[str]]]:
    """Yield the files of each model, and the keys that its index lists in files not read."""
    rest = list(files)
    for index in sorted(folder.glob("*.index.json")):
        try:
            weight_map = dict(read_json(index)["weight_map"])
            names = set(weight_map.values())
        except (InputError, LookupError, TypeError, ValueError):
            continue  # Discovery has reported it.
        if shards := [one for one in rest if one.file.path.name in names]:
            rest = [one for one in rest if one.file.path.name not in names]
            unread = names - {one.file.path.name for one in shards}
            yield shards, [key for key, name in weight_map.items() if name in unread]
    # Files that repeat a key are other ranks or other steps, and each has its own scales.
    holders = Counter(key for one in rest for key in one.headers)
    shards = []
    for one in rest:
        if any(holders[key] > 1 for key in one.headers):
            yield [one], ()
        else:
            shards.append(one)
    yield shards, ()


def _place_model(
    shards: Sequence[CheckpointFile], unread: Iterable[str], config: Quantization, conv1d: bool
) -> Iterator[SourceTensor | Skipped]:
    holder = {key: shard.file for shard in shards for key in shard.headers}
    headers = {key: header for shard in shards for key, header in shard.headers.items()}
    matches = match_weights(headers, [key for key in unread if key not in headers], config)
    weights = {weight.parts["codes"]: weight for weight in matches.weights}
    parts = {key for weight in matches.weights for key in weight.parts.values()}
    unused = set(matches.unused_scales)
    for shard in shards:
        skipped, stacks = defaultdict(list), []
        for key in sorted(shard.headers, key=naming.natural_order):
            if key in weights:
                # gpt-oss's blocks have a dimension of their own.
                name, dims = weights[key].name, headers[key].dims - key.endswith("blocks")
                entry = _entry(shard, name, dims == 2, conv1d)
                yield _with_scales(entry, weights[key], holder, config)
                stacks += [name] * _is_stack(name, dims)
            elif key in matches.refused:
                skipped[matches.refused[key]].append(key)
            elif key in unused:
                skipped[""].append(key)
            elif key not in parts:
                yield _entry(shard, key, shard.headers[key].is_matrix, conv1d)
                stacks += [key] * _is_stack(key, headers[key].dims)
        if skipped.pop("", None):
            scales = "scales of activations, of the KV cache or of unrounded weights"
            yield Skipped(shard.file.name, f"{scales} are not weights", failed=False)
        for reason, keys in skipped.items():
            modules = _modules(shard, keys)
            yield Skipped(shard.file.name, f"{name_some(keys)}: {reason}", modules=modules)
        if stacks:
            reason = "weights stacked in three dimensions are `param`s, which block recipes skip"
            yield Skipped(shard.file.name, reason, False, _modules(shard, stacks))


def _modules(shard: CheckpointFile, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((shard.prefix + key).rpartition(".")[0] for key in keys))


def _is_stack(key: str, dims: int) -> bool:
    is_matrix = naming.MATRIX_PARAMETER.search(key) and not naming.VECTOR_PARAMETER.search(key)
    return dims == 3 and bool(is_matrix)


def _entry(shard: CheckpointFile, key: str, is_matrix: bool, conv1d: bool) -> SourceTensor:
    role = "weight" if is_matrix and not naming.VECTOR_PARAMETER.search(key) else "param"
    name = shard.prefix + key
    columns = (
        {**shard.columns, "layer": None} if naming.MEGATRON_CHUNK.match(key) else shard.columns
    )
    site = make_site(name.rpartition(".")[0], role, shard.step, shard.rank, name=name, **columns)
    module, _, leaf = key.rpartition(".")
    transposed = conv1d and role == leaf == "weight" and naming.is_conv1d(module)
    return SourceTensor(shard.file, key, site, transposed)


def _with_scales(
    entry: SourceTensor,
    weight: QuantizedWeight,
    holder: Mapping[str, SourceFile],
    config: Quantization,
) -> SourceTensor:
    turned = entry.transposed and (weight.layout.turns_conv1d or config.method == "modelopt")
    parts = {argument: (holder[key].path, key) for argument, key in weight.parts.items()}
    # Not the file's own digest, so that codes once stored unscaled are not taken for this weight.
    digests = "".join(holder[key].digest for key in weight.parts.values())
    file = dataclasses.replace(entry.file, digest=hashlib.sha256(digests.encode()).hexdigest()[:16])
    encoded = QuantizedParts(weight.layout, config, parts, turned)
    return dataclasses.replace(entry, file=file, encoded=encoded)
