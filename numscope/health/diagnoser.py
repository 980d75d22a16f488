"""Diagnoses a run while it trains, from the records that pass through the writer's thread."""

import math
import operator
import threading
import time
from collections import defaultdict, namedtuple
from collections.abc import Iterator
from typing import Any

import numpy as np

from numscope.config.settings import Settings
from numscope.diagnoses.judge import FAILED, apply_rule, make_diagnosis, to_json
from numscope.diagnoses.kinds import KINDS
from numscope.diagnoses.records import Diagnosis, Kind
from numscope.diagnoses.series import Series
from numscope.errors import InputError, did_you_mean
from numscope.health.alerter import Alerter
from numscope.schema import records
from numscope.schema.jobs import Identity
from numscope.tracing.error_log import log

# A series keeps so many of its first points, and so many of its latest.
FIRST_POINTS, LATEST_POINTS = 32, 160
# In a model of many layers, a measure's series share so many points, but each keeps a few.
MEASURE_POINTS, FEWEST_POINTS = 16_000, 9
# Rules hold the GIL, so they get this share of the time, and may save up so many seconds.
TIME_SHARE, SAVED_SECONDS = 0.005, 0.1
# An incident is judged within so many steps even so, or it would drop out of the latest points.
LONGEST_WAIT = 50

_TABLES: dict[type, str] = {
    records.Scalar: "scalars",
    records.Event: "events",
    records.Signal: "signals",
    records.GradientPiece: "gradients",
    records.RealScale: "real_scales",
}
# The column that tells most measures of a table apart, where that is not `role`.
_SORTED_BY = dict.fromkeys(["scalars", "signals", "statistics"], "name")
_SORTED_BY |= {"events": "kind", "gradients": "level"}


def alerting_kinds(settings: Settings) -> dict[str, Kind]:
    """Return the kinds that are to be raised as alerts."""
    wanted = settings.alerts.diagnoses
    names = list(KINDS) * wanted if isinstance(wanted, bool) else wanted
    for name in names:
        if name not in KINDS:
            advice = did_you_mean(name, KINDS) or f" The kinds: {', '.join(KINDS)}."
            raise InputError(f"alerts.diagnoses names {name!r}, which is no kind.{advice}")
    return {name: KINDS[name] for name in names}


def _row_of(*kinds: type) -> Any:
    """Make a type of row that reads each column from the first of several records that has it."""
    parts = {f"part{index}": kind for index, kind in enumerate(kinds)}
    columns = {
        name: property(operator.attrgetter(f"{part}.{name}"))
        for part, kind in reversed(parts.items())
        for name in dir(kind)
        if not name.startswith("_")
    }
    return type("Row", (namedtuple("Parts", parts),), columns | {"__slots__": ()})


_Statistic = namedtuple("_Statistic", ["name", "value"])
_TensorRow = _row_of(records.Site, records.Summary)
_ErrorRow = _row_of(records.QuantizationStats, records.Site)
_StatisticRow = _row_of(_Statistic, records.Site)


