"""Tells which layer each op of a replayed graph belongs to, as module hooks do in eager code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from numscope.capture.frames import Frame, Stamp
from numscope.capture.layers import Layer
from numscope.capture.passes import Passes


def _module_stack(node: fx.Node) -> list[tuple[str, Any]]:
    """Paths in the traced frame, with their classes, outermost first."""
    return list(node.meta.get("nn_module_stack", {}).values())


def _depth(layer: Layer) -> int:
    return _depth(layer.parent) + 1 if layer.parent else 0


class Scopes:
    """One graph may serve many blocks, so layers are found by the weights that it is given."""

    def __init__(
        self, passes: Passes, stamp: Stamp, originals: dict[int, torch.Tensor], caller: Layer | None
    ) -> None:
        self._running, self._layers = passes.running, passes.steps.layers
        self._stamp, self._originals, self._caller = stamp, originals, caller
        self._uses = passes.recorder.uses
        self._outermost: Layer | None = None
        self._by_path: dict[str, Layer] = {}
        self._running.frame = None

    def learn(self, graph: fx.Graph, args: Sequence[Any]) -> None:
        for placeholder, argument in zip(graph.find_nodes(op="placeholder"), args, strict=True):
            original = self._originals.get(id(argument))
            owners = [] if original is None else [o for o, _ in self._layers.owners(original)]
            for user in placeholder.users if owners else ():
                self._align(_module_stack(user), owners)

    def _align(self, stack: list[tuple[str, Any]], owners: list[Layer]) -> None:
        def fits(layer: Layer, kind: Any) -> bool:
            return isinstance(kind, type) and isinstance(layer.module, kind)

        # A tied weight has several owners.
        fitting = [owner for owner in owners if stack and fits(owner, stack[-1][1])]
        unseen = [owner for owner in fitting if owner not in self._by_path.values()]
        layer: Layer | None = self._by_path.get(stack[-1][0]) if stack else None
        layer = layer or (unseen or fitting or owners)[0]
        for path, kind in reversed(stack):
            above: Layer | None = layer
            while above and not fits(above, kind):
                above = above.parent
            if above:
                self._by_path.setdefault(path, above)
                layer = above.parent
        while layer and layer.parent and isinstance(layer.module, nn.ModuleList | nn.ModuleDict):
            layer = layer.parent
        # Ops outside any traced module belong to the module whose forward was compiled.
        if layer and (self._outermost is None or _depth(layer) < _depth(self._outermost)):
            self._outermost = layer

    def enter(self, node: fx.Node) -> None:
        found = [self._by_path.get(path) for path, _ in _module_stack(node)]
        wanted = [layer for layer in (self._outermost or self._caller, *found) if layer]
        current, frame = list[Frame](), self._running.frame
        while frame:
            current.insert(0, frame)
            frame = frame.parent
        for depth, layer in enumerate(wanted):
            if depth < len(current) and current[depth].layer is layer:
                frame = current[depth]
            else:
                current = []
                state = self._stamp, torch.is_grad_enabled()
                frame = Frame(layer, self._layers, frame, *state, originals=self._originals)
                if self._uses:
                    self._uses.note_call(layer)
        self._running.frame = frame
