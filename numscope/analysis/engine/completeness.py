"""What capture was asked to record of the covered part of a run, and the store does not hold.

It comes from the `missed` table, from processes that did not store all that they captured, and,
where a run is older than both, from its events.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from numscope.analysis.engine.filters import (
    Filter,
    attempt_condition,
    condition,
    covers,
    items,
    reaches,
    step_condition,
)
from numscope.analysis.engine.groups import execution_order
from numscope.display.text import list_some
from numscope.schema.naming import describe
from numscope.store.processes import Process, Unstored
from numscope.store.read.run import RunReader

# Of a result's misses, so many are listed. Its notes count them all.
MAX_LISTED = 100
_NOTED = 3

_MISSED = """
    SELECT cause, module, role, left(arg_min(message, step), 400) AS message,
        min(step) AS first_step, max(step) AS last_step, count(DISTINCT step) AS steps,
        list(DISTINCT step) FILTER (module IS NULL) AS lost
    FROM missed WHERE {} GROUP BY ALL
"""
_EVENTS = """
    SELECT attempt, step, kind, module, role, left(min(message), 400) AS message FROM events
    WHERE (kind IN ('capture_error', 'records_lost', 'step_dropped', 'no_records', 'no_step_end')
        OR ends_with(kind, '_not_captured')) AND {}
    GROUP BY ALL ORDER BY ALL
"""
_EVENT_CAUSES = {"capture_error": "failed", "records_lost": "dropped", "step_dropped": "dropped"}
_ENDINGS = {
    "failing": "The store refused the writes of {ranks}",
    "killed": "The process of {ranks} ended without closing capture",
}


@dataclass(frozen=True)
class Miss:
    """Records that the store lacks, for one cause."""

    # As in the `missed` table; or `failing` or `killed`, for a process that could not store them.
    cause: str
    message: str
    # None if it may concern any.
    module: str | None
    role: str | None
    first_step: int
    # None if it may have gone on to the end.
    last_step: int | None
    # How many steps are known to be concerned.
    steps: int

    def __str__(self) -> str:
        if self.last_step is None:
            when = f"from step {self.first_step} on"
        elif self.steps == 1:
            when = f"on step {self.first_step}"
        else:
            when = f"on {self.steps:,} steps from {self.first_step} to {self.last_step}"
        what = f"its {self.role} is" if self.role and self.module is not None else "records are"
        return f"{what} missing {when}. {self.message.rstrip('.')}"


# A miss, and the steps on which it may concern any layer.
_Found = tuple[Miss, list[int]]


@dataclass(frozen=True)
class Completeness:
    """What the store lacks of the covered part of a run."""

    misses: tuple[Miss, ...] = ()
    # The steps on which any layer may lack records.
    lost_steps: frozenset[int] = frozenset()
    # The first step from which anything may be lacking, where no end is known.
    unsure_from: int | None = None
    # Why the answer may be wrong: a sentence on the misses, and on each job that ended badly.
    doubts: tuple[str, ...] = ()
    # The sentence on a job that is still running, which is no reason for doubt.
    progress: tuple[str, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        return *self.doubts, *self.progress


def completeness(run: RunReader, where: Filter) -> Completeness:
    """Find what the covered part of a run lacks. If it lacks nothing, no query is run."""
    if where.tensor_ids:
        return Completeness()
    processes = run.processes()
    found = [*_from_table(run, where), *_from_events(run, where, processes.all)]
    # A rank that was not to record has lost nothing.
    recording = Filter(ranks=run.config.get("ranks") or None)
    unstored = [
        own
        for own in processes.unstored()
        if covers(where, "ranks", own.rank)
        and covers(recording, "ranks", own.rank)
        and where.attempt in (None, own.attempt)
    ]
    ended = [own for own in unstored if own.cause != "running"]
    found += _from_processes(run, where, ended)
    order = execution_order(run) if found else str
    misses = sorted(
        (miss for miss, _ in found),
        key=lambda m: (m.module is not None, order(m.module or ""), m.first_step, str(m)),
    )
    unended = [own for own in ended if own.open_ended and reaches(where, own.first_step)]
    starts = [own.first_step for own in unended]
    starts += [m.first_step for m in misses if m.module is None and m.last_step is None]
    doubts = _miss_notes(misses)
    for cause, words in _ENDINGS.items():
        own = [process for process in unended if process.cause == cause]
        if own and not any(miss.cause == cause for miss in misses):
            doubts.append(
                f"{words.format(ranks=_name_ranks(own))}, so what happened from step "
                f"{min(process.first_step for process in own)} on may not be stored."
            )
    running = [own.first_step for own in unstored if own.cause == "running"]
    progress = [
        f"The run is still going. This covers what it has stored: all before step {step}, at least."
        for step in sorted(running)[:1]
        if reaches(where, step)
    ]
    lost = frozenset(step for _, steps in found for step in steps)
    return Completeness(
        tuple(misses), lost, min(starts, default=None), tuple(doubts), tuple(progress)
    )


def _place_condition(where: Filter, *fields: str) -> str:
    """The filter on modules and roles. A row without one may concern any, and so passes."""
    modules, roles = condition(where, *fields), condition(where, "roles")
    return f"(module IS NULL OR {modules}) AND (role IS NULL OR {roles})"


def _from_table(run: RunReader, where: Filter) -> Iterator[_Found]:
    if run.part_names("missed"):
        place = _place_condition(where, "modules", "exclude", "layers", "components")
        for row in run.rows(_MISSED.format(f"{step_condition(where)} AND {place}")):
            lost = row.pop("lost") or []
            yield Miss(**row), lost


def _from_events(run: RunReader, where: Filter, processes: list[Process]) -> Iterator[_Found]:
    """Find the misses of the part of a run that was stored before there was a `missed` table."""
    since = min(((own.attempt, own.start_step) for own in processes), default=None)
    parts = run.parts("events")
    if not any(since is None or (part.attempt, part.first_step) < since for part in parts):
        return
    tests = [attempt_condition(where), condition(where, "ranks")]
    tests.append(_place_condition(where, "modules", "exclude"))
    dropped = set()
    for row in run.rows(_EVENTS.format(" AND ".join(tests))):
        step, module = row["step"], row["module"]
        if (since and (row["attempt"], step) >= since) or not _is_covered(where, module):
            continue
        if row["kind"] == "step_dropped":
            dropped |= {step} if covers(where, "steps", step) else set()
        elif reaches(where, step):
            # These were told only the first time, so they may hold for every later step.
            cause = _EVENT_CAUSES.get(row["kind"], "unsupported")
            yield Miss(cause, row["message"], module, row["role"], step, None, 1), []
    if dropped:
        yield _any_layer_miss("dropped", "The store was behind.", dropped)


def _is_covered(where: Filter, module: str | None) -> bool:
    """Whether the filter covers an event's module. Events have no layer or component."""
    if module is None:
        return True
    place, components = describe(module), items(where, "components")
    in_layers = not where.layers if place.layer is None else covers(where, "layers", place.layer)
    return in_layers and (not components or place.component in components)


