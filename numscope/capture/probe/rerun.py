"""The probe's own pass: it goes through the usual taps, and keeps inputs and gradients."""

import contextlib
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from numscope.capture.probe.routing import CHOOSERS, Choices, Router
from numscope.capture.probe.state import CannotProbeError, Snapshot
from numscope.capture.recorder import Recorder
from numscope.capture.taps import boundaries
from numscope.capture.taps.mode import TapMode
from numscope.capture.taps.numbering import CallNumbers
from numscope.kernels.transfer import parked
from numscope.tracing import torch_private
from numscope.tracing.autograd import Edge
from numscope.tracing.calls import LayerCall, MicroBatch
from numscope.tracing.clock import StepClock, StepListener
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layers
from numscope.tracing.stack import Frame, ModuleListener, ModuleStack, ThreadState
from numscope.tracing.tensors import OperandView, as_matrix_operand


class ProbedPass:
    """What the probe notes of a real forward pass, and then what it found in its own."""

    def __init__(self, snapshot: Snapshot, since: int) -> None:
        self.snapshot, self.choices = snapshot, Choices()
        # The sequence numbers of the pass's autograd nodes.
        self.nodes = range(since, since)
        # For each output with a gradient: its place among the outputs, and its values.
        self.outputs: dict[Edge, tuple[int, Tensor]] = {}
        # For each trained matrix's id: its axes of input features, and whether it needs no wgrad
        # for a gradient to reach its layer.
        self.weights: dict[int, tuple[tuple[int, ...], bool]] = {}
        self.moved: dict[Hashable, dict[str, Tensor]] = {}
        # If TransformerEngine quantized the real pass, its rounding would drown the weights' move.
        # Then the probe runs two passes of its own, and `moved` holds their differences.
        self.te_recipe: Any = None
        self.unmoved: dict[Hashable, dict[str, Tensor]] = {}
        # The largest share by which the input of any layer that is scored so far has changed.
        self.change: Tensor | None = None

    def note_weight(self, parameter: Tensor, matrix: Tensor, has_dgrad: bool) -> None:
        """`matrix` is a view or a cast of the parameter, as output × input features."""
        step, strides = matrix.stride(-1), enumerate(parameter.stride())
        axis = tuple(i for i, own in strides if step <= own < step * matrix.shape[-1]) or (-1,)
        earlier = self.weights.get(id(parameter), (axis, True))
        self.weights[id(parameter)] = earlier[0], earlier[1] and has_dgrad

    def note_op(self, module: nn.Module, op: Any, args: Any, result: Any) -> None:
        if op in CHOOSERS and not torch_private.in_backward():
            with torch_private.Isolated():
                self.choices.note(module, op, args, result)

    def release(self) -> None:
        """Let go of all but what was found, as that alone outlives the probe."""
        del self.snapshot, self.outputs, self.choices, self.unmoved

    def take(self, call: LayerCall) -> dict[str, Tensor]:
        return self.moved.pop(_key(call), {})

    def difference(self, moved: Tensor, real: Tensor) -> Tensor:
        """Return, in new memory, how much the weights' move has changed an operand."""
        moved = moved.to(real.device, non_blocking=True).float()
        return moved.clone() if self.te_recipe else moved - real


def _key(call: LayerCall) -> Hashable:
    return call.key, call.number, call.expert


class _Keeper(Recorder):
    """Stands in for the recorder, and stores nothing."""

    def __init__(self) -> None:
        self.errors, self.open, self.scorer, self.uses = ErrorLog(strict=True), False, None, None
        # No scale is recorded, as the probe quantizes nothing.
        self.real_scales: Any = types.SimpleNamespace(see_te=lambda *_: None)
        self.passes: dict[MicroBatch, ProbedPass] = {}
        # The router that has run the last GEMM, if one has.
        self.router: Router | None = None

    def record(self, call: LayerCall, role: str, tensor: Any, view: OperandView) -> None:
        if call.kind == "linear" and role in ("input", "grad_output"):
            probed = self.passes[call.batch]
            with torch_private.Isolated():
                matrix = as_matrix_operand(tensor, view)
                if probed.unmoved:
                    matrix = matrix - probed.unmoved[_key(call)][role].to(matrix, non_blocking=True)
                # A later op may change the tensor in place.
                kept = matrix.clone() if matrix.is_cpu else parked(matrix)
            probed.moved.setdefault(_key(call), {})[role] = kept
        elif call.kind == "linear" and role == "weight":
            self.router, own = None, self.passes[call.batch].moved.get(_key(call), {})
            if call.layer.place.component == "router" and "input" in own:
                with torch_private.Isolated():
                    self.router = Router(own, len(as_matrix_operand(tensor, view)))


class _SameChoicesMode(TapMode):
    def __init__(self, thread: ThreadState, keeper: _Keeper) -> None:
        super().__init__(thread, keeper, lambda *_: None)
        self.choices, self._keeper = Choices(), keeper

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in CHOOSERS and (frame := self._thread.frame):
            result = self.choices.repeat(frame.layer.module, func, args, kwargs or {}, result)
        if self._keeper.router:
            self._keeper.router.note(func, args, result)
        return result


class _NoCollectives(torch_private.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace and not _has_one_rank(args):
            raise CannotProbeError("the model talks to other ranks, which a probe must not do")
        return func(*args, **kwargs or {})


def _has_one_rank(args: Any) -> bool:
    """Megatron calls its collectives even on a group of this rank alone."""
    group = next((x for x in args if isinstance(x, torch.ScriptObject)), None)
    return group is not None and torch.distributed.ProcessGroup.unbox(group).size() == 1


class Rerun(ModuleListener):
    """Follows the probe's passes with a module stack of its own, while all others look away."""

    def __init__(self, layers: Layers, step: int) -> None:
        self._layers, self._keeper, self._numbers = layers, _Keeper(), CallNumbers()
        self._thread, self._batch = ThreadState(), MicroBatch(step, None)
        self._mode = _SameChoicesMode(self._thread, self._keeper)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        errors = self._keeper.errors
        clock = StepClock(self._layers.chunks, errors, optimizer_only=True)
        self._stack = ModuleStack(self._layers, clock, errors, self._thread)
        self._stack.listeners.append(self)
        clock.listeners.append(_Follower())
        with contextlib.ExitStack() as undo:
            undo.callback(clock.close)
            undo.callback(self._stack.close)
            undo.enter_context(self._stack.alone())
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                undo.enter_context(_NoCollectives())
            self._stack.open(self._mode)
            yield

    def forward(self, probed: ProbedPass) -> Any:
        """Call the model, whose modules must have the pass's snapshot installed."""
        self._stack.layers, self._mode.choices = self._layers.rebuilt(), probed.choices
        self._batch = MicroBatch(self._batch.step, None)
        self._keeper.passes[self._batch] = probed
        return probed.snapshot.call()

    def module_entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch_private.in_backward():
            frame.identify = self._numbers.repeated_call
        elif frame.parent is None:
            frame.identify = functools.partial(self._numbers.first_call, self._batch)
        if frame.layer.adapter:
            boundaries.tap_boundary(self._keeper, self._stack, frame, args, kwargs)
        frame.pushed_mode = self._stack.push_mode()


class _Follower(StepListener):
    def wants_passes(self) -> bool:
        return True
