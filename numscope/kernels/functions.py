"""The public functions on a single tensor."""

from collections.abc import Iterable

import torch

from numscope.errors import InputError
from numscope.formats import OperandCast, Recipe, Scaling, parse_recipe
from numscope.kernels.backend import check_axis, check_tensor
from numscope.kernels.delayed import AmaxHistory
from numscope.kernels.reduction import Reduction, rounded
from numscope.schema.records import QuantizationStats, Summary


def summarize(x: torch.Tensor) -> Summary:
    """The statistics of a tensor's finite values, and its fingerprint."""
    return Reduction(check_tensor(x)).result()[0]


def quantize(
    x: torch.Tensor, recipe: str | Recipe, axis: int = -1, *, history: AmaxHistory | None = None
) -> torch.Tensor:
    """The values of `x` after rounding by the recipe, as float32, with no gradient.

    Blocks run along the last dimension, or for `axis=0` along all the others, flattened.
    `history` carries the state of `fp8_delayed` from call to call.
    """
    x, parsed = check_tensor(x), parse_recipe(recipe)
    _check_history(history, [parsed])
    return rounded(x, parsed, check_axis(axis, x.dim()), history)


def measure(
    x: torch.Tensor,
    recipes: str | Recipe | Iterable[str | Recipe],
    axis: int = -1,
    *,
    history: AmaxHistory | None = None,
) -> dict[str, QuantizationStats]:
    """What each recipe would do to `x`, keyed by the recipe as typed. No rounded copy is made."""
    x = check_tensor(x)
    axis = check_axis(axis, x.dim())
    typed: dict[str, OperandCast] = {}
    for text in [recipes] if isinstance(recipes, str | Recipe) else recipes:
        recipe = parse_recipe(text)
        operand_cast = OperandCast(recipe.name, recipe, axis if recipe.depends_on_axis else None)
        if (
            typed.setdefault(text if isinstance(text, str) else recipe.name, operand_cast)
            != operand_cast
        ):
            raise InputError(f"Two different recipes are named {recipe.name!r}. Rename one.")
    operand_casts = tuple(dict.fromkeys(typed.values()))
    _check_history(history, [operand_cast.recipe for operand_cast in operand_casts])
    histories = dict.fromkeys(operand_casts, history) if history else None
    errors = dict(
        zip(operand_casts, Reduction(x, operand_casts, histories).result()[1], strict=True)
    )
    return {text: errors[operand_cast] for text, operand_cast in typed.items()}


def _check_history(history: AmaxHistory | None, recipes: list[Recipe]) -> None:
    delayed = sum(recipe.scaling is Scaling.DELAYED for recipe in recipes)
    if history is not None and (delayed != 1 or not isinstance(history, AmaxHistory)):
        raise InputError(
            f"history takes a numscope.AmaxHistory, for exactly one fp8_delayed recipe; "
            f"got {type(history).__name__} for {delayed}."
        )
