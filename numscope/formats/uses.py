"""Which measurements a tensor needs, given its role and the recipes asked for."""

import functools
from dataclasses import dataclass

from numscope.formats.gemms import OPERAND_AXES, OPERAND_ROLES, PARAMETER_ROLES, RESULT_OF, Gemm
from numscope.formats.names import parse_recipe
from numscope.formats.presets import Preset
from numscope.formats.recipes import Recipe


@dataclass(frozen=True)
class Use:
    """One recipe applied to a tensor. `scheme` is the recipe or preset that was asked for."""

    scheme: str
    recipe: Recipe
    axis: int | None = None
    gemm: Gemm | None = None

    def __hash__(self) -> int:
        return hash((self.scheme, self.recipe.name, self.axis))


@functools.lru_cache(maxsize=1024)
def uses_of(role: str, schemes: tuple[Recipe | Preset, ...], gemm: bool = True) -> tuple[Use, ...]:
    """`gemm` is false for a module that multiplies no matrices. Any other role is an operand."""
    if role in RESULT_OF or role in PARAMETER_ROLES or not gemm:
        dtypes = [s for s in schemes if isinstance(s, Recipe) and s.is_layer_dtype]
        return tuple(Use(recipe.name, recipe) for recipe in dtypes)
    return tuple(use for scheme in schemes for use in _operand_uses(role, scheme))


def operand_recipes(
    scheme: Recipe | Preset, gemm: Gemm, has_weight: bool = True
) -> tuple[Recipe, Recipe]:
    """Of the GEMM's left and right operand. Attention has an activation in the weight's place."""
    roles = ("input" if r == "weight" and not has_weight else r for r in OPERAND_ROLES[gemm])
    left, right = (operand_recipe(scheme, role, gemm) for role in roles)
    return left, right


def operand_recipe(scheme: Recipe | Preset, role: str, gemm: Gemm) -> Recipe:
    """What the scheme gives "input", "weight" or "grad_output" in one GEMM."""
    return parse_recipe(scheme.recipe_text(role, gemm)) if isinstance(scheme, Preset) else scheme


def _operand_uses(role: str, scheme: Recipe | Preset) -> list[Use]:
    known = role in OPERAND_AXES
    # Presets know nothing of attention, whose forward operands are all activations.
    operand = {"weight": "weight", "grad_output": "grad_output", "grad_scores": "grad_output"}
    uses = []
    for gemm, axis in OPERAND_AXES[role if known else "input"].items():
        recipe = operand_recipe(scheme, operand.get(role, "input"), gemm)
        if recipe.depends_on_axis:
            uses.append(Use(scheme.name, recipe, axis, gemm if known else None))
        else:
            uses.append(Use(scheme.name, recipe))
    return list(dict.fromkeys(uses))
