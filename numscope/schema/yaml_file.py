"""Reads a YAML file as people save it, and remembers the line of each value.

Scalars stay text, so that the setting decides what they mean: to YAML 1.1, `1e-3` is text, `010`
is eight, and a run named `no` is false.
"""

import os
import re
from typing import Any

import yaml

from numscope.errors import InputError
from numscope.schema.user_files import decoded, expanded

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 200_000

Key = tuple[str | int, ...]

# The keys below these are patterns, whose case matters.
_PATTERNS = (("layers",), ("weights",), ("weight_quantization", "post_init_quant"))
# DeepSpeed reads its .json files as Hjson, so they may have comments.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
# libyaml finds a file too large many times sooner. It is stricter, so it never has the last word.
_QUICK_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
# By what the line that failed holds. The first match wins.
_HINTS = (
    (r"^ *```", "Remove the lines with ```, which are Markdown's."),
    (r"[\u2018\u2019\u201c\u201d]", "Replace the curly quotes with straight ones."),
    (r'"[A-Za-z]:\\', "Write a path with / or put it in single quotes."),
    (r"(^|[\s\[,])\*", "Put a glob that starts with * in quotes."),
)


class YamlFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name, self._lines = os.fspath(path), dict[Key, int]()
        self._is_json = self._name.lower().endswith(".json")
        self._count = self._length = 0
        text = self._read()
        self._has_tabs = "\t" in text
        # YAML forbids tabs that editors put in: as indentation, after a colon, at a line's end.
        text = text.expandtabs(4)
        if self._is_json:
            text = _STRING_OR_COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), text)
        try:
            try:
                self._check_size(text, _QUICK_LOADER)
            except yaml.YAMLError:
                self._check_size(text, yaml.BaseLoader)
            root = yaml.compose(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(self._explain(error, text)) from None
        self.values = self._convert(root, ()) if root else None

    def locate(self, path: Key) -> str:
        while path and path not in self._lines:
            path = path[:-1]
        return f" in {self._name}" + (f", line {self._lines[path]}" if path else "")

    def _read(self) -> str:
        try:
            with expanded(self._name).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {self._name}: {error.strerror}.") from None
        if len(data) > MAX_BYTES:
            raise InputError(
                f"{self._name} is over {MAX_BYTES:,} bytes. Use patterns to shorten it."
            )
        return re.sub(r"\r\n?", "\n", decoded(data, self._name)).replace("\u00a0", " ")

    def _check_size(self, text: str, loader: Any) -> None:
        depth = count = 0
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            count += isinstance(event, yaml.NodeEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"{self._name} nests more than {MAX_DEPTH} deep. Flatten it.")
            if count > MAX_VALUES:
                raise InputError(
                    f"{self._name} has over {MAX_VALUES:,} keys and values. Use patterns to "
                    "shorten it."
                )

    def _explain(self, error: yaml.YAMLError, text: str) -> str:
        invalid = f"is not valid {'JSON' if self._is_json else 'YAML'}"
        if isinstance(error, yaml.reader.ReaderError):
            number = text.count("\n", 0, error.position) + 1
            return (
                f"{self._name}, line {number}, {invalid}: it holds the control character "
                f"U+{error.character:04X}. Remove it, or save the file as plain text."
            )
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            return f"{self._name} {invalid}: {error}"
        start = text.rfind("\n", 0, mark.index) + 1
        line = text[start:].partition("\n")[0]
        hint = " Indent with spaces, not tabs." if self._has_tabs and not self._is_json else ""
        hint = next((f" {advice}" for sign, advice in _HINTS if re.search(sign, line)), hint)
        problem = getattr(error, "problem", error)
        return f"{self._name}, line {mark.line + 1}, {invalid}: {problem}.{hint}"

    def _convert(self, node: yaml.Node, path: Key, depth: int = 0) -> Any:
        self._check_expansion(node, depth)
        self._lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self._convert(item, (*path, index), depth + 1) for index, item in items]
        if isinstance(node, yaml.ScalarNode):
            empty = not node.style and node.value.lower() in ("", "~", "null")
            return None if empty else node.value
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value in node.value:
            self._check_expansion(key_node, depth)
            where = f"{self._name}, line {key_node.start_mark.line + 1}"
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be plain text.")
            if key_node.value == "<<" and not key_node.style:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise InputError(f"{where}: << takes keys with values, as in `<<: *name`.")
                    more = self._convert(source, path, depth + 1)
                    merged |= {key: item for key, item in more.items() if key not in merged}
                continue
            key = key_node.value if path in _PATTERNS else key_node.value.lower()
            if key in values:
                raise InputError(f"{where}: {key[:80]!r} is given twice. Keep one.")
            self._lines[*path, key] = key_node.start_mark.line + 1
            values[key] = self._convert(value, (*path, key), depth + 1)
        # A mapping's own keys win over merged ones, and so come first among patterns too.
        return values | {key: item for key, item in merged.items() if key not in values}

    def _check_expansion(self, node: yaml.Node, depth: int) -> None:
        """Aliases can make a small file huge, or endless."""
        self._count += 1
        self._length += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._count > MAX_VALUES or self._length > MAX_BYTES or depth > MAX_DEPTH:
            raise InputError(
                f"{self._name} expands past {MAX_VALUES:,} keys and values, {MAX_BYTES:,} "
                f"characters or {MAX_DEPTH} levels. Use fewer aliases."
            )
