"""`attach` and its handle: the schedule, the filters, and what they refuse."""

import dataclasses
import math
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import numscope
from numscope import capture
from numscope.errors import InputError, StoreError
from tests.capture.loops import (
    captured,
    find,
    inputs,
    mlp,
    mlp_loss,
    steps_of,
    train_mlp,
    values_of,
)
from tests.kernels.engines import assert_same_bits, heavy_tailed
from tests.processes import warm_python
from tests.records import rows


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"every": None}, [0, 1, 2, 4, 8, 16, 32, 64, 100, 200]),
        ({"every": 100}, [0, 100, 200]),
        ({"every": 3, "stop_after": 2}, [0, 3]),
        ({"every": 100, "start_step": 50}, [100, 200]),
    ],
)
def test_the_schedule(settings, steps):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with captured(model, recipes=[], **settings) as sink:
        for _ in range(201):
            train_mlp(model, 1, optimizer=optimizer)
            sink.capture.log(one=1)
    assert steps_of(sink.tensors) == steps
    assert steps_of(sink.scalars) == [settings.get("start_step", 0) + i for i in range(201)]


@pytest.mark.quick
def test_filters_and_sections():
    model = mlp()
    sections = {"2": {"recipes": ["int4"], "roles": ["weight"], "raw": True, "steps": "1-"}}
    with captured(model, roles=["input"], recipes=["fp8"], layers=sections) as sink:
        train_mlp(model)
    assert [
        (r.site.step, r.site.module, r.site.role, r.errors[0].recipe, r.raw is not None)
        for r in sink.tensors
    ] == [
        (0, "0", "input", "fp8", False),
        (1, "0", "input", "fp8", False),
        (1, "2", "weight", "int4", True),
    ]
    with captured(model, exclude=["0"]) as sink:
        train_mlp(model)
    assert {record.site.module for record in sink.tensors} == {"2"}
    assert [(w.name, w.captured, w.reason) for w in sink.capture.coverage()] == [
        ("0.weight", False, "left out by include or exclude"),
        ("2.weight", True, ""),
    ]


def test_odd_tensors_give_right_rows(tmp_path):
    odd = {
        "mixed": torch.tensor([1, 2, math.nan, math.inf, -math.inf]),
        "nan": torch.full((3,), math.nan),
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(-3.0, dtype=torch.bfloat16),
        "strided": torch.arange(12.0).reshape(3, 4)[:, ::2],
    }
    with capture.attach(mlp(), tmp_path, raw=True) as cap:
        for name, tensor in odd.items():
            cap.record(name, tensor)
    store = numscope.open(tmp_path)
    query = (
        "select module, shape, numel, zeros, nans, infs, mean, amax from tensors order by tensor_id"
    )
    assert rows(store, query) == [
        ("mixed", [5], 5, 0, 1, 2, 1.5, 2),
        ("nan", [3], 3, 0, 3, 0, None, None),
        ("empty", [0, 4], 0, 0, 0, 0, None, None),
        ("scalar", [], 1, 0, 0, 0, -3, 3),
        ("strided", [3, 2], 6, 1, 0, 0, 5, 10),
    ]
    assert rows(store, "select count(*), min(role) from format_errors") == [(5 * 15, "custom")]
    for tensor_id, name in rows(store, "select tensor_id, module from tensors"):
        torch.testing.assert_close(
            store.tensor(tensor_id), odd[name], rtol=0, atol=0, equal_nan=True
        )


def test_a_logged_tensor_is_read_when_it_is_logged():
    loss = torch.tensor([2.0], requires_grad=True)
    with captured(mlp()) as sink:
        sink.capture.log(loss=loss, rate=1e-3, nan=math.nan)
        loss.data += 1
        for bad in (torch.ones(2), "3", None):
            with pytest.raises(InputError, match=r"log\(x=...\) must be"):
                sink.capture.log(x=bad)
    assert (
        str([(s.name, s.value) for s in sink.scalars])
        == "[('loss', 2.0), ('rate', 0.001), ('nan', nan)]"
    )


@pytest.mark.quick
def test_a_statistic_of_ones_own_appears_in_sql(tmp_path):
    model = mlp()
    with capture.attach(model, tmp_path, statistics={"median": torch.median}, roles=["weight"]):
        mlp_loss(model, 0)
    assert rows(
        numscope.open(tmp_path), "select module, name, value from statistics order by 1"
    ) == [(name, "median", model[int(name)].weight.median().item()) for name in "02"]


