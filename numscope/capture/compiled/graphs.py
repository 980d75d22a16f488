"""Wraps each compiled graph, and has it replayed on captured steps."""

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx, nn

from numscope.capture.compiled.cuda_graphs import note_modules
from numscope.capture.compiled.replay import GraphReplay, find_obstacle
from numscope.capture.coverage import multiplies_by_weight
from numscope.capture.passes import CapturedPasses
from numscope.capture.taps.tap import Tap
from numscope.kernels.transfer import is_recording
from numscope.tracing import torch_private
from numscope.tracing.autograd import nodes_since
from numscope.tracing.calls import LayerCall, MicroBatch
from numscope.tracing.layers import Layer
from numscope.tracing.runtime import SharedPatch
from numscope.tracing.stack import Frame


def _wrap(module: fx.GraphModule, compile_graph: Callable[[], Any]) -> Callable[..., Any]:
    try:
        # The back end may rewrite the graph.
        graph, obstacle = copy.deepcopy(module.graph), find_obstacle(module)
    except Exception as error:
        graph, obstacle = module.graph, f"cannot be copied ({error!r:.200})"
    compiled = compile_graph()

    def run(*args: Any) -> Any:
        if is_recording():
            known = [passes.stack.layers for passes in COMPILED_GRAPHS.members]
            owners = (owner for layers in known for x in args for owner, _ in layers.owners(x))
            note_modules(owner.module for owner in owners)
            return compiled(*args)
        listening = [passes for passes in COMPILED_GRAPHS.members if passes.stack.is_following]
        if not listening:
            return compiled(*args)
        runs = [_GraphRun(passes, module, graph, obstacle, args) for passes in listening]
        frames = [passes.stack.thread.frame for passes in listening]
        since = torch_private.next_sequence_number()
        try:
            # The taps must not take the back end's own kernels for the model's.
            for passes in listening:
                passes.stack.thread.frame = None
            outputs = compiled(*args)
        finally:
            for passes, frame in zip(listening, frames, strict=True):
                passes.stack.thread.frame = frame
        for graph_run in runs:
            graph_run.hook(outputs, since)
        return outputs

    return run


COMPILED_GRAPHS = SharedPatch[CapturedPasses](lambda: torch_private.wrapping_graphs(_wrap))


class _GraphRun:
    """One call of a compiled graph, as one capture sees it."""

    def __init__(
        self,
        passes: CapturedPasses,
        module: fx.GraphModule,
        graph: fx.Graph,
        obstacle: str | None,
        args: Sequence[Any],
    ) -> None:
        self._passes, self._errors = passes, passes.recorder.errors
        self._replay: GraphReplay | None = None
        self._leave: Callable[[Any], None] | None = None
        self._calls: dict[Hashable, deque[LayerCall | None]] = defaultdict(deque)
        self.hook = self._errors.guarded(self._hook)
        self._errors.guarded(self._start)(module, graph, obstacle, args)

    def _start(
        self, module: fx.GraphModule, graph: fx.Graph, obstacle: str | None, args: Sequence[Any]
    ) -> None:
        passes, checkpointed = self._passes, self._passes.schedule.numbers.checkpointed
        frame, owner = passes.stack.thread.frame, self._owner(args)
        if owner is None and frame is None:
            return
        # Not the graph itself: a checkpoint's second pass runs another, compiled with gradients.
        key = "graph", owner and id(owner.module)
        if torch_private.in_backward():
            self._leave = passes.monitor.enter_graph(args, is_entry=False)
            self._calls = checkpointed.recall(key, for_good=torch.is_grad_enabled())
            if self._calls is not None:
                self._replay = GraphReplay(passes, module, graph, args, frame)
            return
        if frame is None:
            assert owner is not None
            inputs = [argument for argument in args if not isinstance(argument, nn.Parameter)]
            # The same graph on the same weights again is the next pass through the model.
            passes.stack.begin_pass(owner, self._starts_a_pass((id(graph), key)), inputs)
        batch = passes.batch if frame is None or frame.identify else None
        self._leave = passes.monitor.enter_graph(args, is_entry=frame is None)
        if batch is None:
            return
        if any(hasattr(argument, "device_mesh") for argument in args):
            obstacle = "takes distributed tensors"
        if obstacle:
            message = f"A compiled graph {obstacle}, so it is not replayed and NOT CAPTURED."
            self._errors.notice("graph_not_captured", message, once=obstacle)
            self._miss(args, batch, message)
            return
        self._replay = GraphReplay(passes, module, graph, args, frame)
        if torch_private.in_function_forward():
            checkpointed.remember(key, self._calls)
        self._replay.forward(functools.partial(self._new_call, batch))

    def _miss(self, args: Sequence[Any], batch: MicroBatch, message: str) -> None:
        """Miss every layer whose weight the graph takes; without any, the module that calls it."""
        layers, frame = self._passes.stack.layers, self._passes.stack.thread.frame
        owners = [layer for argument in args for layer, _ in layers.owners(argument)]
        for layer in filter(multiplies_by_weight, owners) if owners or not frame else [frame.layer]:
            if layer.records_passes(batch.step):
                self._errors.miss("unsupported", message, layer.name)

    def _starts_a_pass(self, key: Hashable) -> bool:
        passes = self._passes
        if passes.first_graph is None or passes.stack.clock.between_steps:
            passes.first_graph = key
        return key == passes.first_graph

    def _owner(self, args: Sequence[Any]) -> Layer | None:
        layers = self._passes.stack.layers
        parameters = [argument for argument in args if isinstance(argument, nn.Parameter)]
        if not all(map(layers.owners, parameters)):
            layers.find_owners()
        return next((found[0][0] for found in map(layers.owners, parameters) if found), None)

    def _new_call(
        self, batch: MicroBatch, frame: Frame, layer: Layer, key: Hashable
    ) -> LayerCall | None:
        call = self._passes.schedule.numbers.first_call(batch, frame, layer, key)
        self._calls[id(layer.module), key].append(call)
        return call and call.replace(recomputed=True)

    def _recall_call(self, frame: Frame, layer: Layer, key: Hashable) -> LayerCall | None:
        waiting = self._calls[id(layer.module), key]
        call = waiting.popleft() if waiting else None
        return call and call.replace(recomputed=True, forward=False)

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
        calls = [call for waiting in self._calls.values() for call in waiting if call]
        # The nodes hold these hooks, so this is emptied after use to break the cycle.
        self._nodes = list(slots)

        def hook_for(node: Any, wanted: dict[int, int]) -> Callable[..., None]:
            def hook(inputs: Any, given: Sequence[torch.Tensor | None]) -> None:
                if self._replay is None or torch_private.builds_backward_graph():
                    self._replay = None
                    for call in calls:
                        message = "Its compiled graph has a second backward pass."
                        Tap(self._passes.recorder, call).miss(message, "grad_output")
                gradients.update(
                    {i: g for slot, i in wanted.items() if (g := given[slot]) is not None}
                )
                self._nodes = [other for other in self._nodes if id(other) != node]
                # By now the real graph has freed its activations, which makes room for the replay.
                if self._replay and not any(map(torch_private.will_run, self._nodes)):
                    replay, self._replay, self._nodes = self._replay, None, []
                    replay.backward(self._recall_call, gradients, totals=not whole)
                    gradients.clear()

            return self._errors.guarded(hook)

        for node, wanted in slots.items():
            node.register_hook(hook_for(id(node), wanted))
        if len(slots) == 1:
            self._nodes = []
