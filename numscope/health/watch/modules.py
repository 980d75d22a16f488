"""Takes the extremes of what goes into and out of every module, forward and backward.

Each tensor is read once, under the first name that it has: a layer's output is not read again as
the next one's input. Weights that stay where they are get one kernel for all, as the step begins.
The next op may change an activation or a gradient in place, so it is read at once, unless it may
wait on a GPU.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from numscope.config.settings import Settings
from numscope.health.extremes import DTYPES, ExtremesLog, Mark, Places
from numscope.health.watch.backward import BackwardHooks
from numscope.health.watch.places import Entry, Exits, Seen, WatchedModule, weight_place
from numscope.health.watch.waiting import WaitingTensors
from numscope.health.watch.weights import WeightWatch
from numscope.kernels.extremes.readings import Queue, find_memory
from numscope.schema.globs import Globs
from numscope.tracing import torch_private
from numscope.tracing.autograd import find_producer, gradient_edge
from numscope.tracing.calls import MicroBatch
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layer, Layers

# Takes a module's output.
Leave = Callable[[Any], None]


class ModuleWatch:
    def __init__(self, settings: Settings, errors: ErrorLog) -> None:
        self._wanted = Globs(["*"] if isinstance(settings.watch, bool) else settings.watch)
        self._excluded = Globs(settings.exclude)
        self.places, self.log = Places(), ExtremesLog()
        self._modules_watched: dict[str, WatchedModule | None] = {}
        self._layers: Layers | None = None
        self._seen: dict[int, Seen] = {}
        self._weights = WeightWatch()
        self.waiting = WaitingTensors(self.places, errors)
        self.backward = BackwardHooks(self.places, self.waiting, errors)

    def begin_step(self, layers: Layers) -> None:
        if layers is not self._layers:
            self._layers, self._modules_watched = layers, {}
        self.log = self.backward.log = ExtremesLog()
        self.backward.layers = layers
        self._weights.begin_step(self.log)
        self.waiting.begin_step(self.log)

    def begin_pass(self, batch: MicroBatch) -> None:
        self.backward.batch = batch
        self._seen.clear()
        with torch_private.Isolated():
            self.log.readings.send_if_many()
            self._weights.read_ahead()

    def enter(
        self, layer: Layer, batch: MicroBatch, arguments: Sequence[Any], is_entry: bool
    ) -> Leave | None:
        """Read a module's inputs and weights. `is_entry` marks where the pass enters the model."""
        watched = self._watched_module(layer)
        if watched is None:
            return None
        takes = watched.is_leaf or watched.has_parameters
        inputs = [a for a in arguments if _is_float(a)] if takes or is_entry else []
        edges = [gradient_edge(x) for x in inputs] if watched.is_leaf else None
        if inputs or watched.has_parameters:
            with torch_private.hidden_from_modes():
                for index, x in enumerate(inputs):
                    strict = Mark.STRICT if watched.has_parameters and not index else 0
                    self._input(x, watched.input, batch, strict, is_entry, watched.is_leaf)
                for owner, name, place in watched.weights:
                    self._weights.take(owner, name, owner.parameters.get(name), place, batch)
        since = torch_private.next_sequence_number()

        def leave(output: Any) -> None:
            results = _results_in(output, every=is_entry)
            exits: Exits = {}
            product = None
            if edges is not None and results:
                exits = watched.find_product(results[0], edges)
                product = next(iter(exits), None)
                exits = exits or self.backward.find_exits(watched, layer, results, since, edges)
            self._leave(watched, batch, results, since, is_entry, exits, product)

        return leave

    def enter_graph(
        self, layer: Layer, batch: MicroBatch, arguments: Sequence[Any], is_entry: bool
    ) -> Leave | None:
        """Watch a compiled graph as one module, `layer`, since it hides those inside."""
        watched, layers = self._watched_module(layer), self._layers
        # torch's CUDA graphs are recorded anew if other tensors are alive than before.
        self.waiting.is_allowed = False
        self.waiting.read()
        if watched is None or layers is None:
            return None
        inputs = [a for a in arguments if _is_float(a) and not layers.owners(a)]
        edges = [gradient_edge(x) for x in inputs]
        with torch_private.Isolated():
            for x in inputs:
                self._input(x, watched.input, batch, 0, is_entry, is_leaf=False)
            for argument in arguments:
                for owner, name in layers.owners(argument)[:1]:
                    if self._watched_module(owner):
                        place = weight_place(owner, name, self.places)
                        self._weights.take(owner, name, argument, place, batch)
        since = torch_private.next_sequence_number()

        def leave(outputs: Any) -> None:
            results = _results_in(outputs, every=True)
            exits = self.backward.find_exits(watched, layer, results, since, edges)
            self._leave(watched, batch, results, since, is_entry, exits)

        return leave

    def _watched_module(self, layer: Layer) -> WatchedModule | None:
        if layer.name not in self._modules_watched:
            wanted = self._wanted.matches(layer.name) and not self._excluded.matches(layer.name)
            self._modules_watched[layer.name] = (
                WatchedModule(layer, self.places) if wanted else None
            )
        return self._modules_watched[layer.name]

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
            origin = Mark.INHERITED | (0 if is_leaf else Mark.UNUSED) if is_entry else 0
            seen = self._forward(x, place, batch, strict | origin, self._index_of_base(x))
            seen.arrived = is_entry and not is_leaf
        elif seen.entry is not None and (strict or seen.arrived):
            # What came into the model is named after the first layer that takes it.
            self.log.amend(seen.entry, strict, place if seen.arrived and is_leaf else None)
            seen.arrived &= not is_leaf

    def _leave(
        self,
        watched: WatchedModule,
        batch: MicroBatch,
        results: list[torch.Tensor],
        since: int,
        is_entry: bool,
        exits: Exits,
        product: Any = None,
    ) -> None:
        # A model's other results, such as logits beside a loss, get their gradients from inside.
        losses = [y for y in results if not y.dim()] if is_entry else []
        entries: list[Entry] = []
        queue: Queue = {}
        with torch_private.hidden_from_modes():
            for y in results:
                seen = self._known(y)
                if seen is None:
                    producer = (product, 0) if product else find_producer(y, since)
                    marks = watched.strict_output if y.dim() else Mark.STRICT
                    seen = self._forward(y, watched.output, batch, marks, None, queue)
                    if producer:
                        entries.append((producer[0], producer[1], watched.grad_output, seen))
                if is_entry and seen.entry is not None:
                    self.log.amend(seen.entry, Mark.RESULT, None)
                seen.leaves |= is_entry and not (losses and y.dim())
        try:
            self.backward.hook(batch, entries, exits)
        finally:
            self.log.found.read(queue)

    def _known(self, x: torch.Tensor) -> Seen | None:
        seen = self._seen.get(id(x))
        if seen and seen.tensor() is x and seen.version == torch_private.tensor_version(x):
            return seen
        return None

    def _forward(
        self,
        x: torch.Tensor,
        place: int,
        batch: MicroBatch,
        marks: int,
        index: int | None,
        queue: Queue | None = None,
    ) -> Seen:
        # What a checkpoint recomputes was read the first time.
        entry = None
        if not torch_private.in_backward():
            if index is None and not x.is_cpu:
                index = self.waiting.add(x, place)
            entry = self.log.add(x, place, batch.number or 0, marks, index, queue)
        seen = self._seen[id(x)] = Seen(weakref.ref(x), torch_private.tensor_version(x), entry)
        return seen

    def _index_of_base(self, x: torch.Tensor) -> int | None:
        """Find the extremes of a view that only reshapes a tensor that has been read."""
        base = torch_private.view_base(x)
        seen = None if base is x else self._known(base)
        if seen is None or seen.entry is None or not (memory := find_memory(x)):
            return None
        return self.log.index(seen.entry) if memory == find_memory(base) else None


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in DTYPES


def _results_in(output: Any, every: bool) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output] if output.dtype in DTYPES else []
    items = output.values() if isinstance(output, Mapping) else output
    found = list(filter(_is_float, items)) if isinstance(output, Mapping | tuple | list) else []
    # A loss is computed last, wherever it stands.
    return sorted(found, key=lambda y: not y.dim()) if every else found[:1]
