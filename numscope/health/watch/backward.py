"""Hooks the nodes at which a watched module's gradients come and go."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from numscope.health.extremes import ExtremesLog, Mark, Places
from numscope.health.watch.places import Entry, Exits, Slot, WatchedModule
from numscope.health.watch.waiting import WaitingTensors
from numscope.kernels.extremes.readings import Queue
from numscope.tracing import torch_private
from numscope.tracing.autograd import find_exits
from numscope.tracing.calls import MicroBatch
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layer, Layers
from numscope.tracing.parameters import has_gradient_buffer


class BackwardHooks:
    """Takes the extremes of the watched modules' gradients."""

    def __init__(self, places: Places, waiting: WaitingTensors, errors: ErrorLog) -> None:
        self._places, self._waiting, self._errors = places, waiting, errors
        self.log, self.open = ExtremesLog(), True
        self.layers: Layers | None = None
        # The micro-batch that is going backward, to which what a checkpoint recomputes belongs.
        self.batch: MicroBatch | None = None
        self._last_gradient: tuple[Any, ...] = (lambda: None,)

    def hook(self, batch: MicroBatch, entries: list[Entry], exits: Exits) -> None:
        """Hook the gradients that come into a module's nodes, and those that leave them."""
        for node, slot, place, seen in entries:
            # Making a hook costs more than most reads, so one node gets one where it can.
            if node in exits and not seen.leaves and _is_torchs_own(node):
                exits[node].insert(0, (slot, place, seen))
            else:
                node.register_prehook(self._reader(batch, [(slot, place, seen)]))
        for node, slots in exits.items():
            node.register_hook(self._reader(batch, slots))

    def find_exits(
        self,
        watched: WatchedModule,
        layer: Layer,
        results: list[torch.Tensor],
        since: int,
        edges: list[Any],
    ) -> Exits:
        """Find the gradients that leave the module's nodes, for its inputs or else its weights."""
        found: Exits = {}
        for node, slots in find_exits(results, since).items():
            places = found[node] = []
            for slot, edge in slots:
                if edge in edges:
                    places.append((slot, watched.grad_input, None))
                elif (place := self._gradient_place(watched, layer, edge[0])) is not None:
                    places.append((slot, place, None))
            if len(places) > 1 and "CompiledFunction" in node.name():
                # They come all at once. Inside, the last layer's came first.
                places.sort(key=lambda each: (each[1] == watched.grad_input, -each[0]))
        return found

    def _gradient_place(self, watched: WatchedModule, layer: Layer, target: Any) -> int | None:
        parameter = getattr(target, "variable", None)
        if parameter is None or self.layers is None:
            return watched.grad_weight if watched.has_parameters else watched.grad_input
        if has_gradient_buffer(parameter) and layer.adapter:
            # Megatron's fused layers may return uninitialized memory in the gradient's place.
            return None
        owners = self.layers.owners(parameter)
        owner, name = next(
            (o for o in owners if o[0] is layer), owners[0] if owners else (None, "")
        )
        if owner is None:
            return watched.grad_weight
        return self._places.index(owner.name, "grad_weight", name)

    def _reader(self, batch: MicroBatch, slots: list[Slot]) -> Callable[..., None]:
        return self._errors.guarded(functools.partial(self._take, batch, slots))

    def _take(self, batch: MicroBatch, slots: list[Slot], *gradients: Any) -> None:
        """A pre-hook gets what its node is given. A hook gets what the node made, and then that."""
        batch.backward_ran, self.batch = True, batch
        log = self.log
        queue: Queue = {}
        with torch_private.hidden_from_modes():
            for slot, place, output in slots if self.open else ():
                gradient, where = gradients[-1 if output else 0][slot], self._places.all[place]
                marks = Mark.STRICT | Mark.BACKWARD
                marks |= Mark.INHERITED if output and output.leaves else 0
                try:
                    if gradient is not None and (where.name or self._is_new(gradient)):
                        index = None if gradient.is_cpu else self._waiting.add(gradient, place)
                        log.add(gradient, place, batch.number or 0, marks, index, queue)
                except Exception as error:
                    self._errors.failed(error, where.module, where.role)
        # Last, as reading empties the caches, which slows any Python that follows.
        log.found.read(queue)

    def _is_new(self, gradient: torch.Tensor) -> bool:
        """Return False for the activation's gradient that was read last, in whatever shape."""
        base, last = torch_private.view_base(gradient), self._last_gradient
        is_whole = base is gradient or gradient.numel() == base.numel()
        state = torch_private.tensor_version(gradient), is_whole
        self._last_gradient = weakref.ref(base), state
        return last[0]() is not base or last[1] != state or not is_whole


def _is_torchs_own(node: Any) -> bool:
    """Such nodes, as `MulBackward0`, do not write into the gradients that they are given."""
    return type(node).__name__[:-1].endswith("Backward")
