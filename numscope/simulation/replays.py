"""Code that runs again in the backward pass gets its first pass's module and calls back.

No module hook need fire there: a checkpoint may hold a plain function. So the start of every
non-reentrant checkpoint and of every autograd.Function is marked, the latter being how all
libraries write reentrant checkpoints.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from numscope.capture import torch_private
from numscope.capture.patches import SharedPatch
from numscope.capture.taps.mode import TapMode
from numscope.formats import Gemm
from numscope.simulation.calls import Call
from numscope.simulation.checks import refusal
from numscope.simulation.handwritten import HandwrittenBackward
from numscope.simulation.running import Link, Replay, Running


class Follower(Protocol):
    running: Running

    @property
    def mode(self) -> TorchFunctionMode: ...


class _Mark:
    def __init__(self, follower: Follower) -> None:
        self._running, self._mode = follower.running, follower.mode
        self._frame = frame = follower.running.frame
        self._attention = (frame.scores, frame.softmaxed) if frame else None
        self._link, self._training = follower.running.link, follower.running.training

    def calls_since(self) -> list[Call]:
        calls, link = [], self._link
        while link is not self._running.link and link.next:
            link = link.next
            calls += [link.call] if link.call else []
        return calls

    @contextlib.contextmanager
    def replaying(self, replay: Replay) -> Iterator[None]:
        running, frame = self._running, self._frame
        before: tuple[Any, bool, Link, Any]
        before = running.frame, running.training, running.link, running.replay
        if frame and self._attention:
            scores, softmaxed = self._attention
            frame = dataclasses.replace(frame, scores=scores, softmaxed=softmaxed, gathered={})
        running.frame, running.training = frame, self._training
        running.link, running.replay = self._link, replay
        pushed = torch_private.push_mode(self._mode, under=TapMode)
        try:
            yield
        finally:
            if pushed:
                torch_private.remove_mode(self._mode)
            running.frame, running.training, running.link, running.replay = before


def _wrap_recomputation(recompute: Callable[..., Any]) -> Callable[..., Any]:
    marks = [_Mark(follower) for follower in REPLAYS.members]

    def again(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for mark in marks:
                stack.enter_context(mark.replaying(Replay(recomputes=True)))
            return recompute(*args, **kwargs)

    return again


def _node_of(kind: type, result: Any) -> Node | None:
    results = result if isinstance(result, tuple | list) else [result]
    nodes = (x.grad_fn for x in results if isinstance(x, torch.Tensor) and x.grad_fn)
    return next((node for node in nodes if node.name() == f"{kind.__name__}Backward"), None)


def _hook_function(kind: type, node: Node, mark: _Mark, calls: list[Call]) -> None:
    name, wanted = kind.__name__, tuple(getattr(node, "needs_input_grad", ()))
    entered: list[tuple[Replay, contextlib.ExitStack]] = []

    def before(_: Any) -> None:
        replay = Replay(False, HandwrittenBackward.of(name, calls, wanted))
        entered.append((replay, stack := contextlib.ExitStack()))
        stack.enter_context(mark.replaying(replay))

    def after(*_: Any) -> None:
        replay, stack = entered.pop()
        stack.close()
        if replay.handwritten:
            replay.handwritten.check_complete()
        elif not replay.recomputes:
            for call in calls:
                if call.recipes.keys() - {Gemm.FPROP} or call.stored:
                    why = f"it runs inside {name}, whose backward pass is its own"
                    raise refusal(call.site.module, why, "Give only its fprop a recipe")

    node.register_prehook(before)
    node.register_hook(after)


def _wrap_function(kind: type, run: Callable[[], Any], node: Node | None) -> Any:
    marks = [_Mark(follower) for follower in REPLAYS.members]
    result = run()
    for mark in marks:
        if calls := mark.calls_since():
            with torch_private.without_function_modes():
                if node := node or _node_of(kind, result):
                    _hook_function(kind, node, mark, calls)
    return result


@contextlib.contextmanager
def _following() -> Iterator[None]:
    with (
        torch_private.wrapping_functions(_wrap_function),
        torch_private.wrapping_recomputation(_wrap_recomputation),
        # Dynamo would trace past the hooks, and compile the unrounded products.
        torch.compiler.set_stance("force_eager"),
    ):
        yield


REPLAYS = SharedPatch[Follower](_following)
