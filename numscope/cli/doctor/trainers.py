"""Which training libraries are installed, and the known trouble with them. None is imported."""

import importlib.metadata
import re
import sys
from dataclasses import dataclass
from pathlib import Path

TRAINERS = (
    *("megatron-core", "transformer-engine", "nvdlfw-inspect", "deepspeed", "torchao"),
    *("torchtitan", "transformers", "accelerate", "lightning", "pytorch-lightning"),
)
Release = tuple[int, ...]


@dataclass(frozen=True)
class Trouble:
    package: str
    # The first release that has it, and the first that is not known to.
    since: Release
    until: Release
    text: str


@dataclass(frozen=True)
class Trainer:
    name: str
    version: str
    trouble: tuple[str, ...]


_TROUBLES = (
    Trouble("megatron-core", (), (0, 16), "It has no recipe for each layer. Exports need 0.16."),
    Trouble(
        "megatron-core",
        (0, 16),
        (0, 19),
        "With --te-precision-config-file, and no --fp8-format or --fp4-format, it multiplies by "
        "the first step's weights for ever, with no error.",
    ),
    Trouble(
        "megatron-core", (0, 16), (0, 20), "It refuses a plan's YAML file. Export to a .py file."
    ),
    Trouble("transformer-engine", (), (2, 3), "It lacks Float8BlockScaling, which is te_block."),
    Trouble("transformer-engine", (), (2, 13), "It lacks the debug features of --target te."),
    Trouble(
        "transformer-engine",
        (2, 18),
        (2, 19),
        "In debug mode, backward raises if a block recipe rounds a GEMM but not those after it. "
        "--target te plans no such layer.",
    ),
    Trouble(
        "torchao",
        (0, 18),
        (0, 19),
        "MXFP8TrainingOpConfig drops the bias of an nn.Linear, with no error. An exported plan "
        "adds it back.",
    ),
)


def find_trainers(cuda: str | None) -> list[Trainer]:
    """The installed ones. `cuda` is the version of CUDA that torch was built for."""
    versions = {name: installed_version(name) for name in TRAINERS}
    versions["megatron-core"] = _megatron_checkout() or versions["megatron-core"]
    found = []
    for name, version in versions.items():
        if version is None:
            continue
        release = _release(version)
        trouble = [t.text for t in _TROUBLES if t.package == name and t.since <= release < t.until]
        if name == "transformer-engine" and cuda and _release(cuda) < (12, 9):
            trouble.append(f"It refuses te_block on torch's CUDA {cuda}. That needs 12.9.")
        if name == "transformer-engine" and not versions["nvdlfw-inspect"]:
            trouble.append("--target te needs nvdlfw-inspect, which is not installed.")
        found.append(Trainer(name, version, tuple(trouble)))
    return found


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> Release:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _megatron_checkout() -> str | None:
    """The version that a script in this folder would import. A clone is often not installed."""
    for folder in (".", *sys.path):
        try:
            text = Path(folder, "megatron", "core", "package_info.py").read_text(errors="replace")
        except OSError:
            continue
        return ".".join(re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", text, re.M)) or None
    return None
