"""Lists the files below a path that hold tensors to import."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from numscope.errors import InputError
from numscope.exchange.entries import Skipped
from numscope.exchange.readers.tensor_files import METADATA
from numscope.schema.naming import natural_order

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz")
_INDEX = ".index.json"
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|distrib_optim|common|rng_state(_\d+)?|.*_optim_states)\.\w+"
)
_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
# Checkpoints that cannot be read. Passing over one in silence would hide a part of the folder.
_OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".onnx": "ONNX",
    ".h5": "HDF5",
    ".msgpack": "Flax's msgpack",
    ".nemo": "a NeMo archive",
    ".tar": "a .tar file",
}
_LINK = "it is a link to a folder elsewhere, which is not followed. Import that folder itself"
_PICKLE = "it is a pickle, which can run code. Save its tensors with torch.save"

# A file to read; or a path to skip, with the reason and whether that counts as a failure.
_Found = Path | tuple[Path, str, bool]


def discover(path: Path) -> tuple[dict[Path, str], list[Skipped]]:
    """Return each file with its name relative to `path`, and the files that are skipped."""
    if not path.exists():
        raise InputError(
            f"There is no file or folder {path}. A model on the Hugging Face Hub has to be "
            "downloaded first."
        )
    root = path if path.is_dir() else path.parent
    found: Iterable[_Found]
    if path.is_dir():
        found = _walk(path)
    elif path.name.endswith(_INDEX):
        found = _shards(path)
    elif path.suffix.lower() == ".pkl":
        found = [(path, _PICKLE, True)]
    elif path.suffix.lower() in _OTHER_FORMATS and not _is_readable(path):
        found = [(path, _other_format(path), True)]
    elif path.suffix == ".distcp" or path.name == METADATA:
        found = [path.with_name(METADATA)]
    elif _is_readable(path):
        found = [path]
    else:
        raise InputError(f"Cannot import {path}. Name a folder, or a {', '.join(SUFFIXES)} file.")
    files, skipped = {}, []
    for item in found:
        if isinstance(item, Path):
            files[item] = item.relative_to(root).as_posix()
        else:
            skipped.append(Skipped(item[0].relative_to(root).as_posix(), *item[1:]))
    if not files and not skipped:
        raise InputError(f"{path} holds no {', '.join(SUFFIXES)} file.")
    return dict(sorted(files.items(), key=lambda item: natural_order(item[1]))), skipped


def _walk(top: Path) -> Iterator[_Found]:
    unlisted: list[OSError] = []
    for parent, folders, names in os.walk(top, onerror=unlisted.append):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders)):
            if not link.resolve().is_relative_to(top.resolve()):
                yield link, _LINK, False
        paths = [Path(parent, name) for name in sorted(names) if name[0] != "."]
        safe = any(re.fullmatch(r"model.*\.safetensors", path.name) for path in paths)
        for path in paths:
            suffix = path.suffix.lower()
            is_duplicate = safe and path.name.startswith(("pytorch_model", "consolidated"))
            if path.name.endswith(_INDEX) and not is_duplicate:
                yield from _shards(path)
            elif suffix == ".pkl":
                yield path, _PICKLE, True
            elif suffix == ".distcp":
                yield path.with_name(METADATA)
            elif not _is_readable(path):
                if suffix in _OTHER_FORMATS:
                    # Beside a checkpoint that can be read, it is most likely a converted copy.
                    yield path, _other_format(path), not any(map(_is_readable, paths))
            elif is_duplicate:
                yield path, "the folder has the same model as safetensors", False
            elif _TRAINING_STATE.fullmatch(path.name):
                yield path, "it is a trainer's state, not the model", False
            else:
                yield path
                yield from _other_shards(path)
    for error in unlisted:
        yield Path(error.filename), f"it cannot be listed: {error.strerror}", True


def _is_readable(path: Path) -> bool:
    return path.name.lower().endswith((*SUFFIXES, ".pth.tar", ".pt.tar"))


def _other_format(path: Path) -> str:
    name = _OTHER_FORMATS[path.suffix.lower()]
    return f"numscope does not read {name}. Import the model as safetensors or a torch file"


def _other_shards(path: Path) -> Iterator[Path]:
    """Yield the neighbours of `model-00002-of-00004`, so that a gap fails without an index."""
    if shard := _SHARD.fullmatch(path.name):
        stem, number, count, suffix = shard.groups()
        # gpt-oss counts from 0 up to and including the count, and some others stop short of it.
        from_zero = path.with_name(f"{stem}-{0:0{len(number)}}-of-{count}{suffix}").exists()
        for other in (int(number) - 1, int(number) + 1):
            if 1 <= other <= int(count) - from_zero:
                yield path.with_name(f"{stem}-{other:0{len(number)}}-of-{count}{suffix}")


def _shards(index: Path) -> Iterator[_Found]:
    """Yield the shards that an index names. One that is missing later fails by name."""
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name or name == ".."]:
            raise ValueError(f"{outside[0]!r} is not in its folder")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        yield index, f"it is not an index of shards: {error}", True
    else:
        yield from (index.parent / name for name in names)
