"""Whether what an answer reads of a run has changed, and a memo that lasts until it has."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from numscope.analysis.engine.tasks import cache
from numscope.analysis.engine.tasks.summaries import step_summary
from numscope.store.answer_memo import once_per_answer
from numscope.store.read.run import RunReader

# What an answer may read, beside the run's tables.
HEARTBEATS, UNSTORED_STEPS, OTHER_RUNS = "heartbeats", "unstored steps", "other runs"
MAX_OTHER_RUNS = 100
# These grow all through a run, so they count only for what reads them. Other tables always count.
_GROWING = frozenset({"tensors", "scalars", "signals", "gradients", "sensitivity", "real_scales"})

# SQL conditions on `scalars`.
IS_SKIPPED_STEP = "name = 'skipped' AND value = 1"
IS_BAD_LOSS = "ends_with(name, 'loss') AND NOT isfinite(value)"
_FLAGGED = f"""
    SELECT DISTINCT attempt, step, {IS_SKIPPED_STEP} AS skipped FROM scalars
    WHERE {IS_SKIPPED_STEP} OR {IS_BAD_LOSS}
"""

Function = TypeVar("Function", bound=Callable[..., Any])


def data_version(run: RunReader, reads: Collection[str]) -> str:
    """A digest that changes whenever an answer could, if that answer reads only `reads`."""
    found: list[object] = [run.version(_GROWING.difference(reads))]
    if "tensors" in reads:
        # Of the scalars, which change all the time, only these affect an answer about tensors.
        found.append(flagged_steps(run))
    if UNSTORED_STEPS in reads:
        found += [own for own in run.processes().unstored() if own.cause != "running"]
    if HEARTBEATS in reads:
        found.append(run.live_status().heartbeats())
    if OTHER_RUNS in reads:
        latest = RunReader.open_all(run.files)[-MAX_OTHER_RUNS:]
        found += [data_version(other, ["scalars"]) for other in latest]
    return cache.digest(*found)


_version = once_per_answer(data_version)


def memoized(*reads: str, most: int = 16) -> Callable[[Function], Function]:
    """Keep a function's results until what it `reads` changes.

    Its first argument is a `RunReader` or a `Scope`, and the others are hashable.
    """

    def decorate(function: Function) -> Function:
        kept = functools.lru_cache(most)(lambda version, *arguments: function(*arguments))

        @functools.wraps(function)
        def call(source: Any, *arguments: Any) -> Any:
            run = source if isinstance(source, RunReader) else source.run
            return kept(_version(run, reads), source, *arguments)

        return call  # type: ignore[return-value]

    return decorate


@once_per_answer
def flagged_steps(run: RunReader) -> tuple[tuple[int, int, bool], ...]:
    """The steps that were skipped or had a NaN or inf loss, as (attempt, step, skipped)."""
    parts = run.part_names("scalars")
    return _query_flagged(run, cache.digest(parts)) if parts else ()


@functools.lru_cache(16)
def _query_flagged(run: RunReader, version: str) -> tuple[tuple[int, int, bool], ...]:
    return tuple(sorted(zip(*step_summary(run, _FLAGGED).to_pydict().values(), strict=True)))