def test_raw_tensors_keep_to_their_steps_micro_batches_and_budget():
    model, sink = mlp(), capture.MemorySink()
    chosen = {"raw": ["0"], "raw_steps": "1-", "raw_micro_batches": [1], "raw_budget": 2 * 160}
    with capture.attach(model, sink, every=1, roles=["input"], **chosen):
        train_mlp(model, 5, 2)
    kept = [r.site for r in sink.tensors if r.raw is not None]
    assert [(s.step, s.micro_batch, s.module) for s in kept] == [(1, 1, "0"), (2, 1, "0")]
    assert [(event.kind, event.step) for event in sink.events] == [("raw_budget", 3)]


@pytest.mark.parametrize(
    "recipe", ["fp8", "hif8", "fp8_block", "mxfp8", "mxint8", "mxfp4", "nvfp4"]
)
def test_raw_tensors_can_be_quantized_before_they_leave(tmp_path, recipe):
    x = heavy_tailed(3 * 21, 301).reshape(3, 21, 301)
    with capture.attach(mlp(), tmp_path, raw=True, raw_recipe=recipe) as cap:
        cap.record("x", x)
    store = numscope.open(tmp_path)
    [(tensor_id, marked)] = rows(store, "select tensor_id, raw_recipe from tensors")
    assert marked == recipe
    assert_same_bits(store.tensor(tensor_id) + 0, numscope.quantize(x, recipe) + 0)
    stored = sum(path.stat().st_size for path in tmp_path.glob("runs/*/raw/*/c.0"))
    assert stored < x.numel() * (0.7 if "4" in recipe else 1.1)


def test_delayed_scaling_says_when_its_history_has_gaps():
    model = mlp()
    with captured(model, every=None, recipes=["te_delayed"], raw=True) as sink:
        train_mlp(model, 5)
    records = find(sink, "0", "input")
    errors = [record.errors[0] for record in records]
    assert [(e.recipe, e.operand_recipe) for e in errors] == [("te_delayed", "fp8_delayed")] * 4
    assert [error.exact for error in errors] == [True, True, True, False]
    assert errors[0].scale_max == 1
    assert errors[1].scale_max == pytest.approx(values_of(records[0]).abs().max().item() / 448)


def test_micro_batches_can_be_merged():
    model = mlp()
    with captured(model, merge_micro_batches=True, roles=["input", "weight"], include="0") as sink:
        train_mlp(model, 2, 3)
    assert [(r.site.step, r.site.micro_batch, r.summary.numel) for r in sink.tensors] == [
        (step, None, numel) for step in (0, 1) for numel in (3 * 40, 128)
    ]


def test_a_resume_that_repeats_steps_is_a_new_attempt(tmp_path):
    for start_step in (0, 3, 4):
        model = mlp()
        with capture.attach(model, tmp_path, "run", every=1, start_step=start_step):
            train_mlp(model, 3)
    store = numscope.open(tmp_path)
    query = "select attempt, list_sort(list(distinct step)) from tensors group by 1 order by 1"
    assert rows(store, query) == [(0, [0, 1, 2, 3, 4, 5]), (1, [4, 5, 6])]
    assert rows(store, "select run from runs") == [("run",)]


