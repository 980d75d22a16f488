"""Takes the extremes of what goes into and out of every module, forward and backward.

Each tensor is read once, under the first name that it has: a layer's output is not read again as
the next one's input.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from numscope.capture import torch_private
from numscope.capture.faults import Faults
from numscope.capture.health.backward import Backward
from numscope.capture.health.figures import (
    DTYPES,
    INHERITED,
    RESULT,
    STRICT,
    UNTAKEN,
    FigureLog,
    Places,
)
from numscope.capture.health.plans import Plan, weight_place
from numscope.capture.layers import Layer, Layers, matches
from numscope.capture.taps import gradients
from numscope.capture.visits import MicroBatch
from numscope.config.settings import Settings

Leave = Callable[[Any], None]


@dataclass(slots=True)
class _Seen:
    tensor: weakref.ref[torch.Tensor]
    version: int
    figure: int | None
    # Whether it came into the model, and no module has taken it yet; whether it leaves the model.
    arrived: bool = False
    leaves: bool = False

    def is_result(self) -> bool:
        return self.leaves


class Watch:
    def __init__(self, settings: Settings, faults: Faults) -> None:
        self._settings = settings
        self.places, self.log = Places(), FigureLog()
        self._plans: dict[str, Plan | None] = {}
        self._layers: Layers | None = None
        self._seen: dict[int, _Seen] = {}
        self._weights_seen: set[int] = set()
        self.backward = Backward(self.places, faults)

    def begin_step(self, layers: Layers) -> None:
        if layers is not self._layers:
            self._layers, self._plans = layers, {}
        self.log = self.backward.log = FigureLog()
        self.backward.layers = layers
        self._weights_seen.clear()

    def begin_pass(self, batch: MicroBatch) -> None:
        self.backward.batch = batch
        self._seen.clear()
        with torch_private.Isolated():
            self.log.readings.send_if_many()

    def enter(
        self, layer: Layer, batch: MicroBatch, arguments: Sequence[Any], is_entry: bool
    ) -> Leave | None:
        """`is_entry`: the pass enters the model here. The result takes the module's output."""
        plan = self._plan_for(layer)
        if plan is None:
            return None
        takes = plan.is_leaf or plan.has_parameters
        inputs = [a for a in arguments if _is_float(a)] if takes or is_entry else []
        edges = [gradients.edge_of(x) for x in inputs] if plan.is_leaf else None
        if inputs or plan.has_parameters:
            with torch_private.Isolated():
                for index, x in enumerate(inputs):
                    strict = STRICT if plan.has_parameters and not index else 0
                    self._input(x, plan.input, batch, strict, is_entry, plan.is_leaf)
                for owner, name, place in plan.weights:
                    self._weight(torch_private.own_parameters(owner).get(name), place, batch)
        since = torch_private.next_sequence_number()

        def leave(output: Any) -> None:
            results = _results_in(output, every=is_entry)
            self._leave(plan, batch, results, since, is_entry)
            if edges is not None and results:
                self.backward.hook_exits(plan, layer, batch, results, since, edges)

        return leave

    def enter_graph(
        self, layer: Layer, batch: MicroBatch, arguments: Sequence[Any], is_entry: bool
    ) -> Leave | None:
        """A compiled graph hides its modules, so it is watched as one. `layer` holds them all."""
        plan, layers = self._plan_for(layer), self._layers
        if plan is None or layers is None:
            return None
        inputs = [a for a in arguments if _is_float(a) and not layers.owners(a)]
        edges = [gradients.edge_of(x) for x in inputs]
        with torch_private.Isolated():
            for x in inputs:
                self._input(x, plan.input, batch, 0, is_entry, is_leaf=False)
            for argument in arguments:
                for owner, name in layers.owners(argument)[:1]:
                    if self._plan_for(owner):
                        self._weight(argument, weight_place(owner, name, self.places), batch)
        since = torch_private.next_sequence_number()

        def leave(outputs: Any) -> None:
            results = _results_in(outputs, every=True)
            self._leave(plan, batch, results, since, is_entry)
            self.backward.hook_exits(plan, layer, batch, results, since, edges)

        return leave

    def _plan_for(self, layer: Layer) -> Plan | None:
        if layer.name not in self._plans:
            patterns = self._settings.watch
            wanted = isinstance(patterns, bool) or matches(layer.name, patterns)
            wanted = wanted and not matches(layer.name, self._settings.exclude)
            self._plans[layer.name] = Plan(layer, self.places) if wanted else None
        return self._plans[layer.name]

    def _input(
        self,
        x: torch.Tensor,
        place: int,
        batch: MicroBatch,
        strict: int,
        is_entry: bool,
        is_leaf: bool,
    ) -> None:
        seen = self._known(x)
        if seen is None:
            origin = INHERITED | (0 if is_leaf else UNTAKEN) if is_entry else 0
            seen = self._forward(x, place, batch, strict | origin)
            seen.arrived = is_entry and not is_leaf
        elif seen.figure is not None and (strict or seen.arrived):
            # What came into the model is named after the first layer that takes it.
            self.log.amend(seen.figure, strict, place if seen.arrived and is_leaf else None)
            seen.arrived &= not is_leaf

    def _weight(self, parameter: Any, place: int, batch: MicroBatch) -> None:
        """Once a step, as its module begins."""
        if not (parameter is None or place in self._weights_seen or torch_private.in_backward()):
            self._weights_seen.add(place)
            # ZeRO-3 leaves the parameter empty, and keeps this rank's slice beside it.
            self.log.add(
                getattr(parameter, "ds_tensor", parameter), place, batch.number or 0, STRICT
            )

    def _leave(
        self,
        plan: Plan,
        batch: MicroBatch,
        results: list[torch.Tensor],
        since: int,
        is_entry: bool,
    ) -> None:
        # A model's other results, such as logits beside a loss, get their gradients from inside.
        losses = [y for y in results if not y.dim()] if is_entry else []
        with torch_private.Isolated():
            for y in results:
                seen = self._known(y)
                if seen is None:
                    marks = plan.strict_output if y.dim() else STRICT
                    seen = self._forward(y, plan.output, batch, marks)
                    if producer := gradients.producer_of(y, since):
                        self.backward.hook_output(
                            *producer, plan.grad_output, batch, seen.is_result
                        )
                if is_entry and seen.figure is not None:
                    self.log.amend(seen.figure, RESULT, None)
                seen.leaves |= is_entry and not (losses and y.dim())

    def _known(self, x: torch.Tensor) -> _Seen | None:
        seen = self._seen.get(id(x))
        if seen and seen.tensor() is x and seen.version == torch_private.version_of(x):
            return seen
        return None

    def _forward(self, x: torch.Tensor, place: int, batch: MicroBatch, marks: int) -> _Seen:
        # What a checkpoint recomputes was read the first time.
        figure = (
            None
            if torch_private.in_backward()
            else self.log.add(x, place, batch.number or 0, marks)
        )
        seen = self._seen[id(x)] = _Seen(weakref.ref(x), torch_private.version_of(x), figure)
        return seen


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in DTYPES


def _results_in(output: Any, every: bool) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output] if output.dtype in DTYPES else []
    items = output.values() if isinstance(output, Mapping) else output
    found = list(filter(_is_float, items)) if isinstance(output, Mapping | tuple | list) else []
    # A loss is computed last, wherever it stands.
    return sorted(found, key=lambda y: not y.dim()) if every else found[:1]
