"""What an import reports, as it goes and at its end."""

from collections.abc import Callable
from dataclasses import dataclass, field

from numscope.errors import InputError
from numscope.exchange.entries import Skipped

# Told the stage, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]


@dataclass
class Imported:
    run: str
    imported: int = 0
    already_there: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    # How many of the imported weights were decoded from each quantized layout.
    dequantized: dict[str, int] = field(default_factory=dict)


def reason_of(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error).rstrip(".")
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "there is not enough memory to read it. Try --jobs 1"
    detail = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
    return f"it cannot be read, and may be cut short or damaged ({detail})"
