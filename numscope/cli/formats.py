"""`numscope formats`."""

from typing import Annotated, Any

import typer

from numscope.cli.options import JsonOption, StoreOption
from numscope.cli.printing import print_json, print_table, print_text
from numscope.formats import PRESETS, RECIPES, Recipe, Scaling, Scheme
from numscope.formats.options import OPTIONS
from numscope.formats.roles import ROLES


def formats(
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also list this YAML file's own recipes.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """List every recipe with its limits and bits per value, then the presets and the options.

    Example: numscope formats --config numscope.yaml
    """
    recipes = dict(RECIPES)
    if config:
        from numscope.config.settings import load_settings

        schemes = load_settings(config, {}).schemes
        recipes |= {scheme.name: scheme.recipe for scheme in schemes if scheme.recipe}
    rows = [_row(recipe) for recipe in recipes.values()]
    if json:
        print_json(rows)
        return
    print_table(list(rows[0]), ([("-" if v is None else v) for v in row.values()] for row in rows))
    print_text("\nLimits are those of an element, before its scale. Bits include block scales.\n")
    operands = ("input", "weight", "grad_output")
    print_table(
        ["preset", *operands],
        (
            [preset.name, *(_spell_recipes(preset, role) for role in operands)]
            for preset in PRESETS.values()
        ),
    )
    print_text("")
    print_table(
        ["option", "scalings", "values", "meaning"],
        ([o.key, " ".join(o.scalings), o.allowed, o.meaning] for o in OPTIONS),
    )


def _row(recipe: Recipe) -> dict[str, Any]:
    element = recipe.grid
    block = f"{recipe.block}x{recipe.block}" if recipe.square else recipe.block
    return {
        "recipe": recipe.name,
        "element": element.name,
        "scaling": recipe.scaling.value,
        "block": None if recipe.scaling is Scaling.NONE else block,
        "bits_per_value": float(recipe.bits_per_value),
        "max": float(element.max_value),
        "min_normal": element.min_normal,
        "min_positive": element.min_positive,
    }


def _spell_recipes(preset: Scheme, role: str) -> str:
    """The recipes that the preset gives an operand, in the GEMMs that read it."""
    names = (preset.of(gemm).recipe_for(role).name for gemm in ROLES[role].gemms)
    return " / ".join(dict.fromkeys(names))
