"""A visit: one call of one layer, which stamps its forward and its backward tensors alike."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from numscope.capture import torch_private
from numscope.capture.layers import Layer
from numscope.formats.roles import role_named

if TYPE_CHECKING:
    from numscope.capture.recorder import Recorder


@dataclass(eq=False)
class MicroBatch:
    step: int
    number: int | None
    training: bool = True
    # True for real tokens, if padding is to be left out.
    mask: torch.Tensor | None = None
    calls: Counter[Hashable] = field(default_factory=Counter)
    # For `sensitivity`: how many of its tokens the loss reads.
    labelled: torch.Tensor | None = None
    labelled_by: Layer | None = None
    # By id, the modules at which passes have entered the model, each with its turn.
    entries: dict[int, int] = field(default_factory=dict)
    # How often each gradient of each call has come; the call that each later pass is recorded as.
    arrivals: Counter[Hashable] = field(default_factory=Counter)
    later_calls: dict[Hashable, int] = field(default_factory=dict)
    # Calls whose backward pass was itself differentiated.
    differentiated: set[Hashable] = field(default_factory=set)
    root_ran: bool = False
    backward_ran: bool = False


@dataclass(frozen=True)
class Visit:
    recorder: "Recorder"
    layer: Layer
    batch: MicroBatch
    call: int = 0
    # What `call` counts in the micro-batch.
    key: Hashable = None
    # False when the forward pass is being run again, and only its gradients are new.
    forward: bool = True
    recomputed: bool = False
    # "linear", "attention", "module" (no product) or "custom".
    kind: str = "linear"
    parameter_name: str | None = None
    parameter: Any = None
    expert: int | None = None
    tokens: int | None = None
    # For `sensitivity`: what is kept of the forward pass until the gradient comes.
    operands: dict[Any, Any] | None = None

    def but(self, **changes: Any) -> "Visit":
        # Several times quicker than dataclasses.replace, and called for every product.
        return Visit(**vars(self) | changes)

    def of_product(self, kind: str, **changes: Any) -> "Visit":
        scorer = self.recorder.scorer
        scored = scorer and self.batch.training and (kind == "linear" or scorer.attention)
        return self.but(kind=kind, operands={} if scored else None, **changes)

    def wants(self, role: str) -> bool:
        roles = self.layer.policy.roles
        return (self.forward or role_named(role).is_backward) and (roles is None or role in roles)

    def record(self, role: str, tensor: Any, **view: Any) -> None:
        visit = self._for_gradient(role) if role_named(role).is_backward else self
        if tensor is None or visit is None:
            return
        if self.operands is not None:
            self.recorder.score(visit, role, tensor, view)
        if self.wants(role):
            self.recorder.record(visit, role, tensor, **view)

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., None]:
        return self.recorder.faults.guarded(hook, self.layer.name)

    def miss(self, message: str, *roles: str) -> None:
        """Store that capture cannot see these roles of the layer, unless they are left out."""
        asked = self.layer.policy.roles
        for role in roles:
            if self.recorder.open and self.batch.training and (asked is None or role in asked):
                self.recorder.faults.miss("unsupported", message, self.layer.name, role)
                self.recorder.faults.notice(
                    "layer_not_captured",
                    f"Some tensors of {self.layer.name or 'the model'} are NOT CAPTURED. {message} "
                    "The table `missed` lists every such layer.",
                    once=message,
                    module=self.layer.name,
                )

    def _for_gradient(self, role: str) -> "Visit | None":
        """The visit to record a gradient under: each backward pass is a call of its own."""
        batch, call = self.batch, (self.key, self.call)
        batch.backward_ran = True
        if torch_private.builds_backward_graph():
            batch.differentiated.add(call)
        if call in batch.differentiated:
            # Parts of its gradients then come from products that no forward pass made.
            self.miss("Its backward pass is differentiated, as by a gradient penalty.", role)
            return None
        earlier = batch.arrivals[call, self.expert, role]
        batch.arrivals[call, self.expert, role] += 1
        if not earlier:
            return self
        if (call, earlier) not in batch.later_calls:
            batch.later_calls[call, earlier] = batch.calls[self.key]
            batch.calls[self.key] += 1
        return self.but(call=batch.later_calls[call, earlier])


class UnhookedVisits:
    """Visits made with gradients off inside an autograd.Function, as a reentrant checkpoint does.

    The Function's backward runs them again, with gradients on. Its node is numbered just before
    everything in its forward, which tells it from other micro-batches and other calls.
    """

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[tuple[int, Any]]] = {}
        # Of graphs that are kept: by key and node, the last backward pass and the visits it took.
        self._taken: dict[Hashable, tuple[int, list[tuple[int, Any]]]] = {}

    def remember(self, key: Hashable, visit: Any) -> None:
        self._waiting.setdefault(key, []).append((torch_private.next_sequence_number(), visit))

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
        number, visit = waiting.pop(min(later)[1])
        if torch_private.keeps_graph():
            self._taken[key, node] = this_pass, [*taken, (number, visit)]
        if for_good:
            return visit
        # A checkpoint within a checkpoint: it will run once more, under a new node.
        self.remember(key, visit)
        return None
