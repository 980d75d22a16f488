"""Accelerators, as data: the built-in ones, and users' own from a YAML or JSON file."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numscope.config.validation import Reader
from numscope.config.values import whole_number
from numscope.config.yaml_file import YamlFile
from numscope.errors import InputError, did_you_mean
from numscope.formats import Recipe, Scaling, parse_recipe


@dataclass(frozen=True)
class Card:
    """Peak rates. Links are for one card in one direction; `tflops` are dense, by recipe."""

    name: str
    memory_gib: float
    memory_gb_per_s: float
    tflops: Mapping[str, float] = field(hash=False)
    node_size: int
    within_node_gb_per_s: float
    between_nodes_gb_per_s: float


_FP8 = ("fp8", "fp8_rowwise", "fp8_block")
# SXM boards, eight to a node, with one 400 Gb/s network port each. Memory is what the driver shows.
_H100 = Card(
    "h100",
    memory_gib=79.6,
    memory_gb_per_s=3350,
    tflops={"bf16": 989, "fp16": 989} | dict.fromkeys(_FP8, 1979),
    node_size=8,
    within_node_gb_per_s=450,
    between_nodes_gb_per_s=50,
)
_H200 = replace(_H100, name="h200", memory_gib=140.4, memory_gb_per_s=4800)
_B200 = replace(
    _H100,
    name="b200",
    memory_gib=179.0,
    memory_gb_per_s=8000,
    tflops={"bf16": 2250, "fp16": 2250, "mxfp4": 9000, "nvfp4": 9000}
    | dict.fromkeys((*_FP8, "mxfp8", "mxfp6"), 4500),
    within_node_gb_per_s=900,
)
CARDS = {card.name: card for card in (_H100, _H200, _B200)}

_FIELDS = tuple(item.name for item in dataclasses.fields(Card))
KEYS = ("like", *_FIELDS)
# Wide enough for any card, and narrow enough to catch most figures given in another unit.
_RANGES = {
    "memory_gib": (0.001, 1e4),
    "memory_gb_per_s": (20, 1e6),
    "tflops": (0.1, 1e6),
    "within_node_gb_per_s": (1, 1e5),
    "between_nodes_gb_per_s": (0.1, 1e5),
}
# One multiplier takes either format of a pair.
_SIBLINGS = {"e5m2": "e4m3", "e5m2fnuz": "e4m3fnuz", "e3m2": "e2m3"}


@functools.lru_cache(maxsize=1024)
def kind_of(recipe: Recipe | None) -> tuple[str, str]:
    """What the hardware sees: elements and the layout of scales, but not how they were chosen."""
    recipe = recipe or parse_recipe("bf16")
    element = _SIBLINGS.get(recipe.grid.name, recipe.grid.name)
    if recipe.is_layer_dtype:
        return element, element
    if recipe.scaling in (Scaling.NONE, Scaling.AMAX, Scaling.DELAYED):
        return element, f"float32 {recipe.block}"
    return element, f"{recipe.scaling} {recipe.block}"


def load_card(name_or_path: str) -> Card:
    text = os.fspath(name_or_path)
    if text.strip().lower() in CARDS or not (Path(text).suffix or os.path.exists(text)):  # noqa: PTH110
        return _built_in(text)
    file = YamlFile(text)
    if not isinstance(file.values, dict):
        raise InputError(f"{text} must hold keys with values, such as `memory_gib: 80`.")
    reader = Reader(file.locate)
    reader.check_keys(file.values, KEYS, ())
    values: dict[str, Any] = {}
    if "like" in file.values:
        values = dataclasses.asdict(reader.one(file.values["like"], _built_in, ("like",)))
    values["name"] = str(file.values.get("name") or Path(text).stem)
    for key, value in file.values.items():
        if key == "tflops":
            values[key] = _rates(value, reader)
        elif key == "node_size":
            values[key] = reader.one(value, _node_size, (key,))
        elif key in _RANGES:
            values[key] = _figure(value, reader, (key,))
    if missing := [key for key in _FIELDS if key not in values]:
        raise InputError(
            f"{text} lacks {', '.join(missing)}. Add them, or take them from a built-in card "
            "with `like: h100`."
        )
    return Card(**values)


def _built_in(name: Any) -> Card:
    key = str(name).strip().lower()
    if key not in CARDS:
        raise InputError(
            f"Unknown card {key[:80]!r}.{did_you_mean(key, CARDS)} The built-in cards are "
            f"{', '.join(CARDS)}; describe any other in a YAML file."
        )
    return CARDS[key]


def _rates(values: Any, reader: Reader) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise reader.refusal(("tflops",), "Expected recipes with dense rates, as in `bf16: 989`.")
    rates: dict[str, float] = {}
    kinds: dict[tuple[str, str], str] = {}
    for key, value in values.items():
        path = ("tflops", key)
        recipe, rate = reader.one(key, parse_recipe, path), _figure(value, reader, path)
        first = kinds.setdefault(kind_of(recipe), recipe.name)
        if rates.get(first, rate) != rate:
            raise reader.refusal(path, f"It is of the same kind as {first}. Give both one rate.")
        rates[recipe.name] = rate
    if "bf16" not in rates:
        raise reader.refusal(("tflops",), "Add bf16, the rate of whatever the card lacks.")
    return rates


def _figure(value: Any, reader: Reader, path: tuple[str, ...]) -> float:
    low, high = _RANGES[path[0]]
    plain = re.fullmatch(r"\+?[0-9]+(_[0-9]{3})*(\.[0-9]*)?([eE][-+]?[0-9]+)?", str(value).strip())
    if not plain or not low <= float(value) <= high:
        raise reader.refusal(
            path,
            f"Expected a number from {low:g} to {high:,.0f} in the unit of {path[0]}, with no "
            f"unit or comma, not {str(value)[:80]!r}.",
        )
    return float(value)


def _node_size(value: Any) -> int:
    if (size := whole_number(value)) < 1:
        raise InputError(f"A node holds at least one card, not {size}.")
    return size
