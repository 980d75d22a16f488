"""The errors that numscope raises on purpose. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable
from typing import Any


class NumscopeError(Exception):
    """Base of every error below. The command line prints it and exits with status 2."""


class InputError(NumscopeError, ValueError):
    """An argument, a file or a query that cannot be used as given."""


class BadValueError(InputError):
    """A value that cannot be used. `path` holds the keys and indexes that lead to it."""

    def __init__(self, problem: str, *path: Any) -> None:
        super().__init__(problem)
        self.path = path


class NotFoundError(InputError):
    """A run, a tensor or a layer that the store does not hold."""


class StoreError(NumscopeError, OSError):
    """A store that cannot be read or written."""


def located(error: InputError, *path: Any) -> BadValueError:
    """The same error, as seen from `path` further out."""
    found = error if isinstance(error, BadValueError) else BadValueError(str(error))
    found.path = (*path, *found.path)
    return found


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(typed[:200], list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
