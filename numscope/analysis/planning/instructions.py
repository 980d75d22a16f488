"""The lines and flags that switch an export on. They are the comment at the top of its file."""

import itertools
import re
import shlex
from collections.abc import Collection
from pathlib import PurePath

from numscope.analysis.planning.targets import Target

# A YAML file cannot stop megatron-core 0.16 to 0.18 from training on frozen weights. So it holds a
# key, at its default, that those versions refuse. So does 0.19, whose loader is the same as 0.18's.
KEY_OF_MEGATRON_0_20 = "inherit_model_init_context"
# Megatron pads each expert's tokens for the recipe of its flags. Later ones here pad more.
_MEGATRON_FLAGS = {
    "fp8": "--fp8-format e4m3 --fp8-recipe tensorwise",
    "te_current": "--fp8-format hybrid --fp8-recipe tensorwise",
    "te_delayed": "--fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 1024 "
    "--fp8-amax-compute-algo max",
    "te_block": "--fp8-format e4m3 --fp8-recipe blockwise",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "te_mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "te_nvfp4": "--fp4-format e2m1 --fp4-recipe nvfp4",
}
_LIBRARIES = ("megatron", "numscope", "torch", "torchao", "transformer_engine")
_BEFORE_PRETRAIN = "In pretrain_gpt.py, before the call of pretrain():"


def megatron_flags(recipes: Collection[str]) -> str:
    """The flags under which Megatron prepares for all of these recipes."""
    return next((flags for name, flags in reversed(_MEGATRON_FLAGS.items()) if name in recipes), "")


def list_instructions(
    tool: Target, file: str, python: bool, recipes: Collection[str], in_megatron: bool
) -> list[str]:
    """Say how to train under the export in `file`. Lines to copy are indented."""
    flags, recipe = megatron_flags(recipes), next((tool.recipes[name] for name in recipes), None)
    if python:
        lines = _for_module(tool, _module_name(file), in_megatron, bool(recipe))
    elif tool.name == "te":
        lines = _for_te_yaml(file, None if in_megatron else recipe)
    else:
        flags = f"--te-precision-config-file {shlex.quote(file)} {flags}"
        lines = [
            "It needs megatron-core 0.20 or later. Not for pipeline parallelism: Megatron counts",
            "layers from 0 on every stage. An export to a .py file has neither limit.",
            f"Older versions stop at {KEY_OF_MEGATRON_0_20}. DO NOT REMOVE IT: 0.16 to 0.18",
            "could train on frozen weights.",
        ]
    if in_megatron and flags:
        lines += [
            "Give Megatron these flags:",
            f"    --transformer-impl transformer_engine {flags}".rstrip(),
            "Leave out --fp8-param-gather, --fp4-param-gather, --first-last-layers-bf16 and",
            "--use-transformer-engine-op-fuser.",
        ]
    if "te_block" in recipes:
        lines.append("te_block needs CUDA 12.9. Leave NVTE_FP8_BLOCK_SCALING_FP32_SCALES unset.")
    return lines


def read_instructions(export: str) -> list[str]:
    comments = itertools.takewhile(lambda line: line.startswith("# "), export.splitlines())
    return [line[2:] for line in comments]


def _module_name(file: str) -> str:
    """A name that can be imported, and that hides no library."""
    name = re.sub(r"\W|^(?=\d)", "_", PurePath(file).stem, flags=re.ASCII)
    return f"{name}_plan" if name in _LIBRARIES else name


def _for_module(tool: Target, name: str, in_megatron: bool, rounds: bool) -> list[str]:
    lines = [f"Put this file beside your training script, as {name}.py."]
    start = [f"    import {name}", *([f"    {name}.initialize()"] if tool.name == "te" else [])]
    apply = f"    model = {name}.apply(model)"
    if in_megatron:
        others = "Or call its apply(model) on each model that you build, in place of install()."
        return [*lines, _BEFORE_PRETRAIN, *start, f"    {name}.install()", others]
    if tool.name == "torchao":
        return [*lines, "Before you wrap or compile the model:", *start, apply]
    lines += ["Before you build the model:", "    import transformer_engine.pytorch", *start]
    lines += ["After you build it:", apply]
    return lines + (_under_autocast(f"{name}.RECIPE") if rounds else [])


def _for_te_yaml(file: str, recipe: str | None) -> list[str]:
    return [
        "Before you build the model:",
        "    import transformer_engine.pytorch",
        "    from nvdlfw_inspect import api",
        "    from transformer_engine.common import recipe",
        '    features = transformer_engine.__path__[0] + "/debug/features"',
        f"    api.initialize({file!r}, feature_dirs=[features])",
        "After you build it, and before you wrap it:",
        "    api.infer_and_assign_layer_names(model)",
        *(_under_autocast(recipe) if recipe else []),
    ]


def _under_autocast(recipe: str) -> list[str]:
    return [
        "Around each forward pass:",
        f"    with transformer_engine.pytorch.autocast(recipe={recipe}):",
    ]
