"""The pass rule for CI: a run fails, cannot be judged, or passes."""

import collections
import re
import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from numscope.analysis.engine import Result, Scope, public_analysis
from numscope.analysis.engine.completeness import Completeness, Miss
from numscope.analysis.engine.filters import MAX_STARS, glob_for, steps_without
from numscope.analysis.engine.non_finite import NonFinite
from numscope.analysis.engine.schemes import Recipes
from numscope.analysis.precision.overflow import Exact
from numscope.analysis.precision.verdicts import Thresholds, Verdict, VerdictResult, verdicts
from numscope.config.options import Option
from numscope.schema.naming import natural_order

Outcome = Literal["passed", "failed", "unknown"]
_STATUSES: dict[Outcome, int] = {"passed": 0, "failed": 1, "unknown": 2}
# More layers than this, with names that differ only in their numbers, get one glob if they can.
_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class CheckResult(Result):
    outcome: Outcome
    passed: bool
    # What `numscope check` exits with: 0, 1 or 2.
    status: int
    # The outcome and its reasons, in sentences.
    summary: str
    # Options that leave out what is unknown, quoted for a shell. None if nothing is unknown, or if
    # nothing would be left.
    leave_out: str | None
    thresholds: Thresholds
    checked: int
    failures: tuple[Verdict, ...]
    unknowns: tuple[Verdict, ...]
    non_finite: NonFinite | None
    misses: tuple[Miss, ...]


@public_analysis
def check(
    scope: Scope,
    thresholds: Thresholds | None = None,
    *,
    recipes: Recipes = None,
    exact: Exact = False,
    fail_on: Annotated[
        str, Option("The least verdict that fails", Literal["marginal", "unsafe"])
    ] = "unsafe",
) -> CheckResult:
    """Fail on an unsafe verdict or a NaN. Otherwise, pass only if nothing is unknown."""
    found = verdicts.on(scope, thresholds, recipes=recipes, exact=exact)
    failures = tuple(v for v in found.verdicts if v.seen in ("unsafe", fail_on))
    unknowns = tuple(v for v in found.verdicts if v.verdict == "unknown")
    unjudged = [name for name in found.recipes if recipes and not any(found.counts[name].values())]
    count = f"of {len(found.verdicts):,} verdicts are"
    failing = f"{len(failures):,} {count} {fail_on}{' or unsafe' * (fail_on == 'marginal')}."
    doubts = [f"{len(unknowns):,} {count} unknown."] * bool(unknowns)
    doubts += scope.completeness.doubts
    for name in found.recipes:
        gap = {module for own in found.gaps if own.recipe == name for module in own.incomplete}
        if layers := [v.module for v in unknowns if v.recipe == name and v.module in gap]:
            doubts.append(
                f"{name} could not be measured on {len(layers):,} layers, such as {layers[0]!r}."
            )
    if not found.verdicts:
        doubts.append(f"Run {found.run!r} has nothing to check: no recipe was measured on it.")
    elif unjudged:
        doubts.append(f"There is nothing to check for {', '.join(unjudged)}.")

    outcome: Outcome
    leave_out = None
    if failures or found.non_finite:
        outcome, reasons = "failed", [failing] * bool(failures)
        reasons += [f"NaN or inf arose. {own.message}" for own in [found.non_finite] if own]
        summary = " ".join(["Failed:", *reasons, *doubts[: bool(unknowns)]])
    elif doubts:
        outcome, options = "unknown", _options_that_leave_out(scope, found, unjudged)
        leave_out = shlex.join(word for pair in options for word in pair) or None
        given = {"--steps": scope.where.steps, "--recipes": recipes}
        replaced = " and ".join(flag for flag, _ in options if given.get(flag))
        advice = (
            f"To leave that out on purpose, {f'drop your {replaced} and ' * bool(replaced)}add: "
            f"{leave_out}"
            if options
            else "Leaving that out would leave nothing to check, so capture the run again."
        )
        summary = " ".join(["Not passed:", *doubts, advice])
    else:
        outcome, summary = "passed", f"Passed: {failing}"
    return CheckResult(
        run=found.run,
        steps=found.steps,
        notes=found.notes,
        outcome=outcome,
        passed=outcome == "passed",
        status=_STATUSES[outcome],
        summary=summary,
        leave_out=leave_out,
        thresholds=found.thresholds,
        checked=len(found.verdicts),
        failures=failures,
        unknowns=unknowns,
        non_finite=found.non_finite,
        misses=found.misses,
    )


def _options_that_leave_out(
    scope: Scope, found: VerdictResult, unjudged: list[str]
) -> list[tuple[str, str]]:
    """Find flags that leave out what is unknown. There are none if nothing would be left."""
    missing, layers = scope.completeness, {verdict.module for verdict in found.verdicts}
    missed = {miss.module for miss in missing.misses if miss.module is not None}
    unmeasured = {gap.recipe: set(gap.incomplete) for gap in found.gaps}
    hopeless = set(unjudged) | {
        name
        for name, modules in unmeasured.items()
        if all(v.module in modules | missed for v in found.verdicts if v.recipe == name)
    }
    recipes = [name for name in found.recipes if name not in hopeless]
    unknown = {(v.module, v.recipe) for v in found.verdicts if v.verdict == "unknown"}
    modules = missed | {
        module
        for name in recipes
        for module in unmeasured.get(name, ())
        if (module, name) in unknown
    }
    steps = _whole_steps(scope, missing)
    if not recipes or layers <= modules or steps == "":
        return []
    options = [("--recipes", ",".join(recipes))] * bool(hopeless)
    options += [("--steps", steps)] if steps else []
    return options + [("--exclude", ",".join(_globs(modules, layers)))] * bool(modules)


def _whole_steps(scope: Scope, missing: Completeness) -> str | None:
    """Write the steps that lack no record as text. It is None if that is all, and empty if none."""
    end = missing.unsure_from
    if not missing.lost_steps and end is None:
        return None
    whole = [s for s in scope.steps if s not in missing.lost_steps and (end is None or s < end)]
    return steps_without(scope.where, missing.lost_steps, end, whole) if whole else ""


def _globs(modules: set[str], layers: set[str]) -> list[str]:
    """Make globs that match these modules, and no other of the layers."""
    alike = collections.defaultdict(list)
    for module in sorted(modules, key=natural_order):
        alike[re.sub(r"\d+", "*", glob_for(module))].append(glob_for(module))
    others, found = layers - modules, []
    for glob, own in alike.items():
        fits = len(own) > _NAMED and glob.count("*") <= MAX_STARS
        found += [glob] if fits and not any(fnmatchcase(name, glob) for name in others) else own
    return found
