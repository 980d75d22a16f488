"""`analysis.real_scales`: says what went wrong with a run's own scales, and what to do."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numscope.analysis.engine import Result, Scope, public_analysis
from numscope.analysis.engine.filters import items
from numscope.analysis.engine.groups import (
    by_depth,
    execution_order,
    group_fields,
    in_order,
)
from numscope.analysis.precision.grading.answer import listed
from numscope.analysis.precision.grading.results import count_text, percent_text
from numscope.analysis.precision.grading.roll_up import roll_up_worst
from numscope.analysis.precision.real_scales.formats import (
    RealFormat,
    find_formats,
    format_sentence,
)
from numscope.analysis.precision.real_scales.states import (
    FAULTS,
    OperandScales,
    State,
    gravity,
    operand_scales,
    read_groups,
)
from numscope.errors import InputError
from numscope.formats import Scaling, parse_recipe
from numscope.schema.naming import in_sentence

_STEPS_NAMED = 4
_CURRENT = "current scaling (Float8CurrentScaling; in Megatron, --fp8-recipe tensorwise)"


@dataclass(frozen=True, kw_only=True)
class RealScalesResult(Result):
    # The format, what went wrong, and the remedy.
    summary: str
    # The sentences on what went wrong alone. Empty if nothing did.
    faults: tuple[str, ...]
    remedies: tuple[str, ...]
    formats: tuple[RealFormat, ...]
    # Linear layers that no library was seen to round.
    unrounded: tuple[str, ...]
    # The gravest come first.
    rows: tuple[OperandScales, ...]


@public_analysis
def real_scales(scope: Scope) -> RealScalesResult:
    """The format that a run already trains in, and where its own scales clipped or were stale."""
    if scope.where.tensor_ids:
        raise InputError("Real scales have no tensor ids. Choose by steps, modules and roles.")
    # A format is that of all of a layer's operands.
    roles, whole = items(scope.where, "roles"), scope.filtered(roles=None)
    formats = find_formats(groups := read_groups(whole), execution_order(scope.run))
    rounded = {group["module"] for group in groups}
    groups = [group for group in groups if not roles or group["role"] in roles]
    by_operand = collections.defaultdict(list)
    for group in groups:
        by_operand[tuple(group_fields(group).values())].append(group)
    rows = sorted(in_order(map(operand_scales, by_operand.values()), scope.run), key=gravity)
    linear = whole.scan(
        "SELECT DISTINCT module FROM chosen WHERE role = 'weight' AND tokens IS NOT NULL"
    )
    unrounded = tuple(by_depth(set(linear["module"].to_pylist()) - rounded, scope.run))
    # An operand that clipped on one step may have underflowed on another.
    found = {
        state: sorted(
            in_order((operand_scales([g]) for g in groups if g["state"] == state), scope.run),
            key=gravity,
        )
        for state in (*FAULTS, "cold")
    }
    faults = tuple(_fault(state, found[state]) for state in FAULTS if found[state])
    remedies = tuple(_remedy(state, found[state]) for state in FAULTS if found[state])
    sentences = [format_sentence(formats)]
    if rows and unrounded:
        sentences.append(f"Not rounded: {', '.join(roll_up_worst(unrounded, 2))}.")
    sentences += [*faults, *remedies]
    if not faults and (seen := sum(row.state != "unseen" for row in rows)):
        part = f" in the {seen:,} of {len(rows):,} operands that could be measured"
        after = ", after the first" * bool(found["cold"])
        sentences.append(
            f"No scale clipped or was stale on the captured steps{after}"
            f"{part * (seen < len(rows))}."
        )
    elif rows and not faults:
        sentences.append("Whether its scales clipped is unknown: no operand could be measured.")
    return RealScalesResult(
        **scope.header(*_notes(rows, found["cold"])),
        summary=" ".join(sentences),
        faults=faults,
        remedies=remedies,
        formats=formats,
        unrounded=unrounded,
        rows=tuple(rows),
    )


def _fault(state: State, rows: Sequence[OperandScales]) -> str:
    """Say where and when a state arose, and how much it cost at worst."""
    layers = count_text(len({row.module for row in rows}), "layer")
    where = f"{layers}, on {_steps_text(rows)}"
    row, worst = rows[0], rows[0].worst
    assert worst
    place = in_sentence(row.module or "")
    if row.name not in (None, "weight", f"{row.module}.weight"):
        place = str(row.name)
    cost = f"{_db(worst.sqnr_db)} dB, where a fresh one has {_db(worst.fresh_sqnr_db)}"
    lead = f"The worst is the {row.role} of {place} on step {worst.step}"
    if state == "outdated":
        return f"The run multiplies by outdated cached weights in {where}. {lead}: {cost}."
    cost = f"SQNR is {cost.replace('one', 'scale')}"
    if state == "clipped":
        most = max(own.fill or 0.0 for own in rows)
        return (
            f"The run's own scales clipped {where}, by up to {most:.3g}×. {lead}: "
            f"{count_text(worst.overflows, 'value')} ({percent_text(worst.overflow_pct / 100)}) "
            f"clipped, and {cost}."
        )
    return (
        f"The run's own scales were stale and too large in {where}. {lead}: "
        f"{percent_text(worst.underflow_pct / 100)} of values became zero, and {cost}."
    )


def _remedy(state: State, rows: Sequence[OperandScales]) -> str:
    if state == "outdated":
        return (
            "Pass is_first_microbatch=True after each update, or None; in Megatron, pass "
            "--fp8-format, or set disable_parameter_transpose_cache."
        )
    recipes = [parse_recipe(name) for row in rows for name in row.recipes]
    if state == "underflowed":
        return f"Against scales that are too large, use {_CURRENT}, or less history or margin."
    if not (delayed := [recipe for recipe in recipes if recipe.scaling is Scaling.DELAYED]):
        return f"Against clipping, use {_CURRENT}."
    most = max(row.fill or 1.0 for row in rows)
    margin = max(recipe.margin for recipe in delayed) + math.ceil(math.log2(most))
    words = (
        f"Against clipping, use {_CURRENT}, or margin={margin} (--fp8-margin {margin}), which "
        "holds all that was seen."
    )
    if any(recipe.history == 1 or recipe.algo != "max" for recipe in delayed):
        words += (
            " Each scale comes from one earlier pass alone, so a history may help too: "
            "--fp8-amax-history-len 1024 --fp8-amax-compute-algo max."
        )
    return words


def _notes(rows: Sequence[OperandScales], cold: Sequence[OperandScales]) -> Iterator[str]:
    if cold:
        lowest = min((row.worst.sqnr_db or 0.0) for row in cold if row.worst)
        yield (
            f"On {_steps_text(cold)}, delayed scaling had no history and scaled by 1. That took "
            f"{count_text(len(cold), 'operand')} down to as little as {_db(lowest)} dB."
        )
    unseen = [row for row in rows if row.state == "unseen"]
    if count := sum(row.prerounded for row in unseen):
        yield (
            f"Operands that reach their layer already rounded, as FP8 parameters do, cannot be "
            f"measured: {count:,} here."
        )
    if count := sum(not row.prerounded for row in unseen):
        yield (
            f"{count_text(count, 'other operand')} could not be measured: left out by `roles`, "
            "hidden, thrown away with a skipped step, or in a format that no recipe describes."
        )
    if any(row.worst and not row.exact for row in rows):
        yield (
            "Some figures are near, not exact: a fused kernel or a compiled graph hid the operand, "
            "or the library rounds at random."
        )


def _steps_text(rows: Sequence[OperandScales]) -> str:
    steps = sorted({step for row in rows for step in row.steps})
    if len(steps) > _STEPS_NAMED:
        return f"{len(steps):,} steps from {steps[0]} to {steps[-1]}"
    return f"step{'s' * (len(steps) > 1)} {listed([str(step) for step in steps])}"


def _db(value: float | None) -> str:
    return "no" if value is None else f"{value:.1f}"


def verdict_caveats(found: RealScalesResult) -> Iterator[str]:
    """Say what verdicts mean for a run whose GEMMs are rounded already."""
    if not found.formats:
        return
    yield format_sentence(found.formats)
    yield (
        "A verdict is on a recipe in place of that, with scales of its own, from the operands "
        "before rounding. It does not judge the scales that the run really used."
    )
    if any(row.prerounded for row in found.rows):
        yield (
            "Some operands, such as FP8 parameters, exist only rounded, so the errors of rounding "
            "them read too low."
        )
