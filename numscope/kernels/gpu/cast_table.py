"""Casts as run-time data, so that one build of a kernel serves every recipe."""

import functools
from collections import namedtuple
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from numscope.kernels.casts import Cast
from numscope.kernels.gpu.scales import MULTIPLYING
from numscope.kernels.gpu.values import from_bits

# The blocks that a tile of 128 × 128 values holds whole, as runs of 16.
_BLOCKS = (16, 32, 64, 128)


_FLOAT_NAMES = [field.name for field in fields(Cast) if field.type is float]
_NAMES = _FLOAT_NAMES + [field.name for field in fields(Cast) if field.type is not float]
# The fields of a `Cast` whose blocks run along rows. Then whether it takes the transpose of the
# matrix, and the Hadamard transform of that; and last, its row in the result.
CastRow: Any = namedtuple("CastRow", [*_NAMES, "transposed", "rotated", "place"])  # type: ignore[misc]
FIELDS, _FLOATS = tl.constexpr(len(CastRow._fields)), tl.constexpr(len(_FLOAT_NAMES))


class Task(NamedTuple):
    """A cast of the matrix, or of its Hadamard transform along the axis `rotation`."""

    cast: Cast
    place: int
    rotation: int | None = None

    @property
    def transposed(self) -> bool:
        if self.rotation is None:
            return self.cast.by_column or self.cast.tile_rows > self.cast.tile_cols
        return self.rotation == 0


def fits_table(cast: Cast) -> bool:
    short, long = sorted((cast.tile_rows, cast.tile_cols))
    is_block = long in _BLOCKS and short in (1, long)
    return cast.formula in MULTIPLYING and (cast.per_tensor or is_block)


@functools.cache
def cast_table(tasks: tuple[Task, ...], device: torch.device) -> torch.Tensor:
    """Copy the tasks' rows to the device, and wait for that, so that every stream may read them.

    A table is never freed, as a CUDA graph may point to it. Rotating overwrites a tile, so the
    rotated casts come last. Those before are ordered so that the tile is transposed least often.
    """
    last = any(task.transposed for task in tasks if task.rotation is not None)
    last |= all(task.rotation is None for task in tasks)
    words = np.zeros((max(1, len(tasks)), len(CastRow._fields)), np.uint32)
    ordered = sorted(tasks, key=lambda task: (task.rotation is not None, task.transposed == last))
    for row, task in zip(words, ordered, strict=False):
        cast = task.cast.transposed if task.transposed else task.cast
        values = [getattr(cast, name) for name in _NAMES]
        values += [task.transposed, task.rotation is not None, task.place]
        floats = torch.tensor(values[: _FLOATS.value], dtype=torch.float32, device="cpu")
        row[: len(floats)] = floats.numpy().view(np.uint32)
        row[len(floats) :] = [value % 2**32 for value in values[len(floats) :]]
    return torch.from_numpy(words.view(np.int32)).to(device)


@triton.jit
def load_cast(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    row = table + index * FIELDS
    for field in tl.static_range(_FLOATS):
        values += (from_bits(tl.load(row + field)),)
    for field in tl.static_range(_FLOATS, FIELDS):
        values += (tl.load(row + field),)
    return CastRow(*values)
