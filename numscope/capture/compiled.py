"""Capture under torch.compile.

Compiled code runs untouched. On a captured step, the graph that Dynamo gave the back end is also
replayed op by op, on copies of its inputs, where the taps can see it: once in the forward pass, and
once more with gradients when the real ones reach it. Its records are marked `recomputed`.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx, nn

from numscope.capture import torch_private
from numscope.capture.frames import Frame, Stamp
from numscope.capture.layers import Layer
from numscope.capture.passes import Passes
from numscope.capture.patches import SharedPatch
from numscope.capture.replay import Replay, obstacle_in
from numscope.capture.taps.gradients import nodes_since
from numscope.capture.visits import MicroBatch, Visit
from numscope.capture.weight_uses import is_product_layer


def _wrap(module: fx.GraphModule, compile_graph: Callable[[], Any]) -> Callable[..., Any]:
    try:
        # The back end may rewrite the graph.
        graph, obstacle = copy.deepcopy(module.graph), obstacle_in(module)
    except Exception as error:
        graph, obstacle = module.graph, f"cannot be copied ({error!r:.200})"
    compiled = compile_graph()

    def run(*args: Any) -> Any:
        listening = [passes for passes in COMPILED_GRAPHS.members if passes.steps.needs_hooks]
        if not listening:
            return compiled(*args)
        calls = [_GraphCall(passes, module, graph, obstacle, args) for passes in listening]
        frames = [passes.running.frame for passes in listening]
        since = torch_private.next_sequence_number()
        try:
            # The taps must not take the back end's own kernels for the model's.
            for passes in listening:
                passes.running.frame = None
            outputs = compiled(*args)
        finally:
            for passes, frame in zip(listening, frames, strict=True):
                passes.running.frame = frame
        for call in calls:
            call.hook(outputs, since)
        return outputs

    return run


COMPILED_GRAPHS = SharedPatch[Passes](lambda: torch_private.wrapping_graphs(_wrap))


class _GraphCall:
    def __init__(
        self,
        passes: Passes,
        module: fx.GraphModule,
        graph: fx.Graph,
        obstacle: str | None,
        args: Sequence[Any],
    ) -> None:
        self._passes, self._faults = passes, passes.recorder.faults
        self._replay: Replay | None = None
        self._leave: Callable[[Any], None] | None = None
        self._visits: dict[Hashable, deque[Visit | None]] = defaultdict(deque)
        self.hook = self._faults.guarded(self._hook)
        self._faults.guarded(self._start)(module, graph, obstacle, args)

    def _start(
        self, module: fx.GraphModule, graph: fx.Graph, obstacle: str | None, args: Sequence[Any]
    ) -> None:
        passes, steps = self._passes, self._passes.steps
        frame, owner = passes.running.frame, self._owner(args)
        if owner is None and frame is None:
            return
        # Not the graph itself: a checkpoint's second pass runs another, compiled with gradients.
        key = "graph", owner and id(owner.module)
        if torch_private.in_backward():
            self._watch(args, is_entry=False)
            self._visits = steps.unhooked.recall(key, for_good=torch.is_grad_enabled())
            if self._visits is not None:
                self._replay = Replay(passes, module, graph, args, frame)
            return
        if frame is None:
            assert owner is not None
            inputs = [argument for argument in args if not isinstance(argument, nn.Parameter)]
            # The same graph on the same weights again is the next pass through the model.
            batch = passes.open_batch(owner, self._starts_a_pass((id(graph), key)), inputs)
        else:
            batch = passes.running.batch if frame.stamp else None
        self._watch(args, is_entry=frame is None)
        if batch is None:
            return
        if any(hasattr(argument, "device_mesh") for argument in args):
            obstacle = "takes distributed tensors"
        if obstacle:
            message = f"A compiled graph {obstacle}, so it is not replayed and NOT CAPTURED."
            self._faults.notice("graph_not_captured", message, once=obstacle)
            self._miss(args, batch, message)
            return
        self._replay = Replay(passes, module, graph, args, frame)
        if torch_private.in_function_forward():
            steps.unhooked.remember(key, self._visits)
        self._replay.forward(self._first_stamp(batch))

    def _miss(self, args: Sequence[Any], batch: MicroBatch, message: str) -> None:
        """Of every layer whose weight the graph takes; without any, of the module that calls it."""
        layers, frame = self._passes.steps.layers, self._passes.running.frame
        owners = [layer for argument in args for layer, _ in layers.owners(argument)]
        for layer in filter(is_product_layer, owners) if owners or not frame else [frame.layer]:
            if layer.records_passes(batch.step):
                self._faults.miss("unsupported", message, layer.name)

    def _watch(self, args: Sequence[Any], is_entry: bool) -> None:
        passes = self._passes
        if batch := passes.watched:
            frame = passes.running.frame
            holder = passes.steps.layers.holder_of(args) or (frame and frame.layer)
            if holder:
                self._leave = passes.steps.monitor.watch.enter_graph(holder, batch, args, is_entry)

    def _starts_a_pass(self, key: Hashable) -> bool:
        passes = self._passes
        if passes.first_graph is None or passes.steps.between_steps:
            passes.first_graph = key
        return key == passes.first_graph

    def _owner(self, args: Sequence[Any]) -> Layer | None:
        layers = self._passes.steps.layers
        parameters = [argument for argument in args if isinstance(argument, nn.Parameter)]
        if not all(map(layers.owners, parameters)):
            layers.find_owners()
        return next((found[0][0] for found in map(layers.owners, parameters) if found), None)

    def _first_stamp(self, batch: MicroBatch) -> Stamp:
        stamp = self._passes.stamp_of(batch)

        def first(frame: Frame, layer: Layer, key: Hashable) -> Visit | None:
            visit = stamp(frame, layer, key)
            self._visits[id(layer.module), key].append(visit)
            return visit and visit.but(recomputed=True)

        return first

    def _second_stamp(self, frame: Frame, layer: Layer, key: Hashable) -> Visit | None:
        waiting = self._visits[id(layer.module), key]
        visit = waiting.popleft() if waiting else None
        return visit and visit.but(recomputed=True, forward=False)

    def _hook(self, outputs: Sequence[Any], since: int) -> None:
        if self._leave:
            self._leave(outputs)
            self._leave = None
        made = {
            index: output
            for index, output in enumerate(outputs)
            if isinstance(output, torch.Tensor)
            and output.grad_fn
            and torch_private.sequence_number(output.grad_fn) >= since
        }
        if self._replay is None or not made:
            return
        # One node for the whole graph gets gradients from outside only. Op-by-op nodes also get
        # those of other outputs that were computed from theirs.
        whole = any(
            "CompiledFunction" in node.name()
            for output in made.values()
            for node, _ in zip(nodes_since(output.grad_fn, since), range(8), strict=False)
        )
        slots: dict[Any, dict[int, int]] = defaultdict(dict)
        for index, output in made.items():
            slots[output.grad_fn].setdefault(output.output_nr, index)
        gradients: dict[int, torch.Tensor] = {}
        visits = [visit for waiting in self._visits.values() for visit in waiting if visit]
        # The nodes hold these hooks, so this is emptied after use to break the cycle.
        self._nodes = list(slots)

        def hook_for(node: Any, wanted: dict[int, int]) -> Callable[..., None]:
            def hook(inputs: Any, given: Sequence[torch.Tensor | None]) -> None:
                if self._replay is None or torch_private.builds_backward_graph():
                    self._replay = None
                    for visit in visits:
                        visit.miss("Its compiled graph has a second backward pass.", "grad_output")
                gradients.update(
                    {i: g for slot, i in wanted.items() if (g := given[slot]) is not None}
                )
                self._nodes = [other for other in self._nodes if id(other) != node]
                # By now the real graph has freed its activations, which makes room for the replay.
                if self._replay and not any(map(torch_private.will_run, self._nodes)):
                    replay, self._replay, self._nodes = self._replay, None, []
                    replay.backward(self._second_stamp, gradients, totals=not whole)
                    gradients.clear()

            return self._faults.guarded(hook)

        for node, wanted in slots.items():
            node.register_hook(hook_for(id(node), wanted))
        if len(slots) == 1:
            self._nodes = []
