"""What an import could not measure is stored with its run, until a rerun measures it."""

import pytest
import torch
from safetensors.torch import save_file

import numscope
from numscope.exchange.importer import ImportWriter
from tests.records import rows

pytestmark = pytest.mark.quick

GAPS = "select step, cause, module from missed order by all"


@pytest.fixture(autouse=True)
def model(source):
    save_file({"head.weight": torch.ones(2, 2)}, source / "model.safetensors")


def test_a_whole_import_has_no_gap(imported):
    assert rows(imported()[1], GAPS) == []


def test_a_refused_weight_is_missed_until_its_scale_arrives(source, imported):
    save_file({"fc.weight": torch.ones(2, 2, dtype=torch.int8)}, source / "a.safetensors")
    imported(step=5)
    assert rows(imported(step=5)[1], GAPS) == [(5, "failed", "fc")]
    save_file({"fc.weight_scale": torch.ones(1)}, source / "b.safetensors")
    assert rows(imported(step=5)[1], GAPS) == []


def test_a_bad_file_is_missed_until_it_is_removed(source, imported):
    (bad := source / "it's: é.pt").write_text("not a checkpoint")
    assert rows(imported()[1], GAPS) == [(0, "failed", None)]
    assert rows(imported("model.safetensors")[1], GAPS) == [(0, "failed", None)]
    bad.unlink()
    assert rows(imported(step=1)[1], GAPS) == [(0, "failed", None)]
    assert rows(imported()[1], GAPS) == []


def test_stacked_experts_are_missed(source, imported):
    stacks = {"mlp.experts.down_proj": torch.ones(2, 4, 4), "conv.weight": torch.ones(2, 4, 4)}
    save_file(stacks, source / "a.safetensors")
    assert rows(imported()[1], GAPS) == [(0, "unsupported", "mlp.experts")]


def test_an_import_that_was_stopped_is_a_gap_until_it_is_finished(imported, tmp_path, monkeypatch):
    def stop(writer, jobs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ImportWriter, "run", stop)
        with pytest.raises(KeyboardInterrupt):
            imported()
    assert rows(numscope.open(tmp_path / "store"), GAPS) == [(0, "failed", None)]
    assert rows(imported()[1], GAPS) == []


def test_a_file_that_clashes_leaves_the_run_whole(source, imported):
    imported()
    save_file({"head.weight": torch.zeros(2, 2)}, source / "model.safetensors")
    save_file({"fc.bias": torch.zeros(2)}, source / "a.safetensors")
    assert rows(imported()[1], GAPS) == []
