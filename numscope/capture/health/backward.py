"""Hooks that take the extremes of a watched module's gradients."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from numscope.capture import torch_private
from numscope.capture.faults import Faults
from numscope.capture.health.figures import BACKWARD, INHERITED, STRICT, FigureLog, Places
from numscope.capture.health.plans import Plan
from numscope.capture.layers import Layer, Layers
from numscope.capture.taps import gradients
from numscope.capture.visits import MicroBatch


class Backward:
    def __init__(self, places: Places, faults: Faults) -> None:
        self._places, self._faults = places, faults
        self.log, self.open = FigureLog(), True
        self.layers: Layers | None = None
        # The micro-batch that is going backward, to which what a checkpoint recomputes belongs.
        self.batch: MicroBatch | None = None
        self._last_gradient: tuple[Any, ...] = (lambda: None,)

    def hook_output(
        self, node: Any, slot: int, place: int, batch: MicroBatch, leaves: Callable[[], bool]
    ) -> None:
        """`leaves` tells whether the tensor has turned out to be a result of the model."""

        def hook(given: Sequence[torch.Tensor | None]) -> None:
            self._take(given[slot], place, batch, INHERITED if leaves() else 0)

        node.register_prehook(self._faults.guarded(hook))

    def hook_exits(
        self,
        plan: Plan,
        layer: Layer,
        batch: MicroBatch,
        results: list[torch.Tensor],
        since: int,
        edges: list[Any],
    ) -> None:
        """Gradients that leave the module's own nodes go to its inputs, or else to its weights."""
        for node, slots in gradients.exits(results, since).items():
            places = []
            for slot, edge in slots:
                if edge in edges:
                    places.append((slot, plan.grad_input))
                elif (place := self._gradient_place(plan, layer, edge[0])) is not None:
                    places.append((slot, place))
            if "CompiledFunction" in node.name():
                # They come all at once. Inside, the last layer's came first.
                places.sort(key=lambda pair: (pair[1] == plan.grad_input, -pair[0]))

            def hook(made: Sequence[torch.Tensor | None], _: Any, places: Any = places) -> None:
                for slot, place in places:
                    self._take(made[slot], place, batch, 0)

            node.register_hook(self._faults.guarded(hook, layer.name))

    def _gradient_place(self, plan: Plan, layer: Layer, target: Any) -> int | None:
        parameter = getattr(target, "variable", None)
        if parameter is None or self.layers is None:
            return plan.grad_weight if plan.has_parameters else plan.grad_input
        if hasattr(parameter, "main_grad") and layer.adapter:
            # Megatron's fused layers may return uninitialized memory in the gradient's place.
            return None
        owners = self.layers.owners(parameter)
        owner, name = next(
            (o for o in owners if o[0] is layer), owners[0] if owners else (None, "")
        )
        if owner is None:
            return plan.grad_weight
        return self._places.number_of(owner.name, "grad_weight", name)

    def _take(
        self, gradient: torch.Tensor | None, place: int, batch: MicroBatch, marks: int
    ) -> None:
        batch.backward_ran, self.batch = True, batch
        if gradient is None or not self.open:
            return
        try:
            with torch_private.Isolated():
                base = torch_private.base_of(gradient)
                state = torch_private.version_of(gradient), gradient.numel() == base.numel()
                last = self._last_gradient
                if last[0]() is not base or last[1] != state or not state[1]:
                    self._last_gradient = weakref.ref(base), state
                    self.log.add(gradient, place, batch.number or 0, marks | STRICT | BACKWARD)
        except Exception as error:
            self._faults.failed(error, *self._places.all[place][:2])
