"""The `:key=value` options of recipes. Parsing and the reference docs both come from here."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numscope.errors import InputError, did_you_mean
from numscope.formats.elements import FLOAT_FORMATS
from numscope.formats.recipes import HADAMARD_SIZES, Recipe, Scaling

MAX_BLOCK = 2**20
MAX_SQUARE = 128


@dataclass(frozen=True)
class RecipeKey:
    key: str
    meaning: str
    scalings: tuple[Scaling, ...]
    words: Mapping[str, Any] = field(default_factory=dict)
    numbers: range = range(0)
    renames: str | None = None

    @property
    def attribute(self) -> str:
        return self.renames or self.key

    @property
    def allowed(self) -> str:
        span = [f"{self.numbers[0]} to {self.numbers[-1]}"] if self.numbers else []
        return ", ".join([*span, *self.words])

    def read(self, text: str) -> Any:
        if text in self.words:
            return self.words[text]
        with contextlib.suppress(ValueError):
            if int(text) in self.numbers:
                return int(text)
        raise InputError(
            f"Option {self.key} cannot be {text!r}.{did_you_mean(text, self.words)} "
            f"It takes: {self.allowed}."
        )

    def spell(self, value: Any) -> str:
        return next((word for word, known in self.words.items() if known == value), str(value))


def _words(*words: str) -> dict[str, str]:
    return {word: word for word in words}


_NONE, _AMAX, _DELAYED, _MX, _NVFP4, _INTEGER = Scaling
_FLOATS = (_NONE, _AMAX, _DELAYED, _MX, _NVFP4)
_SWITCH = {"true": True, "false": False}
_SIZES = range(1, MAX_BLOCK + 1)
_WHOLE = _words("row", "tensor")
_ROTATIONS = {"true": HADAMARD_SIZES[0], "false": 0, **{str(n): n for n in HADAMARD_SIZES}}
_RULES = {**_words("floor", "ceil", "even", "rceil", "max_minus_1"), "max": "floor"}

OPTIONS = (
    RecipeKey("algo", "Take the history's largest amax, or its newest", (_DELAYED,),
           _words("max", "most_recent")),
    RecipeKey("block", "Values that share a scale", (_AMAX, _MX), _WHOLE, _SIZES),
    RecipeKey("block", "Values that share a scale", (_NVFP4,), numbers=_SIZES),
    RecipeKey("clip", "With `false`, leave the headroom that keeps stochastic rounding unbiased",
           (_MX, _NVFP4), _SWITCH),
    RecipeKey("compute", "Round every step to float32, or to the tensor's dtype as DeepSpeed does",
           (_INTEGER,), _words("fp32", "dtype")),
    RecipeKey("e4m3_max", "The block scale that the tensor's maximum gets under a search",
           (_NVFP4,), {"256": 256, "448": 448}),
    RecipeKey("element", "The element format", (_AMAX, _DELAYED, _MX), FLOAT_FORMATS),
    RecipeKey("group", "Values that share a scale", (_INTEGER,), _WHOLE, _SIZES, renames="block"),
    RecipeKey("hadamard", "Rotate each run of so many values first; `true` is 16",
           (_MX, _NVFP4), _ROTATIONS),
    RecipeKey("history", "Maxima remembered", (_DELAYED,), numbers=range(1, 65537)),
    RecipeKey("margin", "Binades of headroom", (_DELAYED,), numbers=range(33)),
    RecipeKey("outer", "The values that share NVFP4's second scale", (_NVFP4,),
           _words("tensor", "row")),
    RecipeKey("pow2", "Round the scale down to a power of two", (_AMAX,), _SWITCH),
    RecipeKey("rounding", "To nearest with the format's own ties, with ties away from zero, or at "
           "random", _FLOATS, _words("nearest", "away", "stochastic")),
    RecipeKey("rule", "How a block's maximum gives its exponent", (_MX,), _RULES),
    RecipeKey("search", "Scale each block's maximum to 4 or to 6, whichever has the smaller error",
           (_NVFP4,), _words("none", "4over6")),
    RecipeKey("search_error", "The error that the search compares", (_NVFP4,),
           _words("squared", "absolute")),
    RecipeKey("seed", "Seed of stochastic rounding", _FLOATS, numbers=range(2**32)),
    RecipeKey("shift", "Multiply scaled values by 2^shift; below 0 leaves headroom",
           (_NONE, _AMAX, _MX), numbers=range(-48, 49)),
    RecipeKey("square", "Share a scale over block × block tiles", (_AMAX, _MX, _NVFP4), _SWITCH),
    RecipeKey("symmetric", "Scale by the largest magnitude, with no offset", (_INTEGER,), _SWITCH),
    RecipeKey("variant", "Whose arithmetic", (_AMAX,), _words("te", "torchao", "deepseek")),
    RecipeKey("variant", "Whose arithmetic", (_MX,), _words("ocp", "te")),
    RecipeKey("variant", "Whose arithmetic", (_NVFP4,), _words("te", "torchao")),
)  # fmt: skip


def with_options(base: Recipe, typed: Mapping[str, str]) -> Recipe:
    """`base` with the options applied, under its canonical name."""
    options = {option.key: option for option in OPTIONS if base.scaling in option.scalings}
    changes = {}
    for key, text in typed.items():
        if key not in options:
            raise InputError(
                f"{base.name} has no option {key!r}.{did_you_mean(key, options)} "
                f"Its options: {', '.join(options)}."
            )
        changes[options[key].attribute] = options[key].read(text)
    defaults = base
    if changes.get("variant", base.variant) != base.variant:
        # Power-of-two scales are the habit of the base recipe's library, not of the others.
        defaults = replace(base, pow2=False)
    if changes.get("search", base.search) != base.search:
        # The scale that maps a maximum to 4 is 1.5 times as large, and must still fit E4M3.
        defaults = replace(defaults, e4m3_max=448 if changes["search"] == "none" else 256)
    recipe = replace(defaults, **changes)
    _check_together(recipe)
    _check_nvfp4(recipe)
    _check_clip(recipe)
    spelt = [
        f"{key}={option.spell(getattr(recipe, option.attribute))}"
        for key, option in sorted(options.items())
        if getattr(recipe, option.attribute) != getattr(defaults, option.attribute)
    ]
    return replace(recipe, name=":".join([base.name, *spelt]))


def _check_together(recipe: Recipe) -> None:
    """Refuse settings that are valid alone but not together."""
    block = recipe.block
    if recipe.square and (isinstance(block, str) or block > MAX_SQUARE):
        raise InputError(f"Square tiles need a block of at most {MAX_SQUARE}, not {block}.")
    if recipe.hadamard and (isinstance(block, str) or block % 16 or block > 1024):
        raise InputError(
            f"hadamard needs a block that is a multiple of 16 up to 1024, not {block}."
        )
    if recipe.seed and recipe.rounding != "stochastic":
        raise InputError("seed has no effect without rounding=stochastic. Add it, or drop seed.")
    if recipe.scaling is Scaling.MX and recipe.variant == "te" and recipe.rule != "rceil":
        raise InputError("variant=te has only the rceil rule. Drop the variant or the rule.")
    if recipe.scaling is not Scaling.NONE and not -15 <= recipe.element.max_exponent <= 64:
        raise InputError(
            f"{recipe.element.name} reaches 2^{recipe.element.max_exponent}, so float32 cannot "
            "hold its scales. Scale a format whose maximum is between 2^-15 and 2^64."
        )


def _check_nvfp4(recipe: Recipe) -> None:
    """Refuse a search or a row scale where it has no definition."""
    searches, by_row = recipe.search != "none", recipe.outer == "row"
    if not searches and (recipe.search_error != "squared" or recipe.e4m3_max != 448):
        key = "e4m3_max" if recipe.search_error == "squared" else "search_error"
        raise InputError(f"{key} has no effect without search=4over6. Add it, or drop {key}.")
    if (searches or by_row) and (recipe.block != 16 or recipe.variant != "te"):
        part = "search=4over6" if searches else "outer=row"
        raise InputError(
            f"{part} follows TransformerEngine, which defines it for its own arithmetic and "
            f"blocks of 16. Drop {'variant' if recipe.block == 16 else 'block'}."
        )
    if searches and recipe.rounding != "nearest":
        raise InputError(
            "search=4over6 compares the errors of rounding to nearest even, so it cannot go with "
            f"rounding={recipe.rounding}. Drop one of them."
        )
    if by_row and recipe.square:
        raise InputError(
            "outer=row cannot go with square=true: a tile's 16 rows share one scale, so they "
            "cannot each have their own. Drop one of them."
        )


def _check_clip(recipe: Recipe) -> None:
    """Refuse `clip=false` where it would change nothing, or could not keep its promise."""
    if recipe.clip:
        return
    if recipe.rounding != "stochastic":
        raise InputError(
            "clip=false makes stochastic rounding unbiased. Add rounding=stochastic, or drop clip."
        )
    if recipe.variant == "torchao":
        raise InputError("variant=torchao has no headroom for clip=false. Drop the variant.")
    if recipe.shift:
        raise InputError("clip=false sets the headroom itself. Drop shift, or drop clip.")
    if recipe.scaling is Scaling.MX and recipe.rule != "floor":
        why = "has no pre-scale" if recipe.rule == "even" else "already cannot clip"
        raise InputError(
            f"rule={recipe.rule} {why}. Drop clip, or use rule=floor:clip=false, which shrinks "
            "the values to fit OCP's scale."
        )
