"""A job that shares a run's name never hides that run's steps, nor mixes its own with them."""

import copy
import math
import time

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import numscope
from numscope import capture
from numscope.cli.app import app
from numscope.errors import InputError
from numscope.store import processes
from numscope.store.maintenance import removal as maintenance
from numscope.store.write.writer import RunWriter
from tests.capture.loops import mlp, mlp_loss, train_mlp
from tests.ranks import on_ranks
from tests.records import rows

QUICK = {"every": 1, "recipes": [], "roles": ["input"]}


def steps_by_run(folder):
    query = """select run, attempt, list_sort(list(distinct step)) from tensors
        group by all order by all"""
    return rows(numscope.open(folder), query)


def leg(folder, steps, checkpoint=None, build=mlp, **settings):
    """Attaches first and loads the checkpoint then, as `numscope run` makes a script do."""
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    with capture.attach(model, folder, "job", **QUICK, **settings):
        if checkpoint:
            optimizer.load_state_dict(copy.deepcopy(checkpoint))
        train_mlp(model, steps, optimizer=optimizer)
    return optimizer.state_dict()


def test_steps_go_on_from_the_optimizers_count(tmp_path, caplog):
    at_three = leg(tmp_path, 3)
    leg(tmp_path, 2, at_three)
    assert "Run 'job' goes on from step 3" in caplog.text
    leg(tmp_path, 3, at_three)
    assert steps_by_run(tmp_path) == [("job", 0, [0, 1, 2, 3, 4]), ("job", 1, [3, 4, 5])]


def test_a_job_that_begins_afresh_is_a_new_run_and_resumes_as_that(tmp_path, caplog):
    leg(tmp_path, 4)
    at_two = leg(tmp_path, 2)
    assert "so this job is stored as a new run, 'job-2'" in caplog.text
    leg(tmp_path, 1, at_two)
    assert steps_by_run(tmp_path) == [("job", 0, [0, 1, 2, 3]), ("job-2", 0, [0, 1, 2])]


def test_a_run_of_the_users_own_is_never_taken_for_a_numbered_one(tmp_path):
    at_one = leg(tmp_path, 1)
    with capture.attach(model := mlp(), tmp_path, "job-2", **QUICK):
        train_mlp(model, 3)
    leg(tmp_path, 1, at_one)
    leg(tmp_path, 1)
    assert steps_by_run(tmp_path) == [
        ("job", 0, [0, 1]),
        ("job-2", 0, [0, 1, 2]),
        ("job-3", 0, [0]),
    ]


