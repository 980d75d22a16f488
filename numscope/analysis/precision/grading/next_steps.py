"""The commands that follow from an answer, ready to paste."""

import dataclasses
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numscope.analysis.engine import Filter, Scope
from numscope.analysis.engine.filters import items, steps_without
from numscope.analysis.engine.non_finite import NonFinite
from numscope.analysis.engine.schemes import HIGH_BITS, find_scheme, mean_bits
from numscope.analysis.precision.grading.answer import first_non_finite, is_safe_in_part
from numscope.analysis.precision.grading.evidence import unfollowed_fields
from numscope.analysis.precision.grading.recipes import Judged
from numscope.analysis.precision.grading.results import NextStep, RecipeVerdict, Thresholds
from numscope.analysis.precision.grading.roll_up import exact_globs
from numscope.formats import Gemm
from numscope.formats.definitions import find_defined
from numscope.store.read.run import RunReader

SCRIPT, PLAN_FILE = "train.py", "plan.yaml"
TRIAL_STEPS, SHORTEST_TRIAL, CAPTURED_STEPS = 200, 20, 3
# A command with more globs than this is not worth pasting.
_MAX_GLOBS = 12


def option_words(options: Filter | Thresholds) -> list[str]:
    """Write the fields that are set as flags of the command line."""
    words = []
    for name, value in dataclasses.asdict(options).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value not in (None, ()):
            words += _flag(flag, value)
    return words


def _flag(name: str, value: Any) -> list[str]:
    values = value if isinstance(value, tuple | list) else [value]
    text = ",".join(f"{own:.15g}" if isinstance(own, float) else str(own) for own in values)
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]


def capture_command(scope: Scope, recipes: Sequence[str], probe: bool = False) -> str:
    """The command that captures the user's script, with scores for these recipes.

    A probe covers the run's own steps, as the first few alone may give a kinder verdict.
    """
    words = _flag("exit-after", CAPTURED_STEPS)
    if probe:
        every = scope.run.config.get("every")
        count = len(Scope(scope.run).steps)
        words = ["--probe", *(_flag("every", every) * bool(every)), *_flag("exit-after", count)]
    return shlex.join(["numscope", "run", *words, *_flag("recipes", recipes), SCRIPT])


def next_steps(
    scope: Scope,
    judged: Sequence[Judged],
    thresholds: Thresholds,
    non_finite: NonFinite | None,
    has_stale_scales: bool,
) -> Iterator[NextStep]:
    names = [own.whole.recipe for own in judged]

    def report(why: str, **changes: Any) -> NextStep:
        words = [*option_words(dataclasses.replace(scope.where, **changes))]
        words += option_words(thresholds)
        if names != list(scope.run.config.get("recipes") or names):
            words += _flag("recipes", names)
        return _on_run(scope, why, "report", words)

    if has_stale_scales:
        why = "See what the run's own scales lost, and the remedy"
        yield _on_run(scope, why, "analyze real-scales", option_words(scope.where))
    broken = [own.step for own in (non_finite, first_non_finite(judged)) if own]
    if broken:
        yield _on_run(scope, "Find where the NaN or inf began", "health", [])
        end = min(step or 0 for step in broken)
        if before := steps_without(scope.where, (), end, [s for s in scope.steps if s < end]):
            yield report("Judge the steps before it", steps=before)
        return
    scored = [own for own in judged if own.whole.noise_ratio is not None]
    if unscored := [o.whole.recipe for o in judged if o.layers and o.whole.noise_ratio is None]:
        why = "Get scores, from a few steps of training"
        yield NextStep(why, capture_command(scope, unscored), False)
    unknown = {module for own in scored for module in own.unknown.names}
    layers = {module for own in scored for module in own.layers.names}
    if unknown and unknown < layers and len(globs := exact_globs(unknown, layers)) <= _MAX_GLOBS:
        exclude = (*items(scope.where, "exclude"), *globs)
        yield report("Judge the other layers, with the unknown ones left high", exclude=exclude)
    close = [own.whole.recipe for own in scored if own.whole.estimated and _is_close(own)]
    if close and not scope.run.config.get("probe"):
        why = "Narrow the estimates with a probe, which may keep fewer layers high"
        yield NextStep(why, capture_command(scope, close, probe=True), False)

    saved = {own.whole.recipe: _bits_saved(scope, own.whole.recipe) for own in scored}
    scored.sort(key=lambda o: -saved[o.whole.recipe] * (1 - (o.whole.keep_high_share or 0.0)))
    # A command that reads no run cannot name a recipe that the user's own code defines.
    usable = [own for own in scored if not _is_users_own(scope, own.whole.recipe)]
    plans = (_plan(scope, own) for own in scored)
    if plan := next(filter(None, plans), None):
        yield plan
    if tried := _worth_a_trial([own.whole for own in usable], saved) + [PLAN_FILE] * bool(plan):
        words = [*_flag("recipes", tried), *_flag("steps", trial_steps(scope.run)), SCRIPT]
        yield NextStep("Confirm it by training", shlex.join(["numscope", "trial", *words]), False)


