"""What an import finds: tensors with their place in the tables, and what it leaves out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from numscope.exchange.containers import Container
from numscope.exchange.quantized.config import Quantization
from numscope.exchange.quantized.matching import Layout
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
class Encoded:
    """Where a quantized weight's codes and scales are, and how to decode them."""

    layout: Layout
    config: Quantization
    # The file and the key of each argument of the layout's decoder.
    parts: Mapping[str, tuple[Path, str]]
    # Whether it decodes to the transpose of the unquantized model's tensor.
    turned: bool


@dataclass(frozen=True)
class Entry:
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
    twins: list[SourceFile] = field(default_factory=list)
    # Set for a quantized weight, whose `key` is then the name that it has when not quantized.
    encoded: Encoded | None = None

    def load(self, open_file: Callable[[Path], Container]) -> torch.Tensor:
        """The tensor, with any scales applied."""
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


def some_of(names: Sequence[str]) -> str:
    """The first few names and a count of the rest, for a message."""
    more = f" and {len(names) - 4:,} more" if len(names) > 4 else ""
    return ", ".join(repr(name[:200]) for name in names[:4]) + more


def site_of(module: str, role: str, step: int, rank: int = 0, **known: Any) -> Site:
    place = describe(module)
    fields: dict[str, Any] = {
        "micro_batch": None,
        "layer": place.layer,
        "component": place.component,
        "expert": place.expert,
    }
    fields["direction"], fields["phase"] = role_named(role).direction, role_named(role).phase
    return Site(
        attempt=0, step=step, rank=rank, module=module, role=role, execution_order=0,
        **fields | known,
    )  # fmt: skip
