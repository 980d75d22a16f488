import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numscope
from numscope.formats import RECIPES, OperandCast, Scaling, parse_recipe
from numscope.kernels import rotation
from numscope.kernels.backend import ENCODINGS
from numscope.kernels.casts import lower
from numscope.kernels.reduction import Reduction
from numscope.kernels.reference import backend as reference
from tests.kernels.engines import (
    DTYPES,
    REFERENCE,
    assert_agrees,
    assert_same_bits,
    assert_same_record,
    awkward,
    engine_named,
    heavy_tailed,
    with_specials,
)
from tests.marks import thorough

WITH_OPTIONS = [
    "fp16:shift=10",
    "bf16:rounding=stochastic",
    "e4m3:rounding=away",
    "hif8:rounding=stochastic:seed=3",
    "fp8:shift=-1:pow2=true",
    "fp8:variant=torchao",
    "fp8:element=hif8",
    "fp8_block:pow2=false",
    "fp8_block:variant=torchao",
    "fp8_block:variant=deepseek:pow2=true",
    "fp8_block2d:variant=deepseek",
    "mxfp8:variant=te",
    "mxfp8:rule=floor:block=tensor",
    "mxfp8:square=true",
    "mxfp6:rule=even:block=row",
    "mxfp4:rule=ceil:block=7",
    "mxfp4:rule=max_minus_1:block=1",
    "mxfp4:hadamard=true",
    "mxint8:rule=even:rounding=away",
    "nvfp4:variant=torchao",
    "nvfp4:square=true",
    "nvfp4:hadamard=true:rounding=stochastic",
    "nvfp4:search=4over6",
    "nvfp4:search=4over6:search_error=absolute:square=true:e4m3_max=448",
    "nvfp4:outer=row",
    "nvfp4:rounding=stochastic:clip=false",
    "mxfp4:rule=floor:rounding=stochastic:clip=false",
    "mxfp4:hadamard=64",
    "int8:compute=dtype",
    "int8:group=tensor",
    "int8:group=tensor:symmetric=true",
    "int4:group=row",
    "int4:group=24:symmetric=true:compute=dtype",
]
CUSTOM = [
    numscope.define_recipe("e3m4", exponent_bits=3, mantissa_bits=4, block=16, rule="even"),
    numscope.define_recipe("e3m0", exponent_bits=3, mantissa_bits=0, bias=5),
]
EVERY_RECIPE = [*RECIPES, *WITH_OPTIONS, *CUSTOM]


def name_of(recipe):
    return getattr(recipe, "name", recipe)


def case_of(backend, recipe):
    # The interpreter takes seconds for each. The random tensors below try some options too.
    marks = [pytest.mark.triton] + [pytest.mark.thorough] * (recipe in WITH_OPTIONS)
    name = f"{backend}-{name_of(recipe)}"
    return pytest.param(backend, recipe, marks=marks if backend == "triton" else (), id=name)


def is_fused(recipe):
    """Whether Triton rounds by it in one launch with other recipes."""
    recipe = parse_recipe(recipe)
    multiplies = recipe.scaling is not Scaling.INTEGER and recipe.variant in ("te", "ocp")
    is_plain = not recipe.hadamard and recipe.scaling is not Scaling.DELAYED
    return multiplies and is_plain and recipe.block in ("tensor", 16, 32, 128)


@pytest.mark.triton
@pytest.mark.parametrize("turn", [0, thorough(1), thorough(2)])
def test_fused_recipes_agree_with_the_reference(turn):
    fast, dtype = engine_named("triton"), DTYPES[turn]
    # On a GPU every recipe meets every dtype. In the interpreter they take turns.
    recipes = [parse_recipe(recipe) for recipe in EVERY_RECIPE if is_fused(recipe)]
    recipes = recipes if fast.device == "cuda" else recipes[turn::3]
    uses = tuple(OperandCast(r.name, r, axis) for r in recipes for axis in (-1, 0))
    casts = tuple(lower(use.recipe, use.axis, ENCODINGS[dtype]) for use in uses)
    for x in (
        heavy_tailed(37, 141, dtype),
        awkward(37, 96, dtype),
        with_specials(heavy_tailed(141, 37, dtype, seed=1)),
    ):
        extent, given = REFERENCE.backend.read_stats(x).moments, x.to(fast.device)
        values = fast.backend.quantize_each(given, casts, extent.to(fast.device)).cpu()
        assert_same_bits(values, REFERENCE.backend.quantize_each(x, casts, extent))
        got = Reduction(given, uses, backend=fast.backend).result()[1]
        wanted = Reduction(x, uses, backend=REFERENCE.backend).result()[1]
        for left, right in zip(got, wanted, strict=True):
            assert_same_record(left, right)


