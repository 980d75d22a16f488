"""Only an answer exits with 0 or 1."""

import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool

import duckdb
import pyarrow as pa
import pytest
import torch

from numscope.analysis.engine.tasks import map_reduce as tree
from tests.analysis.stores import write_run
from tests.command_line import numscope
from tests.processes import python, started


@pytest.fixture(scope="module")
def unanswered(tmp_path_factory):
    """A store on which no check succeeds, so that no answer is cached."""
    write_run(folder := tmp_path_factory.mktemp("store"), [0])
    return folder


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "ran out of memory"),
        (pa.ArrowMemoryError("malloc of size 64 failed"), "ran out of memory"),
        (duckdb.OutOfMemoryException("could not allocate block"), "ran out of memory"),
        (torch.OutOfMemoryError(), "ran out of memory"),
        (BrokenProcessPool("A process was terminated"), "A process was terminated"),
        (KeyError("a bug"), "KeyError: 'a bug'"),
        (EOFError("cut short"), "EOFError: cut short"),
        (SystemExit(1), "failed unexpectedly"),
        (SystemExit(0), "failed unexpectedly"),
        (BrokenPipeError(32, "Broken pipe"), "output was closed"),
    ],
)
def test_a_check_that_fails_to_answer_exits_with_2(unanswered, monkeypatch, error, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(tree, "_value", fail)
    _, err = numscope("check", "--store", unanswered, status=2)
    assert message in err
    assert ("Traceback" in err) == ("unexpectedly" in err)


def test_an_unsafe_verdict_still_exits_with_1(tmp_path):
    write_run(tmp_path, [0])
    numscope("check", "--store", tmp_path, "--sqnr-db", 200, status=1)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_output_that_nobody_reads_exits_with_2(options):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "numscope", "formats", *options]
    with started(*command, stdout=writer, stderr=subprocess.PIPE) as process:
        os.close(writer)
        assert process.stderr.read().startswith("numscope: The output was closed")
        assert process.wait() == 2


def test_a_library_that_calls_exit_as_openblas_does_gives_2(tmp_path):
    program = (
        "import ctypes, numscope.cli, numscope.cli.data.sql\n"
        "numscope.cli.data.sql.InputError = lambda _: ctypes.CDLL(None).exit(1)\n"
        "numscope.cli.main()"
    )
    done = python("-c", program, "sql", "--json", "--csv", "select 1", cwd=tmp_path, status=2)
    assert "A library ended the command" in done.stderr


@pytest.mark.parametrize("error", [EOFError, MemoryError, BrokenPipeError, KeyboardInterrupt])
def test_run_raises_the_scripts_own_exception(tmp_path, monkeypatch, error):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "train.py").write_text(f"raise {error.__name__}(32, 'mine')")
    with pytest.raises(error, match="mine") as raised:
        numscope("run", "--store", tmp_path, script)
    assert raised.traceback[-1].path == script
    assert raised.value.__context__ is None


@pytest.mark.parametrize("status", [0, 1, 7])
def test_run_keeps_the_scripts_exit_status(tmp_path, monkeypatch, status):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "train.py").write_text(f"raise SystemExit({status})")
    numscope("run", "--store", tmp_path, script, status=status)
