"""From a recipe's name, a plan file, a dict or keywords to a `Plan`."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path as FilePath
from typing import Any

from numscope.config.plan import PRODUCT_NAMES, Plan, Product, Rule, Schemes
from numscope.config.settings import Numbers
from numscope.config.validation import Path, Reader
from numscope.config.values import pattern_of, span_of
from numscope.config.weight_rules import deepspeed_rules, weight_rules
from numscope.config.yaml_file import YamlFile
from numscope.errors import InputError
from numscope.formats import Gemm, Recipe, Scheme, parse_scheme

_OWN_KEYS = tuple(field.name for field in dataclasses.fields(Plan))
KEYS = (*_OWN_KEYS, "weight_quantization", "recipes")
_GEMM_KEYS = ("recipe", *Gemm)
RULE_KEYS = (*_GEMM_KEYS, "steps", "products")
_SUFFIXES = (".yaml", ".yml", ".json")


def load_plan(source: Any, arguments: Mapping[str, Any] | None = None) -> Plan:
    """Arguments that are not None win over the file's keys."""
    given = {key: value for key, value in (arguments or {}).items() if value is not None}
    if isinstance(source, Plan) and not given:
        return source
    if _is_path(source):
        file = YamlFile(source)
        if not isinstance(file.values, dict):
            raise InputError(f"{source} must hold keys with values, such as `default: mxfp8`.")
        reader = Reader(lambda path: "" if path and path[0] in given else file.locate(path))
        return _plan_from(_without_foreign(file.values, reader) | given, reader)
    reader = Reader(lambda path: "")
    if isinstance(source, Mapping):
        return _plan_from(_without_foreign(source, reader) | given, reader)
    if source is None:
        return _plan_from(given, reader)
    if not isinstance(source, str | Recipe | Scheme):
        raise InputError(
            f"A plan is a recipe, a preset, a file or a dict, not {type(source).__name__}."
        )
    if "default" in given:
        raise InputError("The recipe is already the default. Drop it, or drop default=.")
    default = None if _is_none(source) else parse_scheme(source)
    return _plan_from({"default": default, **given}, reader)


def _is_path(source: Any) -> bool:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if source.lower().endswith(_SUFFIXES) or os.sep in source:
        return True
    try:
        return not _is_none(source) and not parse_scheme(source)
    except InputError:
        return len(source) < 256 and FilePath(source).is_file()


def _is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def _without_foreign(values: Mapping[str, Any], reader: Reader) -> dict[str, Any]:
    """A whole DeepSpeed config has many keys, of which one is about weights."""
    is_own = any(difflib.get_close_matches(str(key), _OWN_KEYS, cutoff=0.8) for key in values)
    if "weight_quantization" in values and not is_own:
        return {"weight_quantization": values["weight_quantization"]}
    if "compression_training" in values:
        raise reader.refusal(
            ("compression_training",),
            "DeepSpeed's compression schedule cannot be simulated. Give a top-level "
            "weight_quantization block, with post_init_quant or quantized_initialization.",
        )
    return dict(values)


def _plan_from(values: Mapping[str, Any], reader: Reader) -> Plan:
    reader.check_keys(values, KEYS, ())
    given = {key: value for key, value in values.items() if value is not None}
    if not values.keys() & {"default", "layers", "weights", "weight_quantization"}:
        raise InputError(
            "Say what to simulate: a recipe such as 'mxfp8', or a plan with default, layers, "
            "weights or weight_quantization."
        )
    # First, so that the others can name what it defines.
    reader.each(given.get("recipes", ()), reader.scheme, ("recipes",))
    weights = weight_rules(given.get("weights", {}), reader)
    if "weight_quantization" in values:
        weights += deepspeed_rules(values["weight_quantization"], reader)
    products, steps = _scope(given, reader, ())
    return Plan(
        default=_schemes(given.get("default"), _GEMM_KEYS, reader, ("default",)),
        layers=_rules(given.get("layers", {}), reader),
        exclude=reader.each(given.get("exclude", ()), pattern_of, ("exclude",)),
        products=products or Plan.products,
        steps=steps,
        weights=weights,
    )


def _rules(layers: Any, reader: Reader) -> tuple[Rule, ...]:
    if not isinstance(layers, Mapping):
        raise reader.refusal(("layers",), "Expected patterns with recipes, as in `lm_head: none`.")
    rules: list[Rule] = []
    for pattern, entry in layers.items():
        several = isinstance(entry, list | tuple) and len(entry) > 0
        for index, value in enumerate(entry if several else [entry]):
            path: Path = ("layers", pattern, index) if several else ("layers", pattern)
            # A bare key is more often a slip of indentation than a wish for `none`.
            schemes = () if value in (None, [], ()) else _schemes(value, RULE_KEYS, reader, path)
            if not schemes:
                raise reader.refusal(path, "It names no recipe. Give it one, or 'none'.")
            if index and not (rules[-1].steps or rules[-1].products):
                raise reader.refusal(
                    path,
                    "A rule without steps or products always wins, so no later one can. For a "
                    "recipe in each GEMM, write {fprop: ..., dgrad: ..., wgrad: ...}.",
                )
            products, steps = _scope(value if isinstance(value, Mapping) else {}, reader, path)
            rules.append(Rule(reader.one(pattern, pattern_of, path), schemes, steps, products))
    return tuple(rules)


def _schemes(value: Any, keys: tuple[str, ...], reader: Reader, path: Path) -> Schemes:
    def scheme(text: Any, where: Path) -> Scheme | None:
        return None if _is_none(text) else reader.one(text, reader.scheme, where)

    if not isinstance(value, Mapping):
        return tuple(dict.fromkeys(Gemm, scheme(value, path)).items())
    reader.check_keys(value, keys, path)
    found: dict[Gemm, Scheme | None] = {}
    if "recipe" in value:
        found = dict.fromkeys(Gemm, scheme(value["recipe"], (*path, "recipe")))
    found |= {gemm: scheme(value[gemm], (*path, gemm.value)) for gemm in Gemm if gemm in value}
    return tuple(found.items())


def _scope(
    values: Mapping[str, Any], reader: Reader, path: Path
) -> tuple[frozenset[Product] | None, Numbers | None]:
    products = steps = None
    for key, read in (("products", _products), ("steps", span_of)):
        if values.get(key) is not None:
            items = reader.each(values[key], read, (*path, key), split=True)
            if not items:
                raise reader.refusal((*path, key), "It is empty. Name some, or remove the key.")
            if key == "products":
                products = frozenset[Product]().union(*items)
            else:
                steps = Numbers(items)
    return products, steps


def _products(value: Any) -> frozenset[Product]:
    name = str(value).strip().lower()
    if name not in PRODUCT_NAMES:
        raise InputError(f"Expected one of {', '.join(PRODUCT_NAMES)}, not {name[:80]!r}.")
    return PRODUCT_NAMES[name]
