"""SIGTERM, as a scheduler sends it, loses no finished step and changes no exit status."""

import contextlib
import itertools
import multiprocessing
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import numscope
from numscope import capture
from numscope.capture.output import writer
from numscope.store.live_status import LiveStatus
from numscope.store.processes import Processes
from tests.capture.loops import mlp, train_mlp
from tests.processes import free_port, started, wait_until
from tests.ranks import fork_script
from tests.records import rows

SCRIPT = Path(__file__).with_name("preempted.py")
# How the script meets the signal, and the status that it then has without capture.
STATUSES = {
    "default": -signal.SIGTERM,
    "exit": 3,
    "hard_exit": 4,
    "flag": 5,
    "late": 6,
    "asyncio": 7,
    "die": -signal.SIGTERM,
    "error": 1,
}
# Six roles of two layers, and four parameters with their gradients.
RECORDS = 20


@contextlib.contextmanager
def job(folder, manner, **environment):
    """The script in a process of its own, and a function that gives the lines it has printed."""
    (output := folder / f"output{environment.get('RANK', '')}").touch()
    options = {"cwd": folder, "output": output, "errors": folder / "errors"}
    with fork_script(SCRIPT, folder / "store", manner, **options, **environment) as process:
        yield process, lambda: output.read_text().split()


def assert_stored(folder, steps, rank=0):
    store = numscope.open(folder / "store")
    for name in ("loss", "lr", "grad_norm" if rank is None else "step_time"):
        query = f"select step from scalars where name = '{name}' and rank = {rank or 0}"
        assert {step for (step,) in rows(store, query)} >= set(range(steps)), name
    query = f"select step, count(*) from tensors where rank = {rank or 0} and step < {steps}"
    assert dict(rows(store, f"{query} group by 1")) == dict.fromkeys(range(0, steps, 3), RECORDS)
    assert rows(store, "from missed") == []
    return store


def terminate_at_random(folder, manner, seed):
    """The seconds that the job took to end."""
    with job(folder, manner) as (process, printed):
        wait_until(printed)
        time.sleep(random.Random(seed).uniform(0, 0.4))
        process.terminate()
        began = time.monotonic()
        process.join(60)
        seconds = time.monotonic() - began
        assert process.exitcode == STATUSES[manner]
    store = assert_stored(folder, len(printed()), rank=None)
    assert Processes(store.files, "job").unstored() == []
    assert LiveStatus(store.files, "job").heartbeats()[0].state != "running"
    return seconds


@pytest.mark.parametrize("manner", STATUSES)
def test_sigterm_loses_no_finished_step_and_leaves_the_status(tmp_path, manner):
    terminate_at_random(tmp_path, manner, seed=len(manner))


@pytest.mark.thorough
def test_many_sigterms_at_random_moments(tmp_path):
    manners, seconds = itertools.cycle(STATUSES), []
    for seed in range(64):
        (folder := tmp_path / str(seed)).mkdir()
        seconds.append(terminate_at_random(folder, next(manners), seed))
    print(f"{len(seconds)} jobs ended within {max(seconds):.2f} s")


@pytest.mark.parametrize("manner", ["blocked", "blocked_with_handler"])
def test_a_rank_that_is_blocked_in_a_collective_stores_its_steps(tmp_path, manner):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with (
        job(tmp_path, manner, RANK="0", **shared) as (blocked, printed),
        job(tmp_path, manner, RANK="1", **shared) as (other, _),
    ):
        wait_until(lambda: "blocked" in printed())
        time.sleep(0.2)
        blocked.terminate()
        board = LiveStatus(numscope.open(tmp_path / "store").files, "job")
        wait_until(lambda: board.heartbeats()[0].state == "terminated")
        assert_stored(tmp_path, 70)
        # The script's own handler cannot run before the collective returns, as without capture.
        blocked.join(1 if manner == "blocked_with_handler" else 60)
        assert blocked.exitcode == (-signal.SIGTERM if manner == "blocked" else None)
        assert other.exitcode is None


@pytest.mark.thorough
def test_torchrun_passes_sigterm_on_and_every_rank_stores_its_steps(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", SCRIPT]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(*command, tmp_path / "store", "blocked", **pipes) as launched:
        lines = iter(launched.stdout.readline, "")
        assert len(list(itertools.islice((x for x in lines if "blocked" in x), 2))) == 2
        launched.terminate()
        assert "got signal: 15" in launched.communicate(timeout=25)[1]
    for rank in (0, 1):
        assert_stored(tmp_path, 70, rank)


def test_the_handler_is_the_scripts_own_while_attached_and_after():
    def handler(*_):
        pass

    before = signal.getsignal(signal.SIGTERM)
    with capture.attach(mlp(), capture.MemorySink()):
        assert signal.signal(signal.SIGTERM, handler) is before
        assert signal.getsignal(signal.SIGTERM) is handler
    assert signal.signal(signal.SIGTERM, before) is handler
    assert signal.set_wakeup_fd(-1) == -1


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_ending_a_forked_worker_leaves_its_parent_alone():
    with capture.attach(mlp(), capture.MemorySink()):
        for _ in range(10):
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            worker.start()
            worker.terminate()
            worker.join()
            assert worker.exitcode == -signal.SIGTERM


def test_a_hung_device_costs_only_the_records_that_wait_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RESCUE_SECONDS", 0.5)
    model, device = mlp(), threading.Event()
    optimizer = torch.optim.SGD(model.parameters())
    with capture.attach(model, tmp_path, "job", every=2) as cap:
        train_mlp(model, 3, optimizer=optimizer)
        cap._session._queue.put_tensor(lambda: device.wait(60) and [], 0)
        with cap._session._saver.saved(time.monotonic() + 2):
            store = numscope.open(tmp_path)
            assert rows(store, "select step from scalars where name = 'lr' order by 1") == [
                (step,) for step in range(3)
            ]
            assert rows(store, "select count(*) from tensors") == [(2 * RECORDS,)]
            assert rows(store, "select step, cause from missed") == [(2, "dropped")]
        device.set()
