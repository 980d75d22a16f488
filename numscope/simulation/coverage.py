"""Tracks which products have been seen, and which parts of the plan have had no effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from numscope.config.plan import Product
from numscope.display.text import list_some
from numscope.schema.globs import Globs
from numscope.simulation.calls import SimulatedCall
from numscope.simulation.choices import SchemeChoices, has_weight, is_embedding
from numscope.tracing import torch_private
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layer, Layers, is_matrix

TABLE_OPS = {Tensor.__getitem__, torch.add, Tensor.add, Tensor.add_}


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
    def __init__(self, choices: SchemeChoices, errors: ErrorLog) -> None:
        self._choices, self.warn, self._reviewed = choices, errors.notice, False
        self._latest: dict[tuple[str, Product], SimulatedCall] = {}
        self._tables: set[int] = set()

    def note(self, call: SimulatedCall) -> None:
        self._latest[call.key.module, call.key.product] = call

    def note_table(self, op: Any, args: Sequence[Any], result: Any) -> None:
        """Note a parameter whose rows one of `TABLE_OPS` looks up, or adds to activations."""
        if self._reviewed or not isinstance(result, Tensor):
            return
        if op is Tensor.__getitem__:
            tables = args[:1] if isinstance(args[1], Tensor) else ()
        else:
            tables = args if result.dim() > 2 else ()
        bases = (torch_private.view_base(x) for x in tables if isinstance(x, Tensor))
        self._tables.update(id(x) for x in bases if isinstance(x, nn.Parameter) and x.dim() == 2)

    def _has_only_tables(self, layer: Layer) -> bool:
        """Whether its matrices are such as class tokens and positions, which multiply nothing."""
        found = {
            id(x) in self._tables or len(x) == 1 or "bias" in name
            for name, x in layer.parameters.items()
            if is_matrix(x)
        }
        return found == {True} and not (
            layer.is_linear or layer.is_convolution or is_embedding(layer)
        )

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

    def review(self, layers: Layers) -> None:
        """Once the model has run, warn of what the plan asks for and did not get."""
        if self._reviewed:
            return
        choices, self._reviewed = self._choices, True
        missed = [
            layer.name
            for layer in layers
            if has_weight(layer) and not self.has_seen(layer.name) and layer.place.expert is None
            if (choices.weight_rule(layer) if is_embedding(layer) else choices.touches(layer))
            if not self._has_only_tables(layer)
        ]
        if missed:
            self.warn(
                "missed",
                f"no product with the weights of {list_some(missed)} has been seen, so they are "
                "NOT SIMULATED so far. If they are multiplied, it is by a kernel that torch does "
                "not see, or outside any call of a module. Exclude them to silence this.",
            )
        attending = [module for module, product in self._latest if product is not Product.LINEAR]
        if choices.has_attention and not attending:
            self.warn("no attention", "no attention has been seen, so NONE IS SIMULATED so far.")
        self._review_patterns(layers, attending)

    def _review_patterns(self, layers: Layers, attending: list[str]) -> None:
        choices, plan = self._choices, self._choices.plan
        keys = [(layer.name, Product.LINEAR) for layer in layers if layer.has_matrix]
        keys += [(name, product) for name in attending for product in (Product.QK, Product.PV)]
        winners = {rule.pattern for key in keys for rule in choices.rules(*key)}
        # A pattern that matches no name at all belongs to another pipeline stage.
        losers = layers.matching(r.pattern for r in plan.layers if r.pattern not in winners)
        idle = [pattern for pattern, matched in losers.items() if matched]
        targets = [*attending, *(x.name for x in layers if not x.children or has_weight(x))]
        needless = layers.matching(Globs(plan.exclude).unmatched(targets))
        idle += [pattern for pattern, matched in needless.items() if matched]
        if idle:
            self.warn(
                "idle",
                f"the patterns {list_some(map(repr, idle))} HAVE NO EFFECT: what they match has no "
                "product of its own, or exclude or an earlier pattern wins.",
            )
