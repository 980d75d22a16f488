"""`trial`: it lists the runs, does those that are not done, and compares them."""

import collections
import contextlib
import dataclasses
import fcntl
import hashlib
import json
import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import numscope
from numscope.capture.integrations.scripts import check_script
from numscope.config.plan_file import load_plan
from numscope.config.recipes import defining_recipes, read_scheme
from numscope.config.user_files import expanded
from numscope.config.values import is_none
from numscope.display.progress import Progress, report, showing
from numscope.errors import InputError
from numscope.formats import Recipe, Scheme, parse_scheme, scheme_definition
from numscope.simulation.trial.comparison import MIN_NOISE_RUNS, compare, find_obstacle
from numscope.simulation.trial.dependencies import first_change
from numscope.simulation.trial.journal import Journal
from numscope.simulation.trial.launcher import STOP_SIGNALS, Launcher
from numscope.simulation.trial.ranks import LostRankError, Ranks
from numscope.simulation.trial.results import FailedRun, TrialResult
from numscope.simulation.trial.runs import Ending, Record, Run, merge_ranks
from numscope.source import code_digest

POLL_SECONDS = 0.1
# Once one rank has ended, another that takes no step for so long is waiting for it in vain.
STRAGGLER_SECONDS = 120
TAIL_LINES = 20


def trial(
    script: str | os.PathLike[str],
    recipes: str | Sequence[str | os.PathLike[str] | Recipe | Scheme],
    *,
    arguments: Sequence[str] = (),
    steps: int = 200,
    noise_runs: int = 3,
    tolerance: float = 1.0,
    seed: int = 0,
    nproc_per_node: int | None = None,
    output: str | os.PathLike[str] = "numscope-trial",
    fresh: bool = False,
    progress: Progress | None = None,
) -> TrialResult:
    """Train a script under each recipe, scheme or plan file, and compare it with the baseline.

    Each run is a process of its own, with the same start and the same data. `noise_runs` perturb
    the baseline harmlessly, to measure the noise. A gap of `tolerance` percent of the loss is still
    level. Finished runs are kept in `output`, and are used again unless `fresh` is set. `progress`
    is called with a run's name, its steps so far and their total.
    """
    script, (names, defined) = os.fspath(script), _read_names(recipes)
    check_script(script)
    _check_whole("steps", steps, 1)
    _check_whole("noise_runs", noise_runs, MIN_NOISE_RUNS)
    _check_whole("seed", seed, 0, 2**31)
    _check_whole("nproc_per_node", 1 if nproc_per_node is None else nproc_per_node, 1)
    if not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        raise InputError(f"tolerance is a percentage above 0, such as 1, not {tolerance!r}.")
    if isinstance(arguments, str):
        raise InputError("arguments is a list, such as ['--lr', '0.001'].")
    plans = {name: defined.get(name) or _read_plan(name) for name in names}
    ranks, root = Ranks(nproc_per_node), expanded(output).resolve()
    baseline = Run("baseline", root, script, tuple(map(str, arguments)), steps, seed)
    folder = root / ranks.gather(_name_trial(baseline, ranks.world_size))[0]
    runs = list(_list_runs(baseline, folder, noise_runs, names, plans, defined))
    session = _Session(ranks, progress or report)
    with contextlib.ExitStack() as undo:
        undo.callback(ranks.leave)
        # A caller with a function of its own shows progress its own way.
        undo.enter_context(showing(None if progress else "Starting the trial"))
        undo.enter_context(session.owning(root))
        undo.enter_context(session.catching_signals())
        undo.callback(session.close)
        records = session.do_all(runs, noise_runs, plans, fresh)
    result = compare(
        records[0],
        [record for record in records[1 : 1 + noise_runs] if record],
        list(zip(names, records[1 + noise_runs :], strict=True)),
        tolerance,
    )
    ended = list(zip(runs, records, strict=True))
    logs = [str(run.log(record.rank)) if record else None for run, record in ended]
    return dataclasses.replace(
        result,
        recipes=tuple(
            dataclasses.replace(row, log=log)
            for row, log in zip(result.recipes, logs[1 + noise_runs :], strict=True)
        ),
        failures=tuple(_describe_failure(run, r) for run, r in ended if r and not r.is_result),
        interrupted=session.interrupted,
        reused_runs=session.reused_runs,
        notes=tuple(dict.fromkeys(session.notes)),
        folder=str(folder),
        rank=ranks.rank,
    )


