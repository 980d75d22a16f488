"""One rank of one run: it seeds and guards its process, and then runs the user's script."""

import contextlib
import functools
import multiprocessing.spawn
import os
import pickle
import random
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.multiprocessing
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info

from numscope.capture.integrations.scripts import run_with
from numscope.simulation.handle import Simulation
from numscope.simulation.trial.commands import Command
from numscope.simulation.trial.dependencies import Dependencies
from numscope.simulation.trial.file_guard import FileGuard
from numscope.simulation.trial.observer import Observer
from numscope.simulation.trial.runs import Ending, Record, Run

_STARTS_RANKS = (
    "The script starts training processes of its own, which a trial can neither round nor keep "
    "from your files. Let the trial start them, with --nproc-per-node or under torchrun."
)
_SIMULATES = (
    "The script calls numscope.simulate itself, so no run would be unrounded. Take that call out, "
    "and name its plan in --recipes."
)


class Worker:
    def __init__(self, run: Run, rank: int) -> None:
        self._run, self._record, self._pid = run, Record(rank=rank), os.getpid()
        self._dependencies = Dependencies(os.environ)
        self._guard = FileGuard(run.folder, self._dependencies)
        self._progress = run.progress(rank).open("ab", buffering=0)
        self._launcher = os.getppid()

    def work(self) -> NoReturn:
        run, record = self._run, self._record
        # The script's own `attach` would fill the user's store with runs that were only trials.
        os.environ["NUMSCOPE_DISABLE"] = "1"
        os.environ["WANDB_MODE"] = "disabled"
        # A simulated model cannot be compiled, and all runs must compute alike.
        torch.compiler.set_stance("force_eager")
        observer = Observer(run, record, self._count_step, self._end)
        self._refuse_what_cannot_be_followed()
        self._dependencies.note_path(os.path.realpath(run.script))
        self._dependencies.watch_variables()
        self._guard.install()
        _seed(run.seed + record.rank)
        ending, error = Ending.EARLY, ""
        try:
            run_with(observer, run.script, run.arguments)
        except BaseException as raised:
            if os.getpid() != self._pid:
                raise
            if not isinstance(raised, SystemExit):
                traceback.print_exc()
                ending, error = Ending.FAILED, f"{type(raised).__name__}: {raised}"
            elif raised.code:
                ending, error = Ending.FAILED, f"The script exited with {raised.code!r}."
        record.time = time.time()
        # After an error of the device, no tensor can be read.
        with contextlib.suppress(Exception):
            record.stopped_on_nan = observer.script_stopped()
        if ending is Ending.EARLY and not (record.losses or record.stopped_on_nan):
            ending, error = Ending.FAILED, "The script trained no model in its own process."
        self._end(ending, error)

    def guard_child(self) -> None:
        """Guard a process of the script's own. It may load data or save, but not train."""
        self._refuse_what_cannot_be_followed()
        self._guard.install()
        register_optimizer_step_pre_hook(lambda *_: self._end(Ending.REFUSED, _STARTS_RANKS))

    def _count_step(self) -> None:
        if os.getpid() != self._pid:
            self._end(Ending.REFUSED, _STARTS_RANKS)
        self._die_if_orphaned()
        if len(self._record.losses) == 1:
            with self._guard.unguarded():
                self._dependencies.note_modules()
        self._progress.write(b".")

    def _end(self, ending: Ending, error: str) -> NoReturn:
        """Save the record, and never return to the script, whatever handlers it has."""
        record = self._record
        with self._guard.unguarded():
            self._dependencies.note_modules()
            record.ending, record.error, record.time = ending, error, record.time or time.time()
            record.dependencies = dict(self._dependencies.states)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            record.save(self._run.record(record.rank))
        # Other ranks may still need this one's connections. The launcher ends them all together.
        while ending is Ending.FINISHED and os.getpid() == self._pid:
            self._die_if_orphaned()
            time.sleep(1)
        os._exit(0)

    def _die_if_orphaned(self) -> None:
        if os.getppid() != self._launcher:
            os.killpg(self._pid, signal.SIGKILL)

    def _refuse_what_cannot_be_followed(self) -> None:
        def refuse(message: str, *args: Any, **kwargs: Any) -> NoReturn:
            self._end(Ending.REFUSED, message)

        for owner, name, message in (
            (Simulation, "__init__", _SIMULATES),
            (torch.multiprocessing, "spawn", _STARTS_RANKS),
            (torch.multiprocessing, "start_processes", _STARTS_RANKS),
        ):
            setattr(owner, name, functools.partial(refuse, message))
        script = Path(self._run.script).resolve()

        def check_command(event: str, args: tuple[Any, ...]) -> None:
            if event not in ("os.system", "subprocess.Popen"):
                return
            with self._guard.unguarded():
                command = Command(event, args)
                if command.starts(script):
                    refuse(_STARTS_RANKS)
                for path in filter(self._guard.protects, command.changed_paths()):
                    refuse(
                        f"The script runs `{command.text}`, which would change {path}, and a trial "
                        "cannot redirect another program. Use shutil for that, or give the script "
                        "a new folder to write to."
                    )

        sys.addaudithook(check_command)
        prepare = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: {
            "numscope": _GuardInChild(self._run, self._record.rank),
            **prepare(name),
        }


class _GuardInChild:
    """Guards the process that unpickles it, which is one that multiprocessing has spawned."""

    def __init__(self, run: Run, rank: int) -> None:
        self._arguments = run, rank

    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_child, self._arguments


def _guard_child(run: Run, rank: int) -> None:
    Worker(run, rank).guard_child()


def _seed(seed: int) -> None:
    """Seed the usual generators. A script that seeds them itself overrides this."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    seeds, default_rng = random.Random(seed), np.random.default_rng

    @functools.wraps(default_rng)
    def seeded_rng(seed: Any = None) -> np.random.Generator:
        if seed is None:
            loader = get_worker_info()
            seed = [seeds.getrandbits(64), loader.seed if loader else 0]
        return default_rng(seed)

    np.random.default_rng = seeded_rng


def main() -> None:
    """Work as a fresh process, on the run and the rank that the argument holds."""
    Worker(*pickle.loads(bytes.fromhex(sys.argv[1]))).work()
