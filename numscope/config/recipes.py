"""Recipes and schemes as settings and plans name them, with those that a user defines there."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from numscope.config.documents import Document
from numscope.config.specs import Keys, UnknownKeyError
from numscope.config.values import integer, parse_whole, parser_for
from numscope.errors import InputError
from numscope.formats import Gemm, Recipe, Scheme, define_recipe, parse_scheme
from numscope.formats.composition import compose_scheme
from numscope.formats.custom import checked_name
from numscope.formats.optimizer import PARTS, OptimizerPlan, parse_state_format

FILE_SUFFIXES = (".yaml", ".yml", ".json")
_NUMBER_KEYS = ("exponent_bits", "mantissa_bits", "bias")
_SCHEME_KEYS = ("name", "recipe", *map(str, Gemm))
_defined: ContextVar[dict[str, Scheme]] = ContextVar("defined recipes")


@contextlib.contextmanager
def defining_recipes() -> Iterator[None]:
    """Within this block, `read_scheme` knows by name each recipe or scheme that it was given."""
    token = _defined.set({})
    try:
        yield
    finally:
        _defined.reset(token)


def read_scheme(value: Any) -> Scheme:
    """Parse a recipe, a preset, or the definition of a recipe or of a scheme."""
    defined = _defined.get({})
    if isinstance(value, str):
        return defined.get(value.strip().lower()) or parse_scheme(value)
    if isinstance(value, Mapping):
        value = _define_scheme(value) if is_scheme(value) else _define_recipe(value)
    scheme = parse_scheme(value)
    # Results are stored and looked up by name, so one name must have one meaning.
    for own in (scheme, *map(parse_scheme, scheme.recipes)):
        if defined.setdefault(own.name, own) != own:
            raise InputError(f"Two recipes are named {own.name!r}. Rename one.")
    return scheme


def read_scheme_or_file(value: Any) -> Scheme:
    """Do as `read_scheme` does, but also take the path of a file that defines one scheme."""
    if not isinstance(value, os.PathLike) and not str(value).lower().endswith(FILE_SUFFIXES):
        return read_scheme(value)
    document = Document.load(value, "`fprop: mxfp8`")
    if document.values.keys() & {"default", "layers", "recipes"}:
        raise InputError(
            f"{value} is a plan or holds settings, but only one scheme can be measured from a "
            "file. Give a file with fprop, dgrad and wgrad at its top level."
        )
    return read_scheme_file(document, value)


def read_scheme_file(document: Document, path: str | os.PathLike[str]) -> Scheme:
    """Read a file that holds one definition. Its name is by default the file's."""
    name = re.sub(r"[^a-z0-9]+", "_", Path(path).stem.lower())[:56]
    try:
        checked_name(name)
    except InputError:
        name = f"scheme_{name}"
    return document.merged({"name": name}, {}).read(_read_definition)


def is_scheme(given: Mapping[str, Any]) -> bool:
    return any(gemm in given for gemm in Gemm) or isinstance(given.get("recipe"), str)


def _read_definition(given: Mapping[str, Any]) -> Scheme:
    return read_scheme(given if "exponent_bits" in given else _define_scheme(given))


def _define_scheme(given: Mapping[str, Any]) -> Scheme:
    if unknown := [key for key in given if key not in _SCHEME_KEYS]:
        raise UnknownKeyError(_SCHEME_KEYS, unknown[0])
    if given.get("name") is None:
        raise InputError(
            "A scheme needs a name here. Add one, as in `{name: w4a8, fprop: ...}`. A plan's "
            "default and its rules take fprop, dgrad and wgrad without a name."
        )
    if missing := [gemm for gemm in Gemm if gemm not in given and "recipe" not in given]:
        raise InputError(f"The scheme has no recipe for {missing[0]}. Give it one, or `none`.")
    choices = {gemm: given.get(gemm, given.get("recipe")) for gemm in Gemm}
    return compose_scheme(str(given["name"]), choices, read_scheme)


def _define_recipe(given: Mapping[str, Any]) -> Recipe:
    if empty := [key for key, item in given.items() if item is None]:
        raise InputError(f"The key {empty[0]} has no value. Give it one, or remove it.")
    for needed in ("name", "exponent_bits", "mantissa_bits"):
        if needed not in given:
            raise InputError(
                f"A recipe of your own needs the key {needed}. Add it. (A scheme has a name, and "
                "its operands under fprop, dgrad and wgrad.)"
            )
    parsed: dict[str, Any] = {
        key: parse_whole(item) if key in _NUMBER_KEYS else str(item).lower()
        for key, item in given.items()
    }
    return define_recipe(**parsed)


# A plan's key `optimizer`.
OPTIMIZER = Keys(
    {part: functools.partial(parse_state_format, part) for part in PARTS}
    | {"ranks": parser_for(integer(ge=2, le=2**20))},
    build=lambda values: OptimizerPlan(**values),
)
