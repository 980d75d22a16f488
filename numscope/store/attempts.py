"""Which steps a resume or a rollback has run again, told from the names of a run's parts.

A later attempt need not capture the steps that it repeats, so no table alone can say.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from numscope.store import layout, parts
from numscope.store.filesystem.files import Files

# In SQL, the rows of each step's latest attempt. `views.connect` defines the function.
CURRENT = "NOT superseded(run, attempt, step)"
_SPAN = re.compile(r"-a(\d+)-s(-?\d+)-(-?\d+)-")


class Repeat(NamedTuple):
    """The steps on which an attempt supersedes every earlier attempt."""

    attempt: int
    first_step: int
    last_step: int


def find_repeats(files: Files, folder: str, listed: Collection[str] = ()) -> tuple[Repeat, ...]:
    """Find the steps that later attempts ran again. `listed` are the parts about to be read."""
    # An event marks where each later attempt began, and its scalars show how far it came.
    names = [*listed, *layout.committed(files, folder, "events")]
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
        # End at the last step of earlier attempts, so that the span stays as the run grows.
        if first <= reached:
            repeats.append(Repeat(attempt, first, min(last, reached)))
        reached = max(reached, last)
    return tuple(repeats)


def next_attempt(files: Files, run: str, start_step: int) -> int:
    """Return the attempt for steps from `start_step` on: a new one if any of them is stored."""
    stored = parts.list_all(files, layout.run_folder(run))
    latest = max((part.attempt for part in stored), default=0)
    return latest + any(part.last_step >= start_step for part in stored)
