"""The records of an import: the tensors that it finds, what it skips, and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from numscope.display.text import list_some
from numscope.errors import InputError
from numscope.exchange.quantized.config import Quantization
from numscope.exchange.quantized.matching import WeightLayout
from numscope.exchange.readers.tensor_files import TensorFile
from numscope.formats.roles import role_named
from numscope.schema.naming import describe
from numscope.schema.records import Site


@dataclass(frozen=True)
class SourceFile:
    path: Path
    # From the imported folder, so that the store holds no absolute path.
    name: str
    digest: str


@dataclass(frozen=True)
class QuantizedParts:
    """Where a quantized weight's codes and scales are, and how to decode them."""

    layout: WeightLayout
    config: Quantization
    # The file and the key of each argument of the layout's decoder.
    parts: Mapping[str, tuple[Path, str]]
    # Whether it decodes to the transpose of the unquantized model's tensor.
    turned: bool


@dataclass(frozen=True)
class SourceTensor:
    """One tensor of a file. Its `site` lacks only its execution order."""

    file: SourceFile
    key: str
    site: Site
    # Whether the file has the last two dimensions the other way round from the tables.
    transposed: bool = False
    # False for an operand of no matrix product, which block recipes never meet.
    gemm: bool = True
    # Whether `key` is a name that someone gave the tensor, to be used again on export.
    named: bool = True
    # Whether `site` was worked out from the order of the files around it.
    inferred: bool = False
    # Other files that hold the same tensor.
    duplicates: list[SourceFile] = field(default_factory=list)
    # Set for a quantized weight, whose `key` is then the name that it has when not quantized.
    encoded: QuantizedParts | None = None

    def load(self, open_file: Callable[[Path], TensorFile]) -> torch.Tensor:
        """Read the tensor, and apply any scales."""
        if not (encoded := self.encoded):
            return open_file(self.file.path).load(self.key)
        parts = {name: open_file(path).load(key) for name, (path, key) in encoded.parts.items()}
        values = encoded.layout.decode(encoded.config, **parts)
        return values.mT if encoded.turned else values


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str
    # False for what is left out by design, such as a second copy of a tensor.
    failed: bool = True
    # The modules whose weights go unmeasured, where those are known.
    modules: tuple[str, ...] = ()


def name_some(names: Sequence[str]) -> str:
    """List the first few names and count the rest, for a message."""
    return list_some((repr(name[:200]) for name in names), 4)


def make_site(module: str, role: str, step: int, rank: int = 0, **known: Any) -> Site:
    """Make a site. Columns that are not `known` follow from the module's name and the role."""
    about = role_named(role)
    implied = vars(describe(module)) | {"direction": about.direction, "phase": about.phase}
    fields = {"micro_batch": None, "execution_order": 0, **implied, **known}
    return Site(attempt=0, step=step, rank=rank, module=module, role=role, **fields)


@dataclass
class ImportResult:
    run: str
    imported: int = 0
    already_there: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    # How many of the imported weights were decoded from each quantized layout.
    dequantized: dict[str, int] = field(default_factory=dict)


def skip_reason(error: Exception) -> str:
    """Say why a file or a tensor is skipped."""
    if isinstance(error, InputError):
        return str(error).rstrip(".")
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "there is not enough memory to read it. Try --jobs 1"
    detail = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
    return f"it cannot be read, and may be cut short or damaged ({detail})"
