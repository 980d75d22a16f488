"""Recipes as settings and plans name them, with those that a user defines there."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from numscope.config.values import parse_whole
from numscope.errors import InputError
from numscope.formats import Recipe, Scheme, define_recipe, parse_scheme

_NUMBER_KEYS = ("exponent_bits", "mantissa_bits", "bias")
_defined: ContextVar[dict[str, Recipe]] = ContextVar("defined recipes")


@contextlib.contextmanager
def defining_recipes() -> Iterator[None]:
    """Within this block, `read_scheme` knows by name each recipe that it has been given."""
    token = _defined.set({})
    try:
        yield
    finally:
        _defined.reset(token)


def read_scheme(value: Any) -> Scheme:
    """Parse a recipe, a preset or the definition of a recipe."""
    defined = _defined.get({})
    if isinstance(value, str):
        return parse_scheme(defined.get(value.strip().lower(), value))
    if isinstance(value, Mapping):
        value = _define(value)
    if isinstance(value, Recipe):
        defined[value.name] = value
    return parse_scheme(value)


def _define(given: Mapping[str, Any]) -> Recipe:
    if empty := [key for key, item in given.items() if item is None]:
        raise InputError(f"The key {empty[0]} has no value. Give it one, or remove it.")
    for needed in ("name", "exponent_bits", "mantissa_bits"):
        if needed not in given:
            raise InputError(f"A recipe of your own needs the key {needed}. Add it.")
    parsed: dict[str, Any] = {
        key: parse_whole(item) if key in _NUMBER_KEYS else str(item).lower()
        for key, item in given.items()
    }
    return define_recipe(**parsed)
