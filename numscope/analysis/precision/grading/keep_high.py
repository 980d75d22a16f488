"""Chooses what must stay in high precision for the rest, rounded together, to be safe."""

import dataclasses
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from numscope.analysis.precision.scores.effect import Effect
from numscope.analysis.precision.scores.gemms import ScoredGemm

Key = TypeVar("Key", bound=Hashable)
_FIELDS = operator.attrgetter(*(field.name for field in dataclasses.fields(Effect)))


def total(effects: Iterable[Effect]) -> Effect:
    """Add effects up, without making an `Effect` of each partial sum."""
    return Effect(*map(sum, zip(*map(_FIELDS, effects), strict=True)))


def joint_effect(gemms: Iterable[ScoredGemm], recipe: str) -> Effect:
    effects = [gemm.effects[recipe] for gemm in gemms if recipe in gemm.effects]
    return effects[0] if len(effects) == 1 else total(effects)


def round_what_fits(
    candidates: Mapping[Key, Sequence[ScoredGemm]], recipe: str, rounded: Effect
) -> tuple[set[Key], Effect]:
    """Add candidates to what is `rounded` while the sum stays safe, the least effect a FLOP first.

    Return those that do not fit, and the sum. Every candidate is tried, so none that is left over
    could be added.
    """
    effects = {key: joint_effect(gemms, recipe) for key, gemms in candidates.items()}
    if (whole := total([rounded, *effects.values()])).grade == "safe":
        return set(), whole

    def effect_per_flop(key: Key) -> float:
        flops = sum(gemm.flops for gemm in candidates[key])
        return effects[key].most / flops if flops else math.inf

    left = set()
    for key in sorted(candidates, key=effect_per_flop):
        if (both := total([rounded, effects[key]])).grade == "safe":
            rounded = both
        else:
            left.add(key)
    return left, rounded