def _from_processes(run: RunReader, where: Filter, ended: list[Unstored]) -> Iterator[_Found]:
    repeats = run.repeats() if ended and where.attempt is None else ()
    for cause, words in _ENDINGS.items():
        lost = [
            (process, step)
            for process in ended
            for step in process.scheduled
            if process.cause == cause
            and covers(where, "steps", step)
            and not any(n > process.attempt and low <= step <= high for n, low, high in repeats)
        ]
        if lost:
            message = words.format(ranks=_name_ranks(process for process, _ in lost))
            yield _any_layer_miss(cause, f"{message}.", {step for _, step in lost})


def _any_layer_miss(cause: str, message: str, steps: set[int]) -> _Found:
    return Miss(cause, message, None, None, min(steps), max(steps), len(steps)), sorted(steps)


def _name_ranks(processes: Iterable[Unstored]) -> str:
    return f"rank {list_some(map(str, sorted({process.rank for process in processes})), 1)}"


def _miss_notes(misses: list[Miss]) -> list[str]:
    notes = [f"In any layer, {miss}." for miss in misses if miss.module is None][:_NOTED]
    if named := [miss for miss in misses if miss.module is not None]:
        first, others = named[0], len({miss.module for miss in named}) - 1
        more = f" Capture also missed records of {others:,} more layer{'s' * (others > 1)}."
        notes.append(f"In {first.module or 'the model itself'}, {first}.{more * bool(others)}")
    return notes
