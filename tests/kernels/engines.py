"""The public functions on a chosen back end, and the tensors that kernels are tried on."""

import dataclasses
import math

import pytest
import torch

from numscope.formats import OperandCast, parse_recipe
from numscope.kernels.reduction import Reduction, rounded
from numscope.kernels.reference.backend import ReferenceBackend
from tests.kernels.interpreter import patch_language_once_a_launch

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@dataclasses.dataclass
class Engine:
    backend: object
    device: str = "cpu"

    def summarize(self, x):
        return Reduction(x.to(self.device), backend=self.backend).result()[0]

    def quantize(self, x, recipe, axis=-1, history=None):
        return rounded(x.to(self.device), parse_recipe(recipe), axis, history, self.backend).cpu()

    def measure_all(self, x, recipes, axis=-1):
        operand_casts = tuple(
            OperandCast(recipe.name, recipe, axis) for recipe in map(parse_recipe, recipes)
        )
        return Reduction(x.to(self.device), operand_casts, backend=self.backend).result()[1]

    def measure(self, x, recipe, axis=-1):
        return self.measure_all(x, [recipe], axis)[0]


REFERENCE = Engine(ReferenceBackend())


def engine_named(name, **options):
    if name == "torch":
        return REFERENCE
    if name == "numba":
        from numscope.kernels.cpu.backend import NumbaBackend

        return Engine(NumbaBackend())
    pytest.importorskip("triton")
    from numscope.kernels.gpu.backend import TritonBackend

    if torch.cuda.is_available():
        return Engine(TritonBackend(**options), "cuda")
    patch_language_once_a_launch()
    # The interpreter's time goes with the number of chunks, not their size.
    shapes = {"chunk": 2**15, "threads": 2048, "part": 16, "draw_programs": 2}
    return Engine(TritonBackend(**shapes | options))


def all_patterns(dtype):
    return torch.arange(2**16, dtype=torch.int32).to(torch.uint16).view(dtype).reshape(256, 256)


def heavy_tailed(rows, cols, dtype=torch.bfloat16, seed=0, scale=1.0):
    """Log-normal magnitudes, with outlier channels."""
    generator = torch.Generator().manual_seed(seed)
    x, spread = torch.randn(2, rows, cols, generator=generator)
    x = x * (2 * spread).exp()
    x[:, ::37] *= 50
    limit = torch.finfo(dtype).max
    return (x * scale).clamp(-limit, limit).to(dtype)


def awkward(rows, cols, dtype, seed=0):
    """Heavy tails, and rows or patches of zeros, subnormals, huge values and one constant."""
    x = heavy_tailed(rows, cols, dtype, seed)
    info = torch.finfo(dtype)
    x[1::7] = 0
    x[:, 2::9] = -0.0
    x[2::11] = (x[2::11].float().clamp(-9, 9) * info.tiny / 8).to(dtype)
    x[3:4] = (x[3:4].float().clamp(-1, 1) * info.max).to(dtype)
    x[4:5] = 3.0
    return x


def near_ties(rows=64, cols=96):
    """Blocks that miss the two grids of four over six by the same amounts, in another order.

    So the order of the sums, and each rounding in them, decides which scale a block gets.
    """
    generator, blocks = torch.Generator().manual_seed(0), rows * cols // 16
    shift = torch.randint(0, 2**17, (blocks, 7), generator=generator) / 2**20
    # Each pair lies between a value of one grid and its neighbour of the other.
    low, high = torch.tensor([[0.75, 0.75, 2, 2, 4, 4, 4], [1, 1, 2.25, 2.25, 4.5, 4.5, 4.5]])
    x = torch.cat([low + shift, high - shift, torch.tensor([6.0, 0]).expand(blocks, 2)], 1)
    return x.gather(1, torch.rand(blocks, 16, generator=generator).argsort()).reshape(rows, cols)


def with_specials(x):
    x = x.clone()
    flat = x.view(-1)
    flat[5::1013], flat[400::1511], flat[77::2003] = math.nan, math.inf, -math.inf
    return x


def assert_agrees(engine, x, recipe, axis):
    assert_same_bits(engine.quantize(x, recipe, axis), REFERENCE.quantize(x, recipe, axis))
    assert_same_record(engine.measure(x, recipe, axis), REFERENCE.measure(x, recipe, axis))


def assert_same_bits(got, wanted):
    """Equal float32 bits, except that any NaN equals any other."""
    got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
    assert got.dtype == wanted.dtype == torch.float32
    assert got.shape == wanted.shape
    differs = (got.view(torch.int32) != wanted.view(torch.int32)) & ~(got.isnan() & wanted.isnan())
    assert not differs.any(), (
        f"{int(differs.sum())} differ, first at {differs.nonzero()[0].tolist()}: "
        f"got {got[differs][:4].tolist()}, wanted {wanted[differs][:4].tolist()}"
    )


def assert_same_record(got, wanted, sums=1e-11):
    """Counts and extremes are equal. Float64 sums may differ by their order."""
    for field in dataclasses.fields(wanted):
        left, right = getattr(got, field.name), getattr(wanted, field.name)
        if field.name in ("mean", "skewness") and right is not None:
            size = wanted.rms if field.name == "mean" else 1e3
            assert left == pytest.approx(right, rel=sums, abs=sums * size), field.name
        elif field.name == "bias_energy":
            # Its terms cancel, so their sizes set the tolerance.
            size = math.sqrt(wanted.signal_energy) * math.sqrt(wanted.error_energy)
            assert left == pytest.approx(right, rel=0, abs=sums * size), field.name
        elif isinstance(right, float) and not field.name.startswith(("min", "max", "am", "scale")):
            assert left == pytest.approx(right, rel=sums, abs=0), field.name
        else:
            assert left == right, field.name
