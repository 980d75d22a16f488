"""The arguments of analyses. Each is declared once, for Python, the command line and the API."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ParamSpec, TypeVar

import pydantic
from pydantic import Field

from numscope.errors import InputError, did_you_mean

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_TEXT = 1000

Count = Annotated[int, Field(ge=0, lt=10**15)]
Real = Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True, eq=False)
class Option:
    """Annotates an argument. Any value may also be given as text, and a list with commas."""

    meaning: str
    # The type of the value, or of each item of a list, with its limits.
    item: Any = str
    # Set for a list: how many items it may have.
    most: int | None = None
    # Checks an item in place of pydantic.
    read: Callable[[Any], Any] | None = None
    may_be_empty: bool = False

    def parse(self, name: str, value: Any) -> Any:
        try:
            if self.most is None:
                return self._one(value)
            items = tuple(map(self._one, _items(value, self.most)))
            if not items and not self.may_be_empty:
                raise InputError("The list is empty. Name something, or leave it out.")
            return items
        except InputError as error:
            raise InputError(f"Bad {name}: {error}") from None

    def _one(self, value: Any) -> Any:
        if isinstance(value, str):
            if len(value) > MAX_TEXT:
                raise InputError(f"It has more than {MAX_TEXT:,} characters.")
            if "\0" in value or value.encode(errors="replace").decode() != value:
                raise InputError("It holds a NUL or a lone surrogate. Remove it.")
        if self.item is not bool:
            refuse_switches(value)
        if self.read:
            return self.read(value)
        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            words = [word for word in typing.get_args(self.item) if isinstance(word, str)]
            problem = f"{error.errors()[0]['msg']}, not {str(value)[:80]!r}."
            raise InputError(problem + did_you_mean(str(value), words)) from None

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        return pydantic.TypeAdapter(self.item)


def refuse_switches(value: Any) -> Any:
    """pydantic would take true for the number 1."""
    if any(isinstance(item, bool) for item in (value if isinstance(value, list) else [value])):
        raise InputError("It takes no true or false. Give it a value, or leave it out.")
    return value


def _items(value: Any, most: int) -> list[Any]:
    lone = isinstance(value, str) or not isinstance(value, Iterable)
    items: list[Any] = []
    for item in [value] if lone else value:
        if isinstance(item, str):
            items += [word.strip() for word in item.split(",") if word.strip()]
        else:
            items.append(item)
        if len(items) > most:
            raise InputError(f"It takes at most {most:,} values.")
    return items


@functools.cache
def options_of(owner: Any) -> dict[str, Option]:
    """Of a function or a dataclass."""
    hints = typing.get_type_hints(owner, include_extras=True)
    notes = ((name, getattr(hint, "__metadata__", ())) for name, hint in hints.items())
    return {name: note for name, found in notes for note in found if isinstance(note, Option)}


def check_fields(record: Any) -> None:
    """For the `__post_init__` of a frozen dataclass."""
    for name, option in options_of(type(record)).items():  # type: ignore[arg-type]
        if (value := getattr(record, name)) is not None:
            object.__setattr__(record, name, option.parse(name, value))


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function gets its options parsed, and the default for any that is None."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        for name, option in options_of(function).items():
            if (value := bound.arguments.pop(name, None)) is not None:
                bound.arguments[name] = option.parse(name, value)
        return function(**bound.arguments)  # type: ignore[call-arg]

    return call


RunName = Annotated[str | None, Option("The run. Default: the latest")]
