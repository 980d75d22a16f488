"""The plot of a trial: each run's loss, and each recipe's gap against the noise."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from numscope.display.markup import COLOURS
from numscope.display.text import visible
from numscope.reports.charts import Chart

Losses = Sequence[float | None]

# A name with two dollar signs is no formula.
_STYLE: dict[Any, Any] = {"text.parse_math": False, "font.size": 8}
_DASHES = ("-", "--", "-.", ":")


def draw_loss_curves(
    title: str,
    baseline: Losses,
    noise_runs: Sequence[Losses],
    recipes: Sequence[tuple[str, Losses]],
    compared_steps: int,
    limit: float | None,
) -> Chart:
    """The gaps are running means over `compared_steps`, so each line ends at its `loss_gap`."""
    reference = _finite(baseline)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(7, 5), layout="constrained")
        losses, gaps = figure.subplots(2, 1, sharex=True)
        figure.suptitle(visible(title), wrap=True)
        lines, labels = losses.plot(reference, color="black", linewidth=2), ["baseline"]
        for number, own in enumerate(noise_runs):
            line = gaps.plot(_mean_gaps(own, reference, compared_steps), color="0.7", linewidth=1)
            lines, labels = (lines, labels) if number else (lines + line, [*labels, "noise runs"])
        for number, (name, own) in enumerate(recipes):
            style = {"color": COLOURS[number % len(COLOURS)], "linewidth": 1}
            style["linestyle"] = _DASHES[number % len(_DASHES)]
            lines += losses.plot(_finite(own), **style)
            labels.append(visible(name))
            gaps.plot(_mean_gaps(own, reference, compared_steps), **style)
        if limit:
            lines.append(gaps.axhspan(-limit, limit, color="#dcebfa", zorder=0))
            labels.append("limit")
            # Else a stalled run would flatten every other line.
            gaps.set_yscale("symlog", linthresh=limit)
            gaps.yaxis.set_major_formatter("{x:g}")
        losses.set_ylabel("Loss")
        gaps.set(xlabel="Step", ylabel=f"Gap to the baseline, mean of {compared_steps} steps")
        figure.legend(lines, labels, loc="outside right center", frameon=False)
    return Chart("loss", title, figure)


def _finite(losses: Losses) -> np.ndarray:
    values = np.array(losses, dtype=np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def _mean_gaps(losses: Losses, reference: np.ndarray, window: int) -> np.ndarray:
    steps = min(len(losses), len(reference))
    if not steps:
        return np.zeros(0)
    sums = np.convolve(_finite(losses)[:steps] - reference[:steps], np.ones(window))[:steps]
    return sums / np.minimum(np.arange(1, steps + 1), window)
