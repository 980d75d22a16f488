"""A plan as the config of Megatron, TransformerEngine or torchao. Nothing is left out silently."""

import glob
import json
import pprint
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from numscope.analysis.planning import files
from numscope.analysis.planning.scores import GEMMS, NONE, Unit, load_units
from numscope.analysis.planning.targets import Target, is_megatrons, target_named
from numscope.errors import InputError
from numscope.schema.plan import PRODUCT_NAMES, Plan
from numscope.schema.plan_file import load_plan
from numscope.schema.records import Run
from numscope.store.reader import Store

# For each of the tool's modules that is quantized, its recipe by GEMM.
Layers = dict[str, dict[str, str]]

_PIPELINED = """
    SELECT count(DISTINCT layers) > 1 AS pipelined
    FROM (SELECT list_sort(list(DISTINCT layer)) AS layers FROM sensitivity GROUP BY rank)
"""


def export_plan(store: Store, run: str | None = None, *, plan: Any, target: str) -> str:
    """The text of the target's config. `plan` is as for `simulate`; the run names the layers."""
    tool, found, loaded = target_named(target), store._run(run), load_plan(plan)
    units = load_units(store, found)
    _check_scope(loaded, units, found, tool)
    layers = _layers_of(loaded, units, tool)
    if tool.name == "megatron":
        if store._sql(_PIPELINED, None, [found])["pipelined"][0].as_py():
            raise InputError(
                "The run is pipelined, and Megatron's file counts layers from 0 on every stage, so "
                "it cannot tell them apart. Export to te, whose layer numbers are global."
            )
        return _megatron(layers, tool)
    return _transformer_engine(layers, tool) if tool.name == "te" else _torchao(layers, tool)


def _check_scope(plan: Plan, units: list[Unit], run: Run, tool: Target) -> None:
    if plan.gemms_in(PRODUCT_NAMES["attention"]):
        raise InputError(
            f"The plan rounds attention, which {tool.name}'s config cannot. Leave it out."
        )
    config, modules = json.loads(run.config), {unit.key.module for unit in units}
    if any(scheme for _, scheme in plan.default) and (config["include"] or config["exclude"]):
        raise InputError(
            f"The plan has a default, but run {run.run!r} left layers out, so they cannot be "
            "listed. Use `default: none` and patterns, or capture every layer."
        )
    for rule in plan.layers:
        rounds = any(scheme for _, scheme in rule.schemes)
        if rounds and not any(fnmatchcase(module, rule.pattern) for module in modules):
            raise InputError(
                f"The plan's {rule.pattern!r} matches no layer that run {run.run!r} scored. "
                "Choose the run that the plan was made from."
            )


def _layers_of(plan: Plan, units: list[Unit], tool: Target) -> Layers:
    assignment = files.assignment_of(plan, units)
    tool.check_recipes(list(assignment.values()))
    layers: Layers = defaultdict(dict)
    first: dict[str, str] = {}
    advice = f"Make the plan again, with {tool.name} as its target."
    for unit in units:
        (module, _, gemm), recipe = unit.key, assignment[unit.key]
        if obstacle := tool.obstacle(unit, recipe):
            raise InputError(f"{module} has {recipe}, but {obstacle}. {advice}")
        for name in tool.names_of(unit):
            other = first.setdefault(name, module)
            if layers[name].setdefault(gemm, recipe) != recipe:
                raise InputError(
                    f"{other} and {module} differ, but {tool.name} fuses them as {name}. {advice}"
                )
    for name, recipes in layers.items():
        if not tool.allows(recipes):
            spelt = ", ".join(f"{gemm} {recipe}" for gemm, recipe in recipes.items())
            raise InputError(
                f"{first[name]} has {spelt}, but {tool.name} gives a layer one recipe. {advice}"
            )
    return {name: recipes for name, recipes in layers.items() if set(recipes.values()) != {NONE}}


def _megatron(layers: Layers, tool: Target) -> str:
    def config(recipe: str) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if recipe != NONE:
            word = tool.recipes[recipe]
            fields["fp4_quantization_recipe" if word == "nvfp4" else "fp8_quantization_recipe"] = (
                word
            )
            fields |= {"fp8_format": "hybrid"} if recipe == "te_current" else {}
            # Else the file does nothing in a bfloat16 run.
            fields["override_nonquantized_autocast"] = True
        return {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": fields}

    chosen = {glob.escape(name): recipes["fprop"] for name, recipes in layers.items()} | {"*": NONE}
    values = {
        "configs": {recipe: config(recipe) for recipe in dict.fromkeys(chosen.values())},
        "matchers": {
            f"rule_{index}": {"type": "glob", "pattern": pattern, "config": recipe, "enabled": True}
            for index, (pattern, recipe) in enumerate(chosen.items())
        },
    }
    comments = [
        "For Megatron's --te-precision-config-file. Layers that are not listed stay in bfloat16.",
        "NOT FOR PIPELINE PARALLELISM: Megatron counts layers from 0 on every stage.",
    ]
    return files.yaml_text(values, comments)


def _transformer_engine(layers: Layers, tool: Target) -> str:
    def pattern(names: list[str]) -> str:
        # TransformerEngine names Megatron's layers by their `layer_number`, which counts from 1.
        renumbered = (
            re.sub(r"\d+", lambda n: str(int(n[0]) + 1), name, count=1)
            if is_megatrons(name)
            else name
            for name in names
        )
        listed = "|".join(map(re.escape, renumbered))
        return rf"(model\.)?(module\.)*({listed})(\.gemm_\d+)?$"

    def section(regex: str, feature: str, **options: Any) -> dict[str, Any]:
        return {
            "enabled": True,
            "layers": {"layer_name_regex_pattern": regex},
            "transformer_engine": {feature: {"enabled": True, **options}},
        }

    sections = {"unquantized": section(f"^(?!{pattern(list(layers))})", "DisableQuantizationLayer")}
    by_gemms = defaultdict(list)
    for name, recipes in layers.items():
        by_gemms[tuple(gemm for gemm in GEMMS if recipes.get(gemm) == NONE)].append(name)
    for gemms, names in by_gemms.items():
        if gemms:
            off = section(f"^{pattern(names)}", "DisableQuantizationGEMM", gemms=list(gemms))
            sections[f"without_{'_'.join(gemms)}"] = off
    used = {recipe for recipes in layers.values() for recipe in recipes.values()} - {NONE}
    comments = ["For nvdlfw_inspect.api.initialize, with TransformerEngine 2.13 or later."]
    comments += [f"Train under autocast with {tool.recipes[recipe]}." for recipe in used]
    return files.yaml_text(sections, comments)


def _torchao(layers: Layers, tool: Target) -> str:
    words = {
        name: tool.recipes[recipes["fprop"]] + "_wgrad_with_hp" * (recipes.get("wgrad") == NONE)
        for name, recipes in layers.items()
    }
    template = resources.files(__package__).joinpath("torchao_plan.py.txt").read_text()
    return template.replace("RECIPES = {}", f"RECIPES = {pprint.pformat(words, sort_dicts=False)}")
