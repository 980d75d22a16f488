"""Applies a kind's rule, makes one diagnosis of all that it finds, and puts causes first."""

import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from numscope.diagnoses.records import Diagnosis, Finding, Kind, Measured, Plot, Unchecked
from numscope.diagnoses.series import Series
from numscope.display.text import list_some
from numscope.schema.naming import natural_order

PLOTTED_POINTS = 400
# An incident, such as a bad batch, is no cause of what begins more steps than this after it.
AFTERMATH = 200
FAILED = "Its rule failed"


def apply_rule(kind: Kind, measured: Measured) -> tuple[list[Finding], list[Unchecked]]:
    """Return what a rule finds, the earliest first, and what it could not check."""
    found: list[Finding | Unchecked] = [Unchecked(kind.needs)] if kind.needs else []
    if any(measured.values()):
        try:
            with np.errstate(all="ignore"):
                found = list(kind.find(measured))
            if not all(map(_is_answer, found)):
                raise TypeError("it must yield Finding(series, step, evidence), or Unchecked")
        except Exception as error:
            found = [Unchecked(f"{FAILED} with {type(error).__name__}: {error}.")]
    findings = [each for each in found if isinstance(each, Finding)]
    findings.sort(key=lambda f: (f.step, -f.severity, natural_order(f.series.module)))
    reasons = dict.fromkeys(each.reason for each in found if isinstance(each, Unchecked))
    return findings, [Unchecked(reason, kind.name) for reason in reasons]


def _is_answer(found: object) -> bool:
    if isinstance(found, Finding):
        return isinstance(found.series, Series) and isinstance(found.step, numbers.Real)
    return isinstance(found, Unchecked)


def make_diagnosis(kind: Kind, findings: list[Finding]) -> Diagnosis:
    """Blame the first finding, and count the others."""
    first, evidence = findings[0], findings[0].evidence
    modules = tuple(dict.fromkeys(finding.series.module for finding in findings))
    if kind.recurs and (later := sorted({f.step for f in findings} - {first.step})):
        listed = list_some(f"{step:,}" for step in later)
        evidence += f" It happened again on step{'s' * (len(later) > 1)} {listed}."
    elif others := len(modules) - 1:
        verb = "layers show" if others > 1 else "layer shows"
        evidence += f" {others:,} other {verb} the same."
    return Diagnosis(
        kind=kind.name,
        module=first.series.module,
        step=int(first.step),
        detected_step=int(min(max(f.step, f.detected_step or f.step) for f in findings)),
        evidence=evidence,
        remedy=first.remedy or kind.remedy,
        modules=modules,
        plot=_plot(first, first.label or kind.label),
    )


def causes_first(found: Sequence[Diagnosis], kinds: Mapping[str, Kind]) -> tuple[Diagnosis, ...]:
    """Order diagnoses by when they began, but put each after any that may have caused it.

    Signals are sampled, so a cause need only have begun by the time that its symptom was plain.
    """

    def is_over(incident: Diagnosis, by: Diagnosis) -> bool:
        recurs = incident.kind in kinds and kinds[incident.kind].recurs
        return recurs and incident.step + AFTERMATH < by.step

    def causes(cause: Diagnosis, symptom: Diagnosis) -> bool:
        leads = cause.kind in kinds and symptom.kind in kinds[cause.kind].leads_to
        return leads and cause.step <= symptom.detected_step and not is_over(cause, symptom)

    def goes_before(cause: Diagnosis, symptom: Diagnosis) -> bool:
        # Two that may each have caused the other go by when they began.
        return causes(cause, symptom) and not causes(symptom, cause)

    def turn(own: Diagnosis) -> tuple[bool, int, int]:
        has_passed = all(is_over(own, other) for other in found if other is not own)
        return has_passed, own.step, own.detected_step

    waiting, ordered = sorted(found, key=turn), list[Diagnosis]()
    while waiting:
        free = (d for d in waiting if not any(goes_before(c, d) for c in waiting))
        waiting.remove(chosen := next(free, waiting[0]))
        cause = next((c.kind for c in ordered if causes(c, chosen)), None)
        ordered.append(dataclasses.replace(chosen, symptom_of=cause))
    return tuple(ordered)


def to_json(diagnosis: Diagnosis) -> str:
    return json.dumps(dataclasses.asdict(diagnosis))


def from_json(text: str) -> Diagnosis:
    fields = json.loads(text, object_hook=_with_tuples)
    return Diagnosis(**fields | {"plot": Plot(**fields["plot"])})


def _with_tuples(fields: dict[str, object]) -> dict[str, object]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}


def _plot(finding: Finding, label: str) -> Plot:
    steps, values = np.asarray(finding.series.steps), np.asarray(finding.series.values, float)
    shown = np.flatnonzero(np.isfinite(values))
    if len(shown) > PLOTTED_POINTS:
        # Each stretch keeps its lowest and its highest point, so that no spike is lost.
        stretches = np.array_split(shown, PLOTTED_POINTS // 2 - 2)
        extremes = [own[pick(values[own])] for own in stretches for pick in (np.argmin, np.argmax)]
        shown = np.unique([*extremes, shown[0], shown[-1], *shown[steps[shown] == finding.step]])
    limit = None if finding.limit is None else float(finding.limit)
    return Plot(label, tuple(steps[shown].tolist()), tuple(values[shown].tolist()), limit)