class _Session:
    """Does a trial's runs. Under torchrun every rank goes through the same calls."""

    def __init__(self, ranks: Ranks, progress: Progress) -> None:
        self._ranks, self._progress = ranks, progress
        self._launcher: Launcher | None = None
        self._was_signalled = self.interrupted = False
        self.reused_runs = 0
        self.notes: list[str] = []

    @contextlib.contextmanager
    def owning(self, root: Path) -> Iterator[None]:
        """Lock the output folder, and clear up after any trial that was killed."""
        with contextlib.ExitStack() as undo:
            problem = None
            if not self._ranks.rank:
                try:
                    root.mkdir(parents=True, exist_ok=True)
                    lock = undo.enter_context((root / "trial.lock").open("a"))
                    _lock(lock.fileno())
                except BlockingIOError:
                    problem = (
                        f"Another trial is using {root}. Wait for it: each would see the files "
                        "that the other's script writes."
                    )
                except OSError as error:
                    problem = f"{root} cannot be written: {error.strerror}. Give another --output."
            if problem := self._ranks.gather(problem)[0]:
                raise InputError(problem)
            self._clear_up([Journal(p.parents[1]) for p in root.glob("*/*/files/alive")])
            yield

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._was_signalled = True

        with contextlib.ExitStack() as undo:
            is_main = threading.current_thread() is threading.main_thread()
            for number in STOP_SIGNALS if is_main else ():
                # As under nohup.
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                    undo.callback(signal.signal, number, signal.signal(number, note))
            yield

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()

    def do_all(
        self, runs: Sequence[Run], noise_runs: int, plans: dict[str, bytes | None], fresh: bool
    ) -> list[Record | None]:
        """Return each run's record, or None if it has not ended. The baseline is the first."""
        records: list[Record | None] = [None] * len(runs)
        try:
            # All at once, so that an interrupted trial reports every run that has finished.
            kept = [] if self._ranks.rank else [self._find_kept(run, fresh) for run in runs]
            records = [text and Record.loads(text) for text in self._ranks.gather(kept)[0]]
            self.reused_runs = sum(record is not None for record in records)
            for index, run in enumerate(runs):
                if records[index] is None:
                    stage = f"{run.label} (run {index + 1} of {len(runs)})"
                    records[index] = self._do(run, plans.get(run.label), stage)
                if (baseline := records[0]) is None or self.interrupted:
                    break
                if baseline.ending is Ending.REFUSED:
                    raise InputError(baseline.error)
                if find_obstacle(baseline, [r for r in records[1 : 1 + noise_runs] if r]):
                    # The cause may lie where no trial can see it mended.
                    for unfit in runs[: 1 + noise_runs]:
                        unfit.record().unlink(missing_ok=True)
                    break
        except LostRankError as error:
            self.interrupted = True
            self.notes.append(str(error))
        return records

    def _find_kept(self, run: Run, fresh: bool) -> str | None:
        if (record := Record.load(run.record())) is None:
            return None
        if not fresh and not (changed := first_change(record.dependencies)):
            return record.dumps()
        if not fresh:
            self.notes.append(f"Earlier runs were done again, as {changed} has changed.")
        run.record().unlink()
        return None

    def _do(self, run: Run, plan: bytes | None, stage: str) -> Record | None:
        ranks = self._ranks
        run.folder.mkdir(parents=True, exist_ok=True)
        for rank in ranks.here:
            run.record(rank).unlink(missing_ok=True)
            run.progress(rank).write_bytes(b"")
        if run.plan and plan is not None:
            Path(run.plan).write_bytes(plan)
        launcher = self._launcher = self._launcher or Launcher()
        self._progress(stage, 0, run.steps)
        launcher.start(run, ranks.environments())
        # After an error here, the launcher ends the workers and clears up as it closes.
        ended = self._watch(launcher, run, stage)
        launcher.stop()
        texts = ranks.gather([record.dumps() for record in ended])
        records = [Record.loads(text) for own in texts for text in own]
        record = None if self.interrupted else merge_ranks(records)
        if record and record.is_result and not ranks.rank:
            record.save(run.record())
        self._clear_up([Journal(run.folder)])
        return record

    def _watch(self, launcher: Launcher, run: Run, stage: str) -> list[Record]:
        """Wait until the run is over on all ranks. Return the records of those here that ended."""
        ended: dict[int, Record] = {}
        shown, last_state, since = 0, None, time.monotonic()
        while True:
            codes = launcher.exit_codes()
            for rank in set(self._ranks.here) - ended.keys():
                if (record := Record.load(run.record(rank))) or rank in codes:
                    ended[rank] = record or _died(rank, codes[rank])
            steps = [run.progress(rank).stat().st_size for rank in self._ranks.here]
            if (state := (steps, len(ended))) != last_state:
                last_state, since = state, time.monotonic()
            own = {
                "steps": min(steps),
                "ended": len(ended),
                "failed": any(r.ending in (Ending.FAILED, Ending.REFUSED) for r in ended.values()),
                "idle": time.monotonic() - since,
                "signalled": self._was_signalled,
            }
            states = self._ranks.gather(own)
            if (done := min(each["steps"] for each in states)) != shown:
                self._progress(stage, shown := done, run.steps)
            count = sum(each["ended"] for each in states)
            if any(each["signalled"] for each in states):
                # A scheduler signals the workers too, and that is no failure of the script.
                self.interrupted = True
                return []
            if count == self._ranks.world_size or any(each["failed"] for each in states):
                return [ended[rank] for rank in sorted(ended)]
            if count and min(each["idle"] for each in states) > STRAGGLER_SECONDS:
                error = "It waited for a rank that had already ended."
                return [
                    ended.get(rank) or Record(error=error, rank=rank) for rank in self._ranks.here
                ]
            time.sleep(POLL_SECONDS)

    def _clear_up(self, journals: Sequence[Journal]) -> None:
        """Remove the files that these runs made. Each rank does, as they may share no disk."""
        for journal in journals:
            journal.sweep()
        self._ranks.gather()
        for journal in journals:
            if left := journal.sweep():
                self.notes.append(
                    f"{left[0]} was made by a run, but stays: it holds data that the trial did not "
                    "see written. Remove it if it is not yours."
                )
        self._ranks.gather()
        for journal in journals:
            journal.discard()
        self._ranks.gather()


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:  # Some cluster file systems have no locks.
        pass


