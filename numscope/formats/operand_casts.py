"""Which measurements a tensor needs, given its role and the schemes asked for."""

import functools
from dataclasses import dataclass
from typing import Any

from numscope.formats.names import PRESETS
from numscope.formats.recipes import Recipe
from numscope.formats.roles import ROLES, Gemm, Role, RoleKind, role_named
from numscope.formats.schemes import Scheme


@dataclass(frozen=True)
class OperandCast:
    """One recipe applied to a tensor. `scheme` names the recipe or preset that was asked for.

    `axis` and `gemm` are None if every GEMM that reads the tensor rounds it to the same values.
    A GEMM that reuses fprop's value has fprop's `axis`.
    """

    scheme: str
    recipe: Recipe
    axis: int | None = None
    gemm: Gemm | None = None

    def __hash__(self) -> int:
        return hash((self.scheme, self.recipe.name, self.axis))


class HashedOnce(tuple[Any, ...]):
    """A tuple that keys caches on every tensor, and would else hash all its items each time."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process hashes text differently.
        return type(self), (tuple(self),)


@functools.lru_cache(maxsize=1024)
def casts_for_role(
    role: str, schemes: tuple[Scheme, ...], multiplied: bool = True
) -> tuple[OperandCast, ...]:
    """`multiplied` is false for a module that multiplies no matrices, such as a norm."""
    found = role_named(role)
    if found.kind is RoleKind.OPERAND and multiplied:
        return HashedOnce(cast for scheme in schemes for cast in _operand_casts(found, scheme))
    dtypes = [s.recipe for s in schemes if s.recipe and s.recipe.is_layer_dtype]
    return HashedOnce(OperandCast(recipe.name, recipe) for recipe in dtypes)


def unrounded_in(role: str, scheme: Scheme) -> list[Gemm | None]:
    """List the GEMMs that read this operand in high precision. [None] stands for all of them."""
    uses = _uses(role_named(role), scheme)
    high = [gemm for recipe, _, gemm in uses if recipe is None]
    return [None] if len(high) == len(uses) else high


def _operand_casts(role: Role, scheme: Scheme) -> list[OperandCast]:
    uses = _uses(role, scheme)
    first, *others = {recipe for recipe, _, _ in uses}
    if first and not others and not first.depends_on_axis:
        return [OperandCast(scheme.name, first)]
    casts = [OperandCast(scheme.name, recipe, axis, gemm) for recipe, axis, gemm in uses if recipe]
    return list(dict.fromkeys(casts))


def _uses(role: Role, scheme: Scheme) -> list[tuple[Recipe | None, int, Gemm | None]]:
    """Find the operand's recipe, and the axis of its blocks, in each GEMM that reads it."""
    # A tensor of no known GEMM is measured along both axes, as an input is.
    axes = role.axes or ROLES["input"].axes
    # Its two measurements are pooled, unless a user's scheme may make them unlike.
    like, is_named = role.rounded_like, role.axes or not (scheme.recipe or scheme.name in PRESETS)
    return [
        (own.recipe_for(like), axes[own.rounded_in(like)], own.gemm if is_named else None)
        for own in map(scheme.of, axes)
    ]
