"""What is to be costed: a planned model, a card, and how the training job holds its tensors."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numscope.analysis.cost.architecture import FP32, PARTS, Architecture
from numscope.analysis.cost.families import read_config
from numscope.analysis.cost.precision import held_as, planned
from numscope.analysis.cost.roofline import native_tflops
from numscope.config.cards import Card, load_card
from numscope.config.model_config import ConfigSource
from numscope.config.plan_file import load_plan
from numscope.config.values import parse_whole
from numscope.errors import InputError, did_you_mean
from numscope.formats import Recipe, parse_recipe

if TYPE_CHECKING:
    from numscope.store.read.store import Store

DEFAULT_SEQUENCE = 4096
MAX_GPUS, MAX_COUNT = 2**20, 2**24


@dataclass(frozen=True)
class Job:
    model: Architecture
    plan: str
    card: Card
    sequence: int
    gradients: Recipe
    activations: Mapping[str, Recipe]
    kv_cache: Recipe
    fused: bool
    keep_bf16: bool
    usable_bytes: int
    notes: tuple[str, ...]


def job_of(
    source: "ConfigSource | Store",
    plan: Any,
    *,
    run: str | None = None,
    card: str | os.PathLike[str] = "h100",
    sequence: int | None = None,
    gradients: str = "bf16",
    activations: str | Mapping[str, str] | None = None,
    kv_cache: str = "bf16",
    fused: bool = False,
    keep_bf16: bool = False,
    reserve: float = 0.1,
    step: int | None = None,
) -> Job:
    if not isinstance(reserve, numbers.Real) or not 0 <= reserve < 1:
        raise InputError(f"reserve is a share from 0 to below 1, such as 0.1, not {reserve!r}.")
    loaded, hardware = load_plan("none" if plan is None else plan), load_card(os.fspath(card))
    step = None if step is None else counted("step", step, least=0, most=2**53)
    model = planned(_model_of(source, run), loaded, step)
    if sequence is None:
        sequence = model.sequence or min(DEFAULT_SEQUENCE, model.longest_sequence or MAX_COUNT)
    in_fp32 = str(gradients).strip().lower() == "fp32"
    return Job(
        model,
        str(loaded),
        hardware,
        counted("sequence", sequence, most=model.longest_sequence or MAX_COUNT),
        gradients=FP32 if in_fp32 else held_as(parse_recipe(gradients)),
        activations=_activation_formats(activations, model),
        kv_cache=held_as(parse_recipe(kv_cache)),
        fused=bool(fused),
        keep_bf16=bool(keep_bf16),
        usable_bytes=int(hardware.memory_gib * 2**30 * (1 - reserve)),
        notes=model.notes + _lacking(model, hardware),
    )


def counted(name: str, value: Any, least: int = 1, most: int = MAX_COUNT) -> int:
    try:
        if least <= (number := parse_whole(value)) <= most:
            return number
    except InputError:
        pass
    raise InputError(f"{name} is a whole number from {least} to {most:,}, not {str(value)[:80]}.")


def _model_of(source: "ConfigSource | Store", run: str | None) -> Architecture:
    from numscope.analysis.cost.run_structure import read_run
    from numscope.store.read.store import Store

    if isinstance(source, Store):
        return read_run(source, run)
    if run is not None:
        raise InputError("Give a config.json or a run, not both. A run is read from a store.")
    return read_config(source)


def _activation_formats(
    given: str | Mapping[str, str] | None, model: Architecture
) -> dict[str, Recipe]:
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(PARTS, held_as(parse_recipe(given)))
    present = [part for part in PARTS if any(matrix.part == part for matrix in model.matrices)]
    for part in given:
        if part not in present:
            raise InputError(
                f"The model has no activations called {str(part)[:80]!r}."
                f"{did_you_mean(str(part), present)} It has: {', '.join(present) or 'none'}."
            )
    return {part: held_as(parse_recipe(text)) for part, text in given.items()}


def _lacking(model: Architecture, card: Card) -> tuple[str, ...]:
    pairs = {pair for matrix in model.matrices for pair in matrix.pairs}
    for block in model.blocks:
        if block.attention:
            pairs |= {*block.attention.qk, *block.attention.pv}
    names = {
        " × ".join(dict.fromkeys(recipe.name for recipe in pair))
        for pair in pairs
        if native_tflops(card, *pair) is None
    }
    if not names:
        return ()
    return (
        f"{card.name} cannot multiply {', '.join(sorted(names))}: such GEMMs are timed as bf16. "
        "Memory is still counted at their width.",
    )
