"""Settings from a YAML file and from arguments together."""

import os
from collections.abc import Mapping
from typing import Any

from numscope.config.settings import Settings
from numscope.config.validation import Path, settings_from
from numscope.config.yaml_file import YamlFile
from numscope.errors import InputError


def load_settings(config: str | os.PathLike[str] | None, arguments: Mapping[str, Any]) -> Settings:
    """Arguments that are not None win over the file. The file's default is NUMSCOPE_CONFIG."""
    given = {key: value for key, value in arguments.items() if value is not None}
    config = config or os.environ.get("NUMSCOPE_CONFIG")
    defaults = {"webhooks": os.environ.get("NUMSCOPE_WEBHOOKS")}
    if not config:
        return settings_from(defaults | given)
    if not isinstance(config, str | os.PathLike):
        raise InputError("config is the path of a YAML file. Pass a dict as attach(model, **dict).")
    file = YamlFile(config)
    if not isinstance(file.values, dict | None):
        raise InputError(f"{config} must hold keys with values, such as `every: 100`.")

    written = file.values or {}

    def locate(path: Path) -> str:
        return file.locate(path) if path[0] in written and path[0] not in given else ""

    return settings_from(defaults | written | given, locate)
