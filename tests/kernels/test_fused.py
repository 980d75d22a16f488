import math

import pytest
import torch

from numscope.formats import DEFAULT_RECIPES, casts_for_role, parse_recipe, parse_scheme
from numscope.kernels.backend import ENCODINGS, Work
from numscope.kernels.casts import lower
from numscope.kernels.reduction import Reduction
from numscope.kernels.totals import INFS, MAX, NANS, NEG_MIN
from tests.kernels.engines import (
    REFERENCE,
    assert_same_bits,
    assert_same_record,
    awkward,
    engine_named,
    heavy_tailed,
    near_ties,
    with_specials,
)
from tests.kernels.traffic import Traffic

pytestmark = pytest.mark.triton

SCHEMES = tuple(map(parse_scheme, DEFAULT_RECIPES))


def assert_same_result(got, wanted):
    for left, right in zip((got[0], *got[1]), (wanted[0], *wanted[1]), strict=True):
        assert_same_record(left, right)


@pytest.mark.parametrize(
    ("role", "dtype", "flipped"),
    [
        ("input", torch.float32, True),
        ("weight", torch.bfloat16, False),
        ("grad_output", torch.bfloat16, False),
    ],
)
def test_default_recipes_take_three_launches_and_two_reads(role, dtype, flipped):
    engine, casts = engine_named("triton"), casts_for_role(role, SCHEMES)
    x = heavy_tailed(100, 112, dtype)
    x = x.t() if flipped else x
    given = x.to(engine.device)
    # The first call copies the recipes to the device, and makes the zeros that kernels count in.
    first = Reduction(given, casts, backend=engine.backend).result()
    with Traffic(engine.backend, *([] if given.is_cuda else [given])) as traffic:
        pending = Reduction(given, casts, backend=traffic.backend)
    assert traffic.launches == {"count_patterns": 1, "summarize": 1, "apply_casts": 1}
    assert traffic.torch_ops == {}
    assert given.is_cuda or traffic.reads == 2
    assert pending.result() == first
    assert_same_result(first, Reduction(x, casts, backend=REFERENCE.backend).result())


def test_a_batch_takes_the_launches_of_one_matrix_and_gives_each_its_own_result():
    engine = engine_named("triton", multiprocessors=2, threads=512, part=2)
    encoding = ENCODINGS[torch.float16]
    fp8, square = (lower(parse_recipe(name), 0, encoding) for name in ("fp8", "nvfp4:square=true"))
    work = Work((fp8, square), ((lower(parse_recipe("nvfp4:hadamard=true"), 0, encoding), 0),))
    # One has more tiles than there are programs, and one has fewer.
    matrices = [heavy_tailed(260, 48, torch.float16), with_specials(awkward(3, 160, torch.float16))]
    given = [x.to(engine.device) for x in matrices]
    with Traffic(engine.backend) as traffic:
        found = traffic.backend.reduce(given, work, None)
    assert traffic.launches.total() == 3
    for got, wanted in zip(found, REFERENCE.backend.reduce(matrices, work, None), strict=True):
        assert torch.equal(got.stats.entries.cpu(), wanted.stats.entries)
        torch.testing.assert_close(got.errors.cpu(), wanted.errors, rtol=1e-11, atol=0)
        torch.testing.assert_close(got.stats.moments.cpu(), wanted.stats.moments, rtol=1e-9, atol=0)


def test_four_over_six_shares_those_launches_and_settles_near_ties_as_the_reference_does():
    engine, x = engine_named("triton"), near_ties()
    names = ["nvfp4:search=4over6", "nvfp4:search=4over6:search_error=absolute:square=true"]
    casts = tuple(
        lower(parse_recipe(n), axis, ENCODINGS[x.dtype]) for n in names for axis in (-1, 0)
    )
    with Traffic(engine.backend) as traffic:
        [found] = traffic.backend.reduce([x.to(engine.device)], Work(casts), None)
    assert traffic.launches.total() == 3
    got = engine.backend.quantize_each(x.to(engine.device), casts, found.stats.moments)
    assert_same_bits(
        got.cpu(), REFERENCE.backend.quantize_each(x, casts, found.stats.moments.cpu())
    )


def test_a_stack_of_recipes_is_rounded_in_one_launch():
    engine, x = engine_named("triton"), with_specials(heavy_tailed(40, 150))
    names = ["mxfp4", "fp8", "nvfp4:rounding=stochastic", "hif8"]
    casts = tuple(
        lower(parse_recipe(name), -(turn % 2), ENCODINGS[x.dtype])
        for turn, name in enumerate(names)
    )
    extent = REFERENCE.backend.read_stats(x.nan_to_num(0, 0, 0)).moments
    with Traffic(engine.backend) as traffic:
        got = traffic.backend.quantize_each(x.to(engine.device), casts, extent.to(engine.device))
    assert traffic.launches.total() == 1
    assert_same_bits(got.cpu(), REFERENCE.backend.quantize_each(x, casts, extent))


def test_a_stack_of_matrices_shares_its_launches():
    engine = engine_named("triton")
    names = ["nvfp4:hadamard=true:rounding=stochastic", "fp8", "nvfp4", "mxfp4:hadamard=true"]
    for length, others in ((144, []), (40, ["fp8_rowwise", "mxfp4:hadamard=32"])):
        x = heavy_tailed(2 * 20, length).view(2, 20, length)
        extents = torch.stack([REFERENCE.backend.read_stats(matrix).moments for matrix in x])
        casts = tuple(lower(parse_recipe(n), -1, ENCODINGS[x.dtype]) for n in others + names)
        with Traffic(engine.backend) as traffic:
            given = x.to(engine.device), casts, extents.to(engine.device)
            got = traffic.backend.quantize_stack(*given)
        shared = {"count_patterns": 1, "summarize": 1, "apply_casts": 1, "rotate": 2}
        assert others or traffic.launches == shared
        assert_same_bits(got.cpu(), REFERENCE.backend.quantize_stack(x, casts, extents))


