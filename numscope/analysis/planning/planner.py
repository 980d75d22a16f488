"""`plan`: a recipe for each GEMM under a budget, with the reasons and the whole curve."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from numscope.analysis.engine import Filter
from numscope.analysis.engine.schemes import HIGH_BITS, find_scheme, find_schemes, mean_bits
from numscope.analysis.planning import files, solver
from numscope.analysis.planning.alternatives import Constraints, NotScoredError
from numscope.analysis.planning.budgets import Budget, build_budget, spell_cost
from numscope.analysis.planning.candidates import Candidates
from numscope.analysis.planning.results import CurvePoint, GemmChoice, PlanResult, Rescue, low_label
from numscope.analysis.planning.solver import Alternative
from numscope.analysis.planning.targets import TARGETS, target_named
from numscope.analysis.precision.grading.faults import find_faults
from numscope.analysis.precision.scores.gemms import (
    GEMMS,
    GemmKey,
    ScoredGemm,
    predict,
    read_gemms,
    read_table,
)
from numscope.analysis.precision.scores.idle import idle_layers
from numscope.analysis.precision.scores.queries import scored_steps
from numscope.analysis.precision.verdicts import verdicts
from numscope.config.cards import CardName
from numscope.config.options import Option, RunName, checked
from numscope.config.specs import GLOBS, NUMBERS, ListOf, MapOf, as_list
from numscope.config.values import is_none, real
from numscope.errors import InputError, did_you_mean
from numscope.formats import Gemm, Recipe, Scheme, parse_scheme
from numscope.formats.schemes import NO_ROUNDING, NONE
from numscope.schema.globs import Globs
from numscope.store.read.run import RunReader
from numscope.store.read.store import Store, open_run

Names = str | Sequence[str]
Recipes = str | Sequence[str | Recipe | Scheme]


def _as_names(names: Names) -> list[Any]:
    given = names.split(",") if isinstance(names, str) else as_list(names)
    return [name for name in given if str(name).strip()]


def _as_pins(pins: Any) -> Any:
    """The command line gives a list of `GLOB=RECIPE`."""
    if not isinstance(pins, list) or not all("=" in str(pin) for pin in pins):
        return pins
    return dict(str(pin).split("=", 1) for pin in pins)


def _recipe_name(value: Any) -> str | Scheme:
    """A name is looked up later, because the run may have defined it."""
    if is_none(value):
        return NO_ROUNDING
    return value if isinstance(value, str) else parse_scheme(value)


def _gemm_names(value: Names) -> tuple[str, ...]:
    names = tuple(str(name).strip().lower() for name in _as_names(value))
    if not names or set(names) - set(GEMMS):
        raise InputError("It is not a list of GEMMs.")
    return names


_RECIPES = Option(
    "Two or more recipes, presets or schemes that the run scored. `none` leaves a GEMM alone",
    read=ListOf(_recipe_name, _as_names),
    metavar="LIST",
)
_LOW_SHARE = Option(
    "Budget: the least share of the planned FLOPs that multiply in the fewest bits",
    real(ge=0, le=1),
    rule="lies between 0 and 1, as in 0.5",
    metavar="SHARE",
)
_MEMORY = Option("Budget: the GEMMs' stored operands, as in 2GB or 40%", Any, metavar="SIZE")
_STEP_TIME = Option("Budget: the GEMMs' modelled time, as in 350ms or 60%", Any, metavar="TIME")
_GEMMS = Option("Plan only these", read=_gemm_names, rule=f"takes some of {', '.join(GEMMS)}")
_PIN = Option(
    "Fix these layers, as in `lm_head=none`. The first match wins",
    read=MapOf(_recipe_name, "It takes a glob and a recipe, as in --pin 'lm_head=none'.", _as_pins),
    metavar="GLOB=RECIPE",
)
_EXCLUDE = Option("Leave these layers alone, and out of the budget", read=GLOBS, metavar="GLOB")
_STEPS = Option(
    "The steps to average, as in 100-. Default: all with finite gradients", read=NUMBERS
)
_TARGET = Option(f"Keep to what this tool can express: {', '.join(TARGETS)}", metavar="TOOL")


@checked
def plan(
    store: Store,
    run: RunName = None,
    *,
    recipes: Annotated[Recipes, _RECIPES],
    low_share: Annotated[float | None, _LOW_SHARE] = None,
    memory: Annotated[str | None, _MEMORY] = None,
    step_time: Annotated[str | None, _STEP_TIME] = None,
    card: CardName = "h100",
    gemms: Annotated[Names, _GEMMS] = GEMMS,
    attention: Annotated[bool, Option("Plan attention's products too")] = False,
    pin: Annotated[Mapping[str, str | Recipe | Scheme] | None, _PIN] = None,
    exclude: Annotated[Names, _EXCLUDE] = (),
    steps: Annotated[Any, _STEPS] = None,
    target: Annotated[str | None, _TARGET] = None,
) -> PlanResult:
    """Find the plan with the least damage within a budget, or for fprop alone the least loss gap.

    docs/reference/planning.md explains the options.
    """
    reader, tool = open_run(store, run), target_named(target) if target else None
    offered = list(dict.fromkeys(_find(reader, recipes)))
    pinned = _find(reader, [*recipes, *(pin or {}).values()])[len(recipes) :]
    if len(offered) < 2:
        raise InputError("Give two or more recipes to choose from, as in mxfp8,mxfp4 or none,fp8.")
    pins = {pattern: scheme.name for pattern, scheme in zip(pin or {}, pinned, strict=True)}
    candidates = Candidates(offered, pinned, [kind for kind in GEMMS if kind in gemms])
    known = read_gemms(reader, steps, candidates.schemes)
    selected = _selected(known, gemms, attention, exclude, pins)
    scored = [gemm for gemm in selected if not gemm.unscored]
    unscored = [gemm for gemm in selected if gemm.unscored]
    if not scored:
        raise InputError(
            f"None of the {len(selected):,} GEMMs can be planned. In {selected[0].key.module}, "
            f"{selected[0].unscored}. Choose other steps, or capture again."
        )
    budget = build_budget(selected, candidates, low_share, memory, step_time, card)
    modules = {gemm.key.module for gemm in scored}
    found = find_faults(
        reader, steps, list(filter(None, candidates.schemes.values())), candidates.kinds
    )
    faults = [fault for fault in found if fault.module in modules]
    constraints = Constraints(candidates, pins, faults, tool)
    grouped, limits = constraints.group(selected), dict[GemmKey, str]()
    try:
        groups = [constraints.alternatives(g, candidates.names, budget, limits) for g in grouped]
    except NotScoredError as error:
        (key, name), table = error.args, read_table(reader, steps)
        place = [gemm.key for gemm in known].index(key)
        others = ", ".join(own for own, rows in table.scores.items() if rows["has_damage"][place])
        raise InputError(
            f"{name} was not scored in {key.module or 'the model'}, only {others}. "
            "Capture with it among the recipes."
        ) from None
    descent = solver.descent(groups)
    chosen = solver.solve(groups, budget.limit, descent)
    low_gemms = {n: own for n in candidates.schemes if (own := candidates.low_kinds(n))}
    if chosen is None:
        least = sum(min(alternative.cost for alternative in group) for group in groups)
        whys = [*_never_low(candidates).values(), *dict.fromkeys(limits.values())]
        problem = _out_of_reach(budget, least, low_label(low_gemms, candidates.low_bits), whys)
        if unscored:
            problem += f" Or exclude the layers of the {len(unscored):,} GEMMs that lack a score."
        raise InputError(problem)
    assignment = _assignment(chosen)
    assignment = {gemm.key: assignment[gemm.key] for gemm in scored}
    reasons = _reasons(groups, chosen, candidates) | limits
    total = sum(gemm.flops for gemm in selected)
    choices = tuple(
        GemmChoice(
            *gemm.key,
            recipe,
            gemm.flops / total,
            gemm.damage[recipe],
            None if (recipe, gemm.key.gemm) in candidates.low else reasons[gemm.key],
        )
        for gemm, recipe in zip(scored, assignment.values(), strict=True)
    )
    usable = [s for s, ok in scored_steps(reader).items() if ok and (steps is None or s in steps)]
    idle, excluded = idle_layers(reader, usable, {g.key.module for g in known}), Globs(exclude)
    return PlanResult(
        reader.name,
        candidates.plain,
        sum(g.flops for g, own in zip(scored, choices, strict=True) if not own.reason) / total,
        budget.unit,
        budget.limit,
        sum(alternative.cost for alternative in chosen),
        sum(choice.damage for choice in choices),
        *predict(scored, assignment),
        choices,
        _curve(scored, groups, descent),
        tuple(dict.fromkeys(gemm.key.module for gemm in unscored)),
        len(unscored),
        sum(not gemm.shapes for gemm in unscored),
        tuple(module for module in idle if not excluded.matching(module)),
        files.plan_values(assignment, candidates.schemes),
        candidates.low_bits,
        low_gemms,
        *_rescues(grouped, assignment, candidates, constraints, budget),
        tuple(faults),
    )


def suggest_options(store: Store, **given: Any) -> dict[str, Any]:
    """Choose `recipes` for `plan`, and a `low_share` unless the `given` options have a budget.

    The recipe is the one that saves the most bits in the share that its verdict calls safe.
    """
    reader, target = open_run(store, given.get("run")), given.get("target")
    read_table(reader, None)
    where = Filter(steps=given.get("steps"), exclude=given.get("exclude"))
    options = []
    for whole in verdicts(store, reader.name, where=where).recipes:
        scheme = find_scheme(reader, whole.recipe)
        if whole.keep_high_share is None or (target and not target_named(target).can_run(scheme)):
            continue
        safe, saved = 1 - whole.keep_high_share, HIGH_BITS - mean_bits(map(scheme.of, Gemm))
        low = len(Candidates([scheme]).low) / len(GEMMS) if scheme.recipes else 0
        options.append((safe * saved, whole.recipe, math.floor(100 * safe * low) / 100))
    saved, recipe, share = max(options, key=lambda own: own[0], default=(0, "", 0))
    if saved <= 0:
        raise InputError(
            f"No scored recipe{f' of {target}' * bool(target)} saves bits in a safe layer. "
            "Choose some yourself, as in --recipes none,fp8 --low-share 0.5."
        )
    has_budget = given.keys() & {"low_share", "memory", "step_time"}
    return {"recipes": f"{NONE},{recipe}"} | ({} if has_budget else {"low_share": share})


def _find(run: RunReader, typed: Sequence[Any]) -> list[Scheme]:
    """Look each recipe up. Two different ones of one name are refused."""
    find_schemes(run, filter(None, typed))
    return [find_scheme(run, own) for own in typed]


def _assignment(chosen: Sequence[Alternative]) -> dict[GemmKey, str]:
    return {key: recipe for own in chosen for key, recipe in own.recipes.items()}


def _rescues(
    grouped: list[list[ScoredGemm]],
    assignment: Mapping[GemmKey, str],
    candidates: Candidates,
    constraints: Constraints,
    budget: Budget,
) -> tuple[tuple[Rescue, ...], float | None]:
    """List the GEMMs that another low recipe serves, and the error of the best plan without any."""

    def bits(name: str, kind: str) -> float:
        return mean_bits([candidates.schemes[name].of(Gemm(kind))])

    pairs = itertools.product(candidates.names, candidates.kinds)
    changes = {pair: change for pair in pairs if (change := candidates.rescue(*pair))}
    gemms = list(itertools.chain(*grouped)) if changes else []
    rescued = [gemm for gemm in gemms if (assignment.get(gemm.key), gemm.key.gemm) in changes]
    if not rescued:
        return (), None
    names = [name for name in candidates.names if all(name != other for other, _ in changes)]
    groups = [constraints.alternatives(group, names, budget, {}) for group in grouped]
    plain = solver.solve(groups, budget.limit)
    otherwise, found = _assignment(plain or ()), []
    for gemm in rescued:
        recipe, before = assignment[gemm.key], gemm.damage.get(candidates.plain)
        # Only a pin gives it that recipe in both plans.
        if otherwise.get(gemm.key) == recipe:
            continue
        change, damage = changes[recipe, gemm.key.gemm], gemm.damage[recipe]
        # A narrower recipe that does more damage was chosen for the budget, and is no rescue.
        is_narrower = bits(recipe, gemm.key.gemm) < bits(candidates.plain, gemm.key.gemm)
        if not (is_narrower and before is not None and damage > before):
            found.append(Rescue(*gemm.key, recipe, change, damage, before, otherwise.get(gemm.key)))
    found.sort(key=lambda own: own.damage - (own.plain_damage or 0.0))
    return tuple(found), predict(gemms, otherwise)[1] if plain and found else None


def _selected(
    gemms: list[ScoredGemm], kinds: Names, attention: bool, exclude: Names, pins: Mapping[str, str]
) -> list[ScoredGemm]:
    """The GEMMs to plan. A pattern that matches none of them is refused."""
    modules = {gemm.key.module for gemm in gemms}
    if attention and all(gemm.key.product == "linear" for gemm in gemms):
        raise InputError("The run has no scores of attention. Capture with sensitivity='both'.")
    excluded = Globs(exclude).names_matched(modules)
    if (pattern := next((own for own in excluded if not excluded[own]), None)) is not None:
        raise InputError(
            f"The pattern {pattern!r} matches no scored module.{did_you_mean(pattern, modules)}"
            " Patterns match whole names, as in '*.down_proj'."
        )
    modules = modules.difference(*excluded.values())
    selected = [
        gemm
        for gemm in gemms
        if gemm.key.gemm in kinds
        and (attention or gemm.key.product == "linear")
        and gemm.key.module in modules
    ]
    if not selected:
        raise InputError("gemms and exclude leave nothing to plan. Widen them.")
    winners = set(map(Globs(pins).first, {gemm.key.module for gemm in selected} if pins else ()))
    for pattern in pins:
        if pattern not in winners:
            raise InputError(
                f"The pin {pattern!r} matches no layer that is planned and not yet pinned. "
                "Patterns match whole names, as in '*.down_proj' or '*.self_attn.*'."
            )
    return selected


def _never_low(candidates: Candidates) -> dict[str, str]:
    """Say of each kind of GEMM that no recipe makes low that it is so."""
    low = {kind for name, kind in candidates.low if name in candidates.names}
    words = f"none of the recipes runs {{}} in {candidates.low_bits} bits"
    return {kind: words.format(kind) for kind in candidates.kinds if kind not in low}


def _reasons(
    groups: list[list[Alternative]], chosen: list[Alternative], candidates: Candidates
) -> dict[GemmKey, str]:
    """Say why each GEMM that is not low is not."""
    whole, reasons = sum(alternative.harm for alternative in chosen), dict[GemmKey, str]()
    never, aim = _never_low(candidates), "loss gap" if candidates.aims_at_loss else "damage"

    def low_keys(alternative: Alternative) -> set[GemmKey]:
        return {k for k, name in alternative.recipes.items() if (name, k.gemm) in candidates.low}

    for group, kept in zip(groups, chosen, strict=True):
        low = low_keys(kept)
        if len(low) == len(kept.recipes):
            continue
        lower = [(other, own - low) for other in group if (own := low_keys(other)) > low]
        lower.sort(key=lambda pair: (pair[0].cost >= kept.cost, pair[0].harm))
        for key in kept.recipes.keys() - low:
            other, lowered = next((pair for pair in lower if key in pair[1]), (None, ()))
            if other is None:
                reason = never.get(key.gemm, "it cannot be low beside the layer's other GEMMs")
            elif other.cost >= kept.cost:
                reason = f"{other.recipes[key]} would save nothing"
            elif whole:
                together = f" in its {len(lowered)} GEMMs" if len(lowered) > 1 else ""
                share = 100 * (other.harm - kept.harm) / whole
                digits = f"{share:,.0f}" if abs(share) >= 100 else f"{share:.3g}"
                reason = f"{other.recipes[key]}{together} would add {digits}% to the plan's {aim}"
            else:
                reason = "the budget is met without it"
            reasons[key] = reason
    return reasons


def _curve(
    scored: list[ScoredGemm], groups: list[list[Alternative]], descent: list[solver.Downgrade]
) -> tuple[CurvePoint, ...]:
    def along(harms: Mapping[GemmKey, Mapping[str, float]]) -> Iterator[float]:
        def harm(own: Alternative) -> float:
            return sum(harms[key][recipe] for key, recipe in own.recipes.items())

        added = (harm(step.after) - harm(step.before) for step in descent)
        return itertools.accumulate(added, initial=sum(map(harm, start)))

    def changes(alternatives: list[Alternative]) -> tuple[tuple[str, str, str, str], ...]:
        return tuple((*key, recipe) for own in alternatives for key, recipe in own.recipes.items())

    start = solver.safest(groups)
    # Summed from the cheap end, where rounding would otherwise leave more than nothing.
    saved = (step.before.cost - step.after.cost for step in reversed(descent))
    cheapest = math.fsum(min(own.cost for own in group) for group in groups)
    costs = list(itertools.accumulate(saved, initial=cheapest))[::-1]
    damages = along({gemm.key: gemm.damage for gemm in scored})
    gaps = along({gemm.key: gemm.loss_gaps for gemm in scored})
    changed = [changes(start), *(changes([step.after]) for step in descent)]
    return tuple(map(CurvePoint, costs, damages, changed, gaps))


def _out_of_reach(budget: Budget, least: float, low: str, limits: list[str]) -> str:
    why = f" For some layers: {'; '.join(limits[:3])}." if limits else ""
    if budget.unit == "high_share":
        most = math.floor(1e4 * max(0, 1 - least)) / 1e4
        if not most:
            return f"None of the FLOPs can be in {low}.{why} Choose another recipe or target."
        return f"At most {most:g} of the FLOPs can be in {low}.{why} Lower the share."
    if budget.unit == "seconds":
        why += " A format that the card lacks earns no speed, and casts take time."
    return (
        f"The cheapest plan takes {spell_cost(budget.unit, least)}, over the budget of "
        f"{spell_cost(budget.unit, budget.limit)}.{why} Raise it, or add a lower recipe."
    )
