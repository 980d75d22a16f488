"""Which steps a resume or a rollback has run again, told from the names of a run's parts.

A later attempt need not capture the steps that it repeats, so no table alone can say.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from numscope.store import layout
from numscope.store.filesystem.files import Files

# In SQL, the rows of each step's latest attempt. `views.connect` defines the function.
CURRENT = "NOT superseded(run, attempt, step)"
_SPAN = re.compile(r"-a(\d+)-s(-?\d+)-(-?\d+)-")


class Repeat(NamedTuple):
    """On these steps, it supersedes every earlier attempt."""

    attempt: int
    first_step: int
    last_step: int


def repeats_of(files: Files, folder: str, parts: Collection[str] = ()) -> tuple[Repeat, ...]:
    """`parts` are the names of those that are about to be read."""
    # An event marks where each later attempt began, and its scalars show how far it came.
    names = [*parts, *layout.committed(files, folder, "events")]
    if all("-a0-" in name for name in names):
        return ()
    names += layout.committed(files, folder, "scalars")
    spans: dict[int, tuple[int, int]] = {}
    for found in _SPAN.findall(" ".join(names)):
        attempt, first, last = map(int, found)
        known = spans.get(attempt, (first, last))
        spans[attempt] = min(first, known[0]), max(last, known[1])
    repeats, reached = [], -1
    for attempt, (first, last) in sorted(spans.items()):
        # Cut to the steps that others took, so that it stays the same as the run grows.
        if first <= reached:
            repeats.append(Repeat(attempt, first, min(last, reached)))
        reached = max(reached, last)
    return tuple(repeats)
