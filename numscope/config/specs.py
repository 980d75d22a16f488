"""How values nest: in lists, under known keys, or under patterns.

A spec is a parser, or one of the containers here. A container's `expand` turns short forms, such
as a lone item, into the full one, and its `build` makes the result from the checked parts.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from numscope.config.values import Numbers, Parser, parse_glob, parse_span, quoted
from numscope.errors import BadValueError, InputError, located

Spec: TypeAlias = "Parser | ListOf | MapOf | Keys"
# The keys and indexes that lead to a value.
KeyPath = tuple[Any, ...]


class UnknownKeyError(BadValueError):
    def __init__(self, known: Collection[str], *path: Any) -> None:
        super().__init__("Unknown key.", *path)
        self.known = known


def _unchanged(value: Any) -> Any:
    return value


def as_list(value: Any) -> Iterable[Any]:
    """Let a lone item stand for a list of one."""
    is_lone = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    return [value] if is_lone else value


def as_words(value: Any) -> Iterable[Any]:
    """Split text at commas and spaces, except within `10 - 20` or `mxfp4 : block = 16`."""
    if not isinstance(value, str):
        return as_list(value)
    # One space for each run of them, or matching takes time as the square of its length.
    return re.split(r" ?, ?|(?<![-:=]) (?![-:=])", " ".join(value.split()).strip(" ,"))


@dataclass(frozen=True, eq=False)
class ListOf:
    item: Spec
    expand: Parser = as_list
    build: Parser = tuple

    def unpack(self, value: Any) -> list[Any]:
        return list(self.expand(value))


@dataclass(frozen=True, eq=False)
class MapOf:
    """Values of one spec under keys that the user chooses, such as globs."""

    item: Spec
    # What to say of anything that is no mapping.
    expected: str
    expand: Parser = _unchanged
    build: Parser = _unchanged

    def unpack(self, value: Any) -> dict[str, Any]:
        if not isinstance(value := self.expand(value), Mapping):
            raise InputError(self.expected)
        return {parse_glob(key): item for key, item in value.items()}


@dataclass(frozen=True, eq=False)
class Keys:
    """Known keys, each with its own spec. They are checked in this order, and may be left out."""

    specs: Mapping[str, Spec]
    expand: Parser = _unchanged
    build: Parser = _unchanged
    # These get None as a value. For any other key, None is as if it were left out.
    nullable: Collection[str] = ()

    def unpack(self, value: Any) -> dict[str, Any]:
        if not isinstance(value := self.expand(value), Mapping):
            raise InputError(f"Expected keys with values, not {quoted(value)}.")
        return {
            key: item
            for key, item in value.items()
            if item is not None or key in self.nullable or key not in self.specs
        }


def _as_spans(value: Any) -> Iterable[Any]:
    is_span = isinstance(value, range) and value.step == 1 and value
    return [f"{value[0]}-{value[-1]}"] if is_span else as_words(value)


GLOBS = ListOf(parse_glob)
NUMBERS = ListOf(parse_span, _as_spans, lambda spans: Numbers(tuple(spans)))


def walk(spec: Spec, value: Any, *path: Any) -> Any:
    """Check a value that came from Python, without pydantic, which training may not have."""
    try:
        if callable(spec):
            return spec(value)
        if isinstance(spec, ListOf):
            items = enumerate(spec.unpack(value))
            return spec.build([walk(spec.item, item, index) for index, item in items])
        given = spec.unpack(value)
        if isinstance(spec, MapOf):
            return spec.build({key: walk(spec.item, given[key], key) for key in given})
        if unknown := [key for key in given if key not in spec.specs]:
            raise UnknownKeyError(spec.specs, unknown[0])
        known = (key for key in spec.specs if key in given)
        return spec.build({key: walk(spec.specs[key], given[key], key) for key in known})
    except InputError as error:
        raise located(error, *path) from None
