"""Which steps are captured."""

from numscope.config.settings import Settings
from numscope.config.values import Numbers
from numscope.errors import InputError

_EARLY_STEPS, _DEFAULT_EVERY = (1, 2, 4, 8, 16, 32, 64), 100


def is_due(step: int, every: int | None) -> bool:
    if every is not None:
        return step % every == 0
    # Ranges move most in the first steps.
    return step % _DEFAULT_EVERY == 0 or step in _EARLY_STEPS


def due_steps(first: int, last: int, every: int | None) -> list[int]:
    """The steps from `first` to `last`, both included, that the schedule captures."""
    gap = every or _DEFAULT_EVERY
    candidates = {*_EARLY_STEPS, *range(-(-first // gap) * gap, last + 1, gap)}
    return sorted(step for step in candidates if first <= step <= last and is_due(step, every))


def check_step_ranges(settings: Settings) -> None:
    """Refuse a range of steps that holds no captured step, as it would record nothing."""
    ranges = {f"steps of {pattern!r}": s.steps for pattern, s in (settings.layers or {}).items()}
    for name, steps in (ranges | {"raw_steps": settings.raw_steps}).items():
        if steps and not _holds_due_step(steps, settings.every):
            raise InputError(
                f"No step in {name} ({steps}) is captured. Set `every` so that one is."
            )


def _holds_due_step(steps: Numbers, every: int | None) -> bool:
    # Any stretch as long as the gap holds a captured step.
    gap = every or _DEFAULT_EVERY
    ends = ((low, low + gap if high is None else min(high, low + gap)) for low, high in steps.spans)
    return any(due_steps(first, last, every) for first, last in ends)
