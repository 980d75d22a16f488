import dataclasses

import pytest
import torch

from numscope.formats import parse_recipe
from numscope.kernels.backend import ENCODINGS
from numscope.kernels.casts import ABSOLUTE, lower
from numscope.kernels.rotation import reduce_separately
from numscope.kernels.self_check import SelfChecking
from tests.kernels.engines import (
    REFERENCE,
    Engine,
    assert_same_bits,
    assert_same_record,
    engine_named,
    heavy_tailed,
)


class Faulty:
    """The Numba back end, with one operation spoilt."""

    name = "faulty"
    reduce = reduce_separately

    def __init__(self, operation, spoil):
        self.real, self.operation, self.spoil = engine_named("numba").backend, operation, spoil

    def __getattr__(self, operation):
        call = getattr(self.real, operation)
        return (lambda *args: self.spoil(call(*args))) if operation == self.operation else call


def refuse_to_build(result):
    raise RuntimeError("ptxas failed")


def run_everything(engine):
    x, recipe = heavy_tailed(32, 48), "nvfp4:hadamard=true"
    assert_same_record(engine.summarize(x), REFERENCE.summarize(x))
    assert_same_record(engine.measure(x, recipe), REFERENCE.measure(x, recipe))
    assert_same_bits(engine.quantize(x, recipe), REFERENCE.quantize(x, recipe))
    sample(engine)


def sample(engine):
    x, luck = heavy_tailed(32, 48, torch.float32), torch.linspace(0.1, 1, 48)
    casts = (lower(parse_recipe("nvfp4:hadamard=true"), -1, ENCODINGS[x.dtype]),)
    stack, extents = x[None], REFERENCE.backend.read_stats(x).moments[None]
    got = engine.backend.quantize_stack(stack.to(engine.device), casts, extents.to(engine.device))
    assert_same_bits(got.cpu(), REFERENCE.backend.quantize_stack(stack, casts, extents))
    got = engine.backend.draw(x[0].abs().to(engine.device), luck.to(engine.device), 8, None, ())
    torch.testing.assert_close(
        got, REFERENCE.backend.draw(x[0].abs(), luck, 8, None, ()), check_device=False
    )
    got = engine.backend.sum_lines(x.to(engine.device), x.mT[:0].to(engine.device), 1, None, 0)
    torch.testing.assert_close(got.energies.cpu(), x.square().sum(1), rtol=1e-5, atol=0)


def test_sound_kernels_pass_their_check(fast, caplog):
    checked, state = SelfChecking(fast.backend), torch.get_rng_state()
    run_everything(Engine(checked, fast.device))
    x, parts = heavy_tailed(32, 48), "nvfp4:search=4over6:outer=row:hadamard=128"
    got = Engine(checked, fast.device).measure(x, parts, 0)
    assert_same_record(got, REFERENCE.measure(x, parts, 0))
    assert (checked.fallbacks, caplog.records) == ([], [])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("operation", "spoil"),
    [
        ("read_stats", lambda found: dataclasses.replace(found, entries=found.entries + 2**16)),
        ("errors", lambda found: found * 1.0001),
        ("quantize", lambda found: torch.where(found.abs() < 1e-30, 1e-30, found)),
        ("hadamard", lambda found: found.flip(0)),
        ("quantize_stack", lambda found: found.flip(-1)),
        ("draw", lambda found: (found[0], found[1] * 1.001, *found[2:])),
        ("sum_lines", lambda found: found._replace(energies=found.energies * 1.001)),
        ("errors", refuse_to_build),
    ],
)
def test_a_faulty_kernel_is_replaced_with_a_warning(operation, spoil, caplog):
    checked = SelfChecking(Faulty(operation, spoil))
    run_everything(Engine(checked))
    warnings = len(caplog.records)
    assert warnings == len(checked.fallbacks) > 0
    assert "slower torch kernel" in caplog.text
    run_everything(Engine(checked))
    assert len(caplog.records) == warnings


@pytest.mark.parametrize(
    ("recipe", "slip"),
    [
        ("nvfp4:search=4over6", {"search": ABSOLUTE}),
        ("nvfp4:outer=row", {"scales_lines": False}),
        ("nvfp4:rounding=stochastic:clip=false", {"prescale": 1.0}),
    ],
)
def test_a_kernel_that_gets_a_part_wrong_is_replaced(recipe, slip):
    faulty, x = Faulty(None, None), heavy_tailed(32, 48)
    faulty.quantize = lambda matrix, cast, extent: faulty.real.quantize(
        matrix, dataclasses.replace(cast, **slip), extent
    )
    checked = SelfChecking(faulty)
    assert_same_bits(Engine(checked).quantize(x, recipe), REFERENCE.quantize(x, recipe))
    assert checked.fallbacks == [
        "quantize for torch.bfloat16: its result differs from the reference"
    ]
