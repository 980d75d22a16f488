"""The fingerprint: how often each 16-bit pattern occurs in a tensor."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from numscope.errors import InputError

PATTERNS = 2**16


class Encoding(StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    # The top 16 bits of a float32, with the lowest set if any dropped bit was. A value so
    # rounded stays on its own side of every tie of a narrower format.
    FP32_TOP16 = "fp32_top16"


@dataclass(slots=True, eq=False)
class Fingerprint:
    """`patterns` rise, and `counts` are above zero. Add fingerprints to merge their tensors."""

    encoding: Encoding
    patterns: NDArray[np.uint16]
    counts: NDArray[np.int64]

    @property
    def numel(self) -> int:
        return int(self.counts.sum())

    @property
    def exact(self) -> bool:
        return self.encoding is not Encoding.FP32_TOP16

    @property
    def values(self) -> NDArray[np.float32]:
        """The number that each pattern stands for."""
        if self.encoding is Encoding.FP16:
            return self.patterns.view(np.float16).astype(np.float32)
        return (self.patterns.astype(np.uint32) << 16).view(np.float32)

    def __add__(self, other: "Fingerprint") -> "Fingerprint":
        return merge([self, other])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Fingerprint)
            and self.encoding is other.encoding
            and np.array_equal(self.patterns, other.patterns)
            and np.array_equal(self.counts, other.counts)
        )


def merge(fingerprints: Iterable[Fingerprint]) -> Fingerprint:
    table = np.zeros(PATTERNS, np.int64)
    encodings = set()
    for fingerprint in fingerprints:
        table[fingerprint.patterns] += fingerprint.counts
        encodings.add(fingerprint.encoding)
    if len(encodings) != 1:
        found = " and ".join(sorted(encodings)) or "none"
        raise InputError(f"Fingerprints merge within one encoding, but got {found}.")
    patterns = np.flatnonzero(table)
    return Fingerprint(encodings.pop(), patterns.astype(np.uint16), table[patterns])
