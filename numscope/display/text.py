"""Lays out sentences, tables and commands in lines of at most 100 columns. Nothing is cut off."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

WIDTH, LEAST_WIDTH = 100, 60
# In a table with no room to spare, sentences wrap in a column of this width.
_SENTENCE_WIDTH = 32
_GAP = "  "
# A command in backticks counts as one word, so that it can be copied.
_WORD = re.compile(r" *(?:`[^`]*`|[^ ])+")
_COMMAND = re.compile(r"`(numscope [^`]*)`[.,;]?")


def line_width() -> int:
    """Return 100, or the width of a terminal that is narrower."""
    try:
        columns = os.get_terminal_size(sys.stdout.fileno()).columns
    except (AttributeError, OSError, ValueError):
        return WIDTH
    return max(LEAST_WIDTH, min(WIDTH, columns or WIDTH))


def visible(text: str) -> str:
    """Spell out control characters, so that a name from a store cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def list_some(names: Iterable[str], most: int = 5, separator: str = ", ") -> str:
    """List the first few names, and count the rest. The model's own name is empty."""
    found = [name or "the model itself" for name in names]
    return separator.join(found[:most]) + f" and {len(found) - most:,} more" * (len(found) > most)


@functools.lru_cache(4096)
def columns(text: str) -> int:
    """Count the columns that text takes in a terminal. A Chinese character takes two."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c)
    )


def paragraphs(text: str, indent: int = 0) -> str:
    """Wrap each line of text. Its later lines are indented as its first, and by `indent` more."""
    lines = []
    for line in text.split("\n"):
        own = min(len(line) - len(line.lstrip(" ")), LEAST_WIDTH // 2)
        lines += wrapped(line.lstrip(" "), own, own + indent)
    return "\n".join(lines)


def wrapped(text: str, first: int = 0, later: int = 0, width: int | None = None) -> list[str]:
    """Wrap text, with these indents for its first line and for the later ones."""
    text, width = visible(text), width or line_width()
    if first + columns(text) <= width:
        return [(" " * first + text).rstrip()]
    room, lines = width - max(first, later), [" " * first]
    for whole in _WORD.findall(text):
        if columns(whole.lstrip()) > room and (command := _COMMAND.fullmatch(whole.lstrip())):
            with contextlib.suppress(ValueError):
                # If it were wrapped as words are, its first line would run without its options.
                own = command_lines(shlex.split(command[1]), later + 2, width)
                lines[-1:] = [*filter(str.strip, lines[-1:]), *own, " " * later]
                continue
        for word in [whole] if columns(whole.lstrip()) <= room else re.findall(r" *[^ ]+", whole):
            if lines[-1].strip() and columns(lines[-1] + word) <= width:
                lines[-1] += word
                continue
            for piece in _pieces(word.lstrip(), room):
                if lines[-1].strip():
                    lines.append(" " * later)
                lines[-1] += piece
    return lines[:-1] if lines[1:] and not lines[-1].strip() else lines


def _pieces(word: str, room: int, size: Callable[[str], int] = columns) -> Iterator[str]:
    """Split a word that is longer than a line, after a dot or the like where there is one."""
    start = 0
    while len(word) - start > 2 * room or size(word[start:]) > room:
        end = start + room
        while end > start + 1 and size(word[start:end]) > room:
            end -= 1
        joint = max(word.rfind(mark, (start + end) // 2, end) for mark in "./:,_") + 1
        yield word[start : joint or end]
        start = joint or end
    yield word[start:]


def program() -> list[str]:
    """Return the words that start this numscope. Its environment may not be on the PATH."""
    if Path(shutil.which("numscope") or "").parent == Path(sys.executable).parent:
        return ["numscope"]
    # Not sys.argv, which a script under `numscope run` has for itself.
    started = sys.orig_argv[1] if sys.orig_argv[1:] else ""
    return [started] if Path(started).name == "numscope" else [sys.executable, "-m", "numscope"]


def command_lines(words: Iterable[str], indent: int = 2, width: int | None = None) -> list[str]:
    """Quote a command for a POSIX shell, which joins its lines again when they are pasted."""
    room, groups = (width or line_width()) - len(" \\"), list[list[str]]()
    for word in words:
        # A flag stays with its value.
        if groups and re.fullmatch(r"-[-a-z]+", " ".join(groups[-1])) and word[:1] != "-":
            groups[-1].append(word)
        else:
            groups.append([word])
    lines, later = [" " * indent], " " * (indent + 2)
    for group in groups:
        fits = columns(later + " ".join(map(_quoted, group))) <= room
        for part in [group] if fits else [[word] for word in group]:
            text = " ".join(map(_quoted, part))
            if lines[-1].strip() and columns(f"{lines[-1]} {text}") > room:
                lines[-1:] = [f"{lines[-1]} \\", later]
            rest: list[str] = []
            if columns(later + text) > room:
                # The shell would take an indent inside a word for the word's end.
                pieces = _pieces(part[0], room - len(later), lambda own: columns(_quoted(own)))
                text, *rest = map(_quoted, pieces)
            lines[-1] += f" {text}" if lines[-1].strip() else text
            for piece in rest:
                lines[-1:] = [f"{lines[-1]}\\", piece]
    return lines


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def table_lines(
    rows: Sequence[Sequence[str]],
    right: Sequence[bool] = (),
    keys: int = 1,
    below: Sequence[Sequence[str]] = (),
    paint: Callable[[str, int, int], str] = lambda text, row, column: text,
    width: int | None = None,
) -> Iterator[str]:
    """Lay out a table whose first row is its headings, and whose first `keys` columns name a row.

    If the table is too wide, its sentences wrap, a long name in the first column gets a line of its
    own, and the columns that still do not fit go into a further table, which repeats the keys.
    `right` marks the columns of numbers, `below` holds sentences to put under each row, and
    `paint` adds colour to a cell.
    """
    rows, width = [[visible(text) for text in row] for row in rows], width or line_width()
    count = len(rows[0])
    keys, right = min(keys, count - 1), right or [False] * count
    widths, start = _column_widths(rows, keys, width), keys
    while start < count:
        shown = [*range(keys), start]
        while shown[-1] + 1 < count and _total(widths, [*shown, shown[-1] + 1]) <= width:
            shown.append(shown[-1] + 1)
        if start > keys:
            yield ""
        start = shown[-1] + 1
        for index, row in enumerate(rows):
            if keys and columns(row[0]) > widths[0]:
                yield from (paint(line, index, 0) for line in wrapped(row[0], 0, 2, width))
                row = ["", *row[1:]]
            cells = [wrapped(row[at], width=widths[at] or 1) for at in shown]
            height = max(map(len, cells))
            for line in range(height):
                texts = []
                for at, own in zip(shown, cells, strict=True):
                    # A heading stands right above its column.
                    level = line - (height - len(own)) * (index == 0)
                    text = own[level] if 0 <= level < len(own) else ""
                    blank, text = " " * (widths[at] - columns(text)), paint(text, index, at)
                    texts.append(blank + text if right[at] else text + blank)
                yield _GAP.join(texts).rstrip()
            for words in below[index - 1] if below and index and start == count else ():
                yield from wrapped(words, 4, 6, width)


def _total(widths: Sequence[int], chosen: Iterable[int]) -> int:
    return sum(widths[at] + len(_GAP) for at in chosen) - len(_GAP)


def _column_widths(rows: Sequence[Sequence[str]], keys: int, width: int) -> list[int]:
    sizes = [[columns(text) for text in column] for column in zip(*rows, strict=True)]
    widths, every = [max(own) for own in sizes], range(len(sizes))

    def narrow(at: int, least: int) -> None:
        widths[at] -= max(0, min(_total(widths, every) - width, widths[at] - least))

    for at in every[1:]:
        narrow(at, max(*sizes[at][1:], 0, *map(columns, rows[0][at].split())) if rows[1:] else 12)
    for at in sorted(every[1:], key=lambda at: -widths[at]):
        if any(" " in row[at] for row in rows[1:]):
            narrow(at, _SENTENCE_WIDTH)
    if keys:
        narrow(0, width // 2 - 2)
        while _total(widths, every) > width and _total(widths, range(keys)) > width * 2 // 3:
            widest = max(range(keys), key=widths.__getitem__)
            if widths[widest] <= 1:
                break
            widths[widest] -= 1
        widths[0] = max((size for size in sizes[0] if size <= widths[0]), default=0)
    room = max(2, width - _total(widths, range(keys)) - len(_GAP))
    return [*widths[:keys], *(min(own, room) for own in widths[keys:])]
