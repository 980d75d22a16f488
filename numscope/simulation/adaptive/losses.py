"""Tells from each step's loss whether the run is diverging."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from numscope.simulation.adaptive.options import Options

# The recent loss is the lowest mean over so many windows, so that a slow rise is seen too.
RECENT_WINDOWS = 10
# Low precision returns only below this share of the limit that it was left at.
HYSTERESIS = 0.8
# Past this share of the limit a rise is under way, and the weights may be harmed already.
SUSPECT = 0.5


@dataclass(frozen=True)
class LossCheck:
    # Whether the state that the step began from is sound.
    good: bool
    # Whether the window's mean is well within the limit.
    calm: bool
    # Why the run counts as diverging, if it does.
    alarm: str | None = None


class LossChecker:
    def __init__(self, options: Options) -> None:
        self._window, self._threshold = options.window, options.threshold
        self._level = options.level
        self._losses: list[float] = []

    def observe(self, loss: float) -> LossCheck:
        if not math.isfinite(loss):
            return LossCheck(False, False, f"the loss is {loss}")
        earlier, window, level = self._losses, self._window, self._level
        self._losses = [*earlier, loss][-RECENT_WINDOWS * window :]
        mean = statistics.fmean(self._losses[-window:])
        if level is not None:
            alarm = f"the mean loss is {mean:.4g}, above the level of {level:.4g}"
            calm = mean <= level - (1 - HYSTERESIS) * abs(level)
            return LossCheck(max(loss, mean) <= level, calm, alarm if mean > level else None)
        if not earlier:
            return LossCheck(True, True)
        starts = range(max(1, len(earlier) - window + 1))
        recent = min(statistics.fmean(earlier[start : start + window]) for start in starts)
        rise, limit = mean - recent, self._threshold * abs(recent)
        return LossCheck(
            good=loss - recent <= limit and rise <= SUSPECT * limit,
            calm=rise <= HYSTERESIS * limit,
            alarm=f"the mean loss has risen from {recent:.4g} to {mean:.4g}"
            if rise > limit
            else None,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self._losses)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = list(state["losses"])