def test_a_list_of_chunks_has_global_layer_numbers():
    chunks = [
        nn.ModuleDict({"layers": nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))}) for _ in "ab"
    ]
    for first_layer, numbers in ((None, [0, 1, 2, 3]), ([2, 6], [2, 3, 6, 7])):
        with captured(chunks, roles=["input"], first_layer=first_layer) as sink:
            chunks[1]["layers"](chunks[0]["layers"](inputs(0)))
        assert [(r.site.module, r.site.layer) for r in sink.tensors] == [
            (f"layers.{number}", number) for number in numbers
        ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipes": ["mxfp-4"]}, "Unknown recipe 'mxfp-4'. Did you mean 'mxfp4'"),
        ({"include": ["0", "decoder.*"]}, "include pattern 'decoder.*' matches no module"),
        ({"exclude": ["x"]}, "exclude pattern 'x' matches no module"),
        ({"raw": ["x"]}, "raw pattern 'x' matches no module"),
        ({"exclude": ["*"]}, "leave no module"),
        ({"roles": ["weights"]}, "Did you mean 'weight'"),
        ({"evry": 1}, "Unknown key 'evry'. Did you mean 'every'"),
        ({"every": 0}, "greater than or equal to 1"),
        ({"every": 2.5}, "whole number"),
        ({"ranks": [1]}, "none of this job's 1 ranks"),
        ({"run": ""}, "run's name"),
        ({"raw": True, "raw_recipe": "mxfp6"}, "8- or 4-bit"),
        ({"raw_steps": [1]}, "need raw"),
        ({"raw": True, "raw_steps": "5-7"}, r"No step in raw_steps \(5-7\) is captured"),
        ({"exclude": [""]}, "matches only containers"),
        ({"sensitivity": "all"}, "true, false or both"),
        ({"statistics": {"x": 1}}, "names to functions"),
    ],
)
@pytest.mark.quick
def test_bad_settings_fail_at_attach_and_leave_nothing(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        capture.attach(mlp(), tmp_path / "store", **settings)
    assert not any(tmp_path.iterdir())
    assert not nn.modules.module._global_forward_hooks


def test_an_unwritable_store_fails_at_attach(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"Cannot write to the store .*file"):
        capture.attach(mlp(), tmp_path / "file" / "store")


def test_the_environment_can_turn_capture_off(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMSCOPE_DISABLE", "1")
    model = mlp()
    with capture.attach(model, tmp_path) as cap:
        train_mlp(model)
        cap.log(loss=1), cap.record("x", torch.ones(1)), cap.step(), cap.flush()
    assert (list(tmp_path.iterdir()), cap.coverage()) == ([], [])


@pytest.mark.quick
def test_verify_tells_whether_capture_changed_training():
    result = capture.verify(mlp(), train_mlp)
    assert result
    assert result.records == 2 * (12 + 8)
    spoilt = capture.verify(mlp, train_mlp, statistics={"noise": lambda x: torch.rand(())})
    assert (bool(spoilt), spoilt.differences) == (False, ("RNG of the CPU",))
    seeds = iter(range(99))
    with pytest.raises(InputError, match="not repeatable"):
        capture.verify(mlp(), lambda model: mlp_loss(model, next(seeds)).backward())


ONE_LINE = """
import sys, torch
from numscope import capture

class Data(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, index): return model(torch.ones(4)).detach()

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
capture.attach(model)
for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    model(batch).sum().backward()
    optimizer.step()
print(sorted({"dask", "duckdb", "fastapi", "plotly", "zarr"} & set(sys.modules)))
raise RuntimeError("the script fails")
"""


def test_one_line_is_enough_with_forked_loaders_and_a_crash(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", ONE_LINE], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stdout) == (1, "[]\n"), done.stderr
    query = "select step, count(*) from tensors group by 1 order by 1"
    assert rows(numscope.open(tmp_path / "numscope-data"), query) == [(0, 9), (1, 9), (2, 9)]


NO_PYDANTIC = """
import sys
sys.modules["pydantic"] = sys.modules["pydantic_core"] = None
import numscope
from numscope import capture
from tests.capture.loops import mlp, train_mlp

with numscope.simulate(model := mlp(), "mxfp8"), capture.attach(model, watch=True):
    train_mlp(model, steps=1)
"""


def test_attach_and_simulate_run_without_pydantic(tmp_path):
    warm_python("-c", NO_PYDANTIC, cwd=tmp_path)
    store = numscope.open(tmp_path / "numscope-data")
    assert rows(store, "select kind from events") == [("simulation",)]
    assert rows(store, "select count(*) from tensors") == [(20,)]


@pytest.mark.quick
def test_no_module_of_the_training_process_imports_pydantic_as_it_runs(monkeypatch):
    for name in ["pydantic", *(name for name in sys.modules if name.startswith("pydantic"))]:
        monkeypatch.setitem(sys.modules, name, None)
    model, sink = mlp(), capture.MemorySink()
    with numscope.simulate(model, "mxfp8"), capture.attach(model, sink, watch=True, strict=True):
        train_mlp(model, steps=1)
    assert len(sink.tensors) == 20


@pytest.mark.parametrize("merges", [False, True])
def test_a_sink_of_ones_own_gets_errors_as_a_tuple_of_records(merges):
    model, records = mlp(), []
    sink = types.SimpleNamespace(write=records.extend)
    with pytest.raises(InputError, match="a sink with `begin`, `write` and `end`"):
        capture.attach(model, sink)
    sink.begin = sink.end = lambda *_, **__: None
    expected = numscope.measure(model[0].weight, ["fp8"])["fp8"]
    settings = {"roles": ["weight"], "recipes": ["fp8"], "merge_micro_batches": merges}
    with capture.attach(model, sink, strict=True, **settings):
        train_mlp(model)
    first = next(record for record in records if hasattr(record, "errors"))
    assert first.errors == (expected,)
    assert dataclasses.asdict(first)["errors"] == (dataclasses.asdict(expected),)