@pytest.mark.parametrize(
    ("backend", "recipe"),
    [case_of("numba", recipe) for recipe in EVERY_RECIPE]
    + [case_of("triton", recipe) for recipe in EVERY_RECIPE if not is_fused(recipe)],
)
def test_every_recipe_agrees_with_the_reference(backend, recipe):
    fast = engine_named(backend)
    # On a GPU each case builds a kernel, so dtypes and axes take turns.
    turn = EVERY_RECIPE.index(recipe)
    cases = [(dtype, axis) for dtype in DTYPES for axis in (-1, 0)]
    if fast.backend.name == "triton":
        cases = [cases[turn % 6], cases[(turn + 3) % 6]]
    small_tiles = "nvfp4" in name_of(recipe) or "block=7" in name_of(recipe)
    shape = (19, 37) if small_tiles else (37, 141)
    for dtype, axis in cases:
        assert_agrees(fast, heavy_tailed(*shape, dtype), recipe, axis)
        assert_agrees(fast, awkward(*shape, dtype), recipe, axis)
        assert_agrees(fast, with_specials(heavy_tailed(*shape, dtype, seed=1)), recipe, axis)


@pytest.mark.parametrize("value", [0.0, thorough(1e-45), math.nan, thorough(math.inf)])
def test_numba_agrees_on_a_tensor_with_nothing_to_scale(value):
    for recipe in EVERY_RECIPE:
        for dtype in DTYPES:
            assert_agrees(engine_named("numba"), torch.tensor([[value, 0]]).to(dtype), recipe, -1)


@st.composite
def tensors(draw):
    rows, cols = draw(st.integers(1, 70)), draw(st.integers(1, 150))
    dtype, seed = draw(st.sampled_from(DTYPES)), draw(st.integers(0, 2**16))
    kind = draw(st.sampled_from(["heavy", "awkward", "specials", "bits"]))
    if kind == "bits":
        shape = (rows, cols * dtype.itemsize)
        generator = torch.Generator().manual_seed(seed)
        x = torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator).view(dtype)
    elif kind == "awkward":
        x = awkward(rows, cols, dtype, seed)
    else:
        x = heavy_tailed(rows, cols, dtype, seed, 2.0 ** draw(st.integers(-135, 110)))
        x = with_specials(x) if kind == "specials" else x
    return x.t() if draw(st.booleans()) else x


@st.composite
def composed_recipes(draw):
    """A random mix of the parts that can go together."""

    def one_of(*options):
        return draw(st.sampled_from(options))

    unbiased, rotation = ":rounding=stochastic:clip=false", one_of(*["false"] * 3, 16, 32, 64, 128)
    if one_of(True, False, False, False):
        name = one_of("mxfp4", "mxfp8", "mxint8") + one_of("", ":block=48", ":square=true")
        return f"{name}:rule=floor{one_of('', unbiased)}:hadamard={rotation}"
    search = f":search=4over6:search_error={one_of('squared', 'absolute')}"
    scale = one_of(search, search + ":e4m3_max=448", unbiased, ":rounding=stochastic", "")
    return f"nvfp4{scale}{one_of('', ':outer=row', ':square=true')}:hadamard={rotation}"


@pytest.mark.parametrize(
    "backend", ["numba", pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.thorough])]
)
def test_backends_agree_on_random_tensors(backend):
    fast = engine_named(backend)

    @settings(max_examples=1000 if backend == "numba" else 40)
    @given(tensors(), st.sampled_from(EVERY_RECIPE) | composed_recipes(), st.sampled_from([-1, 0]))
    def agree(x, recipe, axis):
        assert_agrees(fast, x, recipe, axis)
        assert_same_record(fast.summarize(x), REFERENCE.summarize(x), sums=1e-9)

    agree()


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300, 2500), -1),
        ((2500, 48), -1),
        ((2500, 48), 0),
        ((1, 300_000), -1),
        thorough((300, 2500), 0),
        thorough((1, 300_000), 0),
    ],
)
def test_numba_agrees_across_strips_regions_and_shards(shape, axis):
    recipes = ["fp8", "mxfp4:rule=floor", "fp8_block2d", "fp8_rowwise", "int4:group=1500"]
    recipes += ["int8:group=100", "nvfp4:hadamard=true:rounding=stochastic"]
    recipes += ["nvfp4:outer=row:search=4over6"]
    x = with_specials(heavy_tailed(*shape, torch.float32))[:, :-1] if axis else heavy_tailed(*shape)
    for recipe in recipes:
        assert_agrees(engine_named("numba"), x, recipe, axis)


