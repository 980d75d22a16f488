"""What an import would store, found without the cost of measuring and storing it."""

from numscope.exchange.discovery import discover
from numscope.exchange.opening import open_container
from numscope.exchange.outcome import Imported
from numscope.exchange.survey import survey


def surveyed(path):
    """The entries by name, and what is skipped."""
    files, skipped = discover(path)
    result = Imported("run", skipped=skipped)
    entries = survey(files, None, 1, lambda *progress: None, result)
    return {entry.site.name: entry for entry in entries}, result.skipped


def tensors_in(path):
    entries, skipped = surveyed(path)
    assert [item for item in skipped if item.failed] == []
    return {name: entry.load(open_container) for name, entry in entries.items()}