class _Gatherer:
    """Merges rows into the series of one measure, as SQL does for a store."""

    def __init__(self, kind: Kind, key: str) -> None:
        self.kind, self.measure = kind.name, (measure := kind.measures[key])
        self._accepted = list(measure.accepted.items())
        self._trigger = kind.triggers.get(key, math.inf) if kind.triggers else -math.inf
        # For each series and step: the value that sets `kept`, the sum, the count, and `kept`.
        self._points: dict[tuple[Any, ...], dict[int, list[Any]]] = defaultdict(dict)
        self._sign = -1 if measure.merge == "min" else 1

    def add(self, row: Any) -> bool:
        """Take a row if it is one of the measure's, and return whether the rule is now due."""
        for column, values in self._accepted:
            if getattr(row, column, None) not in values:
                return False
        measure = self.measure
        for column, bound in measure.above.items():
            if (own := getattr(row, column, None)) is None or not own > bound:
                return False
        value = getattr(row, measure.column, None)
        divisor = getattr(row, measure.over, None) if measure.over else 1
        if value is None or not divisor or not math.isfinite(value := value / divisor):
            return False
        key = getattr(row, "module", None) or "", *(getattr(row, c, None) for c in measure.by)
        points = self._points[key]
        point = points.setdefault(row.step, [-math.inf, 0.0, 0, None])
        if self._sign * value > point[0]:
            point[0] = self._sign * value
            point[3] = tuple(getattr(row, column, None) for column in measure.keep)
        point[1] += value
        point[2] += 1
        share = max(FEWEST_POINTS, MEASURE_POINTS // len(self._points))
        while len(points) > (most := min(share, FIRST_POINTS + LATEST_POINTS)):
            del points[sorted(points)[min(FIRST_POINTS, most // 3)]]
        return value >= self._trigger

    def series(self, before: float) -> Iterator[Series]:
        measure = self.measure
        for (module, *labels), points in self._points.items():
            if steps := sorted(step for step in points if step < before):
                extremes, sums, counts, kept = zip(*map(points.__getitem__, steps), strict=True)
                if measure.merge in ("max", "min"):
                    values = self._sign * np.array(extremes)
                else:
                    values = np.array(sums) / (counts if measure.merge == "mean" else 1)
                yield Series(
                    module,
                    np.array(steps),
                    values,
                    dict(zip(measure.by, labels, strict=True)),
                    dict(zip(measure.keep, map(list, zip(*kept, strict=True)), strict=True)),
                )


class Diagnoser:
    """Raises each kind's diagnosis as an alert, once the step that shows it is over."""

    def __init__(self, kinds: dict[str, Kind], identity: Identity, alerter: Alerter) -> None:
        self._identity, self._alerter = identity, alerter
        alone = identity.world_size == 1
        self._kinds = {name: k for name, k in kinds.items() if alone or not k.needs_all_ranks}
        self._credit, self._credited = SAVED_SECONDS, time.monotonic()
        self._failed: set[str] = set()
        self._lock = threading.RLock()
        self._step = -1
        self._begin(identity.attempt)

    def see(self, record: records.Record) -> None:
        with self._lock:
            self._take(record)

    def flush(self) -> None:
        """Do nothing, as the latest step may have more records to come."""

    def finish(self) -> None:
        """Judge all steps. The writer must have no more records of this attempt to show."""
        with self._lock:
            for name in list(self._due):
                self._judge(self._kinds[name], math.inf)

    def _take(self, record: records.Record) -> None:
        place = record.site if isinstance(record, records.TensorRecord) else record
        if place.attempt < self._attempt:
            return
        if place.attempt > self._attempt:
            self.finish()
            self._begin(place.attempt)
        if place.step > self._step:
            self._step = place.step
            self._judge_within_budget()
        for table, row in self._rows(record):
            for gatherer in self._listening(table, getattr(row, _SORTED_BY.get(table, "role"))):
                if gatherer.add(row):
                    self._due.setdefault(gatherer.kind, self._step)

    def _listening(self, table: str, word: str | None) -> list[_Gatherer]:
        """Return the gatherers that may want a row with this name or role."""
        if (table, word) not in self._listeners:
            self._listeners[table, word] = [
                gatherer
                for own in self._gatherers.values()
                for gatherer in own.values()
                if gatherer.measure.table == table
                and word in gatherer.measure.accepted.get(_SORTED_BY.get(table, "role"), [word])
            ]
        return self._listeners[table, word]

    def _begin(self, attempt: int) -> None:
        self._attempt = attempt
        self._step = -1
        self._gatherers = {
            name: {key: _Gatherer(kind, key) for key in kind.measures}
            for name, kind in self._kinds.items()
        }
        self._listeners: dict[tuple[str, str | None], list[_Gatherer]] = {}
        # The kinds with new points, and since which step. Those that have waited longest are first.
        self._due: dict[str, int] = {}
        # For each kind that has been raised, the step of its latest finding.
        self._raised: dict[str, int] = {}

    def _rows(self, record: records.Record) -> Iterator[tuple[str, Any]]:
        if isinstance(record, records.TensorRecord):
            yield "tensors", _TensorRow(record.site, record.summary)
            for error in (
                record.errors if self._listening("format_errors", record.site.role) else ()
            ):
                yield "format_errors", _ErrorRow(error, record.site)
            for statistic in record.statistics:
                yield "statistics", _StatisticRow(_Statistic(*statistic), record.site)
        elif table := _TABLES.get(type(record)):
            yield table, record

    def _judge_within_budget(self) -> None:
        now = time.monotonic()
        self._credit = min(SAVED_SECONDS, self._credit + TIME_SHARE * (now - self._credited))
        self._credited = now
        while self._due and self._credit > 0:
            began = time.thread_time()
            self._judge(self._kinds[next(iter(self._due))], self._step)
            self._credit -= time.thread_time() - began
        for name, since in list(self._due.items()):
            if self._kinds[name].recurs and self._step - since >= LONGEST_WAIT:
                self._judge(self._kinds[name], self._step)

    def _judge(self, kind: Kind, before: float) -> None:
        del self._due[kind.name]
        own = self._gatherers[kind.name]
        findings, gaps = apply_rule(kind, {key: list(own[key].series(before)) for key in own})
        if gaps and gaps[0].reason.startswith(FAILED) and kind.name not in self._failed:
            self._failed.add(kind.name)
            log.warning("numscope: %s cannot be diagnosed. %s", kind.name, gaps[0].reason)
        if findings := [f for f in findings if f.step > self._raised.get(kind.name, -1)]:
            self._raised[kind.name] = findings[-1].step
            if not kind.recurs:
                self._gatherers[kind.name], self._listeners = {}, {}
            self._raise(make_diagnosis(kind, findings), self._step - (before < math.inf))

    def _raise(self, diagnosis: Diagnosis, step: int) -> None:
        where = self._attempt, step, self._identity.rank, time.time()
        event = records.Event(
            *where,
            diagnosis.kind,
            str(diagnosis),
            module=diagnosis.module,
            diagnosis=to_json(diagnosis),
        )
        if not self._alerter.raise_alert(event):
            self._alerter.store(event)
