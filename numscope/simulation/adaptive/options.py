"""The keywords of `Simulation.adaptive`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from numscope.config.options import read_keywords, setting
from numscope.errors import InputError


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


@dataclass(frozen=True)
class Options:
    window: int = setting(5, "The loss is the mean of so many steps", ge=1)
    threshold: float = setting(0.1, "Fall back when it is this much above the recent loss", gt=0)
    level: float | None = setting(None, "Instead, fall back when it is above this level")
    fallback: Literal["bf16", "fp16"] = setting("bf16", "The precision to fall back to")
    hold: int = setting(20, "Stay there for at least so many steps past the failed one", ge=1)
    worst: int | None = setting(
        None, "Raise only so many layers, those with the largest errors. Default: all", ge=1
    )
    snapshot_every: int = setting(1, "Steps between snapshots", ge=1)
    keep: int = setting(2, "Good snapshots to keep", ge=1)
    folder: Any = setting(None, "Keep them in this folder. Default: in the host's memory")
    resume: bool = setting(False, "Begin from the folder's latest snapshot, if it has one")
    also: tuple[Any, ...] = setting(
        (), "More to roll back: a `torch.Generator`, or anything with a `state_dict`", _as_tuple
    )
    group: Any = setting(None, "The process group that decides together. Default: all ranks")

    @staticmethod
    def read(values: Mapping[str, Any]) -> "Options":
        options = read_keywords(Options, values)
        if options.level is not None and values.get("threshold") is not None:
            raise InputError("level takes the place of threshold. Give only one of them.")
        if not isinstance(options.folder, str | os.PathLike | None) or "://" in str(options.folder):
            raise InputError(f"folder must be a path on a disk, not {options.folder!r}.")
        if options.resume and options.folder is None:
            raise InputError("resume needs the folder that holds the snapshots.")
        return options
