"""Which products have been seen, and which parts of the plan have had no effect."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from numscope.capture.layers import Layers
from numscope.config.plan import Product
from numscope.simulation.calls import Call
from numscope.simulation.checks import some_of
from numscope.simulation.choices import Choices, has_weight, is_embedding

log = logging.getLogger("numscope")


@dataclass(frozen=True)
class Rounded:
    """What the latest call of a product was given: recipes or presets by name, or "none"."""

    module: str
    product: str
    fprop: str = "none"
    dgrad: str = "none"
    wgrad: str = "none"
    weight: str = "none"


class Coverage:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._latest: dict[tuple[str, Product], Call] = {}
        self._warned: set[Hashable] = set()

    def note(self, call: Call) -> None:
        self._latest[call.site.module, call.site.product] = call

    def has_seen(self, module: str) -> bool:
        return (module, Product.LINEAR) in self._latest

    def listing(self) -> list[Rounded]:
        return [
            Rounded(
                module,
                product.value,
                **{own.gemm.value: own.name for own in call.scheme.gemms},
                weight=call.stored.recipe.name if call.stored and call.stored.recipe else "none",
            )
            for (module, product), call in self._latest.items()
        ]

    def warn(self, once: Hashable, message: str) -> None:
        if once not in self._warned:
            self._warned.add(once)
            log.warning("numscope: %s", message)

    def review(self, layers: Layers) -> None:
        """Once the model has run: say what the plan asks for and did not get."""
        if "reviewed" in self._warned:
            return
        self._warned.add("reviewed")
        choices = self._choices
        missed = [
            layer.name
            for layer in layers
            if has_weight(layer) and not self.has_seen(layer.name) and layer.place.expert is None
            if (choices.weight_rule(layer) if is_embedding(layer) else choices.touches(layer))
        ]
        if missed:
            self.warn(
                "missed",
                f"no product with the weights of {some_of(missed)} has been seen, so they are NOT "
                "SIMULATED so far. If they are multiplied, it is by a kernel that torch does not "
                "see, or outside any call of a module. Exclude them to silence this.",
            )
        attending = [module for module, product in self._latest if product is not Product.LINEAR]
        if choices.has_attention and not attending:
            self.warn("no attention", "no attention has been seen, so NONE IS SIMULATED so far.")
        self._review_patterns(layers, attending)

    def _review_patterns(self, layers: Layers, attending: list[str]) -> None:
        choices, plan = self._choices, self._choices.plan
        sites = [(layer.name, Product.LINEAR) for layer in layers if layer.has_matrix]
        sites += [(name, product) for name in attending for product in (Product.QK, Product.PV)]
        winners = {rule.pattern for site in sites for rule in choices.rules(*site)}
        names = [layer.name for layer in layers]
        # A pattern that matches no name at all belongs to another pipeline stage.
        idle = [
            pattern
            for pattern in dict.fromkeys(rule.pattern for rule in plan.layers)
            if pattern not in winners and any(fnmatchcase(name, pattern) for name in names)
        ]
        targets = [*attending, *(x.name for x in layers if not x.children or has_weight(x))]
        idle += [
            pattern
            for pattern in plan.exclude
            if any(fnmatchcase(name, pattern) for name in names)
            and not any(fnmatchcase(name, pattern) for name in targets)
        ]
        if idle:
            self.warn(
                "idle",
                f"the patterns {some_of(map(repr, idle))} HAVE NO EFFECT: what they match has no "
                "product of its own, or exclude or an earlier pattern wins.",
            )
