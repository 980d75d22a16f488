"""What is to be costed: a planned model, a card, and how the training job holds its tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from numscope.analysis.cost.architecture import (
    BF16,
    FP32,
    PARTS,
    Architecture,
    GemmOperands,
    Matrix,
    ModelBlock,
    Operands,
    kept_format,
)
from numscope.analysis.cost.from_config import read_config
from numscope.analysis.cost.from_run import read_run
from numscope.analysis.cost.hardware import native_tflops
from numscope.config.cards import Card, CardName, load_card
from numscope.config.model_config import ConfigSource
from numscope.config.options import Option, RunName, checked
from numscope.config.plan import Plan, Product, scheme_on_step
from numscope.config.plan_file import load_plan
from numscope.config.recipes import OPTIMIZER
from numscope.config.values import integer, real
from numscope.errors import InputError, did_you_mean
from numscope.formats import Gemm, Recipe, parse_recipe
from numscope.formats.definitions import find_defined
from numscope.formats.optimizer import OptimizerPlan
from numscope.schema.globs import Globs
from numscope.schema.naming import may_not_be_linear
from numscope.store.read.store import Store, open_run

DEFAULT_SEQUENCE = 4096
MAX_COUNT = 2**24


@dataclass(frozen=True)
class TrainingJob:
    model: Architecture
    unplanned: Architecture
    plan: str
    card: Card
    sequence: int
    gradients: Recipe
    optimizer: OptimizerPlan
    activations: Mapping[str, Recipe]
    kv_cache: Recipe
    fused: bool
    keep_bf16: bool
    usable_bytes: int
    notes: tuple[str, ...]

    def in_bf16(self) -> "TrainingJob":
        """The same job with nothing in low precision, against which savings are counted."""
        return replace(
            self,
            model=self.unplanned,
            gradients=FP32 if self.gradients == FP32 else BF16,
            optimizer=OptimizerPlan(),
            activations={},
        )


def count_option(meaning: str, least: int = 1, most: int = MAX_COUNT) -> Option:
    rule = f"is a whole number from {least} to {most:,}"
    return Option(meaning, integer(ge=least, le=most), rule=rule, metavar="N")


def _recipes_by_part(value: Any) -> Any:
    """Parse text such as `attention=fp8,mlp=mxfp4`. A lone recipe and a dict stay as they are."""
    if not isinstance(value, str) or not re.match(r"[^:]*=", value):
        return value
    return _by_part(value, "attention=fp8,mlp=mxfp4")


def _formats_by_part(value: Any) -> Any:
    return _by_part(value, "exp_avg=8bit,exp_avg_sq=8bit") if isinstance(value, str) else value


def _by_part(value: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in value.split(","):
        part, equals, recipe = (word.strip().lower() for word in pair.partition("="))
        if not equals or part in found:
            raise InputError(f"Cannot read {pair!r}. Name each part once, as in {example}.")
        found[part] = recipe
    return found


_SEQUENCE = count_option(
    "Tokens. Default: the run's; or 4096, or the positions if fewer are learned"
)
_ACTIVATIONS = Option(
    f"How activations are kept: a recipe, or `PART=RECIPE,...` for {', '.join(PARTS)}. "
    "Default: as planned",
    read=_recipes_by_part,
    metavar="RECIPES",
)
_OPTIMIZER = Option(
    "Adam's formats, as in `exp_avg=8bit,exp_avg_sq=8bit,weights=bf16,gradients=fp8`. "
    "Default: the plan's, or fp32",
    read=replace(OPTIMIZER, expand=_formats_by_part),
    metavar="FORMATS",
)
_RESERVE = Option(
    "The share of memory left for CUDA, NCCL and fragmentation",
    real(ge=0, lt=1),
    rule="is a share from 0 to below 1, such as 0.1",
    metavar="SHARE",
)


@checked
def build_job(
    source: ConfigSource | Store,
    plan: Any,
    *,
    run: RunName = None,
    card: CardName = "h100",
    sequence: Annotated[int | None, _SEQUENCE] = None,
    gradients: Annotated[str, Option("The recipe of gradients, or fp32", Any)] = "bf16",
    optimizer: Annotated[Any, _OPTIMIZER] = None,
    activations: Annotated[str | Mapping[str, str] | None, _ACTIVATIONS] = None,
    kv_cache: Annotated[str, Option("The recipe of the KV cache", Any)] = "bf16",
    fused: Annotated[
        bool, Option("Fused norms, activation functions and loss, as Megatron's")
    ] = False,
    keep_bf16: Annotated[bool, Option("Keep bf16 weights beside their rounded copies")] = False,
    reserve: Annotated[float, _RESERVE] = 0.1,
    step: Annotated[int | None, count_option("The step, if the plan has `steps`", 0, 2**53)] = None,
) -> TrainingJob:
    """Its options are those of `estimate_cost`, `search_layouts` and `numscope cost`."""
    if isinstance(source, Store) and isinstance(plan, str):
        plan = find_defined(open_run(source, run).config, plan.strip().lower()) or plan
    loaded, hardware = load_plan("none" if plan is None else plan), load_card(card)
    if run is not None and not isinstance(source, Store):
        raise InputError("Give a config.json or a run, not both. A run is read from a store.")
    plain = read_run(open_run(source, run)) if isinstance(source, Store) else read_config(source)
    model, longest = apply_plan(plain, loaded, step), plain.longest_sequence or MAX_COUNT
    if model.unit != "tokens" and sequence not in (None, model.sequence):
        raise InputError(
            f"The size of the {model.unit} is the run's, so `sequence` cannot change it. Capture "
            "a step of the size that you want."
        )
    sequence = sequence or model.sequence or min(DEFAULT_SEQUENCE, longest)
    in_fp32 = str(gradients).strip().lower() == "fp32"
    return TrainingJob(
        model,
        plain,
        str(loaded),
        hardware,
        count_option("Tokens", most=longest).parse("sequence", sequence),
        gradients=FP32 if in_fp32 else kept_format(parse_recipe(gradients)),
        optimizer=loaded.optimizer if optimizer is None else optimizer,
        activations=_activation_formats(activations, model),
        kv_cache=kept_format(parse_recipe(kv_cache)),
        fused=fused,
        keep_bf16=keep_bf16,
        usable_bytes=int(hardware.memory_gib * 2**30 * (1 - reserve)),
        notes=model.notes + _notes_on_card(model, hardware),
    )


def _activation_formats(
    given: str | Mapping[str, str] | None, model: Architecture
) -> dict[str, Recipe]:
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(PARTS, kept_format(parse_recipe(given)))
    present = [part for part in PARTS if any(matrix.part == part for matrix in model.matrices)]
    for part in given:
        if part not in present:
            raise InputError(
                f"The model has no activations called {str(part)[:80]!r}."
                f"{did_you_mean(str(part), present)} It has: {', '.join(present) or 'none'}."
            )
    return {part: kept_format(parse_recipe(text)) for part, text in given.items()}


def _notes_on_card(model: Architecture, card: Card) -> tuple[str, ...]:
    """A note on the planned recipes that the card cannot multiply, if there are any."""
    pairs = {pair for matrix in model.matrices for pair in matrix.pairs}
    for block in model.blocks:
        if block.attention:
            pairs |= {*block.attention.qk, *block.attention.pv}
    # A dequantized backward is meant to run in bf16.
    wanted = (pair for pair in pairs if not (pair.reuses_forward and pair.left == BF16))
    names = {str(pair) for pair in wanted if native_tflops(card, pair) is None}
    if not names:
        return ()
    return (
        f"{card.name} cannot multiply {', '.join(sorted(names))}: such GEMMs are timed as bf16. "
        "Memory is still counted at their width.",
    )


def apply_plan(model: Architecture, plan: Plan, step: int | None) -> Architecture:
    if step is None and plan.has_step_ranges:
        raise InputError("The plan changes with the step. Say which one to cost, with --step.")
    notes, step = _notes_on_patterns(model, plan), step or 0
    if plan.steps and step not in plan.steps:
        return replace(model, notes=(*model.notes, f"The plan does nothing on step {step}."))

    def matrix(given: Matrix) -> Matrix:
        choices = {
            (_planned_operands(plan, name, Product.LINEAR, step), _planned_storage(plan, name))
            for name in given.modules
        }
        if len(choices) > 1:
            raise InputError(
                f"The plan gives {given.modules[0]} and the experts beside it different recipes, "
                "which is not modelled. Give one layer's experts the same."
            )
        [(pairs, stored)] = choices
        return replace(given, pairs=pairs if given.source else given.pairs, stored=stored)

    def block(given: ModelBlock) -> ModelBlock:
        if attention := given.attention:
            qk, pv = (
                _planned_operands(plan, attention.module, p, step) for p in (Product.QK, Product.PV)
            )
            attention = replace(attention, qk=qk, pv=pv)
        return replace(given, matrices=tuple(map(matrix, given.matrices)), attention=attention)

    first, *layers, last = map(block, model.blocks)
    return replace(model, first=first, layers=tuple(layers), last=last, notes=model.notes + notes)


def _planned_operands(plan: Plan, name: str, product: Product, step: int) -> GemmOperands:
    scheme = scheme_on_step(plan.rules_for(name, product), step)
    return tuple(Operands.from_scheme(scheme, gemm, product is Product.LINEAR) for gemm in Gemm)


def _planned_storage(plan: Plan, name: str) -> tuple[Recipe, int] | None:
    rule = next(iter(plan.weight_rules_for(name)), None)
    if rule is None or rule.recipe is None or plan.excludes(name):
        return None
    if rule.dialect != "glob" and may_not_be_linear(name):
        raise InputError(
            f"DeepSpeed's weight_quantization skips what is no nn.Linear, as {name} may be. "
            "Say how weights are stored with the plan's own `weights`."
        )
    return kept_format(rule.recipe), rule.axis


def _notes_on_patterns(model: Architecture, plan: Plan) -> tuple[str, ...]:
    """Note each glob that matches nothing. A plain name that does is a plan for another model."""
    names = {name for matrix in model.matrices for name in matrix.modules}
    names |= {block.attention.module for block in model.blocks if block.attention}
    patterns = [rule.pattern for rule in plan.layers] + list(plan.exclude)
    patterns += [rule.pattern for rule in plan.weights if rule.dialect == "glob"]
    notes = []
    for pattern in Globs(patterns).unmatched(names):
        if pattern in names:
            continue
        if not set(pattern) & set("*?["):
            raise InputError(
                f"The plan names {pattern[:200]!r}, which is no matrix or attention of this "
                f"model.{did_you_mean(pattern, sorted(names))} Use the plan with its own model."
            )
        notes.append(f"The plan's pattern {pattern!r} matches nothing in this model.")
    return tuple(notes)
