"""Keeps what one answer would read many times, such as a run's list of parts, until it ends."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_kept: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("numscope_answer")


@contextlib.contextmanager
def one_answer() -> Iterator[None]:
    """Mark the work on one answer. A block inside another belongs to the outer one."""
    token = _kept.set(_kept.get({}))
    try:
        yield
    finally:
        _kept.reset(token)


def once_per_answer(function: Function) -> Function:
    """Keep a function's results, by its hashable arguments. Outside an answer none is kept."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        kept, key = _kept.get({}), (function, *arguments)
        if key not in kept:
            kept[key] = function(*arguments)
        return kept[key]

    return call  # type: ignore[return-value]


def forget() -> None:
    """Have the answer read the store again, as files have been removed from it."""
    _kept.get({}).clear()
