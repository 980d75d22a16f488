"""Schemes: the recipe of each operand of each of a layer's three GEMMs.

A plain recipe, a preset and a plan's rule all build one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from numscope.errors import InputError
from numscope.formats.recipes import Recipe
from numscope.formats.roles import Gemm


@dataclass(frozen=True)
class GemmScheme:
    """How one GEMM rounds its two operands."""

    # The recipe or preset that it comes from.
    name: str
    gemm: Gemm
    left: Recipe
    right: Recipe
    # Attention has an activation where a linear layer has its weight.
    right_in_attention: Recipe

    def __post_init__(self) -> None:
        if len({recipe.hadamard for recipe in self.recipes}) > 1:
            raise InputError(
                f"{self.name} rotates only one operand of {self.gemm}. A Hadamard transform "
                "cancels only if both have it."
            )

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return self.left, self.right, self.right_in_attention

    def operands(self, has_weight: bool = True) -> tuple[Recipe, Recipe]:
        """The recipes of the left and the right operand."""
        return self.left, self.right if has_weight else self.right_in_attention

    def recipe_for(self, operand: str) -> Recipe:
        """The recipe of whatever is rounded like "input", "weight" or "grad_output"."""
        by_role = dict(zip(self.gemm.operands, self.operands(), strict=True))
        return by_role.get(operand, self.right_in_attention)


@dataclass(frozen=True)
class Scheme:
    """How a layer's GEMMs are rounded. One that is not in `gemms` is left alone."""

    name: str
    gemms: tuple[GemmScheme, ...]
    # Set if the scheme is one plain recipe for everything.
    recipe: Recipe | None = None

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> "Scheme":
        gemms = (GemmScheme(recipe.name, gemm, recipe, recipe, recipe) for gemm in Gemm)
        return cls(recipe.name, tuple(gemms), recipe)

    @classmethod
    def from_operands(cls, name: str, choose: Callable[[Gemm, str], Recipe]) -> "Scheme":
        """`choose` gives the recipe of "input", "weight" or "grad_output" in a GEMM."""
        gemms = (
            GemmScheme(name, gemm, *(choose(gemm, role) for role in (*gemm.operands, "input")))
            for gemm in Gemm
        )
        return cls(name, tuple(gemms))

    @classmethod
    def from_gemms(cls, sources: Mapping[Gemm, "Scheme | None"]) -> "Scheme":
        """Take each GEMM from another scheme, as a plan's rule does."""
        gemms = tuple(source.of(gemm) for gemm in Gemm if (source := sources.get(gemm)))
        if len(gemms) == len(Gemm) and len(distinct := {sources[gemm] for gemm in Gemm}) == 1:
            return distinct.pop()  # type: ignore[return-value]
        return cls(", ".join(f"{own.gemm} {own.name}" for own in gemms) or "none", gemms)

    def __hash__(self) -> int:
        # Schemes key caches on every tensor, and a name says nearly all about one.
        return hash(self.name)

    def __bool__(self) -> bool:
        return bool(self.gemms)

    def get(self, gemm: Gemm) -> GemmScheme | None:
        return next((own for own in self.gemms if own.gemm == gemm), None)

    def of(self, gemm: Gemm) -> GemmScheme:
        """Look up a GEMM that the scheme is known to round, as recipes and presets do all three."""
        return {own.gemm: own for own in self.gemms}[gemm]

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """Every recipe that it applies, once each."""
        return tuple(dict.fromkeys(recipe for own in self.gemms for recipe in own.recipes))

    def varied(self, name: str, change: Callable[[Recipe], Recipe]) -> "Scheme":
        """The same scheme with each recipe changed. A plain recipe keeps a recipe's name."""
        if self.recipe:
            return Scheme.from_recipe(change(self.recipe))
        gemms = (GemmScheme(name, own.gemm, *map(change, own.recipes)) for own in self.gemms)
        return replace(self, name=name, gemms=tuple(gemms))


NO_ROUNDING = Scheme("none", ())
