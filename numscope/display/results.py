"""The base class of results, which gives them `to_pandas` and their look in a notebook."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from numscope.display import frames, markup
from numscope.display.glossary import meaning
from numscope.display.text import table_lines, wrapped
from numscope.errors import InputError

MAX_NOTES, MAX_REPR, PRINTED_COLUMNS = 10, 4000, 12
_PLAIN, _KEYS = (str, int, float), ("module", "role", "recipe", "gemm")


@dataclass(frozen=True)
class Display:
    # The field that `to_pandas` takes by default.
    rows: str = "rows"
    # Gives the plots and tables of a result, as HTML. The default is a table of `rows`.
    parts: Callable[[Any], Iterable[str]] | None = None


# For each class of results that has more to show than its `rows`.
DISPLAYS: dict[type, Display] = {}


class Displayed:
    """A dataclass with lists of records."""

    def to_pandas(self, field: str | None = None) -> Any:
        """Return the main list of records as a DataFrame, or the list that `field` names."""
        return to_pandas(self, field)

    def __str__(self) -> str:
        """The answer, the start of the main list and the notes, in lines of 100 columns."""
        field = _display(self).rows
        figures = {name: own for name, own in vars(self).items() if isinstance(own, _PLAIN)}
        said = _sentences(self)
        pairs = (f"{name}={markup.number(own)}" for name, own in figures.items() if own not in said)
        lines = [line for words in (*said, ", ".join(pairs)) for line in wrapped(words)]
        if rows := getattr(self, field):
            found = frames.columns(rows[: markup.MAX_ROWS], frames.list_fields(type(self))[field])
            plain = (n for n, own in found.items() if any(isinstance(x, _PLAIN) for x in own))
            names = list(plain)[:PRINTED_COLUMNS]
            cells = zip(*([name, *map(markup.number, found[name])] for name in names), strict=True)
            keys = max((at for at, name in enumerate(names[:4], 1) if name in _KEYS), default=1)
            lines += table_lines(list(cells), keys=keys) if names else ()
            lines += wrapped(f"sqnr_db: {meaning('SQNR')}", 0, 2) * ("sqnr_db" in " ".join(names))
        lines += (line for note in getattr(self, "notes", ()) for line in wrapped(note))
        ending = f"to_pandas() gives all {len(rows):,} {field}, with every column."
        return "\n".join([*lines, *([ending] if rows else wrapped(f"There are no {field}."))])

    def _repr_html_(self) -> str:
        own, notes = _display(self), getattr(self, "notes", ())
        run = getattr(self, "run", None)
        parts = list(map(markup.paragraph, _sentences(self)))
        parts += own.parts(self) if own.parts else [records_table(self, own.rows)]
        small = list(notes[:MAX_NOTES])
        if len(notes) > MAX_NOTES:
            small.append(f"The result's notes have {len(notes) - MAX_NOTES:,} more.")
        small.append(f"Run {run}. " * bool(run) + f"to_pandas() gives all its {own.rows}.")
        return markup.page([*parts, *(markup.paragraph(words, "opacity:0.7") for words in small)])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """A notebook saves the plain text too, which would hold every row."""
        plain = repr(self)
        plain = plain if len(plain) <= MAX_REPR else f"{plain[:MAX_REPR]}…"
        return {"text/html": self._repr_html_(), "text/plain": plain}


def to_pandas(result: Any, field: str | None = None) -> Any:
    """Return an analysis's result, one of its lists, or the rows of `sql` as a DataFrame."""
    if isinstance(result, Displayed):
        lists, field = frames.list_fields(type(result)), field or _display(result).rows
        if field not in lists:
            raise InputError(f"There is no list {field!r} here. The lists: {', '.join(lists)}.")
        frame = frames.data_frame(frames.columns(getattr(result, field), lists[field]))
        frame.attrs["notes"] = getattr(result, "notes", ())
        return frame
    if isinstance(result, Sequence) and not (field or isinstance(result, str | bytes)):
        records = list(result)
        if all(is_dataclass(own) and type(own) is type(records[0]) for own in records):
            return frames.data_frame(frames.columns(records, type(records[0])) if records else {})
    if not hasattr(result, "column_names") or field:
        raise InputError(
            "to_pandas takes the result of an analysis, or else one of its lists of records or "
            "the result of `sql` alone."
        )
    frames.import_pandas()
    return result.to_pandas()


def records_table(
    result: Any, field: str, names: str = "", title: str = "", rows: Sequence[Any] | None = None
) -> str:
    """Show a result's list, or `rows` in its place, with the columns `names` or all that it has."""
    rows = getattr(result, field) if rows is None else rows
    if not rows:
        return markup.paragraph(f"There are no {field}.")
    found = frames.columns(rows[: markup.MAX_ROWS], frames.list_fields(type(result))[field])
    filled = (name for name, values in found.items() if any(x is not None for x in values))
    chosen = {name: found[name] for name in names.split() or filled}
    return markup.table(title or field.capitalize(), chosen, len(rows))


def _sentences(result: Displayed) -> list[str]:
    found = (getattr(result, name, None) for name in ("summary", "answer"))
    return [words for words in found if isinstance(words, str)]


def _display(result: Displayed) -> Display:
    return DISPLAYS.get(type(result), Display())


_query_results = weakref.WeakValueDictionary[int, Any]()


def show_as_table(rows: Any) -> None:
    """Have IPython show this Arrow table as HTML. Its class cannot be extended, and is not ours."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if shell := get_ipython and get_ipython():
        _query_results[id(rows)] = rows
        formatter = shell.display_formatter.formatters["text/html"]
        if type(rows) not in formatter:
            formatter.for_type(type(rows), _query_html)


def _query_html(rows: Any) -> str | None:
    if id(rows) not in _query_results:
        return None
    first = rows.slice(0, markup.MAX_ROWS)
    found: frames.Columns = {}
    for name, column in zip(first.column_names, first.columns, strict=True):
        # A join may repeat a name.
        while name in found:
            name += " "
        found[name] = column.to_pylist()
    return markup.page([markup.table("Rows", found, len(rows))])
