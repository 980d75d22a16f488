"""What a recipe earns on each card."""

import pytest

from numscope.analysis.cost.architecture import Operands
from numscope.analysis.cost.hardware import gemm_cost
from numscope.config.cards import load_card
from numscope.formats import parse_recipe


def speedup(card, left, right=None, size=8192):
    pair = Operands(parse_recipe(left), parse_recipe(right or left))
    card, shape = load_card(card), (size, 8192, 8192)
    return gemm_cost(card, shape, Operands())[1] / gemm_cost(card, shape, pair)[1]


def test_a_large_gemm_takes_its_flops_and_a_thin_one_its_bytes():
    card = load_card("H100")
    assert gemm_cost(card, (8192,) * 3, Operands())[1] == pytest.approx(2 * 8192**3 / 989e12)
    moved = 2 * (8192**2 + 2 * 8192)
    assert gemm_cost(card, (1, 8192, 8192), Operands()) == pytest.approx((moved, moved / 3.35e12))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("card", "left", "right", "times"),
    [
        ("h100", "fp8_e5m2", "fp8_delayed", 2),
        ("h100", "fp8_rowwise", "fp8", 2),
        ("h200", "fp8_block", "fp8_block2d", 2),
        ("b200", "mxfp8:rule=floor", "mxfp4", 2),
        ("b200", "nvfp4:hadamard=true", "nvfp4:square=true", 4),
    ],
)
def test_a_native_pair_runs_at_the_slower_operands_rate(card, left, right, times):
    assert speedup(card, left, right) == pytest.approx(times, rel=1e-3)


@pytest.mark.parametrize("size", [1, 8192])
@pytest.mark.parametrize(
    ("card", "left", "right"),
    [
        ("h100", "mxfp8", None),
        ("h200", "nvfp4", None),
        ("h100", "fp8", "bf16"),
        ("b200", "hif8", None),
        ("b200", "int8", None),
        ("b200", "mxfp4:block=16", None),
        ("b200", "mxfp4", "nvfp4"),
    ],
)
def test_a_format_that_the_card_lacks_earns_no_speed(card, left, right, size):
    assert speedup(card, left, right, size) == 1


@pytest.mark.quick
def test_a_card_of_ones_own(tmp_path):
    (path := tmp_path / "npu.yaml").write_text("like: h100\ntflops: {BF16: 400, hifp8: 8e2}\n")
    card = load_card(str(path))
    assert card.name == "npu"
    assert card.memory_gb_per_s == 3350
    assert speedup(str(path), "hif8") == 2
    assert speedup(str(path), "fp8") == 1
