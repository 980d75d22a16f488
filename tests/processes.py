"""Real processes, on loopback."""

import atexit
import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A folder for all the processes of one run of pytest. The first of them makes it.
if "TESTS_SHARED" not in os.environ:
    os.environ.update(TESTS_SHARED=tempfile.mkdtemp(prefix="tests-"), TESTS_OWNER=str(os.getpid()))
    atexit.register(shutil.rmtree, os.environ["TESTS_SHARED"], ignore_errors=True)
SHARED = Path(os.environ["TESTS_SHARED"])
# The fork servers get it, whatever the test that first needs one has changed.
initial_environment = dict(os.environ)
# A Popen that is dropped while its process runs gives a warning.
_servers = []


class Printed(str):
    """Output in which `in` finds a sentence, wherever its lines were wrapped."""

    def __contains__(self, words):
        pattern = r"(?:\n *)?".join(r"(?: |\n *)" if c == " " else re.escape(c) for c in words)
        return super().__contains__(words) or re.search(pattern, self) is not None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*arguments, cwd, status=0, **environment):
    """Run a fresh interpreter, and check its exit status."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-6000:]
    done.stderr = Printed(done.stderr)
    return done


def warm_python(*arguments, cwd, status=0, **options):
    """`python`, seconds sooner, as a `Forked` process.

    Use `python` to see what a command imports, for the interpreter's own options and teardown, and
    for variables that Python or torch read as they start.
    """
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        with Forked(*arguments, cwd=cwd, stdout=stdout.name, stderr=stderr.name, **options) as job:
            job.join()
        done = subprocess.CompletedProcess(arguments, job.exitcode, stdout.read(), stderr.read())
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-6000:]
    done.stderr = Printed(done.stderr)
    return done


class Forked:
    """A running script, `-m` or `-c`, forked from a server that has torch and numba loaded.

    `server` names more modules to have loaded, with spaces between them. What it prints is added
    to the files `stdout` and `stderr`. As a context, it is ended with its children at the end.
    """

    def __init__(
        self, *arguments, cwd, stdout=os.devnull, stderr=os.devnull, server="", **environment
    ):
        self._status = None
        self._replies, self.pid = _fork(
            server.split(),
            arguments=list(map(str, arguments)),
            cwd=Path(cwd).absolute(),
            environment={**os.environ, "PYTHONPATH": str(ROOT), **environment},
            stdout=Path(stdout).absolute(),
            stderr=Path(stderr).absolute(),
        )

    def join(self, seconds=None):
        if self._status is None and select.select([self._replies], [], [], seconds)[0]:
            with self._replies:
                self._status = int(self._replies.readline())
        return self._status

    @property
    def exitcode(self):
        return self.join(0)

    def terminate(self, number=signal.SIGTERM):
        if self.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.terminate(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.join()


def _fork(loaded, **command):
    """Send a command to the server that has loaded these modules. Give its replies and a pid."""
    address, log = SHARED / f"{zlib.crc32(str(loaded).encode())}.socket", SHARED / "servers.log"
    with first_to(address.stem) as is_first:
        if is_first and loaded:
            _fork(loaded[:-1], address=address, modules=loaded[-1:])[0].close()
        elif is_first:
            server = [sys.executable, "-m", "tests.fork_server", address, os.environ["TESTS_OWNER"]]
            environment = initial_environment | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
            with log.open("a") as file:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                _servers.append(subprocess.Popen(server, cwd=ROOT, env=environment, **streams))
        wait_until(address.exists)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(address))
            connection.sendall(json.dumps(command, default=str).encode() + b"\n")
            replies = connection.makefile("rb", buffering=0)
            return replies, int(replies.readline())
    except (OSError, ValueError) as error:
        raise AssertionError(f"The fork server ended: {log.read_text()[-6000:]}") from error


@contextlib.contextmanager
def first_to(task):
    """Whether no process of this run of pytest came before. Later ones wait for the first."""
    with (SHARED / f"{task}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (is_first := file.seek(0, os.SEEK_END) == 0):
            fcntl.flock(file, fcntl.LOCK_UN)
        yield is_first
        file.write("done")


def torchrun(*arguments, cwd, ranks=2):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python(*launcher, *arguments, cwd=cwd, CUDA_VISIBLE_DEVICES="")


@contextlib.contextmanager
def started(*command, **options):
    """A process that is ended with the block, and its children with it."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    arguments = list(map(str, command))
    with subprocess.Popen(
        arguments, env=environment, text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def serving(store, *arguments, **environment):
    """The URL of `numscope serve`."""
    command = [sys.executable, "-m", "numscope", "serve", "--store", store, "--port", 0, *arguments]
    with started(*command, env=environment, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().split()[4].partition("?")[0]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found
