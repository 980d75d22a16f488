"""The cache, and real schedulers and workers."""

import contextlib
import functools
import os
import shutil
import signal
import time

import dask
import pytest
from distributed import Client, get_worker

import numscope
from numscope import analysis
from numscope.analysis.engine.tasks import cache, execution
from numscope.analysis.engine.tasks.cluster import ClusterError, connected
from numscope.analysis.registry import ANALYSES
from numscope.errors import InputError, StoreError
from numscope.schema import json_text
from numscope.store.maintenance.compaction import compact
from tests import command_line
from tests.analysis.stores import OPTIONS, write_run
from tests.marks import thorough
from tests.processes import ROOT, Forked, free_port, python, wait_until

CLUSTER = "numscope.analysis.engine.tasks.cluster"
NO_PAGES = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
WITHOUT_NUMSCOPE = [
    "-c",
    "import sys; sys.modules['numscope'] = None; from dask.cli import run_cli; run_cli()",
]


@pytest.fixture
def forget(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMSCOPE_CACHE", str(tmp_path / "cache"))
    return lambda: shutil.rmtree(tmp_path / "cache")


def run_counting_tasks(store, name, **options):
    """The result, and how many segments it read."""
    seen, entry = [0], ANALYSES[name]
    with execution.running(progress=lambda done, total: seen.append(done)):
        result = entry.function(store, **entry.arguments(OPTIONS.get(name, {}) | options))
    return result, seen[-1]


@pytest.mark.parametrize(
    "name", ["overflow", thorough("distribution"), thorough("delayed-scaling"), "gemm-error"]
)
def test_a_growing_run_computes_only_what_is_new(tmp_path, forget, name):
    write_run(tmp_path, range(5))
    store = numscope.open(tmp_path)
    first, tasks = run_counting_tasks(store, name)
    assert tasks == 10
    assert run_counting_tasks(store, name) == (first, 0)
    write_run(tmp_path, [5])
    compact(store)
    grown, tasks = run_counting_tasks(store, name)
    forget()
    assert tasks == 2
    assert run_counting_tasks(store, name) == (grown, 12)
    assert grown != first


def test_other_inputs_are_not_served_from_the_cache(tmp_path, forget, monkeypatch):
    write_run(tmp_path, range(2))
    store = numscope.open(tmp_path)
    for options in ({}, {"recipes": "hif8"}, {"roles": "input"}, {"by": "step"}):
        assert run_counting_tasks(store, "overflow", **options)[1] == 4
    monkeypatch.setattr(cache, "code_digest", lambda again=False: "a later version")
    assert run_counting_tasks(store, "overflow")[1] == 4


UPGRADED = """
import pathlib, sys
import numscope

def upgrade():
    with pathlib.Path("numscope/analysis/distributions/drift.py").open("a") as file:
        file.write("# A later version.\\n")

if sys.argv[1] == "after import":
    upgrade()
from numscope.analysis.engine.tasks import cache
from tests.marks import thorough
kept = cache.Cache()
if sys.argv[1] == "before a module loads":
    upgrade()
    import colorsys
print("key" in kept)
kept.save("key", b"")
"""


def test_results_are_cached_only_for_the_code_that_worked_them_out(tmp_path, forget):
    shutil.copytree(ROOT / "numscope", tmp_path / "numscope", ignore=shutil.ignore_patterns("web"))
    # The cache alone is loaded, without every analysis.
    for package in ("analysis", "analysis/engine"):
        (tmp_path / "numscope" / package / "__init__.py").write_text("")

    def is_cached(upgrade):
        return python("-c", UPGRADED, upgrade, cwd=tmp_path).stdout == "True\n"

    is_cached("before a module loads")
    assert not list(tmp_path.glob("cache/analyses/*"))
    is_cached("after import")
    assert not is_cached("never")
    assert is_cached("never")


def test_a_cache_that_is_damaged_full_or_unwritable_changes_no_answer(
    tmp_path, forget, monkeypatch
):
    write_run(tmp_path, range(5))
    store = numscope.open(tmp_path)
    expected = run_counting_tasks(store, "drift")
    for path in (tmp_path / "cache/analyses").iterdir():
        path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert run_counting_tasks(store, "drift") == expected
    forget()
    monkeypatch.setattr(cache, "MAX_BYTES", 30_000)
    monkeypatch.setattr(cache, "TRIM_EVERY", 1)
    assert run_counting_tasks(store, "drift") == expected
    assert 0 < sum(p.stat().st_size for p in (tmp_path / "cache/analyses").iterdir()) <= 30_000
    monkeypatch.setenv("NUMSCOPE_CACHE", str(tmp_path / "numscope.json"))
    assert run_counting_tasks(store, "drift") == expected


def started(*command):
    return Forked(*command, *NO_PAGES, cwd=ROOT, server="distributed")


@contextlib.contextmanager
def scheduler_process(*program):
    with started(*program, "scheduler", "--port", port := free_port()) as scheduler:
        Client(address := f"tcp://127.0.0.1:{port}", timeout=90, set_as_default=False).close()
        yield address, scheduler


@pytest.fixture(scope="module")
def cluster():
    with contextlib.ExitStack() as stack:
        address, _ = stack.enter_context(scheduler_process("-m", "dask"))
        worker = ["-m", "dask", "worker", address, "--nthreads", 1, "--no-nanny"]
        workers = [stack.enter_context(started(*worker)) for _ in range(2)]
        client = stack.enter_context(Client(address, timeout=90, set_as_default=False))
        wait_until(lambda: len(client.nthreads()) == 2)
        yield address, client, workers


def tasks_by_worker(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_two_workers_give_the_local_result_of_every_analysis(tmp_path, forget, cluster):
    address, client, _ = cluster
    write_run(tmp_path, range(5))
    store = numscope.open(tmp_path)
    with dask.config.set(scheduler="synchronous"):
        local = {name: run_counting_tasks(store, name)[0] for name in ANALYSES}
    forget()
    with execution.running(address):
        for name, entry in ANALYSES.items():
            found = entry.function(store, **entry.arguments(OPTIONS.get(name, {})))
            assert json_text.dumps(found) == json_text.dumps(local[name])
    before = tasks_by_worker(client)
    assert min(before.values()) > 10
    forget()
    with client.as_current():
        assert analysis.drift(store) == local["drift"]
    assert sum(tasks_by_worker(client).values()) == sum(before.values()) + 10


def test_a_worker_that_cannot_see_the_store_says_so(tmp_path, forget, cluster):
    write_run(tmp_path / "store", range(2))
    store = numscope.open(tmp_path / "store")

    def unmount(done, total):
        if total and (tmp_path / "store").exists():
            (tmp_path / "store").rename(tmp_path / "elsewhere")

    failing = pytest.raises(ClusterError, match="A worker finds no store")
    with failing, execution.running(cluster[0], unmount):
        analysis.drift(store)


def test_a_worker_that_lacks_the_newest_part_says_so_and_blames_no_store(
    tmp_path, forget, cluster, monkeypatch
):
    address, client, _ = cluster
    write_run(tmp_path / "here/store", range(1))
    shutil.copytree(tmp_path / "here", tmp_path / "lagging")
    write_run(tmp_path / "here/store", [1])
    monkeypatch.chdir(tmp_path / "here")
    client.run(os.chdir, tmp_path / "lagging")
    # One path, with other files behind it in each process.
    store = numscope.open("/proc/self/cwd/store")
    failing = pytest.raises(ClusterError, match=r"A worker cannot see.*-s1-1-.*is missing")
    with failing as raised, execution.running(address):
        analysis.drift(store)
    assert "discard" not in str(raised.value)


def test_a_part_that_is_lost_everywhere_is_still_called_missing(tmp_path, forget, cluster):
    write_run(tmp_path, range(1))

    def lose(done, total):
        for part in tmp_path.glob("runs/run/tensors/*") if total else ():
            part.unlink()

    with pytest.raises(StoreError, match="verify --discard"), execution.running(cluster[0], lose):
        analysis.drift(numscope.open(tmp_path))


def test_a_worker_of_another_version_is_refused(tmp_path, forget, cluster, monkeypatch):
    write_run(tmp_path, range(1))
    monkeypatch.setattr(f"{CLUSTER}.code_digest", lambda: "a later version")
    with pytest.raises(ClusterError, match="another version"), execution.running(cluster[0]):
        analysis.drift(numscope.open(tmp_path))


def pause(dask_worker):
    """Lower its limit, so that Dask's own monitor pauses it."""
    manager = dask_worker.memory_manager
    manager.memory_pause_fraction, manager.memory_spill_fraction = 1e-6, False


def resume(dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = 0.8


def states(client):
    return sorted(worker["status"] for worker in client.scheduler_info()["workers"].values())


@pytest.fixture
def resumed_afterwards(cluster):
    yield
    cluster[1].run(resume)
    wait_until(lambda: states(cluster[1]) == ["running"] * 2)


def test_workers_that_are_all_paused_are_an_error_that_says_so(
    tmp_path, forget, cluster, resumed_afterwards, monkeypatch
):
    address, client, _ = cluster
    monkeypatch.setattr(f"{CLUSTER}.STALL_SECONDS", 2)
    write_run(tmp_path, range(1))
    client.run(pause)
    wait_until(lambda: states(client) == ["paused"] * 2)
    with pytest.raises(ClusterError, match=r"paused.*memory"), execution.running(address):
        analysis.drift(numscope.open(tmp_path))


def test_the_tasks_of_a_paused_worker_run_on_another(cluster, resumed_afterwards):
    address, client, _ = cluster
    victim = min(client.nthreads())

    def task(number):
        worker = get_worker()
        if worker.address == victim:
            worker.memory_manager.memory_pause_fraction = 1e-6
            while worker.status.name != "paused":
                time.sleep(0.01)
        return bytes([number])

    # Each worker is given two. Dask's stealing leaves a worker's last task where it is.
    with execution.running(address):
        found = list(execution.results([functools.partial(task, number) for number in range(4)]))
    assert found == [bytes([number]) for number in range(4)]
    assert states(client) == ["paused", "running"]


def test_a_worker_killed_midway_changes_nothing(tmp_path, forget, cluster):
    address, client, workers = cluster
    write_run(tmp_path, range(12))
    store, unfinished = numscope.open(tmp_path), []
    local = analysis.mx_scaling(store)
    forget()

    def kill(done, total):
        if done == 5 and not unfinished:
            unfinished.extend(map(len, client.processing().values()))
            workers[0].kill()

    with execution.running(address, kill):
        assert analysis.mx_scaling(store) == local
    assert len(unfinished) == 2
    assert min(unfinished) > 0
    assert len(client.nthreads()) == 1


@pytest.fixture(scope="module")
def bare_scheduler():
    """A scheduler with no worker. The last test that uses it kills it."""
    with scheduler_process("-m", "dask") as found:
        yield found


def test_a_worker_without_numscope_is_refused_and_stays_up(tmp_path, forget, bare_scheduler):
    write_run(tmp_path, [0])
    address, _ = bare_scheduler
    with started(*WITHOUT_NUMSCOPE, "worker", address, "--no-nanny") as worker:
        arguments = "--store", tmp_path, "--scheduler", address
        _, err = command_line.numscope("check", *arguments, status=2)
        assert "A worker has another version of numscope, or none" in err
        assert worker.exitcode is None


def failing_midway(folder, address, harm, words):
    """Harms the scheduler while an analysis waits for it."""
    write_run(folder, [0])
    polls, failing = iter(range(1000)), pytest.raises(ClusterError, match=words)
    with failing, execution.running(address, lambda *_: next(polls) == 5 and harm()):
        analysis.drift(numscope.open(folder))


def test_a_scheduler_that_freezes_is_an_error_that_says_so(
    tmp_path, forget, bare_scheduler, monkeypatch
):
    address, scheduler = bare_scheduler

    def freeze():
        scheduler.terminate(signal.SIGSTOP)
        monkeypatch.setattr(f"{CLUSTER}.STALL_SECONDS", 0.5)

    monkeypatch.setattr(f"{CLUSTER}.CONNECT_SECONDS", 2)
    try:
        failing_midway(tmp_path, address, freeze, "scheduler has not answered")
        monkeypatch.setattr(f"{CLUSTER}.CONNECT_SECONDS", 0.2)
        with pytest.raises(ClusterError, match="No Dask scheduler answers"):
            connected(address).__enter__()
    finally:
        scheduler.terminate(signal.SIGCONT)


def test_a_scheduler_killed_midway_is_an_error_that_says_so(
    tmp_path, forget, bare_scheduler, monkeypatch
):
    address, scheduler = bare_scheduler
    monkeypatch.setattr(f"{CLUSTER}.CONNECT_SECONDS", 2)
    failing_midway(tmp_path, address, scheduler.kill, "scheduler was lost")


def test_a_scheduler_without_numscope_is_refused(tmp_path, forget):
    write_run(tmp_path, [0])
    with scheduler_process(*WITHOUT_NUMSCOPE) as (address, _):
        _, err = command_line.numscope(
            "check", "--store", tmp_path, "--scheduler", address, status=2
        )
    assert "The scheduler has another version of numscope, or none" in err


def test_a_scheduler_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(f"{CLUSTER}.CONNECT_SECONDS", 0.2)
    with pytest.raises(ClusterError, match="No Dask scheduler answers"):
        connected(f"tcp://127.0.0.1:{free_port()}").__enter__()
    for address in ("", "127.0.0.1", "ftp://127.0.0.1:1", "tcp://127.0.0.1:x", "inproc://a/1/1"):
        with pytest.raises(InputError, match="such as tcp://host:8786"):
            connected(address).__enter__()
