"""Schemes that users compose from recipes, and the plain data that describes them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from numscope.errors import BadValueError, InputError, did_you_mean, located
from numscope.formats.custom import checked_name, recipe_definition
from numscope.formats.names import PRESETS, add_options, parse_recipe, parse_scheme
from numscope.formats.options import OPTIONS
from numscope.formats.recipes import RECIPES, Recipe
from numscope.formats.roles import Gemm
from numscope.formats.schemes import FORWARD, NONE, TIMES, GemmScheme, Scheme, bind_forward

Operand = str | Recipe | None
GemmChoice = Operand | Scheme | Mapping[str, Operand | int]
# Turns whatever stands for a recipe or a scheme into a scheme. A file's reader knows more names.
Reader = Callable[[Any], Scheme]


def define_scheme(name: str, *, fprop: GemmChoice, dgrad: GemmChoice, wgrad: GemmChoice) -> Scheme:
    """Give each operand of each GEMM its own recipe. Pass the result wherever a preset goes.

    A GEMM takes a recipe, a preset, "none", or a mapping from its two operands to recipes. There,
    "none" leaves an operand in high precision, and "forward" reuses the value that fprop rounded.
    The mapping may also hold `recipe`, for both operands, and `hadamard`, the size of a transform.
    """
    try:
        return compose_scheme(name, dict(zip(Gemm, (fprop, dgrad, wgrad), strict=True)))
    except BadValueError as error:
        raise InputError(f"Scheme {name!r}, in {'.'.join(error.path)}: {error}") from None


def compose_scheme(name: str, choices: Mapping[Gemm, Any], read: Reader = parse_scheme) -> Scheme:
    name, gemms = checked_name(name), []
    for gemm, choice in choices.items():
        with _under(gemm.value):
            source = compose_gemm(gemm, choice, read)
        gemms.append(source.get(gemm) if source else None)
    return Scheme(name, tuple(replace(own, name=name) for own in bind_forward(gemms)))


def compose_gemm(gemm: Gemm, choice: Any, read: Reader = parse_scheme) -> Scheme | None:
    """Read how one GEMM is rounded, and return a scheme to take that GEMM from.

    A `forward` operand has no recipe until `bind_forward` gives it one.
    """
    if not isinstance(choice, Mapping) or choice.keys() & {"name", "exponent_bits"}:
        return None if _is_word(choice, NONE) else read(choice)
    keys = _check_keys(gemm, choice)
    recipes: list[Recipe | None] = []
    for role, key in keys.items():
        with _under(key):
            recipes.append(_read_operand(gemm, role, choice[key], read))
    reuses = _is_word(choice[keys[gemm.operands[1]]], FORWARD)
    if choice.get("hadamard") is not None:
        size = str(choice["hadamard"]).strip().lower().removesuffix(".0")
        with _under("hadamard"):
            recipes = [_rotated(recipe, size) for recipe in recipes]
    left, right = recipes
    if not (left or right or reuses):
        return None
    name = TIMES.join(
        (left.name if left else NONE, FORWARD if reuses else getattr(right, "name", NONE))
    )
    return Scheme(name, (GemmScheme(name, gemm, left, right, right, reuses),))


def scheme_definition(scheme: Scheme) -> str | dict[str, Any]:
    """Return the plain data that reads back as this scheme: a built-in name, or a definition."""
    if scheme.recipe:
        return _recipe_data(scheme.recipe)
    if PRESETS.get(scheme.name) == scheme:
        return scheme.name
    return {"name": scheme.name, **{gemm.value: gemm_definition(scheme.of(gemm)) for gemm in Gemm}}


def gemm_definition(own: GemmScheme) -> str | dict[str, Any]:
    """Return what to write under a GEMM's key for it to be rounded like this."""
    if not (own.recipes or own.reuses_forward):
        return NONE
    if own.right != own.right_in_attention and not own.reuses_forward:
        # Only a preset rounds attention's right operand otherwise than a weight.
        for preset in PRESETS.values():
            if replace(preset.of(own.gemm), name=own.name) == own:
                return preset.name
    data: dict[str, Any] = {}
    for role, recipe in zip(own.gemm.operands, own.operands(), strict=True):
        if own.reuses_forward and role != "grad_output":
            data[role] = FORWARD
        elif recipe and (base := recipe.name.partition(":")[0]) not in (*RECIPES, recipe.name):
            # A user's recipe has an option in its name only if its GEMM added the transform.
            data[role] = recipe_definition(replace(recipe, name=base, hadamard=False))
            data["hadamard"] = recipe.name.rpartition("=")[2]
        else:
            data[role] = _recipe_data(recipe) if recipe else NONE
    return data


def _recipe_data(recipe: Recipe) -> str | dict[str, Any]:
    return recipe.name if recipe.name.partition(":")[0] in RECIPES else recipe_definition(recipe)


def _check_keys(gemm: Gemm, choice: Mapping[str, Any]) -> dict[str, str]:
    """Return the key that gives each operand its recipe."""
    known = (*gemm.operands, "recipe", "hadamard")
    for key in map(str, choice):
        if key not in known:
            hint = did_you_mean(key, known)
            if key.partition(":")[0] in known:
                hint = " Put a space after its colon."
            elif key.partition("=")[0] in (option.key for option in OPTIONS):
                hint = " An option follows its recipe and a colon, as in nvfp4:outer=row."
            raise BadValueError(
                f"{gemm} has no operand {key[:80]!r}.{hint} It multiplies "
                f"{' and '.join(gemm.operands)}, and also takes recipe and hadamard.",
                key,
            )
    keys = {role: role if role in choice else "recipe" for role in gemm.operands}
    if missing := [role for role, key in keys.items() if key not in choice]:
        raise InputError(
            f"{gemm} has no recipe for {missing[0]}. Give it one, or `none`. A GEMM that lists "
            "its operands takes none from outside, but it may have a `recipe` of its own."
        )
    return keys


def _read_operand(gemm: Gemm, role: str, choice: Any, read: Reader) -> Recipe | None:
    if _is_word(choice, NONE):
        return None
    if choice == "":
        raise InputError("It has no value. Give it a recipe, or `none`.")
    if not _is_word(choice, FORWARD):
        return parse_recipe(read(choice))
    if gemm is Gemm.FPROP:
        why = "it means the value that fprop itself rounded, and is for dgrad and wgrad"
    elif role == "grad_output":
        why = "fprop never sees a gradient"
    else:
        return None
    raise InputError(
        f"{gemm}'s {role} cannot be `{FORWARD}`, because {why}. Give it a recipe, or `none`."
    )


def _rotated(recipe: Recipe | None, size: str) -> Recipe | None:
    """Give an operand the Hadamard transform that its GEMM asks for."""
    if recipe is None:
        if size == "false":
            return None
        raise InputError(
            "A Hadamard transform cancels only if both operands get it, and one that is `none` or "
            f"`{FORWARD}` gets none. Give both operands a recipe, or drop hadamard."
        )
    rotated = add_options(recipe, {"hadamard": size})
    if recipe.hadamard and rotated.hadamard != recipe.hadamard:
        raise InputError(f"{recipe.name} has another Hadamard transform already. Keep one of them.")
    return rotated


def _is_word(choice: object, word: str) -> bool:
    return (NONE if choice is None else str(choice).strip().lower()) == word


@contextlib.contextmanager
def _under(key: str) -> Iterator[None]:
    """Note in an error that it is about the value of this key."""
    try:
        yield
    except InputError as error:
        raise located(error, key) from None
