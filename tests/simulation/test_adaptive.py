"""The controller, on losses that the test makes up and on a run that really diverges."""

import copy
import fractions
import itertools
import math
import random
import runpy
import signal
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import numscope
from numscope.errors import InputError, NumscopeError, StoreError
from numscope.simulation.adaptive import snapshot_storage
from tests.capture.loops import inputs
from tests.processes import ROOT, warm_python
from tests.ranks import SERVER
from tests.records import rows
from tests.simulation.runs import Run, assert_same_state, small


def follow(run, losses, **options):
    """Trains for real, but tells the controller these losses. Gives each step and its recipe."""
    control, seen = run.control(**options), []
    for loss in losses:
        run.step()
        seen.append((control.step, run.simulation.coverage()[0].fprop))
        control.update(loss)
    return seen, [(event.kind, event.step, event.next_step) for event in control.events]


@pytest.fixture
def run():
    with Run() as made:
        yield made


@pytest.mark.parametrize("fallback", ["bf16", "fp16"])
def test_it_rolls_back_falls_back_and_returns(run, fallback):
    run.replan("mxfp4")
    seen, events = follow(run, [1, 1, 1, 1, math.nan, *6 * [1]], hold=2, fallback=fallback)
    assert events == [("precision_fallback", 4, 3), ("precision_return", 6, 7)]
    assert [step for step, _ in seen] == [0, 1, 2, 3, 4, 3, 4, 5, 6, 7, 8]
    assert [recipe for _, recipe in seen] == 5 * ["mxfp4"] + 4 * [fallback] + 2 * ["mxfp4"]


FALL = "precision_fallback"


@pytest.mark.parametrize(
    ("losses", "options", "events"),
    [
        # One batch that is 40% harder moves the mean of five by 8%.
        ([*6 * [1], 1.4, *6 * [1]], {}, []),
        ([*6 * [1], 1.6], {}, [(FALL, 6, 5)]),
        ([*6 * [1], 1.2, 1.2, 1.2], {}, [(FALL, 8, 5)]),
        ([*6 * [1], 1.2], {"window": 1}, [(FALL, 6, 5)]),
        ([*6 * [1], 1.6], {"threshold": 0.2}, []),
        ([*6 * [-1], -0.4], {}, [(FALL, 6, 5)]),
        # 1% a step: the mean is 5% up after step 11, and 10% up on step 17.
        ([*5 * [1], *(1.001 + 0.01 * i for i in range(13))], {}, [(FALL, 17, 11)]),
        ([math.inf], {}, [(FALL, 0, 0)]),
        ([*7 * [1], math.nan], {"snapshot_every": 3}, [(FALL, 7, 6)]),
        ([*6 * [1], math.nan], {"snapshot_every": 3}, [(FALL, 6, 3)]),
        ([1, 1.9, 2.1], {"level": 2, "window": 1}, [(FALL, 2, 1)]),
    ],
)
def test_when_it_falls_back_and_how_far(run, losses, options, events):
    assert follow(run, losses, **options)[1] == events


def test_it_returns_only_well_below_the_limit(run):
    _, events = follow(run, [1, 3, 1, 2.5, 1.9, 1.7, 1.5], level=2, window=1, hold=1)
    assert events == [(FALL, 1, 0), ("precision_return", 4, 5)]


@pytest.mark.parametrize("snapshot_every", [1, 100])
def test_an_early_relapse_goes_back_to_the_return(run, snapshot_every):
    _, events = follow(run, [math.nan, *7 * [1], math.nan], hold=3, snapshot_every=snapshot_every)
    assert events == [(FALL, 0, 0), ("precision_return", 3, 4), (FALL, 7, 4)]


def test_each_relapse_doubles_the_stay(run):
    control = run.control(hold=2)
    while len(control.events) < 8:
        run.step()
        control.update(1.0 if run.simulation.coverage()[0].fprop == "bf16" else math.nan)
    failures, returns = control.events[::2], control.events[1::2]
    assert [b.step - a.step for a, b in zip(failures, returns, strict=True)] == [2, 4, 8, 16]


def test_a_nan_that_the_fallback_has_too_tries_older_snapshots_and_then_stops(run):
    control = run.control()
    with pytest.raises(NumscopeError, match="has been nan for 5 steps in bf16 too"):  # noqa: PT012
        for loss in [1, 1, 1, 1, *20 * [math.nan]]:
            run.step()
            control.update(loss)
    assert [(e.kind, e.next_step) for e in control.events] == [(FALL, 3), ("rollback", 2)]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([1, 1, 1.05, 1.3, 9]), min_size=12, max_size=12), st.data())
