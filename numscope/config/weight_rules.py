"""Weight-only quantization as users write it: a plan's `weights`, or DeepSpeed's block."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from numscope.config.plan import WeightRule
from numscope.config.validation import Path, Reader
from numscope.config.values import pattern_of, switch_of, whole_number
from numscope.errors import InputError
from numscope.formats import RECIPES, Recipe, Scaling, parse_recipe
from numscope.formats.elements import integer_format
from numscope.formats.options import with_options

_INTEGER_KEYS = ("bits", "group", "symmetric", "compute")
KEYS = (*_INTEGER_KEYS, "axis", "recipe")
_DEEPSPEED_KEYS = ("num_bits", "group_size", "group_dim", "symmetric")
_BLOCKS = ("post_init_quant", "quantized_initialization")


def weight_rules(values: Any, reader: Reader) -> tuple[WeightRule, ...]:
    if not isinstance(values, Mapping):
        raise reader.refusal(("weights",), "Expected patterns with formats, as in `'*': int4`.")
    return tuple(_rule(pattern, entry, reader) for pattern, entry in values.items())


def _rule(pattern: Any, entry: Any, reader: Reader) -> WeightRule:
    path: Path = ("weights", pattern)
    pattern = reader.one(pattern, pattern_of, path)
    entry = entry if isinstance(entry, Mapping) else {"recipe": entry}
    if entry.get("recipe", "") is None:
        raise reader.refusal(path, "It names no recipe. Give it one, or 'none'.")
    reader.check_keys(entry, KEYS, path)
    axis = reader.one(entry.get("axis", -1), _among(-1, 0, 1), (*path, "axis"))
    recipe = None
    if "recipe" not in entry and "bits" in entry:
        bits = reader.one(entry["bits"], _among(*range(2, 9)), (*path, "bits"))
        recipe = replace(
            RECIPES["int8"],
            name=f"int{bits}",
            element=integer_format(f"uint{bits}", bits, 0, 2**bits - 1),
        )
        options = {key: str(entry[key]).lower() for key in _INTEGER_KEYS[1:] if key in entry}
        if "symmetric" in options:
            switch = reader.one(options["symmetric"], switch_of, (*path, "symmetric"))
            options["symmetric"] = str(switch).lower()
        base = recipe
        recipe = reader.one(options, lambda typed: with_options(base, typed), path)
    elif "recipe" not in entry or entry.keys() & set(_INTEGER_KEYS):
        raise reader.refusal(path, "Give either bits, with its group, or a recipe.")
    elif str(entry["recipe"]).strip().lower() != "none":
        recipe = reader.one(entry["recipe"], lambda v: _storable(reader.scheme(v)), path)
    return WeightRule(pattern, recipe, -1 if axis else 0)


def _storable(scheme: Any) -> Recipe:
    recipe = parse_recipe(scheme)
    if recipe.scaling is Scaling.DELAYED or recipe.rounding == "stochastic":
        raise InputError(
            f"{recipe.name} rounds differently on each call, so no weight can be stored in it. "
            "Give it to the layer's GEMMs under layers instead."
        )
    return recipe


def deepspeed_rules(block: Any, reader: Reader) -> tuple[WeightRule, ...]:
    path: Path = ("weight_quantization",)
    reader.check_keys(block or {}, _BLOCKS, path)
    keyed, everywhere = ((block or {}).get(name) or {} for name in _BLOCKS)
    if not keyed and not everywhere:
        raise reader.refusal(path, f"It quantizes nothing. Fill in {' or '.join(_BLOCKS)}.")
    if not isinstance(keyed, Mapping):
        raise reader.refusal((*path, _BLOCKS[0]), "Expected parts of module names as keys.")
    rules = [
        WeightRule(str(key), *_format(entry, reader, (*path, _BLOCKS[0], key)), "post_init_quant")
        for key, entry in keyed.items()
    ]
    if everywhere:
        found = _format(everywhere, reader, (*path, _BLOCKS[1]))
        rules.append(WeightRule("", *found, "quantized_initialization"))
    return tuple(rules)


def _format(entry: Any, reader: Reader, path: Path) -> tuple[Recipe, int]:
    reader.check_keys(entry, _DEEPSPEED_KEYS, path)
    if missing := [key for key in _DEEPSPEED_KEYS[:3] if entry.get(key) is None]:
        raise reader.refusal(path, f"DeepSpeed has no default for {missing[0]}. Add it.")
    if reader.one(entry.get("symmetric", False), switch_of, (*path, "symmetric")):
        raise reader.refusal(
            (*path, "symmetric"),
            "DeepSpeed's quantizer is asymmetric only. Set it to false, or use a plan's weights.",
        )
    bits = reader.one(entry["num_bits"], _among(4, 8), (*path, "num_bits"))
    dimension = reader.one(entry["group_dim"], _among(0, 1), (*path, "group_dim"))
    recipe = reader.one(
        entry["group_size"],
        lambda size: parse_recipe(f"int{bits}:group={whole_number(size)}:compute=dtype"),
        (*path, "group_size"),
    )
    return recipe, -1 if dimension else 0


def _among(*allowed: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if whole_number(value) not in allowed:
            raise InputError(f"Expected one of {', '.join(map(str, allowed))}, not {value}.")
        return whole_number(value)

    return read
