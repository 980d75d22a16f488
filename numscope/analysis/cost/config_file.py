"""The values of a Hugging Face config.json, each checked as it is read."""

import os
from collections.abc import Mapping
from typing import Any

from numscope.config.user_files import expanded
from numscope.config.validation import Reader
from numscope.config.values import switch_of, whole_number
from numscope.config.yaml_file import YamlFile
from numscope.errors import InputError

MAX_SIZE = 2**24
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


class ConfigFile:
    def __init__(self, source: ConfigSource) -> None:
        if isinstance(source, Mapping):
            self.values, self._reader = dict(source), Reader(lambda path: " in the config")
            return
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
        file = YamlFile(path)
        if not isinstance(file.values, dict):
            raise InputError(f'{path} must hold keys with values, such as "model_type": "llama".')
        self.values, self._reader = file.values, Reader(file.locate)

    def refusal(self, key: str, problem: str) -> InputError:
        return self._reader.refusal((key,), problem)

    def size(self, key: str, least: int = 1, most: int = MAX_SIZE) -> int:
        if self.values.get(key) is None:
            raise self.refusal(key, "It is missing, and sizes are never guessed. Add it.")
        number = self._reader.one(self.values[key], whole_number, (key,))
        if not least <= number <= most:
            raise self.refusal(key, f"Expected a number from {least} to {most:,}, not {number}.")
        return number

    def optional_size(self, key: str, default: int | None = None) -> int | None:
        """None if it is null, and `default` if it is left out."""
        if key not in self.values:
            return default
        return None if self.values[key] is None else self.size(key)

    def numbers(self, key: str) -> tuple[int, ...]:
        return self._reader.each(self.values.get(key) or (), whole_number, (key,))

    def words(self, key: str) -> tuple[str, ...]:
        return self._reader.each(self.values.get(key) or (), str, (key,))

    def flag(self, key: str, default: bool = False) -> bool:
        return self._reader.one(self.values.get(key, default) or False, switch_of, (key,))

    def is_positive(self, key: str, default: float) -> bool:
        try:
            return float(self.values.get(key, default)) > 0
        except (TypeError, ValueError):
            raise self.refusal(key, "Expected a number, such as 0.1.") from None