def test_steps_that_a_scaler_skipped_count_though_the_optimizer_forgets_them(tmp_path):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    with capture.attach(model, tmp_path, "job", **QUICK):
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(mlp_loss(model, step) * (math.inf if step in (0, 2) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert optimizer.state[model[0].weight]["step"] == 3
    leg(tmp_path, 1, optimizer.state_dict())
    assert steps_by_run(tmp_path) == [("job", 0, [0, 1, 2, 3, 4, 5])]


def test_optimizers_that_take_turns_resume_where_they_left_off(tmp_path):
    saved = None
    for _ in range(2):
        model = mlp()
        optimizers = [torch.optim.AdamW(layer.parameters()) for layer in model[::2]]
        for optimizer, state in zip(optimizers, saved or (), strict=False):
            optimizer.load_state_dict(state)
        with capture.attach(model, tmp_path, "job", **QUICK):
            for turn in (0, 0, 0, 1) * 3:
                train_mlp(model, 1, optimizer=optimizers[turn])
        saved = [optimizer.state_dict() for optimizer in optimizers]
    assert steps_by_run(tmp_path) == [("job", 0, list(range(24)))]


def test_a_count_that_began_before_the_run_is_allowed_for(tmp_path):
    pretrained = leg(tmp_path / "pretraining", 5)
    at_two = leg(tmp_path, 2, pretrained)
    leg(tmp_path, 1, at_two)
    leg(tmp_path, 1, pretrained)
    assert steps_by_run(tmp_path) == [("job", 0, [0, 1, 2]), ("job", 1, [0])]


def test_a_job_that_was_killed_before_it_stored_anything_is_resumed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("write", "end"):
            patch.setattr(RunWriter, name, lambda *_, **__: None)
        at_three = leg(tmp_path, 3)
    leg(tmp_path, 2, at_three)
    assert steps_by_run(tmp_path) == [("job", 0, [3, 4])]
    [lost] = processes.Processes(numscope.open(tmp_path).files, "job").unstored()
    assert lost.scheduled == (0, 1, 2)


def test_loading_a_distributed_checkpoint_is_no_step(tmp_path):
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    saved = None
    for _ in range(2):
        optimizer = torch.optim.AdamW((model := mlp()).parameters())
        with capture.attach(model, tmp_path, "job", **QUICK):
            if saved:
                set_optimizer_state_dict(model, optimizer, saved)
            train_mlp(model, 2, optimizer=optimizer)
        saved = get_optimizer_state_dict(model, optimizer)
    assert steps_by_run(tmp_path) == [("job", 0, [0, 1, 2, 3])]
    assert rows(numscope.open(tmp_path), "from events") == []


def test_a_job_that_ends_before_its_first_pass_leaves_no_run(tmp_path):
    at_two = leg(tmp_path, 2)
    leg(tmp_path, 0)
    leg(tmp_path, 1, at_two)
    assert rows(numscope.open(tmp_path), "select run from runs") == [("job",)]


def test_another_model_is_another_run(tmp_path, caplog):
    leg(tmp_path, 2)
    leg(tmp_path, 1, build=lambda: nn.Sequential(nn.Linear(8, 3)), start_step=1)
    assert "is of another model" in caplog.text
    assert steps_by_run(tmp_path) == [("job", 0, [0, 1]), ("job-2", 0, [1])]


def test_two_live_jobs_are_two_runs(tmp_path, caplog):
    first, second = mlp(), mlp()
    with (
        capture.attach(first, tmp_path, "job", **QUICK) as one,
        capture.attach(second, tmp_path, "job", start_step=0, **QUICK) as other,
    ):
        train_mlp(first, 1), train_mlp(second, 2)
    assert (one.run, other.run) == ("job", "job-2")
    assert "is being written by another job" in caplog.text
    assert steps_by_run(tmp_path) == [("job", 0, [0]), ("job-2", 0, [0, 1])]


def test_ranks_that_cannot_hear_from_each_other_still_share_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for _ in range(2):
        for rank in "01":
            monkeypatch.setenv("RANK", rank)
            leg(tmp_path, 1)
    query = (
        "select run, attempt, list_sort(list(distinct rank)) from tensors group by all order by 1"
    )
    assert rows(numscope.open(tmp_path), query) == [("job", 0, [0, 1]), ("job-2", 0, [0, 1])]


def test_a_live_run_cannot_be_deleted(tmp_path):
    with capture.attach(model := mlp(), tmp_path, "job", **QUICK) as cap:
        train_mlp(model, 1), cap.flush()
        result = CliRunner().invoke(app, ["runs", "delete", "job", "--store", str(tmp_path)])
        assert "still being written" in str(result.exception or result.output)
        train_mlp(model, 1)
    assert steps_by_run(tmp_path) == [("job", 0, [0, 1])]
    assert maintenance.delete_run(numscope.open(tmp_path), "job") > 0


def test_a_job_on_another_machine_is_live_while_its_heartbeat_is_fresh(tmp_path, monkeypatch):
    with capture.attach(model := mlp(), tmp_path, "job", **QUICK):
        train_mlp(model, 1)
        monkeypatch.setattr(processes, "host_digest", lambda: "another")
        store = numscope.open(tmp_path)
        with pytest.raises(InputError, match="still being written"):
            maintenance.delete_run(store, "job")
        later = time.time() + processes.SILENT_SECONDS + 1
        with monkeypatch.context() as patch:
            patch.setattr(processes.time, "time", lambda: later)
            assert processes.Processes(store.files, "job").running() == []


SCRIPT = """
import os, sys, torch
from pathlib import Path

if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 4)
optimizer = getattr(torch.optim, sys.argv[1])(model.parameters())
saved = Path(f"optimizer{os.environ.get('RANK')}.pt")
if saved.exists():
    optimizer.load_state_dict(torch.load(saved))
for _ in range(2):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
torch.save(optimizer.state_dict(), saved)
if "RANK" in os.environ:
    torch.distributed.barrier()
"""
COMMAND = "from numscope.cli import main; main()"


def numscope_run(folder, *arguments, ranks=1):
    (folder / "train.py").write_text(SCRIPT)
    (folder / "command.py").write_text(COMMAND)
    options = "--run", "job", "--every", 1, "--recipes", "fp8", "--store", folder / "store"
    return on_ranks(folder / "command.py", "run", *options, *arguments, cwd=folder, ranks=ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_numscope_run_resumes_from_the_scripts_own_checkpoint(tmp_path, ranks):
    for _ in range(2):
        printed = numscope_run(tmp_path, "train.py", "AdamW", ranks=ranks)
    assert printed.count("goes on from step 2") == 1
    assert steps_by_run(tmp_path / "store") == [("job", 0, [0, 1, 2, 3])]
    query = "select count(distinct (rank, step)) from tensors"
    assert rows(numscope.open(tmp_path / "store"), query) == [(4 * ranks,)]


def test_numscope_run_without_a_count_needs_a_start_step(tmp_path):
    numscope_run(tmp_path, "train.py", "SGD")
    numscope_run(tmp_path, "--start-step", 2, "train.py", "SGD")
    printed = numscope_run(tmp_path, "train.py", "SGD")
    assert "--start-step" in printed
    assert "capturing Linear as job-2" in printed
    assert steps_by_run(tmp_path / "store") == [("job", 0, [0, 1, 2, 3]), ("job-2", 0, [0, 1])]
