"""The steps that a GradScaler skipped, and the one rule for which gradients it threw away."""

from numscope.analysis.engine.scalars import cached_query
from numscope.schema.records import Run
from numscope.store.read.store import Store

# Pairs of an attempt and a step, in order.
Skipped = tuple[tuple[int, int], ...]

_SKIPPED = """
    SELECT DISTINCT attempt, step FROM scalars WHERE name = 'skipped' AND value = 1 ORDER BY ALL
"""


def skipped_steps(store: Store, run: Run) -> Skipped:
    """The steps, of any attempt, whose update was skipped."""
    if not (found := cached_query(store, run, _SKIPPED)):
        return ()
    return tuple(zip(found["attempt"].to_pylist(), found["step"].to_pylist(), strict=True))


def discarded_sql(skipped: Skipped) -> str:
    """A condition on `tensors`: the row is a gradient that the GradScaler threw away.

    An overflow tells that by itself, also before the step's scalars are stored.
    """
    by_attempt: dict[int, list[str]] = {}
    for attempt, step in skipped:
        by_attempt.setdefault(attempt, []).append(str(step))
    tests = [f"attempt = {n} AND step IN ({', '.join(own)})" for n, own in by_attempt.items()]
    return f"(loss_scale IS NOT NULL AND ({' OR '.join(['nans + infs > 0', *tests])}))"
