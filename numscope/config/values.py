"""Single values as people type them: numbers, ranges, switches, sizes and globs."""

import contextlib
import math
import numbers
import re
from typing import Any

import pydantic

from numscope.errors import InputError

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_QUANTITY = re.compile(r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?)\s*([a-z]+|%)")


def whole_number(value: Any) -> int:
    """Also as people type them: 1_000, 1e3, 100.0."""
    if value is None:
        raise InputError("It has no value. Give it a whole number, or remove it.")
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    try:
        if not isinstance(value, bool) and float(value).is_integer() and abs(float(value)) < 2**53:
            return int(float(value))
    except (TypeError, ValueError):
        pass
    raise InputError(f"Expected a whole number, not {str(value)[:80]!r}.")


def span_of(value: Any) -> tuple[int, int | None]:
    low, dash, high = (part.strip() for part in str(value).partition("-"))
    try:
        span = (
            whole_number(low),
            whole_number(high) if high else None if dash else whole_number(low),
        )
        if span[1] is None or span[0] <= span[1]:
            return span
    except InputError:
        pass
    raise InputError(
        f"Expected a number from 0, or a range such as 10-20 or 500-, not {str(value)[:80]!r}."
    )


def switch_of(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in (*SWITCHES, "0", "1"):
        raise InputError(f"Expected true or false, not {str(value)[:80]!r}.")
    return SWITCHES.get(word, word == "1")


def quantity_of(value: Any) -> tuple[float, str] | None:
    """A number and its unit in lower case, as in 1.5GB, 350 ms or 40%."""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    return (float(match[1]), match[2]) if match else None


def bytes_in(unit: str) -> int | None:
    try:
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(f"1{unit}")) or None
    except pydantic.ValidationError:
        return None


def byte_count(value: Any) -> int:
    """In bytes. pydantic alone reads only as far as it understands, so "1,5GB" would be 1."""
    number, unit = quantity_of(value) or (math.nan, "b")
    if math.isfinite(size := number * (bytes_in(unit) or math.nan)):
        return int(size)
    with contextlib.suppress(InputError):
        if (count := whole_number(value)) >= 0:
            return count
    raise InputError(f"Expected a size such as 500MB or 2GiB, not {str(value)[:80]!r}.")


def pattern_of(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"Expected a glob such as '*.mlp.*', not {str(value)[:80]!r}.")
    return value
