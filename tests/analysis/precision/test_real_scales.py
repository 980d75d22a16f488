"""Which rows of `real_scales` count, and what is said where they show nothing."""

import pytest

import numscope
from numscope import analysis
from numscope.errors import InputError
from numscope.schema.records import Scalar
from tests.analysis.stores import FIGURES, real_scale, step_records
from tests.records import writer_for

CLIPPED = {"recipe": "fp8_delayed:margin=1", "overflows": 3, "fill": 2.5, "scale": 0.5}


def answer(folder, changes, *more, **where):
    """Two steps of one layer. `changes(site)` alters a row, or leaves it out with None."""
    records = [own for step in (0, 1) for own in step_records(step, 0, ["fc"])]
    rows = [real_scale(r, **own) for r in records if (own := changes(r.site)) is not None]
    writer_for(folder, "run").write([*records, *rows, *more])
    return analysis.real_scales(numscope.open(folder), where=analysis.Filter(**where))


def test_a_run_without_rows_is_not_called_sound(tmp_path):
    found = answer(tmp_path, lambda site: None)
    assert found.summary == "Neither TransformerEngine nor torchao was seen to round any layer."
    with pytest.raises(InputError, match="no tensor ids"):
        analysis.real_scales(numscope.open(tmp_path), where=first_id(tmp_path))


def first_id(folder):
    [row] = numscope.open(folder).sql("SELECT min(tensor_id) AS id FROM tensors").to_pylist()
    return analysis.Filter(tensor_ids=row["id"])


@pytest.mark.parametrize(
    ("hidden", "words"),
    [(["weight"], "in the 2 of 3 operands"), (["weight", "input", "grad_output"], "is unknown")],
)
def test_operands_that_were_not_measured_are_not_called_fine(tmp_path, hidden, words):
    unseen = dict.fromkeys(FIGURES) | {"prerounded": True}
    found = answer(tmp_path, lambda site: unseen if site.role in hidden else {})
    assert words in found.summary
    assert {row.role for row in found.rows if row.state == "unseen"} == set(hidden)


def test_the_margin_adds_to_the_runs_own(tmp_path):
    found = answer(tmp_path, lambda site: CLIPPED if site.step else {})
    assert "margin=3 " in found.remedies[0]


@pytest.mark.parametrize(("step", "state"), [(0, "cold"), (1, "clipped")])
def test_a_scale_of_one_is_excused_only_on_the_first_step(tmp_path, step, state):
    found = answer(tmp_path, lambda site: CLIPPED | {"scale": 1.0} if site.step == step else {})
    assert {row.state for row in found.rows} == {state}
    assert bool(found.faults) == (state == "clipped")


def test_gradients_of_a_skipped_step_do_not_count(tmp_path):
    def changes(site):
        return CLIPPED | {"loss_scale": 8.0} if (site.step, site.role) == (1, "grad_output") else {}

    assert answer(tmp_path / "kept", changes).faults
    assert not answer(tmp_path / "skipped", changes, Scalar(0, 1, 0, "skipped", 1.0)).faults