def test_whatever_the_losses_the_run_ends(losses, data):
    options = {key: data.draw(st.integers(1, 3)) for key in ("window", "hold", "snapshot_every")}
    with Run() as run:
        control = run.control(worst=data.draw(st.sampled_from([None, 1])), **options)
        for count in itertools.count():
            run.step()
            if control.update(losses[control.step]) == len(losses):
                break
            assert count < 400
    assert all(event.next_step <= event.step for event in control.events if event.kind == FALL)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("last_good", [0, 3])
def test_after_a_rollback_the_state_equals_the_snapshot_bit_for_bit(
    run, on_disk, last_good, tmp_path
):
    control = run.control(folder=tmp_path if on_disk else None)
    for _ in range(last_good):
        run.step()
        control.update(1.0)
    expected = run.state()
    for loss in (1.0, math.nan):
        run.step()
        if math.isnan(loss):
            with pytest.raises(AssertionError):
                assert_same_state(run.state(), expected)
        step = control.update(loss)
    assert step == last_good
    assert_same_state(run.state(), expected)


def test_an_optimizers_wider_state_is_not_cast_to_its_parameters():
    model = small().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    master = optimizer.state[model[0].weight]["master"] = torch.rand(16, 8)
    with numscope.simulate(model, "mxfp4") as simulation:
        simulation.adaptive(optimizer).update(math.nan)
    restored = optimizer.state[model[0].weight]["master"]
    assert (restored is master, restored.dtype) == (False, torch.float32)
    assert torch.equal(restored, master)


def test_a_controller_that_never_acts_changes_no_bit():
    states = []
    for controlled in (False, True):
        with Run() as run:
            control = run.control(worst=1) if controlled else None
            for _ in range(4):
                run.step()
                assert control is None or control.update(1.0)
            states.append(run.state())
    assert_same_state(*states)


def test_it_can_raise_only_the_layers_with_the_worst_errors():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    layers = {"1": "mxfp6", "3": "mxfp4", "4": "mxfp6_e3m2"}
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with numscope.simulate(model, "mxint8", layers=layers) as simulation:
        control, seen = simulation.adaptive(optimizer, worst=1), []
        for loss in (1, 1, math.nan, math.nan, math.nan, math.nan, 1):
            model(inputs(0)).square().sum().backward()
            seen.append([r.module for r in simulation.coverage() if r.fprop == "bf16"])
            control.update(loss)
    assert seen[:5] == [[], [], [], ["3"], ["3", "4"]]
    assert (len(seen[5]), "1" in seen[5], len(seen[6])) == (4, True, 5)
    assert [event.layers for event in control.events][::3] == [("3",), None]


def test_each_switch_is_an_event_and_repeated_steps_are_a_new_attempt(run, tmp_path):
    with numscope.capture.attach(run.model, tmp_path, every=1, recipes=[], strict=True) as cap:
        control = run.control(hold=1)
        for loss in (1, 1, math.inf, 1, 1, 1, 1):
            run.step()
            cap.log(loss=loss)
            control.update(loss)
    store, repeated = (
        numscope.open(tmp_path),
        [(0, 0), (0, 1), (0, 2), *((1, s) for s in range(1, 5))],
    )
    assert (
        rows(store, "select attempt, step from scalars where name = 'loss' order by all")
        == repeated
    )
    query = "select attempt, step from tensors where module = '0' and role = 'grad_weight'"
    assert sorted(rows(store, query)) == repeated
    found = rows(
        store,
        "select attempt, step, kind from events where kind similar to 'sim.*|prec.*' order by time",
    )
    assert found == [(0, 0, "simulation"), (0, 2, FALL), (1, 3, "precision_return")]


def test_training_goes_on_while_a_snapshot_is_written(run, tmp_path, monkeypatch):
    control, may_finish = run.control(folder=tmp_path), threading.Event()
    put = snapshot_storage.SnapshotFolder.__setitem__
    monkeypatch.setattr(
        snapshot_storage.SnapshotFolder, "__setitem__", lambda *a: may_finish.wait(20) and put(*a)
    )
    for _ in range(2):
        run.step()
        control.update(1.0)
    run.step()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000000000.rank-0.pt"]
    may_finish.set()
    control.update(1.0)
    control.close()
    assert sorted(path.name[:14] for path in tmp_path.iterdir()) == [
        "step-000000001",
        "step-000000002",
    ]


