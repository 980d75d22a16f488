"""What each training tool can express: its recipes, and which GEMMs must share one."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from numscope.analysis.precision.scores.gemms import GEMMS, NONE, ScoredGemm
from numscope.errors import InputError, did_you_mean
from numscope.schema.naming import megatron_names


@dataclass(frozen=True)
class Target:
    name: str
    # The tool's own words for each recipe that it has.
    recipes: Mapping[str, str]
    # Whether a model has only one recipe, which single GEMMs may go without.
    switches_gemms: bool = False
    # Recipes that it also has without wgrad.
    without_wgrad: tuple[str, ...] = ()

    def module_names(self, gemm: ScoredGemm) -> list[str]:
        """The tool's names for the module. There are none if the tool cannot quantize it."""
        module = gemm.key.module
        if gemm.key.product != "linear":
            return []
        if self.name == "torchao":
            return [module] if gemm.module_type in ("Linear", "Float8Linear") and module else []
        if is_megatron_module(module):
            is_linear = module.rpartition(".")[2].startswith("linear_")
            return [as_grouped_expert(module)] if is_linear else []
        if self.name == "te":
            # Megatron's head stays its own class, whatever the layer spec.
            is_head = gemm.module_type == "ColumnParallelLinear"
            is_linear = gemm.module_type.endswith(("Linear", "LayerNormMLP"))
            return [module] if is_linear and not is_head else []
        return megatron_names(module)

    def obstacle(self, gemm: ScoredGemm, recipe: str) -> str | None:
        """Why the tool cannot give the module this recipe, or None if it can."""
        if recipe == NONE:
            return None
        if not self.module_names(gemm) and gemm.key.module.startswith("mtp."):
            return f"an export to {self.name} leaves multi-token prediction high"
        if not self.module_names(gemm) and not gemm.module_type:
            return "the run has no score of it, and so does not know its class"
        if not self.module_names(gemm):
            what = gemm.module_type if gemm.key.product == "linear" else "attention product"
            return f"{self.name} cannot quantize this {what}"
        multiple = (
            128 if (self.name, recipe) == ("torchao", "te_nvfp4") else _MULTIPLES.get(recipe, 16)
        )
        sizes = [n for s in gemm.shapes.values() for n in (s.in_features, s.out_features)]
        if any(size % multiple for size in sizes):
            return f"{self.name} needs sizes that {multiple} divides"
        return None

    def allows(self, recipes: Mapping[str, str]) -> bool:
        """Whether one module can have these recipes, by GEMM."""
        used = set(recipes.values())
        if len(used) == 1:
            return True
        if self.switches_gemms:
            rounded = [recipes[gemm] != NONE for gemm in GEMMS if gemm in recipes]
            return not used & _BLOCK_RECIPES or rounded == sorted(rounded)
        others = {recipe for gemm, recipe in recipes.items() if gemm != "wgrad"}
        return recipes.get("wgrad") == NONE and len(others) == 1 and others <= {*self.without_wgrad}

    @property
    def gemm_rule(self) -> str:
        """What `allows` asks for, in words."""
        if self.switches_gemms:
            return "te can leave only fprop, or fprop and dgrad, out of a block recipe"
        return f"{self.name} gives a layer one recipe"

    def check_recipes(self, recipes: list[str]) -> None:
        used = [recipe for recipe in dict.fromkeys(recipes) if recipe != NONE]
        for recipe in used:
            if recipe not in self.recipes:
                raise InputError(
                    f"{self.name} has no recipe that rounds as {recipe} does. It has "
                    f"{', '.join(self.recipes)} and none: capture and plan with those."
                )
        if self.switches_gemms and len(used) > 1:
            raise InputError(
                f"TransformerEngine's debug file only turns quantization off, so it cannot mix "
                f"{' and '.join(used)}. Plan with one of them and none, or for megatron."
            )

    def check_gemms(self, recipes: Sequence[str], gemms: Collection[str]) -> None:
        """Refuse to plan only some GEMMs, if the tool cannot leave the others alone."""
        if not self.switches_gemms and set(gemms) != set(GEMMS):
            raise InputError(f"{self.gemm_rule} for all GEMMs. Leave out gemms.")
        for name in recipes:
            if not self.allows({gemm: name if gemm in gemms else NONE for gemm in GEMMS}):
                raise InputError(f"{self.gemm_rule}, such as {name}. Leave out gemms.")


# In TransformerEngine 2.18's debug mode, backward raises for these if wgrad is off beside a GEMM
# that is on, or dgrad is off beside fprop: it asks for a columnwise copy that was never made.
_BLOCK_RECIPES = {"te_block", "mxfp8", "te_mxfp8", "te_nvfp4"}
_MULTIPLES = {"mxfp8": 32, "te_mxfp8": 32}
_TARGETS = (
    Target(
        "megatron",
        {
            "fp8": "tensorwise",
            "te_current": "tensorwise",
            "te_block": "blockwise",
            "mxfp8": "mxfp8",
            "te_mxfp8": "mxfp8",
            "te_nvfp4": "nvfp4",
        },
    ),
    Target(
        "te",
        {
            "fp8": "recipe.Float8CurrentScaling(fp8_format=recipe.Format.E4M3)",
            "te_current": "recipe.Float8CurrentScaling()",
            "te_delayed": "recipe.DelayedScaling()",
            "te_block": "recipe.Float8BlockScaling()",
            "mxfp8": "recipe.MXFP8BlockScaling()",
            "te_mxfp8": "recipe.MXFP8BlockScaling()",
            "te_nvfp4": "recipe.NVFP4BlockScaling()",
        },
        switches_gemms=True,
    ),
    Target(
        "torchao",
        {
            "te_current": "tensorwise",
            "fp8_rowwise": "rowwise",
            "mxfp8": "mxfp8_rceil",
            "te_nvfp4": "nvfp4",
        },
        without_wgrad=("mxfp8",),
    ),
)
TARGETS = {target.name: target for target in _TARGETS}


def target_named(name: str) -> Target:
    key = {"transformerengine": "te"}.get(plain := re.sub(r"[\s_-]", "", str(name).lower()), plain)
    if key not in TARGETS:
        raise InputError(
            f"Unknown target {str(name)[:80]!r}.{did_you_mean(key, TARGETS)} "
            f"The targets: {', '.join(TARGETS)}."
        )
    return TARGETS[key]


def is_megatron_module(module: str) -> bool:
    return module.startswith("decoder.layers.") and ".linear_" in module


def as_grouped_expert(module: str) -> str:
    """The name of one of Megatron's experts' layers as it is if they are grouped.

    A block's experts share a recipe, as each rank numbers its own from 0.
    """
    return re.sub(r"\.local_experts\.\d+\.", ".", module)
