"""Names the format that a run already trains in, from the recipes of its operands."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from numscope.analysis.engine.groups import (
    ModuleOrder,
)
from numscope.analysis.precision.grading.answer import listed
from numscope.analysis.precision.grading.results import count_text
from numscope.analysis.precision.real_scales.states import in_gemm_order
from numscope.formats import PRESETS, Gemm, Recipe, Scaling, parse_recipe
from numscope.formats.schemes import FORWARD

_ROLE_WORDS = {"input": "inputs", "weight": "weights", "grad_output": "gradients"}


@dataclass(frozen=True)
class RealFormat:
    library: str
    # A preset or a recipe, or else each role's recipes in words.
    name: str
    gemms: tuple[str, ...]
    modules: tuple[str, ...]


def find_formats(groups: Sequence[dict[str, Any]], order: ModuleOrder) -> tuple[RealFormat, ...]:
    """Group layers by format, the most common first."""
    by_layer: dict[tuple[str, str], set[Any]] = collections.defaultdict(set)
    for group in groups:
        casts = ((gemm, group["role"], recipe) for gemm, recipe in group["casts"])
        by_layer[group["library"], group["module"]].update(casts)
    kinds = collections.defaultdict(list)
    for (library, module), own in sorted(by_layer.items(), key=lambda own: order(own[0][1])):
        kinds[library, frozenset(own)].append(module)
    return tuple(
        RealFormat(library, _name(own), in_gemm_order({cast[0] for cast in own}), tuple(modules))
        for (library, own), modules in sorted(kinds.items(), key=lambda pair: -len(pair[1]))
    )


def _name(casts: frozenset[tuple[str, str, str | None]]) -> str:
    """Name the format in which each (GEMM, role) has its recipe."""
    names = {name for _, _, name in casts}
    if FORWARD in names:
        rounded = frozenset(cast for cast in casts if cast[2] != FORWARD)
        return f"{_name(rounded) if rounded else 'a format'} with a dequantized backward pass"
    if None not in names:
        recipes = {(gemm, role, parse_recipe(str(name))) for gemm, role, name in casts}
        settings = {(r.history, r.algo, r.margin) for _, _, r in recipes}
        for preset in PRESETS.values() if len(settings) == 1 else ():
            if all(_alike(r, preset.of(Gemm(g)).recipe_for(role)) for g, role, r in recipes):
                if next(iter(recipes))[2].scaling is not Scaling.DELAYED:
                    return preset.name
                return "{} (history {}, {}, margin {})".format(preset.name, *settings.pop())
    roles = collections.defaultdict(list)
    for role, words in _ROLE_WORDS.items():
        own = {name or "a format of its own" for _, of, name in casts if of == role}
        roles[" and ".join(sorted(own))].append(words)
    roles.pop("", None)
    each = [f"{name} for {listed(words)}" for name, words in roles.items()]
    return next(iter(roles)) if len(roles) == 1 else ", and ".join(each)


def _alike(recipe: Recipe, other: Recipe | None) -> bool:
    assert other
    kept = {name: getattr(other, name) for name in ("name", "history", "algo", "margin")}
    return replace(recipe, **kept) == other


def format_sentence(formats: Sequence[RealFormat]) -> str:
    if not formats:
        return "Neither TransformerEngine nor torchao was seen to round any layer."
    parts = [
        f"{count_text(len(own.modules), 'layer')} in {own.name} under {own.library}"
        + f" ({listed(own.gemms)} only)" * (len(own.gemms) < len(Gemm))
        for own in formats
    ]
    return f"The run trains {'; and '.join(parts)}."