@pytest.mark.parametrize("change", ["optimizer", "by hand"])
def test_a_snapshot_that_is_still_being_copied_is_never_torn(run, change):
    control, go = run.control(), threading.Event()
    run.step()
    for _ in range(2):
        control._snapshots._threads.submit(go.wait, 20)
    control.update(1.0)
    expected = run.state()
    if change == "by hand":
        with torch.no_grad():
            run.model[0].weight.mul_(2)
        go.set()
        with pytest.raises(InputError, match="changed in place"):
            run.step()
        control.update(1.0), control.wait()
        with torch.no_grad():
            run.model[0].weight.mul_(2)
        run.step()
        return
    threading.Timer(0.2, go.set).start()
    for loss in (1.0, math.nan):
        run.step()
        control.update(loss)
    assert_same_state(run.state(), expected)


KILLED = """
import io, os, signal, torch
from tests.simulation.runs import Run

save = torch.save

def dying(tree, file):
    if tree["others"][0]["step"] < 4:
        return save(tree, file)
    save(tree, whole := io.BytesIO())
    file.write(whole.getvalue()[: whole.tell() // 2])
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

torch.save = dying
run = Run()
control = run.control(folder=".", keep=1)
for _ in range(9):
    run.step()
    control.update(1.0)
"""


def test_a_kill_during_a_snapshot_leaves_the_previous_one_loadable(tmp_path):
    warm_python("-c", KILLED, cwd=tmp_path, status=-signal.SIGKILL, server=SERVER)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "step-000000003.rank-0.pt",
        "unfinished.rank-0",
    ]
    with Run() as whole:
        for _ in range(6):
            whole.step()
        expected = whole.state()
    with Run() as resumed:
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        control = resumed.control(folder=tmp_path, resume=True)
        assert control.step == 3
        while control.step < 6:
            resumed.step()
            control.update(1.0)
        assert_same_state(resumed.state(), expected)


@pytest.mark.quick
def test_a_resumed_run_is_still_in_the_fallback(tmp_path):
    with Run() as run:
        follow(run, [1, math.nan, 1, 1, 1], folder=tmp_path, hold=3)
    with Run() as run:
        seen, events = follow(run, [1, 1, 1], folder=tmp_path, hold=3, resume=True)
    assert (seen[0], events) == ((2, "bf16"), [("precision_return", 4, 5)])


def test_a_folder_is_never_taken_over_or_loaded_into_another_model(run, tmp_path):
    run.control(folder=tmp_path).close()
    with pytest.raises(InputError, match="Pass resume=True"):
        run.control(folder=tmp_path)
    with pytest.raises(InputError, match="other optimizers, schedulers or `also`"):
        run.simulation.adaptive(run.optimizer, folder=tmp_path, resume=True)
    other = copy.deepcopy(run.model).double()
    with numscope.simulate(other, "fp8") as simulation:
        optimizer = torch.optim.SGD(other.parameters())
        with pytest.raises(InputError, match=r"another model: its 0\.weight"):
            simulation.adaptive(optimizer, folder=tmp_path, resume=True)
    (tmp_path / "step-000000000.rank-0.pt").write_bytes(b"damaged")
    with pytest.raises(StoreError, match=r"Cannot load .*step-000000000"):
        run.control(folder=tmp_path, resume=True)


def test_a_write_that_fails_stops_the_loop(run, tmp_path):
    control = run.control(folder=tmp_path)
    (tmp_path / "step-000000001.rank-0.pt" / "in the way").mkdir(parents=True)
    control.update(1.0), control.update(1.0)
    with pytest.raises(StoreError, match="Cannot write a snapshot"):
        control.update(1.0)


class HoldsCode:
    def state_dict(self):
        # Not a path: importing Megatron tells torch that those are safe to load.
        return {"share": fractions.Fraction(1, 3)}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windw": 3}, "Did you mean 'window'"),
        ({"window": 0}, "Bad window"),
        ({"threshold": math.nan}, "Bad threshold"),
        ({"fallback": "fp8"}, "'bf16' or 'fp16'"),
        ({"level": 2, "threshold": 0.2}, "only one of them"),
        ({"resume": True}, "needs the folder"),
        ({"folder": "s3://bucket/x"}, "a path on a disk"),
        ({"also": [3]}, "no state_dict"),
        ({"also": HoldsCode(), "folder": "."}, "not fractions"),
        ({"group": 0}, "process group"),
    ],
)
def test_bad_options_are_refused_at_once(run, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        run.simulation.adaptive(run.optimizer, **options)
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_diverges_finishes_under_the_controller():
    train = runpy.run_path(str(ROOT / "examples/adaptive_precision.py"))["train"]
    plain, diverged, saved = train("none"), train("e4m3"), train("e4m3", adaptive=True)
    assert not diverged < 2 * plain
    assert saved == pytest.approx(plain, rel=0.05)
