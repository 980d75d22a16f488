"""Decides which run a job writes to and from which step, so that no job hides another's steps."""

import itertools
from collections.abc import Iterator

from numscope.schema.jobs import Admission, Job
from numscope.store import layout, parts
from numscope.store.attempts import repeats_of
from numscope.store.files import Files
from numscope.store.processes import Process, Processes, claim_job


def admit(files: Files, job: Job) -> Admission | None:
    """Resume the latest run of this name that the job can be part of, or else begin a new one.

    The result is None if that depends on `job.updates`, and they are not known yet.
    """
    asked, obstacle, unused = job.details.asked_name, "", []
    names = _names(asked)
    taken = list(itertools.takewhile(lambda name: _exists(files, name), names))
    for run in reversed(taken):
        processes = Processes(files, run)
        latest = [p for p in processes.all if p.job == processes.all[-1].job]
        # A numbered name may be a run of the user's own.
        if run != asked and (
            processes.details(latest[0]).asked_name != asked
            if latest
            else _stored_parts(files, run)
        ):
            continue
        rivals = [p for p in processes.all if p.rank == job.rank][-1:]
        rivals = latest if job.decides_for_all else rivals
        number = rivals[0].job + 1 if rivals else 0
        if sibling := next((p for p in processes.all if p.job == number), None):
            # This rank has not heard from the others, and one of them has decided already.
            return Admission(run, number, sibling.attempt, sibling.start_step)
        # Once one rank has ended, the others are about to.
        if rivals and set(rivals) <= set(processes.running()):
            obstacle = obstacle or "is being written by another job"
        elif not _is_same_model(processes, rivals, job):
            obstacle = obstacle or "is of another model"
        elif not _stored_parts(files, run):
            unused.append((run, number))
        elif job.start_step is None and job.updates is None:
            return None
        elif (step := _resumed_step(files, run, processes, job)) is None:
            obstacle = obstacle or (
                "has steps already, and the optimizer's state does not say where this job goes on "
                "(start_step, or --start-step, would)"
            )
        elif _claim(files, run, number, job):
            note = f"Run {run!r} goes on from step {step}."
            told = job.start_step is not None and run == asked
            return Admission(run, number, next_attempt(files, run, step), step, note * (not told))
    new = ((run, 0) for run in _names(asked) if not _exists(files, run))
    run, number = next(
        (run, number)
        for run, number in itertools.chain(unused, new)
        if _claim(files, run, number, job)
    )
    note = f"Run {asked!r} {obstacle or 'is taken'}, so this job is stored as a new run, {run!r}."
    return Admission(run, number, 0, job.start_step or 0, note * (run != asked))


def next_attempt(files: Files, run: str, start_step: int) -> int:
    """The attempt for steps from `start_step` on: a new one if any of them is stored."""
    stored = _stored_parts(files, run)
    latest = max((part.attempt for part in stored), default=0)
    return latest + any(part.last_step >= start_step for part in stored)


def _names(asked: str) -> Iterator[str]:
    yield asked
    for number in itertools.count(2):
        yield f"{asked[: layout.MAX_RUN_NAME - 8]}-{number}"


def _exists(files: Files, run: str) -> bool:
    return files.exists(f"{layout.run_folder(run)}/{layout.RUN_FILE}")


def _claim(files: Files, run: str, number: int, job: Job) -> bool:
    return claim_job(files, run, number, None if job.decides_for_all else job.rank)


def _stored_parts(files: Files, run: str) -> list[layout.PartName]:
    folder = layout.run_folder(run)
    return [part for table in parts.SCHEMAS for part in layout.parts_of(files, folder, table)]


def _is_same_model(processes: Processes, earlier: list[Process], job: Job) -> bool:
    if not earlier:
        return True
    twin = next((process for process in earlier if process.rank == job.rank), earlier[0])
    theirs, ours = processes.details(twin), job.details
    # With another number of ranks, a rank may hold other layers and other shards.
    if twin.rank == job.rank and theirs.world_size == ours.world_size:
        return theirs.model_digest == ours.model_digest
    return theirs.model_class == ours.model_class


def _resumed_step(files: Files, run: str, processes: Processes, job: Job) -> int | None:
    """The step that follows the optimizer's last update, if the user named none."""
    if job.start_step is not None or not job.updates:
        return job.start_step
    step = job.updates
    # An optimizer does not count the steps that a GradScaler skipped.
    for skipped in _skipped_steps(files, run):
        step += skipped <= step
    # Below the run's first step, the optimizer counts from somewhere else.
    return step if step >= min((p.start_step for p in processes.all), default=0) else None


def _skipped_steps(files: Files, run: str) -> list[int]:
    folder, skipped = layout.run_folder(run), set()
    repeats = repeats_of(files, folder)
    for path in files.local([f"{folder}/events/{n}" for n in files.names(f"{folder}/events")]):
        for event in parts.read(path, "events", ["kind", "attempt", "step", "message"]).to_pylist():
            attempt, step = event["attempt"], event["step"]
            repeated = any(a > attempt and first <= step <= last for a, first, last in repeats)
            by_scaler = event["kind"] == "skipped_step" and "GradScaler" in event["message"]
            if by_scaler and not repeated:
                skipped.add(step)
    return sorted(skipped)
