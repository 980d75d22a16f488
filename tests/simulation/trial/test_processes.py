"""Trials on several ranks, and trials that are interrupted or killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from numscope.errors import InputError
from numscope.simulation.trial import launcher, runner
from tests.processes import free_port, python, started, wait_until
from tests.simulation.trial.scripts import (
    contents,
    log_of,
    printed_losses,
    trial_in,
    write_script,
)

DDP = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
"""
EACH_STEP = """
print("loss", loss.item())
print("weights", model.module[0].weight.sum().item())
if not rank:
    torch.save(model.state_dict(), "last.pt")
    torch.save(model.state_dict(), f"step-{step}.pt")
"""


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    write_script(folder := tmp_path_factory.mktemp("ranks"), DDP, after=EACH_STEP)
    return trial_in(folder, nproc_per_node=2)


def test_the_loss_is_the_mean_over_the_ranks(on_two_ranks):
    first, second = (printed_losses(on_two_ranks, rank) for rank in (0, 1))
    assert first != second
    assert on_two_ranks.baseline_losses[:3] == pytest.approx(np.mean([first, second], 0))


def test_replicas_stay_equal_in_a_noise_run(on_two_ranks):
    def weights(run, rank):
        return [x for x in log_of(on_two_ranks, run, rank).splitlines() if "weights" in x]

    assert weights("noise-1", 0) == weights("noise-1", 1) != weights("baseline", 0)


@pytest.mark.thorough
def test_ranks_may_meet_in_a_file(tmp_path):
    meeting = f'"gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2'
    write_script(tmp_path, DDP.replace('"gloo"', meeting))
    assert trial_in(tmp_path, nproc_per_node=2).recipes[0].loss_gap == 0
    assert list(contents(tmp_path)) == ["train.py"]


def test_a_rank_that_dies_does_not_hang_the_rest(tmp_path):
    write_script(tmp_path, DDP, after="os.kill(os.getpid(), 9) if rank else time.sleep(500)")
    [failure] = trial_in(tmp_path, nproc_per_node=2).failures
    assert failure.log.endswith("rank-1.log")


def test_a_rank_that_leaves_quietly_does_not_hang_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "STRAGGLER_SECONDS", 0.5)
    write_script(tmp_path, DDP, after="sys.exit() if rank else time.sleep(500)")
    assert "already ended" in trial_in(tmp_path, nproc_per_node=2).failures[0].error


@pytest.mark.thorough
def test_beside_a_gpu_each_worker_is_a_fresh_interpreter(on_two_ranks, tmp_path, monkeypatch):
    pretence = "import torch; torch.accelerator.is_available = lambda: True; "
    monkeypatch.setattr(launcher, "_BOOT", pretence + launcher._BOOT)
    monkeypatch.chdir(tmp_path)
    write_script(
        tmp_path, f"assert 'trial.worker' in sys.orig_argv[-2]{DDP}", after="step < 1 or 1 / 0"
    )
    result = runner.trial("train.py", "none", nproc_per_node=2)
    assert "ZeroDivisionError" in result.failures[0].error
    assert result.baseline_losses[0] == pytest.approx(on_two_ranks.baseline_losses[0], rel=0.1)


# A rounded run starts a child, writes files, and waits for as long as there is a file `hold`.
HOLDING = """
if step == 1:
    torch.save(model.state_dict(), "last.pt")
    torch.save(model.state_dict(), "new.pt")
    if not torch.equal(model[0](torch.eye(32)), model[0].weight.T + model[0].bias):
        if not os.system("test -e ../hold"):
            import subprocess
            print("holding", os.getpid(), subprocess.Popen(["sleep", "500"]).pid)
            time.sleep(500)
"""


def prepare_to_hold(tmp_path, setup=""):
    (work := tmp_path / "work").mkdir()
    write_script(work, setup, after=HOLDING.replace("model[0]", "first"))
    script = (work / "train.py").read_text().replace("teacher =", "first = model[0]\nteacher =")
    (work / "train.py").write_text(script)
    (work / "last.pt").write_text("old")
    (tmp_path / "hold").touch()
    return work, contents(work)


def holders(work):
    # A search of every subfolder would meet those that a run is deleting.
    logs = work.glob("numscope-trial/*/*/rank-*.log")
    lines = (x for log in logs for x in log.read_text().splitlines())
    return [int(pid) for line in lines if line.startswith("holding") for pid in line.split()[1:]]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


COMMAND = ["numscope", "trial", "--recipes=none,fp8", "--steps=4", "--noise-runs=2", "--json"]


def start(work, *torchrun):
    command = [sys.executable, *torchrun, "-m", *(["--"] if torchrun else []), *COMMAND, "train.py"]
    return started(*command, cwd=work, stdout=subprocess.PIPE, env={"CUDA_VISIBLE_DEVICES": ""})


def torchrun_options():
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]


def test_an_interrupted_trial_keeps_its_runs_and_goes_on(tmp_path):
    work, before = prepare_to_hold(tmp_path)

    def interrupt(stage, done, total):
        if stage.startswith("fp8") and done:
            wait_until(lambda: holders(work))
            os.kill(os.getpid(), signal.SIGTERM)

    result = trial_in(work, "none,fp8", progress=interrupt)
    assert result.interrupted
    assert [row.loss_gap for row in result.recipes] == [0, None]
    assert contents(work) == before
    wait_until(lambda: not any(map(is_running, holders(work))), 5)
    (tmp_path / "hold").unlink()
    result = trial_in(work, "none,fp8")
    assert result.reused_runs == 4
    assert result.recipes[1].loss_gap


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_reports_the_finished_runs(ranks, tmp_path):
    work, before = prepare_to_hold(tmp_path, DDP * (ranks > 1))
    with start(work, *(torchrun_options() if ranks > 1 else ())) as process:
        wait_until(lambda: len(holders(work)) == 2 * ranks, 300)
        os.killpg(process.pid, signal.SIGINT)
        result = json.loads(process.communicate(timeout=100)[0])
    assert process.returncode
    assert [row["verdict"] for row in result["recipes"]] == ["cannot tell", "not run"]
    assert contents(work) == before
    assert not any(map(is_running, holders(work)))


@pytest.mark.thorough
def test_a_killed_trial_leaves_no_process_and_no_file(tmp_path):
    work, before = prepare_to_hold(tmp_path)
    with start(work) as process:
        wait_until(lambda: holders(work), 300)
        assert (work / "last.pt").read_text() == "old"
        with pytest.raises(InputError, match="Another trial"):
            trial_in(work)
        os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, holders(work))), 20)
    wait_until(lambda: not (work / "new.pt").exists(), 20)
    assert contents(work) == before


@pytest.mark.thorough
def test_under_torchrun_rank_0_gives_the_one_report(on_two_ranks, tmp_path):
    write_script(tmp_path, DDP, after=EACH_STEP)
    (tmp_path / "last.pt").write_text("old")
    before = contents(tmp_path)
    done = python(*torchrun_options(), "-m", "--", *COMMAND, "train.py", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert result["baseline_losses"] == list(on_two_ranks.baseline_losses)
    assert result["recipes"][1]["loss_gap"]
    assert contents(tmp_path) == before


@pytest.mark.thorough
def test_under_torchrun_a_rank_that_fails_ends_the_trial(tmp_path):
    write_script(tmp_path, DDP, after="1 / 0 if rank else time.sleep(500)")
    done = python(*torchrun_options(), "-m", "--", *COMMAND, "train.py", cwd=tmp_path, status=1)
    assert "ZeroDivisionError" in json.loads(done.stdout)["failures"][0]["error"]
