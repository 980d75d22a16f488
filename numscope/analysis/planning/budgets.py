"""What a recipe costs in a GEMM, and how much a plan may spend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from numscope.analysis.cost.architecture import BF16, Operands
from numscope.analysis.cost.hardware import cast_bytes, gemm_cost, gemm_shape, widening_bytes
from numscope.analysis.planning.candidates import Candidates
from numscope.analysis.precision.scores.gemms import ScoredGemm
from numscope.config.cards import Card, CardName, load_card
from numscope.config.values import BYTES_IN_UNIT, parse_quantity
from numscope.errors import InputError
from numscope.formats import Gemm
from numscope.formats.schemes import NONE

_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}


@dataclass(frozen=True)
class Budget:
    # `high_share` (of the FLOPs that are not low), `bytes` or `seconds`.
    unit: str
    limit: float
    cost: Callable[[ScoredGemm, str], float]


def build_budget(
    gemms: Sequence[ScoredGemm],
    candidates: Candidates,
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
            return 0.0 if (recipe, gemm.key.gemm) in candidates.low else gemm.flops / total

        return Budget("high_share", 1 - low_share, high_share)

    @functools.cache
    def operands(recipe: str, product: str, kind: str) -> Operands:
        return Operands.from_scheme(candidates.schemes[recipe], Gemm(kind), product == "linear")

    def cost(gemm: ScoredGemm, recipe: str) -> float:
        pair = operands(recipe, *gemm.key[1:])
        return _seconds(loaded, gemm, pair) if memory is None else _bytes(gemm, pair)

    whole = sum(cost(gemm, NONE) for gemm in gemms)
    if memory is not None:
        return Budget("bytes", _amount(memory, whole, BYTES_IN_UNIT, "memory", "2GB"), cost)
    return Budget("seconds", _amount(step_time, whole, _SECONDS, "step_time", "350ms"), cost)


def spell_cost(unit: str, cost: float) -> str:
    if unit == "high_share":
        return f"{max(0.0, 1 - cost):.1%} low"
    return f"{cost / 1e6:.4g} MB" if unit == "bytes" else f"{cost * 1e3:.4g} ms"


def _seconds(card: Card, gemm: ScoredGemm, pair: Operands) -> float:
    """The modelled time of a GEMM and of its casts in one step."""
    total, kind = 0.0, Gemm(gemm.key.gemm)
    rounded = [pair.left] if pair.reuses_forward else [pair.left, pair.right]
    for calls, tokens, inputs, outputs in gemm.shapes.values():
        _, depth, cols = shape = gemm_shape(kind, max(1, round(tokens / calls)), inputs, outputs)
        _, seconds = gemm_cost(card, shape, pair)
        # A weight is cast once a step.
        values = {"input": tokens * inputs, "grad_output": tokens * outputs}
        values["weight"] = inputs * outputs * (1 if gemm.key.product == "linear" else calls)
        # Two GEMMs read each operand, and share the reads of its cast.
        moved = calls * widening_bytes(card, pair, depth * cols) + sum(
            values[operand] * cast_bytes([own], 1, own.bits_per_value / 8, shared_by=2)
            for operand, own in zip(kind.operands, rounded, strict=False)
            if own != BF16
        )
        total += calls * seconds + moved / (card.memory_gb_per_s * 1e9)
    return total


def _bytes(gemm: ScoredGemm, pair: Operands) -> float:
    """fprop and dgrad each keep a copy of the weight, and wgrad one micro-batch's input."""
    if pair.reuses_forward and gemm.key.gemm == "dgrad":
        return 0.0
    values = sum(
        s.in_features * (s.tokens / s.calls if gemm.key.gemm == "wgrad" else s.out_features)
        for s in gemm.shapes.values()
    )
    return values * pair.right.bits_per_value / 8


def _amount(
    given: object, whole: float, units: Mapping[str, float], name: str, example: str
) -> float:
    if (amount := parse_quantity(given, {**units, "%": whole / 100})) is not None:
        return amount
    raise InputError(
        f"{name} needs a unit, as in {example}, or is a share of what bfloat16 takes, as in 60%; "
        f"not {str(given)[:80]!r}."
    )
