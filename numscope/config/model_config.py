"""A Hugging Face config.json. A key is checked when it is read, as families differ in theirs."""

import os
from collections.abc import Mapping
from typing import Any

from numscope.config.documents import Document
from numscope.config.specs import ListOf, Spec
from numscope.config.user_files import expanded
from numscope.config.values import parse_number, parse_switch, parse_whole
from numscope.errors import InputError

MAX_SIZE = 2**24
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
_NUMBERS, _WORDS = ListOf(parse_whole), ListOf(str)


class ModelConfig:
    def __init__(self, source: ConfigSource) -> None:
        self._document = _open(source)
        self.values = self._document.values

    def refusal(self, key: str, problem: str) -> InputError:
        return self._document.refusal((key,), problem)

    def size(self, key: str, least: int = 1, most: int = MAX_SIZE) -> int:
        if (number := self._read(key, parse_whole, None)) is None:
            raise self.refusal(key, "It is missing, and sizes are never guessed. Add it.")
        if not least <= number <= most:
            raise self.refusal(key, f"Expected a number from {least} to {most:,}, not {number}.")
        return number

    def optional_size(self, key: str, default: int | None = None) -> int | None:
        """A size that is None if it is null, and `default` if it is left out."""
        if key not in self.values:
            return default
        return None if self.values[key] is None else self.size(key)

    def numbers(self, key: str) -> tuple[int, ...]:
        return self._read(key, _NUMBERS, ()) if self.values.get(key) else ()

    def words(self, key: str) -> tuple[str, ...]:
        return self._read(key, _WORDS, ()) if self.values.get(key) else ()

    def flag(self, key: str, default: bool = False) -> bool:
        return self._read(key, parse_switch, default) if self.values.get(key, default) else False

    def is_positive(self, key: str, default: float) -> bool:
        return self._read(key, parse_number, default) > 0

    def _read(self, key: str, spec: Spec, default: Any) -> Any:
        return default if self.values.get(key) is None else self._document.read(spec, key)


def _open(source: ConfigSource) -> Document:
    if isinstance(source, Mapping):
        return Document(source, lambda path: " in the config")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A config is a config.json, its folder or a dict, not {type(source).__name__}. "
            "For a transformers model, pass model.config.to_dict()."
        )
    path = expanded(source)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        path /= "config.json"
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(
            f"There is no file {str(path)[:300]}. Name a model's config.json or its folder; "
            "numscope downloads nothing. For a captured run, use --run."
        )
    return Document.load(path, '"model_type": "llama"')
