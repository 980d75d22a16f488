"""Notices underflow or overflow that rises from one captured step to the next."""

import time
from collections.abc import Hashable
from dataclasses import dataclass

from numscope.capture.health.alarm import Alarm
from numscope.config.settings import Settings
from numscope.errors import InputError
from numscope.schema.records import Event, Record, Site, TensorRecord

# The share of a smaller tensor is mostly noise.
MIN_VALUES = 1000


def watched_recipes(settings: Settings) -> set[str]:
    """None by default: the losses of a recipe that is only being tried rise in healthy runs."""
    measured = {scheme.name for scheme in settings.schemes}
    wanted = {scheme.name for scheme in settings.alerts.recipes}
    if missing := sorted(wanted - measured):
        raise InputError(f"alerts names {missing[0]}, which is not measured. Add it to recipes.")
    return wanted


@dataclass
class _Share:
    step: int
    # The lowest mean of an earlier step, since the last alert.
    base: float | None = None
    total: float = 0.0
    count: int = 0


class Trends:
    def __init__(self, settings: Settings, recipes: set[str], alarm: Alarm) -> None:
        self._recipes, self._alarm = recipes, alarm
        self._rises = {"underflow": settings.alerts.underflow, "overflow": settings.alerts.overflow}
        self._shares: dict[Hashable, _Share] = {}

    def see(self, record: Record) -> None:
        if not isinstance(record, TensorRecord) or not record.site.training:
            return
        site, summary = record.site, record.summary
        # A gradient that overflowed under a loss scale is thrown away.
        for error in () if summary.nans or summary.infs else record.errors:
            if error.recipe in self._recipes and error.nonzero >= MIN_VALUES:
                for loss in filter(self._rises.get, self._rises):
                    self._compare(
                        site, error.recipe, error.axis, loss, getattr(error, f"{loss}_pct")
                    )

    def flush(self) -> None:
        """It holds nothing back."""

    def _compare(self, site: Site, recipe: str, axis: int | None, loss: str, now: float) -> None:
        key = site.module, site.role, site.name, site.expert, recipe, axis, loss
        share = self._shares.setdefault(key, _Share(site.step))
        if share.step != site.step:
            mean = share.total / share.count
            base = mean if share.base is None else min(share.base, mean)
            share = self._shares[key] = _Share(site.step, base)
        share.total, share.count = share.total + now, share.count + 1
        if share.base is None or now - share.base < self._rises[loss]:
            return
        message = (
            f"Step {site.step}: under {recipe}, {now:.3g}% of the {site.role} of "
            f"{site.module or 'the model'} would {loss}, up from {share.base:.3g}%."
        )
        when = site.attempt, site.step, site.rank, time.time()
        event = Event(
            *when, f"rising_{loss}", message, site.micro_batch, None, site.module, site.role
        )
        share.base = None
        if not self._alarm.sound(event):
            self._alarm.store(event)
