"""Casts as a NumPy record array: one compiled kernel then serves every recipe."""

import dataclasses
import functools
import operator

import numpy as np

from numscope.kernels.casts import Cast, Casts

_NUMPY_TYPES: dict[object, type] = {int: np.int32, float: np.float32, bool: np.bool_}
_CAST = np.dtype(
    [
        (field.name, np.uint32 if field.name.startswith("noise") else _NUMPY_TYPES[field.type])
        for field in dataclasses.fields(Cast)
    ],
    align=True,
)
# Stochastic rounding makes a cast for every call, and `dataclasses.astuple` is slow.
_values_of = operator.attrgetter(*_CAST.names or ())


@functools.lru_cache(maxsize=1024)
def as_array(casts: Casts) -> np.ndarray:
    return np.array([_values_of(cast) for cast in casts], _CAST)
