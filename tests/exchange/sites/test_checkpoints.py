import argparse
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import numscope
from numscope.errors import InputError, StoreError
from numscope.exchange import importer
from numscope.exchange.entries import Skipped
from numscope.exchange.tensors import export_tensors
from numscope.schema.records import TensorRecord
from numscope.store.write.writer import RunWriter
from tests.pretrained import SMOLLM2
from tests.ranks import on_ranks
from tests.records import record_of, rows, writer_for


def bits(x):
    return x.dtype, x.shape, x.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def exported(store, tmp_path, query="select tensor_id from tensors"):
    export_tensors(store, store.sql(query), tmp_path / "out.safetensors")
    return {key: bits(x) for key, x in load_file(tmp_path / "out.safetensors").items()}


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2))


def test_smollm2_comes_back_bit_for_bit(tmp_path):
    from huggingface_hub import hf_hub_download

    original = Path(hf_hub_download(SMOLLM2, "model.safetensors"))
    result = importer.import_path(original.parent, tmp_path / "store", "run", recipes=["mxfp4"])
    store, target = numscope.open(tmp_path / "store"), tmp_path / "out.safetensors"
    export_tensors(store, store.sql("from tensors"), target)
    with safe_open(original, "pt") as before, safe_open(target, "pt") as after:
        keys = before.keys()
        assert after.keys() == keys
        assert result.imported == 272
        assert result.skipped == []
        assert all(bits(before.get_tensor(key)) == bits(after.get_tensor(key)) for key in keys)
        weight = before.get_tensor("model.layers.11.mlp.down_proj.weight")
    query = """select layer, component, e.underflows from tensors join format_errors e using
        (tensor_id) where name = 'model.layers.11.mlp.down_proj.weight' and gemm = 'fprop'"""
    assert rows(store, query) == [
        (11, "mlp", numscope.measure(weight, "mxfp4")["mxfp4"].underflows)
    ]
    roles = rows(store, "select role, len(shape), count(*) from tensors group by all order by 1")
    assert roles == [("param", 1, 61), ("weight", 2, 211)]


def test_a_sharded_gpt2_is_turned_to_output_by_input_and_back(source, imported, tmp_path):
    tiny_gpt2().save_pretrained(source, max_shard_size="3KB")
    shards = sorted(source.glob("*.safetensors"))
    wanted = {key: bits(x) for shard in shards for key, x in load_file(shard).items()}
    lost = shards[1].rename(tmp_path / "aside")
    result, store = imported("model.safetensors.index.json")
    assert [(s.file, s.reason) for s in result.skipped] == [(shards[1].name, "it is missing")]
    lost.rename(shards[1])
    again, _ = imported()
    assert again.already_there == result.imported
    assert again.imported == len(load_file(shards[1]))
    assert rows(store, "select distinct shape from tensors where name like '%c_fc.weight'") == [
        ([32, 8],)
    ]
    assert exported(store, tmp_path) == wanted
    query = "select count(distinct execution_order) from tensors"
    assert rows(store, query) == [(len(wanted),)]


@pytest.mark.quick
def test_every_dtype_comes_back(source, imported, tmp_path):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int8 uint8 bool"
    tensors = {name: torch.rand(3, 5).mul(9).to(getattr(torch, name)) for name in names.split()}
    tensors |= {
        "scalar": torch.tensor(float("nan")),
        "empty": torch.ones(0, 2),
        "é/=": torch.ones(1),
    }
    save_file(tensors, source / "a.safetensors")
    assert exported(imported()[1], tmp_path) == {key: bits(x) for key, x in tensors.items()}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_gives_its_model(source, imported, tmp_path, zipped):
    model = torch.nn.Linear(3, 2)
    content = {
        "model": dict(model.named_parameters()),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
        "args": argparse.Namespace(lr=1),
        "rng": np.random.RandomState(0).get_state(),
    }
    (source / "checkpoint-500").mkdir()
    torch.save(content, source / "checkpoint-500/a.pt", _use_new_zipfile_serialization=zipped)
    result, store = imported()
    assert rows(store, "select step, name, role from tensors order by 2") == [
        (500, "bias", "param"),
        (500, "weight", "weight"),
    ]
    assert [(s.failed, "'optimizer'" in s.reason) for s in result.skipped] == [(False, True)]
    assert exported(store, tmp_path)["weight"] == bits(model.weight.detach())


