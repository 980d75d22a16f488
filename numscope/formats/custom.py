"""Recipes that users define."""

import contextlib
import re
from dataclasses import replace
from typing import Any, get_args

from numscope.errors import InputError
from numscope.formats.elements import Specials, float_format
from numscope.formats.names import PRESETS
from numscope.formats.options import OPTIONS, with_options
from numscope.formats.recipes import ALIASES, RECIPES, Block, Recipe, Scaling
from numscope.formats.schemes import FORWARD, NONE


def define_recipe(
    name: str,
    *,
    exponent_bits: int,
    mantissa_bits: int,
    bias: int | None = None,
    specials: Specials = "none",
    block: Block | None = None,
    rule: str | None = None,
    **options: str | int | bool,
) -> Recipe:
    """A recipe for a float format of your own. Pass it wherever a recipe's name goes.

    With neither `block` nor `rule` it is a plain saturating cast. An MX rule (`rceil` by default)
    gives each block (32 by default) a power-of-two scale; `rule="amax"` gives each block (the
    whole tensor by default) a float32 scale. `options` are those of built-in recipes.
    """
    name = checked_name(name)
    if specials not in get_args(Specials):
        raise InputError(f"specials is one of {', '.join(get_args(Specials))}, not {specials!r}.")
    numbers = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}
    for key, value in (numbers | {"bias": 0 if bias is None else bias}).items():
        if type(value) is not int:
            raise InputError(f"{key} of recipe {name!r} must be a whole number, not {value!r}.")
    if "element" in options:
        raise InputError(f"Recipe {name!r} defines its own element format. Drop `element`.")

    element = float_format(name, exponent_bits, mantissa_bits, bias, specials)
    if block is None and rule is None:
        base = Recipe(name, element)
    elif str(rule).lower() == "amax":
        base = Recipe(name, element, Scaling.AMAX)
        rule = None
    else:
        base = replace(RECIPES["mxfp8"], name=name, element=element)
    given = {"block": block, "rule": rule, **options}
    typed = {key: str(value).lower() for key, value in given.items() if value is not None}
    try:
        return replace(with_options(base, typed), name=name)
    except InputError as error:
        raise InputError(f"Recipe {name!r}: {error}") from None


def recipe_definition(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments of `define_recipe` that make this recipe."""
    element = recipe.element
    shape = (
        element.bits - 1 - element.mantissa_bits,
        element.mantissa_bits,
        1 - element.min_exponent,
    )
    data: dict[str, Any] = {"name": recipe.name}
    data |= zip(("exponent_bits", "mantissa_bits", "bias"), shape, strict=True)
    if recipe.scaling is not Scaling.NONE:
        data["rule"] = "amax" if recipe.scaling is Scaling.AMAX else recipe.rule
    default = RECIPES["mxfp8"] if recipe.scaling is Scaling.MX else RECIPES["fp8"]
    for option in OPTIONS:
        value = getattr(recipe, option.attribute)
        is_own = recipe.scaling in option.scalings and option.key != "element"
        if is_own and value != getattr(default, option.attribute):
            data[option.key] = option.spell(value)
    for specials in get_args(Specials):
        with contextlib.suppress(InputError):
            if define_recipe(**data, specials=specials) == recipe:
                return data | {"specials": specials}
    raise InputError(f"Recipe {recipe.name!r} cannot be written down. Make it with define_recipe.")


def checked_name(name: str) -> str:
    """Return the name of a user's recipe or scheme in lower case, if it may have that name."""
    name = str(name).strip().lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise InputError(
            f"The name {name[:80]!r} must start with a letter and hold at most 64 letters, "
            "digits and underscores."
        )
    if name in (*RECIPES, *PRESETS, *ALIASES, NONE, FORWARD):
        raise InputError(f"{name!r} is a built-in name. Give your recipe or scheme another.")
    return name
