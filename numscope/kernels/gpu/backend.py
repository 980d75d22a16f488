"""Chooses launch shapes, and queues the Triton kernels on the current stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from numscope.formats import parse_recipe
from numscope.kernels import totals
from numscope.kernels.backend import (
    LineSums,
    Reduced,
    TensorStats,
    Work,
    as_matrix,
    is_aligned,
    merge_totals,
)
from numscope.kernels.casts import STOCHASTIC, Cast, Casts, lower
from numscope.kernels.gpu import hadamard, lines, priorities, sweep, tensor_stats, tiles
from numscope.kernels.gpu.cast_table import Task, cast_table, fits_table
from numscope.kernels.gpu.counters import COUNTERS
from numscope.kernels.gpu.moments import ROW
from numscope.kernels.reference import sampling
from numscope.kernels.rotation import Rotated, quantize_separately
from numscope.schema.fingerprint import PATTERNS, Encoding

_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_MOMENTS, _TILE = totals.MOMENT_SLOTS, (tiles.SIDE.value, tiles.SIDE.value)

# An H100 has 132 multiprocessors. The number is fixed, so that sums do not depend on the card.
MULTIPROCESSORS = 132
CHUNK = 2048
# The threads of a program that counts patterns.
THREADS = 512
# The values of a run that a thread rounds at a time. With 4, a cast takes 3% fewer instructions,
# but 152 bytes of registers spill in place of 88.
PART = 2
# The fewest rows that are worth a program of their own, when lines are summed.
MIN_STRETCH = 128
# Hashes and keys wrap around on purpose, which TRITON_DEBUG=1 would else trap.
_BUILD_OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False}

Launch = Callable[..., Any]


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    """Queue a kernel, or with `warmup=True` only build it. Return the build."""
    device, options = args[0].device, {"warmup": False, **_BUILD_OPTIONS, **options}
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return kernel.run(*args, grid=grid, **options)


class _Batch:
    """Matrices of one dtype and device, as kernels find them: see `loads.locate`."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self.matrices, self.first = matrices, matrices[0]
        self.dtype, self.aligned = _DTYPES[self.first.dtype], all(map(is_aligned, matrices))
        self.place = (
            _words(self.first),
            _unused(self.first.device, torch.int64),
            *self.first.shape,
        )
        if len(matrices) > 1:
            start = self.first.data_ptr()
            shapes = [((x.data_ptr() - start) // 2, *x.shape) for x in matrices]
            listed = torch.tensor(shapes, device="cpu", pin_memory=self.first.is_cuda)
            listed = listed.to(self.first.device, non_blocking=True, copy=True)
            self.place = (self.place[0], listed, 0, 0)

    def grid(self, programs: int, unit: tuple[int, int]) -> tuple[int, int]:
        """A program for each `unit` of the largest matrix, and at most so many for each."""
        units = max(-(-len(x) // unit[0]) * -(-x.shape[1] // unit[1]) for x in self.matrices)
        return min(programs, units), len(self.matrices)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.first.new_empty((len(self.matrices), *shape), dtype=dtype)


class _Routes(NamedTuple):
    """Which kernel measures each cast. A task's place is its index in `Work.rotated + casts`."""

    on_entries: tuple[Task, ...]
    on_tiles: tuple[tuple[Task, ...], ...]
    alone: tuple[Task, ...]
    # The one axis whose Hadamard transform the first read also takes.
    rotation: int | None


def _shares_table(cast: Cast) -> bool:
    """A cast that scales lines has a launch of its own, which is given their maxima."""
    return fits_table(cast) and not cast.scales_lines


@functools.lru_cache(maxsize=1024)
def _routes(work: Work, dtype: torch.dtype) -> _Routes:
    tasks = [Task(cast, place, axis) for place, (cast, axis) in enumerate(work.rotated)]
    fused = [task for task in tasks if _shares_table(task.cast) and task.cast.hadamard == 16]
    rotation = fused[0].rotation if fused else None
    tasks += [Task(cast, place) for place, cast in enumerate(work.casts, len(tasks))]
    on_entries, on_tiles, alone = [], [], []
    for task in tasks:
        is_rotated_apart = task.rotation is not None and (
            task.rotation != rotation or task not in fused
        )
        if is_rotated_apart or not _shares_table(task.cast):
            alone.append(task)
        elif task.cast.order_free and task.rotation is None and dtype != torch.float32:
            on_entries.append(task)
        else:
            on_tiles.append(task)
    most = tiles.MAX_CASTS.value
    launches = (tuple(on_tiles[start : start + most]) for start in range(0, len(on_tiles), most))
    return _Routes(tuple(on_entries), tuple(launches), tuple(alone), rotation)


@functools.lru_cache(maxsize=1024)
def _stack_routes(casts: Casts, has_whole_runs: bool) -> tuple[tuple[Task, ...], list[int]]:
    """The tasks that one launch rounds along rows, and the places of the other casts."""
    largest = 16 if has_whole_runs else 0
    alone = [
        i for i, cast in enumerate(casts) if cast.hadamard > largest or not _shares_table(cast)
    ]
    tasks = (Task(cast, i, -1 if cast.hadamard else None) for i, cast in enumerate(casts))
    return tuple(task for task in tasks if task.place not in alone), alone


@dataclass(frozen=True)
class TritonBackend:
    launch: Launch = launch
    chunk: int = CHUNK
    threads: int = THREADS
    part: int = PART
    multiprocessors: int = MULTIPROCESSORS
    draw_programs: int = 64
    # Whether kernels may use PTX, which only NVIDIA's GPUs run.
    ptx: bool = torch.version.hip is None and not triton.knobs.runtime.interpret
    name: str = "triton"

    def build_ahead(self, device: torch.device) -> None:
        """Build side by side the kernels that a first step would wait for in turn.

        Triton's threads only compile, and make no CUDA call. An error comes again at the launch.
        """
        builder = replace(self, launch=functools.partial(self.launch, warmup=True))
        cast = lower(parse_recipe("nvfp4:hadamard=true"), 0, Encoding.BF16)
        with ThreadPoolExecutor(8) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for dtype in (torch.bfloat16, torch.float32):
                x = torch.empty(16, 16, dtype=dtype, device=device)
                builder.reduce([x], Work(rotated=((cast, 0),)), None)
                builder.quantize(x, cast, builder.read_stats(x).moments)
                builder.hadamard(x, -1, inverse=dtype == torch.float32, size=16)
            builder.draw(x[0], x[1], 8, None, ())
            builder.sum_lines(x, x, 1, None, 0)

    def reduce(
        self, matrices: Sequence[Tensor], work: Work, extent: Tensor | None
    ) -> list[Reduced]:
        """Count patterns, summarize them, and apply the casts to tiles: three launches in all."""
        batch, routes = _Batch(matrices), _routes(work, matrices[0].dtype)
        entries, moments = batch.empty(PATTERNS, dtype=torch.int64), batch.empty(2, _MOMENTS)
        errors = batch.empty(max(1, len(work.rotated) + len(work.casts)), totals.ERROR_SLOTS)
        extents = (moments, 2 * _MOMENTS) if extent is None else (extent, 0)
        with _zeros(batch) as (tables, arrivals):
            counted = self._count(batch, tables, routes.rotation)
            self._summarize(batch, entries, moments, routes.on_entries, extents, errors, counted)
            for tasks in routes.on_tiles:
                self._apply(batch, tasks, extents, moments, errors, arrivals=arrivals)
        found = []
        for index, matrix in enumerate(matrices):
            own, turned = moments[index].unbind()
            stats, rotated = TensorStats(own, entries[index]), [turned] * len(work.rotated)
            for cast, place, axis in routes.alone:
                if axis is None:
                    row = self._errors_alone(matrix, cast, own if extent is None else extent)
                else:
                    pieces = Rotated(self, matrix, axis, cast)
                    row, rotated[place] = pieces.errors(), pieces.moments
                errors[index, place] = row
            found.append(Reduced(stats, errors[index, : len(rotated) + len(work.casts)], rotated))
        return found

    def read_stats(self, matrix: Tensor) -> TensorStats:
        return self.reduce([matrix], Work(), None)[0].stats

    def errors(self, matrix: Tensor, stats: TensorStats, casts: Casts, extent: Tensor) -> Tensor:
        stable, seed = _without_seed(casts)
        batch, routes = _Batch([matrix]), _routes(Work(stable), matrix.dtype)
        errors, extents = batch.empty(len(casts), totals.ERROR_SLOTS), (extent, 0)
        if routes.on_entries:
            self._summarize(batch, stats.entries, extent, routes.on_entries, extents, errors)
        for tasks in routes.on_tiles:
            with _zeros(batch) as (_, arrivals):
                self._apply(batch, tasks, extents, extent, errors, seed, arrivals)
        for task in routes.alone:
            errors[0, task.place] = self._errors_alone(matrix, casts[task.place], extent)
        return errors[0]

    def quantize(self, matrix: Tensor, cast: Cast, extent: Tensor | None) -> Tensor:
        extent = _unused(matrix.device, torch.float64) if extent is None else extent
        return self.quantize_each(matrix, (cast,), extent)[0]

    def quantize_each(self, matrix: Tensor, casts: Casts, extent: Tensor) -> Tensor:
        result = matrix.new_empty((len(casts), *matrix.shape), dtype=torch.float32)
        stable, seed = _without_seed(casts)
        if tasks := tuple(Task(cast, i) for i, cast in enumerate(stable) if _shares_table(cast)):
            self._apply(_Batch([matrix]), tasks, (extent, 0), extent, result, seed)
        for place, cast in enumerate(casts):
            if cast.scales_lines:
                own, maxima = (Task(cast.unseeded, place),), self._line_maxima(matrix, cast)
                seed = _signed(cast.noise_start)
                self._apply(_Batch([matrix]), own, (maxima, 0), maxima, result, seed)
            elif not fits_table(cast):
                self._sweep(matrix, cast, extent, result[place], measure=False)
        return result

    def quantize_stack(self, stack: Tensor, casts: Casts, extents: Tensor) -> Tensor:
        """One launch for all casts that share a table, and a few more for a transform."""
        batch, moments = _Batch(stack.unbind()), extents
        result = batch.empty(len(casts), *stack.shape[1:], dtype=torch.float32)
        tasks, alone = _stack_routes(casts, stack.shape[-1] % 16 == 0)
        if rotated := [task.place for task in tasks if task.rotation]:
            entries, moments = batch.empty(PATTERNS, dtype=torch.int64), batch.empty(2, _MOMENTS)
            with _zeros(batch) as (tables, _):
                counted, unused = (
                    self._count(batch, tables, -1),
                    _unused(stack.device, moments.dtype),
                )
                self._summarize(batch, entries, moments, (), (extents, 0), unused, counted)
        if tasks:
            self._apply(batch, tasks, (extents, extents.stride(0)), moments, result)
        # To rotate back within the kernel would make it spill twice the registers.
        for values in (result[:, place] for place in rotated):
            rows = values.contiguous().flatten(0, 1)
            values.copy_(self.hadamard(rows, -1, inverse=True, size=16).view_as(values))
        for place in alone:
            result[:, place] = quantize_separately(self, stack, (casts[place],), extents)[:, 0]
        return result

    def draw(
        self,
        sizes: Tensor,
        luck: Tensor,
        count: int,
        factors: Tensor | None,
        matrices: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        total, has_words = len(sizes), all(x.element_size() > 1 for x in matrices)
        if total > priorities.MAX_TOTAL or count > priorities.MAX_COUNT.value or not has_words:
            return sampling.draw(sizes, luck, count, factors, matrices)
        chosen, weights = sizes.new_empty(count, dtype=torch.int64), sizes.new_empty(count)
        taken = [x.new_empty((count, x.shape[1])) for x in matrices]
        copies = [
            (_start(x), _start(own), x.shape[1], x.element_size() // 2, *x.stride())
            for x, own in zip(matrices, taken, strict=True)
        ] or 2 * [(_start(weights), _start(weights), 0, 1, 0, 0)]
        programs = min(count, self.draw_programs) if matrices else 1
        self.launch(
            priorities.draw, (programs,), sizes, sizes if factors is None else factors,
            int(factors is not None), luck, total, count, sampling.EVEN_CHANCE / total,
            sizes.new_empty((programs, count), dtype=torch.int32), chosen, weights,
            *copies[0], *copies[1], num_warps=16,
        )  # fmt: skip
        return chosen, weights, *taken

    def sum_lines(
        self, matrix: Tensor, left: Tensor, axis: int | None, weights: Tensor | None, stretches: int
    ) -> LineSums:
        (rows, cols), count, found = matrix.shape, len(left), as_matrix(matrix)
        batch, left = _Batch([found.data]), (left if left.dtype in _DTYPES else left.float())
        strips, blocks = -(-cols // lines.COLS.value), max(1, -(-count // lines.LEFT.value))
        # Rows are split only to fill the card, as each split has its own part of every sum.
        splits = stretches or max(1, min(2 * self.multiprocessors // strips, rows // MIN_STRETCH))
        stretch = -(-rows // splits)
        splits, squared = -(-rows // stretch), count * bool(stretches)
        if splits > 1 and splits + strips * blocks >= PATTERNS:
            return sampling.sum_lines(matrix, left, axis, weights, stretches)
        empty = functools.partial(matrix.new_empty, dtype=torch.float32)
        sums = empty((count, cols)), empty((1 + squared, cols)), empty(rows * (axis == 1))
        pairs = [
            (own, empty((parts, *own.shape)) if parts > 1 else own)
            for own, parts in zip(sums, (splits, splits, strips), strict=True)
        ]
        extent, norms = batch.empty(_MOMENTS)[0], empty((splits + 1, count))
        with _zeros(batch) as (arrivals, _):
            self.launch(
                lines.sum_lines, (strips, splits, blocks), batch.place[0], rows, cols, batch.dtype,
                int(found.flipped), _words(left.contiguous()), count, _DTYPES[left.dtype],
                sums[1] if weights is None else weights, int(weights is not None), squared,
                int(axis == 1), stretch, *pairs[0], *pairs[1], *pairs[2],
                extent, empty((strips, splits, blocks, ROW.value)),
                norms, empty((strips, *norms.shape)), arrivals,
                # Three products on tensor cores are about as exact as one in float32.
                ALIGNED=batch.aligned, PRECISION="tf32x3" if self.ptx else "ieee", num_warps=8,
            )  # fmt: skip
        product, squares, energies = sums
        return LineSums(product, squares[0] if axis == 0 else energies, squares, norms, extent)

    def hadamard(self, matrix: Tensor, axis: int, inverse: bool, size: int) -> Tensor:
        result = torch.empty_like(matrix, dtype=torch.float32 if inverse else torch.bfloat16)
        runs, each = matrix.numel() // size, self.chunk // size
        self.launch(
            hadamard.rotate, (triton.cdiv(runs, each),), _words(matrix),
            result if inverse else _words(result), runs, matrix.shape[1] if axis == 0 else 1,
            DTYPE=_DTYPES[matrix.dtype], INVERSE=inverse, RUNS=each, SIZE=size, num_warps=4,
        )  # fmt: skip
        return result

    def _count(self, batch: _Batch, tables: Tensor, rotation: int | None) -> tuple[Any, ...]:
        """Read the matrices for the first time, and return what `summarize` needs of that."""
        # Runs that the ends of rows cut short make more blocks than this, which programs loop over.
        blocks = triton.cdiv(max(x.numel() for x in batch.matrices), 16 * self.threads)
        # With sums in float64, a multiprocessor has registers for one program, and else for two.
        has_moments = rotation is not None or batch.first.dtype == torch.float32
        programs = min((1 if has_moments else 2) * self.multiprocessors, blocks)
        partials = batch.empty(2, programs, ROW.value)
        spare = None if self.ptx else batch.empty(programs, COUNTERS.value, dtype=torch.int32)
        self.launch(
            tensor_stats.count_patterns, (programs, len(batch.matrices)), *batch.place,
            rotation or 0, tables, partials, spare,
            DTYPE=batch.dtype, ALIGNED=batch.aligned and rotation is None,
            ROTATES=rotation is not None, PTX=self.ptx, RUNS=self.threads,
            num_warps=THREADS // 32, maxnreg=128 if has_moments else 64,
        )  # fmt: skip
        return tables, partials, programs, int(rotation is not None)

    def _summarize(
        self,
        batch: _Batch,
        entries: Tensor,
        moments: Tensor,
        tasks: tuple[Task, ...],
        extents: tuple[Tensor, int],
        errors: Tensor,
        counted: tuple[Any, ...] | None = None,
    ) -> None:
        self.launch(
            tensor_stats.summarize, (1, len(batch.matrices)), entries, batch.dtype,
            *(counted or (entries, errors, 0, 0)), moments,
            cast_table(tasks, entries.device), len(tasks), *extents, errors, errors.stride(0),
            PROGRAMS=triton.next_power_of_2(2 * self.multiprocessors), BLOCK=self.chunk // 2,
            CHUNK=min(4 * self.chunk, PATTERNS), num_warps=32,
        )  # fmt: skip

    def _apply(
        self,
        batch: _Batch,
        tasks: tuple[Task, ...],
        extents: tuple[Tensor, int],
        moments: Tensor,
        result: Tensor,
        seed: int = 0,
        arrivals: Tensor | None = None,
    ) -> None:
        """Write the rounded values to `result`, or with `arrivals` the totals of their errors."""
        grid, measures = batch.grid(self.multiprocessors, _TILE), arrivals is not None
        shape = grid[0], totals.ERROR_SLOTS, tiles.MAX_CASTS.value
        self.launch(
            tiles.apply_casts, grid, *batch.place, batch.dtype,
            cast_table(tasks, result.device), len(tasks), seed, *extents, moments,
            result, result.stride(0) if measures else result.shape[-3],
            batch.empty(*shape) if measures else None, arrivals,
            MEASURE=measures, ALIGNED=batch.aligned, PART=self.part,
            LINES=any(task.cast.follows_lines for task in tasks), num_warps=tiles.WARPS.value,
        )  # fmt: skip

    def _line_maxima(self, matrix: Tensor, cast: Cast) -> Tensor:
        rows, cols = matrix.shape
        maxima = matrix.new_zeros(cols if cast.by_column else rows, dtype=torch.int64)
        programs = triton.cdiv(rows, lines.ROWS.value) * triton.cdiv(cols, lines.COLS.value)
        self.launch(
            lines.line_maxima, (programs,), _words(matrix), maxima, rows, cols,
            DTYPE=_DTYPES[matrix.dtype], BY_COLUMN=cast.by_column, num_warps=8,
        )  # fmt: skip
        return maxima.view(torch.float64)

    def _errors_alone(self, matrix: Tensor, cast: Cast, extent: Tensor) -> Tensor:
        if cast.scales_lines:
            batch, maxima = _Batch([matrix]), self._line_maxima(matrix, cast)
            errors, seed = batch.empty(1, totals.ERROR_SLOTS), _signed(cast.noise_start)
            with _zeros(batch) as (_, arrivals):
                own = (Task(cast.unseeded, 0),)
                self._apply(batch, own, (maxima, 0), maxima, errors, seed, arrivals)
            return errors[0, 0]
        rows = matrix.new_empty((4 * self.multiprocessors, totals.ERROR_SLOTS), dtype=torch.float64)
        programs = self._sweep(matrix, cast, extent, rows, measure=True)
        return merge_totals(rows[:programs], totals.ERROR_SUMS)

    def _sweep(
        self, matrix: Tensor, cast: Cast, extent: Tensor, result: Tensor, *, measure: bool
    ) -> int:
        """Launch the kernel of one cast, and return its number of programs."""
        rows, cols = _dense_shape(matrix.shape[0], matrix.shape[1], cast)
        tile_rows, tile_cols = cast.tile(rows, cols)
        over_rows = not cast.per_tensor and cast.tile_rows != 1
        over_cols = not cast.per_tensor and (cast.tile_cols != 1 or not over_rows)
        chunk_rows, chunk_cols = _chunk_shape(
            self.chunk, tile_rows if over_rows else None, tile_cols if over_cols else None
        )
        height = tile_rows if over_rows else chunk_rows
        width = tile_cols if over_cols else chunk_cols
        regions = triton.cdiv(rows, height) * triton.cdiv(cols, width)
        programs = min(4 * self.multiprocessors, regions)
        self.launch(
            sweep.sweep, (programs,), _words(matrix), extent if cast.needs_extent else None,
            result, rows, cols, height, width, _signed(cast.noise_start),
            CAST=cast.unseeded, DTYPE=_DTYPES[matrix.dtype], MEASURE=measure,
            USES_EXTENT=cast.needs_extent, OVER_ROWS=over_rows, OVER_COLS=over_cols,
            ROWS=chunk_rows, COLS=chunk_cols, num_warps=8,
        )  # fmt: skip
        return programs


@functools.cache
def _idle_zeros(device: torch.device, stream: int) -> list[tuple[Tensor, Tensor]]:
    """A stream's tables of patterns and counts of programs, while no kernel has borrowed them."""
    return []


@contextlib.contextmanager
def _zeros(batch: _Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Lend zeros to kernels that leave them as zeros, which saves a launch to fill them.

    They do not come back after an error. A CUDA graph gets its own, as it may run on any stream.
    """
    x, count = batch.first, len(batch.matrices)
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
    is_recorded = x.is_cuda and torch.cuda.is_current_stream_capturing()
    idle = [] if is_recorded else _idle_zeros(x.device, stream)
    zeros = idle.pop() if idle else None
    if zeros is None or len(zeros[1]) < count:
        count = triton.next_power_of_2(count)
        tables = x.new_zeros((count, PATTERNS), dtype=torch.int64)
        zeros = tables, x.new_zeros(count, dtype=torch.int32)
    yield zeros
    idle[:] = [zeros]


@functools.cache
def _unused(device: torch.device, dtype: torch.dtype) -> Tensor:
    """An argument that a kernel may read but does not use. None would need another build."""
    return torch.empty(_MOMENTS, dtype=dtype, device=device)


def _without_seed(casts: Casts) -> tuple[Casts, int]:
    """A lone cast may have new noise on every call, which is an argument and needs no new table."""
    return ((casts[0].unseeded,), _signed(casts[0].noise_start)) if len(casts) == 1 else (casts, 0)


def _signed(word: int) -> int:
    return (word ^ 2**31) - 2**31


def _words(matrix: Tensor) -> Tensor:
    return matrix.view(-1).view(torch.int16)


def _start(x: Tensor) -> Tensor:
    """A pointer to 16-bit words, for a tensor of any strides."""
    return x.as_strided((1,), (1,)).view(torch.int16)


def _dense_shape(rows: int, cols: int, cast: Cast) -> tuple[int, int]:
    """A shape that the cast cannot tell from the real one, whose chunks are contiguous."""
    if cast.order_free:
        width = 256 if rows * cols % 256 == 0 else cols
    elif cast.rounding != STOCHASTIC and cast.tile_rows == 1 and cast.tile_cols:
        width = cast.tile_cols if cols % cast.tile_cols == 0 else cols
    else:
        width = cols
    return rows * cols // width, width


def _chunk_shape(chunk: int, tile_rows: int | None, tile_cols: int | None) -> tuple[int, int]:
    """Rows of 128 bytes or more where the tile allows, and no more of a tile than it has."""
    cols = min(triton.next_power_of_2(tile_cols), 256) if tile_cols else 256
    if not tile_rows:
        return chunk // cols, cols
    rows = min(triton.next_power_of_2(tile_rows), chunk // (cols if tile_cols else 64))
    return rows, cols if tile_cols else chunk // rows
