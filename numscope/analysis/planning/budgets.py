"""What a recipe costs in a GEMM, and how much a plan may spend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from numscope.analysis.cost.roofline import cast_read_bytes, gemm_seconds, gemm_shape
from numscope.analysis.planning.scores import NONE, Unit
from numscope.config.cards import load_card
from numscope.config.values import BYTES_IN_UNIT, parse_quantity
from numscope.errors import InputError
from numscope.formats import Gemm, Recipe, parse_scheme

_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}

Cost = Callable[[Unit, str], float]


@dataclass(frozen=True)
class Budget:
    # `high_share` (of FLOPs outside the lowest recipe), `bytes` or `seconds`.
    unit: str
    limit: float
    cost: Cost


def _operands(name: str, gemm: str) -> tuple[Recipe | None, Recipe | None]:
    return (None, None) if name == NONE else parse_scheme(name).of(Gemm(gemm)).operands()


def bits_of(name: str, gemm: str = "fprop") -> float:
    """Of the operand that is stored: the weight, or for wgrad the input."""
    stored = _operands(name, gemm)[1]
    return stored.bits_per_value if stored else 16.0


def lowest_of(recipes: Sequence[str]) -> str:
    """Of equals, the last."""
    return min(reversed(recipes), key=bits_of)


def flops_cost(units: Sequence[Unit], low: str) -> Cost:
    total = sum(unit.flops for unit in units)
    return lambda unit, recipe: 0.0 if recipe == low and not unit.unscored else unit.flops / total


def budget_from(
    units: Sequence[Unit],
    low: str,
    low_share: float | None,
    memory: str | float | None,
    step_time: str | float | None,
    card: str,
) -> Budget:
    if sum(given is not None for given in (low_share, memory, step_time)) != 1:
        raise InputError("Give one budget: low_share, memory or step_time, as in --low-share 0.5.")
    loaded = load_card(card)
    if low_share is not None:
        if not isinstance(low_share, int | float) or not 0 <= low_share <= 1:
            raise InputError(f"low_share lies between 0 and 1, as in 0.5, not {low_share!r}.")
        return Budget("high_share", 1 - low_share, flops_cost(units, low))
    if memory is not None:
        whole = sum(_bytes(unit, NONE) for unit in units)
        return Budget("bytes", _amount(memory, whole, BYTES_IN_UNIT, "memory", "2GB"), _bytes)

    def seconds(unit: Unit, recipe: str) -> float:
        total = 0.0
        for calls, tokens, inputs, outputs in unit.shapes.values():
            rows = max(1, round(tokens / calls))
            sizes = gemm_shape(Gemm(unit.key.gemm), rows, inputs, outputs)
            recipes = _operands(recipe, unit.key.gemm)
            total += calls * gemm_seconds(loaded, *sizes, *recipes)
            # A weight is cast once a step.
            values = {"input": tokens * inputs, "grad_output": tokens * outputs}
            values["weight"] = inputs * outputs * (1 if unit.key.product == "linear" else calls)
            casts = zip(Gemm(unit.key.gemm).operands, recipes, strict=True)
            moved = sum(values[operand] * _cast_bytes(cast) for operand, cast in casts)
            total += moved / (loaded.memory_gb_per_s * 1e9)
        return total

    whole = sum(seconds(unit, NONE) for unit in units)
    return Budget("seconds", _amount(step_time, whole, _SECONDS, "step_time", "350ms"), seconds)


def spell_cost(unit: str, cost: float) -> str:
    if unit == "high_share":
        return f"{max(0.0, 1 - cost):.1%} low"
    return f"{cost / 1e6:.4g} MB" if unit == "bytes" else f"{cost * 1e3:.4g} ms"


def _cast_bytes(recipe: Recipe | None) -> float:
    """For each value: its write, and half of its reads, which two GEMMs share."""
    if recipe is None or recipe.is_layer_dtype:
        return 0.0
    return cast_read_bytes([recipe]) / 2 + recipe.bits_per_value / 8


def _bytes(unit: Unit, recipe: str) -> float:
    """fprop and dgrad each keep a copy of the weight, and wgrad one micro-batch's input."""
    values = sum(
        s.in_features * (s.tokens / s.calls if unit.key.gemm == "wgrad" else s.out_features)
        for s in unit.shapes.values()
    )
    return values * bits_of(recipe, unit.key.gemm) / 8


def _amount(
    given: object, whole: float, units: Mapping[str, float], name: str, example: str
) -> float:
    if (amount := parse_quantity(given, {**units, "%": whole / 100})) is not None:
        return amount
    raise InputError(
        f"{name} needs a unit, as in {example}, or is a share of what bfloat16 takes, as in 60%; "
        f"not {str(given)[:80]!r}."
    )
