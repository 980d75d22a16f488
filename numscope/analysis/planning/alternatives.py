"""The alternatives that each group of GEMMs has, given the pins, the faults and the target."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from numscope.analysis.planning.budgets import Budget
from numscope.analysis.planning.candidates import Candidates
from numscope.analysis.planning.solver import Alternative
from numscope.analysis.planning.targets import Target
from numscope.analysis.precision.grading.faults import Fault
from numscope.analysis.precision.scores.gemms import GemmKey, ScoredGemm
from numscope.errors import InputError
from numscope.formats import Gemm
from numscope.formats.schemes import NONE
from numscope.schema.globs import Globs


class NotScoredError(Exception):
    """Its arguments are a GEMM's key, and a recipe that the GEMM has no score for."""


class Constraints:
    """What limits a plan besides its budget."""

    def __init__(
        self,
        candidates: Candidates,
        pins: Mapping[str, str],
        faults: Sequence[Fault],
        tool: Target | None,
    ) -> None:
        self._candidates, self._pins, self._globs, self._tool = candidates, pins, Globs(pins), tool
        self._faults = {(fault.module, fault.recipe): fault.reason for fault in faults}
        schemes, kinds = candidates.schemes, candidates.kinds
        self._settings = {
            n: tool.setting_for(own, kinds) if tool else None for n, own in schemes.items()
        }
        if tool:
            tool.check_mix(self._settings.values())
        self._rounded = {n: {k for k in kinds if own.get(Gemm(k))} for n, own in schemes.items()}
        reusing = [n for n in schemes for kind in kinds if candidates.reuses_forward(n, kind)]
        self._ties_gemms = bool(reusing)
        for name in reusing:
            if "fprop" not in kinds and schemes[name].get(Gemm.FPROP):
                raise InputError(
                    f"{name} reuses what its own fprop rounded, and was scored so. Add fprop to "
                    "gemms, or leave the scheme out."
                )
        self._combinations = functools.cache(self._list_combinations)

    def group(self, gemms: list[ScoredGemm]) -> list[list[ScoredGemm]]:
        """Group the GEMMs that are chosen together, because of the target or of `forward`."""
        groups: dict[Hashable, list[ScoredGemm]] = defaultdict(list)
        for gemm in gemms:
            names = self._tool.module_names(gemm) if self._tool else []
            own = gemm.key[:2] if self._ties_gemms else gemm.key
            groups[frozenset(names) or own].append(gemm)
        return list(groups.values())

    def alternatives(
        self, group: list[ScoredGemm], names: list[str], budget: Budget, limits: dict[GemmKey, str]
    ) -> list[Alternative]:
        """List a group's alternatives, and add to `limits` why any of its GEMMs cannot be low."""
        if unscored := next((gemm for gemm in group if gemm.unscored), None):
            why = f"{unscored.key.module} stays as it is, as {unscored.unscored}"
            limits.update((gemm.key, why) for gemm in group)
            others = {gemm.key: NONE for gemm in group if not gemm.unscored}
            return [Alternative(others, sum(budget.cost(gemm, NONE) for gemm in group), 0.0)]
        usable, why_not_low = self._usable(group, names)
        if why_not_low:
            limits.update((gemm.key, why_not_low) for gemm in group)
        kinds, alternatives = tuple(dict.fromkeys(gemm.key.gemm for gemm in group)), []
        costs = [{name: budget.cost(gemm, name) for name in {NONE, *usable}} for gemm in group]
        harms = [g.loss_gaps if self._candidates.aims_at_loss else g.damage for g in group]
        for by_kind in self._combinations(kinds, usable):
            recipes = {gemm.key: by_kind[gemm.key.gemm] for gemm in group}
            cost = sum(own[name] for own, name in zip(costs, recipes.values(), strict=True))
            harm = sum(own[name] for own, name in zip(harms, recipes.values(), strict=True))
            alternatives.append(Alternative(recipes, cost, harm))
        return alternatives

    def _usable(self, group: list[ScoredGemm], names: list[str]) -> tuple[tuple[str, ...], str]:
        """Return the schemes that the group may have, and the reason if none of them is low."""
        found = (self._globs.first(gemm.key.module) for gemm in (group if self._pins else ()))
        pinned = {pattern: self._pins[pattern] for pattern in found if pattern is not None}
        if len(set(pinned.values())) > 1:
            raise InputError(f"The pins {' and '.join(pinned)} differ, but the target fuses them.")
        for pattern, name in pinned.items():
            # A pin overrules a fault, which the result then warns of.
            if obstacle := self._obstacle(group, name):
                raise InputError(f"{group[0].key.module} is pinned to {name}, but {obstacle}.")
            return (name,), f"pinned by {pattern}"
        barred = {
            name: why
            for name in names
            if (why := self._obstacle(group, name) or self._fault(group, name))
        }
        if not barred:
            return tuple(names), ""
        usable, low_kinds = [n for n in names if n not in barred], self._candidates.low_kinds
        # Else a layer that cannot have the high recipe would be forced into the low one.
        if not usable or not all(map(low_kinds, barred)):
            usable.append(NONE)
        why_not_low = "" if any(map(low_kinds, usable)) else next(iter(barred.values()))
        return tuple(dict.fromkeys(usable)), why_not_low

    def _obstacle(self, group: list[ScoredGemm], name: str) -> str | None:
        for gemm in group:
            if gemm.key.gemm not in self._rounded[name]:
                continue
            if name not in gemm.damage:
                raise NotScoredError(gemm.key, name)
            if math.isinf(gemm.damage[name]):
                return f"{name} gives NaN or inf here"
            if self._tool and (obstacle := self._tool.obstacle(gemm, self._settings[name])):
                return obstacle
        return None

    def _fault(self, group: list[ScoredGemm], name: str) -> str | None:
        for gemm in group if self._faults else ():
            if reason := self._faults.get((gemm.key.module, name)):
                return f"{name} has a fault here, in {reason}"
        return None

    def _list_combinations(
        self, kinds: tuple[str, ...], usable: tuple[str, ...]
    ) -> list[dict[str, str]]:
        """List the ways to give a recipe to each of these kinds of GEMM in one layer."""
        own, tool = self._candidates, self._tool
        each = [dict.fromkeys(own.name_in(name, kind) for name in usable) for kind in kinds]
        ways = [dict(zip(kinds, way, strict=True)) for way in itertools.product(*each)]
        ways = list(filter(own.keeps_scores, ways))
        if tool:
            asked = [setting for name in usable if (setting := self._settings[name])]
            left_alone = {Gemm(kind): None for kind in Gemm if kind not in own.kinds}
            ways = [
                way
                for way in ways
                if tool.allows(
                    {Gemm(k): own.schemes[n].get(Gemm(k)) for k, n in way.items()} | left_alone,
                    asked,
                )
            ]
        # Of ways that do equal damage, one scheme for the whole layer is the easiest to read.
        return sorted(ways, key=lambda way: len(set(way.values()))) or [dict.fromkeys(kinds, NONE)]
