"""torch's old non-zip format, which is read without torch.load."""

import os
import pickle

import pytest
import torch

from numscope.errors import InputError
from numscope.exchange.readers import pickles
from numscope.exchange.readers.pickles import load_weights
from tests.exchange.reading import scanned
from tests.exchange.sites.test_checkpoints import Payload, bits


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves in that format, with torch.load gone, as torch 2.16 refuses such files."""
    monkeypatch.delattr(torch, "load")

    def save(content):
        torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
        return tmp_path / "a.pt"

    return save


def test_tensors_of_every_kind_come_back(saved):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn int64 int32 int16 int8 uint8 bool"
    tensors = {name: torch.rand(3, 5).mul(9).to(getattr(torch, name)) for name in names.split()}
    marked = torch.rand(2)
    marked.tensor_model_parallel = True
    tensors |= {
        "view": tensors["float32"].T[1:, ::2],
        "scalar": torch.tensor(2.0),
        "empty": torch.ones(0, 2),
        "parameter": torch.nn.Parameter(torch.rand(2)),
        "marked": marked,
    }
    found = load_weights(saved(tensors))
    assert {k: bits(x) for k, x in found.items()} == {
        k: bits(x.detach()) for k, x in tensors.items()
    }


def test_a_state_dict_and_the_values_beside_it_come_back(saved):
    model = torch.nn.Linear(2, 2)
    about = {"shape": torch.Size([2]), "dtype": torch.bfloat16, "name": "é", "step": 3}
    others = [torch.device("cpu"), {1}, b"\xff"]
    found = load_weights(saved({"model": model.state_dict(), "about": about, "others": others}))
    assert torch.equal(found["model"]["weight"], model.weight)
    assert found["about"] == about


def test_no_pickle_of_the_file_runs_code(saved, tmp_path):
    payload = Payload(os.mkdir, str(tmp_path / "ran"))
    path = saved(payload)
    whole, code = path.read_bytes(), pickle.dumps(payload, 2)
    start = pickle.dumps(pickles._MAGIC, 2) + pickle.dumps(pickles._VERSION, 2)
    for data in (whole, code, start + code, start + 2 * pickle.dumps({}, 2) + code):
        path.write_bytes(data)
        with pytest.raises(InputError, match="would run code"):
            load_weights(path)
    assert not (tmp_path / "ran").exists()


def test_a_file_cut_anywhere_gives_no_tensor(saved):
    path = saved({"fc.weight": torch.ones(4, 4)})
    whole = path.read_bytes()
    for length in range(len(whole) - 1, 0, -13):
        path.write_bytes(whole[:length])
        entries, [skipped] = scanned(path)
        assert entries == {}
        assert skipped.failed


def test_a_tensor_cannot_reach_past_its_storage(saved):
    rebuild, (storage, _, _, *rest) = torch.ones(2).__reduce_ex__(2)
    with pytest.raises(RuntimeError, match="out of bounds"):
        load_weights(saved(Payload(rebuild, storage, 0, (1000,), *rest)))
