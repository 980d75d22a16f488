"""Parsers of single values as people type them: numbers, ranges, switches, sizes and globs."""

import contextlib
import functools
import math
import numbers
import operator
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from numscope.errors import InputError, did_you_mean

# Returns the checked value, or raises InputError. Every value from a file arrives as text.
Parser = Callable[[Any], Any]

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SHORT_SWITCHES = dict.fromkeys("1ty", True) | dict.fromkeys("0fn", False)

_QUANTITY = re.compile(r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?)\s*([a-z]+|%)")
BYTES_IN_UNIT = {"b": 1} | {
    prefix + unit: base**power // (8 if unit.endswith("bit") else 1)
    for power, prefix in enumerate("kmgtpe", 1)
    for unit, base in {"": 1000, "b": 1000, "bit": 1000, "ib": 1024, "ibit": 1024}.items()
}
_COMPARISONS = {
    "ge": "greater than or equal to",
    "gt": "greater than",
    "le": "less than or equal to",
    "lt": "less than",
}


@dataclass(frozen=True)
class Numbers:
    """A set of whole numbers, such as steps, as ranges with both ends included."""

    spans: tuple[tuple[int, int | None], ...]

    def __contains__(self, number: int) -> bool:
        return any(low <= number and (high is None or number <= high) for low, high in self.spans)

    def __str__(self) -> str:
        return ", ".join(
            str(low) if low == high else f"{low}-{'' if high is None else high}"
            for low, high in self.spans
        )


@dataclass(frozen=True, eq=False)
class _Limits:
    bounds: dict[str, float]

    def __call__(self, number: float) -> float:
        for name, bound in self.bounds.items():
            if not getattr(operator, name)(number, bound):
                raise InputError(f"Input should be {_COMPARISONS[name]} {bound}, not '{number}'.")
        return number

    def __get_pydantic_core_schema__(self, kind: type, handler: Callable[[type], Any]) -> Any:
        """Give the API's schema the same limits."""
        return handler(kind) | self.bounds | ({"allow_inf_nan": False} if kind is float else {})


def integer(**bounds: int) -> Any:
    """The type of a whole number within the bounds `ge`, `gt`, `le` and `lt`."""
    return Annotated[int, _Limits({**bounds})]


def real(**bounds: float) -> Any:
    """The type of a finite number within the bounds `ge`, `gt`, `le` and `lt`."""
    return Annotated[float, _Limits(bounds)]


def parser_for(kind: Any) -> Parser:
    """The parser of a bool, an int, a float, a str or a `Literal`, with any `Annotated` check."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        base, check = arguments
        parse = parser_for(base)
        return lambda value: check(parse(value))
    return functools.partial(_parse_choice, arguments) if origin is Literal else _PARSERS[kind]


def quoted(value: Any) -> str:
    """The start of a value, in quotes, for a message."""
    return repr(str(value)[:80])


def parse_whole(value: Any) -> int:
    """Parse a whole number, also in the forms 1_000, 1e3 and 100.0."""
    if value is None:
        raise InputError("It has no value. Give it a whole number, or remove it.")
    if isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool):
        return int(value)
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and float(value).is_integer() and abs(float(value)) < 2**53:
            return int(float(value))
    raise InputError(f"Expected a whole number, not {quoted(value)}.")


def parse_number(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise InputError(f"Expected a finite number, not {quoted(value)}.")


def parse_switch(value: Any) -> bool:
    if (found := (SWITCHES | _SHORT_SWITCHES).get(str(value).strip().lower())) is None:
        raise InputError(f"Expected true or false, not {quoted(value)}.")
    return found


def parse_text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"Input should be a valid string, not {quoted(value)}.")
    return value


def parse_glob(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"Expected a glob such as '*.mlp.*', not {quoted(value)}.")
    return value


def parse_span(value: Any) -> tuple[int, int | None]:
    """Parse 5, 10-20 or 500- into its two ends. An open end is None."""
    low, dash, high = (part.strip() for part in str(value).partition("-"))
    with contextlib.suppress(InputError):
        first, last = parse_whole(low), None if dash and not high else parse_whole(high or low)
        if last is None or first <= last:
            return first, last
    raise InputError(
        f"Expected a number from 0, or a range such as 10-20 or 500-, not {quoted(value)}."
    )


def parse_quantity(value: Any, units: Mapping[str, float]) -> float | None:
    """Parse a number with one of these units, as in 1.5GB or 350 ms. Anything else gives None."""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    amount = float(match[1]) * units.get(match[2], math.nan) if match else math.nan
    return amount if math.isfinite(amount) else None


def parse_size(value: Any) -> int:
    """Parse a number of bytes, with or without a unit."""
    with contextlib.suppress(InputError):
        size = parse_quantity(value, BYTES_IN_UNIT)
        if (count := parse_whole(value) if size is None else int(size)) >= 0:
            return count
    raise InputError(f"Expected a size such as 500MB or 2GiB, not {quoted(value)}.")


def is_none(value: Any) -> bool:
    """Whether this stands for no recipe."""
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def _parse_choice(choices: tuple[str, ...], value: Any) -> str:
    if isinstance(value, str) and value in choices:
        return value
    listed = " or ".join(filter(None, [", ".join(map(repr, choices[:-1])), repr(choices[-1])]))
    hint = did_you_mean(str(value), choices)
    raise InputError(f"Input should be {listed}, not {quoted(value)}.{hint}")


_PARSERS: dict[Any, Parser] = {
    bool: parse_switch,
    int: parse_whole,
    float: parse_number,
    str: parse_text,
    Any: lambda value: value,
}
