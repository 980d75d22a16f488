"""A back end that is trusted only after it has matched the reference on this very device."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from numscope.display import progress
from numscope.kernels.backend import (
    Backend,
    LineSums,
    Matrices,
    Reduced,
    TensorStats,
    Work,
    as_matrix,
    as_tensor,
    is_aligned,
)
from numscope.kernels.casts import Cast, Casts
from numscope.kernels.reference.backend import ReferenceBackend, compute_moments
from numscope.kernels.totals import INFS, MAX, NANS, NEG_MIN

log = logging.getLogger("numscope")
Result = TypeVar("Result")
Probe = Callable[[Backend, Tensor], list[Tensor]]


class SelfChecking:
    """Checks each kernel of a fast back end against the reference, on first use.

    That is the one time that it waits for the device. A kernel that differs, or fails to build then
    or later, is replaced by the reference.
    """

    def __init__(self, fast: Backend) -> None:
        self.name = fast.name
        self.fallbacks: list[str] = []
        self._fast, self._reference = fast, ReferenceBackend()
        self._trusted: dict[Hashable, bool] = {}

    def reduce(
        self, matrices: Sequence[Tensor], work: Work, extent: Tensor | None
    ) -> list[Reduced]:
        def probe(backend: Backend, x: Tensor) -> list[Tensor]:
            # A batch of two: the first has no NaN or inf, which would make most scales trivial.
            results = []
            for stats, errors, rotated in backend.reduce([x[:-16], x[-16:]], work, None):
                results += [stats.moments, stats.entries[stats.entries != 0], errors, *rotated]
            return list(map(as_tensor, results))

        probes = [(("reduce", work), probe)]
        return self._run(matrices, probes, lambda backend: backend.reduce(matrices, work, extent))

    def read_stats(self, matrix: Tensor) -> TensorStats:
        return self.reduce([matrix], Work(), None)[0].stats.as_tensors()

    def errors(self, matrix: Tensor, stats: TensorStats, casts: Casts, extent: Tensor) -> Tensor:
        def make_probe(cast: Cast) -> Probe:
            def probe(backend: Backend, x: Tensor) -> list[Tensor]:
                found = self._reference.read_stats(x)
                return [backend.errors(x, found, (cast,), _finite(found.moments))]

            return probe

        probes = [(("errors", cast.unseeded), make_probe(cast)) for cast in casts]
        return self._run([matrix], probes, lambda b: b.errors(matrix, stats, casts, extent))

    def quantize(self, matrix: Tensor, cast: Cast, extent: Tensor | None) -> Tensor:
        probes = [self._quantize_probe(cast)]
        return self._run([matrix], probes, lambda backend: backend.quantize(matrix, cast, extent))

    def quantize_each(self, matrix: Tensor, casts: Casts, extent: Tensor) -> Tensor:
        probes = [self._quantize_probe(cast) for cast in casts]
        return self._run([matrix], probes, lambda b: b.quantize_each(matrix, casts, extent))

    def quantize_stack(self, stack: Tensor, casts: Casts, extents: Tensor) -> Tensor:
        def probe(cast: Cast, backend: Backend, x: Tensor) -> list[Tensor]:
            # Only the second matrix has a NaN and an inf.
            pair = torch.stack([x[:24], x[-24:]])
            moments = torch.stack([_finite(compute_moments(matrix)) for matrix in pair])
            return [backend.quantize_stack(pair, (cast, cast), moments)]

        probes = [(("quantize_stack", cast), functools.partial(probe, cast)) for cast in casts]
        return self._run([stack[0]], probes, lambda b: b.quantize_stack(stack, casts, extents))

    def draw(
        self, sizes: Tensor, luck: Tensor, count: int, factors: Tensor | None, matrices: Matrices
    ) -> tuple[Tensor, ...]:
        def probe(backend: Backend, x: Tensor) -> list[Tensor]:
            own = x[6:20].flatten().abs()
            generator = torch.Generator("cpu").manual_seed(0)
            spread = 1 - torch.rand(len(own), generator=generator, device="cpu", dtype=own.dtype)
            spread, pair = (
                spread.to(own),
                [x[20:62].view(3, -1).mT, x[62:90].view(-1, 2).bfloat16()],
            )
            return list(backend.draw(own, spread, 64, spread.flip(0), pair))

        given = sizes, luck, count, factors, matrices
        return self._run([sizes[None]], [(("draw",), probe)], lambda b: b.draw(*given), 1e-5)

    def sum_lines(
        self, matrix: Tensor, left: Tensor, axis: int | None, weights: Tensor | None, stretches: int
    ) -> LineSums:
        def probe(backend: Backend, x: Tensor) -> list[Tensor]:
            # With one sign no sum cancels. Only the last rows have a NaN and an inf.
            own, results = -x[16:-16].abs(), []
            for each in (own, own.mT):
                factors = (each.mT[:72] * -0.5).float()
                found = backend.sum_lines(each, factors.to(x.dtype), 1, factors[0].contiguous(), 3)
                results += [*found[:-1], *backend.sum_lines(each, factors, 0, None, 0)[:2]]
            for each in (own, x):
                extent = backend.sum_lines(each, each.mT[:0], None, None, 0).extent
                extent = compute_moments(each) if extent is None else extent
                results += [extent[MAX : NEG_MIN + 1], extent[NANS : INFS + 1] > 0]
            return results

        own = as_matrix(matrix)
        given = own.data.mT if own.flipped else own.data, left, axis, weights, stretches
        return self._run([own.data], [(("sum_lines",), probe)], lambda b: b.sum_lines(*given), 1e-4)

    def hadamard(self, matrix: Tensor, axis: int, inverse: bool, size: int) -> Tensor:
        def probe(backend: Backend, x: Tensor) -> list[Tensor]:
            whole_runs = x.narrow(axis, x.shape[axis] % size, x.shape[axis] // size * size)
            return [backend.hadamard(whole_runs.contiguous(), axis, inverse, size).float()]

        probes = [(("hadamard", axis, inverse, size), probe)]
        return self._run([matrix], probes, lambda b: b.hadamard(matrix, axis, inverse, size))

    def _quantize_probe(self, cast: Cast) -> tuple[tuple[Hashable, ...], Probe]:
        def probe(backend: Backend, x: Tensor) -> list[Tensor]:
            return [backend.quantize(x, cast, _finite(compute_moments(x)))]

        return ("quantize", cast.unseeded), probe

    def _run(
        self,
        matrices: Sequence[Tensor],
        probes: Sequence[tuple[tuple[Hashable, ...], Probe]],
        call: Callable[[Backend], Result],
        tolerance: float = 0.0,
    ) -> Result:
        # Triton builds another binary for sizes that are not multiples of 16.
        matrix = matrices[0]
        ragged = (any(len(x) % 16 for x in matrices), not all(map(is_aligned, matrices)))
        keys = [(kernel, matrix.dtype, ragged) for kernel, _ in probes]
        try:
            for key, (_, probe) in zip(keys, probes, strict=True):
                if key not in self._trusted:
                    x = _probe_tensor(ragged, matrix.dtype)
                    with progress.showing("numscope: compiling and checking a GPU kernel"):
                        got = probe(self._fast, x.to(matrix.device))
                        wanted = probe(self._reference, x)
                    if not all(_agree(*pair, tolerance) for pair in zip(got, wanted, strict=True)):
                        raise ArithmeticError("its result differs from the reference")
                    self._trusted[key] = True
            if all(self._trusted[key] for key in keys):
                return call(self._fast)
        except torch.OutOfMemoryError:
            raise  # The reference needs more memory still.
        except Exception as error:
            self._trusted.update(dict.fromkeys(keys, False))
            self.fallbacks.append(f"{probes[0][0][0]} for {matrix.dtype}: {error}")
            log.warning(
                "numscope: a %s kernel failed (%s). Using the slower torch kernel in its place.",
                self.name,
                self.fallbacks[-1],
            )
        return call(self._reference)


def _probe_tensor(ragged: tuple[bool, bool], dtype: torch.dtype) -> Tensor:
    """Heavy tails, with a zero row, subnormals, a NaN and an inf. The global RNG is untouched."""
    generator = torch.Generator("cpu").manual_seed(0)
    shape = (160 + 3 * ragged[0], 384 + 5 * ragged[1])
    x, spread = torch.randn(2, *shape, generator=generator, device="cpu", dtype=torch.float32)
    x *= (2 * spread).exp().clamp(max=1000)
    x[1] = 0
    x[2] *= torch.finfo(dtype).tiny / 16
    # Under the largest value, these rows get NVFP4's subnormal block scales.
    x[3:6] /= 512
    x[-3, 5], x[-9, 300] = torch.nan, -torch.inf
    return x.to(dtype)


def _finite(moments: Tensor) -> Tensor:
    """The extent of the finite values, as a NaN or an inf would make most scales trivial."""
    extent = moments.clone()
    extent[NANS : INFS + 1] = 0
    return extent


def _agree(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    # Only sums may differ, by their order.
    tolerance = 1e-7 if wanted.dtype == torch.float64 else tolerance
    if not wanted.is_floating_point():
        return torch.equal(got.cpu(), wanted)
    return torch.allclose(got.cpu(), wanted, rtol=tolerance, atol=0, equal_nan=True)