@pytest.mark.triton
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("recipe", ["fp8:variant=torchao", "mxfp4:block=24", "int4:group=row"])
def test_triton_agrees_when_programs_loop_over_regions_and_chunks(recipe, axis):
    engine = engine_named("triton", chunk=2048, threads=512, part=2, multiprocessors=1)
    assert_agrees(engine, heavy_tailed(70, 320, torch.float32), recipe, axis)


@pytest.mark.parametrize("axis", [-1, 0])
def test_cutting_a_tensor_into_pieces_changes_nothing(monkeypatch, axis):
    x = heavy_tailed(70, 100)
    recipes = ["nvfp4:hadamard=true:rounding=stochastic", "fp8:rounding=stochastic", "int4"]
    recipes += ["nvfp4:outer=row", "nvfp4:outer=row:hadamard=32", "mxfp4:block=48:hadamard=64"]
    whole = [(REFERENCE.quantize(x, r, axis), REFERENCE.measure(x, r, axis)) for r in recipes]
    monkeypatch.setattr(rotation, "PIECE", 700)
    monkeypatch.setattr(reference, "PIECE", 300)
    for recipe, (values, error) in zip(recipes, whole, strict=True):
        assert_same_bits(REFERENCE.quantize(x, recipe, axis), values)
        assert_same_record(REFERENCE.measure(x, recipe, axis), error)


MX_RECIPES = [
    f"{name}:rule={rule}"
    for name in ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "mxint8")
    for rule in ("floor", "ceil", "even", "rceil", "max_minus_1")
] + ["mxfp4:rounding=away", "mxfp8:shift=2"]
MX_RECIPES += [f"{name}:block=24" for name in ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp4")]


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(
    ("dtype", "trouble"),
    [(dtype, None) for dtype in DTYPES]
    + [(torch.bfloat16, trouble) for trouble in (1e-38, 3e38, math.nan, math.inf)],
)
def test_block_table_equals_the_reference(monkeypatch, axis, dtype, trouble):
    from numscope.kernels.cpu import block_table

    x = heavy_tailed(131, 517, dtype)
    x[::5] *= 2.0**-38
    x[64:96] = 0
    if trouble is not None:
        x[:32, :96] = trouble
    answers, by_table = [], block_table.errors_by_table
    monkeypatch.setattr(
        block_table, "errors_by_table", lambda *args: answers.append(by_table(*args)) or answers[-1]
    )
    got = engine_named("numba").measure_all(x, MX_RECIPES, axis)
    assert [answer is not None for answer in answers] == [trouble is None] * 2
    for left, right in zip(got, REFERENCE.measure_all(x, MX_RECIPES, axis), strict=True):
        assert_same_record(left, right)


@pytest.mark.parametrize("nudge", [-1, 0, 1])
def test_block_table_is_exact_beside_the_grid(nudge):
    x = numscope.quantize(heavy_tailed(128, 512), "mxfp4")
    x = torch.where(x != 0, (x.view(torch.int32) + nudge).view(torch.float32), 0)
    got = engine_named("numba").measure_all(x, MX_RECIPES[:25])
    for left, right in zip(got, REFERENCE.measure_all(x, MX_RECIPES[:25]), strict=True):
        assert_same_record(left, right)


def test_results_do_not_depend_on_the_number_of_threads():
    x, before, results = heavy_tailed(1100, 1100, torch.float32), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append((numscope.summarize(x), numscope.measure(x, ["fp8", "mxfp4", "nvfp4"])))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4:hadamard=true:rounding=stochastic"])
def test_memory_layout_does_not_matter(engine, recipe, axis):
    x = heavy_tailed(40, 70)
    for view in (x.t().contiguous().t(), x.repeat_interleave(2, 1)[:, ::2]):
        assert_same_bits(engine.quantize(view, recipe, axis), engine.quantize(x, recipe, axis))
        assert_same_record(engine.measure(view, recipe, axis), engine.measure(x, recipe, axis))
