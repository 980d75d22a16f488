"""The schemes that a plan chooses from: which of their GEMMs are low, and which can rescue."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from numscope.analysis.cost.architecture import Operands
from numscope.analysis.cost.hardware import extra_passes
from numscope.analysis.precision.scores.gemms import GEMMS
from numscope.errors import InputError
from numscope.formats import Gemm, Recipe, Scheme
from numscope.formats.schemes import NO_ROUNDING, NONE


class Candidates:
    """The schemes that are `offered` for some kinds of GEMM, and any others that pins name.

    A GEMM is low if it is rounded, and multiplies in no more bits than any offered one does.
    """

    def __init__(
        self, offered: Sequence[Scheme], pinned: Iterable[Scheme] = (), kinds: Sequence[str] = GEMMS
    ) -> None:
        self.schemes = {scheme.name: scheme for scheme in (NO_ROUNDING, *offered, *pinned)}
        self.kinds, names = tuple(kinds), [scheme.name for scheme in offered]
        # With fprop alone the forward result is what counts, so a plan lowers the loss gap.
        self.aims_at_loss = self.kinds == ("fprop",)
        # By name and kind of GEMM, for those that are rounded.
        self._operands = {
            (name, kind): Operands.from_scheme(scheme, Gemm(kind))
            for name, scheme in self.schemes.items()
            for kind in kinds
            if scheme.get(Gemm(kind))
        }
        widths = [pair.bits for (name, _), pair in self._operands.items() if name in names]
        if not widths:
            raise InputError(f"None of the recipes rounds {' or '.join(kinds)}. Add one that does.")
        self.low_bits = min(widths)
        self.low = {key for key, pair in self._operands.items() if pair.bits <= self.low_bits}
        # The low recipe that takes the least work. It comes first, so that it wins a tie.
        self.plain = min(names, key=self._plainness)
        self.names = list(dict.fromkeys([self.plain, *names]))

    def low_kinds(self, name: str) -> tuple[str, ...]:
        return tuple(kind for kind in self.kinds if (name, kind) in self.low)

    def name_in(self, name: str, kind: str) -> str:
        """What a GEMM has under this scheme, which is `none` if the scheme leaves it alone."""
        return name if self.schemes[name].get(Gemm(kind)) else NONE

    def reuses_forward(self, name: str, kind: str) -> bool:
        return self.schemes[name].of(Gemm(kind)).reuses_forward

    def keeps_scores(self, recipes: Mapping[str, str]) -> bool:
        """Whether each `forward` among a layer's recipes has the fprop that it was scored under."""
        return all(
            self.name_in(name, "fprop") == recipes.get("fprop", NONE)
            for kind, name in recipes.items()
            if self.reuses_forward(name, kind)
        )

    def rescue(self, name: str, kind: str) -> str | None:
        """Say what a low GEMM does otherwise than under the plain recipe. None if nothing."""
        own, plain = (self.schemes[n].of(Gemm(kind)) for n in (name, self.plain))
        if (name, kind) not in self.low or replace(own, name=plain.name) == plain:
            return None
        changes = list(map(_change, plain.operands(), own.operands()))
        if own.reuses_forward != plain.reuses_forward:
            changes[1] = "forward" if own.reuses_forward else "a cast of its own"
        if changes[0] == changes[1]:
            return changes[0] or None
        by_role = zip(Gemm(kind).operands, changes, strict=True)
        return ", ".join(f"{change} for {role}" for role, change in by_role if change)

    def _plainness(self, name: str) -> tuple[float, ...]:
        pairs = [self._operands[name, kind] for kind in self.low_kinds(name)]
        recipes = [recipe for pair in pairs for recipe in (pair.left, pair.right)]
        bits = sum(recipe.bits_per_value for recipe in recipes)
        return -len(pairs), sum(map(extra_passes, recipes)), bits


def _change(before: Recipe | None, after: Recipe | None) -> str:
    old, new = ((recipe.name if recipe else NONE).split(":") for recipe in (before, after))
    if old[0] != new[0]:
        return ":".join(new)
    added = [option for option in new if option not in old]
    return " and ".join(added or [f"no {option}" for option in old if option not in new])
