"""Finds the call of a product that a compiled GEMM belongs to."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from numscope.config.plan import Product
from numscope.formats import Gemm
from numscope.simulation.calls import CallKey, SimulatedCall
from numscope.simulation.choices import is_transformer_engines
from numscope.simulation.custom_backward import KernelBackward
from numscope.simulation.mode import Issue
from numscope.simulation.replays import BackwardRun, SimulatorThread
from numscope.tracing.gemms import Weight
from numscope.tracing.layers import Layer, is_matrix
from numscope.tracing.stack import Frame


class KernelCalls:
    def __init__(self, thread: SimulatorThread, issue: Issue) -> None:
        self._thread, self._issue = thread, issue
        # The ids of the weights that each running module has multiplied by.
        self._used = WeakKeyDictionary[Frame, set[int]]()

    def find(self, gemm: Gemm, a: Any, b: Any) -> SimulatedCall | None:
        """`a` is the weight, or in wgrad the input. Either operand may be quantized."""
        frame, replay = self._thread.frame, self._thread.replay
        if replay and (backward := replay.kernel_backward or replay.custom_backward):
            return backward.take(gemm)
        if frame is None or gemm is not Gemm.FPROP or (replay and not replay.recomputes):
            return None
        frame.multiplied = True
        layer, name, parameter, _ = self._find_weight(frame, a)
        dtype = b.dtype if isinstance(b, torch.Tensor) else torch.float32
        call = self._issue(layer, CallKey(layer.name, Product.LINEAR, name), dtype)
        call.in_kernel, call.is_frozen = True, parameter is not None and not parameter.requires_grad
        return call

    def delayed(self, wgrad: Callable[..., Any]) -> Callable[..., Any]:
        """Give the next wgrad of this backward pass its call, whenever it is run."""
        thread = self._thread
        if not (thread.replay and thread.replay.kernel_backward):
            return wgrad
        own = KernelBackward([thread.replay.kernel_backward.take(Gemm.WGRAD)])

        def run(*args: Any) -> Any:
            before, thread.replay = thread.replay, BackwardRun(False, kernel_backward=own)
            try:
                return wgrad(*args)
            finally:
                thread.replay = before

        return run

    def _find_weight(self, frame: Frame, a: Any) -> Weight:
        if frame.layer.is_linear:
            return Weight(frame.layer, "weight", None)
        weights, used = list(_weights_within(frame.layer)), self._used.get(frame, set())
        # A cast or a quantized copy is known by its turn.
        found = [w for w in weights if w.parameter is a] or [
            w for w in weights if w.parameter.shape == a.size() and id(w.parameter) not in used
        ]
        weight = found[0] if found else Weight(frame.layer, None, None)
        for running in filter(None, (frame, frame.parent)):
            self._used.setdefault(running, set()).add(id(weight.parameter))
        return weight


def _weights_within(layer: Layer) -> Iterator[Weight]:
    """`te.ops.Sequential` multiplies by its children's weights without calling them."""
    if own := [Weight(layer, *item) for item in layer.parameters.items() if is_matrix(item[1])]:
        yield from own
        return
    for child in filter(is_transformer_engines, layer.children):
        yield from _weights_within(child)
