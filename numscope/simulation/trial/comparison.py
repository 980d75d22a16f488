"""Compares each recipe's losses with the baseline's, against the noise of harmless changes."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from numscope.simulation.trial.dependencies import MISSING
from numscope.simulation.trial.results import Outcome, RecipeTrial, TrialResult
from numscope.simulation.trial.runs import Ending, Record

MIN_STEPS, MIN_NOISE_RUNS = 20, 2
CONFIDENCE = 0.95
# The limit is a share of the loss, but within these shares of the loss's fall. Else a stall would
# be level where the loss falls little, and a trifle would be behind where it falls to zero.
LEAST_OF_FALL, MOST_OF_FALL = 0.005, 0.1
# Within the limit, a clear gap of this share of the loss is still not level.
MOST_OF_LOSS = 0.1
# The loss has fallen if it has by so many standard errors.
CLEAR_FALL = 3

_SOURCES = (".py", ".yaml", ".yml", ".json", ".toml")
_NOT_FINITE = "The loss turns NaN or inf with no rounding at all. Mend that first."
_UNSTABLE = "A harmless perturbation also makes training diverge or stop, so it is unstable."
_PHRASES = {
    Outcome.LEVEL: ("{} is level with the baseline.", "{} are level with the baseline."),
    Outcome.BEHIND: ("{} falls behind.", "{} fall behind."),
    Outcome.DIVERGED: ("{} diverges.", "{} diverge."),
    Outcome.CANNOT_TELL: ("The trial cannot tell for {}.",) * 2,
    Outcome.FAILED: ("{} failed to run.",) * 2,
    Outcome.NOT_RUN: ("{} has not run.", "{} have not run."),
}


def compare(
    baseline: Record | None,
    noise_runs: Sequence[Record],
    recipes: Sequence[tuple[str, Record | None]],
    tolerance: float,
) -> TrialResult:
    """Judge each recipe. A run that has not ended is None. `tolerance` is in percent."""
    reference = _Reference(baseline, noise_runs, tolerance)
    rows = tuple(reference.judge(name, record) for name, record in recipes)
    sentences = []
    for outcome, phrases in _PHRASES.items():
        names = list(dict.fromkeys(row.recipe for row in rows if row.verdict is outcome))
        if names:
            listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            sentences.append(phrases[len(names) > 1].format(listed))
    return TrialResult(
        answer=" ".join(sentences),
        recipes=rows,
        steps=len(reference.losses),
        compared_steps=reference.window,
        baseline_loss=reference.loss,
        limit=reference.limit,
        baseline_losses=tuple(baseline.losses if baseline else ()),
        noise_losses=tuple(tuple(record.losses) for record in reference.noise_runs),
    )


def find_obstacle(baseline: Record, noise_runs: Sequence[Record]) -> str | None:
    """Return why no recipe can be compared with this baseline, if so."""
    if baseline.stopped_on_nan:
        return _NOT_FINITE
    if not baseline.is_result:
        return "The baseline, which rounds nothing, failed."
    if None in baseline.losses:
        return (
            f"Step {baseline.losses.index(None)} has no loss: the script did not call backward on "
            "a single number. Have it call loss.backward()."
        )
    if not np.isfinite(_curve(baseline)[-_window(len(baseline.losses)) :]).all():
        return _NOT_FINITE
    mismatches = (find_mismatch(baseline, record) for record in noise_runs if record.is_result)
    return next(filter(None, mismatches), None)


def find_mismatch(baseline: Record, other: Record) -> str | None:
    """Return how a run's code, start or data differ from the baseline's, if they do."""
    for key, state in baseline.dependencies.items():
        states = {state, other.dependencies.get(key, state)}
        if key.endswith(_SOURCES) and len(states - {MISSING}) > 1:
            return f"{key.partition(':')[2]} was edited between two runs. Run the trial again."
    if other.start != baseline.start:
        return (
            "The runs do not start from the same weights. Give the script a fixed seed, and keep "
            "it from loading a checkpoint that changes."
        )
    for step, (ours, theirs) in enumerate(zip(baseline.inputs, other.inputs, strict=False)):
        if ours != theirs:
            return (
                f"The runs do not get the same data: the model's inputs differ on step {step}. "
                "Give the data a fixed seed and order. Inputs must not depend on the weights."
            )
    return None


class _Reference:
    """The baseline and the noise runs."""

    def __init__(
        self, baseline: Record | None, noise_runs: Sequence[Record], tolerance: float
    ) -> None:
        self._baseline, self._tolerance = baseline or Record(), tolerance
        self.obstacle = find_obstacle(baseline, noise_runs) if baseline else None
        self.losses = _curve(self._baseline)
        self.window = _window(len(self.losses))
        self.loss: float | None = None
        self.limit: float | None = None
        self.noise_runs: list[Record] = []
        if baseline is None or self.obstacle:
            return
        whole = [r for r in noise_runs if r.is_result and len(r.losses) == len(self.losses)]
        self.noise_runs = [r for r in whole if np.isfinite(self._last(_curve(r))).all()]
        self._is_unstable = len(self.noise_runs) < sum(r.is_result for r in noise_runs)
        self.loss = float(self._last(self.losses).mean())
        self._fall = self._measure_fall(self.loss)
        self.limit = tolerance / 100 * abs(self.loss)
        if self._fall:
            least, most = (tolerance * self._fall * s for s in (LEAST_OF_FALL, MOST_OF_FALL))
            self.limit = min(max(self.limit, least), most)

    def judge(self, name: str, record: Record | None) -> RecipeTrial:
        row = functools.partial(
            RecipeTrial, recipe=name, losses=tuple(record.losses if record else ())
        )
        if self.obstacle:
            return row(verdict=Outcome.CANNOT_TELL, reason=self.obstacle)
        if record is None or self.limit is None:
            return row(verdict=Outcome.NOT_RUN, reason="The trial stopped before this run ended.")
        if not record.is_result:
            return row(verdict=Outcome.FAILED, reason=record.error)
        losses, is_short = _curve(record), len(record.losses) < len(self.losses)
        mismatch = find_mismatch(self._baseline, record)
        # If one rank stops on NaN, the others are ended, and their digests are lost.
        if record.start != self._baseline.start and not record.stopped_on_nan:
            return row(verdict=Outcome.CANNOT_TELL, reason=str(mismatch))
        if (step := self._find_divergence(record)) is not None:
            verdict, reason = Outcome.DIVERGED, f"Its loss is NaN or inf from step {step} on."
            if self._is_unstable:
                verdict, reason = Outcome.CANNOT_TELL, f"{reason} {_UNSTABLE}"
            noise = self._noise(np.zeros(1))
            return row(
                verdict=verdict, reason=reason, loss=math.inf, loss_gap=math.inf, noise=noise
            )
        if mismatch:
            return row(verdict=Outcome.CANNOT_TELL, reason=mismatch)
        if is_short or None in record.losses:
            reason = (
                f"It has a loss on only {np.isfinite(losses).sum()} of {len(self.losses)} steps."
            )
            return row(verdict=Outcome.CANNOT_TELL, reason=reason)
        losses = self._last(losses[: len(self.losses)])
        if not np.isfinite(losses).all():
            reason = "Its loss is NaN or inf on some of the last steps. Try more steps."
            return row(verdict=Outcome.CANNOT_TELL, reason=reason)
        gaps = losses - self._last(self.losses)
        gap, noise = float(gaps.mean()), self._noise(gaps)
        verdict, reason = self._decide(record, gap, noise, self.limit)
        return row(
            verdict=verdict, reason=reason, loss=float(losses.mean()), loss_gap=gap, noise=noise
        )

    def _decide(
        self, record: Record, gap: float, noise: float | None, limit: float
    ) -> tuple[Outcome, str]:
        if (doubt := self._find_doubt(record)) or noise is None:
            return Outcome.CANNOT_TELL, doubt or (
                "There is no noise floor: too few of the noise runs finished, or their "
                "perturbation changed nothing."
            )
        if gap - noise > limit:
            lost = f", or {gap / self._fall:.0%} of the baseline's fall" if self._fall else ""
            return Outcome.BEHIND, f"It ends {gap:.3g} behind{lost}."
        if not self._fall:
            return Outcome.CANNOT_TELL, (
                "The baseline's loss does not fall clearly, so even a stalled run would keep up. "
                "Try more steps."
            )
        if record.misses:
            return Outcome.CANNOT_TELL, f"Not all was rounded: {' '.join(record.misses)}"
        share = gap / abs(self.loss) if self.loss else math.inf
        if gap + noise <= limit and gap > noise and share > MOST_OF_LOSS * self._tolerance:
            return Outcome.CANNOT_TELL, (
                f"Its loss is {share:.0%} above the baseline's, though that is little beside how "
                "far both fell. If the last of the loss matters to you, it is behind."
            )
        if gap + noise <= limit:
            side = "within" if abs(gap) <= noise else "beyond"
            return Outcome.LEVEL, f"The gap is {side} the noise, and safely under the limit."
        if abs(gap) <= noise:
            return Outcome.CANNOT_TELL, (
                "The gap is within the noise, but the noise could hide one above the limit. Try "
                "more steps, or more noise runs."
            )
        return Outcome.CANNOT_TELL, (
            "The gap is beyond the noise, but near the limit. Try more steps, or more noise runs."
        )

    def _find_doubt(self, record: Record) -> str | None:
        """Return why a gap, though it can be measured, settles nothing."""
        steps = len(self.losses)
        if not record.has_rounded or record.losses == self._baseline.losses:
            return "It changes nothing in this script, so its run is the baseline's."
        if steps < MIN_STEPS:
            cause = "The script ends after" if self._baseline.ending is Ending.EARLY else "It ran"
            return f"{cause} {steps} steps, and a verdict needs at least {MIN_STEPS}."
        if self._baseline.ending is Ending.EARLY:
            return f"The script ends after {steps} steps. Train longer, or ask for --steps {steps}."
        if not all(self._baseline.inputs):
            return "The model's inputs hold no tensor of data, so the data cannot be compared."
        return _UNSTABLE if self._is_unstable else None

    def _find_divergence(self, record: Record) -> int | None:
        """Return the step from which a run has no finite loss."""
        finite = [loss is None or math.isfinite(loss) for loss in record.losses]
        if not record.stopped_on_nan and (not finite or finite[-1]):
            return None
        return max((step + 1 for step, is_finite in enumerate(finite) if is_finite), default=0)

    def _noise(self, gaps: np.ndarray) -> float | None:
        """Return the bound on a harmless run's gap, for a recipe with these last steps' gaps."""
        own = np.array([self._last(_curve(r) - self.losses).mean() for r in self.noise_runs])
        if len(own) < MIN_NOISE_RUNS or not own.any():
            return None
        # Rounding in fprop also shakes each step's loss, which a noise run's perturbation does not.
        scatter = _bound(_step_variance(gaps) / len(gaps), max(1, len(gaps) - 1))
        return math.hypot(_bound(float(np.mean(own**2)), len(own)), scatter)

    def _measure_fall(self, loss: float) -> float:
        """Return how far the baseline's loss falls, or 0 if the batches' scatter explains it."""
        finite, scatter = (
            self.losses[np.isfinite(self.losses)],
            _step_variance(self._last(self.losses)),
        )
        # The fewest first steps that show it, as a loss falls fastest at its start.
        for count in range(1, self.window + 1):
            fall = float(finite[:count].mean()) - loss
            if fall > 2 * CLEAR_FALL * math.sqrt(scatter * (1 / count + 1 / self.window)):
                return fall
        is_clear = fall > CLEAR_FALL * math.sqrt(scatter * 2 / self.window)
        return fall if is_clear else 0.0

    def _last(self, losses: np.ndarray) -> np.ndarray:
        return losses[-self.window :]


def _curve(record: Record) -> np.ndarray:
    return np.array(record.losses, dtype=np.float64)


def _window(steps: int) -> int:
    return math.ceil(steps / 4)


def _bound(variance: float, samples: int) -> float:
    """Return Student's two-sided bound, for a variance that was estimated from so many samples."""
    return float(stdtrit(samples, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)


def _step_variance(values: np.ndarray) -> float:
    """Return the variance of single steps around a trend, from the changes between neighbours."""
    return float(np.mean(np.diff(values) ** 2) / 2) if len(values) > 1 else 0.0
