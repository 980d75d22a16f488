"""What the kinds that read an optimizer's signals have in common."""

from collections.abc import Iterator

import numpy as np

from numscope.diagnoses.records import Measured, Unchecked
from numscope.diagnoses.series import Measure, Merge, Series, first_run

NEEDS = (
    "It needs captured steps, or watch=True, and an optimizer that holds the model's parameters or "
    "master copies of them in the same order."
)
# Small updates are meant while the learning rate rises, and below this share of its peak.
STEADY_SHARE = 0.3


def by_parameter(name: str, merge: Merge = "max") -> Measure:
    return Measure(
        "signals", where={"name": name}, by=("parameter",), merge=merge, keep=("detail",)
    )


def model_signal(name: str) -> Measure:
    return Measure("signals", where={"name": name})


STEADY = model_signal("steady_rate")


def steady_steps(measured: Measured) -> np.ndarray:
    """Return the sampled steps that lie after the warm-up, and before the rate has decayed."""
    found = (series.steps[series.values >= STEADY_SHARE] for series in measured.get("steady", ()))
    return next(found, np.zeros(0, int))


def lasting(
    series: Series, holds: np.ndarray, judged: np.ndarray, samples: int
) -> tuple[int, int] | None:
    """Find where `holds` is true on so many of the `judged` steps in a row.

    Return the index from which it had been true, and the index of the last of those steps.
    """
    if not holds.any():
        return None
    places = np.flatnonzero(np.isin(series.steps, judged))
    if len(places) < samples or (first := first_run(holds[places], samples)) is None:
        return None
    breaks = np.flatnonzero(~holds[: places[first]])
    return int(breaks[-1]) + 1 if len(breaks) else 0, int(places[first + samples - 1])


def find_gaps(measured: Measured, what: str, steady_samples: int) -> Iterator[Unchecked]:
    if any(series.values.min() for series in measured["unread"]):
        yield Unchecked(
            f"The optimizer's {what} could not be read for some parameters, as its state is "
            "quantized or of an unknown form."
        )
    if len(steady_steps(measured)) < steady_samples:
        yield Unchecked(
            "Too few steps were sampled between the warm-up and the decay of the learning rate. "
            "Train for longer, with watch=True."
        )
