"""From what users pass or type to `Settings`. Values from a file all arrive as text."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pydantic

from numscope.config.alert_settings import threshold_of, webhook_of, without_urls
from numscope.config.settings import AlertRules, Numbers, Section, Settings
from numscope.config.values import SWITCHES, byte_count, pattern_of, span_of, whole_number
from numscope.errors import InputError, did_you_mean
from numscope.formats import Recipe, Scheme, define_recipe, parse_scheme
from numscope.formats.roles import ROLES
from numscope.schema.sink import Sink

Path = tuple[str | int, ...]
# Where the value at a path was written, such as " in numscope.yaml, line 7".
Locate = Callable[[Path], str]

_DEFINITION_NUMBERS = ("exponent_bits", "mantissa_bits", "bias")


def settings_from(values: Mapping[str, Any], locate: Locate = lambda path: "") -> Settings:
    reader = Reader(locate)
    try:
        return _adapter().validate_python(reader.keys(values, Settings, ()))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['msg']}, not {str(first['input'])[:80]!r}."
        raise reader.refusal(first["loc"], problem) from None


@functools.cache
def _adapter() -> pydantic.TypeAdapter[Settings]:
    return pydantic.TypeAdapter(Settings)


class Reader:
    """Reads the forms that pydantic does not know, and leaves the rest to it."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._defined: dict[str, Recipe] = {}

    def refusal(self, path: Path, problem: str) -> InputError:
        key = next((part for part in reversed(path) if isinstance(part, str)), "settings")
        return InputError(f"Bad {key}{self._locate(path)}: {without_urls(problem)}")

    def check_keys(self, values: Any, known: Sequence[str], path: Path) -> None:
        if not isinstance(values, Mapping):
            raise self.refusal(path, f"Expected keys with values, not {str(values)[:80]!r}.")
        for key in values:
            if key not in known:
                raise InputError(
                    f"Unknown key {without_urls(str(key))[:80]!r}{self._locate((*path, key))}."
                    f"{did_you_mean(str(key), known)} The keys are: {', '.join(known)}."
                )

    def keys(self, values: Any, record: type, path: Path) -> dict[str, Any]:
        known = [field.name for field in dataclasses.fields(record)]
        self.check_keys(values, known, path)
        # In the order of declaration, so that sections can name recipes defined above them.
        given = [key for key in known if values.get(key) is not None]
        return {key: self._value(key, values[key], (*path, key)) for key in given}

    def _value(self, key: str, value: Any, path: Path) -> Any:
        match key:
            case "layers" if isinstance(value, Mapping):
                return {
                    pattern: self.keys(section or {}, Section, (*path, pattern))
                    for pattern, section in value.items()
                }
            case "recipes":
                return self._distinct(self.each(value, self.scheme, path, split=True), path)
            case "roles":
                return self.each(value, _role, path, split=True)
            case "steps" | "ranks" | "raw_steps" | "raw_micro_batches":
                return Numbers(self.each(value, span_of, path, split=True))
            case "first_layer":
                return self.each(value, whole_number, path, split=True)
            case "alerts":
                return self.keys(value, AlertRules, path)
            case _ if path[0] == "alerts":
                return self.one(value, threshold_of, path)
            case "webhooks":
                return self.each(
                    value.split() if isinstance(value, str) else value, webhook_of, path
                )
            case "raw" | "watch" if isinstance(value, bool) or str(value).lower() in SWITCHES:
                return SWITCHES[str(value).lower()]
            case "include" | "exclude" | "raw" | "watch":
                return self.each(value, pattern_of, path)
            case "sensitivity":
                if (word := str(value).lower()) not in (*SWITCHES, "both"):
                    raise self.refusal(path, f"Expected true, false or both, not {word[:80]!r}.")
                return SWITCHES.get(word, word)
            case "when_full":
                return str(value).lower()
        readers = {"raw_budget": byte_count, "raw_recipe": self.scheme, "store": _store}
        readers |= {"trigger_budget": byte_count, "tensorboard": _folder}
        counts = ("every", "stop_after", "start_step", "watch_history", "trigger_steps")
        readers |= dict.fromkeys(counts, whole_number)
        return self.one(value, readers[key], path) if key in readers else value

    def each(
        self, value: Any, read: Callable[[Any], Any], path: Path, split: bool = False
    ) -> tuple[Any, ...]:
        """A lone item stands for a list of one."""
        if isinstance(value, str) and split:
            # One space for each run of them, or matching takes time as the square of its length.
            text = " ".join(value.split()).strip(" ,")
            value = re.split(r" ?, ?|(?<![-:=]) (?![-:=])", text)
        elif isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            value = [value]
        elif isinstance(value, range) and value.step == 1 and value and read is span_of:
            value = [f"{value[0]}-{value[-1]}"]
        return tuple(self.one(item, read, (*path, index)) for index, item in enumerate(value))

    def one(self, value: Any, read: Callable[[Any], Any], path: Path) -> Any:
        try:
            return read(value)
        except InputError as error:
            raise self.refusal(path, str(error)) from None

    def scheme(self, value: Any) -> Scheme:
        if isinstance(value, Mapping):
            given = dict(value)
            if empty := [key for key, item in given.items() if item is None]:
                raise InputError(f"The key {empty[0]} has no value. Give it one, or remove it.")
            for needed in ("name", "exponent_bits", "mantissa_bits"):
                if needed not in given:
                    raise InputError(f"A recipe of your own needs the key {needed}. Add it.")
            for key, item in given.items():
                given[key] = whole_number(item) if key in _DEFINITION_NUMBERS else str(item).lower()
            value = define_recipe(**given)
        if isinstance(value, Recipe):
            self._defined[value.name] = value
        elif isinstance(value, str) and value.strip().lower() in self._defined:
            value = self._defined[value.strip().lower()]
        return parse_scheme(value)

    def _distinct(self, schemes: tuple[Scheme, ...], path: Path) -> tuple[Scheme, ...]:
        by_name: dict[str, Scheme] = {}
        for scheme in schemes:
            if by_name.setdefault(scheme.name, scheme) != scheme:
                raise self.refusal(path, f"Two recipes are named {scheme.name!r}. Rename one.")
        return tuple(by_name.values())


def _role(value: Any) -> str:
    role = str(value).strip().lower()
    if role not in ROLES:
        raise InputError(
            f"Unknown role {role[:80]!r}.{did_you_mean(role, ROLES)} The roles: {', '.join(ROLES)}."
        )
    return role


def _folder(value: Any) -> str:
    is_path = isinstance(value, str | os.PathLike) and "://" not in str(value)
    if not is_path or str(value).lower() in ("", *SWITCHES):
        raise InputError(f"Expected a folder on this machine, not {str(value)[:80]!r}.")
    return os.fspath(value)


def _store(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | Sink):
        raise InputError(f"Expected a folder or an s3:// URL, not {str(value)[:80]!r}.")
    return value
