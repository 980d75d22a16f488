"""Gives code that runs again in the backward pass the calls of its first run.

Activation checkpointing runs a layer's forward pass twice. Simulation saves the recipes, seeds and
scales of the first run and reuses them, so both round alike. A checkpoint may hold a plain
function, where no module hook fires. So the start of every non-reentrant checkpoint is marked, and
of every autograd.Function, which is how all libraries write reentrant checkpoints.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import Node

from numscope.formats import Gemm
from numscope.simulation.calls import SimulatedCall
from numscope.simulation.checks import refusal
from numscope.simulation.custom_backward import CustomBackward, find_custom_backward
from numscope.tracing import torch_private
from numscope.tracing.layers import Layer
from numscope.tracing.runtime import SharedPatch, patched
from numscope.tracing.stack import ModuleStack, ThreadState
from numscope.tracing.te.gemms import TE_NODES


@dataclass(eq=False, slots=True)
class CallLink:
    """Calls form a chain in the order they were made. It lives while a checkpoint holds a link."""

    call: SimulatedCall | None = None
    next: "CallLink | None" = None


@dataclass(eq=False)
class BackwardRun:
    # False while it may be a backward pass that its author wrote out, and runs nothing again.
    recomputes: bool
    custom_backward: CustomBackward | None = None


class SimulatorThread(ThreadState):
    def __init__(self) -> None:
        self.reset()

    def is_stale(self, entered: Layer) -> bool:
        # An error in a backward pass skips the hook that would have ended the replay.
        return self.replay is not None or super().is_stale(entered)

    def reset(self) -> None:
        super().reset()
        # The latest call; in a replay, the latest that has been handed out again.
        self.link = CallLink()
        self.replay: BackwardRun | None = None

    def record(self, call: SimulatedCall) -> None:
        self.link.next = link = CallLink(call, self.link.next)
        self.link = link

    def recall(self, key: object) -> SimulatedCall | None:
        link = self.link.next
        while link and link.call and link.call.key != key:
            link = link.next
        self.link = link or self.link
        return link.call if link else None


class _ForwardPosition:
    """Where a forward pass was, so that the backward pass can go back there."""

    def __init__(self, stack: ModuleStack) -> None:
        thread = stack.thread
        assert isinstance(thread, SimulatorThread)
        self._stack, self._thread = stack, thread
        self.frame, self._link, self._training = thread.frame, thread.link, thread.training
        self._attention = (thread.frame.scores, thread.frame.softmaxed) if thread.frame else None

    def calls_since(self) -> list[SimulatedCall]:
        calls, link = [], self._link
        while link is not self._thread.link and link.next:
            link = link.next
            calls += [link.call] if link.call else []
        return calls

    @contextlib.contextmanager
    def replaying(self, replay: BackwardRun) -> Iterator[None]:
        thread, frame = self._thread, self.frame
        before: tuple[Any, bool, CallLink, Any]
        before = thread.frame, thread.training, thread.link, thread.replay
        if frame and self._attention:
            scores, softmaxed = self._attention
            frame = dataclasses.replace(frame, scores=scores, softmaxed=softmaxed, gathered={})
        thread.frame, thread.training = frame, self._training
        thread.link, thread.replay = self._link, replay
        pushed = self._stack.push_mode()
        try:
            yield
        finally:
            if pushed:
                self._stack.remove_mode()
            thread.frame, thread.training, thread.link, thread.replay = before


def _wrap_recomputation(recompute: Callable[..., Any]) -> Callable[..., Any]:
    positions = [_ForwardPosition(stack) for stack in REPLAYS.members]

    def again(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for position in positions:
                stack.enter_context(position.replaying(BackwardRun(recomputes=True)))
            return recompute(*args, **kwargs)

    return again


def _find_node(kind: type, result: Any) -> Node | None:
    results = result if isinstance(result, tuple | list) else [result]
    nodes = (x.grad_fn for x in results if isinstance(x, torch.Tensor) and x.grad_fn)
    return next((node for node in nodes if node.name() == f"{kind.__name__}Backward"), None)


def _hook_function(
    kind: type, node: Node, position: _ForwardPosition, calls: list[SimulatedCall]
) -> None:
    if node.name() in TE_NODES and all(call.by_te for call in calls):
        return
    name, wanted = kind.__name__, tuple(getattr(node, "needs_input_grad", ()))
    entered: list[tuple[BackwardRun, contextlib.ExitStack]] = []

    def before(_: Any) -> None:
        replay = BackwardRun(
            # Megatron has run this one's forward pass again already, in a hook.
            name == "CheckpointWithoutOutputFunction",
            find_custom_backward(name, position.frame, calls, wanted),
        )
        entered.append((replay, stack := contextlib.ExitStack()))
        stack.enter_context(position.replaying(replay))

    def after(*_: Any) -> None:
        replay, stack = entered.pop()
        stack.close()
        if replay.custom_backward:
            replay.custom_backward.check_complete()
        elif not replay.recomputes:
            for call in calls:
                if call.recipes.keys() - {Gemm.FPROP} or call.stored:
                    why = f"it runs inside {name}, whose backward pass is its own"
                    raise refusal(call.key.module, why, "Give only its fprop a recipe")

    node.register_prehook(before)
    node.register_hook(after)


def _wrap_function(kind: type, run: Callable[[], Any], node: Node | None) -> Any:
    positions = [_ForwardPosition(stack) for stack in REPLAYS.members]
    result = run()
    for position in positions:
        if calls := position.calls_since():
            with torch_private.without_function_modes():
                if node := node or _find_node(kind, result):
                    _hook_function(kind, node, position, calls)
    return result


def _wrapping_te_recomputation() -> contextlib.AbstractContextManager[None]:
    """TransformerEngine has a non-reentrant checkpoint of its own."""
    module = sys.modules.get("transformer_engine.pytorch.distributed")
    if (kind := getattr(module, "_CheckpointFrame", None)) is None:
        return contextlib.nullcontext()
    construct = kind.__init__
    return patched(
        kind, "__init__", lambda own, run, *args: construct(own, _wrap_recomputation(run), *args)
    )


@contextlib.contextmanager
def _following() -> Iterator[None]:
    with (
        torch_private.wrapping_functions(_wrap_function),
        torch_private.wrapping_recomputation(_wrap_recomputation),
        _wrapping_te_recomputation(),
        # Dynamo would trace past the hooks, and compile the unrounded products.
        torch.compiler.set_stance("force_eager"),
    ):
        yield


REPLAYS = SharedPatch[ModuleStack](_following)
