"""One tensor's summary and recipe errors: started on its device, finished on the host."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from numscope.formats import OperandCast, Recipe, Scaling
from numscope.kernels import totals
from numscope.kernels.backend import Backend, Reduced, TensorStats, Work, as_matrix, as_tensor
from numscope.kernels.casts import Cast, Casts, lower
from numscope.kernels.delayed import AmaxHistory
from numscope.kernels.reference.backend import compute_moments
from numscope.kernels.rotation import Rotated, quantize_rows
from numscope.kernels.selection import backend_for
from numscope.kernels.transfer import Transfer
from numscope.schema.fingerprint import PATTERNS, Encoding
from numscope.schema.records import PackedErrors, QuantizationStats, Summary

# Most fingerprints fit in this many entries, and then leave the device in one copy.
FIRST_COPY = 8192

Result = tuple[Summary, Sequence[QuantizationStats]]


class Pending(Protocol):
    """Work that has been queued on a device."""

    @property
    def device_bytes(self) -> int: ...

    def result(self) -> Result: ...


@dataclass(frozen=True, eq=False)
class _Plan:
    """All that a reduction needs, and that does not depend on the values."""

    work: Work
    # Delayed scaling takes a call of its own, after the moments have gone into its history.
    delayed: tuple[tuple[OperandCast, Cast], ...]
    # These have an item for each operand cast.
    names: tuple[tuple[Any, ...], ...]
    uses: tuple[totals.Use, ...]
    casts: Casts


class Reduction:
    """One tensor's summary and errors, queued on its device.

    The tensor is read at once, and no reference to it is kept. `result` may run on any thread. If
    the tensor is a piece of a larger one, `extent` is the moments of the whole. `defer` may take
    the matrix for a later launch, which must come before `result`.
    """

    _later: Future[tuple[Reduced, Transfer]] | None = None
    _transfer: Transfer | None = None
    # The moments of values that float32 cannot hold come from the tensor itself.
    _true: Sequence[torch.Tensor] = ()

    def __init__(
        self,
        tensor: torch.Tensor,
        operand_casts: tuple[OperandCast, ...] = (),
        histories: Mapping[OperandCast, AmaxHistory] | None = None,
        backend: Backend | None = None,
        extent: torch.Tensor | None = None,
        defer: Callable[[Backend, torch.Tensor, Work], Future | None] | None = None,
    ) -> None:
        matrix = as_matrix(tensor)
        data, encoding = matrix.data, matrix.encoding
        device, size = data.device, data.shape
        self._about = tensor.dtype, tensor.shape, size, encoding, matrix.exact
        self._plan = _plan(operand_casts, encoding, matrix.flipped)
        if 0 in size:
            stats = TensorStats(np.array(totals.NO_MOMENTS), np.empty(0, np.int64))
            errors = np.array([totals.NO_ERRORS] * len(operand_casts))
            self._found = Reduced(stats, errors, [stats.moments] * len(self._plan.work.rotated))
            return
        if not matrix.exact:
            self._true = [compute_moments(tensor.to(device))]
        backend = backend or backend_for(device)
        if defer and extent is None and not self._plan.delayed:
            self._later = defer(backend, data, self._plan.work)
            if self._later:
                return
        [found] = backend.reduce([data], self._plan.work, extent)
        for operand_cast, cast in self._plan.delayed:
            stats = found.stats.as_tensors()
            history = (histories or {}).get(operand_cast) or AmaxHistory()
            past = history.advance(stats.moments if extent is None else extent, operand_cast.recipe)
            rows = [as_tensor(found.errors), backend.errors(data, stats, (cast,), past)]
            found = found._replace(errors=torch.cat(rows))
        self._found = found
        if data.is_cuda:
            self._transfer = Transfer(device)

    @property
    def device_bytes(self) -> int:
        return 8 * PATTERNS if self._later else self._found.stats.entries.nbytes

    def result(self) -> Result:
        found, transfer = self._later.result(0) if self._later else (self._found, self._transfer)
        (stats, errors, rotated), (dtype, shape, size, encoding, exact) = found, self._about
        plan, entries, moments = self._plan, stats.entries, [*rotated, stats.moments, *self._true]
        if not isinstance(entries, np.ndarray):
            if transfer and entries.is_cuda:
                entries, errors, *moments = transfer.fetch(entries[:FIRST_COPY], errors, *moments)
                if entries[-1]:
                    entries = torch.cat([entries, *transfer.fetch(stats.entries[FIRST_COPY:])])
            entries = entries.numpy()
            entries = entries[: np.count_nonzero(entries)]
        fingerprint = totals.unpack_fingerprint(encoding, entries)
        sums = [part.tolist() for part in moments]
        uses = zip(plan.uses, _block_counts(plan, size), strict=True)
        return (
            totals.to_summary(sums[-1], _dtype_name(dtype), tuple(shape), fingerprint),
            PackedErrors(plan.names, totals.pack_errors(uses, errors.tolist(), sums, exact)),
        )


def rounded(
    tensor: torch.Tensor,
    recipe: Recipe,
    axis: int,
    history: AmaxHistory | None = None,
    backend: Backend | None = None,
    seed: int = 0,
    extent: torch.Tensor | None = None,
) -> torch.Tensor:
    """The tensor's values after the recipe, as float32.

    `seed` is added to the recipe's own. If the tensor is a piece, `extent` is that of the whole.
    """
    if not tensor.numel():
        return torch.empty_like(tensor, dtype=torch.float32)
    matrix = as_matrix(tensor)
    data = matrix.data
    backend = backend or backend_for(data.device)
    cast = _cast(recipe, axis, matrix.encoding, matrix.flipped).reseeded(seed)
    if recipe.hadamard:
        values = Rotated(backend, data, _data_axis(axis, matrix.flipped), cast).quantize()
    else:
        if extent is None and cast.needs_extent:
            extent = find_extent(data, backend)
        if extent is not None and recipe.scaling is Scaling.DELAYED:
            extent = (history or AmaxHistory()).advance(extent, recipe)
        values = backend.quantize(data, cast, extent)
    return (values.t() if matrix.flipped else values).reshape(tensor.shape).to(tensor.device)


def rounded_rows(
    rows: torch.Tensor, recipes: Sequence[Recipe], extent: torch.Tensor
) -> torch.Tensor:
    """Round some whole rows of a matrix by each recipe, and stack the results.

    `rows` is contiguous and not empty, and `extent` is that of the whole matrix. Both may have a
    leading dimension, for several matrices. No recipe may need a history.
    """
    matrix = as_matrix(rows)
    casts = tuple(lower(recipe, -1, matrix.encoding) for recipe in recipes)
    backend = backend_for(matrix.data.device)
    if rows.dim() == 2 and matrix.data.is_cpu:
        return quantize_rows(backend, matrix.data, casts, extent)
    stack, extents = matrix.data.view(-1, *rows.shape[-2:]), extent.view(-1, totals.MOMENT_SLOTS)
    found = backend.quantize_stack(stack, casts, extents)
    return found if rows.dim() == 3 else found[0]


def find_extent(tensor: torch.Tensor, backend: Backend | None = None) -> torch.Tensor:
    """Find the extremes that scales need. On a CPU, `aminmax` is ten times as fast as the stats."""
    matrix = as_matrix(tensor).data
    backend = backend or backend_for(matrix.device)
    low, high = (end.item() for end in matrix.aminmax()) if matrix.is_cpu else (0, math.inf)
    if not math.isfinite(high - low):
        return backend.read_stats(matrix).moments
    extent = list(totals.NO_MOMENTS)
    extent[totals.MAX], extent[totals.NEG_MIN] = high, -low
    return torch.tensor(extent, dtype=torch.float64, device="cpu")


@functools.lru_cache(maxsize=1024)
def _plan(operand_casts: tuple[OperandCast, ...], encoding: Encoding, flipped: bool) -> _Plan:
    casts = {use: _cast(use.recipe, use.axis, encoding, flipped) for use in operand_casts}
    rotated = [use for use in casts if use.recipe.hadamard]
    delayed = [use for use in casts if use not in rotated and use.recipe.scaling is Scaling.DELAYED]
    # Operand casts that need only the values share a row if their casts are the same.
    shared = tuple(dict.fromkeys(casts[use] for use in casts if use not in rotated + delayed))
    rows: list[OperandCast | Cast] = [*rotated, *shared, *delayed]
    places = [rows.index(use if use in rows else casts[use]) for use in operand_casts]
    return _Plan(
        Work(shared, tuple((casts[use], _data_axis(use.axis, flipped)) for use in rotated)),
        tuple((use, casts[use]) for use in delayed),
        tuple((u.scheme, u.recipe.name, u.axis, u.gemm and u.gemm.value) for u in operand_casts),
        tuple(
            totals.Use(row, min(row, len(rotated)), use.recipe.scaling is not Scaling.NONE)
            for use, row in zip(operand_casts, places, strict=True)
        ),
        tuple(casts[use] for use in operand_casts),
    )


@functools.lru_cache(maxsize=1024)
def _block_counts(plan: _Plan, size: torch.Size) -> list[int | None]:
    return [None if cast.per_tensor else cast.tile_count(*size) for cast in plan.casts]


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _cast(recipe: Recipe, axis: int | None, encoding: Encoding, flipped: bool) -> Cast:
    cast = lower(recipe, -1 if axis is None else axis, encoding)
    return cast.transposed if flipped else cast


def _data_axis(axis: int | None, flipped: bool) -> int:
    return 0 if (axis == 0) != flipped else -1
