"""The one rule for whether two things are equal, different, or cannot be told apart."""

from collections.abc import Sequence
from typing import Literal

Outcome = Literal["equal", "different", "unknown"]


def concluded(difference: str | None, doubts: Sequence[str], equal: str) -> tuple[Outcome, str]:
    """The outcome and its sentences. A difference that was seen stands, whatever was not seen."""
    if difference:
        return "different", difference
    if doubts:
        return "unknown", " ".join(["It cannot tell whether they differ.", *doubts])
    return "equal", equal
