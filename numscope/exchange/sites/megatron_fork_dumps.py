"""Dumps of the Megatron fork (NVIDIA/Megatron-LM pull request 1794), one tensor a file.

A file names only its layer and its operand. Which linear of the layer, and which micro-batch,
follow from the order of the files in its folder.
"""

import dataclasses
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from numscope.errors import InputError
from numscope.exchange.entries import Skipped, SourceFile, SourceTensor, make_site
from numscope.exchange.readers.tensor_files import TensorFile, TorchFile
from numscope.kernels.functions import summarize
from numscope.schema.naming import MEGATRON_DENSE_LINEARS as LINEARS

# For each of the fork's names: our role, whether it is transposed, and its order within a call.
_FORWARD = {
    "input": ("input", False, 0),
    "input_A": ("input", False, 0),
    "weight": ("weight", False, 1),
    "input_B": ("weight", True, 1),
    "output": ("output", False, 2),
}
_BACKWARD = {
    "input": ("grad_output", False, 0),
    "grad_output": ("grad_output", False, 0),
    "weight": ("weight", False, 1),
    "input_A": ("grad_output", True, 2),
    "input_B": ("input", False, 3),
    "output": ("grad_weight", False, 4),
    "grad_input": ("grad_input", False, 5),
    "grad_input_A": ("grad_input", False, 5),
    "grad_weight": ("grad_weight", False, 6),
    "grad_input_B": ("grad_weight", True, 6),
}
_ATTENTION = {
    "query": "query",
    "key": "key",
    "value": "value",
    "attention_probs": "probs",
    "attention_weights": "probs",
    "mm_output": "unscaled_scores",
    "output": "output",
}
# In MX runs, the product of queries and keys is saved under the other product's names.
_MX_SCORES = {"attention_probs": "query", "value": "key", "output": "unscaled_scores"}


@dataclass(frozen=True)
class ForkDump:
    file: SourceFile
    name: str
    layer_type: str
    backward: bool
    quant_type: str
    component: str
    layer: int | None
    rank: int
    step: int
    is_newest: bool
    shape: tuple[int, ...]
    # Equal for a tensor and its transpose.
    values: bytes


def read_dump(file: SourceFile, opened: TensorFile) -> ForkDump | Skipped | None:
    """Read a dump's metadata. Return None if the file is not the fork's."""
    content = opened.content if isinstance(opened, TorchFile) else None
    about = content.get("metadata") if isinstance(content, Mapping) else None
    if not isinstance(about, Mapping) or not {"tensor_name", "layer_type"} <= about.keys():
        return None
    if "tensor" not in opened.keys:
        raise InputError("it has a dump's metadata, but no tensor")
    name = str(about["tensor_name"])
    if name.endswith("_quantized"):
        return Skipped(file.name, "it is a rounded copy of another file's tensor", failed=False)
    if name.endswith("matmul_input_buffer"):
        return Skipped(file.name, "it is scratch memory", failed=False)
    tensor = opened.load("tensor")
    return ForkDump(
        file,
        name,
        layer_type=str(about["layer_type"]),
        backward=about.get("operation") == "backward",
        quant_type=str(about.get("quant_type")),
        component=str(about.get("component")),
        layer=_number(about, "layer_idx"),
        rank=_number(about, "rank") or 0,
        step=_number(about, "iteration") or 0,
        is_newest="iteration" in about and "_sample" not in file.path.name,
        shape=tuple(tensor.shape),
        values=_values_digest(tensor),
    )


def place_dumps(dumps: Iterable[ForkDump]) -> Iterator[SourceTensor | Skipped]:
    """Give a site to each dump of one folder, by the order in which they were saved."""
    dumps = sorted(dumps, key=_saving_order)
    # Megatron counts layers from 1, but the fork's test scripts count from 0.
    first_layer = 0 if any(dump.layer == 0 for dump in dumps) else 1
    streams = defaultdict(list)
    for dump in dumps:
        layer = None if dump.layer is None else dump.layer - first_layer
        stream = dump.rank, dump.step, layer, dump.layer_type
        streams[stream].append(dataclasses.replace(dump, layer=layer))
    placed: dict[SourceFile, SourceTensor | Skipped] = {}
    for (*_, layer_type), same in streams.items():
        placed.update((_place_attention if layer_type == "attention" else _place_linears)(same))
    return (placed[dump.file] for dump in dumps)


def _place_linears(dumps: list[ForkDump]) -> Iterator[tuple[SourceFile, SourceTensor | Skipped]]:
    seen: dict[object, SourceTensor] = {}
    for backward, roles in ((False, _FORWARD), (True, _BACKWARD)):
        calls = _split_into_calls([dump for dump in dumps if dump.backward == backward], roles)
        named = len(calls) % len(LINEARS) == 0 and dumps[0].layer is not None
        for number, call in enumerate(calls):
            micro_batch, index = divmod(number, len(LINEARS))
            module = LINEARS[-1 - index if backward else index]
            place = {"micro_batch": micro_batch}
            if not named:
                module = dumps[0].layer_type
                place = {"micro_batch": 0, "call": len(calls) - 1 - number if backward else number}
            for dump in call:
                role, transposed, _ = roles.get(dump.name, ("custom", False, 0))
                if backward and dump.name == "output" and not _is_weight_gradient(dump, call):
                    role = "grad_input"
                entry = _entry(dump, module, role, transposed, **place)
                first = seen.setdefault((module, *place.values(), role, dump.values), entry)
                yield dump.file, entry if first is entry else _skip_duplicate(dump, first)


