"""Checks what a user gave, in a file or as keywords, and says what is wrong and where."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from numscope.config.specs import KeyPath, Keys, ListOf, Spec, UnknownKeyError, walk
from numscope.config.values import quoted
from numscope.errors import BadValueError, InputError, did_you_mean, located


@dataclass(frozen=True)
class Document:
    """Keys with values that are not checked yet. pydantic loads only if some came from a file."""

    values: Mapping[str, Any]
    # Says where the value at a path was written, as in " in numscope.yaml, line 7".
    locate: Callable[[KeyPath], str] = lambda path: ""
    is_file: bool = False

    @classmethod
    def load(cls, path: str | os.PathLike[str], example: str, empty: Any = None) -> "Document":
        """Read a YAML or JSON file. A file with no value stands for `empty`."""
        from numscope.config.yaml_file import YamlFile

        file = YamlFile(path)
        if not isinstance(values := empty if file.values is None else file.values, dict):
            raise InputError(f"{path} must hold keys with values, such as {example}.")
        return cls(values, file.locate, is_file=True)

    def merged(self, defaults: Mapping[str, Any], arguments: Mapping[str, Any]) -> "Document":
        """Put defaults under the document's keys, and the arguments that are not None over them."""
        given = {key: value for key, value in arguments.items() if value is not None}
        others = given.keys() | (defaults.keys() - self.values.keys())
        return Document(
            {**defaults, **self.values, **given},
            lambda path: "" if path and path[0] in others else self.locate(path),
            self.is_file,
        )

    def read(self, spec: Spec, key: str | None = None) -> Any:
        """Check the whole document, or the value of one key, and return what the spec builds."""
        value, path = (self.values, ()) if key is None else (self.values[key], (key,))
        try:
            return (_validate if self.is_file else walk)(spec, value, *path)
        except BadValueError as error:
            written = _as_written(error.path, self.values)
            if not isinstance(error, UnknownKeyError):
                raise self.refusal(written, str(error)) from None
            typed = str(error.path[-1])
            raise InputError(
                f"Unknown key {quoted(_without_urls(typed))}{self.locate(written)}."
                f"{did_you_mean(typed, error.known)} The keys are: {', '.join(error.known)}."
            ) from None

    def refusal(self, path: KeyPath, problem: str) -> InputError:
        key = next((part for part in reversed(path) if isinstance(part, str)), "settings")
        return InputError(f"Bad {_without_urls(key)}{self.locate(path)}: {_without_urls(problem)}")


def _without_urls(text: str) -> str:
    """A webhook's URL is a secret, even if it was put under the wrong key."""
    return re.sub(r"(?i)https?://[^\s'\",][^\s'\"]*", "<a URL>", text)


def _as_written(path: KeyPath, value: Any) -> KeyPath:
    """Drop the parts of a path that only the expansion of a short form added."""
    written = []
    for part in path:
        is_index = isinstance(value, list | tuple) and isinstance(part, int) and part < len(value)
        if is_index or (isinstance(value, Mapping) and part in value):
            written.append(part)
            value = value[part]
    return tuple(written)


def _validate(spec: Spec, value: Any, *path: Any) -> Any:
    """Check a value with pydantic, and translate its first error into the one that `walk` gives."""
    import pydantic

    try:
        return _adapter(spec).validate_python(value)
    except pydantic.ValidationError as failure:
        # A misspelt key is the likeliest cause of any other error.
        first = min(failure.errors(), key=lambda error: error["type"] == "value_error")
    if first["type"] == "value_error":
        raise located(first["ctx"]["error"], *path, *first["loc"])
    owner: Any = spec
    for part in first["loc"][:-1]:
        owner = owner.specs[str(part)] if isinstance(owner, Keys) else owner.item
    raise UnknownKeyError(owner.specs, *path, *first["loc"])


@functools.cache
def _adapter(spec: Spec) -> Any:
    import pydantic

    def annotation(spec: Spec) -> Any:
        if callable(spec):
            return Annotated[Any, pydantic.PlainValidator(lambda value: spec(value))]
        steps: list[Any] = [pydantic.BeforeValidator(spec.unpack)]
        if isinstance(spec, Keys):
            fields: Any = {key: (annotation(own), None) for key, own in spec.specs.items()}
            kind: Any = pydantic.create_model("Keys", __config__={"extra": "forbid"}, **fields)
            steps.append(pydantic.AfterValidator(_given_fields))
        else:
            item = annotation(spec.item)
            kind = list[item] if isinstance(spec, ListOf) else dict[str, item]  # type: ignore[valid-type]
        return Annotated[kind, *steps, pydantic.AfterValidator(lambda parts: spec.build(parts))]

    return pydantic.TypeAdapter(annotation(spec))


def _given_fields(model: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(model).items() if key in model.model_fields_set}
