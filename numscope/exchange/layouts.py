"""Sites for checkpoints, loose arrays, and upstream Megatron's and TransformerEngine's dumps."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from numscope.errors import InputError
from numscope.exchange.checkpoints import CheckpointFile
from numscope.exchange.containers import Container, Numpy, is_tensor_class
from numscope.exchange.entries import Entry, Skipped, SourceFile, site_of, some_of
from numscope.exchange.training_state import training_state
from numscope.schema.naming import describe, natural_order

_ENGINE_ROLES = {
    "activation": "input",
    "weight": "weight",
    "output": "output",
    "gradient": "grad_output",
    "dgrad": "grad_input",
    "wgrad": "grad_weight",
}
_MEGATRON_DUMP = re.compile(r".*/(wgrads|dgrads|activations|params)/iter_(\d{1,9})/mp_rank[\d_]+")
_MEGATRON_ROLES = {
    "activations": {"input0": "input", "output0": "output"},
    "dgrads": {"input0": "grad_input", "output0": "grad_output"},
}
_MODEL_PARALLEL = re.compile(r"mp_rank_\d{1,9}((?:_\d{1,9})*)")
_STEP_FOLDER = re.compile(r"(?:checkpoint|iter|step|global_step)[-_]?(\d{1,9})")
_NO_GEMM = re.compile(r"norm|embedding")


def entries_of(
    file: SourceFile, container: Container, step: int | None
) -> Iterator[Entry | Skipped | CheckpointFile]:
    """`step` is for files that are not dumps of a known step."""
    path = file.path.absolute()
    if "high_precision" in container.keys or _has_quantized_copy(container):
        yield _engine_dump(file, container)
    elif not container.keys and not container.left_out and not _unread(container):
        raise InputError("it holds no plain tensor")
    elif dump := _MEGATRON_DUMP.fullmatch(path.with_suffix("").as_posix()):
        # Megatron names these by the count of finished steps.
        yield from _megatron_dump(file, container, dump[1], max(int(dump[2]) - 1, 0))
        yield from _skip_unread(file, _unread(container))
    else:
        if step is None:
            folders = (_STEP_FOLDER.fullmatch(folder.name) for folder in list(path.parents)[:2])
            step = next((int(match[1]) for match in folders if match), 0)
        yield from _named_tensors(file, container, step)


def _named_tensors(
    file: SourceFile, container: Container, step: int
) -> Iterator[Entry | Skipped | CheckpointFile]:
    is_model = not isinstance(container, Numpy) or any(k.endswith("weight") for k in container.keys)
    if container.keys == [""] or not is_model:
        stem = str(PurePosixPath(file.name).with_suffix(""))
        for key in sorted(container.keys, key=natural_order):
            module = f"{stem}/{key}" if key else stem
            yield Entry(file, key, site_of(module, "custom", step), named=bool(key))
        return
    state = training_state([*container.keys, *container.objects], container.outer)
    headers = {key: container.header(key) for key in container.keys if key not in state}
    yield CheckpointFile(file, headers, step, *_model_parallel_place(file.path))
    unread = {key: origin for key, origin in _unread(container).items() if key not in state}
    yield from _skip_unread(file, unread)
    others = (state[key] for key in container.keys if key in state)
    if left_out := list(dict.fromkeys([*container.left_out, *others])):
        reason = f"only the model is imported, not {some_of(left_out)}"
        yield Skipped(file.name, reason, failed=False)


def _has_quantized_copy(container: Container) -> bool:
    return "quantized" in container.keys or bool(container.objects.get("quantized"))


def _unread(container: Container) -> dict[str, str]:
    """The class of each object whose values only that class's own code could load."""
    return {key: origin for key, origin in container.objects.items() if is_tensor_class(origin)}


def _skip_unread(file: SourceFile, unread: Mapping[str, str]) -> Iterator[Skipped]:
    for origin in sorted(set(unread.values())):
        keys = [key for key in unread if unread[key] == origin]
        is_numpy = origin.startswith("numpy")
        kind = "a NumPy array" if is_numpy else origin[:200]
        reason = f"{some_of(keys)}: loading {kind} would run code. Save plain torch tensors"
        # Scripts keep such things as their history of losses in NumPy arrays.
        failed = not is_numpy or any(key.endswith(("weight", "bias")) for key in keys)
        modules = tuple(dict.fromkeys(key.rpartition(".")[0] for key in keys if failed))
        yield Skipped(file.name, reason, failed, modules)


def _megatron_dump(
    file: SourceFile, container: Container, label: str, step: int
) -> Iterator[Entry]:
    rank, stage, known = _model_parallel_place(file.path)
    chunks = {key.partition(".")[0] for key in container.keys}
    if len(chunks) > 1:
        known["layer"] = None
    for key in container.keys:
        name = stage + (key if len(chunks) > 1 else key.partition(".")[2])
        if label in _MEGATRON_ROLES:
            module, _, slot = name.rpartition("/")
            role = _MEGATRON_ROLES[label].get(slot, "custom")
            # Their hooks keep the last micro-batch, and do not say which that was.
            site = site_of(module if role != "custom" else name, role, step, rank, **known)
            yield Entry(file, key, site, gemm=not _NO_GEMM.search(module.rpartition(".")[2]))
        else:
            roles = ("param", "weight") if label == "params" else ("param_grad", "grad_weight")
            role = roles[container.header(key).is_matrix]
            site = site_of(name.rpartition(".")[0], role, step, rank, name=name, **known)
            yield Entry(file, key, site)


def _model_parallel_place(path: Path) -> tuple[int, str, dict[str, Any]]:
    """The rank, a prefix for names, and columns, of `mp_rank_<tensor>[_<pipeline>][_<expert>]`."""
    for part in (path.absolute(), path.absolute().parent):
        if match := _MODEL_PARALLEL.match(part.name):
            matches = (_MODEL_PARALLEL.match(sibling.name) for sibling in part.parent.iterdir())
            rank = sorted({found[0] for found in matches if found}).index(match[0])
            # With one shard number, ranks that hold equal values count as copies.
            if not match[1]:
                return rank, "", {"shard": 0}
            # Each stage counts its layers from 0, so equal names are different layers.
            return rank, f"stage{match[1]}.", {"shard": 0, "layer": None}
    return 0, "", {}


def _engine_dump(file: SourceFile, container: Container) -> Entry | Skipped:
    if "high_precision" not in container.keys:
        reason = "it holds only a quantized tensor. Dump with high_precision_tensor: True"
        return Skipped(file.name, reason)
    path = file.path.absolute()
    named = re.fullmatch(rf"(.*)_({'|'.join(_ENGINE_ROLES)})(?:_iter_(\d{{1,9}}))?", path.stem)
    if not named:
        raise InputError("its name is not TransformerEngine's <layer>_<tensor>_iter_<step>.pt")
    folders = "/".join(path.parts[-3:-1])
    rank, step = (re.search(rf"\b{word}_(\d{{1,9}})\b", folders) for word in ("rank", "iter"))
    # Its file names have underscores for dots.
    place = describe(re.sub(r"_(\d+)(_|$)", r".\1.", named[1]))
    site = site_of(
        named[1],
        _ENGINE_ROLES[named[2]],
        int(named[3] or (step[1] if step else 0)),
        int(rank[1]) if rank else 0,
        layer=place.layer,
        component=place.component,
        shard=0 if rank else None,
    )
    return Entry(file, "high_precision", site, named=False)
