"""Recipes and presets by name, the run's own among them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any

from numscope.config.options import Option
from numscope.errors import InputError
from numscope.formats import (
    ElementFormat,
    Recipe,
    Scaling,
    Scheme,
    parse_recipe,
    parse_scheme,
)
from numscope.schema.records import Run

# Past this, the 8 bits that a float32's fingerprint keeps say nothing about a format's errors.
MAX_MANTISSA_BITS = 3
MAX_RECIPES = 64


def _name_or_scheme(value: Any) -> str | Scheme:
    return value if isinstance(value, str) else parse_scheme(value)


def recipe_option(meaning: str, most: int | None = None) -> Option:
    return Option(meaning, str, most, _name_or_scheme)


Recipes = Annotated[
    Sequence[str | Scheme] | None,
    recipe_option("Recipes and presets. Default: those measured at capture", MAX_RECIPES),
]


def scheme_of(run: Run, typed: str | Recipe | Scheme) -> Scheme:
    if not isinstance(typed, str):
        return parse_scheme(typed)
    defined = json.loads(run.config).get("defined_recipes", {}).get(typed.strip().lower())
    if defined is None:
        return parse_scheme(typed)
    element = ElementFormat(**defined["element"] | {"taper": tuple(defined["element"]["taper"])})
    return parse_scheme(
        Recipe(**defined | {"element": element, "scaling": Scaling(defined["scaling"])})
    )


def recipe_of(run: Run, typed: str | Recipe | Scheme) -> Recipe:
    return parse_recipe(scheme_of(run, typed))


def schemes_of(run: Run, typed: Iterable[str | Scheme]) -> tuple[Scheme, ...]:
    found: dict[str, Scheme] = {}
    for given in typed:
        scheme = scheme_of(run, given)
        # Errors measured at capture are found by name.
        defined = scheme.name in json.loads(run.config).get("defined_recipes", {})
        if found.setdefault(scheme.name, scheme) != scheme or (
            defined and scheme_of(run, scheme.name) != scheme
        ):
            raise InputError(f"Two different recipes are named {scheme.name!r}. Rename one.")
    return tuple(found.values())


@dataclass(frozen=True)
class RecipeSchedule:
    """Which recipes capture was asked to measure on which modules."""

    default: tuple[str, ...] = ()
    # Each section's glob and recipes. The first that matches holds.
    sections: tuple[tuple[str, tuple[str, ...]], ...] = ()

    def of_module(self, module: str) -> tuple[str, ...]:
        matching = (own for glob, own in self.sections if fnmatchcase(module, glob))
        return next(matching, self.default)

    def leaves_out(self, module: str, recipe: str) -> bool:
        """Whether the user asked for this recipe on other modules, and not on this one."""
        asked = recipe in self.default or any(recipe in own for _, own in self.sections)
        return asked and recipe not in self.of_module(module)


def recipe_schedule(run: Run) -> RecipeSchedule:
    config = json.loads(run.config)
    default = tuple(config.get("recipes") or ())
    sections = (
        (glob, default if section.get("recipes") is None else tuple(section["recipes"]))
        for glob, section in (config.get("layers") or {}).items()
    )
    return RecipeSchedule(default, tuple(sections))


def captured_recipes(run: Run) -> list[str]:
    """In the order in which they were asked for."""
    config = json.loads(run.config)
    names = list(config.get("recipes") or ())
    for section in (config.get("layers") or {}).values():
        names += section.get("recipes") or ()
    return list(dict.fromkeys(names))