@pytest.mark.parametrize(
    ("total", "count", "spoilt"), [(65, 64, 0), (5000, 256, 1), (300, 16, torch.nan), (99, 9, None)]
)
def test_a_draw_takes_one_launch_and_the_lines_of_the_reference(total, count, spoilt):
    engine, sizes = engine_named("triton"), heavy_tailed(1, total, torch.float32)[0].square()
    sizes = sizes * 0 if spoilt is None else sizes.index_fill(0, torch.tensor(7), spoilt)
    luck = 1 - torch.rand(total, generator=torch.Generator().manual_seed(0))
    matrices = heavy_tailed(3, total, torch.float32).mT, heavy_tailed(total, 9)[:, 1::2]
    given = sizes.to(engine.device), luck.to(engine.device), count, luck.flip(0).to(engine.device)
    there = [x.to(engine.device) for x in matrices]
    with Traffic(engine.backend) as traffic:
        lines, weights, *taken = traffic.backend.draw(*given, there)
    assert traffic.launches + traffic.torch_ops == {"draw": 1}
    wanted = REFERENCE.backend.draw(sizes * luck.flip(0), luck, count, None, ())
    assert torch.equal(lines.cpu(), wanted[0])
    assert all(torch.equal(got.cpu(), x[wanted[0]]) for got, x in zip(taken, matrices, strict=True))
    torch.testing.assert_close(weights.cpu(), wanted[1], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("shape", "dtype", "flipped", "count", "stretches"),
    [
        ((75, 144), torch.bfloat16, False, 70, 4),
        ((272, 130), torch.float32, True, 9, 0),
        ((48, 5), torch.float16, True, 3, 5),
        ((1, 7), torch.float64, False, 1, 8),
    ],
)
def test_one_read_gives_the_sums_of_lines_that_float64_does(
    shape, dtype, flipped, count, stretches
):
    engine, x = engine_named("triton"), heavy_tailed(*shape, torch.float16).to(dtype)
    left, weights = heavy_tailed(count, len(x), seed=1), torch.linspace(1, 2, len(x))
    given = [
        own.to(engine.device) for own in (x.mT.contiguous().mT if flipped else x, left, weights)
    ]
    x, left, size = x.double(), left.double(), -(-len(x) // max(1, stretches))
    parts = [a @ b for a, b in zip(left.split(size, 1), x.split(size), strict=True)]
    factors = torch.cat([weights[None], left.square()[: count * bool(stretches)]])
    for backend in (engine.backend, REFERENCE.backend):
        found = backend.sum_lines(*given[:2], 1, given[2], stretches)
        product, energies, squares, norms = (own.double().cpu() for own in found[:4])
        assert ((product - left @ x).abs() <= 1e-5 * left.abs() @ x.abs()).all()
        torch.testing.assert_close(energies, x.square().sum(1), rtol=1e-5, atol=0)
        torch.testing.assert_close(squares, factors @ x.square(), rtol=1e-5, atol=0)
        if stretches:
            wanted = torch.stack([*parts, left @ x]).norm(dim=-1)
            torch.testing.assert_close(norms, wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("specials", [(), (math.nan,), (math.inf,), (math.nan, -math.inf)])
def test_that_read_gives_the_finite_extremes_and_spoils_only_a_nans_own_lines(specials):
    engine, x = engine_named("triton"), heavy_tailed(37, 130).abs() + 1
    x[-1, 130 - len(specials) :] = torch.tensor(specials)
    there, finite = x.to(engine.device), x[x.isfinite()]
    found = engine.backend.sum_lines(there, there.mT[:0], 0, None, 0)
    ends = found.extent[[MAX, NEG_MIN, NANS, INFS]].tolist()
    assert ends == [finite.max(), -finite.min(), x.isnan().any(), x.isinf().any()]
    torch.testing.assert_close(found.energies.cpu(), x.float().square().sum(0), equal_nan=True)


def test_a_draw_among_ties_takes_each_line_once():
    engine = engine_named("triton")
    sizes = torch.ones(100, device=engine.device)
    lines, _ = engine.backend.draw(sizes.index_fill(0, sizes[0].long() * 90, 2), sizes, 4, None, ())
    assert lines.tolist() == [90, 0, 1, 2]


def test_more_casts_than_a_launch_holds_take_another():
    engine, x = engine_named("triton"), heavy_tailed(16, 64)
    recipes = [
        f"mxfp{bits}:block={block}:shift={shift}"
        for bits in (4, 6, 8)
        for block in (16, 32, 64, 128)
        for shift in (0, 1, 2)
    ]
    found = zip(engine.measure_all(x, recipes), REFERENCE.measure_all(x, recipes), strict=True)
    for got, wanted in found:
        assert_same_record(got, wanted)


def test_programs_with_different_centres_merge_into_the_true_moments():
    engine = engine_named("triton", multiprocessors=3, threads=512)
    x = heavy_tailed(96, 512, torch.float32) + 1e4 * torch.arange(96.0)[:, None] ** 2
    x[:16] = math.nan
    assert_same_record(engine.summarize(x), REFERENCE.summarize(x))


def test_a_failed_launch_leaves_no_counts_for_the_next_tensor():
    engine, x = engine_named("triton"), heavy_tailed(8, 32)

    def fail_after_counting(kernel, *args, **constants):
        engine.backend.launch(kernel, *args, **constants)
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        engine_named("triton", launch=fail_after_counting).summarize(x)
    assert engine.summarize(x).fingerprint == REFERENCE.summarize(x).fingerprint
