"""Dumps as the Megatron fork, upstream Megatron and TransformerEngine write them."""

import itertools
import sys
import types

import pytest
import torch

from tests.records import rows


class Saver:
    """The fork's, in its newest, older or oldest layout."""

    def __init__(self, folder, layout="newest", start=1):
        self.folder, self.layout, self.counter = folder, layout, itertools.count(start)

    def __call__(self, tensor, name, kind="linear", operation="forward", layer=1, **about):
        about = {"phase": "pre", "component": kind, "quant_type": "bf16", "rank": 0} | about
        middle = f"{kind}_L{layer}_{operation}"
        if self.layout != "oldest":
            middle += f"_{about['phase']}_{about['component']}"
        middle += f"_{about['quant_type']}"
        if self.layout == "newest":
            middle = f"iter{about.setdefault('iteration', 0):03}_{middle}_rank00_group000"
        else:
            dropped = ["rank", "phase", "component"] if self.layout == "oldest" else ["rank"]
            about = {key: value for key, value in about.items() if key not in dropped}
        about |= {"layer_type": kind, "operation": operation, "tensor_name": name}
        path = self.folder / f"20250923_100142_{next(self.counter):04}_{middle}_{name}.pt"
        content = {"tensor": tensor, "tensor_info": {}, "metadata": about | {"layer_idx": layer}}
        zipped = self.layout != "newest"
        torch.save(content, path, _use_new_zipfile_serialization=zipped)
        return path


def random(*shape):
    return torch.randn(shape).bfloat16()


def tensors_by(store, columns):
    found = rows(store, f"select tensor_id, {columns} from tensors")
    assert len({row[1:] for row in found}) == len(found)
    return {row[1:]: store.tensor(row[0]) for row in found}


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)


def save_iteration(save):
    """Two micro-batches through one layer. Gives the tensors as our tables should hold them."""
    wanted = {}
    names = ["self_attention.linear_qkv", "self_attention.linear_proj"]
    weights = {name: random(6, 4) for name in [*names, "mlp.linear_fc1", "mlp.linear_fc2"]}
    for batch in range(2):
        inputs = {name: random(3, 4) for name in weights}
        for name, w in weights.items():
            x = inputs[name]
            for label, tensor in [("input_A", x), ("input_B", w.t()), ("output", x @ w.t())]:
                save(tensor, label, layer=3, iteration=7, rank=1)
            for role, tensor in [("input", x), ("weight", w), ("output", x @ w.t())]:
                wanted[batch, f"decoder.layers.2.{name}", role] = tensor
        for name, w in reversed(weights.items()):
            x, dy = inputs[name], random(3, 6)
            saved = {
                "input": dy,
                "weight": w,
                "input_A": dy.t(),
                "input_B": x,
                "output": dy.t() @ x,
            }
            for label, tensor in saved.items():
                save(tensor, label, operation="backward", layer=3, iteration=7, rank=1)
            for role, tensor in [("grad_output", dy), ("grad_weight", dy.t() @ x)]:
                wanted[batch, f"decoder.layers.2.{name}", role] = tensor
    return wanted


def test_the_newest_layout_gets_our_modules_roles_and_orientation(source, imported):
    # The counter outgrows its four digits on the way.
    wanted = save_iteration(Saver(source, start=9990))
    result, store = imported()
    assert_same(tensors_by(store, "micro_batch, module, role"), wanted)
    assert rows(store, "select distinct step, rank, layer from tensors") == [(7, 1, 2)]
    assert [skipped.failed for skipped in result.skipped] == [False] * 24
    assert rows(store, "select distinct numel from merged_tensors where role = 'weight'") == [(24,)]


def test_a_bad_file_shifts_no_other_and_imports_once_it_is_restored(source, imported):
    wanted = save_iteration(Saver(source))
    path = sorted(source.iterdir())[4]
    whole = path.read_bytes()
    path.write_bytes(whole[:200])
    result, store = imported()
    assert [skipped.file for skipped in result.skipped if skipped.failed] == [path.name]
    path.write_bytes(whole)
    imported()
    assert_same(tensors_by(store, "micro_batch, module, role"), wanted)


@pytest.mark.parametrize("layout", ["older", "oldest"])
def test_older_layouts_keep_a_layer_zero_and_call_the_inputs_gradient_output(
    source, imported, layout
):
    save = Saver(source, layout)
    key, x, w, dy, dx = random(1, 2, 3, 4), random(3, 4), random(6, 4), random(3, 6), random(3, 4)
    save(key, "key", "attention", layer=0, component="FA")
    save(x, "input")
    save(w, "weight")
    save(dy, "input", operation="backward")
    save(dx, "output", operation="backward", phase="post")
    wanted = {"input": x, "weight": w, "grad_output": dy, "grad_input": dx}
    wanted = {(1, role): tensor for role, tensor in wanted.items()} | {(0, "key"): key}
    assert_same(tensors_by(imported()[1], "layer, role"), wanted)


