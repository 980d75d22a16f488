"""Accelerators, as data: the built-in ones, and users' own from a YAML or JSON file."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from numscope.config.documents import Document
from numscope.config.options import Option
from numscope.config.specs import Keys, MapOf, Spec, walk
from numscope.config.values import Parser, parse_whole, quoted
from numscope.errors import BadValueError, InputError, did_you_mean
from numscope.formats import Recipe, Scaling, parse_recipe


@dataclass(frozen=True)
class Card:
    """Peak rates. A link's is for one card in one direction, and `tflops` are dense, by recipe."""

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
CardName = Annotated[
    str | os.PathLike[str],
    Option(f"The card to model: {', '.join(CARDS)}, or a card's file", Any, metavar="NAME"),
]

_PLAIN_NUMBER = re.compile(r"\+?[0-9]+(_[0-9]{3})*(\.[0-9]*)?([eE][-+]?[0-9]+)?")
# One multiplier takes either format of a pair.
_SIBLINGS = {"e5m2": "e4m3", "e5m2fnuz": "e4m3fnuz", "e3m2": "e2m3"}


@functools.lru_cache(maxsize=1024)
def hardware_kind(recipe: Recipe) -> tuple[str, str]:
    """A recipe's elements and layout of scales, which alone decide the speed of a GEMM."""
    element = _SIBLINGS.get(recipe.grid.name, recipe.grid.name)
    if recipe.is_layer_dtype:
        return element, element
    if recipe.scaling in (Scaling.NONE, Scaling.AMAX, Scaling.DELAYED):
        return element, f"float32 {recipe.block}"
    return element, f"{recipe.scaling} {recipe.block}"


def load_card(name_or_path: CardName) -> Card:
    """Look up a built-in card, or read a card's file."""
    text = os.fspath(name_or_path)
    if text.strip().lower() in CARDS or not (Path(text).suffix or os.path.exists(text)):  # noqa: PTH110
        return _built_in(text)
    given = Document.load(text, "`memory_gib: 80`").read(CARD_FILE)
    values = dataclasses.asdict(given.pop("like")) if "like" in given else {}
    values |= given | {"name": given.get("name") or Path(text).stem}
    if missing := [own.name for own in dataclasses.fields(Card) if own.name not in values]:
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


def _figure(key: str, low: float, high: float) -> Parser:
    """The ranges fit any card, and are narrow enough to catch most figures in another unit."""

    def parse(value: Any) -> float:
        if not _PLAIN_NUMBER.fullmatch(str(value).strip()) or not low <= float(value) <= high:
            raise InputError(
                f"Expected a number from {low:g} to {high:,.0f} in the unit of {key}, with no "
                f"unit or comma, not {quoted(value)}."
            )
        return float(value)

    return parse


def _rates_by_recipe(given: Mapping[str, float]) -> dict[str, float]:
    rates: dict[str, float] = {}
    kinds: dict[tuple[str, str], str] = {}
    for key, rate in given.items():
        recipe = walk(parse_recipe, key, key)
        first = kinds.setdefault(hardware_kind(recipe), recipe.name)
        if rates.get(first, rate) != rate:
            raise BadValueError(f"It is of the same kind as {first}. Give both one rate.", key)
        rates[recipe.name] = rate
    if "bf16" not in rates:
        raise InputError("Add bf16, the rate of whatever the card lacks.")
    return rates


def _node_size(value: Any) -> int:
    if (size := parse_whole(value)) < 1:
        raise InputError(f"A node holds at least one card, not {size}.")
    return size


_SPECS: dict[str, Spec] = {
    "like": _built_in,
    "name": lambda name: str(name or ""),
    "memory_gib": _figure("memory_gib", 0.001, 1e4),
    "memory_gb_per_s": _figure("memory_gb_per_s", 20, 1e6),
    "tflops": MapOf(
        _figure("tflops", 0.1, 1e6),
        "Expected recipes with dense rates, as in `bf16: 989`.",
        build=_rates_by_recipe,
    ),
    "node_size": _node_size,
    "within_node_gb_per_s": _figure("within_node_gb_per_s", 1, 1e5),
    "between_nodes_gb_per_s": _figure("between_nodes_gb_per_s", 0.1, 1e5),
}
CARD_FILE = Keys(_SPECS, nullable=_SPECS)
