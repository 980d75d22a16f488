"""The error of a product under delayed scaling, against `quantize` with a history."""

import collections

import pytest
import torch

import numscope
from numscope import analysis
from numscope.analysis import Filter
from tests.analysis.oracles import decibels
from tests.records import record_of, writer_for

SHAPES = {"input": (8, 16), "weight": (4, 16), "grad_output": (8, 4)}
PRODUCTS = {
    "fprop": ("input", "weight", "tk,nk->tn"),
    "dgrad": ("grad_output", "weight", "tn,nk->tk"),
    "wgrad": ("grad_output", "input", "tn,tk->nk"),
}
# A jump makes a tensor overflow, and a fall makes the length of the history matter.
SIZES = [1, 8, 0.001, 0.002]


def write_steps(folder, steps, recipes):
    """Returns the store, and each step's operands by role."""
    generator, writer = torch.Generator().manual_seed(0), writer_for(folder, config=recipes)
    operands = [
        {role: size * torch.randn(shape, generator=generator) for role, shape in SHAPES.items()}
        for size in SIZES
    ]
    for step, own in zip(steps, operands, strict=True):
        writer.write([record_of(x, raw=True, role=role, step=step) for role, x in own.items()])
    return numscope.open(folder), operands


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_steps(
        tmp_path_factory.mktemp("store"), range(4), '{"recipes": ["fp8", "te_delayed"]}'
    )


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("te_delayed", "fp8_delayed", "fp8_delayed:element=e5m2"),
        ("fp8_delayed:history=1:margin=1",) * 3,
    ],
)
def test_each_operand_is_scaled_by_its_own_earlier_maxima(run, name, forward, backward):
    store, operands = run
    histories, expected = collections.defaultdict(numscope.AmaxHistory), {}
    for step, own in enumerate(operands):
        rounded = {
            role: numscope.quantize(
                x, backward if role == "grad_output" else forward, history=histories[role]
            )
            for role, x in own.items()
        }
        for gemm, (left, right, formula) in PRODUCTS.items():
            true, low = (
                torch.einsum(formula, x[left].double(), x[right].double()) for x in (own, rounded)
            )
            expected[step, gemm] = decibels(true.square().sum(), (true - low).square().sum())
    # The history holds the steps that the filter leaves out.
    for steps, covered in {"0-": (1, 2, 3), "3": (3,)}.items():
        rows = analysis.gemm_error(store, recipes=name, by="step", where=Filter(steps=steps)).rows
        assert {(row.step, row.gemm): row.sqnr_db for row in rows} == pytest.approx(
            {key: value for key, value in expected.items() if key[0] in covered}, abs=1e-9
        )


def test_only_a_delayed_recipe_leaves_out_the_first_step(run):
    result = analysis.gemm_error(run[0])
    assert {(row.recipe, row.products) for row in result.rows} == {("fp8", 4), ("te_delayed", 3)}
    assert result.notes == analysis.overflow(run[0], recipes="te_delayed", exact=True).notes
    assert "first step of delayed scaling" in result.notes[0]


def test_sampled_steps_are_noted(tmp_path):
    store, _ = write_steps(tmp_path, range(0, 8, 2), "{}")
    notes = analysis.gemm_error(store, recipes="fp8,te_delayed").notes
    assert notes[-1].startswith("Figures for te_delayed are approximate: steps were sampled")