@pytest.mark.parametrize("mx", [False, True])
def test_attentions_two_products_are_told_apart(source, imported, mx):
    q, k, v, p = random(2, 3, 4), random(2, 5, 4), random(2, 5, 4), random(2, 3, 5)
    scores, out, ds, dk = random(2, 3, 5), random(2, 3, 4), random(2, 3, 5), random(2, 5, 4)
    saver = Saver(source)

    def save(tensors, **about):
        for name, tensor in tensors.items():
            saver(tensor, name, "attention", **about)

    if mx:
        inner = {"attention_probs": q, "value": k.mT, "input_A_quantized": q.round()}
        save(inner, quant_type="mxfp_fp8_e4m3")
    save({"matmul_input_buffer": scores, "query": q, "key": k.mT, "output": scores})
    save({"attention_probs": p, "value": v, "output": out}, component="FA")
    backward = {"grad_output": ds, "grad_matmul_input_buffer": ds, "grad_query": -q}
    save(backward | {"grad_key": dk.mT}, operation="backward")
    wanted = {"query": q, "key": k, "scores": scores, "probs": p, "value": v, "output": out}
    wanted |= {"grad_scores": ds, "grad_query": -q, "grad_key": dk}
    assert_same(tensors_by(imported()[1], "role"), {(role,): x for role, x in wanted.items()})


def test_upstream_megatrons_dumps_get_their_step_rank_and_role(source, imported):
    fc, norm = "decoder.layers.1.mlp.linear_fc1", "decoder.final_layernorm"
    shared = random(4)
    for rank in range(2):
        dumps = {
            "activations": {f"{fc}/input0": random(3, 4), f"{fc}/flag": None},
            "dgrads": {f"{fc}/output0": random(3, 6), f"{fc}/input0": random(3, 4)},
            "wgrads": {f"{fc}.weight": random(6, 4), f"{norm}.weight": shared},
        }
        for label, tensors in dumps.items():
            (folder := source / label / "iter_0000005").mkdir(parents=True, exist_ok=True)
            torch.save({"model_chunk0": tensors}, folder / f"mp_rank_{rank:02}.pth")
    _, store = imported()
    assert rows(store, "select distinct step, rank from tensors order by 2") == [(4, 0), (4, 1)]
    assert rows(store, "select module, layer, role, numel from merged_tensors order by role") == [
        (fc, 1, "grad_input", 24),
        (fc, 1, "grad_output", 36),
        (fc, 1, "grad_weight", 48),
        (fc, 1, "input", 24),
        (norm, None, "param_grad", 4),
    ]


def test_pipeline_stages_that_reuse_a_name_do_not_merge(source, imported):
    (folder := source / "wgrads/iter_0000001").mkdir(parents=True)
    for stage in range(2):
        content = {"model_chunk0": {"decoder.layers.0.fc.weight": random(2, 2)}}
        torch.save(content, folder / f"mp_rank_00_{stage:03}.pth")
    assert rows(imported()[1], "select layer, numel from merged_tensors") == [(None, 4)] * 2


class Float8Tensor:
    """Pickled as TransformerEngine's is: through a method of its class."""

    @classmethod
    def _make(cls, data):
        raise AssertionError("It must not be called")

    def __reduce_ex__(self, protocol):
        return Float8Tensor._make, (torch.zeros(2, dtype=torch.uint8),)


def test_transformer_engines_plain_tensors_import_without_it(source, imported, monkeypatch):
    (folder := source / "tensor_dumps/rank_3").mkdir(parents=True)
    x = random(3, 4)
    with monkeypatch.context() as patch:
        module = types.ModuleType("transformer_engine")
        module.Float8Tensor = Float8Tensor
        patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(Float8Tensor, "__module__", module.__name__)
        both = {"high_precision": x, "quantized": Float8Tensor()}
        torch.save(both, folder / "decoder_layers_2_mlp_fc1_gradient_iter_000100.pt")
        torch.save({"quantized": Float8Tensor()}, folder / "fc1_weight_iter_000100.pt")
    result, store = imported()
    found = tensors_by(store, "step, rank, module, layer, component, role")
    assert_same(found, {(100, 3, "decoder_layers_2_mlp_fc1", 2, "mlp", "grad_output"): x})
    [skipped] = result.skipped
    assert "high_precision_tensor: True" in skipped.reason


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoints_quantized_parameter_is_refused_by_name(
    source, imported, monkeypatch, zipped
):
    with monkeypatch.context() as patch:
        module = types.ModuleType("transformer_engine")
        module.Float8Tensor = Float8Tensor
        patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(Float8Tensor, "__module__", module.__name__)
        model = {"fc.weight": Float8Tensor(), "fc.bias": random(2)}
        torch.save({"model": model}, source / "a.pt", _use_new_zipfile_serialization=zipped)
    result, _ = imported()
    [skipped] = result.skipped
    assert skipped.failed
    assert skipped.reason.startswith("'fc.weight': loading transformer_engine.Float8Tensor")
