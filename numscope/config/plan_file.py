"""Builds a `Plan` from a recipe's name, a plan file, a dict or keywords."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numscope.config.documents import Document
from numscope.config.options import Option
from numscope.config.plan import PRODUCT_NAMES, Plan, Product, Rule, Schemes, WeightRule
from numscope.config.recipes import (
    FILE_SUFFIXES,
    OPTIMIZER,
    defining_recipes,
    is_scheme,
    read_scheme,
    read_scheme_file,
)
from numscope.config.specs import GLOBS, NUMBERS, Keys, ListOf, MapOf, as_words
from numscope.config.values import Numbers, Parser, is_none, parse_switch, parse_whole, quoted
from numscope.errors import BadValueError, InputError
from numscope.formats import RECIPES, Gemm, Recipe, Scaling, Scheme, parse_recipe, parse_scheme
from numscope.formats.composition import compose_gemm
from numscope.formats.elements import integer_format
from numscope.formats.options import with_options

_NO_RECIPE = "It names no recipe. Give it one, or 'none'."


def load_plan(source: Any, arguments: Mapping[str, Any] | None = None) -> Plan:
    """Read a plan in any of its forms. Arguments that are not None win over its keys."""
    given = {key: value for key, value in (arguments or {}).items() if value is not None}
    if isinstance(source, Plan) and not given:
        return source
    if _is_path(source):
        written = _without_foreign_keys(Document.load(source, "`default: mxfp8`"))
    elif isinstance(source, Mapping | None):
        written = _without_foreign_keys(Document(source or {}))
    elif not isinstance(source, str | Recipe | Scheme):
        raise InputError(
            f"A plan is a recipe, a scheme, a file or a dict, not {type(source).__name__}."
        )
    elif "default" in given:
        raise InputError("The recipe is already the default. Drop it, or drop default=.")
    else:
        written = Document({"default": None if is_none(source) else parse_scheme(source)})
    if is_scheme(written.values) and not written.values.keys() & KEYS:
        with defining_recipes():
            scheme = read_scheme_file(written, source if written.is_file else "scheme")
        return load_plan(scheme, given)
    document = written.merged({}, given)
    if is_scheme(document.values):
        stray = next(key for key in (*map(str, Gemm), "recipe") if key in document.values)
        problem = "A plan has it under default, or in a rule of layers. Move it there."
        raise document.refusal((stray,), problem)
    with defining_recipes():
        values = document.read(_PLAN)
    needed = {"default", "layers", "weights", "weight_quantization", "optimizer"}
    if not document.values.keys() & needed:
        raise InputError(
            "Say what to simulate: a recipe such as 'mxfp8', or a plan with default, layers, "
            "weights, weight_quantization or optimizer."
        )
    values.pop("recipes", None)
    values.setdefault("default", _schemes_by_gemm({"recipe": None}))
    weights = values.pop("weights", ()) + values.pop("weight_quantization", ())
    return Plan(**values, weights=weights)


def _is_path(source: Any) -> bool:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if source.lower().endswith(FILE_SUFFIXES) or os.sep in source:
        return True
    try:
        return not is_none(source) and not parse_scheme(source)
    except InputError:
        return len(source) < 256 and Path(source).is_file()


def _without_foreign_keys(document: Document) -> Document:
    """Of a whole DeepSpeed config, keep the one key that is about weights."""
    values, own_keys = document.values, [field.name for field in dataclasses.fields(Plan)]
    if isinstance(values.get("optimizer"), Mapping) and "type" in values["optimizer"]:
        # DeepSpeed has a key of that name too.
        own_keys.remove("optimizer")
    is_own = any(difflib.get_close_matches(str(key), own_keys, cutoff=0.8) for key in values)
    if "weight_quantization" in values and not is_own:
        block = {"weight_quantization": values["weight_quantization"]}
        return dataclasses.replace(document, values=block)
    if "compression_training" in values:
        raise document.refusal(
            ("compression_training",),
            "DeepSpeed's compression schedule cannot be simulated. Give a top-level "
            "weight_quantization block, with post_init_quant or quantized_initialization.",
        )
    return document


def _as_keys(value: Any) -> Mapping[str, Any]:
    """Let a lone recipe stand for `{recipe: ...}`."""
    return value if isinstance(value, Mapping) else {"recipe": value}


def _as_rules(entry: Any) -> list[Any]:
    several = entry if isinstance(entry, list | tuple) and entry else [entry]
    # A bare key is more often a slip of indentation than a wish for `none`.
    return [{} if rule in (None, [], ()) else rule for rule in several]


def _schemes_by_gemm(values: Mapping[str, Any]) -> Schemes:
    given = (gemm for gemm in Gemm if gemm in values or "recipe" in values)
    return tuple((gemm, values.get(gemm, values.get("recipe"))) for gemm in given)


def _products(value: Any) -> frozenset[Product]:
    if (name := str(value).strip().lower()) not in PRODUCT_NAMES:
        raise InputError(f"Expected one of {', '.join(PRODUCT_NAMES)}, not {quoted(name)}.")
    return PRODUCT_NAMES[name]


def _not_empty(items: list[Any]) -> tuple[Any, ...]:
    if not items:
        raise InputError("It is empty. Name some, or remove the key.")
    return tuple(items)


def _layer_rules(layers: Mapping[str, tuple[dict[str, Any], ...]]) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for pattern, entries in layers.items():
        for index, entry in enumerate(entries):
            if not (schemes := _schemes_by_gemm(entry)):
                raise BadValueError(_NO_RECIPE, pattern, index)
            if index and not (rules[-1].steps or rules[-1].products):
                problem = (
                    "A rule without steps or products always wins, so no later one can. For a "
                    "recipe in each GEMM, write {fprop: ..., dgrad: ..., wgrad: ...}."
                )
                raise BadValueError(problem, pattern, index)
            rules.append(Rule(pattern, schemes, entry.get("steps"), entry.get("products")))
    return tuple(rules)


def _one_of(*allowed: int) -> Parser:
    def parse(value: Any) -> int:
        if (number := parse_whole(value)) not in allowed:
            raise InputError(f"Expected one of {', '.join(map(str, allowed))}, not {value}.")
        return number

    return parse


def _storable_recipe(value: Any) -> Recipe | None:
    if value is None:
        raise InputError(_NO_RECIPE)
    recipe = None if is_none(value) else parse_recipe(read_scheme(value))
    if recipe and (recipe.scaling is Scaling.DELAYED or recipe.rounding == "stochastic"):
        raise InputError(
            f"{recipe.name} rounds differently on each call, so no weight can be stored in it. "
            "Give it to the layer's GEMMs under layers instead."
        )
    return recipe


def _weight_format(values: dict[str, Any]) -> tuple[Recipe | None, int]:
    """The recipe and the axis of an entry of `weights`."""
    axis = -1 if values.pop("axis", -1) else 0
    if values.keys() == {"recipe"}:
        return values["recipe"], axis
    if "recipe" in values or "bits" not in values:
        raise InputError("Give either bits, with its group, or a recipe.")
    bits = values.pop("bits")
    element = integer_format(f"uint{bits}", bits, 0, 2**bits - 1)
    recipe = dataclasses.replace(RECIPES["int8"], name=f"int{bits}", element=element)
    return with_options(recipe, {key: str(value).lower() for key, value in values.items()}), axis


def _deepspeed_format(values: dict[str, Any]) -> tuple[Recipe, int]:
    if missing := [key for key in ("num_bits", "group_size", "group_dim") if key not in values]:
        raise InputError(f"DeepSpeed has no default for {missing[0]}. Add it.")
    if values.get("symmetric"):
        raise BadValueError(
            "DeepSpeed's quantizer is asymmetric only. Set it to false, or use a plan's weights.",
            "symmetric",
        )
    try:
        recipe = parse_recipe(f"int{values['num_bits']}:group={values['group_size']}:compute=dtype")
    except InputError as error:
        raise BadValueError(str(error), "group_size") from None
    return recipe, -1 if values["group_dim"] else 0


def _deepspeed_rules(blocks: dict[str, Any]) -> tuple[WeightRule, ...]:
    if not blocks:
        raise InputError(f"It quantizes nothing. Fill in {' or '.join(_DEEPSPEED.specs)}.")
    keyed = blocks.get("post_init_quant", {})
    rules = [
        WeightRule(key, recipe, axis, "post_init_quant") for key, (recipe, axis) in keyed.items()
    ]
    if "quantized_initialization" in blocks:
        recipe, axis = blocks["quantized_initialization"]
        rules.append(WeightRule("", recipe, axis, "quantized_initialization"))
    return tuple(rules)


def _without_empty_blocks(value: Any) -> Any:
    is_mapping = isinstance(value, Mapping)
    return {key: block or None for key, block in value.items()} if is_mapping else value or {}


_GEMMS: dict[str, Parser] = {
    "recipe": lambda value: None if is_none(value) else read_scheme(value),
    **{gemm.value: functools.partial(compose_gemm, gemm, read=read_scheme) for gemm in Gemm},
}
_STEPS = dataclasses.replace(NUMBERS, build=lambda spans: Numbers(_not_empty(spans)))
_PRODUCTS = ListOf(_products, as_words, lambda found: frozenset().union(*_not_empty(found)))
RULE = Keys(_GEMMS | {"steps": _STEPS, "products": _PRODUCTS}, _as_keys, nullable=_GEMMS)
_LAYERS = MapOf(
    ListOf(RULE, _as_rules),
    "Expected patterns with recipes, as in `lm_head: none`.",
    build=_layer_rules,
)
_WEIGHT_KEYS: dict[str, Parser] = {
    "bits": _one_of(*range(2, 9)),
    "group": str,
    "symmetric": parse_switch,
    "compute": str,
    "axis": _one_of(-1, 0, 1),
    "recipe": _storable_recipe,
}
WEIGHT_RULE = Keys(_WEIGHT_KEYS, _as_keys, _weight_format, nullable=_WEIGHT_KEYS)
_WEIGHTS = MapOf(
    WEIGHT_RULE,
    "Expected patterns with formats, as in `'*': int4`.",
    build=lambda found: tuple(WeightRule(pattern, *own) for pattern, own in found.items()),
)
_DEEPSPEED_FORMAT = Keys(
    {
        "num_bits": _one_of(4, 8),
        "group_size": parse_whole,
        "group_dim": _one_of(0, 1),
        "symmetric": parse_switch,
    },
    build=_deepspeed_format,
)
_DEEPSPEED: Keys = Keys(
    {
        "post_init_quant": MapOf(_DEEPSPEED_FORMAT, "Expected parts of module names as keys."),
        "quantized_initialization": _DEEPSPEED_FORMAT,
    },
    _without_empty_blocks,
    _deepspeed_rules,
)
# `recipes` comes first, so that the other keys can name what it defines.
OPTIONS = {
    "recipes": Option(
        "[Recipes of your own](formats.md#recipes-of-your-own) and named schemes, which the other "
        "keys can use",
        read=ListOf(read_scheme),
    ),
    "default": Option(
        "The recipe of whatever no rule matches: one for all three GEMMs, or one for each",
        read=Keys(_GEMMS, _as_keys, _schemes_by_gemm, nullable=_GEMMS),
    ),
    "layers": Option(
        "For each name or glob, a recipe, a rule or a list of rules. The first match wins",
        read=_LAYERS,
    ),
    "exclude": Option("Globs on module names to leave alone", read=GLOBS),
    "products": Option(
        "`linear` (default: all with a weight), `attention`, `both`, or only `qk` or `pv`",
        read=_PRODUCTS,
    ),
    "steps": Option("Simulate only on these steps. Default: all", read=_STEPS),
    "weights": Option(
        "For each name or glob, how its weight is stored. The first match wins", read=_WEIGHTS
    ),
    "weight_quantization": Option("[DeepSpeed's block](#weights-only)", read=_DEEPSPEED),
    "optimizer": Option(
        "[The formats](optimizer.md#the-choices) of Adam's moments, of weights without a master "
        "copy, and of gradients between ranks",
        read=OPTIMIZER,
    ),
}
_PLAN = Keys({key: own.spec for key, own in OPTIONS.items()}, nullable=["weight_quantization"])
KEYS = tuple(OPTIONS)
