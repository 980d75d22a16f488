"""Starts and ends a trial's workers, from a process that outlives the trial's own.

If the trial is killed, that process still ends the workers and clears away their files. Without a
GPU it also spares each worker the import of torch.
"""

import contextlib
import gc
import multiprocessing.process
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import numscope
from numscope.errors import NumscopeError
from numscope.simulation.trial.journal import Journal
from numscope.simulation.trial.runs import Run

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# It loads this very numscope. The first entry of the path is kept for the script's folder.
_BOOT = (
    "import sys; sys.path.insert(0, {root!r}); import numscope; sys.path[0] = '/dev/null'; "
    "from numscope.simulation.trial.{module} import main; main()"
)


class Launcher:
    def __init__(self) -> None:
        self._connection, other = Pipe()
        with other:
            self._process = subprocess.Popen(
                [*_command("launcher"), str(other.fileno())],
                # Else the order of a set, and so perhaps a vocabulary, differs from run to run.
                env={"PYTHONHASHSEED": "0", **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[other.fileno()],
                # Ctrl-C is for the trial, which then ends the workers in order.
                start_new_session=True,
            )

    def start(self, run: Run, environments: Mapping[int, Mapping[str, str]]) -> None:
        """Start a worker for each rank, with these variables."""
        self._ask("start", run, environments, Path.cwd())

    def exit_codes(self) -> dict[int, int]:
        """Return the status of each rank that has exited; a signal's number is negative."""
        return self._ask("exit_codes")

    def stop(self) -> None:
        """End the workers, and every process that they have started."""
        self._ask("stop")

    def close(self) -> None:
        self._connection.close()
        self._process.wait()

    def _ask(self, *request: Any) -> Any:
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, OSError):
            raise NumscopeError(
                "The process that starts the runs has died. Run the same command to go on."
            ) from None


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._journal: Journal | None = None
        self._workers: dict[int, int] = {}
        # A GPU's driver, and macOS's libraries, do not survive a fork.
        self._starts_afresh = sys.platform != "linux" or torch.accelerator.is_available()

    def serve(self) -> None:
        try:
            while True:
                if self._journal and self._workers:
                    self._journal.note_alive()
                if self._connection.poll(1):
                    name, *arguments = self._connection.recv()
                    self._connection.send(getattr(self, name)(*arguments))
        except (EOFError, ConnectionError):
            pass
        finally:
            if self._journal and self._workers:
                self.stop()
                self._journal.sweep()

    def start(self, run: Run, environments: Mapping[int, Mapping[str, str]], folder: Path) -> None:
        self._journal = Journal(run.folder)
        self._journal.note_alive()
        for rank, environment in environments.items():
            if not (pid := os.fork()):
                try:
                    self._become_worker(run, rank, environment, folder)
                except SystemExit:
                    pass
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            self._workers[rank] = pid

    def exit_codes(self) -> dict[int, int]:
        codes = {}
        for rank, pid in self._workers.items():
            # Until it is reaped, no other process can get its id.
            if found := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                codes[rank] = found.si_status * (1 if found.si_code == os.CLD_EXITED else -1)
        return codes

    def stop(self) -> None:
        # No gentler signal: a script's handler would save a checkpoint, or requeue its job.
        for pid in self._workers.values():
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        for pid in self._workers.values():
            os.waitpid(pid, 0)
        if self._journal and self._workers:
            self._journal.note_alive()
        self._workers = {}

    def _become_worker(
        self, run: Run, rank: int, environment: Mapping[str, str], folder: Path
    ) -> None:
        from numscope.simulation.trial.worker import Worker

        self._connection.close()
        os.setsid()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.chdir(folder)
        multiprocessing.process.ORIGINAL_DIR = str(folder)  # type: ignore[attr-defined]
        log = os.open(run.log(rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        hash_seed = os.environ["PYTHONHASHSEED"]
        os.environ.clear()
        os.environ.update(environment, PYTHONHASHSEED=hash_seed)
        if self._starts_afresh:
            os.execv(sys.executable, [*_command("worker"), pickle.dumps((run, rank)).hex()])
        # torch has read this variable already, before the fork.
        if (threads := environment.get("OMP_NUM_THREADS", "")).isdecimal() and int(threads):
            torch.set_num_threads(int(threads))
        Worker(run, rank).work()


def _command(module: str) -> list[str]:
    root = str(Path(numscope.__file__).absolute().parents[1])
    return [sys.executable, "-u", "-P", "-c", _BOOT.format(root=root, module=module)]


def main() -> None:
    # A scheduler signals every process of a job. This one must still clear up after the trial.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Loaded here, so that each worker has them at once.
    import numscope.kernels.cpu.backend
    import numscope.simulation.trial.worker  # noqa: F401

    # Else each worker's collections would copy every page that it shares with this process.
    gc.freeze()
    _Server(Connection(int(sys.argv[1]))).serve()
    os._exit(0)
