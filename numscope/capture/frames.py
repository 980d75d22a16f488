"""A frame: one module that is running now."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from numscope.capture.layers import Layer, Layers
from numscope.capture.torch_private import next_sequence_number
from numscope.capture.visits import Visit

# Gives the visit for one use of a layer, or None if that use is not to be recorded.
Stamp = Callable[["Frame", Layer, Hashable], Visit | None]


@dataclass(eq=False)
class Frame:
    layer: Layer
    layers: Layers
    parent: "Frame | None"
    # None in a pass that is not captured.
    stamp: Stamp | None
    # As at its entry: a module may turn gradients off inside an autograd.Function of its own.
    grad_enabled: bool = True
    in_function: bool = False
    pushed_mode: bool = False
    removed_mode: bool = False
    # Autograd nodes from this sequence number on are the module's own.
    since: int = field(default_factory=next_sequence_number)
    # In a replayed graph, the parameter that each stand-in tensor is for.
    originals: dict[int, torch.Tensor] = field(default_factory=dict)
    # What the taps remember until the module returns.
    scores: list[Any] = field(default_factory=list)
    softmaxed: Any = None
    gathered: dict[int, Any] = field(default_factory=dict)
    at_exit: list[Callable[[Any], None]] = field(default_factory=list)
    multiplied: bool = False

    def visit(self, layer: Layer, key: Hashable) -> Visit | None:
        return self.stamp(self, layer, key) if self.stamp and layer.selected else None

    def runs(self, module: torch.nn.Module) -> bool:
        """Whether it is this frame's module, or that of a frame around it."""
        return self.layer.module is module or (self.parent is not None and self.parent.runs(module))