SAVE_ON_TWO_RANKS = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
mesh = init_device_mesh("cpu", (2,))
weight = distribute_tensor(torch.arange(15.0).view(3, 5).bfloat16(), mesh, [Shard(1)])
model = {"fc.weight": weight, "scale": torch.tensor(2)}
dcp.save({"model": model, "optim": {"m": weight}, "lr": 1.0}, checkpoint_id="source/step-7")
torch.distributed.destroy_process_group()
"""


def test_a_distributed_checkpoint_is_put_together_from_its_ranks(source, imported, tmp_path):
    (tmp_path / "save.py").write_text(SAVE_ON_TWO_RANKS)
    on_ranks("save.py", cwd=tmp_path)
    result, store = imported()
    assert exported(store, tmp_path) == {
        "model.fc.weight": bits(torch.arange(15.0).view(3, 5).bfloat16()),
        "model.scale": bits(torch.tensor(2)),
    }
    assert rows(store, "select step, role from tensors order by 2") == [(7, "param"), (7, "weight")]
    assert [(s.failed, "'optim'" in s.reason) for s in result.skipped] == [(False, True)]
    (source / "step-7/__1_0.distcp").unlink()
    assert imported()[0].skipped[0].reason == "its shard __1_0.distcp is missing"


def test_a_model_folder_counts_its_model_once(source, imported):
    save_file({"a.weight": torch.ones(2, 2)}, source / "model.safetensors")
    for name in ("pytorch_model.bin", "optimizer.pt", "._model.safetensors"):
        torch.save({"a.weight": torch.ones(2, 2)}, source / name)
    result, _ = imported()
    assert result.imported == 1
    assert [s.failed for s in result.skipped] == [False, False]


def test_a_gap_among_shards_is_named_without_an_index(source, imported):
    for number in (1, 3):
        save_file({f"{number}.bias": torch.ones(2)}, source / f"model-0{number}-of-03.safetensors")
    assert imported()[0].skipped == [Skipped("model-02-of-03.safetensors", "it is missing")]


def test_shards_that_count_from_zero_have_no_gap(source, imported):
    for number in range(3):
        save_file({f"{number}.bias": torch.ones(2)}, source / f"model-0{number}-of-02.safetensors")
    assert imported()[0].skipped == []


def test_what_a_folder_holds_beside_readable_files_is_named(source, imported, tmp_path):
    torch.save({"fc.bias": torch.ones(2)}, source / "best.pth.tar")
    (source / "model.onnx").write_text("x")
    (source / "small").mkdir()
    (source / "small/model.gguf").write_text("GGUF")
    (tmp_path / "elsewhere").mkdir()
    (source / "linked").symlink_to(tmp_path / "elsewhere")
    result, _ = imported()
    assert result.imported == 1
    assert {skipped.file: skipped.failed for skipped in result.skipped} == {
        "linked": False,
        "model.onnx": False,
        "small/model.gguf": True,
    }


def test_a_broken_config_is_not_taken_for_no_config(source, imported):
    save_file({"h.0.mlp.c_fc.weight": torch.ones(2, 8)}, source / "model.safetensors")
    (source / "config.json").write_text('{"model_type": "gpt2", ')
    result, _ = imported()
    assert result.imported == 0
    assert "config.json" in result.skipped[0].reason


def test_stacked_biases_and_norms_are_not_weights(source, imported):
    names = ["experts.down_proj_bias", "layers.qkv.layer_norm_weight", "router.weight"]
    save_file({name: torch.ones(2, 4) for name in names}, source / "model.safetensors")
    query = "select name from tensors where role = 'weight'"
    assert rows(imported()[1], query) == [("router.weight",)]


def test_megatrons_model_chunks_claim_no_layer(source, imported):
    chunk = {"decoder.layers.0.fc.weight": torch.ones(2, 2)}
    torch.save({"model0": chunk, "model1": dict(chunk)}, source / "model_optim_rng.pt")
    assert rows(imported()[1], "select layer from tensors") == [(None,), (None,)]


def test_a_ranks_pieces_are_not_taken_for_whole_tensors(source, imported):
    path = source / "shard-00001-model-00001-of-00001.safetensors"
    save_file({"fc.weight": torch.ones(2, 2)}, path, {"DCP_SHARDING_INFO": "{}"})
    result, _ = imported()
    assert result.imported == 0
    assert "consolidate_safetensors_files" in result.skipped[0].reason


def test_numpy_arrays_are_measured_as_operands(source, imported):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(source / "fortran.npy", np.asfortranarray(x))
    np.save(source / "big endian.NPY.npy", x.astype(">f4"))
    np.savez_compressed(source / "both.npz", x=x, text=np.array(["a"]))
    result, store = imported(recipes=["mxfp4"])
    found = rows(store, "select tensor_id, module, role from tensors order by 2")
    assert [row[1] for row in found] == ["big endian.NPY", "both/x", "fortran"]
    assert all(np.array_equal(store.tensor(row[0]), x) and row[2] == "custom" for row in found)
    assert rows(store, "select count(*) from format_errors") == [(6,)]
    assert [(s.file, s.reason[:6]) for s in result.skipped] == [("both.npz", "'text'")]


class Payload:
    def __init__(self, call, *arguments):
        self.reduced = call, arguments

    def __reduce__(self):
        return self.reduced


def test_no_file_runs_code_and_each_bad_one_is_named(source, imported, tmp_path):
    proof = tmp_path / "ran"
    payload = Payload(os.mkdir, str(proof))
    torch.save({"a": torch.ones(1), "b": payload}, source / "code.pt")
    torch.save(Payload(eval, f"open({str(proof)!r}, 'w')"), source / "eval.pt")
    torch.save(Payload(np.save, str(proof), 1), source / "numpy.pt")
    torch.save(torch.nn.Linear(1, 1), source / "module.pt")
    torch.save(torch.ones(1).expand(2**40), source / "bomb.pt")
    (source / "plain.pkl").write_bytes(pickle.dumps(payload))
    (source / "pickled.npy").write_bytes(pickle.dumps(payload))
    np.save(source / "objects.npy", np.array([payload]), allow_pickle=True)
    np.savez(source / "objects.npz", a=np.array([payload]))
    (source / "empty.pt").touch()
    (source / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (source / "cut.safetensors").write_bytes(b"\xff" * 50)
    (source / "x.index.json").write_text(json.dumps({"weight_map": {"a": "../out.safetensors"}}))
    os.mkfifo(source / "pipe.pt")
    (source / ".metadata").write_bytes(pickle.dumps(payload))
    bad = {path.name for path in source.iterdir()}
    (source / "__0_0.distcp").touch()
    torch.save(torch.ones(2), source / "good.pt")
    result, _ = imported()
    reasons = {skipped.file: skipped.reason for skipped in result.skipped if skipped.failed}
    assert reasons.keys() == bad
    assert result.imported == 1
    assert not list(tmp_path.glob("ran*"))
    assert "would run code" in reasons["code.pt"]
    assert "git lfs pull" in reasons["lfs.safetensors"]


def test_other_values_for_the_same_place_are_refused_not_added(source, imported):
    save_file({"a.weight": torch.ones(2, 2)}, source / "model.safetensors")
    imported()
    save_file({"a.weight": torch.zeros(2, 2)}, source / "model.safetensors")
    result, store = imported()
    assert result.imported == 0
    assert "--step" in result.skipped[0].reason
    imported(step=10)
    assert rows(store, "select step, max from merged_tensors order by 1") == [(0, 1), (10, 0)]


def test_an_import_that_was_cut_short_is_finished_without_duplicates(source, imported, monkeypatch):
    save_file({f"{i}.bias": torch.ones(2) for i in range(40)}, source / "model.safetensors")
    write, calls = RunWriter.write, iter(range(99))

    def fail_later(writer, records):
        if isinstance(records[0], TensorRecord) and next(calls) > 2:
            raise StoreError("No space left on device")
        write(writer, records)

    with monkeypatch.context() as patch:
        patch.setattr(importer, "FLUSH_TENSORS", 4)
        patch.setattr(RunWriter, "write", fail_later)
        with pytest.raises(StoreError):
            imported(jobs=3)
    result, store = imported(jobs=3)
    assert result.already_there == 12
    assert result.imported == 28
    assert rows(store, "select count(*), count(distinct name) from tensors") == [(40, 40)]


def test_captured_tensors_export_under_names_that_say_what_they_are(tmp_path):
    x = torch.arange(6.0).view(2, 3)
    records = [record_of(x + step, raw=step > 0, step=step) for step in range(3)]
    writer_for(tmp_path).write(records)
    store = numscope.open(tmp_path)
    [(tensor_id,)] = rows(store, "select tensor_id from tensors where step = 1")
    found = exported(store, tmp_path, "from tensors where step < 2")
    assert found == {f"m/input/step1/{tensor_id}": bits(x + 1)}
    for query, cause in [
        ("from tensors where step = 0", "raw=True"),
        ("from tensors where step = 9", "No tensor matches"),
        ("select step from tensors", "tensor_id"),
    ]:
        with pytest.raises(InputError, match=cause):
            exported(store, tmp_path, query)


def test_importing_into_a_captured_run_is_refused(tmp_path):
    writer_for(tmp_path / "store").write([record_of(torch.ones(2, 2))])
    torch.save({"m.weight": torch.ones(2, 2)}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="was captured"):
        importer.import_path(tmp_path / "model.pt", tmp_path / "store", "run")
