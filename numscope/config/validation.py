"""TRANSITIONAL: use `read_keywords` from numscope.config.options."""

from collections.abc import Mapping, Sequence
from typing import Any

from numscope.config.documents import Document
from numscope.config.options import read_keywords
from numscope.config.settings import Settings
from numscope.config.specs import Keys
from numscope.errors import InputError


def settings_from(values: Mapping[str, Any]) -> Settings:
    return read_keywords(Settings, values)


class Reader:
    def __init__(self, locate: Any) -> None:
        pass

    def refusal(self, path: Any, problem: str) -> InputError:
        return Document({}).refusal(path, problem)

    def check_keys(self, values: Any, known: Sequence[str], path: Any) -> None:
        Document(values).read(Keys(dict.fromkeys(known, id)))
