"""The steps that a GradScaler skipped, and the one rule for which gradients it threw away."""

from numscope.analysis.engine.versions import flagged_steps
from numscope.schema.records import Run
from numscope.store.read.run import RunReader
from numscope.store.read.store import Store

# Pairs of an attempt and a step, in order.
Skipped = tuple[tuple[int, int], ...]


def skipped_steps(run: RunReader | Store, info: Run | None = None) -> Skipped:
    """The steps, of any attempt, whose update was skipped."""
    if isinstance(run, Store):  # TRANSITIONAL: the form (store, run), with its two annotations.
        run = RunReader.open(run.files, info.run if info else None)
    return tuple((attempt, step) for attempt, step, skipped in flagged_steps(run) if skipped)


def discarded_sql(skipped: Skipped) -> str:
    """An SQL condition on `tensors`: the row is a gradient that the GradScaler threw away.

    A NaN or an inf under a loss scale shows that even before the step's scalars are stored.
    """
    by_attempt: dict[int, list[str]] = {}
    for attempt, step in skipped:
        by_attempt.setdefault(attempt, []).append(str(step))
    tests = [f"attempt = {n} AND step IN ({', '.join(own)})" for n, own in by_attempt.items()]
    return f"(loss_scale IS NOT NULL AND ({' OR '.join(['nans + infs > 0', *tests])}))"
