"""Sites for the dumps that Megatron-LM and TransformerEngine write."""

import re
from pathlib import Path
from typing import Any

from numscope.errors import InputError
from numscope.exchange.entries import Skipped, SourceFile, SourceTensor, make_site
from numscope.exchange.readers.tensor_files import TensorFile
from numscope.schema.naming import NO_GEMM, describe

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


def megatron_dump(file: SourceFile, opened: TensorFile) -> list[SourceTensor] | None:
    """Place the tensors of a Megatron dump. Return None if the file's path is not a dump's."""
    if not (dump := _MEGATRON_DUMP.fullmatch(file.path.absolute().with_suffix("").as_posix())):
        return None
    # Megatron names its folders by the count of finished steps.
    label, step, found = dump[1], max(int(dump[2]) - 1, 0), []
    rank, stage, known = model_parallel_place(file.path)
    chunks = {key.partition(".")[0] for key in opened.keys}
    if len(chunks) > 1:
        known["layer"] = None
    for key in opened.keys:
        name = stage + (key if len(chunks) > 1 else key.partition(".")[2])
        if label in _MEGATRON_ROLES:
            module, _, slot = name.rpartition("/")
            role = _MEGATRON_ROLES[label].get(slot, "custom")
            # Their hooks keep the last micro-batch, and do not say which that was.
            site = make_site(module if role != "custom" else name, role, step, rank, **known)
            found.append(SourceTensor(file, key, site, gemm=not NO_GEMM.search(module)))
        else:
            roles = ("param", "weight") if label == "params" else ("param_grad", "grad_weight")
            role = roles[opened.header(key).is_matrix]
            site = make_site(name.rpartition(".")[0], role, step, rank, name=name, **known)
            found.append(SourceTensor(file, key, site))
    return found


def model_parallel_place(path: Path) -> tuple[int, str, dict[str, Any]]:
    """Read a rank, a prefix and columns from `mp_rank_<tensor>[_<pipeline>][_<expert>]`."""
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


def engine_dump(file: SourceFile, opened: TensorFile) -> SourceTensor | Skipped | None:
    """Place the tensor of a TransformerEngine dump. Return None for any other file."""
    if "high_precision" not in opened.keys:
        if "quantized" not in opened.keys and not opened.objects.get("quantized"):
            return None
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
    site = make_site(
        named[1],
        _ENGINE_ROLES[named[2]],
        int(named[3] or (step[1] if step else 0)),
        int(rank[1]) if rank else 0,
        layer=place.layer,
        component=place.component,
        shard=0 if rank else None,
    )
    return SourceTensor(file, "high_precision", site, named=False)
