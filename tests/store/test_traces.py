"""A trace in a store: on a disk and on S3, killed, damaged, replaced, listed and deleted."""

import errno
import json
import os
import signal

import pytest
import torch
from torch import nn

import numscope
from numscope import analysis, capture
from numscope.analysis.comparison.sides import open_side
from numscope.errors import InputError, NotFoundError, StoreError
from numscope.store.filesystem.files import LocalFiles
from numscope.store.maintenance.removal import delete_run
from numscope.store.maintenance.verification import verify
from numscope.store.write import traces
from tests.command_line import numscope as command
from tests.records import record_of, writer_for
from tests.store.marks import S3_IS_THOROUGH

X = torch.arange(64.0).view(4, 16)


def record(store, passes=2, run="t", **options):
    model = nn.Sequential(nn.Tanh(), nn.Softplus())
    with capture.trace(model, store, run, **options):
        return [model(X + n) for n in range(passes)]


def outputs(store, run="t"):
    trace = open_side(numscope.open(store), run)
    return [trace.load(each.calls[0].outputs["output"]) for each in trace.ranks[0].passes]


@S3_IS_THOROUGH
def test_a_new_trace_replaces_the_old_and_can_be_verified_and_deleted(place):
    record(place.url, passes=3)
    expected = record(place.url)
    torch.testing.assert_close(outputs(place.url), expected, rtol=0, atol=0)
    assert len(place.glob("runs/t/trace/*")) == 1
    store = numscope.open(place.url)
    assert [result.faults for result in verify(store)] == [()]
    delete_run(store, "t")
    assert place.glob("runs/t/**/*") == []


@pytest.mark.parametrize(
    ("pattern", "how"), [("000002.bin", "flip"), ("000002-*", "cut"), ("000002-*", "delete")]
)
def test_damage_is_found_and_what_came_before_it_can_be_read(tmp_path, pattern, how):
    expected = record(tmp_path)
    [path] = tmp_path.glob(f"runs/t/trace/*/{pattern}")
    data = path.read_bytes()
    path.unlink()
    if how != "delete":
        path.write_bytes(data[:-9] + b"?" * 9 * (how == "flip"))
        with pytest.raises(StoreError, match="damaged"):
            outputs(tmp_path)
    assert "t: 1 damaged or missing" in command("runs", "verify", "--store", tmp_path, status=1)[0]
    verify(store := numscope.open(tmp_path), discard=True)
    torch.testing.assert_close(outputs(tmp_path), expected[:1], rtol=0, atol=0)
    assert "cut short" in open_side(store, "t").gaps[0]


def test_a_process_that_is_killed_in_a_pass_leaves_its_earlier_calls(tmp_path, monkeypatch):
    def die(module, args):
        while len(list(tmp_path.glob("runs/t/trace/*/*.json"))) < 3:
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(traces, "FILE_BYTES", 1)
    model = nn.Sequential(nn.Tanh(), nn.Softplus(), nn.Identity())
    model[2].register_forward_pre_hook(die)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            with capture.trace(model, tmp_path, "t"):
                model(X)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    trace = open_side(numscope.open(tmp_path), "t")
    root, first, *_ = trace.ranks[0].passes[0].calls
    assert root.returned is None
    assert torch.equal(trace.load(first.outputs["output"]), X.tanh())
    assert trace.gaps == ("It was cut short: it was killed, could not write, or lost a file.",)


def test_a_full_disk_ends_the_trace_and_not_the_script(tmp_path, monkeypatch, caplog):
    draft = LocalFiles.draft

    def filling(files, path, **options):
        if path.endswith("000002.bin"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return draft(files, path, **options)

    monkeypatch.setattr(LocalFiles, "draft", filling)
    expected = record(tmp_path, passes=3)
    assert "No space left" in caplog.text
    torch.testing.assert_close(outputs(tmp_path), expected[:1], rtol=0, atol=0)
    assert "could not write" in open_side(numscope.open(tmp_path), "t").gaps[0]


def test_a_trace_that_is_being_written_says_so_and_is_not_deleted(tmp_path):
    with capture.trace(nn.Tanh(), tmp_path, "t"):
        store = numscope.open(tmp_path)
        assert open_side(store, "t").gaps == ("It is still being written.",)
        with pytest.raises(InputError, match="still being written"):
            delete_run(store, "t")


def test_other_commands_pass_over_a_trace_or_say_what_it_is(tmp_path):
    writer_for(tmp_path, "training").write([record_of(X)])
    record(tmp_path)
    store, where = numscope.open(tmp_path), ("--store", tmp_path)
    assert analysis.distribution(store).run == "training"
    with pytest.raises(NotFoundError, match="'t' is a trace, which `numscope diff` compares"):
        analysis.distribution(store, "t")
    with pytest.raises(InputError, match="Give the trace another name"):
        record(tmp_path, run="training")
    assert store.sql("select count(*) as n from tensors")["n"].to_pylist() == [1]
    listed = json.loads(command("runs", "--json", *where)[0])
    assert [(run["run"], run["is_trace"]) for run in listed] == [("training", False), ("t", True)]
    assert "t: 0 parts" in command("runs", "compact", *where)[0]
    assert "runs delete" in command("runs", "prune", "t", *where, status=2)[1]
    torch.save(X, tmp_path / "x.pt")
    assert "is a trace" in command("import", tmp_path / "x.pt", "--run", "t", *where, status=2)[1]
