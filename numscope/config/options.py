"""The one declaration of an option: its meaning, type, limits and default.

An `Option` annotates an argument, or `setting` makes it a dataclass's field. The check in Python,
the key in a file, the command's flag, the API's parameter and the manual's table follow from it.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

from numscope.config.documents import Document
from numscope.config.specs import Keys, ListOf, MapOf, Spec, as_list, walk
from numscope.config.values import integer, parser_for, real
from numscope.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_TEXT = 1000

Count = integer(ge=0, lt=10**15)
Real = real()


@dataclass(frozen=True, eq=False)
class Option:
    """What an option means and takes. Any value may also be given as text."""

    meaning: str
    # The type of the value, or of each item of a list: bool, str, a `Literal`, `integer(...)`,
    # `real(...)`, or Any for no check. Default: the annotated type if it is such, and else str.
    item: Any = None
    # Set for a list, which may be given with commas: how many items it may have.
    most: int | None = None
    # Checks the value, or each item, in place of `item`.
    read: "Spec | None" = None
    may_be_empty: bool = False
    # What to say after the option's name if a value is refused, as in "lies between 0 and 1".
    rule: str | None = None
    metavar: str | None = None

    @functools.cached_property
    def spec(self) -> Spec:
        one = self.read or parser_for(self.item)
        return one if self.most is None else ListOf(one, self._split)

    @property
    def is_repeated(self) -> bool:
        """Whether its flag may be given several times."""
        takes_globs = isinstance(self.read, ListOf) and self.read.expand is as_list
        return bool(self.most) or takes_globs or isinstance(self.read, MapOf)

    def describe(self, default: Any) -> str:
        """Its meaning and its default, for a flag's help or the API's schema."""
        shown = spell_default(default)
        return f"{self.meaning}. Default: {shown}" if shown else self.meaning

    def parse(self, name: str, value: Any) -> Any:
        """Check an argument, which may have come from a stranger through the API."""
        try:
            return walk(self.spec, value if self.most else self._screened(value))
        except InputError as error:
            if self.rule:
                raise InputError(f"{name} {self.rule}, not {str(value)[:80]}.") from None
            raise InputError(f"Bad {name}: {error}") from None

    def _split(self, value: Any) -> list[Any]:
        items: list[Any] = []
        for item in as_list(value):
            is_text = isinstance(item, str)
            items += filter(None, map(str.strip, item.split(","))) if is_text else [item]
            if self.most and len(items) > self.most:
                raise InputError(f"It takes at most {self.most:,} values.")
        if not items and not self.may_be_empty:
            raise InputError("The list is empty. Name something, or leave it out.")
        return list(map(self._screened, items))

    def _screened(self, value: Any) -> Any:
        if isinstance(value, str):
            if len(value) > MAX_TEXT:
                raise InputError(f"It has more than {MAX_TEXT:,} characters.")
            if "\0" in value or value.encode(errors="replace").decode() != value:
                raise InputError("It holds a NUL or a lone surrogate. Remove it.")
        return value if self.item is bool else refuse_switches(value)


def setting(default: Any, meaning: str, read: "Spec | None" = None, **bounds: int) -> Any:
    """Declare a dataclass's field as an option. A number may have `ge`, `gt`, `le` and `lt`."""
    metadata = {"option": Option(meaning, read=read), "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def spell_default(default: Any) -> str:
    """A default as it would be typed. It is empty if there is none to show."""
    if not default or default is inspect.Parameter.empty:
        return ""
    return ",".join(map(str, default)) if isinstance(default, tuple) else str(default)


def refuse_switches(value: Any) -> Any:
    """Refuse true and false, which Python would take for the numbers 1 and 0."""
    if any(isinstance(item, bool) for item in (value if isinstance(value, list) else [value])):
        raise InputError("It takes no true or false. Give it a value, or leave it out.")
    return value


@functools.cache
def declared_options(owner: Any) -> dict[str, Option]:
    """The options of a function or a dataclass, by name."""
    found, fields = {}, getattr(owner, "__dataclass_fields__", {})
    for name, hint in typing.get_type_hints(owner, include_extras=True).items():
        kind, *notes = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
        metadata = fields[name].metadata if name in fields else {}
        for note in (*notes, metadata.get("option")):
            if isinstance(note, Option):
                item = note.item or _item_type(kind, metadata.get("bounds", {}))
                found[name] = dataclasses.replace(note, item=item)
    return found


def _item_type(kind: Any, bounds: Mapping[str, int]) -> Any:
    if type(None) in (members := typing.get_args(kind)):
        kind = members[0] if len(members) == 2 else str
    if kind in (int, float):
        return integer(**bounds) if kind is int else real(**bounds)
    return kind if kind in (bool, Any) or typing.get_origin(kind) is Literal else str


def options_with_defaults(owners: Iterable[Any]) -> dict[str, tuple[Option, Any]]:
    """The options of functions or dataclasses, each with its default. The first of a name wins."""
    found: dict[str, tuple[Option, Any]] = {}
    for owner in owners:
        parameters = inspect.signature(owner).parameters
        for name, option in declared_options(owner).items():
            found.setdefault(name, (option, parameters[name].default))
    return found


@functools.cache
def record_spec(record: type) -> Keys:
    """The spec of a dataclass of options, whose fields are keys."""
    specs = {name: option.spec for name, option in declared_options(record).items()}
    return Keys(specs, build=lambda values: record(**values))


def read_keywords(record: type[Result], keywords: Mapping[str, Any]) -> Result:
    """Build a dataclass of options from a user's keywords. None stands for a default."""
    return Document(keywords).read(record_spec(record))  # type: ignore[arg-type]


def check_fields(record: Any) -> None:
    """Parse each option of a frozen dataclass in place. Call it from `__post_init__`."""
    for name, option in declared_options(type(record)).items():  # type: ignore[arg-type]
        if (value := getattr(record, name)) is not None:
            object.__setattr__(record, name, option.parse(name, value))


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Parse a function's options on each call. None stands for an option's default."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        for name, option in declared_options(function).items():
            value = bound.arguments.pop(name, None)
            if value is not None or signature.parameters[name].default is signature.empty:
                bound.arguments[name] = option.parse(name, value)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    return call


RunName = Annotated[str | None, Option("The run. Default: the latest", metavar="NAME")]
