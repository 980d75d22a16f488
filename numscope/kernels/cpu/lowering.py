"""Casts as a NumPy record array: one compiled kernel then serves every recipe."""

import dataclasses
import functools
import operator
from types import SimpleNamespace
from typing import Any

import numpy as np

from numscope.kernels.casts import Cast, Casts
from numscope.kernels.cpu.compiler.vectors import F32, Buffer, Operand

# A `Cast` as a kernel sees it: each field is a `Value`.
CastRow = Any

_FIELDS = dataclasses.fields(Cast)
_NUMPY_TYPES: dict[object, type] = {int: np.int32, float: np.float32, bool: np.int32}
_CAST = np.dtype(
    [(f.name, np.uint32 if f.name.startswith("noise") else _NUMPY_TYPES[f.type]) for f in _FIELDS]
)
# Stochastic rounding makes a cast for every call, and `dataclasses.astuple` is slow.
_values_of = operator.attrgetter(*_CAST.names or ())


@functools.lru_cache(maxsize=1024)
def as_array(casts: Casts) -> np.ndarray:
    return np.array([_values_of(cast) for cast in casts], _CAST)


def read_cast(casts: Buffer, index: Operand) -> CastRow:
    row, cast = casts.after(index * len(_FIELDS)), SimpleNamespace()
    for at, field in enumerate(_FIELDS):
        word = row.view(F32)[at] if field.type is float else row[at]
        setattr(cast, field.name, word != 0 if field.type is bool else word)
    return cast