def _read_names(recipes: object) -> tuple[list[str], dict[str, bytes]]:
    """Return the name of each thing to try, and a plan file's content for each Python object."""
    given = recipes.split(",") if isinstance(recipes, str) else recipes
    kinds = str | os.PathLike | Recipe | Scheme
    if not isinstance(given, Sequence) or not all(isinstance(x, kinds) for x in given):
        raise InputError(
            "recipes is a list of names, schemes and plan files, such as ['mxfp8', 'plan.yaml']."
        )
    with defining_recipes():
        own = [read_scheme(x) for x in given if isinstance(x, Recipe | Scheme)]
    plans = {x.name: json.dumps({"default": {"recipe": scheme_definition(x)}}) for x in own}
    typed = (x.name if isinstance(x, Recipe | Scheme) else os.fspath(x).strip() for x in given)
    if not (names := list(filter(None, typed))):
        raise InputError("Name a recipe or a plan file to try, as in --recipes mxfp8,plan.yaml.")
    return names, {name: plan.encode() for name, plan in plans.items()}


def _read_plan(name: str) -> bytes | None:
    """Check a recipe or a plan now, and not after an hour. Return a plan file's content."""
    load_plan(name)
    try:
        if not is_none(name):
            parse_scheme(name)
    except InputError:
        return expanded(name).read_bytes()
    return None


def _check_whole(name: str, value: object, least: int, most: float = math.inf) -> None:
    if type(value) is not int or not least <= value <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")


def _name_trial(run: Run, world_size: int) -> str:
    """Name a folder after all that the trial's runs share."""
    script = Path(run.script).resolve()
    command = str(script), script.read_bytes(), run.arguments, str(Path.cwd())
    software = numscope.__version__, code_digest(), torch.__version__
    return _name_folder(script.stem, command, software, run.steps, run.seed, world_size)


def _list_runs(
    baseline: Run,
    folder: Path,
    noise_runs: int,
    names: Sequence[str],
    plans: dict[str, bytes | None],
    defined: dict[str, bytes],
) -> Iterator[Run]:
    """The recipes come last, so that each has its whole answer as soon as it ends."""
    later = tuple(json.loads(defined[name]) if name in defined else name for name in names)
    yield dataclasses.replace(baseline, folder=folder / "baseline", later_plans=later)
    for number in range(1, noise_runs + 1):
        own = folder / f"noise-{number}"
        yield dataclasses.replace(
            baseline, label=f"noise {number}", folder=own, perturbation=number
        )
    repeats = collections.Counter[str]()
    for name in names:
        repeats[name] += 1
        own = folder / _name_folder(Path(name).name, name, plans[name], repeats[name])
        # Workers read a copy, as the user may edit the plan meanwhile.
        plan = name if plans[name] is None else str(own / f"plan{Path(name).suffix}")
        yield dataclasses.replace(baseline, label=name, folder=own, plan=plan)


def _name_folder(title: str, *identity: object) -> str:
    digest = hashlib.blake2s(ascii(identity).encode(), digest_size=6).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_.=-]+', '_', title)[:40]}-{digest}"


def _died(rank: int, code: int) -> Record:
    how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    return Record(error=f"The script's process {how}.", rank=rank)


def _describe_failure(run: Run, record: Record) -> FailedRun:
    log, lines = run.log(record.rank), []
    # Another node's log may not be here.
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**16))
        lines = file.read().decode(errors="replace").splitlines()
    tail = tuple(line for line in lines if line.strip())[-TAIL_LINES:]
    return FailedRun(run=run.label, error=record.error, log=str(log), tail=tail)
