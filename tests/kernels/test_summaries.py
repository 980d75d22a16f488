import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numscope
from numscope.errors import InputError
from tests.kernels.engines import (
    DTYPES,
    all_patterns,
    awkward,
    engine_named,
    heavy_tailed,
    with_specials,
)
from tests.tensor_statistics import assert_statistics_of


@pytest.mark.parametrize("dtype", DTYPES)
def test_statistics_equal_float64_torch(engine, dtype):
    for x in (heavy_tailed(300, 501, dtype), with_specials(awkward(40, 99, dtype))):
        assert_statistics_of(x, engine.summarize(x))


def test_spread_survives_a_large_mean(engine):
    x = 1e6 + torch.arange(4096.0) % 7 / 8
    assert_statistics_of(x, engine.summarize(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fingerprint_counts_every_pattern(engine, dtype):
    x = torch.cat(
        [all_patterns(dtype), heavy_tailed(100, 256, dtype), torch.zeros(9, 256).to(dtype)]
    )
    patterns, counts = np.unique(x.view(torch.uint16).numpy(), return_counts=True)
    fingerprint = engine.summarize(x).fingerprint
    assert np.array_equal(fingerprint.patterns, patterns)
    assert np.array_equal(fingerprint.counts, counts)
    assert np.array_equal(
        fingerprint.values, torch.from_numpy(patterns).view(dtype).float(), equal_nan=True
    )
    assert fingerprint.exact


@pytest.mark.triton
@pytest.mark.parametrize("dtype", DTYPES)
def test_triton_fingerprint_agrees_with_numba_when_programs_loop(dtype):
    engine = engine_named("triton", multiprocessors=2, threads=512)
    x = with_specials(awkward(301, 333, dtype))
    # The first blocks give a program nothing to place its window of counters by.
    x[:110] = 0
    assert engine.summarize(x).fingerprint == numscope.summarize(x).fingerprint


def test_a_float32_fingerprint_keeps_dropped_bits_in_its_last(engine):
    x = torch.tensor([1.0, 1 + 2.0**-20, 1 + 2.0**-7, 1e-45])
    fingerprint = engine.summarize(x).fingerprint
    assert dict(zip(fingerprint.patterns, fingerprint.counts, strict=True)) == {
        1: 1,
        0x3F80: 1,
        0x3F81: 2,
    }
    assert not fingerprint.exact


def test_merging_fingerprints_equals_fingerprinting_the_concatenation(engine):
    @settings(max_examples=3 if engine.backend.name == "triton" else 30)
    @given(st.sampled_from(DTYPES), st.lists(st.integers(0, 40), min_size=2, max_size=4))
    def merges(dtype, heights):
        parts = [with_specials(awkward(rows, 33, dtype, seed)) for seed, rows in enumerate(heights)]
        first, *rest = (engine.summarize(part).fingerprint for part in parts)
        assert sum(rest, first) == engine.summarize(torch.cat(parts)).fingerprint

    merges()


def test_fingerprints_of_different_dtypes_do_not_merge():
    ones = [numscope.summarize(torch.ones(1, dtype=dtype)).fingerprint for dtype in DTYPES]
    with pytest.raises(InputError, match="bf16 and fp16"):
        ones[0] + ones[1]


def test_non_finite_values_are_counted_apart(engine):
    summary = engine.summarize(torch.tensor([1, 2, math.nan, math.inf, -math.inf]))
    assert (summary.nans, summary.infs, summary.mean, summary.amax) == (1, 2, 1.5, 2)
    nothing = engine.summarize(torch.full((3,), math.nan))
    assert (nothing.nans, nothing.mean, nothing.min, nothing.l2) == (3, None, None, 0)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1,), (2, 3, 4)])
def test_any_shape_works(engine, shape):
    x = torch.full(shape, -0.1)
    summary, error = engine.summarize(x), engine.measure(x, "mxfp8", 0)
    assert (summary.shape, summary.fingerprint.numel) == (shape, x.numel())
    assert (summary.std, summary.kurtosis) == (0 if x.numel() else None, None)
    assert (error.nonzero, error.underflow_pct) == (x.numel(), 0)
    assert (error.sqnr_db is None) == (not x.numel())
    assert engine.quantize(x, "nvfp4:hadamard=true").shape == shape


@pytest.mark.parametrize(
    ("x", "exact"),
    [
        (torch.tensor([1e300, 1e-300, 0.1], dtype=torch.float64).clamp(max=1e60), False),
        (torch.tensor([2**40 + 1, -3]), False),
        (torch.tensor([True, False, True]), True),
        (torch.tensor([448, 0.5]).to(torch.float8_e4m3fn), True),
    ],
)
def test_other_dtypes_keep_their_true_statistics(x, exact):
    assert_statistics_of(x, numscope.summarize(x))
    assert numscope.measure(x, "fp8")["fp8"].exact is exact


def test_reading_a_tensor_leaves_it_as_it_was():
    weight = torch.nn.Parameter(torch.ones(8, 8))
    numscope.measure(weight, ["mxfp8"])
    assert not numscope.quantize(weight, "fp8").requires_grad
    assert weight._version == 0
    # FSDP frees weights this way, which `.numpy()` would have forbidden.
    weight.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numscope.summarize([1.0]), "torch.as_tensor"),
        (lambda: numscope.summarize(torch.ones(2, dtype=torch.cfloat)), "view_as_real"),
        (lambda: numscope.summarize(torch.eye(2).to_sparse()), "Sparse"),
        (lambda: numscope.summarize(torch.ones(2, device="meta")), "meta device"),
        (lambda: numscope.quantize(torch.ones(2, 2, 2), "mxfp8", axis=1), "axis is -1"),
        (lambda: numscope.quantize(torch.ones(2), "te_nvfp4"), "is a preset"),
        (lambda: numscope.measure(torch.ones(2), "fp8", history=numscope.AmaxHistory()), "delayed"),
    ],
)
def test_bad_arguments_name_the_fix(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_results_are_keyed_as_typed_and_named_canonically():
    errors = numscope.measure(torch.ones(4), ["HiFP8", "mxfp4:rule=rceil:block=16", "hif8"], axis=0)
    assert {typed: (error.recipe, error.axis) for typed, error in errors.items()} == {
        "HiFP8": ("hif8", None),
        "mxfp4:rule=rceil:block=16": ("mxfp4:block=16", 0),
        "hif8": ("hif8", None),
    }


def test_float64_past_the_range_of_float32_overflows_and_underflows():
    x = torch.tensor([1e100, -1e-60, 1, 0, math.inf], dtype=torch.float64)
    error = numscope.measure(x, "fp16")["fp16"]
    assert (error.nonzero, error.overflows, error.underflows, error.exact) == (3, 1, 1, False)
