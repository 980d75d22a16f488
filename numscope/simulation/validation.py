"""Runs a model under a plan and under the rules of thumb, and measures what each does."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from numscope.analysis.planning import baselines, files
from numscope.analysis.planning.budgets import lowest_recipe, stored_bits
from numscope.analysis.planning.scores import (
    NONE,
    Assignment,
    ScoredGemm,
    predict,
)
from numscope.config.plan_file import load_plan
from numscope.errors import InputError
from numscope.simulation.handle import simulate
from numscope.simulation.trials import LossFunction, Trials
from numscope.tracing.torch_private import is_flattened


@dataclass(frozen=True)
class Outcome:
    name: str
    low_share: float
    loss_gap: float
    predicted_loss_gap: float
    # From the unrounded model's predictions; None without `logits`.
    kl: float | None
    # The relative error of the weights' gradients.
    gradient_error: float
    predicted_gradient_error: float


@dataclass(frozen=True)
class Validation:
    loss: float
    outcomes: tuple[Outcome, ...]

    def __str__(self) -> str:
        heads = "low share", "loss gap", "(predicted)", "KL", "grad error", "(predicted)"
        width = max(len(outcome.name) for outcome in self.outcomes)
        lines = [
            f"Unrounded loss: {self.loss:.5g}",
            " " * width + "".join(f"{h:>13}" for h in heads),
        ]
        for name, *figures in (vars(outcome).values() for outcome in self.outcomes):
            cells = ("-" if figure is None else f"{figure:.3g}" for figure in figures)
            lines.append(f"{name:<{width}}" + "".join(f"{cell:>13}" for cell in cells))
        return "\n".join(lines)


def validate(
    model: nn.Module, plan: Any, batches: Iterable[Any], loss_of: LossFunction | None = None
) -> Validation:
    """Compare a plan with each of its recipes alone, and with keeping the first and last blocks.

    `loss_of(model, batch)` returns a mean loss, or something with `loss` and perhaps `logits`. By
    default a dict is the model's keywords, and a tensor its `input_ids` and `labels`. The model's
    weights, gradients, buffers and the RNG are left as they were.
    """
    loaded, kept = load_plan(plan), [] if isinstance(batches, Tensor | Mapping) else list(batches)
    if not isinstance(model, nn.Module) or not kept:
        raise InputError("validate takes a model, a plan, and a list of one or more batches.")
    if any(hasattr(p, "device_mesh") or is_flattened(p) for p in model.parameters()):
        raise InputError("validate needs whole parameters. Call it before sharding the model.")
    files.assign_recipes(loaded, [])
    if not loaded.gemms_in():
        raise InputError("The plan rounds no GEMM, so there is nothing to compare.")
    simulate(model, loaded).remove()
    trials = Trials(model, kept, loss_of or _language_loss)
    with trials.borrowing_the_model():
        units = trials.score_gemms(loaded)
        planned = files.assign_recipes(loaded, units)
        variants, low = _variants(units, planned)
        loss, measured = trials.measure(variants, {unit.key.module for unit in units})
    flops = {unit.key: unit.flops for unit in units}
    scope = sum(flops[key] for key in variants["first and last"])
    outcomes = []
    for name, assignment in variants.items():
        share = sum(flops[key] for key, recipe in assignment.items() if recipe == low) / scope
        (gap, kl, error), predicted = measured[name], predict(units, assignment)
        outcomes.append(Outcome(name, share, gap, predicted[0], kl, error, predicted[1]))
    return Validation(loss, tuple(outcomes))


def _variants(units: list[ScoredGemm], planned: Assignment) -> tuple[dict[str, Assignment], str]:
    """Build the plans to compare, over the kinds of GEMM and the layers that `planned` rounds."""
    rounded = [key for key, recipe in planned.items() if recipe != NONE]
    if not rounded:
        raise InputError(
            "The plan rounds no GEMM that these batches run, so there is nothing to compare."
        )
    kinds, modules = {key[1:] for key in rounded}, {key.module for key in rounded}
    scope = [
        u for u in units if u.key[1:] in kinds and (u.layer is not None or u.key.module in modules)
    ]
    recipes = sorted(
        {planned[unit.key] for unit in scope}, key=lambda name: (-stored_bits(name), name)
    )
    low = lowest_recipe(recipes)
    high = next((name for name in recipes if name not in (low, NONE)), NONE)
    share = sum(u.flops for u in scope if planned[u.key] == low) / sum(u.flops for u in scope)
    uniform = {f"all {name}": {u.key: name for u in scope} for name in recipes if name != NONE}
    rule = baselines.first_and_last(scope, high, low, share)
    return {"plan": planned, "first and last": rule, **uniform}, low


def _language_loss(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    if isinstance(batch, Tensor) and not batch.is_floating_point():
        return model(input_ids=batch, labels=batch)
    raise InputError("Say how to get a batch's loss: loss_of=lambda model, batch: ...")
