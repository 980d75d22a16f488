"""`stuck_moment`: Adam's second moment is kept in too few bits to decay."""

from collections.abc import Iterator

from numscope.diagnoses.kinds.optimizer_signals import (
    NEEDS,
    by_parameter,
    find_gaps,
    lasting,
    model_signal,
)
from numscope.diagnoses.records import Finding, Kind, Measured, Unchecked

# Of the values that should have decayed, the share that did not change.
STUCK = 0.75


def find(measured: Measured) -> Iterator[Finding | Unchecked]:
    for series in measured["stuck"]:
        if span := lasting(series, series.values >= STUCK, series.steps, 2):
            start, at = span
            detail = series.kept["detail"][at]
            evidence = (
                f"Since step {series.steps[start]:,}, Adam's second moment of "
                f"{series.labels['parameter']} ({detail}) has not decayed: "
                f"{series.values[at]:.0%} of the values that should have fallen on step "
                f"{series.steps[at]:,} were rounded back to what they were."
            )
            steps = series.steps[start], series.steps[at]
            yield Finding(series, steps[0], evidence, steps[1], series.values[at], STUCK)
    yield from find_gaps(measured, "moments", 0)
    if measured["stuck"] and max(map(len, measured["stuck"])) < 2:
        yield Unchecked(
            "The moments were sampled on too few steps. Train for longer, with watch=True."
        )


STUCK_MOMENT = Kind(
    "stuck_moment",
    {"stuck": by_parameter("stuck_moment_share"), "unread": model_signal("unread_moments")},
    find,
    remedy="Keep the optimizer's state in float32 or round it stochastically, or lower β₂ to 0.95.",
    needs=NEEDS,
    triggers={"stuck": STUCK},
    label="share of the moment that does not decay",
)
