"""What a recipe costs in a GEMM, and how much a plan may spend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from numscope.analysis.cost.hardware import cast_bytes, gemm_seconds, gemm_shape
from numscope.analysis.cost.planned_recipes import operand_recipes
from numscope.analysis.precision.scores.gemms import NONE, ScoredGemm
from numscope.config.cards import Card, CardName, load_card
from numscope.config.values import BYTES_IN_UNIT, parse_quantity
from numscope.errors import InputError
from numscope.formats import Gemm, Recipe, parse_scheme
from numscope.formats.schemes import NO_ROUNDING

_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}


@dataclass(frozen=True)
class Budget:
    # `high_share` (of FLOPs outside the lowest recipe), `bytes` or `seconds`.
    unit: str
    limit: float
    cost: Callable[[ScoredGemm, str], float]


def _operands(recipe: str, gemm: str) -> tuple[Recipe, Recipe]:
    return operand_recipes(NO_ROUNDING if recipe == NONE else parse_scheme(recipe), Gemm(gemm))


def stored_bits(recipe: str, gemm: str = "fprop") -> float:
    """The bits for each value of the operand that is stored: the weight, or for wgrad the input."""
    return _operands(recipe, gemm)[1].bits_per_value


def lowest_recipe(recipes: Sequence[str]) -> str:
    """The recipe with the fewest bits. Of equals, it is the last."""
    return min(reversed(recipes), key=stored_bits)


def build_budget(
    gemms: Sequence[ScoredGemm],
    low: str,
    low_share: float | None,
    memory: str | float | None,
    step_time: str | float | None,
    card: CardName,
) -> Budget:
    if sum(given is not None for given in (low_share, memory, step_time)) != 1:
        raise InputError("Give one budget: low_share, memory or step_time, as in --low-share 0.5.")
    loaded = load_card(card)
    if low_share is not None:
        total = sum(gemm.flops for gemm in gemms)

        def high_share(gemm: ScoredGemm, recipe: str) -> float:
            return 0.0 if recipe == low and not gemm.unscored else gemm.flops / total

        return Budget("high_share", 1 - low_share, high_share)
    if memory is not None:
        whole = sum(_bytes(gemm, NONE) for gemm in gemms)
        return Budget("bytes", _amount(memory, whole, BYTES_IN_UNIT, "memory", "2GB"), _bytes)
    seconds = functools.partial(_seconds, loaded)
    whole = sum(seconds(gemm, NONE) for gemm in gemms)
    return Budget("seconds", _amount(step_time, whole, _SECONDS, "step_time", "350ms"), seconds)


def spell_cost(unit: str, cost: float) -> str:
    if unit == "high_share":
        return f"{max(0.0, 1 - cost):.1%} low"
    return f"{cost / 1e6:.4g} MB" if unit == "bytes" else f"{cost * 1e3:.4g} ms"


def _seconds(card: Card, gemm: ScoredGemm, recipe: str) -> float:
    """The modelled time of a GEMM and of its casts in one step."""
    total, kind, recipes = 0.0, Gemm(gemm.key.gemm), _operands(recipe, gemm.key.gemm)
    for calls, tokens, inputs, outputs in gemm.shapes.values():
        sizes = gemm_shape(kind, max(1, round(tokens / calls)), inputs, outputs)
        total += calls * gemm_seconds(card, *sizes, *recipes)
        # A weight is cast once a step.
        values = {"input": tokens * inputs, "grad_output": tokens * outputs}
        values["weight"] = inputs * outputs * (1 if gemm.key.product == "linear" else calls)
        # Two GEMMs read each operand, and share the reads of its cast.
        moved = sum(
            values[operand] * cast_bytes([own], 1, own.bits_per_value / 8, shared_by=2)
            for operand, own in zip(kind.operands, recipes, strict=True)
            if not own.is_layer_dtype
        )
        total += moved / (card.memory_gb_per_s * 1e9)
    return total


def _bytes(gemm: ScoredGemm, recipe: str) -> float:
    """fprop and dgrad each keep a copy of the weight, and wgrad one micro-batch's input."""
    values = sum(
        s.in_features * (s.tokens / s.calls if gemm.key.gemm == "wgrad" else s.out_features)
        for s in gemm.shapes.values()
    )
    return values * stored_bits(recipe, gemm.key.gemm) / 8


def _amount(
    given: object, whole: float, units: Mapping[str, float], name: str, example: str
) -> float:
    if (amount := parse_quantity(given, {**units, "%": whole / 100})) is not None:
        return amount
    raise InputError(
        f"{name} needs a unit, as in {example}, or is a share of what bfloat16 takes, as in 60%; "
        f"not {str(given)[:80]!r}."
    )
