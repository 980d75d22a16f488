"""Identifies micro-batches, and the calls of layers within them."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from numscope.formats.roles import role_named
from numscope.tracing import torch_private
from numscope.tracing.layers import Layer


@dataclass(eq=False)
class MicroBatch:
    step: int
    number: int | None
    training: bool = True
    # True for real tokens, if padding is to be left out.
    mask: torch.Tensor | None = None
    calls: Counter[Hashable] = field(default_factory=Counter)
    # For scores: how many of its tokens the loss reads, and the weight that it gives each.
    labelled: torch.Tensor | None = None
    labelled_by: Layer | None = None
    # The probe's notes, during the forward pass and once it has probed that pass.
    probe: Any = None
    # By id, the modules at which passes have entered the model, each with its turn.
    entries: dict[int, int] = field(default_factory=dict)
    # How often each gradient of each call has come; the call that each later pass is recorded as.
    arrivals: Counter[Hashable] = field(default_factory=Counter)
    later_calls: dict[Hashable, int] = field(default_factory=dict)
    # Calls whose backward pass was itself differentiated.
    differentiated: set[Hashable] = field(default_factory=set)
    root_ran: bool = False
    backward_ran: bool = False

    def count_call(self, key: Hashable) -> int:
        """Count one more call with this key, and return how many came before it."""
        self.calls[key] += 1
        return self.calls[key] - 1


@dataclass(eq=False)
class LayerCall:
    """One call of a layer. It gives gradients the same step and micro-batch as activations.

    It is never changed, but `frozen` would triple its cost.
    """

    layer: Layer
    batch: MicroBatch
    # How many earlier calls in the micro-batch had the same `key`.
    number: int = 0
    key: Hashable = None
    # False when the forward pass is being run again, and only its gradients are new.
    forward: bool = True
    recomputed: bool = False
    # A "module" has no product, and is seen from outside.
    kind: Literal["linear", "attention", "module", "custom"] = "linear"
    # What its scores say in place of the layer's class.
    module_type: str | None = None
    parameter_name: str | None = None
    parameter: Any = None
    # Set for one expert of a fused layer.
    expert: int | None = None
    tokens: int | None = None
    # For scores: what is kept of the forward pass until the gradient comes.
    operands: dict[Any, Any] | None = None
    # If the product's node saves the input, which rows of what it saves are this call's.
    saved_rows: Any = None
    # True if dgrad runs, though the input that is recorded has no place in autograd's graph.
    has_dgrad: bool = False
    # True if the layer does not save the input that is recorded, so that keeping it costs memory.
    frees_input: bool = False
    # Under tensor parallelism: which of how many ranks this is. Its own tokens are that piece.
    piece: tuple[int, int] | None = None
    # Set where a tensor's role does not tell how it is spread over the ranks.
    placement: str | None = None

    @property
    def any_expert(self) -> int | None:
        """The expert's number, whether the expert is fused with others or a module of its own."""
        return self.layer.place.expert if self.expert is None else self.expert

    def replace(self, **changes: Any) -> "LayerCall":
        # Several times quicker than dataclasses.replace, and called for every product.
        return LayerCall(**vars(self) | changes)

    def wants(self, role: str) -> bool:
        roles = self.layer.policy.roles
        return (roles is None or role in roles) and (self.forward or role_named(role).is_backward)


class CheckpointedCalls:
    """Calls made with gradients off inside an autograd.Function, as in a reentrant checkpoint.

    The Function's backward runs them again, with gradients on. Its node is numbered just before
    everything in its forward, which tells these calls from those of other micro-batches.
    """

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[tuple[int, Any]]] = {}
        # Of graphs that are kept: by key and node, the last backward pass and the calls it took.
        self._taken: dict[Hashable, tuple[int, list[tuple[int, Any]]]] = {}

    def remember(self, key: Hashable, call: Any) -> None:
        self._waiting.setdefault(key, []).append((torch_private.next_sequence_number(), call))

    def recall(self, key: Hashable, for_good: bool) -> Any:
        node = torch_private.running_function_number()
        if node is None:
            return None
        waiting, this_pass = self._waiting.setdefault(key, []), torch_private.backward_pass_number()
        last_pass, taken = self._taken.pop((key, node), (this_pass, []))
        if last_pass != this_pass:
            waiting[:0], taken = taken, []
        later = [(number, index) for index, (number, _) in enumerate(waiting) if number > node]
        if not later:
            return None
        number, call = waiting.pop(min(later)[1])
        if torch_private.keeps_graph():
            self._taken[key, node] = this_pass, [*taken, (number, call)]
        if for_good:
            return call
        # A checkpoint within a checkpoint: it will run once more, under a new node.
        self.remember(key, call)
        return None