def _split_into_calls(
    dumps: list[ForkDump], roles: Mapping[str, tuple[str, bool, int]]
) -> list[list[ForkDump]]:
    """Split dumps into calls where their order stops rising, so a lost file shifts no other."""
    calls: list[list[ForkDump]] = []
    last = -1
    for dump in dumps:
        order = roles[dump.name][2] if dump.name in roles else None
        if not calls or (order is not None and order <= last):
            calls.append([])
        calls[-1].append(dump)
        last = last if order is None else order
    return calls


def _is_weight_gradient(dump: ForkDump, call: list[ForkDump]) -> bool:
    """Tell whether a backward `output` is the weight's gradient. Older forks saved the input's."""
    return dump.is_newest or any(other.name in ("input_A", "input_B") for other in call)


def _place_attention(dumps: list[ForkDump]) -> Iterator[tuple[SourceFile, SourceTensor | Skipped]]:
    latest: dict[str, tuple[ForkDump, SourceTensor]] = {}
    counts: Counter[str] = Counter()
    names = ["", *(dump.name for dump in dumps), ""]
    for dump, before, after in zip(dumps, names, names[2:], strict=False):
        role = _attention_role(dump, before, after)
        if role in latest:
            earlier, first = latest[role]
            if earlier.values == dump.values and earlier.quant_type != dump.quant_type:
                yield dump.file, _skip_duplicate(dump, first)
                continue
        # A batched product takes its keys transposed; fused attention takes four dimensions.
        transposed = role in ("key", "grad_key") and len(dump.shape) == 3
        entry = _entry(
            dump,
            "self_attention.core_attention",
            role,
            transposed,
            micro_batch=counts[role if role != "custom" else dump.name],
            component="attention_core",
        )
        yield dump.file, dataclasses.replace(entry, gemm=role not in ("scores", "unscaled_scores"))
        latest[role] = dump, entry
        counts[role if role != "custom" else dump.name] += 1


def _attention_role(dump: ForkDump, before: str, after: str) -> str:
    """Return a dump's role. Both products save an `output`, so its neighbours tell which it is."""
    name = dump.name.removeprefix("grad_")
    prefix = "grad_" if dump.backward or name != dump.name else ""
    if dump.quant_type.startswith("mxfp_") and dump.component == "attention" and name in _MX_SCORES:
        role = _MX_SCORES[name]
    elif name == "output" and (after == "grad_query" if prefix else before in ("key", "mm_output")):
        role = "scores" if len(dump.shape) == 3 else "output"
    elif name in _ATTENTION:
        role = _ATTENTION[name]
    else:
        return "custom"
    # A backward pass may save its forward operands again, under their own names.
    return prefix + role if name != dump.name or name == "output" else role


def _entry(dump: ForkDump, module: str, role: str, transposed: bool, **known: Any) -> SourceTensor:
    if dump.layer is not None:
        module = f"decoder.layers.{dump.layer}.{module}"
    if role in ("weight", "grad_weight"):
        known["name"] = f"{module}.weight"
    if role == "weight":
        # With one shard number, ranks that hold equal values count as copies.
        known["shard"] = 0
    if role == "custom":
        known["name"] = dump.name
    site = make_site(module, role, dump.step, dump.rank, **known)
    transposed = transposed and len(dump.shape) > 1
    return SourceTensor(dump.file, "tensor", site, transposed, named=False, inferred=True)


def _skip_duplicate(dump: ForkDump, first: SourceTensor) -> Skipped:
    first.duplicates.append(dump.file)
    return Skipped(dump.file.name, "it repeats a tensor that was saved before it", failed=False)


def _saving_order(dump: ForkDump) -> tuple[str, int, str]:
    # The time comes first, as the counter starts again with the process.
    named = re.match(r"(\d{8}_\d{6})_(?:(\d{1,18})_)?", dump.file.path.name)
    return (named[1], int(named[2] or 0), dump.file.name) if named else ("", 0, dump.file.name)


def _number(about: Mapping[str, Any], key: str) -> int | None:
    value = about.get(key)
    if value is not None and (type(value) is not int or not 0 <= value < 10**9):
        raise InputError(f"its {key} is {str(value)[:40]!r}, not a count")
    return value


def _values_digest(tensor: torch.Tensor) -> bytes:
    fingerprint = summarize(tensor).fingerprint
    return hashlib.sha256(fingerprint.patterns.tobytes() + fingerprint.counts.tobytes()).digest()