def trial_steps(run: RunReader) -> int:
    """Suggest no more steps than the script has, as a trial cannot tell if it ends early."""
    last = max(run.processes().all, default=None)
    if last is None or last.mark != "stored" or run.config.get("stop_after"):
        return TRIAL_STEPS
    steps = (last.marked_step or 0) + 1
    return steps if SHORTEST_TRIAL <= steps < TRIAL_STEPS else TRIAL_STEPS


def _worth_a_trial(recipes: Sequence[RecipeVerdict], saved: Mapping[str, float]) -> list[str]:
    """The safe recipe that saves the most, and the likeliest marginal one that saves more."""
    safe = [whole.recipe for whole in recipes if whole.seen == "safe" and saved[whole.recipe] > 0]
    best = sorted(safe, key=saved.__getitem__, reverse=True)[:1]
    least = saved[best[0]] if best else 0.0
    marginal = [own for own in recipes if own.seen == "marginal" and saved[own.recipe] > least]
    marginal.sort(key=lambda whole: whole.noise_ratio or 0.0)
    return best + [whole.recipe for whole in marginal[:1]]


def _is_close(judged: Judged) -> bool:
    """Whether closer scores could change what is said of the recipe."""
    beyond_faults = len(judged.whole.keep_high) > len(judged.faulty)
    return beyond_faults and (judged.whole.seen == "marginal" or is_safe_in_part(judged))


def _is_users_own(scope: Scope, recipe: str) -> bool:
    return find_defined(scope.run.config, recipe) is not None


def _bits_saved(scope: Scope, recipe: str) -> float:
    return HIGH_BITS - mean_bits(map(find_scheme(scope.run, recipe).of, Gemm))


def _on_run(scope: Scope, why: str, command: str, words: list[str]) -> NextStep:
    line = shlex.join(["numscope", *command.split(), *_flag("run", scope.run.name), *words])
    return NextStep(why, line, True)


def _plan(scope: Scope, judged: Judged) -> NextStep | None:
    """Plan as many FLOPs low as `keep_high` leaves, if `plan` can cover the same layers."""
    where, whole = scope.where, judged.whole
    narrowed = where.modules or where.layers or where.components or unfollowed_fields(scope)
    if narrowed or judged.evidence.left_out or not is_safe_in_part(judged):
        return None
    layers = set(
        judged.layers.where(judged.evidence.is_linear[judged.layers.cells["module"]]).names
    )
    pins = exact_globs(layers.intersection(judged.faulty.names), layers)
    if len(pins) > _MAX_GLOBS:
        return None
    # A plan counts as low only the GEMMs that multiply in a scheme's fewest bits.
    operands = (own.operands() for own in map(find_scheme(scope.run, whole.recipe).of, Gemm))
    widths = [max(r.element.bits if r else HIGH_BITS for r in pair) for pair in operands]
    if min(widths) >= HIGH_BITS and _is_users_own(scope, whole.recipe):
        return None
    narrowest = widths.count(min(widths)) / len(widths)
    low_share = math.floor(100 * narrowest * (1 - (whole.keep_high_share or 0.0))) / 100
    words = [*_flag("recipes", ["none", whole.recipe]), *_flag("low-share", low_share)]
    words += _flag("steps", where.steps) if where.steps else []
    words += [word for glob in items(where, "exclude") for word in _flag("exclude", glob)]
    words += [word for glob in pins for word in _flag("pin", f"{glob}=none")]
    why = f"Plan which GEMMs take {whole.recipe}"
    return _on_run(scope, why, "plan", [*words, "-o", PLAN_FILE])
